"""Time the kernel methods against scikit-learn and GPyTorch.

python -m scripts.benchmarks.kernels exact | tuned | sparse
"""

import argparse
from collections.abc import Callable
from functools import partial

import gpytorch
import torch
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from torch import Tensor

from scripts.benchmarks.kernel_walks import GAMMA, NOISE, episodes
from scripts.benchmarks.timing import print_table, race
from torchvfa import Transitions
from torchvfa.linalg import root_mean_square
from torchvfa.methods import GPTD, KernelModel
from torchvfa.nn import GaussianKernel

Predictor = Callable[[Tensor], Tensor]


def ours(data: Transitions, width: float) -> Predictor:
    method = GPTD(GaussianKernel(width), gamma=GAMMA, noise=NOISE)
    method.fit(data)
    return method


def scikit_learn(state: Tensor, returns: Tensor, width: float) -> Predictor:
    fitted = GaussianProcessRegressor(kernels.RBF(width), alpha=NOISE, optimizer=None).fit(state, returns)
    return lambda at: torch.from_numpy(fitted.predict(at))


def gpytorch_exact(state: Tensor, returns: Tensor, width: float, tolerance: float) -> Predictor:
    class Model(gpytorch.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(state, returns, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = gpytorch.kernels.RBFKernel()

        def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    model = Model().double().eval()
    model.kernel.lengthscale, model.likelihood.noise = returns.new_tensor(width), returns.new_tensor(NOISE)

    def predict(at: Tensor) -> Tensor:
        settings = gpytorch.settings
        with torch.no_grad(), settings.skip_posterior_variances(), settings.eval_cg_tolerance(tolerance):
            return model(at).mean

    predict(state[:1] + 1)  # GPyTorch solves at its first prediction
    return predict


def contest(n: int, d: int, width: float, tolerance: float, rounds: int) -> tuple[dict[str, float], dict[str, Tensor]]:
    """Each rival's seconds to fit, and its predictions at held-out states."""
    (data, returns), held = episodes(n, d, 0), episodes(2000, d, 1)[0].state
    fitted: dict[str, Predictor] = {}
    rivals = {
        "torchvfa": lambda: fitted.update({"torchvfa": ours(data, width)}),
        "scikit-learn": lambda: fitted.update({"scikit-learn": scikit_learn(data.state, returns, width)}),
        "GPyTorch": lambda: fitted.update({"GPyTorch": gpytorch_exact(data.state, returns, width, tolerance)}),
    }
    seconds = race(rivals, rounds=rounds, budget=2)
    return seconds, {name: predict(held) for name, predict in fitted.items()}


def exact() -> None:
    def row(n: int, d: int, width: float) -> list[object]:
        seconds, means = contest(n, d, width, 1e-4, 5)
        gaps = [float((means[name] - means["scikit-learn"]).abs().max()) for name in ("torchvfa", "GPyTorch")]
        return [n, d, width, *seconds.values(), seconds["scikit-learn"] / seconds["torchvfa"], *gaps]

    header = [
        "transitions",
        "d",
        "width",
        "torchvfa s",
        "scikit-learn s",
        "GPyTorch s",
        "speed-up",
        "gap",
        "GPyTorch's gap",
    ]
    cases = [(4000, 2, 0.5), (4000, 4, 1.0), (4000, 10, 2.0), (1000, 2, 0.5), (200, 2, 0.5)]
    print_table(header, (row(*case) for case in cases))


def tuned() -> None:
    def row(n: int, d: int) -> list[object]:
        (data, returns), (held, truth) = episodes(n, d, 0), episodes(2000, d, 1)
        method, model = GPTD(gamma=GAMMA), KernelModel(gamma=GAMMA)
        kernel = kernels.ConstantKernel() * kernels.RBF([1.0] * d) + kernels.WhiteKernel()
        peer = GaussianProcessRegressor(kernel, normalize_y=True)
        rivals = {"GPTD": partial(method.fit, data), "KernelModel": partial(model.fit, data)}
        if n <= 1000:
            rivals["scikit-learn"] = partial(peer.fit, data.state, returns)
        seconds, cells = race(rivals, rounds=3, budget=1), []
        for name, predict in zip(seconds, (method, model, peer.predict), strict=False):
            cells += [seconds[name], root_mean_square(torch.as_tensor(predict(held.state)) - truth)]
        return [n, d, *cells, *[""] * (6 - len(cells))]

    header = ["transitions", "d", "GPTD s", "error", "KernelModel s", "error", "scikit-learn s", "error"]
    print_table(header, (row(*case) for case in [(200, 2), (1000, 4), (4000, 4), (40_000, 4)]))


def sparse() -> None:
    seconds, means = contest(20_000, 2, 0.5, 0.01, 3)
    returns = episodes(2000, 2, 1)[1]
    rows = [[name, seconds[name], f"{(means[name] - returns).square().mean().sqrt():.5f}"] for name in seconds]
    print_table(["20,000 transitions", "seconds", "held-out RMS error"], rows)


if __name__ == "__main__":
    sections = {"exact": exact, "tuned": tuned, "sparse": sparse}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=sections)
    sections[parser.parse_args().section]()
