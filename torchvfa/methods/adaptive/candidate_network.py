"""The Gaussian network of equi-gradient TD(λ): which units a descent may choose from, and how its result is kept."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchvfa.adapt import eliminate
from torchvfa.adapt.growth import draw_by_error
from torchvfa.adapt.units import Units
from torchvfa.data import Spaces, Transitions
from torchvfa.data.states import usual_range
from torchvfa.inputs import (
    as_indices,
    as_matrix,
    as_vector,
    check_callable,
    check_count,
    check_entries,
    check_number,
    input_dtype,
)
from torchvfa.methods.adaptive.network import GaussianNetwork
from torchvfa.methods.core import Diagnostics
from torchvfa.methods.core.lookahead import Model
from torchvfa.nn.gaussians import Gaussians, Periods

_SHARED = -1  # the action of a unit that adds to the value of every action
_LOOSE_BOUNDS = 100  # a declared range this many times the visited one is a placeholder, such as ±3e38
_GRAM_RIDGE = 1e-3  # a unit's own entry is at least 1, so this only keeps near copies from making the matrix singular


class Candidates(NamedTuple):
    """The k units that a descent chooses from.

    Attributes:
        gaussians: Their centres and inverse widths.
        costs: ``(k,)``, the factor on each unit's L1 penalty.
        actions: ``(k,)``, the action whose value each unit adds to, or −1 for all actions.
        weights: ``(k,)``, zero for a unit that is not in the network yet.
    """

    gaussians: Units
    costs: Tensor
    actions: Tensor
    weights: Tensor

    def select(self, index: Tensor) -> "Candidates":
        """The candidates at ``index``."""
        return Candidates(self.gaussians.select(index), self.costs[index], self.actions[index], self.weights[index])


class CandidateNetwork(GaussianNetwork, abstract=True):
    """A Gaussian network whose units are chosen among candidates centred at visited states.

    The arguments are described under `EquiGradientTD`.

    Attributes:
        visited: ``(2, d)``, the lowest and highest value seen of each state variable, without outliers.
        unit_costs, unit_actions: ``(capacity,)``, as in `Candidates`, for each slot of the layer.
    """

    visited: Tensor
    unit_costs: Tensor
    unit_actions: Tensor

    def __init__(
        self,
        *,
        gamma: float,
        model: Model | None,
        widths: Sequence[float],
        narrow_cost: float,
        symmetry: Callable[[Tensor], Any] | None,
        periods: Periods,
        capacity: int,
        redundancy: float,
        max_candidates: int,
        n_actions: int | None,
        seed: int,
    ) -> None:
        super().__init__(gamma=gamma, n_actions=n_actions, model=model, capacity=capacity, periods=periods, seed=seed)
        fractions = as_vector("widths", widths)
        check_count("the number of widths", len(fractions))
        check_entries("widths", fractions, fractions > 0, "positive numbers")
        self.widths = fractions.tolist()
        self.narrow_cost = check_number("narrow_cost", narrow_cost)
        self.symmetry = None if symmetry is None else check_callable("symmetry", symmetry)
        self.redundancy = check_number("redundancy", redundancy, 0, 1)
        self.max_candidates = check_count("max_candidates", max_candidates)
        self.register_fitted("visited")
        self.register_buffer("unit_costs", torch.ones(self.capacity, dtype=torch.float64))
        self.register_buffer("unit_actions", torch.full((self.capacity,), _SHARED))

    def _build(self, spaces: Spaces) -> None:
        self._mirrored_actions = [0]
        if self.symmetry is not None and self.n_actions:
            if not hasattr(self.symmetry, "actions"):
                raise ValueError("To learn Q, symmetry needs an attribute `actions` with each action's mirror image.")
            count = self.n_actions
            self._mirrored_actions = as_indices(
                "symmetry.actions", self.symmetry.actions, length=count, below=count
            ).tolist()
        super()._build(spaces)

    def _reset(self) -> None:
        super()._reset()
        self.visited = self.visited.new_empty(0)

    def _remove_all_units(self) -> None:
        self.layer.prune(self.layer.slots)
        self.weights = torch.zeros_like(self.weights)

    def _outputs(self, state: Tensor) -> Tensor:
        if self.symmetry is None:
            return super()._outputs(state)
        outputs = super()._outputs(torch.cat([state, self._mirror(state)]))
        return outputs[: len(state)] + outputs[len(state) :, self._mirrored_actions]

    def _mirror(self, state: Tensor) -> Tensor:
        assert self.symmetry is not None
        image = self.symmetry(state.to(input_dtype(self.symmetry)))
        return as_matrix("symmetry's output", image, rows=len(state), columns=state.shape[1], dtype=torch.float64)

    def _visit(self, data: Transitions) -> None:
        """Widen `visited` to the states of ``data``."""
        seen = usual_range(torch.cat([data.state, data.next_state]).double())
        states = torch.cat([self.visited.view(-1, data.state.shape[1]), seen])
        self.visited = torch.stack(states.aminmax(dim=0))

    def _ranges(self) -> Tensor:
        """Each state variable's declared range, or its visited one if the bounds are loose. Infinite if constant."""
        bounds = torch.stack(self.bound_spaces.bounds).to(self.device)
        declared, visited = (self.input_warp(ends).diff(dim=0)[0] for ends in (bounds, self.visited))
        ranges = torch.where(declared <= _LOOSE_BOUNDS * visited, declared, visited)
        return ranges.masked_fill(ranges == 0, torch.inf)

    def _has_tight_bounds(self) -> Tensor:
        """``(d,)``: whether each state variable's declared bounds describe the states that were visited."""
        low, high = self.bound_spaces.bounds
        return (high - low).to(self.device) <= _LOOSE_BOUNDS * self.visited.diff(dim=0)[0]

    def _candidates(self, state: Tensor, action: Tensor, errors: Tensor) -> Candidates:
        """The present units, followed by a new one for each width at some of the states, where the errors are large.

        For Q each new unit comes twice: for the action taken, and for all actions.
        """
        kinds = [action, torch.full_like(action, _SHARED)] if self.n_actions else [action]
        count = max(self.max_candidates // (len(self.widths) * len(kinds)), 1)
        index = torch.arange(len(state))
        if len(index) > count:
            index = draw_by_error(errors.abs() + errors.abs().mean(), count, self._generator(), replacement=False)
        actions = torch.cat([kind[index] for kind in kinds]).repeat(len(self.widths))
        widths = state.new_tensor(self.widths).repeat_interleave(len(kinds) * len(index))
        centers = self.input_warp(state[index]).repeat(len(actions) // len(index), 1)
        new, slots = Units(centers, 1 / torch.outer(widths, self._ranges())), self.layer.slots
        return Candidates(
            Units(self.layer.centers[slots], self.layer.inverse_widths[slots]).join(new),
            torch.cat([self.unit_costs[slots], (widths / widths.max()) ** -self.narrow_cost]),
            torch.cat([self.unit_actions[slots], actions]),
            torch.cat([self.weights[slots, self.unit_actions[slots]], state.new_zeros(len(actions))]),
        )

    def _action_flags(self, units: Candidates) -> Tensor:
        """``(k, outputs)``: one where a unit adds to an output."""
        actions = units.actions[:, None]
        return ((actions == torch.arange(self.n_actions or 1, device=self.device)) | (actions == _SHARED)).double()

    def _features(self, units: Candidates, state: Tensor, action_weights: Tensor) -> Tensor:
        """``(n, k)``: what each unit, at weight one, adds to the values mixed by ``(n, outputs)`` action weights."""
        gaussians, flags = Gaussians(*units.gaussians, self.periods), self._action_flags(units)
        features = gaussians(self.input_warp(state)).mul_(action_weights @ flags.T)
        if self.symmetry is not None:
            mirrored = gaussians(self.input_warp(self._mirror(state)))
            features.addcmul_(mirrored, action_weights @ flags[:, self._mirrored_actions].T)
        return features

    def _adopt(self, units: Candidates) -> Diagnostics:
        """Make the candidates with a nonzero weight the network, less those that are redundant or exceed capacity."""
        old_slots = self.layer.slots
        kept = units.weights.nonzero()[:, 0]
        units = units.select(kept)
        redundancy = self.redundancy if len(old_slots) else 0
        if len(kept) > (0 if redundancy else self.capacity):
            gram = self._gram(units)
            mean_square = float(units.weights @ gram @ units.weights) / (len(kept) * (self.n_actions or 1))
            removed, weights = eliminate(
                gram, units.weights[:, None], at_least=len(kept) - self.capacity, tolerance=redundancy**2 * mean_square
            )
            kept, units = kept[~removed], units._replace(weights=weights[:, 0]).select(~removed)
        new = kept >= len(old_slots)
        slots = old_slots[kept[~new]]
        self.layer.prune(old_slots[~torch.isin(old_slots, slots)])
        grown = self.layer.grow(units.gaussians.centers[new], 1 / units.gaussians.inverse_widths[new])
        self.unit_costs[grown], self.unit_actions[grown] = units.costs[new], units.actions[new]
        self._set_weights(torch.cat([slots, grown]), units.weights[:, None] * self._action_flags(units))
        return {"basis/added": len(grown), "basis/removed": len(old_slots) - len(slots)}

    def _gram(self, units: Candidates) -> Tensor:
        """The units' inner products, summed over their own centres and over all actions."""
        actions = torch.eye(self.n_actions or 1, dtype=torch.float64, device=self.device)
        centers = self.input_warp.unwarp_units(*units.gaussians)[0]
        features = torch.cat([self._features(units, centers, action[None]) for action in actions])
        gram = features.T @ features
        gram.diagonal().add_(_GRAM_RIDGE)
        return gram
