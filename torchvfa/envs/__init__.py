"""The papers' domains as Gymnasium environments. Importing torchvfa registers them."""

import gymnasium

from torchvfa.envs.swing_up import SwingUpModel, SwingUpSymmetry, swing_up_score

gymnasium.register("torchvfa/SwingUp-v0", "torchvfa.envs.swing_up:SwingUp", max_episode_steps=40)

__all__ = ["SwingUpModel", "SwingUpSymmetry", "swing_up_score"]
