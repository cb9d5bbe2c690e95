"""Draw a sparse RBF regression at four points of its regularisation path.

python scripts/examples/sparse_rbf.py [PICTURE]
"""

import sys

import matplotlib.pyplot as plt
import torch
from torch import Tensor

from torchvfa.methods import SparseRBFRegressor


def chirp(x: Tensor) -> Tensor:
    return (x * (1 - x)).sqrt() * torch.sin(6.6 / (x + 0.15))


def main(picture: str = "sparse_rbf_path.png") -> None:
    torch.manual_seed(0)
    x, grid = torch.rand(400), torch.linspace(0, 1, 1000)
    y = chirp(x) + 0.05 * torch.randn(400)
    regressor = SparseRBFRegressor().fit(x, y)
    fits, chosen = regressor.path(grid), int(regressor.chosen)
    figure, panels = plt.subplots(1, 4, figsize=(13, 3), sharey=True, layout="constrained")
    for panel, knot in zip(panels, (chosen // 16, chosen // 6, chosen // 2, chosen), strict=True):
        centers, widths = (column[:, 0] for column in regressor.units(knot))
        panel.plot(x, y, ".", color="silver", markersize=3)
        panel.plot(grid, fits[:, knot])
        panel.errorbar(centers, 0.08 * widths.log10() - 0.6, xerr=widths, fmt="|", color="tab:orange")
        panel.set(title=f"penalty {regressor.penalties[knot]:.1e}: {len(centers)} units", xlim=(0, 1))
    figure.savefig(picture, dpi=75)
    print(
        f"Wrote {picture}. The error of the chosen fit is {(regressor(grid) - chirp(grid)).square().mean().sqrt():.3f}."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
