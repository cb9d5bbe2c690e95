import numpy as np
import pytest
import torch

from tests.methods.contract import changed
from tests.methods.offline.tasks import inventory, tank
from tests.methods.offline.test_caution import bandit, fit, half_explored
from tests.methods.tabular import Chain, mostly_right, one_hot
from torchvfa import Transitions
from torchvfa.methods import LSTD, AdaptiveQ, FittedQ, TabularQ, estimate_return
from torchvfa.methods.offline import CannotEstimateError, report
from torchvfa.methods.offline.recognition import shared_rows

CHAIN = Chain(4, (1, 2), gamma=0.8)
TRUTH = float(CHAIN.values(mostly_right).mean())
LOGGED = float(CHAIN.values(lambda state: torch.full((4, 2), 0.5)).mean())


def always(action):
    return lambda state: torch.full((len(state),), action)


def test_exact_data_give_the_exact_returns():
    estimate = estimate_return(AdaptiveQ(gamma=0.8), CHAIN.data, mostly_right, start_states=[0, 1, 2, 3])
    assert (estimate.value, estimate.logged) == pytest.approx((TRUTH, LOGGED), rel=2e-3)


def test_both_intervals_cover_about_as_often_as_they_say():
    runs = [estimate_return(AdaptiveQ(gamma=0.8), CHAIN.walk(30, 15), mostly_right, confidence=0.8) for _ in range(60)]
    assert 40 <= sum(run.low <= TRUTH <= run.high for run in runs) <= 57
    assert 40 <= sum(run.gain_low <= TRUTH - LOGGED <= run.gain_high for run in runs) <= 57


def test_given_features_give_the_same_gain():
    data, methods = CHAIN.walk(100, 15), (AdaptiveQ(gamma=0.8), LSTD(one_hot(4), gamma=0.8, n_actions=2))
    grown, given = (estimate_return(method, data, mostly_right) for method in methods)
    assert given.gain == pytest.approx(grown.gain, rel=0.01)
    assert given.gain_high - given.gain_low == pytest.approx(grown.gain_high - grown.gain_low, rel=0.3)


def test_a_continuous_task_is_judged_as_a_simulation_judges_it():
    logged, policy = tank.noisy(tank.controller(0.5), moved=0.2), tank.controller(0.8, 0.5)
    data, truth = tank.logs(logged, seed=0, steps=6000), tank.value(policy, 0.95)
    estimate = estimate_return(AdaptiveQ(gamma=0.95), data, policy)
    assert estimate.low < truth < estimate.high < 0
    assert 0 < estimate.gain_low < truth - tank.value(logged, 0.95) < estimate.gain_high
    shifted = estimate_return(AdaptiveQ(gamma=0.95), changed(data, reward=data.reward + 1e4), policy)
    assert (shifted.value - 2e5, shifted.gain) == pytest.approx((estimate.value, estimate.gain), rel=0.02)


def test_the_logged_rule_gains_nothing_and_its_neighbour_cannot_be_judged():
    data = inventory.logs(inventory.base_stock(16), seed=0, steps=2000)
    estimate = estimate_return(AdaptiveQ(), data, inventory.base_stock(16))
    assert estimate.gain_low <= estimate.gain == 0 <= estimate.gain_high < 0.02 * -estimate.value
    with pytest.raises(CannotEstimateError, match="never take"):
        estimate_return(AdaptiveQ(), data, inventory.base_stock(17))


@pytest.mark.parametrize("method", [AdaptiveQ(), LSTD(lambda x: torch.cat([x, x**0], 1), gamma=0.9, n_actions=2)])
def test_an_action_that_is_unseen_in_half_of_the_states_gets_no_number(method):
    data = half_explored()[0]
    with pytest.raises(CannotEstimateError, match=r"At [45]\d% of its steps.*action 1"):
        estimate_return(method, data, always(1), start_states=data.state)


def test_with_no_discount_a_policy_needs_an_end():
    columns = {"reward": [-1] * 40, "action": [0, 1] * 20, "terminated": [0, 1] * 20}
    data = Transitions(state=[0] * 40, next_state=[0] * 40, **columns)
    assert estimate_return(AdaptiveQ(gamma=1), data, always(1), start_states=[0]).value == pytest.approx(-1)
    with pytest.raises(CannotEstimateError, match="needs an end"):
        estimate_return(AdaptiveQ(gamma=1), data, always(0), start_states=[0])


def noise(seed, n=2000):
    """Rewards that no action changes, in 50 states."""
    rng = np.random.default_rng(seed)
    return bandit(rng.integers(50, size=n), rng.integers(2, size=n), rng.normal(size=n), episode=np.arange(n))


def test_the_data_that_chose_a_policy_do_not_flatter_it():
    agent = fit(TabularQ(), data := noise(0))
    assert estimate_return(AdaptiveQ(), data, lambda state: agent.policy(state)).gain_low > 0
    for logs in (data, noise(1)):
        estimate = estimate_return(AdaptiveQ(), logs, agent.policy)
        assert estimate.gain_low < 0 < estimate.gain_high
    features = fit(FittedQ(one_hot(50), gamma=0.9), data)
    assert report(features, data, learned=True).estimate.gain_low < 0 < report(features, data).estimate.gain_low


@pytest.mark.parametrize(("task", "policy"), [(tank, tank.controller(0.5)), (inventory, inventory.base_stock(16))])
def test_shared_transitions_are_told_from_those_that_are_equal_by_chance(task, policy):
    data = task.logs(policy, seed=0, steps=1000)
    assert shared_rows(data, data[torch.randperm(1000)]).all()
    assert shared_rows(data, data[200:500]).nonzero()[:, 0].tolist() == list(range(200, 500))
    assert not shared_rows(data, task.logs(policy, seed=1, steps=1000)).any()


def test_a_report_names_the_gain_the_departures_and_the_column_that_matters():
    rng = np.random.default_rng(0)
    weather, action = rng.choice(["wet", "dry"], 1000), rng.choice(["coat", "hat"], 1000)
    table = {"weather": weather, "day": rng.integers(3, size=1000), "wear": action, "over": np.ones(1000)}
    table["joy"] = ((weather == "wet") == (action == "coat")) + 0.1 * rng.normal(size=1000)
    data = Transitions.from_frame(table, state=["day", "weather"], action="wear", reward="joy", terminated="over")
    agent = fit(TabularQ(), data)
    found = report(agent, data)
    assert agent.act({"weather": "wet", "day": 1}) == "coat"
    assert (found.estimate.value, found.estimate.gain, found.departures) == pytest.approx((1, 0.5, 0.5), abs=0.05)
    assert found.importance == pytest.approx({"day": 0, "weather": 0.5}, abs=0.05)
    assert ": better" in str(found)
    assert "cannot tell. At 100% of its steps" in str(report(agent, data[(data.reward < 0.5).nonzero()[:, 0]]))
