"""The papers' domains as Gymnasium environments. Importing torchvfa registers them."""

import gymnasium

from torchvfa.envs.balance import Balance, BalanceFeatures
from torchvfa.envs.base import Domain
from torchvfa.envs.chains import BoyanChain, BoyanFeatures, ChainWalk
from torchvfa.envs.counterexamples import BairdFeatures, BairdStar, TsitsiklisVanRoy, TsitsiklisVanRoyFeatures
from torchvfa.envs.finite import FiniteEnv
from torchvfa.envs.noise import NoiseCoordinates, register_noisy
from torchvfa.envs.puddle_world import PuddleWorld
from torchvfa.envs.swing_up import SwingUpModel, SwingUpSymmetry, swing_up_score
from torchvfa.envs.two_rooms import TwoRooms, two_rooms_model, two_rooms_policy, two_rooms_values
from torchvfa.envs.uniform import collect_uniform


def _register(name: str, entry_point: str, steps: int, **options: int) -> None:
    gymnasium.register(f"torchvfa/{name}-v0", f"torchvfa.envs.{entry_point}", max_episode_steps=steps, kwargs=options)


_register("BairdStar", "counterexamples:BairdStar", 100)
_register("Balance", "balance:Balance", 3000)
_register("BoyanChain", "chains:BoyanChain", 100)
_register("ChainWalk", "chains:ChainWalk", 100)
_register("ChainWalk4", "chains:ChainWalk", 100, size=4)
_register("ChainWalk20", "chains:ChainWalk", 100, size=20)
_register("ChainWalk50", "chains:ChainWalk", 100, size=50)
_register("PuddleWorld", "puddle_world:PuddleWorld", 300)
_register("SwingUp", "swing_up:SwingUp", 40)
_register("TsitsiklisVanRoy", "counterexamples:TsitsiklisVanRoy", 100)
_register("TwoRooms", "two_rooms:TwoRooms", 200)
register_noisy("torchvfa/ChainWalk20-v0", 1000)
register_noisy("Pendulum-v1", 3)

__all__ = [
    "BairdFeatures",
    "BairdStar",
    "Balance",
    "BalanceFeatures",
    "BoyanChain",
    "BoyanFeatures",
    "ChainWalk",
    "Domain",
    "FiniteEnv",
    "NoiseCoordinates",
    "PuddleWorld",
    "SwingUpModel",
    "SwingUpSymmetry",
    "TsitsiklisVanRoy",
    "TsitsiklisVanRoyFeatures",
    "TwoRooms",
    "collect_uniform",
    "register_noisy",
    "swing_up_score",
    "two_rooms_model",
    "two_rooms_policy",
    "two_rooms_values",
]
