import itertools
import math

import gymnasium as gym
import pytest
import torch
from sklearn.preprocessing import PolynomialFeatures
from torch.testing import assert_close

from tests.methods.contract import swing_up
from torchvfa import load, save
from torchvfa.methods import LSTD
from torchvfa.nn import (
    Concat,
    Constant,
    Fourier,
    Lookup,
    OneHot,
    Polynomial,
    RandomFourier,
    RawState,
    RBFGrid,
    TileCoding,
)

LOW, HIGH = torch.tensor([-1.0, 10]).double(), torch.tensor([3.0, 12]).double()
BOXED = [RBFGrid, Fourier, Polynomial, TileCoding]
BASES = {
    **{kind.__name__: lambda kind=kind: kind([-3, -math.inf], [3, math.inf]) for kind in BOXED},
    "scales": lambda: RBFGrid(LOW, HIGH, [1, [2, 3]], normalize=True),
    "hashed": lambda: TileCoding(LOW, HIGH, max_features=100, seed=1),
    "OneHot": lambda: OneHot([2, 3]),
    "RandomFourier": lambda: RandomFourier(2, 10, [1, math.inf], seed=1),
    "sparse Concat": lambda: Concat([Constant(2), TileCoding(LOW, HIGH, 2), RawState(2)]),
    "split Concat": lambda: Concat([Lookup([[1, 2], [3, 4]]), RBFGrid(0, 1, 2)], split=True),
}


def inside(n):
    unit = torch.rand(n, 2, dtype=torch.float64)
    return unit, LOW + unit * (HIGH - LOW)


@pytest.mark.parametrize("name", BASES)
def test_any_batch_shape_and_precision_give_the_same_features(name):
    basis, state = BASES[name](), torch.randn(3, 4, 2).double()
    features = basis(state).to_dense()
    assert features.shape == (3, 4, basis.out_features)
    assert not features.requires_grad
    assert_close(basis(state.view(12, 2).numpy()).to_dense(), features.view(12, -1))
    assert_close(basis(state[1, 2].tolist()).to_dense(), features[1, 2])
    assert_close(basis(state.float()).to_dense(), features.float())
    assert basis(state[0, :0]).shape == (0, basis.out_features)
    with pytest.raises(ValueError, match=r"state must have shape \(..., 2\)"):
        basis(torch.zeros(3))


@pytest.mark.parametrize("name", BASES)
def test_a_method_keeps_its_basis_in_a_file(name, tmp_path):
    method = LSTD(BASES[name](), gamma=0.9)
    method.fit(swing_up())
    save(method, tmp_path / "method.pt")
    assert torch.equal(load(tmp_path / "method.pt")(swing_up().state), method(swing_up().state))


@pytest.mark.parametrize("kind", BOXED)
def test_edges_and_infinite_bounds_give_sensible_features(kind):
    basis = kind(LOW, HIGH)
    assert_close(basis(torch.stack([LOW - 1e300, HIGH + 5])).to_dense(), basis(torch.stack([LOW, HIGH])).to_dense())
    for low, high in [(-math.inf, math.inf), (-3.4e38, 3.4e38), (-1, math.inf), (-math.inf, 3)]:
        features = kind(low, high)([-1e300, 0, 1, 2, 1e300]).to_dense()
        assert (features.abs().amax(1) > 0.5).all()
        assert len(features.unique(dim=0)) == 5
    assert kind([0, 1], [1, 1])([[0.5, 1], [0.5, 7]]).to_dense().isfinite().all()


@pytest.mark.parametrize("kind", BOXED)
def test_bounds_come_from_a_space_or_from_data(kind):
    data = swing_up()
    states = torch.cat([data.state, data.next_state])
    for source in (states, states.numpy(), data, [data[:9], data[9:]]):
        assert (kind.from_data(source, 2).low, kind.from_data(source).high) == (
            states.amin(0).tolist(),
            states.amax(0).tolist(),
        )
    assert kind.from_space(gym.make("CartPole-v1").observation_space, 2).high[1] == math.inf
    with pytest.raises(ValueError, match="high must hold numbers that are at least low"):
        kind(HIGH, LOW)


def test_a_grid_follows_the_gaussian_formula():
    unit, state = inside(9)
    expected = [
        torch.exp(-0.5 * ((unit * (points - 1) - torch.tensor(center)) / 0.6).square().sum(1))
        for points in (2, 4)
        for center in itertools.product(range(points), repeat=2)
    ]
    assert_close(RBFGrid(LOW, HIGH, [2, 4], overlap=0.6)(state), torch.stack(expected, 1))


@pytest.mark.parametrize("coupling", [1, None])
def test_fourier_has_each_frequency_once(coupling):
    (unit, state), basis = inside(9), Fourier(LOW, HIGH, 3, coupling=coupling)
    expected = [[a, b] for a in range(4) for b in range(4) if not (coupling and a and b)]
    assert sorted(basis.frequencies.tolist()) == expected
    assert_close(basis(state), torch.cos(math.pi * unit @ basis.frequencies.T))


def test_polynomials_match_scikit_learn():
    unit, state = inside(9)
    assert_close(Polynomial(LOW, HIGH, 4)(state).numpy(), PolynomialFeatures(4).fit_transform(2 * unit.numpy() - 1))


def test_random_features_approach_the_gaussian_kernel():
    state, width = torch.randn(6, 2, dtype=torch.float64), torch.tensor([0.7, 2.0])
    features = RandomFourier(2, 40_000, width)(state)
    kernel = torch.exp(-0.5 * torch.cdist(state / width, state / width) ** 2)
    assert_close(features @ features.T, kernel, rtol=0, atol=0.02)


@pytest.mark.parametrize("max_features", [1_000_000, 1000])
def test_tiles_are_shared_as_the_shifted_grids_say(max_features):
    (unit, state), basis = inside(300), TileCoding(LOW, HIGH, [30, 12], 4, max_features=max_features)
    shifts = torch.tensor([[0, 0], [1, 3], [2, 2], [3, 1]]) / 4
    cells = (unit[:, None] * torch.tensor([30, 12]) + shifts).floor()
    same, indices = (cells[:, None] == cells).all(3), basis.indices(state)
    shared = indices[:, None] == indices
    assert basis.out_features == min(4 * 31 * 13, max_features)
    assert (indices.diff() > 0).all()
    assert torch.equal(basis(state).to_dense().nonzero()[:, 1], indices.flatten())
    assert shared[same].all()
    assert shared[~same].double().mean() <= (2 / 250 if basis.hashed else 0)


def test_hashing_spreads_a_huge_space_like_a_random_function():
    basis = TileCoding([0] * 12, [1] * 12, 10, 64)
    used = len(basis.indices(torch.rand(10_000, 12)).unique())
    assert used == pytest.approx(1e6 * (1 - math.exp(-0.64)), rel=0.01)


def test_tables_and_concatenation():
    assert OneHot([2, 3])([[0, 2], [1, 0.1], [5, -4]]).argmax(1).tolist() == [2, 3, 3]
    assert Concat([Constant(2), RawState(2)])([5, 6]).tolist() == [1, 5, 6]
    assert Concat([Lookup([[7], [8]]), RawState(2)], split=True)([1, 5, 6]).tolist() == [8, 5, 6]
    with pytest.raises(ValueError, match="same in_features"):
        Concat([Constant(2), RawState(3)])


@pytest.mark.parametrize("kind", [RBFGrid, Fourier, Polynomial])
def test_an_oversized_basis_is_refused(kind):
    with pytest.raises(ValueError, match="limit is 1,000,000"):
        kind([0] * 400, [1] * 400, 9)
