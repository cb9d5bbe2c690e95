"""Stable-Baselines3's DQN on an RBF layer that grows, with its last layer refitted by least squares."""

import argparse

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy

from torchvfa.sb3 import recipe


def main(env_id: str, steps: int, seed: int) -> DQN:
    arguments, callbacks = recipe(DQN, steps=steps)
    model = DQN("MlpPolicy", env_id, seed=seed, device="cpu", **arguments).learn(steps, callback=callbacks)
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
