import pytest
import torch
from hypothesis import given
from sklearn.linear_model import lars_path
from torch.testing import assert_close

from tests.solvers.large_problems import gaussian_dictionary, rbf_dictionary
from tests.solvers.problems import assert_optimal, assert_path_optimal, awkward, binary, dense, gaussian, seeds
from torchvfa.solvers import Status, System, homotopy


@given(seeds)
def test_the_knots_are_scikit_learns(seed):
    X, y = gaussian(seed, 20, 40)
    penalties, _, weights = lars_path(X.numpy(), 1e3 * y.numpy(), method="lasso", alpha_min=5)
    path = homotopy(System.regression(X, 1e3 * y), 5)
    assert path.penalties.numpy() == pytest.approx(penalties)
    assert path.weights.numpy() == pytest.approx(weights.T[:, path.features], abs=1e-5)


def test_every_point_of_a_degenerate_path_is_optimal(either_route):
    for seed in range(200):
        X, y = (awkward if seed % 2 else binary)(seed)
        assert_path_optimal(*dense(X, y), homotopy(System.regression(X, y), 0))


@pytest.mark.parametrize("dictionary", [gaussian_dictionary, rbf_dictionary])
@pytest.mark.parametrize("seed", range(3))
def test_every_point_of_a_path_on_a_working_set_is_optimal(dictionary, seed, as_if_large):
    X, y = dictionary(300, 1600, seed)
    path = homotopy(System.regression(X, y), 0, max_features=60)
    assert path.steps >= 60
    assert_path_optimal(*dense(X, y), path)


def test_a_path_can_be_read_at_any_penalty():
    system = System.regression(*gaussian(0, 20, 40))
    path = homotopy(system, 0.01)
    for penalty in 10, 0.3, 0.123, 0.01:
        assert_close(path.at(penalty), homotopy(system, penalty).x)
    with pytest.raises(ValueError, match=r"penalty must be a finite number in \[0.01"):
        path.at(0.009)


def test_a_folded_path_is_read_at_its_first_crossing():
    A, b = torch.tensor([[1.0, 2.0], [2.0, 1.0]]).double(), torch.tensor([3.0, 2.0]).double()
    A[1, 0], A[0, 1], A[1, 1] = 0, -2, -1  # once the second feature is active, the penalty must rise
    path = homotopy(System(A, b), 0.5)
    assert (path.penalties.diff() > 0).any()
    assert path.at(2.5).tolist() == pytest.approx([0.5, 0])
    assert_optimal(A, b, path.at(1.0), 1.0)


def test_a_stop_rule_ends_the_path_inside_a_segment():
    X, y = gaussian(0, 30, 50)

    def at_unit_norm(start, end):
        before, after = float(start.abs().sum()), float(end.abs().sum())
        return (1 - before) / (after - before) if after >= 1 else None

    path = homotopy(System.regression(X, y), 0, stop=at_unit_norm)
    assert path.status is Status.STOPPED
    assert float(path.x.abs().sum()) == pytest.approx(1)
    assert_path_optimal(*dense(X, y), path)


@given(seeds)
def test_a_retired_weight_keeps_its_value(seed):
    X, y = gaussian(seed, 30, 12)
    (A, b), system = dense(X, y), System.regression(X, y)
    ceiling = homotopy(system, 0.01).x / 4 * (torch.arange(12) < 6)
    x = homotopy(system, 0.01, retire_at=ceiling).x
    retired = (x == ceiling) & (ceiling != 0)
    assert retired.any()
    assert (x * ceiling <= ceiling.square()).all()
    assert_optimal(A[~retired][:, ~retired], (b - A @ (x * retired))[~retired], x[~retired], 0.01)
