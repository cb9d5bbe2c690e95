"""The default agent for real-valued actions."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchvfa.adapt.crowding import crowding
from torchvfa.data import Batches, Exploration, Policy, ReplayBuffer, Spaces, Transitions
from torchvfa.data.actions import NO_GRID
from torchvfa.distributed import Communicator
from torchvfa.functional import effective_horizon
from torchvfa.inputs import check_count, check_finite, check_number
from torchvfa.linalg import root_mean_square
from torchvfa.methods.actor_critic.acting import ActorPolicy, Noise, from_unit_box, unit_actions
from torchvfa.methods.actor_critic.experience import (
    best_constant_action,
    plausible_values,
    recent_sample,
    rollout_length,
)
from torchvfa.methods.actor_critic.frame import Frame
from torchvfa.methods.actor_critic.improvement import Improvement, Tether
from torchvfa.methods.actor_critic.model import Experience, Simulator, WorldModel
from torchvfa.methods.base import Method
from torchvfa.methods.core import Diagnostics
from torchvfa.methods.core.diagnostics import CONVERGED
from torchvfa.nn.directional import DirectionalNetwork

MAX_COORDINATES = 512  # state variables. Whitening and the model's linear part grow as the square of this

_FIRST_ROUND, _SHORTEST_ROUND = 500, 250  # steps. With fewer, the first model would be useless
_SAMPLE_ROWS = 12_000  # real transitions in a round
_FIRST_NOISE = 0.5  # in half-ranges of the action, so that the first round spans them
_NOVELTY_GAMMA = 0.98  # a horizon of 50 steps: the novelty reward changes each round, so a longer one would not settle
_MAX_FIT_ROUNDS = 60  # thousands of steps of lookahead
_PROBES, _TREND_ROUNDS = 512, 4  # the states and rounds over which a fit looks for a trend in V


class AdaptiveActorCritic(Method):
    """An actor and a critic that learn by least squares from short rollouts in a learned model. For Box actions.

    The model, the critic and the actor are each a `DirectionalNetwork` that grows and prunes its own units. ``update``
    adds the new transitions to the replay buffer, refits the model, and runs ``sweeps`` iterations of policy iteration.
    Each simulates rollouts from recorded states, fits the critic to their λ-returns, and moves the actor along the
    gradients of the returns.

    ``fit`` learns from fixed data, where no new transition can correct the model. It therefore keeps the actor within
    about one standard deviation of the logged policy. Calling the agent gives V, and `act` gives an action.

    Args:
        gamma: The discount, in [0, 1].
        lam: The trace parameter λ, in [0, 1].
        horizon: The most steps in a rollout. Rollouts are shorter on tasks whose states change quickly.
        sweeps: Iterations of the critic and the actor in a round.
        capacity: The most units in a network.
        memory: The size of the replay buffer, in transitions. When it is full, random segments are dropped.
        seed: As for `Method`.

    Attributes:
        steps: How many transitions it has seen.
        noise: The standard deviation of the exploration noise, in half-ranges of the action.
        constant_action, constant_value: The best action and its value while rewards depend on the action alone, and
            otherwise empty. The actor and the critic then maximise a novelty reward, for exploration.
    """

    controls = True
    exploration = Exploration(0.0)  # `exploring_policy` has noise of its own
    grid_points = NO_GRID

    steps: Tensor
    noise: Tensor
    constant_action: Tensor
    constant_value: Tensor

    def __init__(
        self,
        *,
        gamma: float = 0.99,
        lam: float = 0.95,
        horizon: int = 16,
        sweeps: int = 12,
        capacity: int = 160,
        memory: int = 100_000,
        seed: int = 0,
    ) -> None:
        super().__init__(gamma=gamma, seed=seed)
        self.lam = check_number("lam", lam, 0, 1)
        self.horizon = check_count("horizon", horizon)
        self.sweeps = check_count("sweeps", sweeps)
        self.capacity = check_count("capacity", capacity)
        self.memory = check_count("memory", memory)
        self.replay_buffer = ReplayBuffer()
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("noise", torch.tensor(_FIRST_NOISE, dtype=torch.float64))
        self.register_fitted("constant_action", "constant_value")

    @property
    def searching(self) -> bool:
        """Whether it explores by seeking rarely visited states."""
        return self.constant_action.numel() > 0

    @property
    def can_act(self) -> bool:
        return True

    @property
    def policy(self) -> ActorPolicy:  # type: ignore[override]
        """The policy, from ``(n, d)`` states to ``(n, m)`` actions. It always uses the agent's current weights."""
        return ActorPolicy(self, self._unit_actions, self._unit_action_at)

    @property
    def exploring_policy(self) -> Policy:
        rng = np.random.default_rng([self.seed, int(self.steps), Communicator.of().rank])
        return ActorPolicy(self, self._actor_actions, self._actor_action_at, Noise(float(self.noise), rng))

    @property
    def round_steps(self) -> int:  # type: ignore[override]
        """Steps to collect before the next update. An update has a fixed cost, so later rounds are longer."""
        steps = int(self.steps)
        return min(max(steps // 14, _SHORTEST_ROUND), _SAMPLE_ROWS // 8) if steps else _FIRST_ROUND

    @property
    def n_active(self) -> int:
        """The number of units in all of its networks."""
        return sum(part.n_active for part in self.modules() if isinstance(part, DirectionalNetwork))

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        spaces, policy = self.bound_spaces, self.policy
        state = spaces.encode(observation)
        return spaces.decode(policy.choose(state, action_mask) or policy(state, action_mask).tolist())

    def act_on_each(self, observations: list[Any], action_masks: list[Any] | None = None) -> list[Any]:
        if len(observations) == 1 and action_masks is None:
            return [self.act(observations[0])]
        spaces = self.bound_spaces
        states = np.array([spaces.encode(observation) for observation in observations])
        return [spaces.decode(action) for action in self.policy(states, action_masks).tolist()]

    def decide(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The ``(n, m)`` actions and ``(n,)`` values at checked ``(n, d)`` states, in operations that can be traced."""
        return from_unit_box(self._unit_actions(state), self.bound_spaces.actions), self._values(state)

    def histograms(self) -> dict[str, Tensor]:
        if self.spaces is None:
            return {}
        sharpness = self.critic.directions[:-1].norm(dim=0)
        return {"basis/weights": self.critic.weights, "basis/log10_widths": -sharpness[sharpness > 0].log10()}

    def bind(self, spaces: Spaces) -> None:
        if not (spaces.action_space and spaces.actions.is_real):
            given = spaces.actions.space or "actions with no such space"
            raise ValueError(f"AdaptiveActorCritic needs a Box of real actions, got {given}. Use AdaptiveQ.")
        if spaces.state_size > MAX_COORDINATES:
            raise ValueError(
                f"AdaptiveActorCritic takes states of at most {MAX_COORDINATES} coordinates, got {spaces.state_size:,}."
            )
        box = {key: value for key, value in spaces.action_space.items() if key != "points"}
        super().bind(dataclasses.replace(spaces, n_actions=None, action_space=box, action_labels=None))

    def _check_batch(self, batch: Transitions) -> Transitions:
        grid = batch.spaces.action_grid
        batch = super()._check_batch(batch)
        if batch.action_mask is not None or (batch.action_vector is None and (grid is None or batch.action is None)):
            raise ValueError("AdaptiveActorCritic needs data with action_vector and with no action masks.")
        columns = batch.columns()
        indices = columns.pop("action", None)
        if batch.action_vector is None:
            columns["action_vector"] = torch.as_tensor(grid).flatten(1).to(batch.reward)[indices]
        check_finite("action_vector", columns["action_vector"])
        return Transitions.unchecked(columns, self.bound_spaces)

    def _build(self, spaces: Spaces) -> None:
        d, m = spaces.state_size + 1, len(spaces.actions.bounds[0])
        self.frame, self.world = Frame(d - 1).to(self.device), WorldModel(d, m).to(self.device)
        self.critic = DirectionalNetwork(d, 1).to(self.device)
        self.actor = DirectionalNetwork(d, m).to(self.device)
        self.average_actor = DirectionalNetwork(d, m).to(self.device)

    def _reset(self) -> None:
        self._build(self.bound_spaces)
        self.replay_buffer.write(None)
        self.constant_action, self.constant_value = self.noise.new_empty(0), self.noise.new_empty(0)
        self.steps = torch.zeros_like(self.steps)
        self.noise = torch.full_like(self.noise, _FIRST_NOISE)

    def _values(self, state: Tensor) -> Tensor:
        if self.searching:
            return self.constant_value + 0 * state[:, 0]
        return self.critic(self.frame(state))[:, 0].double()

    def _action_values(self, state: Tensor) -> Tensor:
        raise ValueError("AdaptiveActorCritic has no action values. Call it for V, or its policy for the actions.")

    def _unit_actions(self, state: Tensor) -> Tensor:
        if self.searching:
            return self.constant_action + 0 * state[:, :1]
        return self.average_actor(self.frame(state)).tanh()

    def _actor_actions(self, state: Tensor) -> Tensor:
        return self.actor(self.frame(state)).tanh()

    def _unit_action_at(self, state: np.ndarray) -> np.ndarray:
        return self.constant_action.numpy() if self.searching else np.tanh(self.average_actor.at(self.frame.at(state)))

    def _actor_action_at(self, state: np.ndarray) -> np.ndarray:
        return np.tanh(self.actor.at(self.frame.at(state)))

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        _refuse(policy)
        self._reset()
        self.steps = self.steps + sum(map(len, batches))
        for batch in batches:
            self.replay_buffer.add(
                batch, keep=self.memory / int(self.steps), limit=self.memory, generator=self._generator()
            )
        logged = DirectionalNetwork(*self.actor.linear.shape).to(self.device)
        probes = self.replay_buffer.read(self.bound_spaces).state[:: 1 + len(self.replay_buffer) // _PROBES]
        history: list[Tensor] = []
        settled = False
        while not settled and len(history) < _MAX_FIT_ROUNDS:
            report = self._round(logged)
            history.append(self(probes))
            settled = self.searching or _only_fluctuates(history)
        return report | {CONVERGED: float(settled)}

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        _refuse(policy)
        self.steps = self.steps + len(data)
        self.replay_buffer.add(data, limit=self.memory, generator=self._generator())
        return self._round()

    def _round(self, logged: DirectionalNetwork | None = None) -> Diagnostics:
        """Refit the model, and improve the policy in it. ``logged`` is fitted to the logged policy, if given."""
        generator, memory = self._generator(), self.replay_buffer.read(self.bound_spaces)
        real = recent_sample(memory, _SAMPLE_ROWS, generator, evenly=logged is not None)
        before = self(real.state)
        self._judge_rewards(memory)  # a sample may lack the one reward that was found
        data = real.with_reward(-crowding(real.next_state, generator)) if self.searching else real
        gamma = _NOVELTY_GAMMA if self.searching else self.gamma

        oldest = 0 if logged else -1  # the log of its weight: online, newer transitions count more
        weights = torch.linspace(oldest, 0, len(data), dtype=torch.float32, device=self.device).exp()
        to_old = self.frame.fit(data.state, weights)
        self.world.substitute(to_old)
        for network in filter(None, [self.actor, self.average_actor, self.critic, logged]):
            network.substitute(to_old)
        experience = Experience(
            self.frame(data.state),
            unit_actions(real),
            data.reward.float(),
            self.frame(data.next_state),
            data.terminated,
            data.continues,
            weights,
        )
        self.world.fit(experience, self.frame.standardizing(), self.capacity, generator)
        simulator = Simulator(self.world, experience)
        improvement = Improvement(
            self.actor,
            self.critic,
            simulator,
            experience,
            Tether.to_logged(logged, experience, self.capacity, generator) if logged else Tether(),
            generator,
            gamma=gamma,
            lam=self.lam,
            horizon=rollout_length(real, self.horizon),
            bounds=plausible_values(data, gamma),
            noise=float(self.noise),
        )
        improvement.reshape(self.capacity)
        for _ in range(self.sweeps):
            rollouts = improvement.sweep()
        improvement.blend_into(self.average_actor, rollouts)
        self.noise = (self.noise * improvement.affordable_noise(rollouts)).sqrt()
        after = self(real.state)
        return {
            "value/bellman_error": self.bellman_error(real),
            "value/change": root_mean_square(after - before) / (root_mean_square(after) or 1),
            "model/state_error": simulator.state_error,
            "model/reward_error": simulator.reward_error,
            "model/rollout_length": improvement.horizon,
            "policy/noise": float(self.noise),
            "basis/n_active": self.n_active,
        }

    def _judge_rewards(self, data: Transitions) -> None:
        """Start or stop searching. The actor is kept, so that it can return to a reward that it has just found."""
        constant = best_constant_action(data, unit_actions(data))
        if self.searching != (constant is not None):
            self.critic.reset()
        if constant is None:
            self.constant_action, self.constant_value = self.noise.new_empty(0), self.noise.new_empty(0)
        else:
            self.constant_action = constant[0].double()
            self.constant_value = self.noise.new_tensor([constant[1] * effective_horizon(self.gamma)])


def _only_fluctuates(history: list[Tensor]) -> bool:
    """Whether the latest rounds have together moved the values less than a random walk of such steps would."""
    if len(history) <= _TREND_ROUNDS:
        return False
    steps = torch.stack(history[-_TREND_ROUNDS - 1 :]).diff(dim=0)
    return bool(steps.sum(0).square().sum() <= steps.square().sum())


def _refuse(policy: Policy | None) -> None:
    if policy is not None:
        raise ValueError("AdaptiveActorCritic learns the best policy, and cannot evaluate a given one.")
