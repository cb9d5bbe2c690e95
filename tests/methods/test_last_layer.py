import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchvfa import Transitions
from torchvfa.methods.last_layer import refit_last_layer
from torchvfa.nn import AdaptiveRBF

GAMMA = 0.9


def random_data(n=300, actions=3):
    return Transitions(
        state=torch.randn(n, 2),
        action=torch.randint(actions, (n,)),
        reward=torch.randn(n),
        next_state=torch.randn(n, 2),
        terminated=torch.rand(n) < 0.2,
        truncated=torch.rand(n) < 0.2,
    )


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(2, 7), nn.Tanh(), nn.Dropout(), nn.Linear(7, outputs)).double()


def flat_weights(linear):
    return torch.cat([linear.weight, linear.bias[:, None]], 1).detach().numpy().ravel()


@pytest.mark.parametrize(("outputs", "shared"), [(1, 0), (3, 0), (3, 5)])
@pytest.mark.parametrize("method", ["fitted_q", "lstd"])
def test_one_sweep_is_the_closed_form(method, outputs, shared):
    network, data = mlp(outputs), random_data()
    start, frozen = flat_weights(network[-1]), copy.deepcopy(network).eval().requires_grad_(False)

    def features(state, action):
        hidden = np.c_[frozen[:-1](state.double()), np.ones(len(state))]
        return (np.eye(outputs)[action.numpy() % outputs][:, :, None] * hidden[:, None]).reshape(len(state), -1)

    phi, reward = features(data.state, data.action), data.reward.numpy()
    ahead = data.discount(GAMMA).numpy()[:, None] * features(
        data.next_state, frozen(data.next_state.double()).argmax(1)
    )
    precision = 0.1 * (phi**2).sum() / 8 * np.linalg.inv(np.kron(np.eye(outputs) + shared, np.eye(8)))
    right, target = (phi - ahead, reward) if method == "lstd" else (phi, reward + ahead @ start)
    expected = np.linalg.solve(phi.T @ right + precision, phi.T @ target + precision @ start)

    refit_last_layer(network, [data[:100], data[100:]], gamma=GAMMA, method=method, prior=0.1, shared=shared)
    assert_close(flat_weights(network[-1]), expected)
    assert torch.equal(network[0].weight, frozen[0].weight)
    assert network.training


@pytest.mark.parametrize(("method", "sweeps"), [("fitted_q", 200), ("lstd", 6)])
def test_sweeps_reach_the_optimal_values_of_a_corridor(method, sweeps):
    cell, action = torch.arange(5).repeat(2), torch.arange(2).repeat_interleave(5)
    reached = (cell + 2 * action - 1).clamp_min(0)
    data = Transitions(
        state=torch.eye(6)[cell],
        action=action,
        reward=reached == 5,
        next_state=torch.eye(6)[reached],
        terminated=reached == 5,
    )
    network, target = nn.Linear(6, 2, bias=False), nn.Linear(6, 2, bias=False)
    unvisited = network.weight[:, 5].clone()
    report = refit_last_layer(network, data, gamma=GAMMA, method=method, prior=1e-9, sweeps=sweeps, target=target)
    assert_close(network.weight[action, cell], GAMMA ** (5.0 - reached))
    assert_close(network.weight[:, 5], unvisited)
    assert torch.equal(target.weight, network.weight)
    assert report["value/bellman_error"] < 1e-6


def test_lstd_with_full_traces_regresses_on_the_returns():
    state, reward, ends = torch.randn(60, 2).double(), torch.randn(60).double(), torch.arange(60) % 6 == 5
    data = Transitions(state=state, reward=reward, next_state=state.roll(-1, 0), terminated=ends)
    returns = reward.view(10, 6).numpy() @ np.tril(GAMMA ** np.subtract.outer(range(6), range(6)))
    network = nn.Linear(2, 1).double()
    refit_last_layer(network, [data[:27], data[27:]], gamma=GAMMA, method="lstd", lam=1, prior=1e-12)
    assert_close(flat_weights(network), np.linalg.lstsq(np.c_[state, np.ones(60)], returns.ravel())[0])


