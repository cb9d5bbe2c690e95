import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from scipy.integrate import solve_ivp
from torch.testing import assert_close

from torchvfa import collect, envs

IDS = [name for name, spec in gym.registry.items() if spec.namespace == "torchvfa" and "Noise" not in name]


def step_from(env, state, action):
    env.reset(options={"state": state})
    return env.step(action)[:3]


@pytest.mark.parametrize("name", IDS)
def test_gymnasiums_checker_passes(name):
    check_env(gym.make(name).unwrapped, skip_render_check=True)
    data = collect(name, steps=200, seed=0)
    low, high = data.spaces.bounds
    assert ((low <= data.next_state) & (data.next_state <= high)).all()


@pytest.mark.parametrize(
    ("size", "right"), [(4, [0, 1]), (20, range(10, 20)), (50, [*range(9), *range(25, 41)])], ids=[4, 20, 50]
)
def test_chain_walk_has_the_papers_optimal_policy(size, right):
    policy = gym.make(f"torchvfa/ChainWalk{size}-v0").unwrapped.model.optimal_action_values(gamma=0.9).argmax(1)
    assert policy.nonzero()[:, 0].tolist() == list(right)


def test_a_finite_environment_samples_its_model():
    data = collect("torchvfa/ChainWalk4-v0", steps=4000, seed=0)
    state, successor = data.state[:, 0], data.next_state[:, 0]
    assert (successor == (state + 2 * data.action - 1).clamp(0, 3)).double().mean() == pytest.approx(0.9, abs=0.02)
    assert torch.equal(data.reward == 1, (state == 1) | (state == 2))


def test_boyans_features_represent_its_values():
    model = envs.BoyanChain().model
    assert_close(model.values(gamma=1), -2 * model.states[:, 0])
    assert_close(envs.BoyanFeatures()(model.states) @ torch.tensor([-24, -16, -8, 0]).double(), model.values(gamma=1))


def test_least_squares_value_iteration_has_tsitsiklis_and_van_roys_rate():
    model = envs.TsitsiklisVanRoy(0.2).model
    phi = envs.TsitsiklisVanRoyFeatures()(model.states)
    assert torch.linalg.lstsq(phi, 0.9 * model.chain()[0] @ phi).solution.item() == pytest.approx(0.9 * 5.2 / 5)


@pytest.mark.parametrize("action", range(3))
def test_the_balancing_pendulum_follows_its_differential_equation(action):
    def slope(_, state):
        angle, speed = state
        top = 9.8 * np.sin(angle) - 0.05 * speed**2 * np.sin(2 * angle) - 0.1 * np.cos(angle) * 50 * (action - 1)
        return speed, top / (2 / 3 - 0.1 * np.cos(angle) ** 2)

    state, reward, terminated = step_from(envs.Balance(noise=0), [0.7, -2], action)
    assert state == pytest.approx(solve_ivp(slope, (0, 0.1), [0.7, -2], rtol=1e-10, atol=1e-12).y[:, -1], abs=1e-4)
    assert (reward, terminated) == (0, False)
    assert step_from(envs.Balance(), [1.5, 3], action)[1:] == (-1, True)


@pytest.mark.parametrize(
    ("state", "reward", "terminated"),
    [([0.2, 0.7], -41, False), ([0.5, 0.5], -21, False), ([0.48, 0.31], -21, False), ([0.95, 0.99], -1, True)],
)
def test_puddles_cost_by_depth(state, reward, terminated):
    successor, *outcome = step_from(envs.PuddleWorld(noise=0), state, 3)
    assert successor == pytest.approx([state[0], min(state[1] + 0.05, 1)])
    assert outcome == [pytest.approx(reward), terminated]


def test_swing_up_and_its_model_follow_the_stated_formula():
    data = collect("torchvfa/SwingUp-v0", steps=200, seed=0)
    angle, speed = data.state.T
    for _ in range(2):
        speed = (speed + 0.05 * (-0.01 * speed + 9.8 * angle.sin() + torch.tensor([-5, 0, 5])[data.action])).clamp(
            -10, 10
        )
        angle = angle + 0.05 * speed
    assert_close(data.next_state, torch.stack([torch.atan2(angle.sin(), angle.cos()), speed], 1))
    assert_close(data.reward, angle.cos())
    assert torch.equal(data.truncated, torch.arange(200) % 40 == 39)
    mirrored = envs.SwingUpModel()(envs.SwingUpSymmetry()(data.state), 2 - data.action)
    assert_close(mirrored, (-data.next_state, data.reward, data.terminated))


def test_noise_is_fresh_seeded_and_keeps_the_time_limit():
    name = envs.register_noisy("MountainCar-v0", 5)
    data, again = (collect(env, steps=400, seed=0) for env in (name, gym.make(gym.make(name).spec)))
    assert torch.equal(data.state, again.state)
    assert data.truncated.nonzero()[:, 0].tolist() == [199, 399]
    assert_close(
        torch.cat([data.state[:, 2:], data.next_state[:, 2:]], 1).T.cov(), torch.eye(10).double(), rtol=0, atol=0.25
    )
    assert collect(envs.NoiseCoordinates("FrozenLake-v1", 2), steps=5).state.shape == (5, 18)


def test_uniform_rows_cover_the_box_and_follow_the_dynamics_through_wrappers():
    env = gym.wrappers.TransformReward(envs.NoiseCoordinates("MountainCar-v0", 1), lambda reward: 2 * reward)
    data = envs.collect_uniform(env, steps=2000, seed=0)
    position, velocity, _ = data.state.T
    assert position.histc(4, -1.2, 0.6).tolist() == pytest.approx([500] * 4, abs=70)
    velocity = (velocity + 0.001 * (data.action - 1) - 0.0025 * torch.cos(3 * position)).clamp(-0.07, 0.07)
    assert_close(data.next_state[:, 0], (position + velocity).clamp(-1.2, 0.6), rtol=0, atol=1e-6)
    assert torch.equal(data.terminated, (position + velocity >= 0.5) & (velocity >= 0))
    assert (data.reward == -2).all()
    assert not data.continues.any()


def test_uniform_rows_need_a_settable_state_and_a_finite_box():
    with pytest.raises(ValueError, match="observe its state"):
        envs.collect_uniform("Acrobot-v1", steps=5)
    with pytest.raises(ValueError, match="low .* finite"):
        envs.collect_uniform("CartPole-v1", steps=5)
    box = np.array([3, 1, math.pi / 8, 1])
    assert (envs.collect_uniform("CartPole-v1", steps=50, low=-box, high=box).reward == 1).all()
