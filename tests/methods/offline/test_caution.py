import functools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.methods.offline.tasks import inventory, tank
from torchvfa import Transitions, load, save
from torchvfa.data import action_probabilities
from torchvfa.methods import AdaptiveQ, TabularQ
from torchvfa.methods.offline import without_caution
from torchvfa.methods.offline.support import Support

GRID = torch.linspace(0.02, 0.98, 49).double()[:, None]


def fit(method, data):
    method.fit(data)
    return method


def bandit(state, action, reward, **columns):
    return Transitions(
        state=state, action=action, reward=reward, next_state=state, terminated=0 * action + 1, **columns
    )


@functools.cache
def half_explored():
    """The logs take action 0, but try action 1, which pays more, at one step in ten left of ½."""
    rng = np.random.default_rng(0)
    x = rng.random(1500)
    action = ((x < 0.5) & (rng.random(1500) < 0.1)).astype(int)
    data = bandit(x, action, action + 0.1 * rng.normal(size=1500))
    return data, fit(AdaptiveQ(), data)


@pytest.mark.parametrize("noise", [{}, {"moved": 0.3}, {"random": 0.5}])
def test_the_logged_policy_is_copied_with_the_actions_that_it_tries(noise):
    policy, support = inventory.noisy(inventory.base_stock(16), **noise), Support()
    data = inventory.logs(policy, seed=0, steps=4000)
    support.fit(data, torch.Generator().manual_seed(0))
    evidence, truth = support(data.state), action_probabilities(policy, data.state, 16)
    assert (evidence.shares.argmax(1) == truth.argmax(1)).double().mean() > 0.95
    assert (evidence.supported & (truth == 0)).double().mean() < 0.01
    assert evidence.supported[truth > 0.1].double().mean() > 0.98


def test_logs_of_a_fixed_rule_give_that_rule_and_its_value():
    rule = inventory.base_stock(16)
    data = inventory.logs(rule, seed=0, steps=3000)
    agent, start = fit(AdaptiveQ(gamma=0.9), data), torch.tensor([[5.0, 5.0]])
    assert inventory.score(agent.policy, 50) == pytest.approx(inventory.score(rule, 50), rel=0.01)
    assert agent(start)[0, 6].item() == pytest.approx(inventory.value(rule, 0.9), rel=0.08)


def test_a_noisy_controller_is_improved_and_followed_far_from_its_logs():
    logged = tank.noisy(tank.controller(0.5), moved=0.2)
    agent = fit(AdaptiveQ(gamma=0.95, capacity=50), tank.logs(logged, seed=0, steps=3000))
    assert tank.score(agent.policy, 100) > 0.8 * tank.score(tank.controller(0.5), 100)
    assert [agent.act({"flow": 0, "level": level}) for level in (-50, 50)] == [4, 0]
    assert agent.covers([[0.3, 0.0], [50.0, 0.0]]).tolist() == [True, False]


def test_a_better_action_is_taken_where_it_was_tried_and_nowhere_else(tmp_path):
    save(half_explored()[1], tmp_path / "agent.pt")
    agent = load(tmp_path / "agent.pt")
    assert agent.policy(GRID[:22]).all()
    assert not agent.policy(GRID[29:]).any()
    assert [agent.act(x) for x in GRID.numpy()] == agent.policy(GRID).tolist()
    assert agent.act([0.9], action_mask=[0, 1]) == 1


def test_the_option_and_an_environment_turn_it_off():
    data, agent = half_explored()[0], AdaptiveQ()
    with without_caution(agent):
        agent.fit(data)
    free = fit(AdaptiveQ(cautious=False), data)
    assert torch.equal(agent(GRID), free(GRID))
    assert torch.equal(agent.policy(GRID), free(GRID).argmax(1))
    assert free.policy(GRID[29:]).any()
    assert fit(agent, data).holds_back


def test_more_logs_extend_the_support_and_an_environment_ends_it():
    agent, x = fit(AdaptiveQ(), half_explored()[0]), np.linspace(0.5, 0.7, 100)
    agent.update(more := bandit(x, np.ones(100), np.ones(100)))
    assert agent.policy([[0.2], [0.65], [0.95]]).tolist() == [1, 1, 0]
    with without_caution(agent):
        agent.update(more)
    assert not agent.holds_back


@pytest.mark.parametrize(("advantage", "action"), [(-0.5, 0), (3.0, 7)])
def test_a_table_tells_a_lucky_rare_action_from_a_good_one(advantage, action):
    rng = np.random.default_rng(0)
    taken = np.r_[np.zeros(500), np.arange(1, 21).repeat(4)]
    reward = rng.normal(size=580) + np.where(taken == 7, advantage, -0.5 * (taken > 0))
    data = bandit(np.zeros(580), taken, reward)
    assert fit(TabularQ(), data).act([0]) == action
    assert fit(TabularQ(cautious=False), data).act([0]) != 0


def test_a_table_gives_the_values_of_the_policy_that_it_returns():
    """In state 1 a rare action looks a little better than the usual one, which pays 1 on average."""
    rewards = [0.0, *[0.0, 2.0] * 50, 1.5]
    state, action = [0] + [1] * 101, [0] * 101 + [1]
    data = Transitions(state=state, action=action, reward=rewards, next_state=[1] * 102, terminated=state)
    table = TabularQ(gamma=0.5)
    table.fit([data[:30], data[30:]])
    assert [table.act([1]), table.act([9])] == [0, 0]
    assert_close(table([[1]]), torch.tensor([[1.0, 1.5]]).double())
    assert table([0])[0].item() == pytest.approx(0.5)
