"""Untried actions for methods that build their own features: which actions the data took in each region of states.

`core.coverage` needs fixed features, and these methods choose theirs only after the backups must know the answer.
`offline.support` differs on purpose. It asks whether there is *enough* evidence to depart from a logging policy, which
takes counts and a fitted model of that policy. This asks only whether an action was tried *at all*, in one cheap pass,
and leaves every well-explored task exactly as it is.
"""

import torch
from torch import Tensor

from torchvfa.data import Transitions
from torchvfa.data.sampling import spread_rows
from torchvfa.data.states import Scaling, distinct_rows
from torchvfa.functional.actions import fill_untried, narrow
from torchvfa.serialization import FittedModule

_EXPECTED = 8  # an action that uniform play would take this often in a cell is absent by chance once in 3,000 cells
# Transitions in a cell for each action, so that most cells are large enough to show an absence.
_PER_CELL = 3 * _EXPECTED
_MAX_CELLS = 128  # keeps finding a state's cell cheaper than computing its values
_CHUNK_ROWS = 2048  # states whose scores stay in the processor's cache


class Support(FittedModule):
    """The actions that were tried in each cell of a Voronoi partition, whose cells hold about equal shares of the data.

    An action is untried in a cell if it was never taken anywhere, or if the cell is well visited and it was never taken
    there. Its value is then a guess, which no policy should act on and no backup should read.

    Attributes:
        tried: ``(cells, n_actions)``. Empty if every action was tried everywhere.
        slopes, offsets: ``(d, cells)`` and ``(cells,)``. The nearest cell has the highest ``state @ slopes + offsets``.
    """

    tried: Tensor
    slopes: Tensor
    offsets: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_fitted("slopes", "offsets")
        self.register_fitted("tried", dtype=torch.bool)

    @classmethod
    def of(cls, state: Tensor, action: Tensor | None, n_actions: int | None) -> "Support":
        """The support of ``(n, d)`` states and the ``(n,)`` actions taken in them. For V it is empty."""
        support, state = cls().to(state.device), state.double()
        if action is None or (n_actions or 1) == 1:
            return support
        assert n_actions is not None
        known = action.bincount(minlength=n_actions) > 0
        size = min(max(len(state) // (_PER_CELL * int(known.sum())), 1), _MAX_CELLS)
        distinct, scaling = distinct_rows(state)[0], Scaling.of(state)
        centers = scaling.standardize(state[distinct[spread_rows(len(distinct), size, state.device)]])
        support.slopes = (centers / scaling.spread).T.contiguous()
        support.offsets = -centers.square().sum(1) / 2 - scaling.center @ support.slopes
        cell = torch.cat([support.cell(part) for part in state.split(_CHUNK_ROWS)])
        counts = (cell * n_actions + action).bincount(minlength=len(centers) * n_actions).view(-1, n_actions)
        support.tried = known & ((counts > 0) | (counts.sum(1, keepdim=True) < _EXPECTED * known.sum()))
        return cls().to(state.device) if support.tried.all() else support

    def cell(self, state: Tensor) -> Tensor:
        """The ``(n,)`` cells of ``(n, d)`` states."""
        return torch.addmm(self.offsets, state.detach().double(), self.slopes).argmax(1)

    def lower(self, q: Tensor, state: Tensor) -> Tensor:
        """The values ``q`` at ``(n, d)`` states, with untried actions just below the worst tried one."""
        return fill_untried(q, self.tried[self.cell(state)]) if len(self.tried) else q

    def legal(self, state: Tensor, mask: Tensor | None) -> Tensor | None:
        """``mask`` without the untried actions, except in states where that would leave no action."""
        if not len(self.tried):
            return mask
        tried = self.tried[self.cell(state)]
        return tried if mask is None else narrow(mask, tried)

    def restrict(self, data: Transitions) -> Transitions:
        """``data`` with masks that keep the backups from reading an untried action."""
        if not len(self.tried):
            return data
        mask = self.legal(data.next_state, data.next_legal)
        assert mask is not None
        here = torch.ones_like(mask) if data.action_mask is None else data.action_mask
        return data.unchecked(data.columns() | {"action_mask": here, "next_action_mask": mask}, data.spaces)
