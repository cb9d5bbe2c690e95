"""Time a SARSA(λ) update against MushroomRL's true online SARSA, and the bases against MushroomRL's."""

import gymnasium as gym
import numpy as np
import torch
from mushroom_rl.algorithms.value import TrueOnlineSARSALambda
from mushroom_rl.core import MDPInfo
from mushroom_rl.features import Features
from mushroom_rl.features.basis import FourierBasis, GaussianRBF
from mushroom_rl.features.tiles import Tiles
from mushroom_rl.policy import EpsGreedy
from mushroom_rl.utils.spaces import Box, Discrete
from threadpoolctl import threadpool_limits

from scripts.benchmarks.timing import print_table, race
from torchvfa import Transitions, collect
from torchvfa.methods import SARSA, TDC
from torchvfa.nn import Fourier, RBFGrid, TileCoding

STEPS = 1000


def updates(name: str, data: Transitions, ours: torch.nn.Module, theirs: Features) -> list[object]:
    """Microseconds per update, features included."""
    low, high = (side.numpy() for side in data.spaces.bounds)
    shapes = {"input_shape": (theirs.size,), "output_shape": (3,), "n_actions": 3}
    info, step_size = MDPInfo(Box(low, high), Discrete(3), 0.99, 200), 0.1 / theirs.size
    peer = TrueOnlineSARSALambda(info, EpsGreedy(0.0), lambda *_: step_size, 0.9, theirs, shapes)
    columns = data.state, data.action[:, None], data.reward, data.next_state, data.terminated, data.truncated
    samples = [[sample] for sample in zip(*(column.numpy() for column in columns), strict=True)]
    sarsa, tdc = SARSA(ours, gamma=0.99, step_size=step_size), TDC(ours, gamma=0.99, n_actions=3)
    rivals = {
        "peer": lambda: [peer.fit(sample) for sample in samples],
        "whole": lambda: sarsa.update(data),
        "short": lambda: [sarsa.update(data[first : first + 100]) for first in range(0, STEPS, 100)],
        "tdc": lambda: tdc.update(data),
    }
    times = {rival: 1e6 * seconds / STEPS for rival, seconds in race(rivals, budget=0.6).items()}
    return [name, *times.values(), f"{times['peer'] / times['whole']:.1f}×"]


def features(name: str, state: torch.Tensor, ours: torch.nn.Module, theirs: Features) -> list[object]:
    """Microseconds per state, in a batch and one at a time."""
    array, rows = state.numpy(), state[:100].unbind()
    rivals = {
        "peer": lambda: theirs(array),
        "batch": lambda: ours(state),
        "single": lambda: [ours(row) for row in rows],
    }
    times = race(rivals, budget=0.3)
    return [name, 1e6 * times["peer"] / STEPS, 1e6 * times["batch"] / STEPS, 1e6 * times["single"] / len(rows)]


def main() -> None:
    torch.set_num_threads(1)
    data, space = collect("MountainCar-v0", steps=STEPS, seed=0), gym.make("MountainCar-v0").observation_space
    low, high = space.low, space.high
    cases = {
        "8 tilings of 9 × 9": (TileCoding(low, high, 8, 8), Features(tilings=Tiles.generate(8, [9, 9], low, high))),
        "16 tilings of 65 × 65": (
            TileCoding(low, high, 64, 16),
            Features(tilings=Tiles.generate(16, [65, 65], low, high)),
        ),
        "Fourier, order 7": (Fourier(low, high, 7), Features(basis_list=FourierBasis.generate(low, high, 7))),
        "RBF, 10 × 10": (RBFGrid(low, high, 10), Features(basis_list=GaussianRBF.generate([10, 10], low, high))),
    }
    print_table(
        ["µs per state", "MushroomRL", "torchvfa, batch", "torchvfa, one state"],
        (features(name, data.state.double(), *pair) for name, pair in cases.items()),
    )
    for order in (7, 31):  # the peer at its best, with its Python loop over features replaced by one product
        basis = Fourier(low, high, order)
        waves = np.pi * basis.frequencies.numpy() / (high - low)
        vectorised = Features(n_outputs=len(waves), function=lambda state, waves=waves: np.cos(waves @ (state - low)))
        cases[f"Fourier, order {order}, vectorised for the peer"] = basis, vectorised
    print_table(
        ["µs per update", "MushroomRL", "SARSA", "SARSA, 100 transitions a call", "TDC", "speed-up"],
        (updates(name, data, *pair) for name, pair in cases.items()),
    )


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
