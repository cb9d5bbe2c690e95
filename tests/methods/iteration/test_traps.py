"""A corridor in which one wrong action traps a policy for ever."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from tests.methods.tabular import one_hot
from torchvfa import Transitions
from torchvfa.methods import LARSTD, LCTD, LSTD, OMPTD, SARSA, ConvergenceWarning, policy_iteration
from torchvfa.nn import Polynomial, RBFGrid

pytestmark = pytest.mark.filterwarnings("error::torchvfa.methods.ConvergenceWarning")


def corridor(cells):
    state, action = torch.randint(cells, (1000,)), torch.randint(2, (1000,))
    after = (state + 2 * action - 1).clamp_min(0)
    return Transitions(
        state=state, action=action, reward=-torch.ones(1000), next_state=after, terminated=after == cells
    )


def optimal_values(cells, gamma):
    return -(gamma ** torch.arange(cells).double()).cumsum(0).flip(0)


@pytest.mark.parametrize("gamma", [0.99, 1])
@pytest.mark.parametrize("features", [partial(Polynomial, [0], [9], 1), partial(RBFGrid, [0], [9], 4)])
@pytest.mark.parametrize("kind", [LSTD, SARSA])
def test_a_few_smooth_features_find_the_goal(kind, features, gamma):
    method = kind(features(), gamma=gamma, n_actions=2)
    policy_iteration(method, corridor(9))
    assert method.policy(torch.arange(9)).all()
    assert method(torch.arange(9)).max() < 0


@pytest.mark.parametrize(
    ("cells", "points", "gamma", "seed"), [(20, 4, 0.99, 2), (40, 4, 1, 1), (40, 4, 1, 2), (60, 8, 1, 0)]
)
def test_a_fixed_point_that_repels_value_iteration_is_left(cells, points, gamma, seed):
    """On these samples plain LSPI ends on a policy that walks into the wall, and values it above reaching the goal."""
    torch.manual_seed(seed)
    method = LSTD(RBFGrid([0], [cells], points), gamma=gamma, n_actions=2)
    policy_iteration(method, corridor(cells))
    assert method.policy(torch.arange(cells)).all()


@pytest.mark.parametrize("cells", [9, 40])
@pytest.mark.parametrize("kind", [LSTD, OMPTD, LCTD, LARSTD])
def test_indicators_give_the_undiscounted_values(kind, cells):
    method = kind(one_hot(cells), gamma=1, n_actions=2)
    policy_iteration(method, corridor(cells))
    assert_close(method(torch.arange(cells)).amax(1), optimal_values(cells, 1), rtol=0, atol=0.05)


def test_values_that_the_rewards_rule_out_are_not_called_converged():
    """Tsitsiklis and Van Roy's two states, where the fixed point is negative and no reward is."""
    data = Transitions(state=[1, 2], action=[0, 0], reward=[1, 0], next_state=[2, 2], terminated=[0, 0])
    with pytest.warns(ConvergenceWarning, match="rewards rule out"):
        policy_iteration(LSTD(torch.abs, gamma=0.9, n_actions=1, stabilize=False), data)
