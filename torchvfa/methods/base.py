"""`Method`, the base class of every algorithm: it learns from transitions, is a value function, and acts."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from torchvfa import migrations
from torchvfa.data import Batches, Data, Exploration, MaskedPolicy, Policy, Spaces, Transitions
from torchvfa.data.actions import GridPoints
from torchvfa.data.environments import env_spaces
from torchvfa.data.masks import as_mask, check_some_legal
from torchvfa.data.sampling import spread_rows
from torchvfa.functional.actions import greedy_action, greedy_actions
from torchvfa.inputs import (
    as_matrix,
    check_callable,
    check_count,
    check_finite,
    check_number,
)
from torchvfa.linalg import root_mean_square
from torchvfa.methods.core import Backup, Diagnostics, Evaluator
from torchvfa.methods.core.diagnostics import warn_unless_converged
from torchvfa.methods.core.lookahead import Model, look_ahead
from torchvfa.serialization import FittedModule, Serializable

CHUNK_ROWS = 2048  # states evaluated at once, so that their features stay in the processor's cache
_REPORT_ROWS = 256  # transitions: enough to estimate a root mean square to about 5%
MAX_ACTIONS = 4096  # with more, even a few features for each action make a linear system of gigabytes
_FREE_ACTION_IDS = 128  # up to this many action indices cost little, however many of them go unused
_SPARSE_IDS = 8  # if the largest action is over this many times the number in use, they are ids and not indices
_RENUMBER = "If actions are ids, number them from 0, as np.unique(action, return_inverse=True) does."


class Method(Serializable, FittedModule, abstract=True):
    """An algorithm together with the value function that it learns.

    A subclass implements `_values`, `_reset`, and `_update` or `_fit`. It keeps each constructor argument in an
    attribute of the same name, and what it learns in buffers, so that `torchvfa.save` can store both.

    Args:
        gamma: The discount, in [0, 1].
        n_actions: Learn Q for this many actions. With None, a method learns V, unless it only ever learns Q: then it
            infers the number from the data.
        model: ``(states, actions) -> (next_states, rewards, terminated)``. A V method needs it to act.
        seed: The seed of every random choice that the method makes.

    Attributes:
        spaces: The observation and action spaces. The first ``fit``, ``update`` or training loop sets them.
        controls: Whether this is a control method, whose ``fit`` seeks the optimal policy. Otherwise it evaluates one.
        exploration: The training loops' default exploration.
        round_steps: The loops' default number of steps between updates. None means one episode.
        grid_points: The loops' default grid for Box actions. None means that of `collect`.
    """

    controls = False
    exploration = Exploration(0.05)
    round_steps: int | None = None
    grid_points: GridPoints = None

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
        """Learn from scratch, from transitions or a re-iterable of them. An error leaves the method unchanged.

        | Kind of method | With no ``policy``, it learns |
        |---|---|
        | V | The values of the behaviour policy |
        | Q, evaluation | The values of its current greedy policy |
        | Control | The optimal values |

        An iteration that stops short gives a `ConvergenceWarning`, and reports ``policy/converged`` as 0.
        """
        with self.transaction(afresh=True):
            diagnostics = self._fit(self.checked_batches(data), policy)
        warn_unless_converged(type(self).__name__, diagnostics)
        return diagnostics

    def update(self, data: Data, policy: Policy | None = None) -> Diagnostics:
        """Continue learning from more transitions. An error leaves the method unchanged."""
        with self.transaction():
            return [self._update(batch, policy) for batch in Batches(data, self._check_batch)][-1]

    def prepare(self, data: Data) -> Evaluator:
        """An `Evaluator` of this method on ``data``, with which policy iteration evaluates one policy after another."""
        return Evaluator(self, data)

    def forward(self, state: Any) -> Tensor:
        """V, ``(...,)``, or Q, ``(..., n_actions)``, at ``(..., d)`` flat states, in float64."""
        return self._at(self._values, state)

    def action_values(self, state: Any) -> Tensor:
        """Q, ``(..., n_actions)``. A V method looks one step ahead with its model."""
        return self._at(self._action_values, state)

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """The greedy action for one observation. Both are in the form that the environment uses.

        ``action_mask`` is true at the legal actions. Without it, every action is legal.
        """
        spaces = self.bound_spaces
        return spaces.decode(self.choose(spaces.encode(observation), self._read_mask(action_mask)))

    def act_on_each(self, observations: list[Any], action_masks: list[Any] | None = None) -> list[Any]:
        """`act` for several observations. They are evaluated in one batch, unless a subclass overrides `act`."""
        if len(observations) == 1 or type(self).act is not Method.act:
            return list(map(self.act, observations, *([action_masks] if action_masks else [])))
        spaces, masks = self.bound_spaces, action_masks and np.array(list(map(self._read_mask, action_masks)))
        indices = self.policy(np.array([spaces.encode(observation) for observation in observations]), masks)
        return [spaces.decode(index) for index in indices.tolist()]

    def choose(self, state: np.ndarray, mask: np.ndarray | None = None) -> int:
        """The index of the greedy action at one flat state, given a checked ``(n_actions,)`` mask or None."""
        return greedy_action(self.action_values(state).tolist(), None if mask is None else mask.tolist())

    def target_policy(self, policy: Policy | None) -> Policy | None:
        """The policy that a fit evaluates: ``policy``, or by default for Q a frozen copy of the greedy policy.

        The copy shares submodules, so it stays frozen only if learning replaces those instead of editing them.
        """
        if policy is not None or self.n_actions is None:
            return policy
        frozen = copy.copy(self)
        buffers = {name: None if buffer is None else buffer.clone() for name, buffer in self._buffers.items()}
        vars(frozen).update(_buffers=buffers, _modules=dict(self._modules))
        return frozen.policy

    @torch.no_grad()
    def bellman_error(self, data: Transitions, policy: Policy | None = None) -> float:
        """The root mean square TD error of the current values, on up to 256 transitions spread over ``data``.

        Q bootstraps from ``policy``, or by default from the greedy action.
        """
        data = data[spread_rows(len(data), _REPORT_ROWS, data.reward.device)].to(self.device)
        values, next_values = self(torch.stack([data.state, data.next_state])).view(2, len(data), -1)
        if self.n_actions and policy is None:
            backup = Backup.greedy(data, next_values, gamma=self.gamma)
        else:
            backup = Backup.of(data, policy if self.n_actions else None, gamma=self.gamma, n_actions=self.n_actions)
        return root_mean_square(backup.errors(values, next_values, data.reward))

    @property
    def policy(self) -> "GreedyPolicy":
        """The greedy policy, in the form that `collect` and `fit` take. It changes as the method learns."""
        return GreedyPolicy(self)

    @property
    def exploring_policy(self) -> Policy:
        """The policy that training loops follow when ``exploration`` takes no random action. By default, `policy`."""
        return self.policy

    @property
    def can_act(self) -> bool:
        """Whether the method has action values: it learns Q, or has a model."""
        return self.n_actions is not None or self.model is not None

    @property
    def supports_update(self) -> bool:
        """Whether the method implements `update`."""
        return type(self)._update is not Method._update or type(self).update is not Method.update  # noqa: SLF001

    @property
    def bound_spaces(self) -> Spaces:
        """`spaces`, or an error if they are not known yet."""
        if self.spaces is None:
            raise RuntimeError(f"This {type(self).__name__} has seen no data yet. Call fit or update first.")
        return self.spaces

    @property
    def device(self) -> torch.device:
        """Where the method computes. Move it with ``to``."""
        return self._anchor.device

    def bind(self, spaces: Spaces) -> None:
        """Adopt ``spaces``, or raise if they conflict with those that the method already has."""
        merged = self.spaces.merge(spaces) if self.spaces else spaces
        first = self.spaces is None
        inferred = first and self._infers_actions(merged)
        n_actions = self.n_actions or (merged.n_actions if inferred else None)
        if (count := n_actions or merged.n_actions or 0) > MAX_ACTIONS and self._values_each_action(merged):
            raise ValueError(
                f"{type(self).__name__} keeps a value for each action, and there are {count:,}: the limit is "
                f"{MAX_ACTIONS:,}. {_RENUMBER}"
            )
        if n_actions is not None:
            if (merged.n_actions or 0) > n_actions or (merged.action_space and merged.n_actions != n_actions):
                raise ValueError(f"n_actions is {n_actions}, but the data has {merged.n_actions} actions.")
            merged = merged if merged.n_actions == n_actions else dataclasses.replace(merged, n_actions=n_actions)
        elif inferred:
            raise self._needs_actions(merged)
        self.spaces, self.n_actions = merged, n_actions
        if first:
            self._build(merged)

    def check_env(self, env: gym.Env) -> None:
        """Raise unless ``env`` has the spaces that the method learned on."""
        spaces = self.bound_spaces
        spaces.merge(env_spaces(env, spaces.actions.grid_points))

    def units(self) -> tuple[Tensor, Tensor] | None:
        """The ``(k, d)`` centres and widths of the method's radial basis functions, for plots, or None."""
        return None

    def maps(self, state: Tensor) -> dict[str, Tensor]:
        """Further ``(n,)`` quantities at ``(n, d)`` states to plot beside the value, by log key."""
        return {}

    def curves(self) -> dict[str, tuple[str, Tensor, Tensor]]:
        """Curves to draw, by log key: the x axis's label, ``(m,)`` x values and ``(m, lines)`` y values."""
        return {}

    def histograms(self) -> dict[str, Tensor]:
        """Samples to log as histograms, by log key."""
        return {}

    def get_extra_state(self) -> dict[str, Any]:
        # Every update calls this, and `Spaces.as_dict` would copy records that never change.
        spaces = self.spaces and {
            field.name: getattr(self.spaces, field.name) for field in dataclasses.fields(self.spaces)
        }
        return {"spaces": spaces, "draws": self._draws, "format": migrations.FORMAT}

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
        """Learn from scratch. The spaces are known, and the previous fit can still be read."""
        self._reset()
        return [self._update(batch, policy) for batch in batches][-1]

    def _infers_actions(self, spaces: Spaces) -> bool:
        """Whether to learn Q, with the data's number of actions, when ``n_actions`` was not given."""
        return False

    def _values_each_action(self, spaces: Spaces) -> bool:
        """Whether the method's memory and time grow with the number of actions."""
        return self.controls or self.can_act or self._infers_actions(spaces)

    def _build(self, spaces: Spaces) -> None:
        """Create whatever depends on the spaces. Called once, when they become known."""

    def _read_mask(self, action_mask: Any) -> np.ndarray | None:
        if action_mask is None:
            return None
        mask = self.bound_spaces.actions.read_mask(action_mask)
        if not mask.any():
            check_some_legal("action_mask", torch.from_numpy(mask))
        return mask

    def _generator(self) -> torch.Generator:
        """A new CPU generator, seeded by ``seed`` and by the number of generators made since ``fit`` began."""
        self._draws += 1
        return torch.Generator().manual_seed(int(np.random.SeedSequence([self.seed, self._draws]).generate_state(1)[0]))

    def _action_values(self, state: Tensor) -> Tensor:
        if self.n_actions is not None:
            return self._values(state)
        n_actions = self.bound_spaces.n_actions
        if self.model is None or n_actions is None:
            raise ValueError(
                f"This {type(self).__name__} learns state values, so to act it needs model= and data with actions. "
                "Or pass n_actions= to learn action values."
            )
        reward, next_value = look_ahead(self.model, state, n_actions, self._values)
        return reward + self.gamma * next_value

    def _at(self, function: Callable[[Tensor], Tensor], state: Any) -> Tensor:
        """Apply a function of ``(n, d)`` states, in chunks, to states of any batch shape and array type."""
        states = self.bound_spaces.as_states(state)
        rows = states.reshape(-1, states.shape[-1]).to(self.device)
        with torch.set_grad_enabled(states.requires_grad and torch.is_grad_enabled()):
            if not len(rows):
                values = function(rows.new_zeros(1, rows.shape[1]))[:0]
            elif len(rows) <= CHUNK_ROWS:
                values = function(rows)
            else:
                values = torch.cat([function(chunk) for chunk in rows.split(CHUNK_ROWS)])
        return values.reshape(states.shape[:-1] + values.shape[1:]).to(states.device)

    def checked_batches(self, data: Data) -> Batches:
        """``data`` as batches that are checked against the method's spaces and moved to its device."""
        batches = Batches(data, self._check_batch)
        next(iter(batches))  # binds the spaces
        return batches

    def _check_batch(self, batch: Transitions) -> Transitions:
        batch = batch.matched(self.spaces)
        if self.spaces is None and self.n_actions is None and self._values_each_action(batch.spaces):
            _check_action_ids(batch)
        self.bind(batch.spaces)
        if self.n_actions is not None and batch.action is None:
            raise self._needs_actions(batch.spaces)
        if batch.action_mask is not None and batch.action_mask.shape[1] != self.bound_spaces.n_actions:
            width, n_actions = batch.action_mask.shape[1], self.bound_spaces.n_actions
            raise ValueError(f"action_mask must have an entry for each of the {n_actions} actions, got {width}.")
        for name in ("state", "reward", "next_state"):  # their memory may be the caller's, and have changed since
            check_finite(name, getattr(batch, name))
        batch = batch.to(self.device)
        batch.spaces = self.bound_spaces
        return batch

    def _needs_actions(self, spaces: Spaces) -> ValueError:
        name = type(self).__name__
        if spaces.actions.is_box:
            return ValueError(
                f"{name} needs Box actions on a grid, and {spaces.actions.space} has none: three points for each "
                "coordinate would make too many actions. Set grid_points, for up to 1,024 actions in all."
            )
        return ValueError(f"{name} learns action values, so data must have an action column.")

    @contextmanager
    def transaction(self, *, afresh: bool = False) -> Iterator[None]:
        """Run a block without gradients, and roll the method back if it raises. ``afresh`` resets `_generator`."""
        attributes = {
            name: copy.copy(value) if isinstance(value, dict) else value for name, value in vars(self).items()
        }
        state = {
            name: value.clone() if isinstance(value, Tensor) else value for name, value in self.state_dict().items()
        }
        try:
            self._draws = 0 if afresh else self._draws
            with torch.no_grad():
                yield
        except BaseException:
            vars(self).clear()
            vars(self).update(attributes)
            self.load_state_dict(state)
            raise

    def _make_room(self, state: dict[str, Any], prefix: str) -> None:
        upgraded = migrations.upgrade_state(state, prefix, {cls.__name__ for cls in type(self).__mro__})
        record = state.get(f"{prefix}_extra_state", {}).get("spaces")
        if record:
            self.bind(Spaces(**record))  # builds the submodules
        if upgraded:
            migrations.add_new_buffers(state, prefix, self)
        super()._make_room(state, prefix)


