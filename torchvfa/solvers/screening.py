"""Screening for batched solvers: float32 work, two to four times as fast, that reduces what is left for float64."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

_ENTRIES = 2**17  # that stay in the cache from one operation to the next
_STIFFNESS = 3.0  # ADMM's ρ, over √(penalty / max penalty). Higher suits Gaussian atoms, and lower suits coherent ones
_RELAXATION = 1.8  # below 2, where it stops converging
_STRIDE, _MOST_STRIDES = 4, 10  # iterations between two checks of the supports, and the most checks
_RESTLESS = 1.5  # sign changes per problem in a stride, above which another stride costs less than the pivots it saves


def guess_supports(gram: Tensor, factor: Tensor | None, vectors: Tensor, bounds: Tensor) -> Tensor:
    """``(B, k)`` weights whose signs are nearly those of each LASSO's answer, from a few steps of ADMM.

    Args:
        gram: A.
        factor: A ``(k, n)`` matrix with A = factor·factorᵀ, if multiplying by it twice is cheaper than by A.
        vectors, bounds: Each problem's b, and the ``(k,)`` penalties.
    """
    scales = gram.diagonal().rsqrt().nan_to_num_(posinf=0)
    bounds, sample = bounds * scales, (vectors[:256] * scales).abs_().amax(1)
    level = float(sample.where(sample > 0, torch.nan).nanmedian().nan_to_num(1))
    stiffness = max(_STIFFNESS * min(float(bounds.mean()) / level, 1) ** 0.5, 0.02)
    # ADMM in Douglas-Rachford form. The matrices multiply to A(A + stiffness·I)⁻¹, for features of unit norm.
    right = gram * scales * scales[:, None] if factor is None else factor.T * scales
    inner = right.clone() if factor is None else right @ right.T
    inner.diagonal().add_(stiffness)
    last = torch.linalg.solve(inner, right).float()
    first = [] if factor is None else [right.T.float()]
    limits, guesses = (bounds / (level * stiffness)).float(), []
    for part in vectors.split(max(_ENTRIES // len(gram), 64)):
        pull = (part * (scales / (level * stiffness))).float()
        push = pull.addmm(reduce(torch.mm, first, pull), last, beta=_RELAXATION, alpha=-_RELAXATION)
        point, held = push.clone(), push.clamp(-limits, limits)
        signs = (point - held).sign_()
        for _ in range(_MOST_STRIDES):
            for _ in range(_STRIDE):
                reflected = reduce(torch.mm, first, point.sub(held, alpha=2))
                point.add_(push).sub_(held, alpha=_RELAXATION).addmm_(reflected, last, alpha=-_RELAXATION)
                torch.clamp(point, -limits, limits, out=held)
            before, signs = signs, (point - held).sign_()
            if not before.sub_(signs).abs_().sum() > _RESTLESS * len(part):
                break
        guesses.append(signs.mul_(signs.abs().sum(1, keepdim=True) <= len(last)))  # an answer has no more than the rank
    return torch.cat(guesses)


class Screen:
    """Finds the feature with the largest |b − Ax| for each of many problems in float32, and flags doubtful cases.

    Args:
        gram: A, which must be positive semidefinite.
    """

    def __init__(self, gram: Tensor) -> None:
        self._top = float(gram.diagonal().max()) or 1.0
        self._gram = (gram / self._top).float()
        self._labels = torch.arange(len(gram), 2 * len(gram), dtype=torch.float32, device=gram.device)

    def load(self, vectors: Tensor, sizes: Tensor) -> None:
        """Load the ``(B, k)`` vectors b of the next problems, and the ``(B,)`` largest magnitude in each."""
        inverses = sizes.reciprocal().nan_to_num_(posinf=0)
        self._vectors, self._scales = (vectors * inverses[:, None]).float(), inverses * self._top

    def best(self, index: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """For ``(s, B)`` features and their weights: each problem's best feature, and the problems in doubt."""
        if len(index):
            weights = (weights * self._scales).float()
            fitted = embedding_bag(index.T, self._gram, per_sample_weights=weights.T, mode="sum")
            scores = fitted.sub_(self._vectors).abs_()
        else:
            scores = self._vectors.abs()
        # No entry of the scaled A or b exceeds one, so this bounds the rounding in the difference of two scores.
        error = weights.abs().sum(0).add_(1).mul_((len(index) + 4) * torch.finfo(torch.float32).eps)
        # The labels of the features within that of the best add up to less than 2k only if there is just one.
        total = scores.ge_(scores.amax(1).sub_(error)[:, None]).mv(self._labels).long().sub_(len(self._gram))
        return total, ((total < 0) | (total >= len(self._gram))).nonzero()[:, 0]
