import pytest
import torch
from hypothesis import given
from sklearn.linear_model import orthogonal_mp
from torch.testing import assert_close

from tests.solvers.large_problems import gaussian_dictionary, rbf_dictionary
from tests.solvers.problems import awkward, dense, gaussian, off_policy, seeds
from torchvfa.solvers import Status, System, omp
from torchvfa.solvers.pursuit import Pursuer


def textbook(A, b, norms, size):
    order, x = [], torch.zeros_like(b)
    for _ in range(size):
        order.append(int(((b - A @ x).reshape(len(b), -1).norm(dim=1) / norms).argmax()))
        x[order] = torch.linalg.solve(A[order][:, order], b[order])
    return order, x


def squared_error(X, y, support):
    return float((y - X[:, support] @ torch.linalg.lstsq(X[:, support], y).solution).square().mean())


@given(seeds)
def test_the_nested_fits_are_scikit_learns_whatever_the_scale_of_a_column(seed):
    X, y = gaussian(seed, 30, 60)
    X /= X.norm(dim=0)
    expected = torch.from_numpy(orthogonal_mp(X.numpy(), y.numpy(), n_nonzero_coefs=12, return_path=True))
    sizes = torch.logspace(-8, 8, 60, dtype=torch.float64)
    pursuit = omp(System.regression(X * sizes, y), max_features=12)
    assert_close(torch.stack([pursuit.at(size) * sizes for size in range(1, 13)], 1), expected)
    assert (pursuit.status, pursuit.steps) == (Status.STOPPED, 12)
    assert torch.equal(pursuit.at(99), pursuit.x)


@pytest.mark.parametrize("dictionary", [gaussian_dictionary, rbf_dictionary])
def test_a_large_dictionary_gives_scikit_learns_answer(dictionary):
    X, y = dictionary(500, 2400)
    expected = torch.from_numpy(orthogonal_mp(X.numpy(), y.numpy(), n_nonzero_coefs=90))
    assert_close(omp(System.regression(X, y), max_features=90).x, expected)


def test_td_follows_the_textbook(either_route):
    X, reward, next_X, discount = off_policy(0, 80, 60)
    order, x = textbook(*dense(X, reward, next_X, discount), X.norm(dim=0), 40)
    pursuit = omp(System.td(X, next_X, reward, discount), max_features=40)
    assert pursuit.order.tolist() == order
    assert_close(pursuit.x, x)


def test_several_targets_share_one_support(either_route):
    X, Y = gaussian(0, 40, 70)[0], gaussian(1, 40, 3)[0]
    order, x = textbook(*dense(X, Y), X.norm(dim=0), 10)
    pursuit = omp(System.regression(X, Y), max_features=10)
    assert pursuit.order.tolist() == order
    assert_close(pursuit.x, x)
    assert float(pursuit.gains.sum()) == pytest.approx(float((Y.square() - (Y - X @ x).square()).sum()) / 40)


def test_the_projected_score_is_forward_selection(either_route):
    X, y = gaussian(0, 25, 30)
    X, order = X.cumsum(1), []
    for _ in range(6):
        order.append(min(set(range(30)) - set(order), key=lambda j: squared_error(X, y, [*order, j])))
    assert omp(System.regression(X, y), max_features=6, score="projected").order.tolist() == order
    assert omp(System.regression(X, y), max_features=6).order.tolist() != order


@pytest.mark.parametrize("score", ["own", "projected"])
def test_it_stops_at_the_rank_with_the_least_squares_fit(score, either_route):
    for seed in range(150):
        X, y = awkward(seed)
        pursuit = omp(System.regression(X, y), max_features=100, score=score)
        assert pursuit.status is Status.SOLVED
        assert len(pursuit.order) <= torch.linalg.matrix_rank(X)
        assert (X @ pursuit.x - X @ (torch.linalg.pinv(X, rtol=1e-10) @ y)).norm() <= 1e-8 * y.norm()


def test_it_stops_when_the_target_needs_no_more(either_route):
    X, _ = gaussian(0, 50, 80)
    pursuit = omp(System.regression(X, 2 * X[:, 3] - X[:, 70]), max_features=5)
    assert (pursuit.order.tolist(), pursuit.status) == ([3, 70], Status.SOLVED)
    nothing = omp(System.regression(X, torch.zeros(50)), max_features=5)
    assert (nothing.x.tolist(), nothing.steps, nothing.residual) == ([0] * 80, 0, 0)


def test_nearly_dependent_columns_give_a_certified_fit():
    X, y = rbf_dictionary(100, 400)
    pursuit = omp(System.regression(X, y))
    A, b = dense(X, y)
    assert pursuit.steps > 60
    assert (b - A @ pursuit.x)[pursuit.order].abs().max() <= 1e-9 * b.abs().max()


def test_forced_features_come_first_unless_dependent(either_route):
    X, y = gaussian(0, 30, 20)
    X[:, 4] = -X[:, 9]
    pursuit = omp(System.regression(X, y), max_features=5, forced=[9, 4, 9, 0])
    assert pursuit.order[:2].tolist() == [9, 0]
    assert_close(pursuit.x[pursuit.order], torch.linalg.lstsq(X[:, pursuit.order], y).solution)
    assert omp(System.regression(X, y), max_features=1, forced=[9, 0]).order.tolist() == [9]


def test_min_gain_and_ridge(either_route):
    system = System(torch.eye(4), [4, -1, 3, 2])
    assert omp(system, min_gain=4).x.tolist() == [4, 0, 3, 0]
    assert omp(system, ridge=1).x.tolist() == pytest.approx([2, -0.5, 1.5, 1])


def test_a_pursuit_carries_on_as_if_it_had_never_stopped(either_route):
    X, reward, next_X, discount = off_policy(0, 80, 60)
    (A, b), pursuer = dense(X, reward, next_X, discount), Pursuer(System.td(X, next_X, reward, discount))
    for size in 3, 3, 20, 40:
        pursuer.extend(size)
    order, fits, _ = pursuer.fits([0, 7, 40])
    for size, fit in zip([0, 7, 40], fits[..., 0].T, strict=True):
        assert_close(torch.zeros_like(b).index_copy(0, order, fit), textbook(A, b, X.norm(dim=0), size)[1])


def test_the_plain_score_ignores_norms():
    X, y = gaussian(0, 30, 60)
    X *= torch.linspace(0.1, 3, 60)
    pursuit, (order, x) = omp(System.regression(X, y), max_features=8, score="plain"), textbook(*dense(X, y), 1, 8)
    assert pursuit.order.tolist() == order
    assert float(pursuit.gains.sum()) == pytest.approx(float((y.square() - (y - X @ x).square()).mean()))


def test_a_gram_matrix_with_the_rounding_of_a_long_sum_counts_as_symmetric():
    features, target = gaussian_dictionary(60, 40)
    gram, vector = features.T @ features, features.T @ target
    rounded = System(gram + 2e-12 * torch.ones_like(gram).triu(1), vector)
    exact = omp(System(gram, vector), max_features=10, score="projected")
    torch.testing.assert_close(omp(rounded, max_features=10, score="projected").x, exact.x)
    assert not System(gram + 1e-9 * torch.ones_like(gram).triu(1), vector).symmetric
