"""What can be checked of a GPU's needs without one."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.solvers.problems import binary, dense, gaussian, off_policy
from torchvfa.solvers import System, complementary, homotopy, lcp, omp


class Transfers(TorchFunctionMode):
    """Counts the calls that make the host wait for a GPU: reads, uploads, and results whose size depends on data."""

    NAMES = "item tolist __bool__ __int__ __float__ __index__ cpu nonzero unique tensor new_tensor".split()  # noqa: SIM905
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.NAMES
        if function.__name__ in ("__getitem__", "__setitem__"):
            keys = args[1] if isinstance(args[1], tuple) else args[1:2]
            self.count += any(isinstance(key, list) or getattr(key, "dtype", None) == torch.bool for key in keys)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["regression", "td", "matrix"])
@pytest.mark.parametrize(
    "solver",
    [lambda system, size: homotopy(system, 0, max_features=size), lambda system, size: omp(system, max_features=size)],
)
def test_a_step_waits_for_the_device_once(kind, solver):
    X, y = gaussian(0, 200, 180)
    system = {
        "regression": System.regression(X, y),
        "td": System.td(X, X.roll(1, 0), y, 0.9),
        "matrix": System(*dense(X, y)),
    }[kind]
    solver(system, 1)
    with Transfers() as short:
        few = solver(system, 10).steps
    with Transfers() as long:
        many = solver(system, 150).steps
    assert many - few >= 140
    assert 0 < long.count - short.count <= many - few


@pytest.mark.parametrize("layout", [torch.Tensor.to_dense, torch.Tensor.to_sparse])
def test_every_tensor_takes_its_device_from_the_inputs(layout, either_route):
    X, y = binary(0, 40, 150)
    features, reward, next_features, discount = off_policy(0)
    factors, ceiling = (torch.arange(150) > 0).double(), torch.full((150,), 0.1)
    X, M = layout(X), features.T @ features

    def answers():
        regression, td = System.regression(X, y), System.td(layout(features), next_features, reward, discount)
        path, pursuit = homotopy(regression, 0.01, factors=factors, ridge=1e-3), omp(regression, forced=[3])
        return [
            path.at(0.05),
            pursuit.at(4),
            complementary(regression, 0.02, start=path.x).x,
            homotopy(regression, 0.01, retire_at=ceiling, stop=lambda *_: None).x,
            complementary(td, 0.01).x,
            omp(td).x,
            lcp(M, M[0] - 5).x,
        ]

    expected = answers()
    with torch.device("meta"):
        found = answers()
    assert all(map(torch.equal, found, expected))
