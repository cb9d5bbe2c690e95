"""`sparse_encode`, and `lasso` with several targets, weights or an intercept."""

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn import decomposition
from sklearn.linear_model import Lasso
from torch.testing import assert_close

from tests.solvers.large_problems import signals_and_atoms
from tests.solvers.problems import assert_optimal, awkward, binary, dense, gaussian, lemke
from torchvfa.solvers import System, batch, exchange, lasso, omp, sparse_encode

SIGNALS, ATOMS = signals_and_atoms("Gaussian", 40, 16, 50, 3)


@pytest.fixture(params=["formed", "unformed", "in turn"])
def every_route(request, monkeypatch):
    monkeypatch.setattr(batch, "_FORMED_FEATURES", 0 if request.param == "unformed" else 10**4)
    monkeypatch.setattr(batch, "_FEWEST", 10**9 if request.param == "in turn" else 2)


@pytest.fixture
def alone(monkeypatch):
    """The problems that a batch has passed to a single solver."""
    calls = []
    for name in "complementary", "omp":
        solver = getattr(batch, name)
        monkeypatch.setattr(batch, name, lambda *a, solver=solver, **k: calls.append(a) or solver(*a, **k))
    return calls


def whole_targets(X, seed, count=8):
    return torch.from_numpy(np.random.default_rng(seed).integers(-3, 4, (len(X), count))).double()


def assert_all_optimal(X, Y, W, penalty):
    for y, w in zip(Y.T, W, strict=True):
        assert_optimal(*dense(X, y), w, penalty)


