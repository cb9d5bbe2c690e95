"""Bellman error basis functions (Parr, Painter-Wakefield, Li & Littman, 2007)."""

from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Batches, FiniteModel, Policy, Transitions
from torchvfa.data.sampling import reservoir_sample
from torchvfa.data.splits import hold_out
from torchvfa.data.states import distinct_rows
from torchvfa.inputs import check_count
from torchvfa.linalg import root_mean_square
from torchvfa.methods.base import CHUNK_ROWS, Method
from torchvfa.methods.core import Backup, Diagnostics
from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.core.support import Support
from torchvfa.methods.generated.bases import ErrorBasis, ForeignBasis, GaussianBasis, TabularBasis
from torchvfa.methods.generated.incremental_lstd import (
    HELD_OUT,
    IncrementalLSTD,
    Proposal,
    check_coverage,
    constant_value,
    never_ends,
)
from torchvfa.methods.generated.regression import SparseRBFRegressor
from torchvfa.methods.generated.sampled import Rows, streamed_lstd
from torchvfa.nn.csr import compressed
from torchvfa.nn.interpolators import NearestNeighbor
from torchvfa.nn.interpolators.base import Stencil

_CENTERS = 600  # at the finest scale, so that the dictionary has about twice as many units as may be used
_MAX_UNITS = 450  # for each action. LSTD is solved again after every fit, at a cost of the cube of this
_UNITS_PER_FIT = 30  # few enough that LSTD corrects the errors before many units are spent on them
_MAX_FITS = 100  # of a given regressor, all of which every prediction evaluates
_TRANSITIONS_PER_UNIT = 6  # with fewer, LSTD's weights are mostly noise
_SAMPLE_SIZE = 30_000  # transitions to generate features from: 220 MB for 450 units
_RIDGE = 1e-4  # of each feature's mean square, since overlapping units are nearly dependent


