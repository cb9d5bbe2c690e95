"""Time the kernel methods against scikit-learn, GPyTorch and their own bare matrix products.

python scripts/benchmark_kernels.py exact | sparse | million | million-model
"""

import argparse
import resource
import time
from collections.abc import Callable

import torch
from timing import print_table, race
from torch import Tensor

from torchvfa import Transitions
from torchvfa.functional import discounted_sums
from torchvfa.methods import GPTD, KernelModel
from torchvfa.methods.kernel.base import CHUNK_ROWS
from torchvfa.nn import GaussianKernel

GAMMA, NOISE, LENGTH = 0.9, 0.1, 20
Predictor = Callable[[Tensor], Tensor]


def episodes(n: int, d: int, seed: int) -> tuple[Transitions, Tensor]:
    """Terminating walks with a standard normal state, and their returns."""
    generator = torch.Generator().manual_seed(seed)
    path = torch.randn(n // LENGTH, LENGTH + 1, d, generator=generator, dtype=torch.float64)
    for t in range(LENGTH):
        path[:, t + 1] = 0.9 * path[:, t] + 0.19**0.5 * path[:, t + 1]
    state, next_state = path[:, :-1].flatten(0, 1), path[:, 1:].flatten(0, 1)
    reward, terminated = 0.1 * (state[:, 0].sin() + state[:, -1].cos()), torch.arange(n) % LENGTH == LENGTH - 1
    data = Transitions(state=state, next_state=next_state, reward=reward, terminated=terminated)
    return data, discounted_sums(reward, data.discount(GAMMA))


def ours(data: Transitions, width: float) -> Predictor:
    method = GPTD(GaussianKernel(width), gamma=GAMMA, noise=NOISE)
    method.fit(data)
    return method


def scikit_learn(state: Tensor, returns: Tensor, width: float) -> Predictor:
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    fitted = GaussianProcessRegressor(kernels.RBF(width), alpha=NOISE, optimizer=None).fit(state, returns)
    return lambda at: torch.from_numpy(fitted.predict(at))


def gpytorch_exact(state: Tensor, returns: Tensor, width: float, tolerance: float) -> Predictor:
    import gpytorch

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
        seconds, means = contest(n, d, width, 1e-6, 4)
        gaps = [float((means[name] - means["scikit-learn"]).abs().max()) for name in ("torchvfa", "GPyTorch")]
        return [n, d, width, *seconds.values(), seconds["scikit-learn"] / seconds["torchvfa"], *gaps]

    header = ["rows", "d", "width", "torchvfa s", "scikit-learn s", "GPyTorch s", "speed-up", "gap", "GPyTorch's gap"]
    cases = [(4000, 2, 0.5), (4000, 4, 1.0), (4000, 10, 2.0), (1000, 2, 0.5), (200, 2, 0.5)]
    print_table(header, (row(*case) for case in cases))


def sparse() -> None:
    seconds, means = contest(20_000, 2, 0.5, 0.01, 3)
    returns = episodes(2000, 2, 1)[1]
    rows = [[name, seconds[name], f"{(means[name] - returns).square().mean().sqrt():.5f}"] for name in seconds]
    print_table(["20,000 rows", "seconds", "held-out RMS error"], rows)


def million(method: GPTD | KernelModel, products: int, n: int = 1_000_000) -> None:
    data, start = episodes(n, 6, 0)[0], time.perf_counter()
    centers = int(method.fit(data)["basis/n_active"])
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    features = torch.rand(CHUNK_ROWS, centers, dtype=torch.float64)
    total, repeats = features.mT @ features, 25
    batch = race({"bare": lambda: [total.addmm_(features.mT, features) for _ in range(repeats)]}, rounds=3)["bare"]
    bare = batch / repeats * products * n / CHUNK_ROWS
    header = ["method", "centres", "seconds", "bare products s", "ratio", "peak GB"]
    print_table(header, [[type(method).__name__, centers, seconds, bare, seconds / bare, peak]])


if __name__ == "__main__":
    kernel = GaussianKernel(1.5)
    sections = {
        "exact": exact,
        "sparse": sparse,
        "million": lambda: million(GPTD(kernel, gamma=GAMMA, noise=NOISE), 1),
        "million-model": lambda: million(
            KernelModel(kernel, gamma=GAMMA, reward_noise=NOISE, transition_noise=NOISE), 2
        ),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=sections)
    torch.set_num_threads(2)
    sections[parser.parse_args().section]()
