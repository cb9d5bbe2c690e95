import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given
from quantecon.optimize import lcp_lemke
from torch.testing import assert_close

from tests.solvers.problems import binary, gaussian, seeds
from torchvfa.solvers import SolverError, Status, lcp


def assert_complementary(M, q, x):
    slack, tolerance = M @ x + q, 1e-9 * q.abs().max()
    assert (x >= 0).all()
    assert (slack >= -tolerance).all()
    assert (slack[x > 0] <= tolerance).all()


def positive_definite(seed, k):
    X, q = gaussian(seed, k, k)
    return X @ X.T / k + X - X.T + 0.1 * torch.eye(k), q


@given(seeds)
def test_a_p_matrix_gives_quantecons_answer(seed):
    M, q = positive_definite(seed, 25)
    expected = torch.from_numpy(lcp_lemke(M.numpy(), q.numpy()).z)
    assert expected.any()
    assert_close(lcp(M, q).x, expected)
    assert_close(lcp(1e8 * M, 1e-8 * q, start=torch.randn(25)).x * 1e16, expected)


def test_indefinite_problems_are_solved_more_often_than_by_quantecon_and_never_wrongly():
    ours, theirs = 0, 0
    for seed in range(600):
        rng = np.random.default_rng(seed)
        k = rng.integers(1, 8)
        M, q = (torch.from_numpy(rng.integers(-2, 4, size)).double() for size in ((k, k), k))
        theirs += lcp_lemke(M.numpy(), q.numpy()).success
        with contextlib.suppress(SolverError):
            assert_complementary(M, q, lcp(M, q).x)
            ours += 1
    assert 300 < theirs < ours < 600


@given(seeds)
def test_a_degenerate_linear_programme_has_its_planted_value(seed):
    A, _ = binary(seed, 6, 9)
    generator = torch.Generator().manual_seed(seed)
    x, y = (torch.randint(2, (size,), generator=generator).double() for size in (9, 6))
    cost, demand = A.T @ y + (x == 0), A @ x - (y == 0).double()
    M = torch.block_diag(-A.T, A).roll(9, 1)
    q = torch.cat([cost, -demand])
    z = lcp(M, q).x
    assert_complementary(M, q, z)
    assert float(cost @ z[:9]) == pytest.approx(float(cost @ x), abs=1e-8)


def test_a_warm_start_saves_steps(either_route):
    M, q = positive_definite(0, 80)
    before = lcp(M, q)
    cold, warm = lcp(M, q + 0.01), lcp(M, q + 0.01, start=before.x)
    assert_close(warm.x, cold.x)
    assert 4 * warm.steps < cold.steps


def test_failures_name_their_cause():
    with pytest.raises(SolverError, match="no solution") as caught:
        lcp([[-1]], [-1])
    assert caught.value.solution.status is Status.RAY
    with pytest.raises(SolverError, match="max_steps"):
        lcp(*positive_definite(0, 20), max_steps=1)
