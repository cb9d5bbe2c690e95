"""d3rlpy's DiscreteCQL, with its defaults and standardised observations, on the logs of `scripts.experiments.logs`.

d3rlpy pins an older Gymnasium, so install it in a virtual environment of its own, and upgrade Gymnasium there. Then:

python -m scripts.experiments.logs_d3rlpy [--steps 10000] [--seed 0] [--logs tank]
"""

import argparse
import time

import d3rlpy
import torch

from tests.methods.offline.tasks import LOGS


def run(name: str, steps: int, seed: int) -> None:
    task, logged = LOGS[name]
    data = task.logs(logged, seed)
    d3rlpy.seed(seed)
    timeouts = ~data.continues & ~data.terminated
    columns = data.state.float(), data.action, data.reward.float(), data.terminated, timeouts
    dataset = d3rlpy.dataset.MDPDataset(*(column.numpy() for column in columns), action_size=task.n_actions)
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    learner = d3rlpy.algos.DiscreteCQLConfig(observation_scaler=scaler).create()
    start = time.process_time()
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    learner.fit(dataset, n_steps=steps, n_steps_per_epoch=steps, **quiet)
    seconds = time.process_time() - start
    score = task.score(lambda state: torch.from_numpy(learner.predict(state.float().numpy())), 200)
    print(f"{name}: DiscreteCQL scores {score:.2f} after {steps:,} steps and {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", nargs="+", default=[""], help="words from the names of the logs to use")
    options = parser.parse_args()
    for log in LOGS:
        if any(part in log for part in options.logs):
            run(log, options.steps, options.seed)
