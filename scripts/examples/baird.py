"""Draw TD(0) diverging on Baird's star as the stability report predicts, while other methods converge.

python scripts/examples/baird.py [--output PICTURE]
"""

import argparse

import torch
from matplotlib.figure import Figure

from torchvfa import Transitions, collect
from torchvfa.envs import BairdFeatures, BairdStar
from torchvfa.methods import GTD2, TD, TDC, DivergenceError, InterpolatedQ, Method, td_stability

STEPS, STRIDE = 100_000, 250
TD_STEPS = {0.99: 0.001, 0.9: 0.002}  # TD's step size for each discount
STATES = BairdStar().model.states


def follow(method: Method, data: Transitions) -> torch.Tensor:
    """The seven states' values after every `STRIDE` steps, until the data end or the method reports divergence."""
    history = []
    try:
        for first in range(0, len(data), STRIDE):
            method.update(data[first : first + STRIDE], BairdStar.target_policy)
            history.append(method(STATES).view(7, -1)[:, -1])  # for Q, the target policy's action
    except DivergenceError as error:
        print(error)
    return torch.stack(history)


def main(output: str) -> None:
    data = collect("torchvfa/BairdStar-v0", BairdStar.behavior_policy, steps=STEPS, seed=0)
    features, start = BairdFeatures(), torch.tensor(BairdStar.initial_weights, dtype=torch.float64)
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (gamma, step_size) in zip(figure.subplots(1, 2, sharey=True), TD_STEPS.items(), strict=True):
        options = {"gamma": gamma, "initial_weights": start}
        methods = {
            "TD(0)": TD(features, step_size=step_size, **options),
            "TDC": TDC(features, **options),
            "GTD2": GTD2(features, **options),
            "InterpolatedQ": InterpolatedQ(gamma=gamma, initial_value=12.0),
        }
        curves = {name: follow(method, data) for name, method in methods.items()}
        report = td_stability(features, data, BairdStar.target_policy, gamma=gamma)
        print(report)
        stride = torch.linalg.matrix_power(torch.eye(8) - step_size * report.matrix, STRIDE)
        powers = range(1, len(curves["TD(0)"]) + 1)
        curves["TD(0), predicted"] = torch.stack([features(STATES) @ stride.matrix_power(n) @ start for n in powers])
        for name, values in curves.items():
            errors, steps = values.square().mean(1).sqrt(), STRIDE * torch.arange(1, len(values) + 1)
            bellman = (gamma * values[-1, 6] - values[-1]).square().mean().sqrt()
            axes.semilogy(steps.numpy(), errors.numpy(), "k:" if "predicted" in name else "-", label=name)
            print(f"γ = {gamma}, {name}, {steps[-1]:,} steps: value error {errors[-1]:.3g}, TD error {bellman:.3g}")
        axes.set(title=f"γ = {gamma}", xlabel="steps")
    figure.axes[0].set_ylabel("root mean square value error")
    figure.axes[0].legend()
    figure.savefig(output, dpi=90)
    print(f"Wrote {output}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="baird.png", help="the picture to write")
    main(parser.parse_args().output)
