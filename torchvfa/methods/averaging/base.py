"""What the averaging methods share: a backup that contracts, and the iteration that finds its fixed point."""

from collections.abc import Callable

from torch import Tensor

from torchvfa.data import Spaces, Transitions
from torchvfa.methods.averaging.smoothing import Smoother
from torchvfa.methods.base import Method
from torchvfa.methods.core import Diagnostics, DivergenceError
from torchvfa.methods.core.fixed_point import FixedPoint, fixed_point, step_tolerance

_ERROR, _TABULAR_ERROR = 1e-9, 1e-12  # relative tolerances. A finite task has an exact answer, so it gets more digits
_MAX_BACKUPS = 200_000  # enough for γ = 0.9999 without extrapolation


class Averager(Method, abstract=True):
    """A control method that learns Q as weighted means of r + γ·max Q."""

    controls = True

    def _infers_actions(self, spaces: Spaces) -> bool:
        return True

    def _fit_smoothly(
        self, data: Transitions, smoother: Smoother, fit: Callable[[Transitions, float], tuple[Tensor, Diagnostics]]
    ) -> Diagnostics:
        """Fit to denoised rewards, and once more at a coarser resolution if the transitions are noisy too.

        Args:
            fit: Fits at the default resolution divided by a factor, and returns the ``(n,)`` targets and diagnostics.
        """
        data = data.with_reward(smoother.denoised(data.reward))
        targets, diagnostics = fit(data, 1.0)
        if (coarsening := smoother.coarsening(targets)) > 1:
            diagnostics = fit(data, coarsening)[1]
        return diagnostics | {"basis/coarsening": coarsening}

    def _solve(self, backup: Callable[[Tensor], Tensor], values: Tensor, *, tabular: bool) -> FixedPoint:
        """The fixed point of ``backup``, starting from ``values``."""
        result = fixed_point(
            backup,
            values,
            tolerance=step_tolerance(self.gamma, _TABULAR_ERROR if tabular else _ERROR),
            max_steps=_MAX_BACKUPS,
            extrapolate=self.gamma < 1,
            patience=len(values) + 100,  # longer than any path to a terminal state
        )
        if self.gamma == 1 and not result.converged:  # an average keeps changing only if it grows without bound
            raise DivergenceError(
                f"{type(self).__name__}'s values were still changing after {result.steps:,} backups. With gamma = 1, "
                "some states of the data seem never to reach a terminal one. Lower gamma."
            )
        return result
