import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

from tests.methods.contract import MethodContract
from tests.methods.generated.drift import GAMMA, drift, error
from tests.methods.random_process import STATES, all_states, exact_q, leaning_policy, random_process
from tests.methods.truth.suite import Bound, Truth
from torchvfa.methods import CBEBF, LSTD
from torchvfa.nn import OneHot, RandomProjection, TileCoding


def tiles():
    return TileCoding([-3.2, -8], [3.2, 8], 4, 4)


class TestV(MethodContract):
    truth = Truth(
        CBEBF,
        roles=("V", "Q"),
        bounds={
            "Q/continuous/noisy rewards": Bound(
                "the sampling error of rewards whose noise is as large as they are", value=0.15
            )
        },
    )

    def make(self, **options):
        return CBEBF(tiles(), **{"gamma": 0.9, "max_rounds": 10} | options)


class TestQ(MethodContract):
    def make(self, **options):
        return CBEBF(tiles(), **{"gamma": 0.9, "max_rounds": 10, "n_actions": 3} | options)


def scattered(state):
    """One of a million columns for each state."""
    n = len(state)
    return scipy.sparse.csr_array((np.ones(n), (range(n), 80_000 * state[:, 0].long().numpy())), shape=(n, 10**6))


@pytest.mark.parametrize("features", [scattered, OneHot(STATES)], ids=["scipy", "torch"])
def test_finite_data_give_exact_values_of_another_policy(features):
    method, chances = CBEBF(features, gamma=0.95), leaning_policy(all_states())
    method.fit(random_process(), leaning_policy)
    assert_close(method(all_states()), (exact_q(0.95, chances) * chances).sum(1))
    assert method.weights.count_nonzero() == STATES


@pytest.mark.parametrize("guided", [True, False])
def test_action_values_are_exact_too(guided):
    method = CBEBF(OneHot(STATES), gamma=0.95, n_actions=3, guided=guided, projection_size=40)
    method.fit(random_process(), leaning_policy)
    assert_close(method(all_states()), exact_q(0.95, leaning_policy(all_states())))


def test_a_stochastic_task_is_learned_better_than_through_one_projection():
    features, data = TileCoding([-4], [4], 40, 32), drift(8000)
    method, baseline = CBEBF(features, gamma=GAMMA), LSTD(RandomProjection(features, 20), gamma=GAMMA)
    assert method.fit(data)["solver/steps"] < 100
    baseline.fit(data)
    assert error(method) < min(0.15, error(baseline) / 2)


def test_a_projection_keeps_inner_products_on_average():
    x = torch.rand(2, 300, dtype=torch.float64).sub_(0.7).relu_()
    projected = torch.stack([RandomProjection(torch.Tensor.to_sparse, 200, seed=seed)(x) for seed in range(300)])
    assert_close((projected @ projected.mT).mean(0), x @ x.T, rtol=0.04, atol=0)


def test_it_stops_before_it_fits_noise_with_as_many_features_as_rows():
    data, method = drift(4000), CBEBF(TileCoding([-4], [4], 30, 128), gamma=GAMMA)
    data.reward += torch.randn(4000)
    assert method.fit(data)["solver/steps"] < 15
    assert error(method) < 0.6


def test_features_too_large_for_memory_are_refused():
    with pytest.raises(MemoryError, match="fewer transitions or features"):
        CBEBF(lambda state: scipy.sparse.coo_array((len(state), 10**11)), gamma=GAMMA).fit(drift(100))
