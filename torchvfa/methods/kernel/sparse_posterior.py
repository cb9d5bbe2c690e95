"""GPTD's online sparse posterior (Engel, Mannor & Meir, 2005), in information form and a chunk at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchvfa.linalg import add_gram, cholesky_solver
from torchvfa.methods.kernel.dictionary import Dictionary
from torchvfa.methods.kernel.matrices import cholesky
from torchvfa.methods.kernel.observations import Observations, Prefix
from torchvfa.methods.kernel.steps import Steps
from torchvfa.serialization import FittedModule

_COARSEST = 0.5  # the largest tolerance. Beyond it, the centres would miss most of a state's k(s, s)


class SparsePosterior(FittedModule):
    """The sums XᵀX and Xᵀy over observations y = X·θ + noise, where V = z·θ on a dictionary's features z, θ ~ N(0, I).

    Args:
        white: As for `Observations`.

    Attributes:
        tolerance: The dictionary's present threshold for admitting a centre.
    """

    gram: Tensor
    target: Tensor
    tolerance: Tensor
    awaited: Tensor  # the point at which the last trajectory would go on, ...
    prefix: Tensor  # ... and its `Prefix`: the weight, the offset and the features

    def __init__(self, *, white: bool = False) -> None:
        super().__init__()
        self.white = white
        self._matrices = ["gram"]  # the names of the (m, m) sums
        self.register_fitted("gram", "target", "tolerance", "awaited", "prefix")

    def reset(self, tolerance: float | None = None) -> None:
        """Forget all transitions."""
        self._change(lambda matrix: matrix.new_empty(0, 0), self.target.new_empty(0))
        self.awaited = self.prefix = self.gram.new_empty(0)
        self.tolerance = self.gram.new_tensor([] if tolerance is None else tolerance)

    def add(self, dictionary: Dictionary, steps: Steps, gamma: float, *, limit: int, counted: bool = True) -> None:
        """Add transitions, and let ``dictionary`` grow to cover them. A trajectory may go on from the last call.

        Transitions that are not ``counted`` are summed by another process. This one only keeps its dictionary and its
        unfinished trajectory the same as that one's.
        """
        if not counted and len(dictionary) >= limit and len(ends := (self.white | ~steps.continues).nonzero()) > 1:
            steps, self.awaited = steps[int(ends[-2]) + 1 :], self.gram.new_empty(0)  # only the last trajectory matters
        # `Transitions.resumes` would not do: here a trajectory also ends where its action leaves the policy.
        prefix = Prefix(self.prefix[2:], *self.prefix[:2]) if torch.equal(self.awaited, steps.point[0]) else None
        self.awaited = self.prefix = self.gram.new_empty(0)
        summary = self._observe(partial(self._cover, dictionary, limit), steps, gamma, prefix, counted=counted)
        if summary is not None:
            self.prefix = torch.cat([torch.stack([summary.weight, summary.offset]), summary.features])
            self.awaited = steps.next_point[-1].clone()

    def totals(self) -> list[Tensor]:
        """The tensors that add up over processes."""
        return [getattr(self, name) for name in self._matrices] + [self.target]

    def make_room(self, dictionary: Dictionary, points: Tensor, limit: int) -> Dictionary:
        """``dictionary``, or a coarser one if it is full and does not cover ``points``. The sums move to that one.

        Otherwise the first episodes would use up the centres, and states that come later would get none.
        """
        if len(self.target) < limit or self.tolerance >= _COARSEST:
            return dictionary
        if dictionary.gaps(points, dictionary.features(points)).max() <= 4 * self.tolerance:
            return dictionary
        coarse, both = dictionary.blank(), torch.cat([dictionary.centers, points])
        features = coarse.cover(both, float(self.tolerance), max(limit * 4 // 5, 1))
        self.tolerance = coarse.gaps(both, features).max().clamp(float(self.tolerance), _COARSEST)
        overlap = dictionary.whiten(features[: len(dictionary)].mT.contiguous())
        self._change(lambda matrix: overlap @ matrix @ overlap.mT, overlap @ self.target)
        if len(self.prefix):
            self.prefix = torch.cat([self.prefix[:2], overlap @ self.prefix[2:]])
        return coarse

    def forget(self, share: float) -> None:
        """Reduce the weight of all transitions so far by ``share``."""
        self._change(lambda matrix: (1 - share) * matrix, (1 - share) * self.target)

    def precision_factor(self, noise: float) -> Tensor:
        """The Cholesky factor of XᵀX + σ²I, with σ² no less than the rounding error in the sums."""
        return cholesky(self.gram, self._resolved(noise))

    def mean(self, noise: float, gamma: float) -> Tensor:
        """The posterior mean of θ."""
        return cholesky_solver(cholesky(self.gram, self._resolved(noise)))(self.target)

    def _cover(self, dictionary: Dictionary, limit: int, points: Tensor) -> Tensor:
        """The points' features, once the dictionary and the sums have grown to cover them."""
        features = dictionary.cover(points, float(self.tolerance), limit)
        if added := len(dictionary) - len(self.target):
            self._change(lambda matrix: pad(matrix, (0, added, 0, added)), pad(self.target, (0, added)))
        return features

    def _change(self, change: Callable[[Tensor], Tensor], target: Tensor) -> None:
        for name in self._matrices:
            setattr(self, name, change(getattr(self, name)))
        self.target = target

    def _observe(
        self, cover: Callable[[Tensor], Tensor], steps: Steps, gamma: float, prefix: Prefix | None, *, counted: bool
    ) -> Prefix | None:
        """Add to the sums, and summarise the last trajectory if it may go on."""
        observations = Observations(steps, gamma, white=self.white, prefix=prefix)
        features = cover(observations.points)
        if prefix is not None:
            features[0] = pad(prefix.features, (0, features.shape[1] - len(prefix.features)))
        if counted:
            observed = observations(features)
            add_gram(self.gram, observed)
            self.target.addmv_(observed.mT, observations.target)
        return observations.summary(features) if not self.white and steps.goes_on[-1] and steps[-1:].alive else None

    def _resolved(self, noise: float) -> float:
        return max(noise, 1e-15 * float(self.gram.trace()), 1e-300)
