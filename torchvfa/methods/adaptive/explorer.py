"""How `NetworkQ` explores: held random actions, a softmax policy, and trips to rarely visited states."""

import math

import numpy as np
import torch
from torch import Tensor

from torchvfa.data import Exploration, MaskedPolicy, Transitions
from torchvfa.data.states import row_hashes
from torchvfa.functional.actions import greedy_action, greedy_actions
from torchvfa.methods.adaptive.snapshot import Snapshot
from torchvfa.serialization import FittedModule

_RANDOM_STEPS = 1000  # fewer transitions give no useful policy
_SHORTEST_ROUND = 500  # steps; a shorter round costs nearly as much to fit
_LONGEST_HOLD, _SHORTEST_HOLD = 60, 4  # long holds find a far goal, and short ones disturb a good policy less
_LONG_HOLD_ROWS = 10_000  # from here on, holds shorten
_EPSILON, _EPSILON_ROWS = 0.09, 5000  # ε at this much experience. It falls as the square root, as sampling error does
_MOST_LOST = 0.02  # the share of the replay buffer that may fill with states far worse than the policy's own
_TRIP_STEPS = 100  # twice the horizon of the search for novelty
_TRIP_SHARE = 0.2  # of the steps. It falls as ε does
_TEMPERATURE = 0.5  # in typical TD errors, of the softmax over the outputs of advantage learning
_VISITS = 2  # for each state and action on average, from which visit counts are informative
_MOST_COUNTED = 5000  # states. A table of more would take longer to solve than the network


class Explorer(FittedModule):
    """The state of an agent's exploration. A *trip* is a stretch of steps that heads for rarely visited states.

    Attributes:
        steps: How many transitions the agent has seen.
        weights: ``(capacity, n_actions)`` on the agent's units: the action values that trips follow. Empty while it
            makes no trips.
        noise: The typical TD error, which sets the softmax's temperature. Empty until rewards tell policies apart.
        lost: For each transition in the replay buffer, whether it leads to a state far worse than the policy's own.
    """

    steps: Tensor
    weights: Tensor
    noise: Tensor
    lost: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))
        self.register_fitted("weights", "noise")
        self.register_fitted("lost", dtype=torch.bool)

    @property
    def searching(self) -> bool:
        """Whether all its steps are trips, because rewards do not yet tell policies apart."""
        return len(self.weights) > 0 and not len(self.noise)

    @property
    def strays(self) -> bool:
        """Whether exploration has filled too much of the replay buffer with states far worse than the policy's own."""
        return int(self.lost.sum()) > _MOST_LOST * len(self.lost)

    def reset(self) -> None:
        """Start from no experience."""
        self.steps = torch.zeros_like(self.steps)
        self.weights, self.noise, self.lost = (part.new_empty(0) for part in (self.weights, self.noise, self.lost))

    def counts(self, data: Transitions) -> bool:
        """Whether the states of ``data`` recur so often that it explores by counting visits, as a table does."""
        if len(data) < _RANDOM_STEPS or self.strays:
            return False
        distinct = len(row_hashes(data.state).unique())
        few = distinct <= min(len(data) / (_VISITS * (data.spaces.n_actions or 1)), _MOST_COUNTED)
        return few and data.is_tabular()

    def random_actions(self, rows: int) -> Exploration:
        """The ε-greedy settings for a buffer of ``rows`` transitions. ε and the hold time fall as it fills."""
        if rows < _RANDOM_STEPS:
            return Exploration(1.0, max_hold=_LONGEST_HOLD)
        if self.searching:
            return Exploration(_EPSILON, max_hold=_LONGEST_HOLD)
        hold = max(round(_LONGEST_HOLD * min(_LONG_HOLD_ROWS / rows, 1) ** 2), _SHORTEST_HOLD)
        return Exploration(_EPSILON * math.sqrt(_EPSILON_ROWS / rows), max_hold=1 if self.strays else hold)

    def round_steps(self, memory: int) -> int:
        """A tenth of the steps so far, up to a quarter of the ``memory``, so that a step's cost does not grow."""
        return max(min(int(self.steps) // 10, memory // 4), _SHORTEST_ROUND)

    def policy(self, values: Snapshot, novelty: Snapshot | None, seed: int) -> "ExploringPolicy":
        """The behaviour policy for one round, from the networks of the task's values and of the trips' values."""
        step, rng = int(self.steps), np.random.default_rng([seed, int(self.steps)])
        share = 1.0 if self.searching else _TRIP_SHARE * min(math.sqrt(_EPSILON_ROWS / step), 1)
        temperature = _TEMPERATURE * float(self.noise.sum())
        return ExploringPolicy(values, novelty, temperature=temperature, share=share, step=step, rng=rng)


class ExploringPolicy(MaskedPolicy):
    """A softmax over ``values``, except on trips, which follow ``novelty`` and take a ``share`` of the steps."""

    def __init__(
        self,
        values: Snapshot,
        novelty: Snapshot | None,
        *,
        temperature: float,
        share: float,
        step: int,
        rng: np.random.Generator,
    ) -> None:
        self._values, self._novelty, self._temperature = values, novelty, temperature
        self._period, self._step, self._rng = _TRIP_STEPS / share, step, rng

    def __call__(self, state: Tensor, action_mask: Tensor | None = None) -> Tensor:
        network, temperature = self._guide()
        values = network.outputs(state)
        noise = torch.from_numpy(self._rng.gumbel(0, temperature, values.shape))
        self._step += 1
        return greedy_actions(values + noise.to(values), action_mask)

    def choose(self, state: np.ndarray, action_mask: np.ndarray | None = None) -> int | None:
        network, temperature = self._guide()
        if (values := network.outputs_at(state)) is None:
            return None
        values = (self._rng.gumbel(0, temperature, len(values)) + values).tolist()
        self._step += 1
        return greedy_action(values, None if action_mask is None else action_mask.tolist())

    def _guide(self) -> tuple[Snapshot, float]:
        """The network to follow in this step, and the temperature."""
        if self._novelty is not None and self._step % self._period < _TRIP_STEPS:
            return self._novelty, 0.0
        return self._values, self._temperature
