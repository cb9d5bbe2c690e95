"""Block principal pivoting, for a batch of problems that share one matrix. A single problem is a batch of one."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import hardshrink, pad

from torchvfa.solvers.system import System

_ROUNDS = 30
_PATIENCE = 2  # iterations in a row that may fail to reduce the number of violated conditions
_FIRST_QUOTA = 8  # features that may enter in one iteration
_BOLD_ROUNDS = 3  # iterations before descent begins, in which all features with the wrong sign leave at once
_ROUNDS_A_FEATURE = 6  # on a coherent dictionary, descent tries a few features for each that it keeps
_WORTH_ENTERING = 0.5  # a fraction of the worst violation: most smaller ones vanish once that is fixed
_SINGULAR = 1e-9  # a pivot, relative to its diagonal entry
_CROWDED = 1e-3  # a pivot below this shows that the first guess holds near-duplicates, among which pivoting cycles
_JITTER = 2e-14  # relative to the diagonal: just enough for Cholesky to pass a dependent feature
_GROUP_ENTRIES = 2**17  # correlations that stay in the cache between two operations
_BLOCK_ENTRIES = 2**23  # 67 MB for a group's blocks of A


class Guess(NamedTuple):
    """A guess of the active set for each of B problems.

    Attributes:
        problems: ``(B,)``, their indices in the batch.
        features, signs: ``(B, s)``, the active features and their signs. A shorter list is padded with zero signs.
        sizes: ``(B, s)``, the magnitudes of the weights from which descent continues, or None before it begins.
    """

    problems: Tensor
    features: Tensor
    signs: Tensor
    sizes: Tensor | None = None

    @classmethod
    def supports(cls, x: Tensor) -> Self:
        """The signs of ``(B, k)`` weights."""
        problems, features = x.nonzero().unbind(1)
        if len(x) == 1:
            return cls(problems.new_zeros(1), features[None], x.index_select(1, features).sign_().double())
        counts = problems.bincount(minlength=len(x))[:, None]
        listed = torch.arange(int(counts.max()), device=x.device) < counts
        index = counts.new_zeros(listed.shape).masked_scatter_(listed, features)
        return cls(torch.arange(len(x), device=x.device), index, x.gather(1, index).sign_().mul_(listed).double())

    @property
    def lists(self) -> list[Tensor]:
        """The parts that have an entry for each active feature."""
        return [part for part in self[1:] if part is not None]

    def keeping(self, keep: Tensor) -> "Guess":
        """The guess with only the features where a ``(B, s)`` mask is true."""
        places = keep.cumsum(1).mul_(keep)
        shape = keep.shape[0], int(places.max()) + 1
        return Guess(self.problems, *(part.new_zeros(shape).scatter_(1, places, part)[:, 1:] for part in self.lists))

    def of(self, rows: Tensor, size: int | None = None) -> "Guess":
        """Some of the problems, none of which has more than ``size`` active features."""
        return Guess(self.problems[rows], *(part[:, :size].index_select(0, rows) for part in self.lists))


class Trial(NamedTuple):
    """The solution on a guessed active set, and how far it is from optimal.

    Attributes:
        weights: ``(B, s)``, which put each active feature's correlation on its bound.
        sizes: ``(B, s)``, the weights times their guessed signs.
        pivots: ``(B, s)``, relative to the diagonal. A tiny one marks a feature that depends on those before it.
        correlation: ``(B, k)``, b − Ax.
        excess: ``(B, k)``, how far each inactive feature's correlation is past its bound, relative to its scale.
    """

    weights: Tensor
    sizes: Tensor
    pivots: Tensor
    correlation: Tensor
    excess: Tensor


@dataclass(frozen=True)
class Exchange:
    """Block principal pivoting (Júdice & Pires, 1994): solve on a guessed active set, then swap many features.

    Attributes:
        system: A. Its vector is not used.
        vectors: ``(B, k)``, each problem's b.
        bounds: ``(k,)``, for b − Ax ∈ bounds·∂‖x‖₁. With None it solves x ≥ 0, Ax ≥ b and xᵀ(Ax − b) = 0.
        unit: ``(k,)``, the scale of each entry of b − Ax.
        tolerances: ``(B, 1)``, how far an answer may violate a condition, relative to that scale.
    """

    system: System
    vectors: Tensor
    bounds: Tensor | None
    unit: Tensor
    tolerances: Tensor

    def attempt(self, start: Tensor) -> Tensor | None:
        """The ``(k,)`` answer of a batch of one, or None as soon as the guesses stop improving.

        It takes a few factorisations where Lemke's method takes hundreds of pivots, but only if A is well conditioned.
        """
        guess, fewest, patience = Guess.supports(start[None]), math.inf, _PATIENCE
        quota, cold = max(_FIRST_QUOTA, guess.features.shape[1] // 8), not guess.features.shape[1]
        for done in range(_ROUNDS):
            size, trial = guess.features.shape[1], self._try(guess, self.vectors, semidefinite=False)
            least = _CROWDED if cold and done == 1 and self.system.symmetric else _SINGULAR
            if size and not float(trial.pivots.min()) > least:
                break
            kept = (trial.sizes > 0).view(-1).nonzero().T
            dropped, violators = size - kept.shape[1], int((trial.excess > self.tolerances).count_nonzero())
            if not (wrong := dropped + violators):
                accurate = self._accurate(guess, trial, self.tolerances)
                return torch.zeros_like(start).put_(guess.features, trial.weights) if accurate else None
            fewest, patience = min(fewest, wrong), _PATIENCE if wrong < fewest else patience - 1
            if not patience:
                break
            quota = 2 * quota if size and 4 * dropped < quota else quota
            guess = Guess(guess.problems, guess.features.take(kept), guess.signs.take(kept)) if dropped else guess
            guess = _joined(guess, trial, trial.excess.topk(min(quota, violators)).indices) if violators else guess
        return None

    def descend(self, start: Tensor) -> tuple[Tensor, Tensor]:
        """The ``(B, k)`` answers from ``(B, k)`` starts, and which of them meet every condition. The others are zero.

        A must be positive semidefinite. After the first iterations, features leave one at a time, so that the objective
        always falls (Lawson & Hanson, 1974). That takes more iterations than `attempt`, but does not cycle.
        """
        x, solved = torch.zeros_like(self.vectors), self.vectors.new_zeros(len(start), dtype=torch.bool)
        guesses, rounds, k = [Guess.supports(start)], 0, len(self.unit)
        while guesses := _regroup(guesses, k):
            size, rounds = guesses[-1].features.shape[1], rounds + 1
            if rounds > _ROUNDS + _ROUNDS_A_FEATURE * size:
                break
            quota = max(_FIRST_QUOTA, size // 2)
            guesses = [self._descend(guess, quota, rounds >= _BOLD_ROUNDS, x, solved) for guess in guesses]
        return x, solved

    def _descend(self, guess: Guess, quota: int, descending: bool, x: Tensor, solved: Tensor) -> Guess:
        """One iteration: store the answers that are optimal, and return the next guess for the other problems."""
        tolerances = self.tolerances[guess.problems]
        trial = self._try(guess, self.vectors.index_select(0, guess.problems), semidefinite=True)
        worst, entrants = _worst_of_runs(trial.excess, quota)
        entering = worst > worst.amax(1, keepdim=True).mul_(_WORTH_ENTERING).clamp_min_(tolerances)
        active, sizes, dependent = guess.signs != 0, trial.sizes, ~(trial.pivots > _SINGULAR)
        leaving = active ^ (sizes > 0)
        feasible = ~leaving.any(1, keepdim=True)
        going = ~feasible[:, 0] | entering.any(1) | dependent.any(1)
        solved[guess.problems] = done = ~going & self._accurate(guess, trial, tolerances)
        places = guess.features.add(guess.problems[:, None], alpha=x.shape[1])
        x.view(-1).scatter_add_(0, places.view(-1), trial.weights.where(done[:, None], 0).reshape(-1))
        if guess.sizes is not None:
            reach = pad((guess.sizes / (guess.sizes - sizes)).nan_to_num_(0).where(leaving, 1), (0, 1), value=1)
            step = reach.amin(1, keepdim=True)  # to where the first weight reaches zero
            leaving, sizes = leaving & (reach[:, :-1] <= step), guess.sizes.lerp(sizes, step)
            entering &= feasible
        staying = active & ~leaving & ~(dependent & feasible)
        guess, rows = _joined(guess, trial, entrants), going.nonzero()[:, 0]
        guess = guess._replace(sizes=pad(sizes, (0, entrants.shape[1])) if descending else None).of(rows)
        return guess.keeping(torch.cat([staying, entering], 1)[rows]) if len(rows) else guess

    def _try(self, guess: Guess, vectors: Tensor, *, semidefinite: bool) -> Trial:
        index, signs = guess.features, guess.signs
        weights, pivots, correlation = signs, signs, vectors
        if index.shape[1]:
            blocks, targets = self.system.blocks(index, index), self._past_bounds(vectors, guess)
            weights, pivots = (
                _solve_padded(blocks, targets, signs != 0)
                if semidefinite
                else _solve(blocks, targets, self.system.symmetric)
            )
            correlation = vectors - self.system.combinations(index, weights)
        excess = correlation / self.unit if self.bounds is None else correlation.abs().sub_(self.bounds).div_(self.unit)
        if semidefinite:  # padding repeats a feature, and must leave it as it is
            excess.scatter_add_(1, index, signs.abs().mul_(-1e100))
        else:
            excess.scatter_(1, index, 0)
        return Trial(weights, weights * signs, pivots, correlation, excess)

    def _past_bounds(self, correlation: Tensor, guess: Guess) -> Tensor:
        """``(B, s)``: how far each active feature's correlation is from the bound that it should be on."""
        found = correlation.gather(1, guess.features)
        return found if self.bounds is None else found.addcmul_(self.bounds.take(guess.features), guess.signs, value=-1)

    def _accurate(self, guess: Guess, trial: Trial, tolerances: Tensor) -> Tensor:
        """``(B,)``: whether the weights solve their equations."""
        errors = self._past_bounds(trial.correlation, guess).mul_(guess.signs).div_(self.unit.take(guess.features))
        return (errors.abs_() <= tolerances).all(1)