@pytest.mark.parametrize("lengths", [torch.ones(50), torch.linspace(0.5, 2, 50)])
def test_the_codes_are_scikit_learns(lengths, every_route):
    atoms = ATOMS * lengths[:, None]
    for ours, theirs in [
        ({"alpha": 0.1}, {"algorithm": "lasso_lars", "alpha": 0.1}),
        ({"max_features": 6}, {"algorithm": "omp", "n_nonzero_coefs": 6}),
    ]:
        expected = torch.from_numpy(decomposition.sparse_encode(SIGNALS.numpy(), atoms.numpy(), **theirs))
        assert expected.count_nonzero() > 100
        assert_close(sparse_encode(SIGNALS, atoms, **ours), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("kind", ["Gaussian", "cosine", "RBF"])
def test_hard_problems_are_rare_even_on_a_coherent_dictionary(kind, alone, monkeypatch):
    monkeypatch.setattr(exchange, "_GROUP_ENTRIES", 1)  # so that the signals fall into several groups
    monkeypatch.setattr(batch, "_STEP_ENTRIES", 64 * 256)
    signals, atoms = signals_and_atoms(kind, 150, 64, 256, 10)
    codes, greedy = sparse_encode(signals, atoms, alpha=0.2), sparse_encode(signals, atoms, max_features=10)
    assert len(alone) <= 2
    assert_all_optimal(atoms.T, signals.T, codes, 0.2 / 64)
    for signal, code in zip(signals[::5], greedy[::5], strict=True):
        assert_close(code, omp(System.regression(atoms.T, signal), max_features=10).x)


def test_binary_designs_full_of_ties():
    for seed in range(200):
        X, _ = binary(seed, *[(6, 8), (30, 8), ()][seed % 3])
        Y = whole_targets(X, seed)
        penalty = [0.5, 0.1, 0.01, 0][seed % 4] * float((X.T @ Y).abs().max()) / len(X)
        W = lasso(X, Y, penalty)
        assert_all_optimal(X, Y, W, penalty)
        assert all(torch.linalg.matrix_rank(X[:, w != 0]) == w.count_nonzero() for w in W if w.any())
        if penalty:  # the fitted values are unique, though the weights are not
            assert torch.allclose(X @ W[0], X @ lemke(*dense(X, Y[:, 0]), penalty), atol=1e-8)


def test_dependent_columns_and_extreme_scales(every_route):
    for seed in range(30):
        X, y = awkward(seed)
        Y = whole_targets(X, seed, 4) * y.abs().max() * torch.tensor([1, 1e-3, 1e3, 0])
        penalty = [0.3, 1e-2, 1e-5, 0][seed % 4] * float(dense(X, Y[:, 0])[1].abs().max())
        assert_all_optimal(X, Y, lasso(X, Y, penalty), penalty)
        codes = sparse_encode(Y.T, X.T, max_features=100)
        assert codes.count_nonzero(1).max() <= torch.linalg.matrix_rank(X)
        errors = X @ codes.T - X @ (torch.linalg.pinv(X, rtol=1e-10) @ Y)
        assert (errors.norm(dim=0) <= 1e-8 * Y.norm(dim=0)).all()


def test_a_lead_too_small_for_float32_still_decides():
    signals = 1 + 1e-10 * torch.eye(8, dtype=torch.float64)
    assert_close(sparse_encode(signals, torch.eye(8), max_features=1), signals.diag().diag(), rtol=0, atol=1e-15)


def test_pursuit_stops_where_a_signal_needs_no_more(alone):
    planted = torch.zeros(8, 50, dtype=torch.float64)
    planted[1:, 3], planted[4:, 20] = 2, -1e-3
    codes = sparse_encode(planted @ ATOMS, ATOMS, max_features=5)
    assert torch.equal(codes != 0, planted != 0)
    assert_close(codes, planted)
    assert not alone


def test_a_problem_that_the_batch_gives_up_is_solved_alone(alone, monkeypatch):
    expected = sparse_encode(SIGNALS, ATOMS, alpha=0.05), sparse_encode(SIGNALS, ATOMS, max_features=4)
    monkeypatch.setattr(batch, "_MARGIN", 1e-30)
    monkeypatch.setattr(batch, "TOLERANCE", -1)
    assert_close((sparse_encode(SIGNALS, ATOMS, alpha=0.05), sparse_encode(SIGNALS, ATOMS, max_features=4)), expected)
    assert len(alone) == 2 * len(SIGNALS)


@pytest.mark.parametrize("options", [{"alpha": 0.1}, {"max_features": 4}])
def test_shapes_types_and_layouts(options):
    given = SIGNALS.clone(), ATOMS.clone()
    codes = sparse_encode(*given, **options)
    assert all(map(torch.equal, given, (SIGNALS, ATOMS)))
    assert not codes.is_inference()
    assert_close(sparse_encode(SIGNALS.view(4, 10, 16), ATOMS, **options), codes.view(4, 10, 50))
    assert_close(sparse_encode(SIGNALS[0].tolist(), ATOMS.numpy(), **options), codes[0])
    assert_close(sparse_encode(SIGNALS.float(), ATOMS.float(), **options), codes.float(), rtol=0, atol=1e-4)
    assert_close(sparse_encode(SIGNALS.to_sparse(), scipy.sparse.csr_array(ATOMS.numpy()), **options), codes)
    assert sparse_encode(SIGNALS[:0], ATOMS, **options).shape == (0, 50)
    assert not sparse_encode(SIGNALS, 0 * ATOMS, **options).any()
    assert not sparse_encode(0 * SIGNALS, ATOMS, **options).any()
    with torch.device("meta"):  # every tensor takes its device from the inputs
        assert torch.equal(sparse_encode(SIGNALS, ATOMS, **options), codes)
    with torch.inference_mode():
        assert torch.equal(sparse_encode(SIGNALS, ATOMS, **options), codes)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_scales_beyond_float32(scale, alone):
    assert_close(
        sparse_encode(scale * SIGNALS, ATOMS, alpha=0.1 * scale) / scale, sparse_encode(SIGNALS, ATOMS, alpha=0.1)
    )
    expected = sparse_encode(SIGNALS, ATOMS, max_features=4)
    assert_close(sparse_encode(SIGNALS, scale * ATOMS, max_features=4) * scale, expected)
    assert not alone


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("targets", [(), (2,), (9,)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
def test_lasso_is_scikit_learns_with_every_option(form, targets, weighted, intercept):
    rng = np.random.default_rng(0)
    X = (gaussian(0, 30, 20)[0].numpy() + 1) * (rng.random((30, 20)) < 0.6)
    y, weights = rng.normal(size=(30, *targets)) + 5, rng.integers(0, 4, 30) if weighted else None
    peer = Lasso(0.05, fit_intercept=intercept, tol=1e-14, max_iter=10**5).fit(X, y, sample_weight=weights)
    answer = lasso(form(X), y, 0.05, sample_weight=weights, fit_intercept=intercept)
    expected = torch.tensor(peer.coef_), torch.tensor(peer.intercept_)
    assert 0 < expected[0].count_nonzero() < expected[0].numel()
    assert_close(answer, expected if intercept else expected[0], rtol=0, atol=1e-8)


def test_an_intercept_absorbs_a_huge_offset_and_a_constant_column():
    X, y = gaussian(0, 30, 8)
    X[:, 0] = 0.1
    w, intercept = lasso(X, y, 0.05, fit_intercept=True)
    moved, moved_intercept = lasso(X + 1e7, y, 0.05, fit_intercept=True)
    assert w[0] == 0 and w.any()
    assert_close((X + 1e7) @ moved + moved_intercept, X @ w + intercept, rtol=0, atol=1e-7)
    assert lasso(X, y, 0, fit_intercept=True)[0][0] == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sparse_encode(SIGNALS, ATOMS), "either alpha"),
        (lambda: sparse_encode(SIGNALS, ATOMS, alpha=1, max_features=2), "either alpha"),
        (lambda: sparse_encode(SIGNALS, ATOMS.T, alpha=1), r"signals must have shape \(..., 50\)"),
        (lambda: sparse_encode(SIGNALS, ATOMS[0], alpha=1), "dictionary must have shape"),
        (lambda: sparse_encode(SIGNALS / 0, ATOMS, alpha=1), "signals must hold finite"),
        (lambda: sparse_encode(SIGNALS, ATOMS / 0, alpha=1), "dictionary must hold finite"),
        (lambda: sparse_encode(SIGNALS, ATOMS, alpha=-1), "alpha must be"),
        (lambda: sparse_encode(SIGNALS, ATOMS, max_features=-1), "max_features must be at least 0"),
        (lambda: lasso(ATOMS, SIGNALS, 1), r"y must have shape \(50,\)"),
        (lambda: lasso(ATOMS, ATOMS, 1, sample_weight=[1, 2]), r"sample_weight must have shape \(50,\)"),
        (lambda: lasso(ATOMS, ATOMS, 1, sample_weight=[-1] * 50), "sample_weight must hold non-negative"),
        (lambda: lasso(ATOMS, ATOMS, 1, sample_weight=[0] * 50), "only zeros"),
        (lambda: lasso(ATOMS / 0, ATOMS, 1, fit_intercept=True), "X must hold finite"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
