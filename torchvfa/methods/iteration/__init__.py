"""Policy iteration, for every method that can evaluate a policy."""

from torchvfa.methods.iteration.improvement import policy_iteration

__all__ = ["policy_iteration"]