def _joined(guess: Guess, trial: Trial, entrants: Tensor) -> Guess:
    """A guess with ``(B, q)`` more features, each with the sign of its correlation."""
    signs = trial.correlation.gather(1, entrants).sign_()
    return Guess(guess.problems, torch.cat([guess.features, entrants], 1), torch.cat([guess.signs, signs], 1))


def _solve(blocks: Tensor, targets: Tensor, symmetric: bool) -> tuple[Tensor, Tensor]:
    """The ``(B, s)`` solutions, with zero for what is only rounding, and the pivots."""
    scale = blocks.diagonal(0, 1, 2).abs().rsqrt_().unsqueeze(2)
    blocks, targets = (blocks * scale).mul_(scale.mT), targets.unsqueeze(2) * scale
    if symmetric:  # where this fails, it leaves a diagonal entry that is not positive
        factor = torch.linalg.cholesky_ex(blocks).L
        scaled, pivots = torch.cholesky_solve(targets, factor), factor.diagonal(0, 1, 2).relu().square_()
    else:
        factors, swaps, _ = torch.linalg.lu_factor_ex(blocks)
        scaled, pivots = torch.linalg.lu_solve(factors, swaps, targets), factors.diagonal(0, 1, 2).abs()
    return hardshrink(scaled, 1e-14 * float(scaled.abs().max())).mul_(scale).squeeze(2), pivots


