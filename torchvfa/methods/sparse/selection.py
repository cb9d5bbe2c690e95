"""Choosing among value functions on held-out transitions, without the bias of the squared TD error.

That error includes the variance of V(s′), so it favours flat values. Here candidates are compared in pairs. Let Δ be
the second's values minus the first's, and δ the TD(λ) error of their average. The second wins if the mean of Δ·δ is
positive, which means that TD would move towards it. This is linear in δ, so noise in the transitions averages out. At λ
= 1 it is exactly half the reduction in squared value error.
"""

from torch import Tensor

from torchvfa.methods.core import Backup

LAM = 0.9  # close to 1, where the test is exact, but with a bounded variance on long trajectories
_NEAR = 8  # candidates tried first as challengers: one of the next few usually wins, which saves testing the rest


def values_and_errors(now: Tensor, after: Tensor, reward: Tensor, backup: Backup) -> tuple[Tensor, Tensor]:
    """Each transition's ``(n, m)`` values and TD errors, from ``m`` candidates' ``(n, outputs, m)`` values."""
    own, ahead = backup.coefficients()
    values = (now * own[..., None]).sum(1)
    return values, reward[:, None] + (after * ahead[..., None]).sum(1) - values


def choose(values: Tensor, errors: Tensor, gamma: float) -> tuple[int, Tensor]:
    """The winner when each of ``m`` candidates, from the simplest on, is compared with the best so far.

    Args:
        values, errors: ``(n, m)``, on held-out transitions.
        gamma: The discount.

    Returns:
        The winner's index, and the ``(m,)`` margins by which it beats each candidate.
    """
    best = 0

    def first_winner(end: int | None) -> int:
        """The offset from the best of the first candidate that beats it, or 0 if there is none before ``end``."""
        return int((_margins(values[:, best:end], errors[:, best:end], 0, gamma) < 0).byte().argmax())

    while step := first_winner(best + _NEAR) or first_winner(None):
        best += step
    return best, _margins(values, errors, best, gamma)


def _margins(values: Tensor, errors: Tensor, best: int, gamma: float) -> Tensor:
    change = values - values[:, best, None]
    # Off-policy the curvature along Δ can be small or negative, so it is floored at its on-policy minimum.
    curvature = (change * (errors[:, best, None] - errors)).mean(0).abs().maximum((1 - gamma) * change.square().mean(0))
    return curvature / 2 - errors[:, best] @ change / len(change)
