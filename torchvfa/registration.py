"""Registers the library's environments. Entry points are strings, so that registering does not import torch."""

import gymnasium as gym
from gymnasium.envs.registration import WrapperSpec, get_env_id


def register_noisy(env: str, count: int) -> str:
    """Register ``env`` with ``count`` noise variables added. Returns the id, like ``torchvfa/Acrobot-Noise3-v1``."""
    spec = gym.spec(env)
    name = get_env_id("torchvfa", f"{spec.name}-Noise{count}", spec.version)
    if name not in gym.registry:
        wrapper = WrapperSpec("NoiseCoordinates", "torchvfa.envs:NoiseCoordinates", {"count": count, "scale": 1.0})
        gym.register(
            name,
            spec.entry_point,
            max_episode_steps=spec.max_episode_steps,
            additional_wrappers=(*spec.additional_wrappers, wrapper),
            kwargs=spec.kwargs,
        )
    return name


def _register(name: str, entry_point: str, steps: int | None, **options: int) -> None:
    gym.register(f"torchvfa/{name}-v0", f"torchvfa.envs.{entry_point}", max_episode_steps=steps, kwargs=options)


_register("BairdStar", "counterexamples:BairdStar", 100)
_register("Balance", "balance:Balance", 3000)
_register("Battery", "battery:Battery", 200)
_register("BermudanMaxCall", "bermudan:BermudanMaxCall", None)
_register("BermudanPut", "bermudan:BermudanPut", None)
_register("BoyanChain", "chains:BoyanChain", 100)
_register("ChainWalk", "chains:ChainWalk", 100)
_register("ChainWalk4", "chains:ChainWalk", 100, size=4)
_register("ChainWalk20", "chains:ChainWalk", 100, size=20)
_register("ChainWalk50", "chains:ChainWalk", 100, size=50)
_register("DeepSea", "deep_sea:DeepSea", None)
_register("Inventory", "inventory:Inventory", 100)
_register("LinearQuadratic", "linear_quadratic:LinearQuadratic", 100)
_register("PuddleWorld", "puddle_world:PuddleWorld", 300)
_register("SwingUp", "swing_up:SwingUp", 40)
_register("TsitsiklisVanRoy", "counterexamples:TsitsiklisVanRoy", 100)
_register("TwoRooms", "two_rooms:TwoRooms", 200)
register_noisy("torchvfa/ChainWalk20-v0", 1000)
register_noisy("Pendulum-v1", 3)
