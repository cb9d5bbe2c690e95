"""Learn the centres and widths of RBF features by gradient descent through an L1-regularised TD solve.

python scripts/examples/learned_features.py

A point drifts to the right along a line, and is rewarded while it crosses a narrow zone. The weights are never trained.
Each step solves for the L1-TD fixed point on one set of transitions, and moves the features so that this solution has
a smaller TD error on another.
"""

import torch
from torch import Tensor

from torchvfa.nn import RBF
from torchvfa.solvers import System, complementary

GAMMA, SPEED, PENALTY = 0.9, 0.02, 1e-4


def reward(state: Tensor) -> Tensor:
    return (-(((state[:, 0] - 0.7) / 0.04) ** 2)).exp()


def true_values(state: Tensor) -> Tensor:
    return sum(GAMMA**step * reward(state + step * SPEED) for step in range(60))


def main(steps: int = 300) -> tuple[float, float]:
    """Returns the root mean squared error of the values, before and after."""
    torch.manual_seed(0)
    fitting, validation, test = torch.rand(3, 500, 1, dtype=torch.float64)
    features = RBF(torch.linspace(0, 1, 8, dtype=torch.float64)[:, None], 0.12)
    optimizer = torch.optim.Adam(
        [{"params": [features.centers], "lr": 0.003}, {"params": [features.inverse_widths], "lr": 0.2}]
    )
    weights, errors = None, []
    for step in range(steps + 1):
        system = System.td(features(fitting), features(fitting + SPEED), reward(fitting), GAMMA)
        weights = complementary(system, PENALTY, start=weights).x
        if step in (0, steps):
            errors.append(float((features(test) @ weights - true_values(test)).detach().square().mean().sqrt()))
            print(f"Step {step}: {int(weights.count_nonzero())} features, value error {errors[-1]:.3f}")
        td_errors = reward(validation) + (GAMMA * features(validation + SPEED) - features(validation)) @ weights
        optimizer.zero_grad()
        td_errors.square().mean().backward()
        optimizer.step()
    return errors[0], errors[1]


if __name__ == "__main__":
    main()
