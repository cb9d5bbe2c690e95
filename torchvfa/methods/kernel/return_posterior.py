"""GP regression on returns that bootstrap from V wherever a trajectory is truncated.

Such a return is G + γᵗV(end). The papers treat V(end) as a second regressor, but under stochastic transitions it is
correlated with the noise, which flattens V as in Bellman residual minimisation. Here it is part of the target, and V is
the fixed point, as in LSTD(1). The two agree if all episodes terminate.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvfa.data.states import stack_states
from torchvfa.functional import eligibility_traces
from torchvfa.linalg import add_gram
from torchvfa.methods.kernel.dictionary import Dictionary
from torchvfa.methods.kernel.exact_posterior import Gram
from torchvfa.methods.kernel.matrices import cholesky, regularized, solver, spectral_radius
from torchvfa.methods.kernel.model_value import Regressions, safe_radius
from torchvfa.methods.kernel.observations import Prefix, sparse_matrix
from torchvfa.methods.kernel.sparse_posterior import SparsePosterior
from torchvfa.methods.kernel.steps import Steps


class ReturnPosterior(SparsePosterior):
    """The sums of (ZᵀZ − C + σ²I)·θ = ZᵀG, where C = Σ γᵗ·z·z(end)ᵀ.

    Args:
        overlaps: Whether variances account for the rewards that the returns along a trajectory share. Otherwise they
            take each return's noise to be independent, as the papers do.

    Attributes:
        coupling: C.
        scatter: The covariance of ZᵀG over σ², if ``overlaps``. It is the Gram matrix of the eligibility traces, each
            divided by √(Σ γ²ᵗ), which turns the variance of a return into that of one TD error.
    """

    coupling: Tensor
    scatter: Tensor

    def __init__(self, *, overlaps: bool) -> None:
        super().__init__()
        self.overlaps = overlaps
        self._matrices += ["coupling", "scatter"] if overlaps else ["coupling"]
        self.register_fitted("coupling", "scatter")

    def mean(self, noise: float, gamma: float) -> Tensor:
        """θ, with σ² raised if bootstrapping would diverge."""
        if not self.coupling.any():
            return super().mean(noise, gamma)
        regressions = Regressions(self.gram, self.coupling, self.target)
        return regressions.solve(1.0, None, self._resolved(noise), below=safe_radius(gamma)).weights

    def precision_factor(self, noise: float) -> Tensor:
        """A triangular factor of Aᵀ(scatter + σ²I)⁻¹A, for A = ZᵀZ − C + σ²I. θ's precision is that over σ²."""
        noise = self._resolved(noise)
        middle = cholesky(self.scatter if self.overlaps else self.gram, noise)
        root = torch.linalg.solve_triangular(middle, regularized(self.gram, noise).sub_(self.coupling), upper=False)
        return torch.linalg.qr(root, mode="r").R.mT

    def _observe(
        self, cover: Callable[[Tensor], Tensor], steps: Steps, gamma: float, prefix: Prefix | None, *, counted: bool
    ) -> Prefix | None:
        """Here the prefix's weight·features is the incoming eligibility trace, and weight² is its Σ γ²ᵗ."""
        continues = steps.continues
        features = cover(stack_states(steps.point, steps.next_point, continues, steps.alive)[0])
        own, ends = features[: len(steps)], features[len(steps) :]
        returns, reach = _returns(steps, gamma)
        pooled, depths = reach.t() @ own, _depths(continues, gamma, prefix)
        earlier = torch.zeros_like(own[0])  # the eligibility trace of the transitions before these
        if prefix is not None:
            known = len(prefix.features)
            own[0, known:] = 0  # the features from which the last call bootstrapped, whose term is now removed
            earlier = pad(prefix.weight * prefix.features, (0, len(earlier) - known)) - own[0]
            pooled.addr_(reach[0].to_dense(), earlier)
        if counted:
            add_gram(self.gram, own)
            self.target.addmv_(own.mT, returns).add_(earlier * returns[0])
            self.coupling.addmm_(pooled.mT, ends)
            if prefix is not None:
                self.coupling.addr_(earlier, own[0], alpha=-1)
            if self.overlaps:
                traces = eligibility_traces(torch.cat([own[:1] + earlier, own[1:]]), gamma * continues.double())
                add_gram(self.scatter, traces * depths.rsqrt()[:, None])
        if not (steps.goes_on[-1] and steps[-1:].alive):
            return None
        weight = (1 + gamma**2 * depths[-1]).sqrt()
        return Prefix((pooled[-1] + ends[-1]) / weight, weight, 0 * weight)


def bootstrapped_weights(dictionary: Dictionary, steps: Steps, gamma: float, noise: float) -> Tensor:
    """The same solution with a centre at every transition, found by solving for V at the truncations."""
    returns, reach = _returns(steps, gamma)
    gram, columns = Gram(dictionary, steps.point).dense(upper=False), torch.cat([returns[:, None], reach.to_dense()], 1)
    to_ends = dictionary.gram(steps.next_point[steps.alive & ~steps.continues], steps.point)
    while True:
        weights = solver(gram, noise)(columns)
        values, onward = (to_ends @ weights).tensor_split([1], 1)
        if spectral_radius(onward.mv, onward[0]) < safe_radius(gamma):
            break
        noise *= 3
    return weights[:, 0] + weights[:, 1:] @ torch.linalg.solve(regularized(-onward, 1.0), values[:, 0])


def _returns(steps: Steps, gamma: float) -> tuple[Tensor, Tensor]:
    """The ``(n,)`` returns, and a sparse ``(n, truncations)`` matrix of the discounts on V at the truncations."""
    returns, last, reach = steps.returns(gamma)
    cut, rows = steps.alive & ~steps.continues, steps.alive[last].nonzero()[:, 0]
    return returns, sparse_matrix(rows, cut.cumsum(0)[last[rows]] - 1, reach[rows], (len(steps), int(cut.sum())))


def _depths(continues: Tensor, gamma: float, prefix: Prefix | None) -> Tensor:
    """Σ γ²ᵗ over each transition and those before it in its trajectory."""
    entering = torch.ones_like(continues, dtype=torch.float64)
    entering[0] = 1 if prefix is None else prefix.weight**2
    return eligibility_traces(entering[:, None], gamma**2 * continues.double())[:, 0]
