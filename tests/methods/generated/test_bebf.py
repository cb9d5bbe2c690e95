import pytest
import torch
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.neighbors import KNeighborsRegressor
from torch.testing import assert_close

from tests.methods.contract import MethodContract, changed, swing_up
from tests.methods.generated.drift import GAMMA, drift, error
from tests.methods.random_process import ENCODINGS, all_states, exact_q, leaning_policy, one_row, random_process
from tests.methods.truth.suite import Bound, Truth
from torchvfa import Transitions, load, save
from torchvfa.data import Batches
from torchvfa.data.sampling import reservoir_sample
from torchvfa.envs import BoyanChain, ChainWalk
from torchvfa.methods import BEBF, DivergenceError, SparseRBFRegressor, policy_iteration


class TestV(MethodContract):
    truth = Truth(
        BEBF,
        roles=("V", "Q"),
        slow=True,
        bounds={
            "Q/continuous/noisy rewards": Bound(
                "the sampling error of rewards whose noise is as large as they are", value=0.15
            )
        },
    )

    def make(self, **options):
        return BEBF(**{"gamma": 0.9} | options)


class TestQ(MethodContract):
    def make(self, **options):
        return BEBF(**{"gamma": 0.9, "n_actions": 3, "max_features": 30} | options)


class TestWithARegressor(MethodContract):
    def make(self, **options):
        return BEBF(**{"gamma": 0.9, "regressor": SparseRBFRegressor(max_units=4), "max_features": 3} | options)


def test_exact_features_are_orthogonal_and_reach_the_value_of_the_chain():
    model, method, policy = ChainWalk(50).model, BEBF(gamma=0.9), torch.tensor([0.3, 0.7]).expand(50, 2)
    weights = torch.arange(1, 51, dtype=torch.float64) / 1275
    assert method.fit_model(model, policy, distribution=weights)["basis/max_angle"] < 1e-9
    assert_close(method(model.states), model.values(policy, gamma=0.9), rtol=0, atol=1e-10)
    features = method.features(model.states)
    assert_close(features[:, 0], model.chain(policy)[1])
    unit = torch.nn.functional.normalize(features[:, :25] * weights.sqrt()[:, None], dim=0)
    assert_close(unit.T @ unit, torch.eye(25, dtype=torch.float64))


def test_a_model_gives_action_values_too():
    model, method = ChainWalk(20).model, BEBF(gamma=0.99, n_actions=2)
    method.fit_model(model, [0] * 10 + [1] * 10)
    assert_close(method(model.states), model.action_values([0] * 10 + [1] * 10, gamma=0.99))


def test_boyans_chain_without_a_discount():
    method, states = BEBF(gamma=1), torch.arange(1.0, 13.0, dtype=torch.float64)
    method.fit(BoyanChain().model.transitions())
    assert_close(method(states), -2 * states)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_finite_data_give_exact_values_of_another_policy(encoding):
    chances, v, q = leaning_policy(all_states()), BEBF(gamma=0.95), BEBF(gamma=0.95, n_actions=3)
    for method in (v, q):
        method.fit(random_process(encoding), leaning_policy)
    assert_close(q(all_states(encoding)), exact_q(0.95, chances))
    assert_close(v(all_states(encoding)), (exact_q(0.95, chances) * chances).sum(1))


def test_policy_iteration_finds_the_optimum_and_the_table_is_saved(tmp_path):
    method = BEBF(gamma=0.95, n_actions=3)
    policy_iteration(method, random_process())
    save(method, tmp_path / "method.pt")
    assert_close(load(tmp_path / "method.pt")(all_states()), exact_q(0.95))


@pytest.mark.parametrize(("terminated", "value"), [(True, 1.0), (False, 100.0)])
def test_only_termination_stops_bootstrapping(terminated, value):
    method = BEBF(gamma=0.99)
    method.fit(one_row(terminated=terminated))
    assert method([0.0]).item() == pytest.approx(value)


def test_the_angle_is_that_between_the_feature_and_the_bellman_error():
    model, method = ChainWalk(50).model, BEBF(gamma=0.9, regressor=KNeighborsRegressor(3), max_features=2)
    method.fit_model(model)
    # The first error is the reward: two spikes, each of which a mean of three spreads over three states.
    assert method.angles[0].item() == pytest.approx(torch.tensor(3**-0.5).acos().rad2deg().item())


# A mean of 100 neighbours keeps a tenth of the errors' noise in each feature, which the default's few units do not.
@pytest.mark.parametrize(("regressor", "bound"), [(None, 0.15), (KNeighborsRegressor(100), 0.2)])
def test_samples_of_a_stochastic_task_give_its_value_and_stop_by_themselves(regressor, bound):
    method = BEBF(gamma=GAMMA, regressor=regressor)
    assert method.fit(drift(5000))["basis/n_active"] < 90
    assert error(method) < bound


def test_a_stream_gives_lstd_on_all_its_rows_with_features_from_a_sample(monkeypatch):
    monkeypatch.setattr("torchvfa.methods.generated.bebf._SAMPLE_SIZE", 2000)
    data, method = drift(6000), BEBF(gamma=GAMMA)
    method.fit([data[start : start + 700] for start in range(0, 6000, 700)])
    phi, next_phi = method.features(data.state), method.features(data.next_state)
    matrix = phi.T @ (phi - GAMMA * next_phi) + 1e-4 * phi.square().sum(0).diag()
    assert_close(method.weights, torch.linalg.solve(matrix, phi.T @ (data.reward - (1 - GAMMA) * method.bias)))
    assert error(method) < 0.3


def test_the_sample_is_drawn_evenly_from_a_stream():
    data = drift(10_000)
    data.reward = torch.arange(10_000.0).double()
    batches = Batches([data[start : start + 500] for start in range(0, 10_000, 500)])
    sample, count = reservoir_sample(batches, 1000, torch.Generator().manual_seed(0), Transitions.cat)
    assert (len(sample.reward.unique()), count) == (1000, 10_000)
    assert (sample.reward.histc(5, 0, 10_000) - 200).abs().max() < 45


def test_a_random_foreign_regressor_survives_a_file(tmp_path):
    def make(trees):
        return BEBF(gamma=GAMMA, regressor=ExtraTreesRegressor(trees, max_depth=3), max_features=2)

    method, data = make(3), drift(500)
    method.fit(data)
    save(method, tmp_path / "method.pt")
    assert torch.equal(load(tmp_path / "method.pt", into=make(3))(data.state), method(data.state))
    with pytest.raises(ValueError, match="other features"):
        load(tmp_path / "method.pt", into=make(2))


def test_what_cannot_be_learned_is_named():
    with pytest.raises(DivergenceError, match="terminal"):
        BEBF(gamma=1).fit(changed(swing_up(), terminated=torch.zeros(240)))
    with pytest.raises(ValueError, match="policy would take"):
        BEBF(gamma=0.9).fit(swing_up()[swing_up().action > 0], lambda state: torch.zeros(len(state)))
    with pytest.raises(TypeError, match="fit.*predict"):
        BEBF(gamma=0.9, regressor=KNeighborsRegressor)
