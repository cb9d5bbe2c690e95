import pytest
import torch
from torch.testing import assert_close

from tests.methods.tabular import Chain, one_hot
from torchvfa.methods import LARSTD, lc_mpi

CHAIN = Chain(10, (0, 9))


def test_each_penalty_gets_weights_that_evaluate_their_own_greedy_policy():
    penalties = [1e-3, 0.03, 1e-5, 1]
    path = lc_mpi(one_hot(10), CHAIN.data, gamma=0.9, n_actions=2, penalties=penalties)
    assert [method.penalty for method in path] == penalties
    for method, history in zip(path, path.histories, strict=True):
        cold = LARSTD(one_hot(10), gamma=0.9, penalty=method.penalty, n_actions=2)
        cold.fit(CHAIN.data, method.policy)
        assert history[-1]["policy/converged"]
        assert_close(method.weights, cold.weights)
    assert not path[3].weights.any()
    assert_close(CHAIN.values(path[2].policy), CHAIN.optimal_values())


def test_held_out_data_choose_a_penalty_between_too_much_and_too_little():
    def noisy(state):
        return torch.cat([one_hot(10)(state), torch.randn(len(state), 40)], 1)

    path = lc_mpi(noisy, CHAIN.walk(20, 10), gamma=0.9, n_actions=2, penalties=[1, 0.02, 0.001], max_iterations=3)
    truth = CHAIN.action_values(CHAIN.optimal_values()).repeat(20, 1)
    errors = [(method(CHAIN.states.repeat(20, 1)) - truth).norm() for method in path]
    assert path.choose(CHAIN.walk(100, 10)) is path[errors.index(min(errors))] is not path[0]


@pytest.mark.parametrize("penalties", [[], [-1], [float("nan")]])
def test_bad_penalties_are_named(penalties):
    with pytest.raises(ValueError, match="penalties"):
        lc_mpi(one_hot(10), CHAIN.data, gamma=0.9, n_actions=2, penalties=penalties)
