import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from torchvfa.nn import RBF, AdaptiveRBF
from torchvfa.nn.gaussians import Gaussians

# A tiny batch is evaluated from differences, and a larger one by a matrix product.
both_routes = pytest.mark.parametrize("n", [5, 3000])


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def exponents(x, centers, widths):
    return -0.5 * ((x.double()[:, None] - centers.double()) / widths.double()).square().sum(2)


def adaptive(centers, widths, spare=3, **options):
    layer = AdaptiveRBF(centers.shape[1], len(centers) + spare, **options).to(centers.dtype)
    layer.grow(centers, widths)
    return layer


@both_routes
@pytest.mark.parametrize("shape", [(), (7,), (1, 3), (7, 3)])
def test_values_and_gradients_equal_the_closed_form(shape, n):
    x, centers, widths = randn(n, 3).requires_grad_(), randn(7, 3).requires_grad_(), 0.5 + randn(shape).abs()
    layer, upstream = RBF(centers, widths), randn(n, 7)
    inverse = (1 / (widths[:, None] if shape == (7,) else widths)).expand(7, 3).clone().requires_grad_()
    expected = exponents(x, centers, 1 / inverse).exp()
    assert_close(layer(x), expected, rtol=1e-11, atol=1e-100)
    assert_close(
        torch.autograd.grad(layer(x), [x, layer.centers, layer.inverse_widths], upstream),
        torch.autograd.grad(expected, [x, centers, inverse], upstream),
    )


def test_the_curvature_at_a_centre_is_right():
    layer = RBF(randn(3000, 3), 0.5)
    hessian = torch.autograd.functional.hessian(lambda x: layer(x)[0], layer.centers[0].detach())
    assert_close(hessian, -4 * torch.eye(3, dtype=torch.float64))


@both_routes
def test_an_infinite_width_ignores_its_coordinate(n):
    x, centers = randn(n, 2) * torch.tensor([1, 1e9]), randn(4, 2)
    assert_close(RBF(centers, [[0.7, math.inf]])(x), RBF(centers[:, :1], 0.7)(x[:, :1]))


@both_routes
def test_distance_along_a_periodic_coordinate_is_the_chord(n):
    x, centers = 4 * randn(n, 2), randn(4, 2)
    layer, offsets = RBF(centers, [[0.5, 2.0]], periods=[3.0, None]), x[:, None] - centers
    chord = 3 / math.pi * (math.pi * offsets[..., 0] / 3).sin()
    assert_close(layer(x), (-0.5 * ((chord / 0.5) ** 2 + (offsets[..., 1] / 2) ** 2)).exp())
    assert_close(layer(x + torch.tensor([-6.0, 0])), layer(x))


@both_routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("distance", [1, 1e4])
def test_normalised_outputs_are_the_softmax_even_where_every_unit_underflows(distance, dtype, n):
    x, centers = distance * randn(n, 2).to(dtype), randn(5, 2).to(dtype)
    expected = exponents(x, centers, torch.tensor(0.5)).softmax(1).to(dtype)
    assert_close(RBF(centers, 0.5, normalize=True)(x), expected)
    assert_close(adaptive(centers, 0.5, normalize=True)(x), torch.nn.functional.pad(expected, (0, 3)))


@pytest.mark.parametrize("normalize", [False, True])
def test_an_empty_layer_gives_zeros_and_zero_gradients(normalize):
    layer, x = AdaptiveRBF(2, 4, normalize=normalize), torch.randn(5, 2, requires_grad=True)
    assert_close(layer(x), torch.zeros(5, 4))
    assert not any(gradient.any() for gradient in torch.autograd.grad(layer(x).sum(), [x, *layer.parameters()]))


@both_routes
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("places", "width"),
    [([1e3], 0.1), ([1e6], 1.0), ([-1e3, 1e3], 1.0), ([-1e3, 1e3], 1e-3), ([0, 1e6, -3e6], 0.25), ([0, 1e3], 1e-20)],
)
def test_float32_is_exact_far_from_the_origin_and_between_distant_clusters(places, width, normalize, n):
    def near(count):
        return (torch.tensor(places)[torch.arange(count) % len(places), None] + width * randn(count, 2)).float()

    x, layer = near(n).requires_grad_(), RBF(near(12), width, normalize=normalize)
    logarithms = exponents(x, layer.centers, 1 / layer.inverse_widths.double())
    expected, upstream = logarithms.softmax(1) if normalize else logarithms.exp(), torch.randn(n, 12)
    assert expected.amax(1).median() > 0.1
    assert_close(layer(x), expected.float(), rtol=0, atol=3e-7)
    found, wanted = (torch.autograd.grad(output, x, upstream)[0] * width for output in (layer(x), expected))
    assert_close(found, wanted, rtol=0, atol=1e-5)


