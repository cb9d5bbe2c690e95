"""What `homotopy` and `complementary` both promise."""

import pickle

import pytest
import torch
from hypothesis import given
from sklearn.linear_model import ElasticNet, Lasso
from torch.testing import assert_close

from tests.solvers.large_problems import MountainCar, gaussian_dictionary, rbf_dictionary
from tests.solvers.problems import assert_optimal, awkward, binary, dense, gaussian, lemke, off_policy, residual, seeds
from torchvfa.solvers import SolverError, Status, System, complementary, homotopy, lasso, max_penalty

both = pytest.mark.parametrize("solve", [homotopy, complementary])


def test_the_judge_rejects_a_wrong_point():
    A, b = torch.eye(2), torch.tensor([4.0, 0.5])
    assert residual(A, b, torch.tensor([3.0, 0.0]), 1.0) == 0
    assert residual(A, b, torch.tensor([-3.0, 0.0]), 1.0) == 2
    assert residual(A, b, torch.zeros(2), 1.0) == 0.75


@both
def test_tied_features_share_the_soft_threshold(solve):
    solution = solve(System.regression(torch.eye(2), [1, 1]), 0.05)
    assert solution.x.tolist() == pytest.approx([0.9, 0.9], abs=1e-14)
    assert (solution.status, solution.steps, solution.penalty) == (Status.SOLVED, 2, 0.05)


def test_thousands_of_binary_designs():
    for seed in range(2000):
        X, y = binary(seed, *[(6, 8), (30, 8), ()][seed % 3])
        (A, b), system = dense(X, y), System.regression(X, y)
        penalty = [0.5, 0.1, 0.01, 0][seed % 4] * float(b.abs().max())
        for solve in homotopy, complementary:
            x = solve(system, penalty).x
            assert_optimal(A, b, x, penalty)
        if penalty:  # the fitted values are unique, though the weights are not
            assert torch.allclose(X @ x, X @ lemke(A, b, penalty), atol=1e-8)


@both
def test_dependent_columns_and_extreme_scales(solve, either_route):
    for seed in range(150):
        X, y = awkward(seed)
        A, b = dense(X, y)
        penalty = [0.3, 1e-2, 1e-5, 0][seed % 4] * float(b.abs().max())
        assert_optimal(A, b, solve(System.regression(X, y), penalty).x, penalty)


@both
def test_tile_codes_on_a_working_set(solve, as_if_large):
    for seed in range(6):
        X, y = binary(seed, 25, 300)
        A, b = dense(X, y)
        penalty = 0.02 * float(b.abs().max())
        assert_optimal(A, b, solve(System.regression(X, y), penalty).x, penalty)


@both
@pytest.mark.parametrize("dictionary", [gaussian_dictionary, rbf_dictionary])
def test_a_large_dictionary(solve, dictionary):
    X, y = dictionary(500, 2400)
    A, b = dense(X, y)
    penalty = 0.01 * float(b.abs().max()) if dictionary is rbf_dictionary else 0.2 * float(b.abs().max())
    solution = solve(System.regression(X, y), penalty)
    assert solution.x.count_nonzero() > 20
    assert_optimal(A, b, solution.x, penalty)


@both
def test_columns_of_very_different_sizes(solve):
    X, y = gaussian(0, 30, 8)
    sizes = torch.logspace(-6, 6, 8, dtype=torch.float64)
    x = solve(System.regression(X * sizes, y), 0).x
    assert_close(x * sizes, torch.linalg.lstsq(X, y).solution)


@both
@pytest.mark.parametrize("penalty", [0, 0.1])
def test_nothing_to_fit_gives_zero(solve, penalty, either_route):
    X, y = gaussian(0, 5, 9)
    for system in System.regression(X, 0 * y), System.regression(0 * X, y):
        solution = solve(system, penalty)
        assert (solution.x.tolist(), solution.steps, solution.residual) == ([0] * 9, 0, 0)


@both
def test_the_first_feature_enters_at_the_largest_penalty(solve):
    system = System.regression(*gaussian(0, 20, 30))
    top = max_penalty(system)
    assert [int(solve(system, share * top).x.count_nonzero()) for share in (2, 1, 0.999)] == [0, 0, 1]


@given(seeds)
def test_lasso_is_scikit_learns(seed):
    X, y = (part.numpy() for part in gaussian(seed, 20, 40))
    expected = Lasso(0.05, fit_intercept=False, tol=1e-13, max_iter=10**5).fit(X, y).coef_
    assert expected.any()
    assert lasso(X, y, 0.05).numpy() == pytest.approx(expected, abs=1e-8)


@both
def test_a_ridge_and_a_free_constant_give_the_elastic_net(solve, either_route):
    X, y = gaussian(0, 25, 150)
    peer = ElasticNet(0.2, l1_ratio=0.5, tol=1e-13, max_iter=10**5).fit(X.numpy() + 1, y.numpy() + 5)
    factors = torch.tensor([1.0] * 150 + [0], dtype=torch.float64)
    system = System.regression(torch.column_stack([X + 1, torch.ones(25)]), y + 5)
    x = solve(system, 0.1, factors=factors, ridge=0.1 * factors).x
    assert x.tolist() == pytest.approx([*peer.coef_, peer.intercept_], abs=1e-8)


