"""Action masks in transitions: ``(n, n_actions)`` booleans that are true at the legal actions."""

from typing import Any

import torch
from torch import Tensor

from torchvfa.data.states import find_rows
from torchvfa.inputs import as_tensor, check_entries


def as_mask(name: str, value: Any, shape: tuple[int | None, ...], device: torch.device) -> Tensor:
    """Convert booleans, or zeros and ones, of a ``shape`` in which None stands for any number of actions."""
    is_ready = isinstance(value, Tensor) and value.dtype == torch.bool
    mask = value.to(device) if is_ready else as_tensor(name, value, device=device).detach()
    if mask.ndim != len(shape) or any(size not in (None, found) for size, found in zip(shape, mask.shape, strict=True)):
        expected = ", ".join(str(size or "n_actions") for size in shape)
        raise ValueError(f"{name} must have shape ({expected}), an entry for each action, got {tuple(mask.shape)}.")
    if not is_ready:
        check_entries(name, mask, (mask == 0) | (mask == 1), "booleans, or 0 and 1")
    return mask.bool()


def check_some_legal(name: str, mask: Tensor) -> Tensor:
    """Return a ``(..., n_actions)`` mask if every state has a legal action."""
    stuck = ~mask.any(-1).flatten()
    if stuck.any():
        place = f" at index {int(stuck.nonzero()[0])}" * (mask.ndim > 1)
        raise ValueError(f"{name} has no legal action{place}. Only a terminal state may have none.")
    return mask


def check_legal(who: str, chosen: Tensor, mask: Tensor) -> None:
    """Raise unless ``(n,)`` actions, or all actions with positive ``(n, n_actions)`` probabilities, are legal."""
    illegal = (chosen > 0 if chosen.ndim == 2 else torch.zeros_like(mask).scatter_(1, chosen[:, None], True)) & ~mask
    if illegal.any():
        row, action = illegal.nonzero()[0].tolist()
        legal = mask[row].nonzero()[:, 0].tolist()
        raise ValueError(
            f"{who} takes action {action} at index {row}, where it is illegal: the action mask allows only {legal}."
        )


def masks_at(state: Tensor, known: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Look up each state's mask among the ``known`` states. Returns the masks, and flags for states not found.

    A state that is not found gets a mask that allows every action.
    """
    index = find_rows(state, known)
    masks = torch.cat([masks, masks.new_ones(1, masks.shape[1])])
    return masks[index], index < 0
