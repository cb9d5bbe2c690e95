"""Collecting transitions from an environment."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from torchvfa.data.actions import Action, GridPoints
from torchvfa.data.environments import Environment, PerCopy, SingleDriver, StepLog, VectorDriver, env_spaces, make_env
from torchvfa.data.policies import Exploration, MaskedPolicy, Policy, query, query_vectors
from torchvfa.data.transitions import Transitions
from torchvfa.inputs import check_count


def collect(
    env: Environment,
    policy: Policy | None = None,
    *,
    steps: int,
    seed: int | None = None,
    exploration: Exploration | None = None,
    grid_points: GridPoints = None,
) -> Transitions:
    """Reset ``env`` and collect exactly ``steps`` transitions from it.

    Action masks are recorded if the environment gives ``info["action_mask"]`` or has ``action_masks()``.

    Args:
        env: An id, an environment, a vector environment, or a function that makes one. The transitions of a vector
            environment are grouped by copy.
        policy: A function from a batch of ``(n, d)`` states to action indices or probabilities, or a method, whose
            greedy policy is then used. By default the actions are uniformly random among the legal ones.
        steps: The number of transitions.
        seed: Seeds the environment and every random choice.
        exploration: Mixes random actions into ``policy``.
        grid_points: For Box actions, the number of grid values per dimension. With 0 there is no grid, and ``policy``
            returns ``(n, m)`` action vectors.

    Returns:
        The transitions. They have ``action_probability`` if the policy gave probabilities and ``exploration`` is None.
    """
    steps = check_count("steps", steps)
    if isinstance(greedy := getattr(policy, "policy", None), MaskedPolicy):
        policy = greedy
    with Collector(env, seed=seed, grid_points=grid_points, policy=policy) as collector:
        return collector.collect(policy, steps=steps, exploration=exploration)


class Collector:
    """Collects transitions over several calls. An episode that one call leaves unfinished continues in the next.

    Args:
        env, seed, grid_points: As for `collect`.
        policy: A method's greedy policy. ``env`` must then have the method's spaces, and uses its action grid by
            default.

    Attributes:
        steps, episodes: How many transitions have been collected, and how many episodes have ended.
        normalizers: The statistics of the environment's normalising wrappers.
        returns: The undiscounted returns of the episodes that ended during the latest call.
    """

    def __init__(
        self, env: Environment, *, seed: int | None = None, grid_points: GridPoints = None, policy: Policy | None = None
    ) -> None:
        seed = None if seed is None else check_count("seed", seed, 0)
        self.env = make_env(env)
        self._owned = self.env is not env
        known = policy.spaces if isinstance(policy, MaskedPolicy) else None
        if known and grid_points is None:
            grid_points = known.actions.grid_points
        self.spaces = env_spaces(self.env, grid_points)
        if known:
            known.merge(self.spaces)
        self._actions = self.spaces.actions
        self._rng = np.random.default_rng(None if seed is None else [seed, 1])  # independent of the environment's
        driver: Any = VectorDriver if isinstance(self.env, VectorEnv) else SingleDriver
        self._driver: SingleDriver | VectorDriver = driver(self.env, self.spaces, seed)
        self.normalizers = self._driver.normalizers
        self.copies = len(self._driver.states)
        self.steps = self.episodes = 0
        self.returns: list[float] = []
        self._begin_episodes(0)

    def _begin_episodes(self, first_id: int) -> None:
        self._ids = list(range(first_id, first_id + self.copies))
        self._totals = [0.0] * self.copies
        self._held: list[list[Action]] = [[] for _ in range(self.copies)]

    def __enter__(self) -> "Collector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the environment, unless the caller passed it as an object."""
        if self._owned:
            self.env.close()

    def collect(
        self,
        policy: Policy | None = None,
        *,
        steps: int,
        episodes: int | None = None,
        exploration: Exploration | None = None,
    ) -> Transitions:
        """Collect ``steps`` transitions, or stop sooner once ``episodes`` episodes have ended."""
        log: list[Any] = []
        step, choices = self._driver.step, self._choices(policy, exploration)
        missing, unfinished = steps, episodes or math.inf
        while missing > 0 and unfinished > 0:
            actions, probs = next(choices)
            moved, finished = step(actions, probs, log)
            missing -= moved
            for copy in finished:
                self._held[copy], unfinished = [], unfinished - 1
        taken = StepLog.of(log, self.copies, vectors=self._actions.n is None)
        data = self._assemble(taken, self._tally_episodes(taken), steps)
        self.steps += len(data)
        self.episodes += len(self.returns)
        return data

    def _choices(self, policy: Policy | None, exploration: Exploration | None) -> Iterator[tuple[PerCopy, PerCopy]]:
        """Each step's actions and their probabilities, which are NaN where unknown."""
        unknown, n = [math.nan] * self.copies, self._actions.n
        while policy is None and exploration is None and n and self._driver.masks is None:
            draws, uniform = self._rng.integers(n, size=(256, self.copies)), np.full(self.copies, 1 / n)
            for actions in draws if self.copies > 1 else draws.tolist():
                yield actions, uniform
        while exploration is None:
            yield self._ask(policy)
        while True:
            self._held = [
                held if held and (mask is None or mask[held[-1]]) else exploration.draw(self._rng, self._actions, mask)
                for held, mask in zip(self._held, self._masks(), strict=True)
            ]
            actions = [0] * self.copies if all(self._held) else self._ask(policy)[0]
            yield [held.pop() if held else action for held, action in zip(self._held, actions, strict=True)], unknown

    def _masks(self) -> Any:
        return [None] * self.copies if self._driver.masks is None else self._driver.masks

    def _ask(self, policy: Policy | None) -> tuple[list[Any], list[float]]:
        states, masks, unknown = self._driver.states, self._driver.masks, [math.nan] * self.copies
        if policy is None:
            probs = unknown if masks is None else [1 / mask.sum() for mask in masks]
            return [self._actions.sample(self._rng, mask) for mask in self._masks()], probs
        if self.copies == 1 and isinstance(policy, MaskedPolicy):
            action = policy.choose(states[0], None if masks is None else masks[0])
            if action is not None:
                return [action], unknown
        batch = torch.from_numpy(np.array(states, dtype=np.result_type(states[0], np.float32)))
        if self._actions.n is None:
            return query_vectors(policy, batch, self._actions).tolist(), unknown
        mask = None if masks is None else torch.from_numpy(np.array(masks))
        answer = query(policy, batch, self._actions.n, mask).numpy()
        if answer.ndim == 1:
            return answer.tolist(), unknown
        cumulative = answer.cumsum(1)
        actions = (cumulative > self._rng.random((self.copies, 1)) * cumulative[:, -1:]).argmax(1)
        return actions.tolist(), answer[np.arange(self.copies), actions].tolist()

    def _tally_episodes(self, taken: StepLog) -> np.ndarray:
        """Each step's episode id. It also sets ``returns``, and records the unfinished episodes."""
        ended, first = taken.terminated | taken.truncated, min(self._ids)
        fresh = (max(self._ids) + ended.cumsum()).reshape(ended.shape) * ended
        ids = np.maximum.accumulate(np.vstack([self._ids, fresh]))
        owners, rewards = np.append(self._ids, ids[:-1]), np.append(self._totals, np.where(taken.live, taken.reward, 0))
        totals = np.bincount(owners - first, rewards, minlength=ids[-1].max() - first + 1)
        self.returns = totals[ids[:-1][ended] - first].tolist()
        self._ids, self._totals = ids[-1].tolist(), totals[ids[-1] - first].tolist()
        return ids[:-1]

    def _assemble(self, taken: StepLog, episode: np.ndarray, limit: int) -> Transitions:
        """The first ``limit`` transitions, grouped by copy, without the steps in which a copy only reset."""
        kept = np.zeros_like(taken.live)
        kept.put(np.flatnonzero(taken.live)[:limit], True)
        copy, time = kept.T.nonzero()
        rows = time * self.copies + copy

        def pick(column: np.ndarray | None) -> Any:
            return None if column is None else column.reshape(-1, *column.shape[2:]).take(rows, 0)

        steps = StepLog._make(map(pick, taken))
        steps.truncated[:-1] |= (copy[1:] != copy[:-1]) & ~steps.terminated[:-1]
        action, vector = (None, steps.action) if self._actions.n is None else (steps.action, None)
        if action is not None and self._actions.is_box:
            vector = self._actions.vectors().numpy()[action]
        try:
            return Transitions(
                state=steps.state,
                action=action,
                reward=steps.reward,
                next_state=steps.next_state,
                terminated=steps.terminated,
                truncated=steps.truncated,
                episode=pick(episode),
                action_probability=None if np.isnan(steps.probability).any() else steps.probability,
                action_vector=vector,
                action_mask=steps.mask,
                next_action_mask=steps.next_mask,
                spaces=self.spaces,
            )
        except ValueError as error:
            raise ValueError(f"env returned invalid data: {error}") from None

    def state_dict(self) -> dict[str, Any]:
        """Plain data from which another collector can resume."""
        return {
            "rng": self._rng.bit_generator.state,
            "counts": [self.steps, self.episodes],
            "episodes": [list(self._ids), list(self._totals), [list(held) for held in self._held]],
            "position": self._driver.position(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from `state_dict`: mid-episode in a single environment, and with new episodes in a vector one."""
        self._rng.bit_generator.state = state["rng"]
        self.steps, self.episodes = state["counts"]
        if self._driver.replay(state["position"]):
            self._ids, self._totals, self._held = state["episodes"]
        else:
            self._begin_episodes(max(state["episodes"][0]) + 1)
