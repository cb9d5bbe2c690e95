"""What every feature layer must do, and an adaptive one again after it has grown and after it has been pruned."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from torchvfa import nn as layers

LOW, HIGH = [-2.0, -2.0], [2.0, 2.0]


class Dense(torch.nn.Module):
    def forward(self, x):
        return x.to_dense()


def adaptive(stage, **options):
    layer = layers.AdaptiveRBF(2, 6, **options)
    if stage != "empty":
        layer.grow(torch.randn(6 if stage == "full" else 4, 2), [[0.8, 1.5]])
    if stage == "pruned":
        layer.prune([0, 2])
    return layer


GAUSSIAN = {
    "RBF": lambda: layers.RBF(torch.randn(5, 2), 0.5 + torch.rand(5, 2)),
    "RBF, normalised and periodic": lambda: layers.RBF(torch.randn(5, 2), 1.0, periods=[3.0, None], normalize=True),
    "RBF, remote": lambda: layers.RBF(torch.randn(4, 2) + torch.tensor([[0], [0], [1e5], [1e5]]), 1.0),
    **{
        f"AdaptiveRBF, {stage}{', normalised' * normalize}": lambda s=stage, n=normalize: adaptive(s, normalize=n)
        for stage in ("empty", "grown", "pruned", "full")
        for normalize in (False, True)
    },
}
FIXED = {
    "RBFGrid": lambda: layers.RBFGrid(LOW, [2.0, float("inf")], [2, 3]),
    "Fourier": lambda: layers.Fourier(LOW, HIGH, 2),
    "RandomFourier": lambda: layers.RandomFourier(2, 5),
    "Polynomial": lambda: layers.Polynomial(LOW, HIGH, 3),
    "Concat": lambda: layers.Concat([layers.Constant(2), layers.RawState(2), adaptive("pruned")]),
    "tables": lambda: layers.Concat([layers.OneHot(2), layers.Lookup(torch.randn(3, 2))], split=True),
    "Multilinear": lambda: layers.Multilinear(LOW, HIGH, 3),
}
# Their search for neighbours is laid out for one batch size.
SCATTERED = {
    "Shepard": lambda: layers.Shepard(torch.randn(9, 2), neighbors=3),
    "NearestNeighbor": lambda: layers.NearestNeighbor(torch.randn(9, 2)),
}
# torch can neither trace nor vmap a sparse tensor.
SPARSE = {"TileCoding": lambda: torch.nn.Sequential(layers.TileCoding(LOW, HIGH, 2, 2), Dense())}
LAYERS = GAUSSIAN | FIXED | SCATTERED | SPARSE

traceable = pytest.mark.parametrize("make", GAUSSIAN | FIXED | SCATTERED, indirect=True)


@pytest.fixture(params=LAYERS)
def make(request):
    return LAYERS[request.param]


@pytest.fixture
def layer(make):
    return make()


def states(*batch, dtype=torch.float32):
    return 3.6 * torch.rand(*batch, 2, dtype=dtype) - 1.8


@pytest.mark.parametrize("batch", [(), (1,), (3, 4), (2, 1, 700), (0,), (3, 0)])
def test_any_batch_shape_gives_the_rows_that_a_matrix_gives(layer, batch):
    x, width = states(*batch), layer(states(1)).shape[1]
    assert layer(x).shape == (*batch, width)
    assert_close(layer(x).reshape(-1, width)[:3], layer(x.reshape(-1, 2)[:3]))


def test_float32_and_float64_agree(layer):
    x = states(50)
    single, double = layer(x), copy.deepcopy(layer).double()(x.double())
    assert single.dtype == (torch.float64 if isinstance(layer, layers.Interpolator) else torch.float32)
    assert double.dtype == torch.float64
    assert_close(single.float(), double.float())


def test_bfloat16_autocast_loses_nothing(layer):
    x = states(1000)
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(x)
    assert_close(output, layer(x))


@pytest.mark.parametrize("n", [3, 2500])
def test_gradcheck(layer, n):
    parameters, rest = dict(layer.double().named_parameters()), states(n - 3, dtype=torch.float64)

    def outputs(x, *values):
        return torch.func.functional_call(layer, dict(zip(parameters, values, strict=True)), torch.cat([x, rest]))[:3]

    inputs = states(3, dtype=torch.float64).requires_grad_(), *parameters.values()
    assert torch.autograd.gradcheck(outputs, inputs, fast_mode=True)


def test_a_state_dict_loads_into_a_fresh_layer(make):
    layer, fresh, x = make(), make(), states(9)
    if isinstance(fresh, layers.AdaptiveRBF):
        fresh.prune(fresh.slots)
    fresh.load_state_dict(layer.state_dict())
    assert torch.equal(fresh(x), layer(x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_equal_and_independent(layer, clone):
    x = states(9)
    expected, twin = layer(x), clone(layer)
    for tensor in layer.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            tensor.zero_()
    assert torch.equal(twin(x), expected)


def compiled(layer, backend):
    """The compiled layer, and a list that gains an entry with each compilation."""
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True, backend=counting), graphs


@traceable
def test_it_compiles_to_one_graph(layer):
    x, (fast, graphs) = states(9), compiled(layer, "eager")
    assert_close(fast(x), layer(x))
    assert len(graphs) == 1


@pytest.mark.parametrize("normalize", [False, True])
def test_growing_and_pruning_do_not_recompile(normalize):
    layer, x = adaptive("empty", normalize=normalize), states(9).requires_grad_()
    (fast, graphs), upstream = compiled(layer, "aot_eager"), torch.randn(9, 6)
    for change in (1, 2, -1, 4, -6, 0):
        found, wanted = ([y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream)] for y in (fast(x), layer(x)))
        assert_close(found, wanted)
        layer.grow(torch.randn(change, 2), 1.0) if change >= 0 else layer.prune(layer.slots[:-change])
    assert len(graphs) == 1


@pytest.mark.parametrize("make", GAUSSIAN | FIXED, indirect=True)
def test_it_exports_for_any_batch_size(layer):
    exported, x = torch.export.export(layer, (states(9),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)), states(20)
    assert_close(exported.module()(x), layer(x))


@pytest.mark.parametrize("make", SCATTERED, indirect=True)
def test_it_exports_for_one_batch_size(layer):
    x = states(9)
    assert_close(torch.export.export(layer, (states(9),)).module()(x), layer(x))


def test_an_exported_layer_takes_a_grown_state():
    exported, grown, x = torch.export.export(adaptive("empty"), (states(9),)).module(), adaptive("pruned"), states(9)
    exported.load_state_dict(grown.state_dict())
    assert_close(exported(x), grown(x))


@pytest.mark.parametrize("rows", [2, 2500])
@traceable
def test_vmap(layer, rows):
    x = states(3, rows)
    assert_close(torch.vmap(layer)(x), layer(x))


@pytest.mark.parametrize("n", [2, 3000])
def test_it_gives_the_same_features_on_another_device(layer, n, device):
    x = states(n)
    expected, found = layer(x), layer.to(device)(x.to(device))
    assert found.device.type == device.type
    assert_close(found.cpu(), expected)


@pytest.mark.parametrize("copies", [1, 500])
@pytest.mark.parametrize("distance", [0, 1e3, 1e15])
@pytest.mark.parametrize("name", GAUSSIAN)
def test_gradients_are_finite_at_the_centres_and_far_from_them(name, distance, copies):
    layer = GAUSSIAN[name]()
    x = (layer.centers.detach().repeat(copies, 1) + distance).requires_grad_()
    output = layer(x)
    gradients = torch.autograd.grad(output, [x, *layer.parameters()], torch.randn_like(output))
    assert all(tensor.isfinite().all() for tensor in (output, *gradients))
