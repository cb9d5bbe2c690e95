import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from tests.methods.contract import MethodContract, swing_up, swing_up_features
from tests.methods.tabular import Chain, boyan, mostly_right, one_hot
from tests.methods.truth.suite import Truth
from torchvfa import Transitions
from torchvfa.methods import BRM, OMPBRM, pair_up
from torchvfa.nn import Polynomial, RBFGrid


class TestStateValues(MethodContract):
    truth = Truth(BRM)

    def make(self, **options):
        return BRM(swing_up_features(), **{"gamma": 0.9} | options)


class TestActionValues(MethodContract):
    def make(self, **options):
        return BRM(swing_up_features(), **{"gamma": 0.9, "n_actions": 3} | options)


def test_the_single_sample_form_is_least_squares_on_the_differences():
    data, method = swing_up(), BRM(torch.cos, gamma=0.9, doubled=False)
    method.fit(data)
    assert_close(
        method.weights, torch.linalg.lstsq(data.state.cos() - 0.9 * data.next_state.cos(), data.reward).solution
    )


def test_pair_up_interleaves_the_rows():
    data = boyan(doubled=True)
    assert_close(pair_up(data[::2], data[1::2]).columns(), data.columns())
    with pytest.raises(ValueError, match="as many transitions"):
        pair_up(data, data[1:])


@pytest.mark.parametrize("rows", [slice(1, None), slice(1, -1)])
def test_rows_that_are_not_pairs_are_refused(rows):
    with pytest.raises(ValueError, match="must share a state"):
        BRM(one_hot(13), gamma=1, doubled=True).fit(boyan(doubled=True)[rows])


def test_pairs_that_share_their_action_cannot_give_another_policys_state_values():
    with pytest.raises(ValueError, match="drawn independently"):
        BRM(one_hot(20), gamma=0.9, doubled=True).fit(Chain().data, mostly_right)


@pytest.mark.parametrize("kind", [BRM, partial(OMPBRM, max_features=20)])
def test_repeated_states_remove_the_bias(kind):
    chain, uniform = Chain(), lambda state: torch.full((len(state), 2), 0.5)
    data, exact, errors = chain.walk(100, 100), chain.values(uniform), []
    for doubled in (None, False):
        method = kind(one_hot(20), gamma=0.9, doubled=doubled)
        method.fit(data)
        errors.append((method(chain.states) - exact).norm() / exact.norm())
    assert errors[0] < 0.1 < 0.4 < errors[1]


@pytest.mark.parametrize("kind", [BRM, OMPBRM])
@pytest.mark.parametrize("d", [1, 3, 30])
def test_so_do_neighbours_however_far(kind, d):
    """With x′ = 0.9x + noise and the reward x₁, V = x₁/0.19."""
    state = torch.randn(20_000, d).double()
    data = Transitions(
        state=state,
        next_state=0.9 * state + 0.44 * torch.randn_like(state),
        reward=state[:, 0],
        terminated=torch.zeros(20_000),
    )
    method = kind(torch.clone, gamma=0.9)
    method.fit(data)
    assert method.weights[0].item() == pytest.approx(1 / 0.19, rel=0.05)


@pytest.mark.parametrize("kind", [BRM, OMPBRM])
def test_unreliable_neighbours_do_not_spoil_a_random_walks_values(kind):
    """Around a ring, steps of deviation σ turn cos(x) into exp(−σ²/2)·cos(x), which gives the values."""
    angle = (0.3 * torch.randn(4001).double()).cumsum(0) % (2 * torch.pi)
    data = Transitions(state=angle[:-1], next_state=angle[1:], reward=angle[:-1].cos(), terminated=torch.zeros(4000))
    method = kind(RBFGrid([0], [2 * torch.pi], [4, 8, 16, 32]), gamma=0.95)
    method.fit(data)
    exact = angle.cos() / (1 - 0.95 * math.exp(-(0.3**2) / 2))
    assert (method(angle[:, None]) - exact).norm() < 0.2 * exact.norm()


def test_repeated_states_give_the_least_residual_of_the_empirical_model():
    """Three features cannot represent 20 states' values, so this is not LSTD's answer."""
    data, features = Chain().walk(100, 100), Polynomial([0], [19], 2)
    state, phi = data.state[:, 0].long(), features(data.state.double())
    members = one_hot(20)(data.state).double()
    means = members @ torch.linalg.lstsq(members, phi - 0.9 * features(data.next_state.double())).solution
    method = BRM(features, gamma=0.9)
    method.fit(data)
    assert state.bincount().min() >= 16
    assert_close(method.weights, torch.linalg.lstsq(means, data.reward).solution)


def test_deterministic_transitions_are_their_own_second_draw():
    data, methods = swing_up(steps=2000), []
    for doubled in (None, False):
        methods.append(BRM(swing_up_features(), gamma=0.9, n_actions=3, doubled=doubled))
        methods[-1].fit(data, lambda state: state[:, 1] > 0)
    assert torch.equal(methods[0].weights, methods[1].weights)
