"""Seeded problems, and judges that know nothing of the solvers."""

import numpy as np
import torch
from hypothesis import strategies as st
from quantecon.optimize import lcp_lemke

from tests.solvers.large_problems import l1_residual

seeds = st.integers(0, 2**31)


def dense(features, target, next_features=0, discount=0):
    """A and b."""
    return features.T @ (features - discount * next_features) / len(target), features.T @ target / len(target)


def residual(A, b, x, bounds):
    return l1_residual(b - A @ x, x, bounds) / (float(b.abs().max()) or 1)


def assert_optimal(A, b, x, bounds):
    assert residual(A, b, x, bounds) <= 1e-9


def assert_path_optimal(A, b, path, factors=1.0):
    """At every knot, and halfway along every segment."""
    knots = b.new_zeros(len(path.weights), len(b)).index_copy(1, path.features, path.weights)
    points = torch.cat([knots, (knots[1:] + knots[:-1]) / 2])
    penalties = torch.cat([path.penalties, (path.penalties[1:] + path.penalties[:-1]) / 2])
    error = l1_residual(b - points @ A.T, points, penalties[:, None] * factors)
    assert error <= 1e-9 * (float(b.abs().max()) or 1)


def lemke(A, b, penalty):
    """quantecon's answer to b − Ax ∈ penalty·∂‖x‖₁."""
    A, b = A.numpy(), b.numpy()
    result = lcp_lemke(np.block([[A, -A], [-A, A]]), np.r_[penalty - b, penalty + b])
    assert result.success
    return torch.sub(*torch.from_numpy(result.z).chunk(2))


def gaussian(seed, n, k):
    rng = np.random.default_rng(seed)
    return torch.from_numpy(rng.normal(size=(n, k))), torch.from_numpy(rng.normal(size=n))


def binary(seed, n=None, k=None):
    """A 0/1 design with whole targets, in which ties and dependent columns are the rule."""
    rng = np.random.default_rng(seed)
    n, k = n or rng.integers(2, 31), k or rng.integers(2, 17)
    features = rng.random((n, k)) < rng.choice([0.2, 0.5, 0.8])
    return torch.from_numpy(features).double(), torch.from_numpy(rng.integers(-3, 4, n)).double()


def awkward(seed):
    """Duplicate, negated, zero and summed columns, often more columns than rows, and extreme scales."""
    rng = np.random.default_rng(seed)
    features, target = (binary if rng.random() < 0.5 else gaussian)(seed, rng.integers(1, 16), rng.integers(2, 13))
    extra = [features[:, :2], -features[:, 1:3], 0 * features[:, :1], features[:, :2].mean(1, keepdim=True)]
    features = torch.cat([features, *extra], 1)
    scale, target_scale = rng.choice([1e-8, 1, 1e8], 2)
    return scale * features[:, rng.permutation(features.shape[1])], target_scale * target


def off_policy(seed, n=30, k=12):
    """Features, rewards, successors that have nothing to do with them, and a discount: A is far from a P-matrix."""
    features, reward = gaussian(seed, n, k)
    return features, reward, 3 * gaussian(seed + 1, n, k)[0], 0.95
