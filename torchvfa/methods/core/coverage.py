"""Untried actions for methods with given features: which weights of Q the data never trained.

An untrained weight says nothing about its action, so no policy may prefer that action because of it. The *gaps* in the
data's coverage are one tensor with a column for each action. Its last row flags the actions that were never taken. Any
rows before that are one for each feature, and |φ(s)| times those rows is the share of the state's local features on
which each action has no data. An empty tensor means that every action was tried everywhere.

`core.support` answers the same question by state, and cannot stand in for this. With given features, the features
decide what generalises: a polynomial extrapolates an action to states that a tile knows nothing about. The sums that
this needs also add up over streams and ranks, while cells need the states in memory. Both modules give their answer to
`functional.fill_untried`, which alone decides what an untried action is worth.
"""

import torch
from torch import Tensor

from torchvfa.functional.actions import fill_untried
from torchvfa.methods.core.scales import FeatureScales

_FEW = 0.25  # an action misses a feature with less data than this share of one transition at the feature's peak
_TAIL = 0.2  # or with data only below this share of a local feature's peak, from which its centre is extrapolated
# The share of a state's local features that an action may miss. It allows for one tile in eight, or one grid in five,
# being missed by chance.
_UNKNOWN = 0.25
_LOCAL = 0.5  # a feature that is active on more than this share of the data is global: it cannot locate a gap
_GAP_RIDGE = 0.1  # in transitions at a feature's peak: the smallest ridge that keeps its tails from magnifying noise
_NEVER = 1e100  # the missing share of an action that was never taken: above any sum of features


def find_gaps(scales: FeatureScales) -> Tensor:
    """The gaps in the coverage of the transitions that were added to ``scales``."""
    if len(scales.by_action) < 2:
        return scales.count.new_empty(0)
    (missed, heights, shares), taken = _missed(scales), scales.action_counts > 0
    if not missed.any():
        return heights.new_empty(0) if taken.all() else (~taken)[None].double()
    typical = (shares * (shares < _LOCAL)).sum().clamp_min(1)
    return torch.cat([(missed / (heights * typical)).T, ~taken[None]])


def gap_ridge(scales: FeatureScales) -> Tensor | None:
    """An ``(n_actions, k)`` ridge on the weights in the gaps, or None if there are none.

    Such a weight is fitted to its feature's tail alone. Without a ridge it grows huge, and spoils the values at the
    edge of the data too.
    """
    if len(scales.by_action) < 2:
        return None
    missed, heights, _ = _missed(scales)
    return missed * (_GAP_RIDGE * heights.square() / scales.count) if missed.any() else None


def _missed(scales: FeatureScales) -> tuple[Tensor, Tensor, Tensor]:
    """``(n_actions, k)`` flags of the features that each action missed, and the features' heights and active shares."""
    heights = scales.heights().clamp_min(1e-150)
    shares = scales.sums[1] / heights / scales.count
    magnitudes, squares = scales.by_action.unbind(1)
    seen, reached = squares / heights.square(), (squares / magnitudes).nan_to_num(0)
    missed = (seen < _FEW * seen.amax(0).clamp_max(1)) | ((shares < _LOCAL) & (reached < _TAIL * reached.amax(0)))
    return missed & (scales.action_counts[:, None] > 0), heights, shares


def tried_actions(phi: Tensor, gaps: Tensor) -> Tensor:
    """``(n, n_actions)`` flags of the actions that are about as well covered as any, at ``(n, k)`` features."""
    missing = (_NEVER * gaps[-1]).expand(phi.shape[0], -1)
    if len(gaps) > 1:
        missing = missing + phi.abs() @ gaps[:-1]
    return missing <= missing.amin(1, keepdim=True) + _UNKNOWN


def avoid_gaps(q: Tensor, phi: Tensor, gaps: Tensor) -> Tensor:
    """``(n, n_actions)`` values, with each untried action just below the worst tried action of its state."""
    # The scale only keeps an untried action below a tried one whose value is exactly zero.
    return fill_untried(q, tried_actions(phi, gaps), scale=1e-20) if len(gaps) else q
