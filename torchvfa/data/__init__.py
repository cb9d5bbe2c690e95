"""Transitions: collecting them from Gymnasium, reading them from files, and describing their states and actions."""

from torchvfa.data.actions import ActionSpace
from torchvfa.data.collection import Collector, collect
from torchvfa.data.evaluation import evaluate
from torchvfa.data.finite import FiniteModel
from torchvfa.data.policies import Exploration, MaskedPolicy, Policy, action_probabilities, importance_ratios
from torchvfa.data.replay import ReplayBuffer
from torchvfa.data.shards import MinariBatches, Shards
from torchvfa.data.spaces import Spaces
from torchvfa.data.transitions import Batches, Data, Transitions

__all__ = [
    "ActionSpace",
    "Batches",
    "Collector",
    "Data",
    "Exploration",
    "FiniteModel",
    "MaskedPolicy",
    "MinariBatches",
    "Policy",
    "ReplayBuffer",
    "Shards",
    "Spaces",
    "Transitions",
    "action_probabilities",
    "collect",
    "evaluate",
    "importance_ratios",
]
