"""Forward plus backward through the RBF layers, against the usual broadcast layer and the bare matrix products."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from scripts.benchmarks.timing import print_table, race
from torchvfa.nn import RBF, AdaptiveRBF


class BroadcastRBF(nn.Module):
    """The usual layer, which forms a batch × units × inputs tensor. One width a unit is its fastest form."""

    def __init__(self, centers: Tensor, widths: Tensor) -> None:
        super().__init__()
        self.centers, self.widths = nn.Parameter(centers.clone()), nn.Parameter(widths.clone())

    def forward(self, x: Tensor) -> Tensor:
        return torch.exp(-0.5 * (x[:, None] - self.centers).square().sum(-1) / self.widths.square())


def training_pass(layer: nn.Module, x: Tensor) -> Callable[[], object]:
    """Gradients in the inputs and in every parameter."""
    upstream = torch.randn_like(layer(x))
    return lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], upstream)


def adaptive(centers: Tensor, widths: Tensor, capacity: int) -> AdaptiveRBF:
    layer = AdaptiveRBF(centers.shape[1], capacity)
    layer.grow(centers, widths)
    return layer


def against_broadcast(batch: int, inputs: int, units: int) -> list[object]:
    x = torch.randn(batch, inputs, requires_grad=True)
    centers, widths = torch.randn(units, inputs), (0.5 + torch.rand(units)) * (inputs / 8) ** 0.5
    powers = torch.randn(batch, 2 * inputs, dtype=torch.float64)
    coefficients = torch.randn(2 * inputs, units, dtype=torch.float64)
    upstream = torch.randn(batch, units, dtype=torch.float64)
    seconds = race(
        {
            "broadcast": training_pass(BroadcastRBF(centers, widths), x),
            "fixed": training_pass(RBF(centers, widths), x),
            "adaptive": training_pass(adaptive(centers, widths, units), x),
            "products": lambda: (powers @ coefficients, upstream @ coefficients.mT, powers.mT @ upstream),
        },
        rounds=40,
        budget=3.0,
    )
    speed_up = seconds["broadcast"] / max(seconds["fixed"], seconds["adaptive"])
    return [f"{batch} × {inputs} × {units}", *(1e3 * time for time in seconds.values()), f"{speed_up:.1f}×"]


def by_capacity(units: int) -> list[object]:
    x, centers = torch.randn(256, 8, requires_grad=True), torch.randn(units, 8)
    rivals = {str(size): training_pass(adaptive(centers, torch.ones(units), size), x) for size in (1024, 4096)}
    return [units, *(1e3 * time for time in race(rivals, rounds=40).values())]


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print_table(
        ["batch × inputs × units", "broadcast, ms", "RBF, ms", "AdaptiveRBF, ms", "products alone, ms", "speed-up"],
        (against_broadcast(*size) for size in [(256, 8, 1024), (32, 2, 64), (128, 6, 256), (512, 32, 512)]),
    )
    print()
    print_table(["active units", "capacity 1,024, ms", "capacity 4,096, ms"], map(by_capacity, (16, 64, 256, 1000)))
