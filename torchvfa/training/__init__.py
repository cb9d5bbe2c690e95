"""Lightning training loops and their TensorBoard output. Only this package and the command import Lightning."""

from torchvfa.training.adaptation import AdaptLayer
from torchvfa.training.dashboard import Dashboard
from torchvfa.training.loop import Loop
from torchvfa.training.policy_iteration import PolicyIteration
from torchvfa.training.trajectory_td import TrajectoryTD

__all__ = ["AdaptLayer", "Dashboard", "Loop", "PolicyIteration", "TrajectoryTD"]
