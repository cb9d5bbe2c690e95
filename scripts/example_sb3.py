"""Stable-Baselines3's DQN on an RBF layer that grows, with its last layer refitted by least squares."""

import argparse

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy

from torchvfa.sb3 import AdaptCallback, RBFExtractor, RefitCallback

SETTINGS = {
    "learning_rate": 3e-4,
    "batch_size": 128,
    "buffer_size": 50_000,
    "learning_starts": 500,
    "target_update_interval": 20,
    "train_freq": 16,
    "exploration_final_eps": 0.15,
}
EXPLORATION_STEPS = 1000
RBF_POLICY = {"features_extractor_class": RBFExtractor, "net_arch": []}  # Q is linear in the units


def dqn(env_id: str, steps: int, seed: int, policy: dict, **settings: float) -> DQN:
    """A DQN for a run of ``steps``, which leaves most of the learning to the refits."""
    settings = SETTINGS | {"exploration_fraction": min(EXPLORATION_STEPS / steps, 1)} | settings
    return DQN("MlpPolicy", env_id, policy_kwargs=policy, seed=seed, device="cpu", **settings)


def main(env_id: str, steps: int, seed: int) -> DQN:
    model = dqn(env_id, steps, seed, RBF_POLICY).learn(steps, callback=[AdaptCallback(), RefitCallback()])
    mean, _ = evaluate_policy(model, model.get_env(), n_eval_episodes=5)
    print(f"greedy return {mean:.1f} with {model.q_net.features_extractor.layer.n_active} units")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="MountainCar-v0")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    main(arguments.env, arguments.steps, arguments.seed)
