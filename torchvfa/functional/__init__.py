"""The formulas of temporal-difference learning, as plain functions of tensors."""

from torchvfa.functional.actions import greedy_actions
from torchvfa.functional.returns import discounted_sums, eligibility_traces, lambda_returns, td_errors

__all__ = ["discounted_sums", "eligibility_traces", "greedy_actions", "lambda_returns", "td_errors"]
