"""Value pursuit iteration (Farahmand & Precup, 2012)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Batches, Policy, Spaces, Transitions
from torchvfa.data.states import distinct_rows, usual_range
from torchvfa.data.warp import Warp
from torchvfa.functional import Bounds, clip_in_order, return_bounds, taken
from torchvfa.inputs import as_matrix, check_callable, check_count, check_memory, check_number
from torchvfa.linalg import root_mean_square
from torchvfa.methods.base import CHUNK_ROWS, Method
from torchvfa.methods.core import Diagnostics, DivergenceError, TDTargets
from torchvfa.methods.core.diagnostics import CONVERGED
from torchvfa.methods.core.fixed_point import fixed_point, step_tolerance
from torchvfa.methods.core.support import Support
from torchvfa.methods.generated.atoms import AtomTable
from torchvfa.methods.generated.dictionary import indicator_units, multiscale_units
from torchvfa.nn.features import Features, evaluate_features
from torchvfa.nn.gaussians import Gaussians
from torchvfa.nn.interpolators.points import spread_out

_CENTERS = 400  # at the finest scale. With the coarser ones, OMP has over twice as many atoms as it may select
_OVERLAP = 2.2  # widths, in distances between neighbouring centres. Narrower units would leave gaps between the atoms
_MAX_TABULAR_STATES = 1000  # each needs an atom, and the atoms' Gram matrices grow as the square of that
_ATOMS_PER_ITERATION = 16  # so that 256 atoms are spread over most of the 20 iterations, and later ones can use links
_SWEEPS = 20  # backups in an iteration, which together cost about as much as its selection
_STEP = 0.7  # partial steps damp the oscillations of least-squares value iteration
_SETTLED = 0.01  # how far from their limit the last backups may leave the values, as a share of the largest
_LAST_SWEEPS = 1000  # the most backups after the last iteration. Mountain car at γ = 0.99 takes about 300
_PATIENCE = 240  # backups without progress: enough to shorten the step fully, and two horizons at γ = 0.99
_BASE = -1  # the source of an atom that no iteration generated


def ramps(value: Tensor, position: Tensor) -> Tensor:
    """The default links: max(v − t, 0) for t = 0, ⅛, …, ⅞, and every second one times low powers of the state.

    The powers are linear and quadratic terms in the first six state variables. Linear terms alone could add nothing to
    a value function that is symmetric about the centre.
    """
    hinges = (value[:, None] - torch.arange(8, device=value.device) / 8).clamp_min(0)
    x = 2 * position[:, :6] - 1
    terms = torch.cat([x, x * x, x[:, 1:] * x[:, :-1]], 1)
    return torch.cat([hinges, (hinges[:, ::2, None] * terms[:, None]).flatten(1)], 1)


class ValuePursuit(Method):
    """Value iteration whose regressor is orthogonal matching pursuit, on a dictionary that grows.

    An *atom* is a candidate feature. Each iteration selects the atoms whose gain exceeds a complexity penalty, and
    makes clipped backups on all selected atoms. When too few are worth selecting, *links* join the dictionary: new
    atoms that are functions of the present value function.

    Args:
        gamma: The discount, in [0, 1].
        n_actions: By default, inferred from the data. Data without actions give V.
        dictionary: The base atoms, a module or function from ``(n, d)`` states to ``(n, k)``. A constant is added. By
            default, Gaussian units at several scales, or an indicator for each state of a finite task.
        links: From ``(n,)`` values and ``(n, d)`` states, both scaled to [0, 1], to ``(n, m)`` new atoms of about that
            size. By default, ramps in the value, alone and times low powers of the state variables.
        grow: Whether to use the links.
        penalty: The cost of an atom, as a multiple of its gain on pure noise. By default 1, or 0 for indicators.
        max_atoms: The most atoms in use. Indicators are exempt.
        max_iterations: By default 20, or 500 with indicators. The fit ends sooner if the values converge. With the
            default, it ends with backups on the selected atoms until they do.
        seed: As for `Method`.

    Attributes:
        weights: ``(atoms, outputs)``.
        sources: For each atom, the index of the earlier value function that it is a link of, or −1.
        warp: The transform of the states before the atoms. It is the identity if a dictionary was given.
        support: Where the data tried each action. An untried action is valued below the others.
    """

    controls = True

    weights: Tensor
    sources: Tensor
    columns: Tensor  # each atom's index among those of its source. Base atom 0 is the constant
    centers: Tensor
    inverse_widths: Tensor
    scales: Tensor  # one over the largest size of each atom of a given dictionary
    stage_weights: Tensor  # (stages, atoms, outputs): the value functions that links are applied to
    stage_ranges: Tensor  # (stages, 2)
    state_range: Tensor  # (2, d)
    bounds: Tensor  # (2,): the range of returns that the rewards allow

    def __init__(
        self,
        *,
        gamma: float,
        n_actions: int | None = None,
        dictionary: Features | None = None,
        links: Callable[[Tensor, Tensor], Any] | None = None,
        grow: bool = True,
        penalty: float | None = None,
        max_atoms: int = 256,
        max_iterations: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(gamma=gamma, n_actions=n_actions, seed=seed)
        self.dictionary = None if dictionary is None else check_callable("dictionary", dictionary)
        self.links = None if links is None else check_callable("links", links)
        self.grow = grow
        self.penalty = None if penalty is None else check_number("penalty", penalty, 0)
        self.max_atoms = check_count("max_atoms", max_atoms)
        self.max_iterations = None if max_iterations is None else check_count("max_iterations", max_iterations)
        self.warp, self.support = Warp(), Support()
        self.register_fitted("weights", "centers", "inverse_widths", "scales")
        self.register_fitted("stage_weights", "stage_ranges", "state_range", "bounds")
        self.register_fitted("sources", "columns", dtype=torch.int64)

    def units(self) -> tuple[Tensor, Tensor] | None:
        return self.warp.unwarp_units(self.centers, 1 / self.inverse_widths) if len(self.centers) else None

    def histograms(self) -> dict[str, Tensor]:
        return {"basis/weights": self.weights}

    def _infers_actions(self, spaces: Spaces) -> bool:
        return spaces.n_actions is not None

    def _values(self, state: Tensor) -> Tensor:
        q = state.new_zeros(len(state), self.n_actions or 1)
        if len(self.weights):
            base = torch.cat([torch.ones_like(state[:, :1]), self._base_atoms(state)], 1)
            atoms = base[:, self.columns * (self.sources == _BASE)]
            # Each stage reads only atoms that came before it, so one pass evaluates them all.
            for stage, (weights, span) in enumerate(zip(self.stage_weights, self.stage_ranges, strict=True)):
                places = (self.sources == stage).nonzero()[:, 0]
                if len(places):
                    linked = self._link((atoms @ weights).amax(1), span, state)
                    atoms = atoms.index_copy(1, places, linked[:, self.columns[places]])
            q = self.support.lower(atoms @ self.weights, state)
            q = clip_in_order(q, *self.bounds)
        return q if self.n_actions else q[:, 0]

    def _base_atoms(self, state: Tensor) -> Tensor:
        if self.dictionary is None:
            return Gaussians(self.centers, self.inverse_widths)(self.warp(state))
        return evaluate_features(self.dictionary, state).to_dense() * self.scales

    def _link(self, value: Tensor, span: Tensor, state: Tensor) -> Tensor:
        atoms = (self.links or ramps)(_within(value, span), _within(self.warp(state), self.state_range))
        return as_matrix("links' output", atoms, rows=len(value), dtype=torch.float64, device=self.device)

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        data = batches.whole()
        data = data if data.action is None else data[data.action.argsort(stable=True)]
        self.support = Support.of(data.state, data.action, self.n_actions)
        self.warp = (Warp.of(data.state) if self.dictionary is None else Warp()).to(self.device)
        legal = self.support.restrict(data) if policy is None else data
        td_targets = TDTargets.of(legal, policy, gamma=self.gamma, n_actions=self.n_actions)
        if policy is not None and data.action is None:
            raise ValueError("Evaluating a policy needs data with an action column.")
        action = torch.zeros_like(data.terminated, dtype=torch.int64) if data.action is None else data.action
        self.state_range = usual_range(self.warp(data.state.double()))
        bounds, tabular = self._value_bounds(data), self._choose_dictionary(data)
        self.bounds = data.reward.new_tensor(bounds)
        iterations = self.max_iterations or (500 if tabular else 20)
        penalty = float(not tabular) if self.penalty is None else self.penalty
        table, n_links = self._tabulate(data, action, tabular, iterations)
        n_base, step = table.count, table.room if tabular else _ATOMS_PER_ITERATION
        sides = data.state, data.next_state
        weights, stages = data.reward.new_zeros(1, self.n_actions or 1), []

        def targets(weights: Tensor) -> Tensor:
            return td_targets(table.values(weights, successors=True).T, bounds)

        def errors(weights: Tensor) -> Tensor:
            return targets(weights) - taken(table.values(weights, successors=False).T, action)

        if not (tabular or data.terminated.any()):  # fit the constant first, or narrow atoms would be chosen for it
            weights = _sweep(table, targets, weights, _STEP, extrapolate=self.gamma < 1)[0]
        for done in range(1, iterations + 1):
            added = table.select(errors(weights), step, penalty) if table.room else 0
            weights = torch.cat([weights, weights.new_zeros(added, weights.shape[1])])
            weights, change = _sweep(table, targets, weights, _STEP, extrapolate=self.gamma < 1)
            # Links read the maximum over all actions, legal or not, since a prediction has no mask.
            values = torch.stack([table.values(weights, successors=side).amax(0) for side in (False, True)])
            span = torch.stack(values[0].aminmax()).clamp(*self.bounds)
            tolerance = step_tolerance(self.gamma, 1e-9 if tabular else 1e-3) * float(span.abs().max())
            if not added and change <= tolerance and done > 1:
                break
            if n_links and added < step and table.room:
                span = span if span[1] - span[0] > tolerance else span[[0, 0]]  # no links of mere rounding error
                stages.append((weights, span))
                table.extend([torch.stack([self._link(v, span, s).T for v, s in zip(values, sides, strict=True)])])
        tolerance = step_tolerance(self.gamma, 1e-9 if tabular else _SETTLED) * float(span.abs().max())
        if self.max_iterations is None:
            weights, change = _settle(table, targets, weights, change, tolerance, extrapolate=self.gamma < 1)
        self._keep(table.selected, n_base, n_links, weights, stages)
        return {
            "value/bellman_error": root_mean_square(errors(weights)),
            "value/change": change,
            "value/clipped": float((values[0] != values[0].clamp(*self.bounds)).double().mean()),
            "basis/n_active": len(weights),
            "basis/n_generated": int((self.sources != _BASE).sum()),
            "solver/steps": done,
            CONVERGED: float(change <= tolerance),
        }

    def _value_bounds(self, data: Transitions) -> Bounds:
        if self.gamma == 1 and data.reward.any() and not data.terminated.any():
            raise DivergenceError("With gamma = 1 the data need a terminal state, but they have none. Lower gamma.")
        return return_bounds(data.reward, data.discount(self.gamma))

    def _choose_dictionary(self, data: Transitions) -> bool:
        """Set up the base atoms, and return whether they are indicators."""
        state = data.state.double()
        if self.dictionary is not None:
            sizes = [
                evaluate_features(self.dictionary, part).to_dense().abs().amax(0) for part in state.split(CHUNK_ROWS)
            ]
            self.scales = torch.stack(sizes).amax(0).reciprocal().nan_to_num(posinf=0)
            return False
        distinct = self.warp(state[distinct_rows(state)[0]])
        tabular = len(distinct) <= _MAX_TABULAR_STATES and data.is_tabular()
        self.centers, self.inverse_widths = (
            indicator_units(distinct)
            if tabular
            else multiscale_units(spread_out(distinct, _CENTERS, self._generator()), _OVERLAP)
        )
        return tabular

    def _tabulate(self, data: Transitions, action: Tensor, tabular: bool, iterations: int) -> tuple[AtomTable, int]:
        """The table of the base atoms, and the number of atoms that each later stage will add to it."""
        n, k = len(data), len(self.centers) + len(self.scales)
        n_links = self._link(self.bounds, self.bounds, self.state_range).shape[1] if self.grow and not tabular else 0
        capacity, outputs = 1 + k + iterations * n_links, self.n_actions or 1
        max_selected = max(k, 1) if tabular else min(self.max_atoms, capacity)
        entries = 2 * n * (capacity + max_selected) + 3 * capacity**2 + 3 * outputs * max_selected**2 + 4 * n * outputs
        remedy = "Use fewer transitions, or a smaller dictionary."
        check_memory(f"Holding {capacity:,} atoms at {n:,} transitions", entries, remedy, device=self.device)
        sizes = action.bincount(minlength=outputs).tolist()
        table = AtomTable(sizes, capacity, max_selected, 1e-12 if tabular else 1e-3 / n, self.device)
        sides = torch.stack([data.state, data.next_state]).double()
        table.extend(self._base_atoms(part.flatten(0, 1)).view(2, -1, k).mT for part in sides.split(256, 1))
        return table, n_links

    def _keep(
        self, selected: Tensor, n_base: int, n_links: int, weights: Tensor, stages: list[tuple[Tensor, Tensor]]
    ) -> None:
        """Store the selected atoms, given by their indices in the table, in the form that prediction uses."""
        generated, place = selected >= n_base, selected - n_base
        self.weights = weights.contiguous()
        self.sources = torch.where(generated, place // max(n_links, 1), _BASE)
        self.columns = torch.where(generated, place % max(n_links, 1), selected)
        if self.dictionary is None:
            used = selected[~generated][1:] - 1
            self.centers, self.inverse_widths = self.centers[used], self.inverse_widths[used]
            self.columns[~generated] = torch.arange(len(used) + 1, device=self.device)
        self.stage_weights = weights.new_zeros(len(stages), *weights.shape)
        self.stage_ranges = weights.new_zeros(len(stages), 2)
        for stage, (earlier, span) in enumerate(stages):
            self.stage_weights[stage, : len(earlier)], self.stage_ranges[stage] = earlier, span


def _settle(
    table: AtomTable,
    targets: Callable[[Tensor], Tensor],
    weights: Tensor,
    change: float,
    tolerance: float,
    *,
    extrapolate: bool,
) -> tuple[Tensor, float]:
    """Sweep until a backup changes the values by at most ``tolerance``, with shorter steps if they oscillate.

    If even the shortest steps make no progress, return the iterate whose backup changed least.
    """
    step, best, misses = _STEP, (weights, change), 0
    for _ in range(_LAST_SWEEPS // _SWEEPS):
        if change <= tolerance or misses * _SWEEPS >= _PATIENCE:
            break
        before, (weights, change) = change, _sweep(table, targets, weights, step, extrapolate=extrapolate)
        change *= _STEP / step
        step = step if change < before else max(0.8 * step, _STEP / 4)
        best, misses = ((weights, change), 0) if change < best[1] else (best, misses + 1)
    return best


def _sweep(
    table: AtomTable, targets: Callable[[Tensor], Tensor], weights: Tensor, step: float, *, extrapolate: bool
) -> tuple[Tensor, float]:
    """One iteration's backups, and the size of the last. They use an orthonormal basis, in which that is V's change."""
    upper = table.factor.T

    def to_weights(values: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(upper, values, upper=True)

    def backup(values: Tensor) -> Tensor:
        return values.lerp(upper @ table.regress(targets(to_weights(values))), step)

    result = fixed_point(
        backup, upper @ weights, tolerance=0, max_steps=_SWEEPS, cycle=_SWEEPS, extrapolate=extrapolate
    )
    return to_weights(result.values), result.change


def _within(values: Tensor, span: Tensor) -> Tensor:
    """Where ``values`` lie between the two ends of ``span``, from 0 to 1. It is 1 if the ends are the same."""
    return ((values - span[0]) / (span[1] - span[0]).clamp_min(1e-300)).clamp(0, 1).where(span[1] > span[0], 1)
