"""Measuring the greedy return during training, on evaluation episodes that the method never learns from."""

import warnings
from functools import partial
from typing import Any

import gymnasium as gym
from lightning.pytorch.utilities.seed import isolate_rng

from torchvfa.data import Collector
from torchvfa.data.environments import Environment, make_env
from torchvfa.data.evaluation import EPISODE_CAP, Episodes, play
from torchvfa.data.normalizers import Normalizers
from torchvfa.methods import Method

EPISODES = 20
_PACED_EPISODES = 5  # frequent rough estimates make a better learning curve than rare precise ones
_PACED_CAP = 1000  # with no time limit, an untrained policy would take `EPISODE_CAP` steps in each
_PACED_SHARE = 0.3  # of the training steps. A greedy step takes about a third of the time of a training step


class Scorer:
    """Evaluates a method in ``env``, which must be a different object from the training environment.

    Args:
        env: An id, a factory or an environment. It is None if there is no environment to evaluate in.
        obstacle: In that case, the reason.

    Attributes:
        steps: The number of evaluation steps that `paced` has taken.
    """

    def __init__(self, env: Environment | None, obstacle: str | None = None) -> None:
        self.env, self.obstacle = env, obstacle
        self.steps = 0

    def check(self, method: Method, training: Collector | None) -> None:
        """Raise unless the method can be evaluated in the environment."""
        if not method.can_act:
            raise ValueError(f"A greedy return needs a method that can act, and this {type(method).__name__} cannot.")
        env = self._prepared(training)
        try:
            method.check_env(env)
        finally:
            if env is not self.env:
                env.close()

    def score(self, method: Method, training: Collector | None, episodes: int = EPISODES) -> float:
        """The mean return."""
        return float(self._play(method, training, episodes, EPISODE_CAP).returns.mean())

    def paced(self, method: Method, training: Collector | None, env_steps: int, *, last: bool) -> float | None:
        """The mean return of a few episodes, or None if evaluation is over its budget and this is not the last round.

        The budget counts steps instead of time, so that a seeded run logs the same points every time.
        """
        earned = self.steps <= _PACED_SHARE * env_steps
        if self.env is None or not method.can_act or not (earned or last):
            return None
        try:
            returns, steps = self._play(method, training, _PACED_EPISODES, _PACED_CAP)
        except Exception as error:  # the user did not ask for evaluation, so its failure must not end the run
            self.env, self.obstacle = None, f"its copy failed with {error!r}"
            warnings.warn(f"The greedy return is no longer logged: {self.obstacle}.", RuntimeWarning, stacklevel=1)
            return None
        self.steps += steps * earned
        return float(returns.mean())

    def _play(self, method: Method, training: Collector | None, episodes: int, cap: int) -> Episodes:
        env = self._prepared(training) if isinstance(self.env, gym.Env) else partial(self._prepared, training)
        with isolate_rng(include_cuda=False):  # an environment may draw from the global generators, or seed them
            return play(method, env, episodes=episodes, cap=cap)

    def _prepared(self, training: Collector | None) -> Any:
        """The evaluation environment, with the training environment's current normalisation statistics."""
        if self.env is None:
            raise ValueError(f"A greedy return needs a copy of the environment, but {self.obstacle}. Pass eval_env.")
        env = make_env(self.env)
        if not isinstance(env, gym.Env):
            raise TypeError("eval_env must be a single environment, got a vector environment.")
        if training and env.unwrapped is training.env.unwrapped:
            raise ValueError("eval_env must be another environment than env, or it would cut training episodes short.")
        Normalizers(env).hold(training.normalizers.read() if training else {})
        return env
