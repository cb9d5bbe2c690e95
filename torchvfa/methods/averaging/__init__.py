"""Methods whose values are averages of their targets, so that they converge on any data."""

from torchvfa.methods.averaging.interpolated_q import InterpolatedQ
from torchvfa.methods.averaging.kbrl import KBRL

__all__ = ["KBRL", "InterpolatedQ"]
