"""One-step lookahead with a model of the task, which turns state values into action values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchvfa.inputs import as_flags, as_matrix, as_tensor, input_dtype

Model = Callable[[Tensor, Tensor], tuple[Any, Any, Any]]


def look_ahead(model: Model, state: Tensor, n_actions: int, value: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The ``(n, n_actions)`` rewards and expected next values that ``model`` gives at ``(n, d)`` states.

    For each state and action, the model may return ``q`` equally likely next states, as ``(n, q, d)``. Its rewards and
    terminations are then ``(n,)`` or ``(n, q)``.
    """
    states = state.repeat_interleave(n_actions, 0)
    (n, d), device = states.shape, state.device
    actions = torch.arange(n_actions, device=device).repeat(len(state))
    next_state, reward, terminated = model(states.to(input_dtype(model)), actions)
    next_state = as_tensor("model's next states", next_state, dtype=torch.float64, device=device)
    draws = next_state.shape[1] if next_state.ndim == 3 else 1
    next_state = next_state.flatten(0, 1) if next_state.ndim == 3 else next_state
    next_value = value(as_matrix("model's next states", next_state, rows=n * draws, columns=d)).view(n, draws)
    reward = as_matrix("model's rewards", reward, rows=n, dtype=torch.float64, device=device).mean(1)
    ended = as_matrix("model's terminated", terminated, rows=n, device=device)
    ended = as_flags("model's terminated", ended.flatten()).view(n, -1)
    return reward.view(-1, n_actions), next_value.masked_fill(ended, 0).mean(1).view(-1, n_actions)
