"""Regression of action values in which actions differ only as far as the data insist."""

import torch
from torch import Tensor

SHARED_RIDGE = 0.01
_GRAM_ROWS = 1024


def action_grams(phi: Tensor, action: Tensor, n_actions: int) -> Tensor:
    """ΦₐᵀΦₐ for each action, ``(n_actions, k, k)`` in float64, from ``(n, k)`` features."""
    grams = phi.new_zeros(n_actions, phi.shape[1], phi.shape[1], dtype=torch.float64)
    for a, gram in enumerate(grams):
        for rows in (action == a).nonzero()[:, 0].split(_GRAM_ROWS):
            block = phi.index_select(0, rows).double()  # in float32, repeated states make the sum indefinite
            gram.addmm_(block.T, block)
    return grams


class ActionRidge:
    """Solves min Σₐ ‖Φₐ(v + dₐ) − yₐ‖² + shrinkage·Σₐ ‖dₐ‖², with a small ridge on the shared weights v.

    An action that is rare in some region gets the shared value there, not zero and not noise.

    Args:
        grams: From `action_grams`.
        shrinkage: The ridge on the differences, in units of samples at a unit's centre.
    """

    def __init__(self, grams: Tensor, shrinkage: float) -> None:
        eye, self.shrinkage = torch.eye(grams.shape[1]).to(grams), shrinkage
        self._inverses = _inverse(grams + self.shrinkage * eye)
        # With each dₐ eliminated, v solves one k × k system.
        reduced = self.shrinkage * (eye - self.shrinkage * self._inverses).sum(0)
        self._shared = _inverse(reduced + SHARED_RIDGE * eye)

    def __call__(self, moments: Tensor) -> Tensor:
        """The ``(k, n_actions)`` weights v + dₐ, from the ``(n_actions, k)`` moments Φₐᵀyₐ."""
        own = (moments.double()[:, None] @ self._inverses)[:, 0]
        shared = self.shrinkage * own.sum(0) @ self._shared
        return (own + self.shrinkage * shared @ self._inverses).T


def _inverse(matrices: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(matrices))