class BEBF(Method):
    """Policy evaluation by LSTD, where each new feature is the Bellman error of the solution before it.

    On a finite task that error is known, and the features are exact. Otherwise a regressor fits the TD errors, until
    its fits no longer help on held-out data. The features come from at most 30,000 transitions, and their weights from
    all of them, in memory that does not grow with the data.

    Args:
        gamma: The discount, in [0, 1].
        regressor: Anything with ``fit(x, y)`` and ``predict(x)``. Each fit, by a copy of it, is one feature, on finite
            tasks too. By default a `SparseRBFRegressor` fits the errors, and each unit that it uses is a feature.
            At the end, those that add no more than sampling noise to the values are dropped.
        max_features: By default, 450 units for each action and at most one for every six transitions. With a given
            regressor it is 100 fits, and exact features have no limit.
        n_actions, model, seed: As for `Method`.

    Attributes:
        weights, bias: The value is ``features(state) @ weights + bias``.
        support: Where the data tried each action. An untried action is valued below the others.
        angles: Each feature's angle, in degrees, to the Bellman error that it approximates. Empty if that is unknown.
    """

    weights: Tensor
    bias: Tensor
    angles: Tensor

    def __init__(
        self,
        *,
        gamma: float,
        regressor: Any = None,
        max_features: int | None = None,
        n_actions: int | None = None,
        model: Model | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(gamma=gamma, n_actions=n_actions, model=model, seed=seed)
        usable = hasattr(regressor, "fit") and hasattr(regressor, "predict") and not isinstance(regressor, type)
        if regressor is not None and not usable:
            raise TypeError(f"regressor must be an object with fit(x, y) and predict(x), got {regressor!r}.")
        self.regressor = regressor
        self.max_features = None if max_features is None else check_count("max_features", max_features)
        self.basis: ErrorBasis | None = None
        self.support = Support()
        self.register_fitted("weights", "bias", "angles")

    def fit_model(self, model: FiniteModel, policy: Any = None, *, distribution: Any = None) -> Diagnostics:
        """Learn afresh from a finite model.

        Args:
            model: The task.
            policy: In any form that the model takes. By default, uniformly random actions.
            distribution: ``(S,)``, the weights of the inner product. By default, uniform.
        """
        table = model.policy_table(policy)
        behavior = table if self.n_actions is None else torch.ones_like(table)
        probs = model.distribution(distribution)[:, None, None] * behavior[..., None] * model.transition
        state, action, successor = probs.nonzero().T
        with self.transaction():
            self.support = Support().to(self.device)
            data = self._check_batch(model.rows(behavior, state, action, successor))
            backup = self._backup(data, (lambda _: table[successor]) if self.n_actions else None)
            return self._fit_finite(data, backup, probs[state, action, successor].to(self.device))

    def features(self, state: Any) -> Tensor:
        """The generated features: ``(..., m)``, or ``(..., n_actions, m)`` for Q."""
        return self._at(self._features, state)

    def units(self) -> tuple[Tensor, Tensor] | None:
        if not isinstance(self.basis, GaussianBasis):
            return None
        return self.basis.warp.unwarp_units(self.basis.centers, 1 / self.basis.inverse_widths)

    def curves(self) -> dict[str, tuple[str, Tensor, Tensor]]:
        numbers = torch.arange(len(self.angles), device=self.device) + 1
        return {"basis/angles": ("feature", numbers, self.angles[:, None])} if len(numbers) else {}

    def _features(self, state: Tensor) -> Tensor:
        outputs = self.n_actions or 1
        features = state.new_zeros(len(state), outputs, 0) if self.basis is None else self.basis(state)
        return features if self.n_actions else features[:, 0]

    def _values(self, state: Tensor) -> Tensor:
        return self.support.lower(self._features(state) @ self.weights + self.bias.sum(), state)

    def _backup(self, data: Transitions, policy: Policy | None) -> Backup:
        return Backup.of(data, policy, gamma=self.gamma, n_actions=self.n_actions)

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        policy = self.target_policy(policy)
        data, count = reservoir_sample(batches, _SAMPLE_SIZE, self._generator(), Transitions.cat)
        complete = count == len(data)
        finite = data.is_tabular()
        data = batches.whole() if finite and not complete else data
        backup = self._backup(data, policy)
        check_coverage(backup.ratio)
        self.support = Support.of(data.state, data.action, self.n_actions)
        if finite:
            return self._fit_finite(data, backup, backup.ratio)
        sample = Rows(data, backup)
        bias = constant_value(data.reward, backup.discount, backup.ratio)
        basis = self._generate(sample, bias)
        source = [data] if complete else batches
        parts = (batch[start : start + CHUNK_ROWS] for batch in source for start in range(0, len(batch), CHUNK_ROWS))
        chunks = (Rows(part, self._backup(part, policy)) for part in parts)
        weights, bias = streamed_lstd(basis, chunks, bias, _RIDGE)
        self.basis, self.weights, self.bias, self.angles = basis, weights, bias, bias[:0]
        return self._report(sample.reward(bias) - weights @ torch.sub(*sample.features(basis)))

    def _generate(self, sample: Rows, bias: Tensor) -> ErrorBasis:
        """Fit features to the sample's TD errors, one fit after another."""
        data, backup, outputs = sample.data, sample.backup, self.n_actions or 1
        held, basis = hold_out(data, HELD_OUT, self._generator()), self._new_basis(finite=False)
        units = min(_MAX_UNITS * outputs, max(len(data) // _TRANSITIONS_PER_UNIT, _UNITS_PER_FIT))
        limit = self.max_features or (units if self.regressor is None else _MAX_FITS)
        lstd = IncrementalLSTD(
            sample.reward(bias), backup.ratio, held, limit, _RIDGE, centered=never_ends(backup.discount)
        )
        learn = basis.learner(data.state[~held].double(), backup.action[~held], outputs)

        def propose(errors: Tensor) -> Proposal:
            functions, fit = learn((backup.ratio * errors)[~held])
            features, next_features = sample.features(functions)
            return Proposal(features, next_features, fit @ features)

        lstd.grow(propose)
        basis.keep(lstd.size)
        if isinstance(basis, GaussianBasis):
            basis.select(lstd.essential())
        return basis

    def _fit_finite(self, data: Transitions, backup: Backup, weights: Tensor) -> Diagnostics:
        """Merge the transitions of each state and action into their mean, whose TD error is the Bellman error."""
        rows, outputs = weights.nonzero()[:, 0], self.n_actions or 1
        state, action, weights = data.state[rows].double(), backup.action[rows], weights[rows]
        first, group = distinct_rows(torch.cat([state, action[:, None]], 1))
        masses = group.bincount(weights)
        shares, state, action = weights / masses[group], state[first], action[first]
        cells = NearestNeighbor(state)
        here, there = cells.stencil(state).index[:, 0], cells.stencil(data.next_state[rows].double()).index
        onward = Stencil(
            there * outputs + torch.arange(outputs, device=self.device),
            (shares * backup.discount[rows])[:, None] * backup.next_probs[rows],
        )
        moves = compressed(onward.matrix(len(cells.basis) * outputs, rows=group))
        self.basis = self._new_basis(finite=True)
        learn, angles = self.basis.learner(state, action, outputs), []

        def propose(errors: Tensor) -> Proposal:
            table = learn(errors)[0](cells.basis)[..., 0]
            angles.append(_angle(table[here, action], errors, masses))
            return Proposal.single(table[here, action], moves @ table.flatten())

        limit = self.max_features or (len(state) if self.regressor is None else _MAX_FITS)
        reward = group.bincount(shares * data.reward[rows])
        lstd = IncrementalLSTD(reward, masses, torch.zeros_like(reward, dtype=torch.bool), min(limit, len(state)))
        lstd.grow(propose)
        self.basis.keep(lstd.size)
        self.bias, self.weights, self.angles = reward[:0], lstd.coefficients, reward.new_tensor(angles[: lstd.size])
        return self._report(lstd.errors) | {"basis/max_angle": max(angles[: lstd.size], default=0.0)}

    def _report(self, errors: Tensor) -> Diagnostics:
        return {"value/bellman_error": root_mean_square(errors), "basis/n_active": len(self.weights)}

    def _new_basis(self, *, finite: bool) -> ErrorBasis:
        if self.regressor is not None:
            return ForeignBasis(self.regressor, self.seed).to(self.device)
        if finite:
            return TabularBasis().to(self.device)
        return GaussianBasis(
            SparseRBFRegressor(max_centers=_CENTERS, penalty=0, max_units=_UNITS_PER_FIT, seed=self.seed)
        ).to(self.device)

    def _make_room(self, state: dict[str, Any], prefix: str) -> None:
        super()._make_room(state, prefix)
        if not any(key.startswith(f"{prefix}basis.") for key in state):
            self.basis = None
        elif not isinstance(self.basis, ForeignBasis):  # which keeps its fits if they still match
            self.basis = self._new_basis(finite=f"{prefix}basis.table" in state)


def _angle(first: Tensor, second: Tensor, weights: Tensor) -> float:
    """The angle in degrees under a weighted inner product, by a formula that stays accurate near zero."""
    u, v = (torch.nn.functional.normalize(vector * weights.sqrt(), dim=0, eps=1e-300) for vector in (first, second))
    return float(2 * torch.atan2((u - v).norm(), (u + v).norm()).rad2deg())
