"""The loop that updates a method after each trajectory or batch of trajectories."""

from torchvfa.data import Exploration
from torchvfa.data.environments import Environment
from torchvfa.inputs import check_count
from torchvfa.methods import Method
from torchvfa.methods.core import Diagnostics
from torchvfa.methods.offline import without_caution
from torchvfa.training.loop import Loop

MAX_EPISODE_STEPS = 1000


class TrajectoryTD(Loop):
    """A training loop that collects new transitions in each round, and calls the method's ``update`` on them.

    Args:
        method, env, steps, exploration, evaluate_every, eval_env, grid_points, seed: As for `Loop`.
        round_episodes: End a round after this many episodes, or after 1,000 steps per episode if that is sooner.
        round_steps: End a round after this many steps. If neither is given, the method decides.
            Most methods take one episode.
    """

    def __init__(
        self,
        method: Method,
        env: Environment | None = None,
        *,
        steps: int | None = None,
        round_episodes: int | None = None,
        round_steps: int | None = None,
        exploration: Exploration | None = None,
        evaluate_every: int | None = None,
        eval_env: Environment | None = None,
        grid_points: int | None = None,
        seed: int | None = None,
    ) -> None:
        if env is None:
            raise ValueError("env must be an environment or its id, got None.")
        if isinstance(method, Method) and not method.supports_update:
            raise ValueError(
                f"TrajectoryTD needs a method that can update, and {type(method).__name__} only fits all of its data "
                "at once. Use PolicyIteration."
            )
        round_episodes = None if round_episodes is None else check_count("round_episodes", round_episodes)
        round_steps = None if round_steps is None else check_count("round_steps", round_steps)
        super().__init__(
            method,
            env,
            steps=steps,
            exploration=exploration,
            evaluate_every=evaluate_every,
            eval_env=eval_env,
            grid_points=grid_points,
            seed=seed,
        )
        self.round_episodes, self.round_steps = round_episodes, round_steps

    def run_round(self) -> Diagnostics:
        episodes, steps = self.round_episodes, self.round_steps
        if episodes is None and steps is None:
            steps = self.method.round_steps
        if steps is None:
            episodes = episodes or 1
            steps = episodes * MAX_EPISODE_STEPS * self.trainer.world_size
        data, metrics = self.gather(steps=steps, episodes=episodes)
        with without_caution(self.method):
            return metrics | self.method.update(data)
