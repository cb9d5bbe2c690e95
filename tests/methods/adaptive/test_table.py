import numpy as np
import pytest
import torch
from gymnasium.envs.registration import find_highest_version
from torch.testing import assert_close

from tests.methods.adaptive.test_adaptive_q import learn
from torchvfa import Transitions, collect, evaluate, load, save
from torchvfa.methods import LSTD, AdaptiveQ

CLIFF, TAXI = (f"{name}-v{find_highest_version(None, name)}" for name in ("CliffWalking", "Taxi"))


def test_it_finds_the_exact_values_along_the_cliff():
    q = learn(CLIFF, 10_000, gamma=0.9)(torch.eye(48))
    assert_close(q[24:36].amax(1), -(1 - 0.9 ** torch.arange(12.0, 0, -1).double()) / 0.1)


def test_it_learns_the_taxi_and_acts_the_same_once_loaded(tmp_path):
    method = learn(TAXI, 25_000)
    save(method, tmp_path / "method.pt")
    returns = evaluate(load(tmp_path / "method.pt"), TAXI)
    assert returns.median() >= 5  # the optimum is about 8, and never arriving −200


def test_it_evaluates_a_policy_as_lstd_does_on_one_hot_features(device):
    data, table = collect("FrozenLake-v1", steps=5000, seed=0), AdaptiveQ(gamma=0.9).to(device)
    lstd = LSTD(lambda state: state, gamma=0.9, n_actions=4, ridge=1e-13)
    for method in (table, lstd):
        method.fit(data, lambda state: state.argmax(1) % 2 + 1)
    assert lstd(data.state).max() > 0.3
    assert_close(table(data.state), lstd(data.state))


def test_from_logs_it_takes_no_action_that_they_never_took():
    data = collect(CLIFF, lambda state: torch.randint(2, (len(state),)) * 2 + 1, steps=300, seed=0)
    method = AdaptiveQ()
    method.fit(data)
    assert (method.policy(data.state) == 3).all()  # the only other one falls off the cliff


def test_an_image_is_refused():
    image, zeros = np.zeros((2, 96 * 96)), np.zeros(2)
    with pytest.raises(ValueError, match="at most 4,096 coordinates, got 9,216"):
        AdaptiveQ().fit(Transitions(state=image, action=zeros, reward=zeros, next_state=image, terminated=zeros))
