import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from torchvfa import collect
from torchvfa.envs import TwoRooms, two_rooms_model, two_rooms_policy, two_rooms_values


def test_it_follows_gymnasiums_interface():
    check_env(gym.make("torchvfa/TwoRooms-v0").unwrapped, skip_render_check=True)


def test_the_rooms_are_joined_only_by_the_door():
    data = collect("torchvfa/TwoRooms-v0", steps=4000, seed=0)
    crossed = (data.state[:, 0] < 1) != (data.next_state[:, 0] < 1)
    assert crossed.sum() > 10
    assert data.state[crossed, 1].min() > 0.6
    assert ((data.next_state >= 0) & (data.next_state <= torch.tensor([2, 1]))).all()


@pytest.mark.parametrize(("state", "action"), [((0.5, 0.5), 0), ((0.9, 0.3), 1), ((1.8, 0.1), 2)])
def test_the_model_gives_the_means_of_the_environment(state, action):
    env, samples = TwoRooms(), []
    env.reset(seed=0)
    for _ in range(1500):
        env.reset(options={"state": state})
        next_state, reward, *_ = env.step(action)
        samples.append([*next_state, reward / 10])
    next_state, reward, _ = two_rooms_model([state], [action])
    assert np.mean(samples, 0) == pytest.approx([*next_state[0].mean(0).tolist(), float(reward) / 10], abs=0.004)


def test_the_values_are_the_mean_returns_and_jump_at_the_wall():
    state, values = two_rooms_values(two_rooms_policy, gamma=0.9)
    env, estimates = TwoRooms(), []
    env.reset(seed=0)
    for start in ([0.95, 0.11], [1.05, 0.11]):
        returns = np.zeros(40)
        for episode in range(40):
            observation = env.reset(options={"state": start})[0]
            for t in range(60):
                observation, reward, *_ = env.step(int(two_rooms_policy(observation[None])))
                returns[episode] += 0.9**t * reward
        estimates.append(returns.mean())
        assert values[(state - torch.tensor(start)).norm(dim=1).argmin()] == pytest.approx(returns.mean(), abs=0.3)
    assert estimates[1] > 3 * estimates[0]