@both
def test_dependent_unpenalised_features(solve):
    for seed in range(100):
        X, y = binary(seed, 8, 10)
        X[:, 1] = X[:, 0]
        (A, b), factors = dense(X, y), torch.tensor([0, 0, 0, 1, 1, 1, 2, 2, 0.5, 0.5], dtype=torch.float64)
        assert_optimal(A, b, solve(System.regression(X, y), 0.05, factors=factors).x, 0.05 * factors)


@both
def test_a_cap_stops_at_the_penalty_where_one_more_feature_enters(solve, either_route):
    X, y = gaussian(0, 40, 200)
    system = System.regression(X, y)
    capped = solve(system, 1e-4, max_features=7)
    assert (capped.status, capped.x.count_nonzero()) == (Status.STOPPED, 7)
    assert_optimal(*dense(X, y), capped.x, capped.penalty)
    assert solve(system, capped.penalty * (1 - 1e-6)).x.count_nonzero() == 8
    assert not solve(system, 1e-4, max_features=0).x.any()


@both
@given(seed=seeds)
def test_on_policy_td_is_quantecons_answer(solve, seed):
    X, reward = gaussian(seed, 30, 15)
    A, b = dense(X, reward, X.roll(-1, 0), 0.9)
    expected = lemke(A, b, 0.1 * float(b.abs().max()))
    assert expected.any()
    assert_close(solve(System.td(X, X.roll(-1, 0), reward, 0.9), 0.1 * float(b.abs().max())).x, expected)


@both
def test_systems_far_from_a_p_matrix(solve, either_route):
    for seed in range(60):
        X, reward, next_X, discount = off_policy(seed)
        A, b = dense(X, reward, next_X, discount)
        penalty = 0.1 * float(b.abs().max())
        assert_optimal(A, b, solve(System.td(X, next_X, reward, discount), penalty).x, penalty)


@both
def test_the_solution_that_the_path_from_zero_cannot_reach(solve):
    system = System.td([[1], [2]], [[2], [2]], [0, -1], 0.9)  # A = −0.2 and b = −1
    assert solve(system, 0.5).x.tolist() == pytest.approx([7.5])
    assert solve(system, 1.5).x.tolist() == [0]


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("halving_from", [0, 10**9])
def test_every_solve_of_policy_iteration_on_mountain_car(warm, halving_from, monkeypatch):
    monkeypatch.setattr("torchvfa.solvers.basis._WORTH_HALVING", halving_from)
    task = MountainCar(600, sides=(2, 4, 8))
    x, folded = torch.zeros(task.features.shape[1], dtype=torch.float64), False
    for _ in range(8):
        next_features = task.next_features(task.greedy(x))
        A, b = dense(task.features, task.reward.double(), next_features, task.discount[:, None])
        system, penalty = task.system(next_features), 2e-3 * float(b.abs().max())
        solution = complementary(system, penalty, start=x) if warm else homotopy(system, penalty)
        x, folded = solution.x, folded or warm or bool((solution.penalties.diff() > 0).any())
        assert_optimal(A, b, x, penalty)
    assert folded


def test_any_start_leads_to_a_solution(either_route):
    for seed in range(100):
        X, y = awkward(seed)
        A, b = dense(X, y)
        penalty, start = 0.05 * float(b.abs().max()), torch.randn(len(b)) * (torch.rand(len(b)) < 0.5)
        assert_optimal(A, b, complementary(System.regression(X, y), penalty, start=start).x, penalty)


def test_a_warm_start_saves_steps(either_route):
    X, reward = gaussian(0, 200, 120)
    next_X = X.roll(-1, 0)
    before = complementary(System.td(X, next_X, reward, 0.9), 0.03)
    assert complementary(System.td(X, next_X, reward, 0.9), 0.03, start=before.x).steps == 0
    next_X[:4] = X[:4]
    cold, warm = (complementary(System.td(X, next_X, reward, 0.9), 0.03, start=x) for x in (None, before.x))
    assert_close(warm.x, cold.x)
    assert 0 < 3 * warm.steps < cold.steps


@both
def test_running_out_of_steps_raises_with_the_partial_path(solve, either_route):
    X, y = gaussian(0, 30, 50)
    with pytest.raises(SolverError, match="ran out of steps. Raise max_steps") as caught:
        solve(System.regression(X, y), 0.01, max_steps=3)
    partial = pickle.loads(pickle.dumps(caught.value)).solution
    assert (partial.status, partial.x.count_nonzero()) == (Status.MAX_STEPS, 3)
    assert_optimal(*dense(X, y), partial.x, partial.penalty)


@both
def test_a_system_without_a_solution_raises(solve, either_route):
    with pytest.raises(SolverError, match="no solution"):
        solve(System([[1, 0], [0, 0]], [3, 2]), 1)
    with pytest.raises(SolverError, match="unpenalised features"):
        solve(System([[1, 0], [0, 0]], [3, 2]), 1, factors=[1, 0])


@both
def test_an_answer_that_fails_its_certificate_is_never_returned(solve):
    class Inconsistent(System):
        def product(self, x):
            return 1.001 * super().product(x)

    with pytest.raises(SolverError) as caught:
        solve(Inconsistent(torch.eye(2), [2, 3]), 1)
    assert caught.value.solution.status is Status.INACCURATE
    assert caught.value.solution.residual == pytest.approx(0.002 / 3)