def test_a_prepared_set_of_units_is_not_moved_by_later_changes():
    centers, x = randn(4, 2), randn(3, 2)
    gaussians, expected = Gaussians(centers, torch.ones(())), exponents(x, centers, torch.ones(())).exp()
    centers += 1
    assert_close(gaussians(x), expected)


def test_units_keep_their_slots_and_free_slots_are_reused():
    centers, x = randn(5, 2), randn(6, 2)
    layer = adaptive(centers[:4], 1.0, spare=1)
    layer.prune([1, 3])
    assert layer.grow(centers[4], 1.0).tolist() == [1]
    assert layer.n_active == 3
    assert_close(layer(x), torch.nn.functional.pad(RBF(centers[[0, 4, 2]], 1.0)(x), (0, 2)))
    layer.prune(np.array([True, False, False, False, False]))
    assert layer.slots.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: layer.grow(randn(4, 2), 1.0), "only 3 slots"),
        (lambda layer: layer.grow(randn(1, 3), 1.0), r"centers must have shape \(n, 2\)"),
        (lambda layer: layer.grow([[0, math.nan]], 1.0), "centers must hold finite"),
        (lambda layer: layer.grow(randn(1, 2), 0), "widths must hold positive"),
        (lambda layer: layer.grow(randn(1, 2), math.nan), "widths must hold positive"),
        (lambda layer: layer.grow(randn(1, 2), [1, 2, 3]), "widths must be a float or have shape"),
        (lambda layer: layer.prune([0, 3]), "active slots"),
        (lambda layer: layer.prune([-1]), "slots must hold whole numbers from 0 to 4"),
        (lambda layer: layer.prune(torch.ones(2, dtype=torch.bool)), "as a mask"),
        (lambda layer: layer(randn(4, 3)), r"input must have shape \(\.\.\., 2\)"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, message):
    layer = adaptive(randn(2, 2), 1.0)
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        change(layer)
    assert_close(dict(layer.state_dict()), before)


def test_a_list_of_booleans_is_a_mask():
    layer = adaptive(randn(3, 2), 1.0, spare=0)
    layer.prune([False, False, True])
    assert layer.slots.tolist() == [0, 1]


class LargestTensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        self.entries = max(self.entries, output.numel() if isinstance(output, torch.Tensor) else 0)
        return output


@pytest.mark.parametrize("spread", [1, 1e6])
def test_no_tensor_is_as_large_as_batch_by_units_by_inputs(spread):
    layer, x = RBF(spread * torch.randn(128, 8), 1.0), torch.randn(64, 8, requires_grad=True)
    with LargestTensor() as largest:
        layer(x).sum().backward()
    assert largest.entries == 64 * 128


def test_arithmetic_follows_the_active_units_and_not_the_capacity():
    def operations(units, spare):
        layer = adaptive(torch.randn(units, 8), 1.0, spare)
        with FlopCounterMode(display=False) as counter:
            layer(torch.randn(256, 8)).sum().backward()
        return counter.get_total_flops()

    assert 0 < operations(16, 1) == operations(16, 4000) == operations(64, 1) / 4


@pytest.mark.parametrize("normalize", [False, True])
def test_an_ensemble_with_different_units_runs_under_vmap(normalize):
    members, x = [adaptive(randn(k, 2), 1.0, 5 - k, normalize=normalize) for k in (0, 2, 5)], randn(1000, 2)
    outputs = torch.vmap(lambda state: torch.func.functional_call(members[0], state, x))
    assert_close(outputs(torch.func.stack_module_state(members)), torch.stack([member(x) for member in members]))


@pytest.mark.parametrize("precision", ["highest", "medium"])
@pytest.mark.parametrize("outlier", [0.0, 1e3, 1e30])
@pytest.mark.parametrize("spread", [1.0, 2.5, 40.0])
def test_large_float32_batches_keep_their_values_and_gradients(spread, outlier, precision):
    centers, widths = 1e3 + spread * torch.randn(300, 3), 1 + torch.rand(300, 3)
    widths[0, 0] = math.inf
    x = centers + torch.randn(300, 3)
    x[0, 0] += outlier
    x, upstream, layer = x.requires_grad_(), torch.randn(300, 300), RBF(centers, widths)
    inputs = [x, layer.centers]
    torch.set_float32_matmul_precision(precision)
    try:
        output = layer(x)
        gradients = torch.autograd.grad(output, inputs, upstream)
    finally:
        torch.set_float32_matmul_precision("highest")
    exact = exponents(x, layer.centers, widths).exp()
    assert_close(output, exact.float(), rtol=0, atol=3e-7)
    assert_close(gradients, torch.autograd.grad(exact, inputs, upstream.double()), rtol=0, atol=2e-4)
