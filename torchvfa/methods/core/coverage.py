"""Where the data have tried each action, as linear features tell it.

A weight that no transition trains says nothing about its action, so no policy may prefer that action on its strength.
The *gaps* record such weights in one tensor. Its last row flags the actions that were never taken. Any rows before that
are one for each feature: how much of a state's description an action has no data on, for each unit of that feature.
Empty gaps mean that every action was tried everywhere.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torchvfa.data.policies import UniformPolicy
from torchvfa.functional.actions import fill_untried, narrow
from torchvfa.methods.core.scales import FeatureScales

_FEW = 0.25  # of one transition at a feature's full height: too little to set its weight
_TAIL = 0.2  # of a local feature's height: transitions further out than this only extrapolate to its centre
_UNKNOWN = 0.25  # of a state's local features: above one tile in eight, and one scale in five, which may miss by chance
_LOCAL = 0.5  # a feature that is active on more of the data than this does not tell one place from another
_GAP_RIDGE = 0.1  # transitions at full height: the least with which noise in the tails is not magnified
_NEVER = 1e100  # more than any state's features can miss


class RandomPlay(UniformPolicy):
    """The uniform policy over the legal actions that were tried, or over all legal ones where none was.

    Args:
        tried: From ``(n, d)`` states to flags that broadcast to ``(n, n_actions)``.
    """

    def __init__(self, n_actions: int, tried: Callable[[Tensor], Tensor]) -> None:
        super().__init__(n_actions)
        self.tried = tried

    def __call__(self, state: Tensor, action_mask: Tensor | None = None) -> Tensor:
        allowed = self.tried(state).to(state.device).expand(len(state), -1)
        return super().__call__(state, allowed if action_mask is None else narrow(action_mask, allowed))


def find_gaps(scales: FeatureScales) -> Tensor:
    """The gaps of the transitions whose features and actions were added to ``scales``."""
    if len(scales.by_action) < 2:
        return scales.count.new_empty(0)
    (missed, heights, shares), taken = _missed(scales), scales.action_counts > 0
    if not missed.any():
        return heights.new_empty(0) if taken.all() else (~taken)[None].double()
    typical = (shares * (shares < _LOCAL)).sum().clamp_min(1)
    return torch.cat([(missed / (heights * typical)).T, ~taken[None]])


def gap_ridge(scales: FeatureScales) -> Tensor | None:
    """An ``(n_actions, k)`` ridge on the weights in the gaps, if there are any.

    Fitted to the tails of their features, they would grow huge, and spoil the values at the edge of the data too.
    """
    if len(scales.by_action) < 2:
        return None
    missed, heights, _ = _missed(scales)
    return missed * (_GAP_RIDGE * heights.square() / scales.count) if missed.any() else None


def _missed(scales: FeatureScales) -> tuple[Tensor, Tensor, Tensor]:
    """``(n_actions, k)`` flags of the features that an action has missed, and each one's height and share of data."""
    heights = scales.heights().clamp_min(1e-150)
    shares = scales.sums[1] / heights / scales.count
    magnitudes, squares = scales.by_action.unbind(1)
    seen, reached = squares / heights.square(), (squares / magnitudes).nan_to_num(0)
    missed = (seen < _FEW * seen.amax(0).clamp_max(1)) | ((shares < _LOCAL) & (reached < _TAIL * reached.amax(0)))
    return missed & (scales.action_counts[:, None] > 0), heights, shares


def tried_actions(phi: Tensor, gaps: Tensor) -> Tensor:
    """``(n, n_actions)`` flags of the actions that the data know about as well as any, at ``(n, k)`` features."""
    missing = (_NEVER * gaps[-1]).expand(phi.shape[0], -1)
    if len(gaps) > 1:
        missing = missing + phi.abs() @ gaps[:-1]
    return missing <= missing.amin(1, keepdim=True) + _UNKNOWN


def avoid_gaps(q: Tensor, phi: Tensor, gaps: Tensor) -> Tensor:
    """``(n, n_actions)`` values, with those of untried actions just below the worst of the others."""
    return fill_untried(q, tried_actions(phi, gaps), scale=1e-20) if len(gaps) else q
