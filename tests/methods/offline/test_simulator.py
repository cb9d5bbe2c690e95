import numpy as np
import pytest
import torch

from tests.methods.masked import LEGAL, exact_data, optimal_q
from tests.methods.offline.tasks import car, inventory, tank
from tests.methods.offline.test_caution import GRID, bandit, fit
from torchvfa import load, save
from torchvfa.methods import AdaptiveQ
from torchvfa.methods.offline.simulator import Simulator
from torchvfa.methods.offline.trial import Trial


def simulator(data, gamma):
    return Simulator(data, gamma, torch.Generator().manual_seed(0))


def unmasked(policy):
    return lambda state, mask: policy(state)


@pytest.mark.parametrize(
    ("task", "logged", "other", "gamma", "tolerance"),
    [
        (inventory, inventory.base_stock(19), inventory.base_stock(22), 0.9, 0.05),
        (tank, tank.controller(0.5), tank.controller(2.5, 1.8), 0.9, 0.15),  # the mean of 100 start states
        (car, car.expert, car.pump, 0.99, 0.04),
    ],
)
def test_another_policy_earns_in_the_model_what_it_earns_in_the_task(task, logged, other, gamma, tolerance):
    rollouts = simulator(task.logs(task.noisy(logged, random=0.3), 0, task.steps), gamma).rollouts(unmasked(other))
    reward = task.play(other, 2000, round(2 / (1 - gamma)) + 1, seed=0)["reward"].mean(0)
    truth = float(reward @ gamma ** torch.arange(len(reward)).double())
    assert float(rollouts.returns.mean()) == pytest.approx(truth, rel=tolerance)
    assert task is not inventory or torch.equal(rollouts.data.next_state, rollouts.data.next_state.round())


def test_true_values_pass_a_trial_and_inflated_values_or_a_worse_policy_do_not():
    model, q = simulator(exact_data(), 0.9), optimal_q(0.9)
    best = model.rollouts(lambda state, mask: q[state[:, 0].long()].argmax(1))
    worst = model.rollouts(lambda state, mask: q[state[:, 0].long()].where(mask, torch.inf).argmin(1))
    assert torch.equal(worst.data.action_mask, LEGAL[worst.data.state[:, 0].long()])

    def value(state, mask):
        return q.amax(1)[state[:, 0].long()]

    honest = Trial.of(best, worst, value)
    assert honest.passes
    assert abs(honest.optimism) < 4 * honest.optimism_error
    assert not Trial.of(best, worst, lambda state, mask: value(state, mask) + honest.gain).passes
    assert Trial.of(worst, best, value).is_worse


def test_values_that_an_experts_logs_inflate_are_repaired():
    """Q iteration alone predicts about −30 for a return of −68 here, and its policy is a tenth slower than the logs."""
    agent = fit(AdaptiveQ(), car.logs(car.expert, seed=5))
    starts = car.start(200, torch.Generator().manual_seed(0))
    predicted = agent(starts)[range(200), agent.policy(starts)].mean()
    assert float(predicted) == pytest.approx(car.value(agent.policy, episodes=100), rel=0.06)
    assert car.score(agent.policy, 100) > 1.03 * car.score(car.expert, 100)


@pytest.mark.parametrize("reward", [0.0, 0.1, -0.7])
def test_equal_rewards_leave_nothing_to_repair(reward):
    data = tank.logs(tank.noisy(tank.controller(0.5), random=0.5), seed=0, steps=100)
    agent = fit(AdaptiveQ(gamma=0.7), data.with_reward(0 * data.reward + reward))
    assert agent.n_active == 0
    assert agent(data.state).flatten().tolist() == pytest.approx([reward / 0.3] * 500)


class Contrary(AdaptiveQ):
    """Its values rank the actions the wrong way round, whatever it learns."""

    def _values(self, state):
        return -super()._values(state)


def test_a_policy_that_cannot_be_repaired_gives_way_to_the_logged_one(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.random(600)
    action = (x > 0.5) ^ (rng.random(600) < 0.4 * (abs(x - 0.5) < 0.3))
    agent = fit(Contrary(capacity=10), bandit(x, action.astype(int), 1.0 * (action == (x > 0.5))))
    save(agent, tmp_path / "agent.pt")
    for policy in agent.policy, load(tmp_path / "agent.pt", into=Contrary(capacity=10)).policy:
        assert (policy(GRID) == (GRID[:, 0] > 0.5)).double().mean() > 0.85
    assert len(agent.replay_buffer) == 600
