"""The values that the default agent reports, against closed forms."""

import numpy as np
import pytest
import torch

from torchvfa import Transitions
from torchvfa.methods import AdaptiveQ

pytestmark = pytest.mark.filterwarnings("error::torchvfa.methods.ConvergenceWarning")


def uniform_play(reward, actions, n=2000, ending=0.0):
    """Transitions between independent uniform states, under random ``actions``."""
    rng = np.random.default_rng(0)
    x, action = rng.random(n + 1), rng.choice(actions, n)
    terminated = rng.random(n) < ending
    return Transitions(
        state=x[:-1], next_state=x[1:], action=action, reward=reward(x[:-1], action), terminated=terminated
    )


def fitted(data, **options):
    agent = AdaptiveQ(**options)
    agent.fit(data)
    return agent


@pytest.mark.parametrize("learn", ["fit", "update"])
def test_a_long_horizon_has_its_full_value(learn):
    agent = AdaptiveQ(gamma=0.999)
    getattr(agent, learn)(uniform_play(lambda x, a: x, [0, 1]))
    assert agent([0.5]).tolist() == pytest.approx([500, 500], rel=0.04)


def test_rare_endings_add_up_over_updates_with_no_units_to_show_for_it():
    data, agent = uniform_play(lambda x, a: 1 + 0 * x, [0], ending=0.02), AdaptiveQ(gamma=1, lam=0, sweeps=40)
    for part in range(8):
        agent.update(data[250 * part : 250 * (part + 1)])
    assert agent(data.state).mean().item() == pytest.approx(1 / data.terminated.double().mean().item(), rel=0.15)


def test_shrinkage_does_not_bias_the_value():
    agent = fitted(uniform_play(lambda x, a: -((x - a / 4) ** 2), range(5), 3000))
    assert agent([0.5]).max() == pytest.approx(-99 * 0.25**2 / 12, rel=0.05)


def test_a_reward_offset_only_shifts_the_values():
    plain, shifted = (fitted(uniform_play(lambda x, a, c=c: c + (2 * a - 1) * np.sin(9 * x), [0, 1])) for c in (0, 1e6))
    grid = torch.linspace(0, 1, 200)[:, None]
    # Rounding changes which units are chosen. This allows a third of the values' standard error, which is 0.95.
    assert (shifted(grid) - 1e8 - plain(grid)).abs().mean() < 0.3
    assert (shifted.policy(grid) == ((9 * grid[:, 0]).sin() > 0)).double().mean() > 0.97


@pytest.mark.parametrize("glitch", [-9999, 1e30])
def test_an_outlier_changes_no_policy(glitch):
    data = uniform_play(lambda x, a: (2 * a - 1) * np.sin(9 * x), [0, 1], 1000, ending=1)
    data.state[0], grid = glitch, torch.linspace(0, 1, 200)[:, None]
    assert (fitted(data).policy(grid) == ((9 * grid[:, 0]).sin() > 0)).double().mean() > 0.97


def test_an_action_that_the_data_never_take_is_never_preferred():
    agent = fitted(uniform_play(lambda x, a: -1.0 - 0 * x - (a == 2) * x, [1, 2], 500), gamma=0.9, cautious=False)
    assert 0 not in agent.policy(torch.linspace(-50, 50, 1001)[:, None])
    assert agent.act([0.5]) == 1
    assert agent([0.5]).max() == pytest.approx(-10, rel=0.02)


def test_a_variable_that_only_starts_out_crowded_is_not_warped_for_good():
    data, agent = uniform_play(lambda x, a: (2 * a - 1) * np.sin(9 * x), [0, 1], 3000, ending=1), AdaptiveQ()
    data.state[:200] = (-12 * data.state[:200]).exp()
    data.reward[:200] = (2 * data.action[:200] - 1) * (9 * data.state[:200, 0]).sin()
    agent.update(data[:200])
    assert agent.input_warp.bends
    assert agent.act(np.array([0.2])) == agent.policy(torch.tensor([[0.2]]).double())
    for start in range(200, 3000, 700):
        agent.update(data[start : start + 700])
    assert not agent.input_warp.bends
    grid = torch.linspace(0, 1, 200)[:, None]
    assert (agent(grid)[:, 1] - (9 * grid[:, 0]).sin()).abs().mean() < 0.05
