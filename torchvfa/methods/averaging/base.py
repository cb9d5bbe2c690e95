"""What the averaging methods share: a backup that contracts, and the iteration that finds its fixed point."""

import math
from collections.abc import Callable

from torch import Tensor

from torchvfa.data import Spaces
from torchvfa.functional.actions import TIE
from torchvfa.methods.base import DivergenceError, Method
from torchvfa.methods.fixed_point import iterate

_TOLERANCE = 1e-9
_CYCLE = 12
_MAX_BACKUPS = 200_000


class Averager(Method):
    """A control method that learns Q as weighted means of r + γ·max Q."""

    controls = True

    def _infers_actions(self, spaces: Spaces) -> bool:
        return True

    def _solve(self, backup: Callable[[Tensor], Tensor], values: Tensor) -> tuple[Tensor, int]:
        """The fixed point of ``backup`` from ``values`` on, and the number of backups that it took."""
        best, best_at = math.inf, 0
        for done in range(_CYCLE, _MAX_BACKUPS, _CYCLE):
            # Without a discount there may be many fixed points, and a leap could land on a wrong one.
            values, change = iterate(backup, values, _CYCLE, leap=self.gamma < 1)
            if change <= _TOLERANCE * max(1 - self.gamma, 1e-4) * float(values.abs().max()):
                return values, done
            if change < (1 - 1e-8) * best:
                best, best_at = change, done
            elif done - best_at > len(values) + 100:  # longer than any path to a terminal state
                break
        raise DivergenceError(
            f"{type(self).__name__}'s values were still changing after {done:,} backups. With gamma = {self.gamma}, "
            "some states of the data seem never to reach a terminal one. Lower gamma."
        )


def fill_untried(q: Tensor, tried: Tensor) -> Tensor:
    """Put the ``(n, n_actions)`` values of actions without data just below the worst that has some.

    Then no policy prefers them and no backup reads them. A state with no data at all gets the worst value of any.
    """
    worst = q.masked_fill(~tried, math.inf).amin(1, keepdim=True)
    worst = worst.where(tried.any(1, keepdim=True), worst.min())
    return q.where(tried, worst - 10 * TIE * worst.abs())
