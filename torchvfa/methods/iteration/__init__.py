from torchvfa.methods.iteration.improvement import policy_iteration

__all__ = ["policy_iteration"]
