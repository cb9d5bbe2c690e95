"""Any finite model as an environment."""

from torchvfa.data import FiniteModel
from torchvfa.envs.base import Domain


class FiniteEnv(Domain):
    """An environment that samples a `FiniteModel`. State i is observed as ``[i]``.

    Args:
        model: Kept as ``model``, which gives the exact values.
    """

    def __init__(self, model: FiniteModel) -> None:
        super().__init__([0], [max(model.n_states - 1, 1)], model.n_actions)
        self.model = model
        self._starts = model.start.cumsum(0).numpy(force=True)
        self._successors = model.transition.cumsum(2).numpy(force=True)
        self._reward, self._terminal = model.reward.numpy(force=True), model.terminal.tolist()

    def _start(self) -> int:
        return self._draw(self._starts)

    def _advance(self, state: list[float], action: int) -> tuple[list[float], float, bool]:
        here = round(state[0])
        there = self._draw(self._successors[here, action])
        return [there], float(self._reward[here, action, there]), self._terminal[there]
