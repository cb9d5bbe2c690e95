"""TorchRL's DQN loss and soft target update, on a network whose RBF layer an Adapter grows and prunes."""

import argparse

import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from torchvfa.adapt import Adapter
from torchvfa.nn import AdaptiveRBF

ROUND, STEPS_A_ROUND = 500, 125


def main(rounds: int) -> tuple[nn.Module, DQNLoss]:
    torch.manual_seed(0)
    env = GymEnv("CartPole-v1")
    env.set_seed(0)
    network = nn.Sequential(AdaptiveRBF(4, 128), nn.Linear(128, 2))
    network[0].requires_grad_(False)  # the adapter places the units; leave this out to let gradients move them
    actor = QValueActor(network, in_keys=["observation"], spec=env.action_spec)
    explorer = TensorDictSequential(actor, EGreedyModule(env.action_spec, eps_init=0.2, eps_end=0.2))
    loss = DQNLoss(actor, action_space=env.action_spec, delay_value=True)
    loss.make_value_estimator(gamma=0.98)
    updater, optimizer = SoftUpdate(loss, tau=0.3), torch.optim.Adam(loss.parameters(), lr=0.02)
    # TorchRL keeps the target network as tensors, under the name that the actor gives to `network`.
    adapter = Adapter(
        network, optimizer, target=loss.target_value_network_params["module", "0", "module"].flatten_keys()
    )
    replay = TensorDictReplayBuffer(storage=LazyTensorStorage(50_000))

    for done in range(1, rounds + 1):
        with torch.no_grad():
            played = env.rollout(ROUND, explorer if len(replay) else None, break_when_any_done=False)
            replay.extend(played.select("observation", "action", "next"))
            batch = replay.sample(min(len(replay), 2048))
            targets = loss.value_estimator.value_estimate(batch.clone(), target_params=loss.target_value_network_params)
            adapter.step(batch["observation"], batch["action"] * (targets - network(batch["observation"])))
        for _ in range(STEPS_A_ROUND):
            optimizer.zero_grad()
            loss(replay.sample(128))["loss"].backward()
            optimizer.step()
            updater.step()
        length = ROUND / (1 + int(played["next", "done"].sum()))
        print(f"{done * ROUND:,} steps: {length:.0f} steps an episode, {network[0].n_active} units")
    return network, loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    torch.set_num_threads(1)
    main(parser.parse_args().rounds)