def _solve_padded(blocks: Tensor, targets: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
    """`_solve` for the ``active`` entries of positive semidefinite blocks, which it overwrites.

    With a linearly dependent feature, the weights come out very large, along a direction that leaves the fit unchanged
    and lowers the penalty if that is possible. Descent in that direction swaps the feature for another.
    """
    diagonal = blocks.diagonal(0, 1, 2)
    diagonal.copy_(own := diagonal.mul(1 + _JITTER).where(active, 1e300))  # so large that the weight is zero
    factors, failed = torch.linalg.cholesky_ex(blocks.mT)
    half = torch.linalg.solve_triangular(factors, targets.unsqueeze(2), upper=False)
    weights = torch.linalg.solve_triangular(factors.mT, half, upper=True).squeeze(2)
    return weights.where(active & (failed[:, None] == 0), 0), factors.diagonal(0, 1, 2).square().div_(own)


def _worst_of_runs(excess: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest entry in each of about ``count`` runs of adjacent features, and its index.

    This is several times faster than ``topk``. It also avoids picking near-duplicates, which are often adjacent.
    """
    k, run = excess.shape[1], math.ceil(excess.shape[1] / count)
    run = 2 ** (run - 1).bit_length()  # which often divides k
    padded = pad(excess, (0, -k % run), value=-math.inf) if k % run else excess
    worst, places = padded.unflatten(1, (-1, run)).max(2)
    return worst, places.add_(torch.arange(0, k, run, device=places.device))


def _regroup(guesses: list[Guess], k: int) -> list[Guess]:
    """The same problems in groups that fit the cache, sorted by the length of their lists so that few are padded."""
    if not (guesses := [guess for guess in guesses if len(guess.problems)]):
        return []
    size = max(guess.features.shape[1] for guess in guesses)
    most = max(min(max(_GROUP_ENTRIES // k, 64), _BLOCK_ENTRIES // (1 + size**2)), 1)
    if len(guesses) == 1 and len(guesses[0].problems) <= most:
        return guesses
    padded = ([guess.problems, *(pad(part, (0, size - part.shape[1])) for part in guess.lists)] for guess in guesses)
    whole = Guess(*map(torch.cat, zip(*padded, strict=True)))
    sizes, order = whole.signs.count_nonzero(1).sort()
    return [whole.of(rows, int(part[-1])) for rows, part in zip(order.split(most), sizes.split(most), strict=True)]
