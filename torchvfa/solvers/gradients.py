"""Implicit differentiation of the solvers' answers.

Under almost every small change to a problem, the active features and their signs stay the same, so the answer is that
of one small linear system. Each function here solves that system again under autograd, and attaches its derivatives, of
any order, to the solver's answer. Where a feature is about to enter or leave, the derivatives are one-sided, with that
feature inactive.
"""

from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_tensor
from torchvfa.solvers.system import System

_SHARED_FEATURES = 4096  # the most for which a batch forms its part of A at once: 134 MB


def needs_gradient(*arguments: Any) -> bool:
    """Whether autograd is on, and any of these systems, tensors or numbers requires a gradient."""
    return torch.is_grad_enabled() and any(getattr(argument, "requires_grad", False) for argument in arguments)


def with_gradient_of(value: Tensor, twin: Tensor) -> Tensor:
    """``value``, with the derivatives of a ``twin`` that equals it up to rounding."""
    return value + (twin - twin.detach())


def ridged_equations(system: System, ridge: Any, index: Tensor) -> tuple[Tensor, Tensor]:
    """A + diag(ridge) and b, on the features at ``index``."""
    matrix, vector = system.equations(index)
    return matrix + _at(ridge, index).diag(), vector


def lcp_gradient(system: System, x: Tensor) -> Tensor:
    """The positive entries solve Mx + q = 0."""
    index = x.nonzero()[:, 0]
    matrix, vector = system.equations(index)
    return _lend(x, index, torch.linalg.solve(matrix, -vector))


def l1_gradient(system: System, x: Tensor, penalty: Any, factors: Any, ridge: Any) -> Tensor:
    """The active weights solve Ax = b − penalty·factors·signs."""
    index = x.nonzero()[:, 0]
    matrix, vector = ridged_equations(system, ridge, index)
    bounds = _at(penalty, index) * _at(factors, index)
    return _lend(x, index, torch.linalg.solve(matrix, vector - bounds * x[index].sign()))


def capped_l1_gradient(system: System, x: Tensor, factors: Any, ridge: Any) -> Tensor:
    """Where ``max_features`` ends a path, the penalty is one more unknown: the next feature is just on its bound."""
    with torch.no_grad():
        correlation = system.correlation(x)
        pressure = correlation.abs() / _at(factors, torch.arange(len(x), device=x.device))
        entrant = pressure.nan_to_num(0, 0).where(x == 0, -1).argmax()[None]
    active = x.nonzero()[:, 0]
    index, signs = torch.cat([active, entrant]), torch.cat([x[active], correlation[entrant]]).sign()
    matrix, vector = ridged_equations(system, ridge, index)
    bordered = torch.column_stack([matrix[:, :-1], _at(factors, index) * signs])
    return _lend(x, active, torch.linalg.solve(bordered, vector)[:-1])


def batch_gradient(system: System, x: Tensor, penalty: Any, factors: Any) -> Tensor:
    """`l1_gradient` for the ``(B, k)`` answers to a regression's B targets. For OMP, the penalty is zero."""
    size = int(x.count_nonzero(1).max())
    index = x.abs().topk(size).indices  # a shorter list is padded with inactive features
    weights, parts = x.gather(1, index), []
    count = len(x) if len(system) <= _SHARED_FEATURES else max(_SHARED_FEATURES // max(size, 1), 1)
    for start in range(0, len(x), count):
        problems = slice(start, start + count)
        features, places = index[problems].unique(return_inverse=True)
        (matrix, vectors), signs = system.equations(features), weights[problems].sign()
        vectors = (vectors if vectors.ndim == 2 else vectors[:, None]).T[problems]
        active, bounds = signs.abs(), _at(penalty, features) * _at(factors, features)
        blocks = matrix[places[..., None], places[:, None]] * (active[..., None] * active[:, None])
        targets = vectors.gather(1, places) * active - bounds[places] * signs
        factor = torch.linalg.cholesky(blocks + (1 - active).diag_embed())
        parts.append(torch.cholesky_solve(targets[..., None], factor)[..., 0])
    return x.scatter(1, index, with_gradient_of(weights, torch.cat(parts)))


def _lend(x: Tensor, index: Tensor, twin: Tensor) -> Tensor:
    return x.index_copy(0, index, with_gradient_of(x[index], twin))


def _at(option: Any, index: Tensor) -> Tensor:
    """The entries at ``index`` of an option that has been checked to be one number, or one for each feature."""
    values = as_tensor("option", option, dtype=torch.float64, device=index.device)
    return values.expand(index.shape) if values.ndim == 0 else values.reshape(-1)[index]
