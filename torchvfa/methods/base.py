"""What every method has in common: learning from transitions, being a value function, and acting."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from torchvfa.data import Batches, Data, Exploration, Policy, Spaces, Transitions
from torchvfa.data.environments import env_spaces
from torchvfa.functional.actions import greedy_action, greedy_actions
from torchvfa.inputs import (
    as_flags,
    as_matrix,
    as_states,
    as_vector,
    check_callable,
    check_count,
    check_finite,
    check_number,
    input_dtype,
)
from torchvfa.parts import FittedModule

Diagnostics = dict[str, float]
Model = Callable[[Tensor, Tensor], tuple[Any, Any, Any]]

CHUNK_ROWS = 2048


class Method(FittedModule):
    """An algorithm and the value function that it learns.

    A subclass writes `_values`, `_reset`, and `_update` or `_fit`. It keeps each constructor argument in an attribute
    of the same name, and what it learns in buffers, so that `torchvfa.save` can store both.

    Args:
        gamma: The discount, in [0, 1].
        n_actions: Learn Q for this many actions. None learns V, except in methods that only learn Q, which infer it.
        model: ``(states, actions) -> (next_states, rewards, terminated)``, with which a V method can act.
        seed: The source of every random choice that the method makes.

    Attributes:
        spaces: What states and actions mean. The first ``fit``, ``update`` or loop sets it.
        controls: Whether ``fit`` seeks the best policy, rather than evaluating one.
        exploration: How loops explore, unless told otherwise.
        round_steps: How many steps loops gather between updates, unless told otherwise. None means one episode.
    """

    controls = False
    exploration = Exploration(0.05)
    round_steps: int | None = None

    _anchor: Tensor

    def __init__(
        self, *, gamma: float, n_actions: int | None = None, model: Model | None = None, seed: int = 0
    ) -> None:
        super().__init__()
        self.gamma = check_number("gamma", gamma, 0, 1)
        self.n_actions = None if n_actions is None else check_count("n_actions", n_actions)
        self.model = None if model is None else check_callable("model", model)
        self.seed = check_count("seed", seed, 0)
        self.spaces: Spaces | None = None
        self._draws = 0
        self.register_buffer("_anchor", torch.empty(0), persistent=False)

    def fit(self, data: Data, policy: Policy | None = None) -> Diagnostics:
        """Learn afresh from transitions, or a re-iterable of them. On an error the method stays as it was.

        With no ``policy``, a V method evaluates the data's own, a Q evaluator its present greedy policy, and a control
        method seeks the best.
        """
        with self._all_or_nothing():
            self._draws = 0
            return self._fit(self._batches(data), policy)

    def update(self, data: Data, policy: Policy | None = None) -> Diagnostics:
        """Go on learning from more transitions. On an error the method stays as it was."""
        with self._all_or_nothing():
            return [self._update(batch, policy) for batch in self._batches(data)][-1]

    def forward(self, state: Any) -> Tensor:
        """V, ``(...,)``, or Q, ``(..., n_actions)``, at ``(..., d)`` flat states, in float64."""
        return self._at(self._values, state)

    def action_values(self, state: Any) -> Tensor:
        """Q, ``(..., n_actions)``. A V method looks one step ahead with its model."""
        return self._at(self._action_values, state)

    def act(self, observation: Any) -> Any:
        """The greedy action for one observation, in the forms that the environment gives and takes."""
        spaces = self._bound()
        return spaces.decode(self._choose(spaces.encode(observation)))

    def act_on_each(self, observations: list[Any]) -> list[Any]:
        """`act` for each of several observations, in one batch unless a subclass acts in its own way."""
        if len(observations) == 1 or type(self).act is not Method.act:
            return list(map(self.act, observations))
        spaces = self._bound()
        indices = self._greedy(np.array([spaces.encode(observation) for observation in observations]))
        return [spaces.decode(index) for index in indices.tolist()]

    @property
    def policy(self) -> "GreedyPolicy":
        """The greedy policy, as `collect` and `fit` take one. It follows the method as that learns."""
        return GreedyPolicy(self)

    @property
    def exploring_policy(self) -> Policy:
        """What loops follow for a round, between the random actions of ``exploration``. By default it is `policy`."""
        return self.policy

    @property
    def can_act(self) -> bool:
        """Whether the method has action values: it learns Q, or has a model."""
        return self.n_actions is not None or self.model is not None

    @property
    def device(self) -> torch.device:
        """Where the method computes. Move it with ``to``."""
        return self._anchor.device

    def bind(self, spaces: Spaces) -> None:
        """Adopt ``spaces``, or raise if they differ from those adopted before."""
        merged = self.spaces.merge(spaces) if self.spaces else spaces
        first = self.spaces is None
        inferred = first and self._infers_actions(merged)
        n_actions = self.n_actions or (merged.n_actions if inferred else None)
        if n_actions is not None:
            if (merged.n_actions or 0) > n_actions or (merged.action_space and merged.n_actions != n_actions):
                raise ValueError(f"n_actions is {n_actions}, but the data has {merged.n_actions} actions.")
            merged = merged if merged.n_actions == n_actions else dataclasses.replace(merged, n_actions=n_actions)
        elif inferred:
            raise ValueError(f"{type(self).__name__} learns action values, so data must have an action column.")
        self.spaces, self.n_actions = merged, n_actions
        if first:
            self._build(merged)

    def check_env(self, env: gym.Env) -> None:
        """Raise unless ``env`` has the spaces that the method learned on."""
        spaces = self._bound()
        spaces.merge(env_spaces(env, (spaces.action_space or {}).get("points")))

    def units(self) -> tuple[Tensor, Tensor] | None:
        """The ``(k, d)`` centres and widths that pictures draw, if the method has any."""
        return None

    def maps(self, state: Tensor) -> dict[str, Tensor]:
        """Further ``(n,)`` quantities at ``(n, d)`` states that pictures draw beside the value, by log key."""
        return {}

    def curves(self) -> dict[str, tuple[str, Tensor, Tensor]]:
        """Curves to draw, by log key: the x axis's label, ``(m,)`` x values and ``(m, lines)`` y values."""
        return {}

    def histograms(self) -> dict[str, Tensor]:
        """Samples to log as histograms, by log key."""
        return {}

    def get_extra_state(self) -> dict[str, Any]:
        return {"spaces": self.spaces and self.spaces.as_dict(), "draws": self._draws}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._draws = state["draws"]

    def _values(self, state: Tensor) -> Tensor:
        """V, ``(n,)``, or Q, ``(n, n_actions)``, at checked ``(n, d)`` float64 states."""
        raise NotImplementedError

    def _reset(self) -> None:
        """Forget all that was learned."""
        raise NotImplementedError

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        """Learn from one checked batch."""
        raise NotImplementedError(f"{type(self).__name__} cannot continue from new data. Call fit with all of it.")

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        """Learn afresh. The spaces are bound, and what was learned before is still there to read."""
        self._reset()
        return [self._update(batch, policy) for batch in batches][-1]

    def _infers_actions(self, spaces: Spaces) -> bool:
        """Whether to learn Q, with the data's number of actions, when ``n_actions`` was not given."""
        return False

    def _build(self, spaces: Spaces) -> None:
        """Create whatever depends on the spaces. Called once, when they become known."""

    def _greedy(self, state: Any) -> Tensor:
        """The greedy action indices at whatever states a user passed."""
        return greedy_actions(self.action_values(state))

    def _choose(self, state: np.ndarray) -> int:
        """The greedy action index at one flat state."""
        return greedy_action(self.action_values(state).tolist())

    def _generator(self) -> torch.Generator:
        """A new CPU generator, determined by the seed and by how many came before it since ``fit``."""
        self._draws += 1
        return torch.Generator().manual_seed(int(np.random.SeedSequence([self.seed, self._draws]).generate_state(1)[0]))

    def _action_values(self, state: Tensor) -> Tensor:
        if self.n_actions is not None:
            return self._values(state)
        n_actions = self._bound().n_actions
        if self.model is None or n_actions is None:
            raise ValueError(
                f"This {type(self).__name__} learns state values, so to act it needs model= and data with actions. "
                "Or pass n_actions= to learn action values."
            )
        states = state.repeat_interleave(n_actions, 0).to(input_dtype(self.model))
        next_state, reward, terminated = self.model(
            states, torch.arange(n_actions, device=self.device).repeat(len(state))
        )
        n, d = states.shape
        like: dict[str, Any] = {"dtype": torch.float64, "device": self.device}
        next_value = self._values(as_matrix("model's next states", next_state, rows=n, columns=d, **like))
        next_value = next_value.masked_fill(as_flags("model's terminated", terminated, length=n, device=self.device), 0)
        return (as_vector("model's rewards", reward, length=n, **like) + self.gamma * next_value).view(-1, n_actions)

    def _at(self, function: Callable[[Tensor], Tensor], state: Any) -> Tensor:
        """Apply a function of ``(n, d)`` states to whatever a user passed, a chunk at a time."""
        states = as_states("state", state, self._bound().state_size, dtype=torch.float64)
        rows = states.reshape(-1, states.shape[-1]).to(self.device)
        with torch.set_grad_enabled(states.requires_grad and torch.is_grad_enabled()):
            if not len(rows):
                values = function(rows.new_zeros(1, rows.shape[1]))[:0]
            elif len(rows) <= CHUNK_ROWS:
                values = function(rows)
            else:
                values = torch.cat([function(chunk) for chunk in rows.split(CHUNK_ROWS)])
        return values.reshape(states.shape[:-1] + values.shape[1:]).to(states.device)

    def _bound(self) -> Spaces:
        if self.spaces is None:
            raise RuntimeError(f"This {type(self).__name__} has seen no data yet. Call fit or update first.")
        return self.spaces

    def _batches(self, data: Data) -> Batches:
        batches = Batches(data, self._prepare)
        next(iter(batches))  # binds the spaces
        return batches

    def _prepare(self, batch: Transitions) -> Transitions:
        self.bind(batch.spaces)
        if self.n_actions is not None and batch.action is None:
            raise ValueError(f"This {type(self).__name__} learns action values, so data must have an action column.")
        for name in ("state", "reward", "next_state"):  # their memory may be the caller's, and have changed since
            check_finite(name, getattr(batch, name))
        batch = batch.to(self.device)
        batch.spaces = self._bound()
        return batch

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Run a block without gradients, and undo its changes if it raises."""
        attributes = {
            name: copy.copy(value) if isinstance(value, dict) else value for name, value in vars(self).items()
        }
        state = {
            name: value.clone() if isinstance(value, Tensor) else value for name, value in self.state_dict().items()
        }
        try:
            with torch.no_grad():
                yield
        except BaseException:
            vars(self).clear()
            vars(self).update(attributes)
            self.load_state_dict(state)
            raise

    def _make_room(self, state: dict[str, Any], prefix: str) -> None:
        record = state.get(f"{prefix}_extra_state", {}).get("spaces")
        if record:
            self.bind(Spaces(**record))  # builds the submodules
        super()._make_room(state, prefix)


class GreedyPolicy:
    """A method's greedy policy: ``(n, d)`` states to ``(n,)`` action indices.

    Ties go to the first action, which is therefore what a method takes before it has seen any data.
    """

    def __init__(self, method: Method) -> None:
        self.method = method

    @property
    def spaces(self) -> Spaces | None:
        """The method's spaces, which `collect` checks against its environment."""
        return self.method.spaces

    def __call__(self, state: Any) -> Tensor:
        if self.method.spaces is None:
            return torch.zeros_like(as_matrix("state", state)[:, 0], dtype=torch.int64)
        return self.method._greedy(state)

    def choose(self, state: np.ndarray) -> int:
        """The action index at one flat state, without the cost of a batch."""
        return 0 if self.method.spaces is None else self.method._choose(state)


def check_converging(method: Method, weights: Tensor, alternative: str) -> None:
    """Raise if ``weights`` have overflowed or are about to, naming an ``alternative`` that converges."""
    if not math.isfinite(weights.square().sum()):
        raise DivergenceError(f"{type(method).__name__} diverged: its weights grew without bound. {alternative}")


class DivergenceError(RuntimeError):
    """A method's values grew without bound. The method is left as it was before the call."""
