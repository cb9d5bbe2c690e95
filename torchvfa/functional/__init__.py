"""The formulas of temporal-difference learning, as plain functions of tensors."""

from torchvfa.functional.returns import discounted_sums, eligibility_traces, lambda_returns, td_errors

__all__ = ["discounted_sums", "eligibility_traces", "lambda_returns", "td_errors"]
