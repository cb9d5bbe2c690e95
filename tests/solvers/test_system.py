import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

from tests.solvers.problems import assert_optimal, binary, dense, gaussian
from torchvfa.solvers import System, complementary, homotopy, lasso, lcp, omp

X, y = gaussian(0, 6, 4)
SYSTEM = System.regression(X, y)
SOLVERS = [lambda system: homotopy(system, 0.02), lambda system: complementary(system, 0.02), omp]
FORMS = [
    lambda X: X.T.contiguous().T,
    lambda X: X.bool(),
    lambda X: X.float().requires_grad_(),
    lambda X: X.long().numpy(),
    lambda X: X.tolist(),
    lambda X: pd.DataFrame(X.numpy()),
    lambda X: X.to_sparse(),
    lambda X: scipy.sparse.csc_array(X.numpy()),
]


class Minimal(System):
    """The least that a user's own system defines."""

    def __init__(self, A, b):
        self.A, self.vector = A, b

    def columns(self, index):
        return self.A[:, index]

    def product(self, x):
        return self.A @ x

    def norms(self):
        return self.A.diagonal().abs().sqrt()


@pytest.mark.parametrize("solve", SOLVERS)
def test_every_form_of_a_system_gives_the_same_answer(solve, either_route):
    features, reward = binary(3, 60, 14)
    after, discount = features.roll(-1, 0), 0.5 * (torch.arange(60) % 9 > 0).double()
    right = features - discount[:, None] * after
    A, b = dense(features, reward, after, discount[:, None])
    expected = solve(System(A, b)).x
    assert expected.count_nonzero() > 3
    systems = [System.factored(features, right, reward), System(A.to_sparse(), b), Minimal(A, b)]
    systems += [System.td(form(features), form(after), reward, discount) for form in FORMS]
    systems += [System.td(features.to_sparse(), after, reward, discount)]
    systems += [System.td(features, after.to_sparse(), reward, discount)]
    for system in systems:
        assert_close(solve(system).x, expected)
    for form in FORMS:
        assert_close(solve(System.regression(form(features), reward)).x, solve(System(*dense(features, reward))).x)


@pytest.mark.usefixtures("_two_threads")
def test_the_parts_of_a_large_system_are_those_of_its_matrix():
    left, right, target = torch.randn(3501, 600).double(), torch.randn(3501, 600).double(), torch.randn(3501).double()
    system, A = System.factored(left, right, target), left.T @ right / 3501
    rows, columns = torch.randperm(600), torch.tensor([9, 3, 599])
    assert_close(system.vector, target @ left / 3501)
    assert_close(system.column(7), A[:, 7])
    assert_close(system.columns(columns), A[:, columns])
    assert_close(system.block(rows, columns), A[rows][:, columns])


@pytest.mark.usefixtures("_two_threads")
def test_a_hundred_thousand_sparse_features_never_form_a_matrix():
    features = scipy.sparse.random_array((2000, 100_000), density=1e-3, rng=0, format="csr")
    target = np.random.default_rng(0).normal(size=2000)
    system = System.regression(features, target)
    penalty = 0.7 * float(system.vector.abs().max())
    for solve in homotopy, complementary:
        x = solve(system, penalty).x.numpy()
        correlation = features.T @ (target - features @ x) / 2000
        assert x.any()
        assert correlation[x != 0] == pytest.approx(penalty * np.sign(x[x != 0]), rel=1e-9)
        assert abs(correlation).max() <= penalty * (1 + 1e-9)
    assert omp(system, max_features=20).steps == 20


@pytest.mark.parametrize("solve", SOLVERS)
def test_inputs_stay_as_they_were_and_answers_are_ordinary_tensors(solve, either_route):
    A, b = dense(X, y)
    given = A.clone(), b.clone(), X.clone(), y.clone()
    for system in System(*given[:2]), System.regression(*given[2:]):
        solution = solve(system)
        assert not any(part.is_inference() for part in vars(solution).values() if torch.is_tensor(part))
    assert all(map(torch.equal, given, (A, b, X, y)))


def test_a_start_is_not_written_to():
    start = torch.ones(4, dtype=torch.float64)
    assert_optimal(*dense(X, y), complementary(SYSTEM, 0.01, start=start).x, 0.01)
    lcp(*dense(X, y), start=start)
    assert start.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: System(X, y), ValueError, "matrix must be square"),
        (lambda: System(torch.eye(3), y), ValueError, r"vector must have shape \(3,\)"),
        (lambda: System.regression(X, y[1:]), ValueError, r"target must have shape \(6,\)"),
        (lambda: System.regression(X / 0, y), ValueError, "features must hold finite"),
        (lambda: System.regression((X / 0).to_sparse(), y), ValueError, "features must hold finite"),
        (lambda: System.regression(X * 1e200, y), ValueError, "too large to square"),
        (lambda: System.regression(X, y * torch.nan), ValueError, "target must hold finite"),
        (lambda: System.regression(X[:0], y[:0]), ValueError, "at least one row"),
        (lambda: System.regression(X[None], y), ValueError, "features must have shape"),
        (lambda: System.regression([["a"]], [1]), TypeError, "features must be a rectangular array"),
        (lambda: System.td(X, X[:, 1:], y, 0.9), ValueError, r"next_features must have shape \(6, 4\)"),
        (lambda: System.td(X, X * torch.nan, y, 0.9), ValueError, "next_features must hold finite"),
        (lambda: System.td(X, X, y, 1.1), ValueError, r"discount must hold numbers in \[0, 1\]"),
        (lambda: System.td(X, X, y, [0.9] * 5), ValueError, r"discount must have shape \(6,\)"),
        (lambda: homotopy(X, 0.1), TypeError, "system must be a System"),
        (lambda: homotopy(SYSTEM, -1), ValueError, "penalty must be a finite number"),
        (lambda: homotopy(SYSTEM, "0.1"), TypeError, "penalty must be a number"),
        (lambda: homotopy(SYSTEM, 0.1, factors=[1, 1, -1, 1]), ValueError, "factors must hold non-negative"),
        (lambda: homotopy(SYSTEM, 0.1, ridge=-1), ValueError, "ridge must be"),
        (lambda: homotopy(SYSTEM, 0.1, stop=3), TypeError, "stop must be"),
        (lambda: homotopy(SYSTEM, 0, stop=lambda *_: 2), ValueError, "stop"),
        (lambda: homotopy(SYSTEM, 0.1, max_features=2.5), TypeError, "max_features must be a whole number"),
        (lambda: homotopy(System.regression(X, X), 0.1), ValueError, "Only omp takes several targets"),
        (lambda: complementary(SYSTEM, 0.1, start=y), ValueError, r"start must have shape \(4,\)"),
        (lambda: lasso(X, y, torch.nan), ValueError, "alpha must be"),
        (lambda: lcp(torch.eye(2), [1, torch.inf]), ValueError, "vector must hold finite"),
        (lambda: omp(SYSTEM, forced=[4]), ValueError, "forced must hold whole numbers from 0 to 3"),
        (lambda: omp(SYSTEM, score="best"), ValueError, "score must be one of"),
        (lambda: omp(System.td(X, X, y, 0.5), score="projected"), ValueError, "symmetric"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
