"""A hard-exploration task: a distant reward behind small costs, which random actions almost never find."""

from typing import Any

import numpy as np
from torch import Tensor

from torchvfa.data import Policy
from torchvfa.envs.base import Domain
from torchvfa.inputs import check_count, check_memory

_TOTAL_COST = 0.01  # of going right at every step


class DeepSea(Domain):
    """``torchvfa/DeepSea-v0``: a hard-exploration chain (Osband et al., 2019).

    Each step descends one row of a square grid, and moves left or right. Going right costs 0.01/``length``, and going
    right at every step earns 1 at the end. So the optimal return is 0.99, and the myopic one is 0. A random episode
    finds the reward with probability 2^−``length``. The cell is observed as a one-hot Box, which is all zeros after the
    last step.

    Args:
        length: The steps in an episode.
        layout: Seeds which of the two actions goes right in each cell.
    """

    optimal_return = 1 - _TOTAL_COST

    def __init__(self, length: int = 14, layout: int = 0) -> None:
        self.length = check_count("length", length)
        check_memory("The grid", 10 * self.length**2, "Lower length.")
        super().__init__(np.zeros(self.length**2), np.ones(self.length**2), 2)
        self._right = np.random.default_rng(check_count("layout", layout, 0)).integers(2, size=self.length**2)

    def always(self, *, right: bool) -> Policy:
        """The optimal policy, which always goes right, or the myopic one, which never does."""

        def policy(state: Tensor) -> Any:
            return self._right[state.argmax(1).numpy(force=True)] ^ (not right)

        return policy

    def _start(self) -> list[float]:
        return self._observe(0, 0)

    def _advance(self, state: list[float], action: int) -> tuple[list[float], float, bool]:
        cell = state.index(max(state))
        row, column = divmod(cell, self.length)
        right = action == int(self._right[cell])
        reward = right * ((column == self.length - 1) - _TOTAL_COST / self.length)
        column = min(column + 1, self.length - 1) if right else max(column - 1, 0)
        return self._observe(row + 1, column), reward, row + 1 == self.length

    def _observe(self, row: int, column: int) -> list[float]:
        code = [0.0] * self.length**2
        if row < self.length:
            code[row * self.length + column] = 1.0
        return code
