"""The formulas of temporal-difference learning, as plain functions of tensors."""

from torchvfa.functional.actions import best_actions, clip_in_order, fill_untried, greedy_actions, state_values, taken
from torchvfa.functional.bounds import Bounds, effective_horizon, return_bounds
from torchvfa.functional.returns import (
    advantage_learning,
    discounted_sums,
    eligibility_traces,
    lambda_returns,
    retrace,
    td_errors,
    tree_backup,
    undo_advantage_learning,
    watkins_q_lambda,
)

__all__ = [
    "Bounds",
    "advantage_learning",
    "best_actions",
    "clip_in_order",
    "discounted_sums",
    "effective_horizon",
    "eligibility_traces",
    "fill_untried",
    "greedy_actions",
    "lambda_returns",
    "retrace",
    "return_bounds",
    "state_values",
    "taken",
    "td_errors",
    "tree_backup",
    "undo_advantage_learning",
    "watkins_q_lambda",
]
