"""Many regressions on one set of features. They are solved as a batch, and any that fail there one at a time."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchvfa.solvers.complementarity import complementary
from torchvfa.solvers.exchange import Exchange
from torchvfa.solvers.problem import TOLERANCE
from torchvfa.solvers.pursuit import omp
from torchvfa.solvers.screening import Screen, guess_supports
from torchvfa.solvers.selection import NEGLIGIBLE
from torchvfa.solvers.system import System
from torchvfa.solvers.wrappers import per_feature

_FEWEST = 6  # the fewest problems that are solved faster as a batch than one at a time
_FORMED_FEATURES = 8192  # the most features for which A is formed: 540 MB
_COLUMNS_A_PROBLEM = 16  # about as many columns of A as one solve fetches
_SHORT = 512  # samples, above which forming the active blocks in each round costs more than working sets do
_GUESSED_RANK = 512  # the most multiplications for each weight with which a step of ADMM costs less than it saves
_STEP_ENTRIES = 2**18  # correlations that stay in the cache through a step of OMP
_FACTOR_ENTRIES = 2**22  # 34 MB for the factors of OMP
_MARGIN = 1e-11  # an L1 answer's relative residual; Cholesky's jitter leaves about a hundredth of this
_SUSPECT = 1e-9  # a pivot relative to its diagonal entry, below which `omp` decides whether the feature is dependent


class _Gram(System):
    """A system whose symmetric matrix is stored in full, so that the blocks for a whole batch take one gather."""

    column_cost = 0

    def __init__(self, system: System) -> None:
        everything = torch.arange(len(system), device=system.vector.device)
        self.matrix = self._matrix = system.block(everything, everything).T.contiguous()
        self.vector, self.symmetric = system.vector, True

    def blocks(self, rows: Tensor, columns: Tensor) -> Tensor:
        places = torch.add(columns[:, None], rows[..., None], alpha=len(self))
        return self.matrix.view(1, -1).expand(len(rows), -1).gather(1, places.flatten(1)).view(places.shape)

    def combinations(self, index: Tensor, weights: Tensor) -> Tensor:
        return embedding_bag(index, self.matrix, per_sample_weights=weights, mode="sum")


class Batch:
    """One problem for each target of a `System.regression`. Each answer is checked as a single solver's is.

    Args:
        system: Its vector may be overwritten with the answers.
        features: The system's ``(n, k)`` features.
    """

    def __init__(self, system: System, features: Tensor) -> None:
        self._features, self._vectors = features.detach(), system.vector.reshape(len(system), -1).T.contiguous()
        self._together = len(self._vectors) >= _FEWEST
        formed = self._together and len(system) <= min(_FORMED_FEATURES, _COLUMNS_A_PROBLEM * len(self._vectors))
        self._system = _Gram(system) if formed else system

    def lasso(self, penalty: float, factors: float | Tensor) -> Tensor:
        """``(B, k)``: the answers of `complementary`."""
        vectors, bounds = self._vectors, penalty * per_feature("factors", factors, self._system)
        if not (self._together and (isinstance(self._system, _Gram) or len(self._features) <= _SHORT)):
            return torch.stack([self._lasso_alone(vector, penalty, factors) for vector in vectors])
        norms = self._system.norms()
        unit = (norms / norms.max()).where(norms > 0, 1)
        exchange = Exchange(self._system, vectors, bounds, unit, _MARGIN * _largest(vectors)[:, None])
        x, solved = exchange.descend(self._guess(bounds))
        for problem in (~solved).nonzero()[:, 0].tolist():
            x[problem] = self._lasso_alone(vectors[problem], penalty, factors)
        return x

    def omp(self, size: int) -> Tensor:
        """``(B, k)``: the answers of `omp` with the plain score and ``size`` features at most."""
        size = min(size, *self._features.shape)
        if not (self._together and size):
            return torch.stack([self._omp_alone(vector, size) for vector in self._vectors])
        screen = Screen(self._system.matrix) if isinstance(self._system, _Gram) else None
        count = max(min(_STEP_ENTRIES // len(self._system), _FACTOR_ENTRIES // size**2), _FEWEST)
        for vectors in self._vectors.split(count):
            order, weights, solved = self._pursue(vectors, size, screen)
            hard = {place: self._omp_alone(vectors[place], size) for place in (~solved).nonzero()[:, 0].tolist()}
            vectors.zero_().scatter_add_(1, order, weights)
            for place, x in hard.items():
                vectors[place] = x
        return self._vectors

    def _lasso_alone(self, vector: Tensor, penalty: float, factors: float | Tensor) -> Tensor:
        return complementary(self._system.with_vector(vector), penalty, factors=factors).x

    def _omp_alone(self, vector: Tensor, size: int) -> Tensor:
        return omp(self._system.with_vector(vector), max_features=size, score="plain").x

    def _guess(self, bounds: Tensor) -> Tensor:
        (n, k), system = self._features.shape, self._system
        if not isinstance(system, _Gram) or min(2 * n, k) > _GUESSED_RANK:
            return torch.zeros_like(self._vectors, dtype=torch.float32)
        factor = self._features.to_dense().T / n**0.5 if 2 * n < k else None
        return guess_supports(system.matrix, factor, self._vectors, bounds)

    def _pursue(self, vectors: Tensor, size: int, screen: Screen | None) -> tuple[Tensor, Tensor, Tensor]:
        """Each problem's ``(B, size)`` features and weights, and whether they passed the checks.

        `Selection` keeps a row of length k for each chosen feature, which for a batch outgrows the cache. This keeps
        only the inverse of each Cholesky factor, with the batch on the last axis, where torch vectorises.
        """
        system, count, largest = self._system, len(vectors), _largest(vectors)
        order, inverse = vectors.new_zeros(size, count, dtype=torch.long), vectors.new_zeros(size, size, count)
        weights, targets, shares = vectors.new_zeros(3, size, count)
        needed, doubtful = torch.ones_like(weights), torch.arange(count, device=vectors.device)
        if screen:
            screen.load(vectors, largest)
        for step in range(size):
            if screen:
                order[step], doubtful = screen.best(order[:step], weights[:step])
            if len(doubtful):
                fitted = system.combinations(order[:step, doubtful].T, weights[:step, doubtful].T) if step else 0
                scores, order[step, doubtful] = (vectors[doubtful] - fitted).abs_().max(1)
                needed[step, doubtful] = (scores > NEGLIGIBLE**0.5 * largest[doubtful]).double()
            column = system.blocks(order[: step + 1].T, order[step, :, None])[..., 0].T.contiguous()
            targets[step] = vectors.gather(1, order[step, :, None])[:, 0]
            known, row = inverse[:step, :step], inverse[step, : step + 1]
            overlap = (known * column[:step]).sum(1)
            pivot = column[step] - overlap.square().sum(0)
            row[:step], row[step], shares[step] = (known * overlap[:, None]).sum(0), -1, pivot / column[step]
            row.mul_(pivot.rsqrt_().nan_to_num_(0, 0).mul_(needed[step]))
            weights[: step + 1].addcmul_(row, (row * targets[: step + 1]).sum(0))
        order, weights, needed, norms = order.T.contiguous(), weights.T.contiguous(), needed.T > 0, system.norms()
        errors = (system.blocks(order, order) * weights[:, None]).sum(2).sub_(targets.T).abs_()
        accurate = errors <= TOLERANCE * (largest / norms.max())[:, None] * norms.take(order)
        return order, weights, (accurate & (shares.T > _SUSPECT) | ~needed).all(1)


def _largest(vectors: Tensor) -> Tensor:
    """Each row's largest magnitude, without the copy that ``abs`` makes."""
    return vectors.amax(1).maximum(vectors.amin(1).neg_())
