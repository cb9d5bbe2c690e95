"""Each differentiable call, against finite differences of its own answers."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from scripts.examples import learned_features
from tests.solvers.problems import binary, gaussian
from torchvfa.solvers import Status, System, complementary, lasso, lcp, omp, sparse_encode

X, y = gaussian(0, 6, 5)
NEXT, Y = gaussian(1, 6, 5)[0], gaussian(2, 6, 7)[0]
ALPHA, GAMMA = torch.tensor([0.05, 0.6], dtype=torch.float64)
POSITIVE = torch.linspace(0.5, 2, 6, dtype=torch.float64)
SQUARE = X.T @ X + NEXT[:5] - NEXT[:5].T


def capped(X, y, factors, ridge):
    solution = complementary(System.regression(X, y), 1e-4, factors=factors, ridge=ridge, max_features=2)
    assert solution.status is Status.STOPPED
    return solution.x


def with_intercept(X, y, alpha, weights):
    w, intercept = lasso(X, y, alpha, sample_weight=weights, fit_intercept=True)
    return torch.cat([w, intercept[..., None]], -1)


CALLS = {
    "lasso": (lasso, X, y, ALPHA),
    "lasso, a few targets": (lasso, X, Y[:, :2], ALPHA),
    "lasso, weights and intercept": (with_intercept, X, y, ALPHA, POSITIVE),
    "lasso, everything": (with_intercept, X, Y, ALPHA, POSITIVE),
    "lasso, sparse": (lambda *rest: with_intercept(X.to_sparse(), *rest), y, ALPHA, POSITIVE),
    "encode, LASSO": (lambda signals, atoms, alpha: sparse_encode(signals, atoms, alpha=alpha), Y.T, X.T, 9 * ALPHA),
    "encode, OMP": (lambda signals, atoms: sparse_encode(signals, atoms, max_features=3), Y.T, X.T),
    "encode, one signal": (lambda signal, atoms: sparse_encode(signal, atoms, max_features=3), y, X.T),
    "L1-TD": (lambda *parts: complementary(System.td(*parts[:4]), parts[4]).x, X, NEXT, y, GAMMA, 4 * ALPHA),
    "L1, options": (
        lambda A, b, factors, ridge: complementary(System(A, b), 0.3, factors=factors, ridge=ridge).x,
        *(SQUARE, y[:5], POSITIVE[:5], ALPHA),
    ),
    "L1, capped": (capped, X, y, POSITIVE[:5], POSITIVE[1:]),
    "omp": (lambda X, Y, ridge: omp(System.regression(X, Y), max_features=3, ridge=ridge).x, X, Y[:, :2], ALPHA),
    "omp, nested": (lambda left, right, y: omp(System.factored(left, right, y)).at(2), X, X - 0.5 * NEXT, y),
    "lcp": (lambda M, q: lcp(M, q).x, SQUARE, NEXT[1]),
}


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(name):
    call, *plain = CALLS[name]
    inputs = [part.clone().requires_grad_() for part in plain]
    x = call(*inputs)
    assert 0 < x.count_nonzero() < x.numel()
    assert torch.equal(x, call(*plain))
    assert all(gradient.any() for gradient in torch.autograd.grad(x.square().sum(), inputs))
    assert gradcheck(call, inputs, atol=1e-7, fast_mode=True)
    assert gradgradcheck(call, inputs, atol=1e-6, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_any_one_input_brings_a_gradient_and_none_brings_none(name, monkeypatch):
    call, *plain = CALLS[name]
    inputs = [part.clone().requires_grad_() for part in plain]
    for place, expected in enumerate(torch.autograd.grad(call(*inputs).sum(), inputs)):
        x = call(*plain[:place], inputs[place], *plain[place + 1 :])
        assert_close(torch.autograd.grad(x.sum(), inputs[place])[0], expected)
    monkeypatch.delattr(System, "equations")
    with torch.no_grad():
        assert not call(*inputs).requires_grad
    assert not call(*plain).requires_grad


@pytest.mark.parametrize("targets", [y, Y])
def test_an_empty_answer_has_a_gradient_of_zero(targets):
    features = X.clone().requires_grad_()
    lasso(features, targets, 100).sum().backward()
    assert torch.equal(features.grad, torch.zeros_like(X))


def test_a_sample_of_no_weight_has_its_one_sided_derivative():
    weights = POSITIVE.clone()
    weights[2] = 0
    nudged = lasso(X, y, 0.05, sample_weight=weights + 1e-7 * (weights == 0)).sum()
    total = lasso(X, y, 0.05, sample_weight=weights.requires_grad_()).sum()
    total.backward()
    assert float(weights.grad[2]) == pytest.approx(float(nudged - total.detach()) / 1e-7, rel=1e-4)


def test_sparse_and_float32_features_get_their_gradients():
    features = [X.clone().requires_grad_(), X.to_sparse().requires_grad_(), X.float().requires_grad_()]
    for form in features:
        lasso(form, y, 0.05).sum().backward()
    assert_close(features[1].grad.to_dense(), features[0].grad)
    assert_close(features[2].grad, features[0].grad.float())


def test_with_ties_the_fit_still_scales_with_the_targets_and_the_penalty():
    """The answer is homogeneous in (y, alpha), so by Euler's theorem its derivative along them is itself."""
    for seed in range(40):
        features, scale = binary(seed, 6, 8)[0], torch.ones((), dtype=torch.float64, requires_grad=True)
        total = (features @ lasso(features, scale * Y.round(), scale * 0.05).T).sum()
        total.backward()
        assert_close(scale.grad, total.detach())


def test_a_wide_dictionary_takes_its_signals_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr("torchvfa.solvers.gradients._SHARED_FEATURES", 4)
    call, *plain = CALLS["encode, LASSO"]
    assert gradcheck(call, [part.clone().requires_grad_() for part in plain], fast_mode=True)


def test_the_example_learns_features_with_a_fraction_of_the_error():
    before, after = learned_features.main(steps=150)
    assert after < before / 4
