"""Compare the default agent with the usual heuristic and the known optimum on a task from operations or finance.

python scripts/examples/operations.py {inventory,battery,option,deep_sea} [--steps N]
"""

import argparse

from lightning.pytorch import Trainer

from torchvfa import collect, envs
from torchvfa.methods import AdaptiveQ
from torchvfa.training import TrajectoryTD


def trained(env: str, steps: int) -> AdaptiveQ:
    agent = AdaptiveQ()
    Trainer(max_epochs=-1, logger=False, enable_checkpointing=False).fit(TrajectoryTD(agent, env, steps=steps, seed=0))
    return agent


def inventory(steps: int) -> dict[str, float]:
    """The long-run mean cost per period."""
    task, agent = envs.Inventory(), trained("torchvfa/Inventory-v0", steps)
    return {"agent": task.cost(agent.policy), "base-stock": task.cost(task.base_stock(16)), "best": task.optimal_cost()}


def battery(steps: int) -> dict[str, float]:
    """The discounted profit."""
    task, agent = envs.Battery(), trained("torchvfa/Battery-v0", steps)
    return {
        "agent": task.value(agent.policy),
        "thresholds": task.value(task.thresholds()),
        "best": task.optimal_value(),
    }


def option(steps: int) -> dict[str, float]:
    """The value of a put. Both policies learn from the same simulated paths, and are valued on fresh ones."""
    put, agent = envs.BermudanPut(), AdaptiveQ(gamma=1)
    paths, fresh = put.paths(steps // put.dates), put.paths(50_000, seed=1)
    agent.fit(put.transitions(paths))
    rival = put.longstaff_schwartz(paths)
    return {"agent": put.value(agent.policy, fresh), "Longstaff-Schwartz": put.value(rival, fresh), "best": put.price()}


def deep_sea(steps: int) -> dict[str, float]:
    """The return of an episode."""
    task, agent = envs.DeepSea(), trained("torchvfa/DeepSea-v0", steps)
    policies = {"agent": agent.policy, "myopic": task.always(right=False), "best": task.always(right=True)}
    return {name: float(collect(task, policy, steps=task.length).reward.sum()) for name, policy in policies.items()}


EXAMPLES = {example.__name__: example for example in (inventory, battery, option, deep_sea)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=EXAMPLES)
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args()
    for name, score in EXAMPLES[options.task](options.steps).items():
        print(f"{name}: {score:.3f}")