def test_fitted_q_stays_bounded_where_plain_regression_diverges():
    network = nn.Linear(1, 1, bias=False)
    nn.init.ones_(network.weight)  # each regression on this one row multiplies the weight by 2γ
    data = Transitions(state=[1.0], reward=[0], next_state=[2.0], terminated=[False])
    refit_last_layer(network, data, gamma=GAMMA, sweeps=100)
    assert network.weight.abs() <= 2


@pytest.mark.parametrize("method", ["fitted_q", "lstd"])
def test_the_sparse_refit_keeps_the_planted_units_and_prunes_the_rest(method):
    network, data = nn.Sequential(AdaptiveRBF(2, 16), nn.Linear(16, 2)), random_data(1000, 2)
    network[0].grow(torch.cartesian_prod(torch.linspace(-2, 2, 4), torch.linspace(-2, 2, 3)), 0.8)
    target, planted = copy.deepcopy(network), torch.tensor([[3.0, -1.0], [0.0, 2.0], [1.0, 1.0]])
    values = (network[0](data.state)[:, [1, 4, 10]] @ planted + 5).detach()
    data.reward = values[range(1000), data.action].double()
    report = refit_last_layer(network, data, gamma=0, method=method, prior=1e-9, max_features=3, target=target)
    assert network[0].slots.tolist() == target[0].slots.tolist() == [1, 4, 10]
    assert report["basis/n_active"] == 3
    assert_close(network(data.state), values)


class BesideInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = AdaptiveRBF(2, 16), nn.Linear(18, 1)

    def forward(self, x):
        return self.head(torch.cat([x, self.layer(x)], 1))


def test_units_that_are_concatenated_with_other_features_are_pruned_too():
    network, data = BesideInputs(), random_data(1000)
    network.layer.grow(torch.cartesian_prod(torch.linspace(-2, 2, 4), torch.linspace(-2, 2, 3)), 0.8)
    assert refit_last_layer(network, data, gamma=0)["basis/n_active"] == 2 + 12
    values = (network.layer(data.state)[:, [0, 7]] @ torch.tensor([3.0, -2.0]) + data.state[:, 1]).detach()
    data.reward = values.double()
    refit_last_layer(network, data, gamma=0, prior=1e-9, max_features=3)
    assert network.layer.slots.tolist() == [0, 7]
    assert_close(network(data.state)[:, 0], values)


@pytest.mark.parametrize("method", ["fitted_q", "lstd"])
def test_it_gives_the_same_weights_on_another_device(method, device):
    here, data = nn.Sequential(AdaptiveRBF(2, 8), nn.Linear(8, 3)).double(), random_data()
    here[0].grow(torch.randn(6, 2), 1.0)
    there = copy.deepcopy(here).to(device)
    for network in (here, there):
        refit_last_layer(network, data, gamma=GAMMA, method=method, max_features=4)
    assert_close(there.cpu().state_dict(), here.state_dict())


def test_the_sparse_refit_zeroes_the_other_columns_of_any_network():
    network = mlp()
    refit_last_layer(network, random_data(), gamma=GAMMA, max_features=2)
    assert network[-1].weight.any(0).sum() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 1.5}, "gamma"),
        ({"prior": 0}, "prior"),
        ({"method": "lspi"}, "method must be one of"),
        ({"lam": 0.5}, 'lam needs method="lstd"'),
        ({"data": []}, "at least one row"),
        ({"data": random_data(actions=4)}, "indices of the network's 3 outputs"),
        ({"data": Transitions(state=[[0, 0]], reward=[0], next_state=[[0, 0]], terminated=[0])}, "must have actions"),
        ({"target": nn.Linear(2, 2)}, "target must be a copy"),
        ({"target": mlp(2)}, "target must be a copy"),
        ({"network": mlp().append(nn.ReLU(inplace=True)).append(nn.Tanh())}, "nothing applied after it"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(options, message):
    arguments = {"network": mlp(), "data": random_data(), "gamma": GAMMA} | options
    before = flat_weights(arguments["network"][3])
    with pytest.raises(ValueError, match=message):
        refit_last_layer(**arguments)
    assert_close(flat_weights(arguments["network"][3]), before, rtol=0, atol=0)