def _check_action_ids(batch: Transitions) -> None:
    """Refuse actions such as 4711 and 104711, if the number of actions would have to be inferred from them."""
    spaces = batch.spaces
    declared = spaces.action_space or spaces.action_labels or batch.action_mask is not None
    if declared or batch.action is None or (spaces.n_actions or 0) <= _FREE_ACTION_IDS:
        return
    used, highest = len(batch.action.unique()), int(batch.action.max())
    if highest > _SPARSE_IDS * used and len(batch) > 2 * used:  # a small batch may have missed the others by chance
        raise ValueError(
            f"action holds {used} distinct values up to {highest:,}, which as indices would mean {highest + 1:,} "
            f"actions. {_RENUMBER}"
        )


class GreedyPolicy(MaskedPolicy):
    """A method's greedy policy, from ``(n, d)`` states and optional masks to ``(n,)`` action indices.

    Ties go to the first legal action, so that is what a method takes before it has seen any data.
    """

    def __init__(self, method: Method) -> None:
        self.method = method

    @property
    def spaces(self) -> Spaces | None:
        return self.method.spaces

    def __call__(self, state: Any, action_mask: Any = None) -> Tensor:
        if self.method.spaces is None:
            values = torch.zeros_like(as_matrix("state", state)[:, :1])
            values = values if action_mask is None else values.expand(-1, len(action_mask[0]))
        else:
            values = self.method.action_values(state)
        if action_mask is not None:
            action_mask = check_some_legal(
                "action_mask", as_mask("action_mask", action_mask, values.shape, values.device)
            )
        return greedy_actions(values, action_mask)

    def choose(self, state: np.ndarray, action_mask: np.ndarray | None = None) -> int | None:
        return None if self.method.spaces is None else self.method.choose(state, action_mask)
