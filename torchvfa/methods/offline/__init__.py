"""Offline reinforcement learning: safe policy improvement and off-policy evaluation from logs."""

from torchvfa.methods.offline.base import CautiousMethod, without_caution
from torchvfa.methods.offline.estimate import CannotEstimateError, Estimate
from torchvfa.methods.offline.reports import Report, report

__all__ = ["CannotEstimateError", "CautiousMethod", "Estimate", "Report", "report", "without_caution"]
