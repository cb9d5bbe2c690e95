import pytest
import quantecon
import torch
from torch.testing import assert_close

from torchvfa.data import FiniteModel


def random_model(terminal=None):
    counts = torch.multinomial(torch.ones(15, 5), 4, replacement=True)
    transition = torch.nn.functional.one_hot(counts, 5).double().mean(1).view(5, 3, 5)
    return FiniteModel(transition, torch.randn(5, 3, 5), terminal=terminal)


def test_values_match_an_outside_solver():
    model, policy = random_model(), torch.tensor([0, 2, 1, 1, 0])
    oracle = quantecon.markov.DiscreteDP(
        (model.transition * model.reward).sum(2).numpy(), model.transition.numpy(), 0.9
    )
    assert model.values(policy, gamma=0.9).tolist() == pytest.approx(oracle.evaluate_policy(policy.numpy()))
    best = model.optimal_values(gamma=0.9)
    assert best.tolist() == pytest.approx(oracle.bellman_operator(best.numpy()))


def test_terminal_states_stop_values_and_restart_the_chain():
    model = FiniteModel([[0, 1, 0], [0, 0.75, 0.25], [0, 0, 0]], [1, 2, 100], terminal=[0, 0, 1], start=[1, 0, 0])
    assert model.values(gamma=1).tolist() == pytest.approx([9, 8, 0])
    assert model.stationary().tolist() == pytest.approx([0.2, 0.8, 0])


def test_the_stationary_distribution_of_a_periodic_or_split_chain_is_its_long_run_average():
    model = FiniteModel(torch.eye(4)[[1, 0, 2, 2]], torch.zeros(4), start=[0.4, 0, 0, 0.6])
    assert model.stationary().tolist() == pytest.approx([0.2, 0.2, 0.6, 0])


def test_rows_come_in_exact_proportions_and_doubled_successors_are_independent():
    model, policy = random_model([0, 0, 0, 0, 1]), torch.tensor([1 / 7, 0, 6 / 7], dtype=torch.float64).expand(5, 3)
    first, second = model.doubled_transitions(policy)
    shares = torch.zeros(5, 3, 5, 5, dtype=torch.float64)
    place = first.state[:, 0].long(), first.action, first.next_state[:, 0].long(), second.next_state[:, 0].long()
    shares.index_put_(place, shares.new_tensor(1 / len(first)), accumulate=True)
    flow = model.distribution()[:, None, None] * policy[:, :, None] * model.transition
    assert_close(shares, flow[..., None] * model.transition[:, :, None])
    data = model.transitions(policy)
    assert_close(data.reward.mean(), (flow * model.reward).sum())
    assert torch.equal(data.terminated, data.next_state[:, 0] == 4)
    assert not data.continues.any()


def test_impossible_requests_are_named():
    with pytest.raises(ValueError, match="transition must hold probabilities"):
        FiniteModel([[0.5, 0.4], [0, 1]], [0, 0])
    with pytest.raises(ValueError, match="reward must have shape"):
        FiniteModel(torch.eye(2), [0, 0, 0])
    with pytest.raises(ValueError, match="gamma must be below 1"):
        random_model().values(gamma=1)
    with pytest.raises(ValueError, match="Sample with collect"):
        FiniteModel(torch.randn(4, 4).softmax(1), torch.zeros(4)).transitions()
