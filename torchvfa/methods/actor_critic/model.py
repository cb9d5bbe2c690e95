"""The learned model of the environment, and simulation in it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchvfa.adapt.directional import Examples, refit, refit_classifier
from torchvfa.functional import Bounds
from torchvfa.linalg import least_squares
from torchvfa.nn.directional import DirectionalNetwork

_RIDGE, _FINAL_RIDGE = 3e-5, 1e-2  # dynamics are mostly free of noise, and final rewards are few
_STEPS, _ENDING_STEPS = 60, 20  # of Adam in a round
_ENDING_UNITS = 32  # a boundary is simpler than the dynamics, and has few examples
_REWARD_IMPORTANCE = 2.0  # an error in the reward counts as much as one twice its size in a state variable
_LEAST_SCALE = 0.03  # of an output's spread, so that one which is nearly linear cannot take all the units
_OUTLIER, _LEAST_WEIGHT = 2.0, 0.1  # Huber's threshold in median errors, and the least weight of a transition
_CLIP = 1.5  # in root mean square errors of a linear fit: near Huber's usual threshold for Gaussian noise
_MARGIN = 0.1  # of their range: how far beyond the recorded states a simulated one may go

Gradients = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Experience(NamedTuple):
    """Transitions in the agent's coordinates: points of its `Frame`, and actions in [−1, 1]."""

    points: Tensor
    action: Tensor
    reward: Tensor
    next_points: Tensor
    terminated: Tensor
    continues: Tensor
    weights: Tensor


class WorldModel(nn.Module):
    """Networks for the next state and the reward, for the chance of terminating, and for the reward of doing so."""

    def __init__(self, point_size: int, action_size: int) -> None:
        super().__init__()
        self.dynamics = DirectionalNetwork(2 * action_size + point_size, point_size + 1)
        self.ending = DirectionalNetwork(point_size, 1)
        self.final_reward = DirectionalNetwork(point_size, 1)

    def substitute(self, to_old: Tensor) -> None:
        """Keep the predictions as they were after a change of whitening."""
        dynamics, codes = self.dynamics, len(self.dynamics.linear) - len(to_old)
        dynamics.substitute(torch.block_diag(torch.eye(codes).to(to_old), to_old))
        self.ending.substitute(to_old)
        self.final_reward.substitute(to_old)
        dynamics.mix_outputs(torch.block_diag(torch.linalg.pinv(to_old[:-1, :-1]), torch.eye(2).to(to_old)))

    def fit(self, data: Experience, unmixing: Tensor, capacity: int, generator: torch.Generator) -> None:
        """One round of fitting. Errors are measured in the coordinates that ``unmixing`` maps points to."""
        unmixing, ended = torch.block_diag(unmixing, unmixing.new_ones(1, 1)), data.terminated
        inputs = _inputs(data.points, data.action)
        self.dynamics.mix_outputs(unmixing)
        predicted = self.dynamics.in_chunks(inputs)
        targets = _outcomes(data) @ unmixing.to(inputs)
        targets[ended, -1] = predicted[ended, -1].clamp(*_usual_rewards(data))  # a final reward has its own network
        targets = _winsorize(Examples(inputs, targets, data.weights), predicted if self.dynamics.n_active else None)
        plain = Examples(inputs, targets, data.weights)
        linear, linear_errors = _linear_fit(plain)
        scale, weights = _error_scale(targets, linear_errors), data.weights
        if self.dynamics.n_active:
            errors = ((targets - predicted) / scale).norm(dim=1)
            weights = weights * (_OUTLIER * errors.median() / errors).nan_to_num(1).clamp(_LEAST_WEIGHT, 1)
        examples = Examples(inputs, targets, weights)
        refit(self.dynamics, examples, generator, capacity=capacity, ridge=_RIDGE, steps=_STEPS, scale=scale)
        self._straighten_noise(plain, linear, linear_errors)
        self.dynamics.mix_outputs(torch.linalg.inv(unmixing))
        if ended.any():
            units = min(capacity, _ENDING_UNITS)
            for _ in range(1 if self.ending.n_active else 3):
                refit_classifier(self.ending, data.next_points, ended, generator, capacity=units, steps=_ENDING_STEPS)
            finals = Examples(data.next_points[ended], data.reward[ended, None], data.weights[ended])
            refit(self.final_reward, finals, generator, capacity=units, ridge=_FINAL_RIDGE, steps=_ENDING_STEPS)

    def _straighten_noise(self, examples: Examples, linear: Tensor, linear_errors: Tensor) -> None:
        """Make a state variable's dynamics linear if the units explain no more of it than they would of pure noise.

        Units that fit noise have spurious gradients, which the actor would follow.
        """
        network, (inputs, targets, weights) = self.dynamics, examples
        left = (weights / weights.sum()) @ (targets - network.in_chunks(inputs)).square()
        # Each unit has a weight for this output, and the outputs share the freedom of its direction.
        freedom = network.n_active * (1 + 2 * inputs.shape[1] / targets.shape[1])
        is_noise = (linear_errors.square() - left) * len(inputs) < freedom * left
        is_noise[-1] = False  # a rare reward is real, though it explains little variance
        network.weights = network.weights.masked_fill(is_noise, 0)
        network.linear = linear.where(is_noise, network.linear)


class Simulator:
    """A `WorldModel` that adds its own errors on recorded transitions, in their order, to what it predicts.

    The recorded actions therefore give the recorded trajectory exactly, noise included, and the model supplies only
    the effect of departing from them (Fröhlich et al., 2022).

    Attributes:
        state_error, reward_error: The shares that the model misses of the variance of the states' changes and of the
            rewards.
        following: The index of the recorded transition that comes after each.
    """

    def __init__(self, model: WorldModel, data: Experience) -> None:
        self.model = model
        self.can_end = bool(model.ending.linear.any())  # even if this sample has no termination
        errors = _outcomes(data) - model.dynamics.in_chunks(_inputs(data.points, data.action))
        errors[data.terminated, -1] = 0
        outcomes = _outcomes(data)[~data.terminated].double()
        missed = errors[~data.terminated].double().square().sum(0)
        total = (outcomes - outcomes.mean(0)).square().sum(0)
        self.state_error = float((missed[:-1].sum() / total[:-1].sum()).nan_to_num(0, 0))
        self.reward_error = float((missed[-1] / total[-1]).nan_to_num(0, 0))
        # Past the end of a recorded trajectory comes an extra transition, which has no error and follows itself.
        n, rows = len(errors), torch.arange(len(errors) + 1, device=errors.device)
        self._errors = torch.cat([errors, torch.zeros_like(errors[:1])])
        self.following = torch.cat([rows[1:].where(data.continues, n), rows[-1:]])
        low, high = data.next_points.aminmax(dim=0)
        self._point_range = low - _MARGIN * (high - low), high + _MARGIN * (high - low)
        self._reward_range = _usual_rewards(data)
        finals = data.reward[data.terminated]
        self._final_range = Bounds.of(finals) if len(finals) else Bounds(-math.inf, math.inf)

    def step(self, points: Tensor, action: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Gradients]:
        """The next points and the rewards, with the errors of the recorded transitions ``rows``.

        The third result is the backward pass: from gradients with respect to the next points and the rewards, to
        gradients with respect to the points and the action.
        """
        outputs, _, pull_back = self.model.dynamics.linearize(_inputs(points, action))
        outputs += self._errors[rows]

        def gradients(onward: Tensor, of_reward: Tensor) -> tuple[Tensor, Tensor]:
            m = action.shape[1]
            linear, square, of_points = pull_back(torch.cat([onward, of_reward], 1)).tensor_split([m, 2 * m], 1)
            return of_points + onward, 2 * linear + 4 * action * square

        next_points = (points + outputs[:, :-1]).clamp_(*self._point_range)
        return next_points, outputs[:, -1].clamp(*self._reward_range), gradients

    def endings(self, next_points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The ``(n,)`` chances of terminating on arrival, their gradients, and the rewards if so."""
        if not self.can_end:
            never = torch.zeros_like(next_points)
            return never[:, 0], never, never[:, 0]
        logits, _, pull_back = self.model.ending.linearize(next_points)
        chance, reward = logits.sigmoid(), self.model.final_reward(next_points)[:, 0].clamp(*self._final_range)
        return chance[:, 0], pull_back(chance * (1 - chance)), reward


def _inputs(points: Tensor, action: Tensor) -> Tensor:
    """The model's inputs, each of about unit size: the action, its squares (for action costs), and the point."""
    return torch.cat([2 * action, 2 * action.square() - 0.5, points], 1)


def _outcomes(data: Experience) -> Tensor:
    return torch.cat([data.next_points - data.points, data.reward[:, None]], 1)


def _usual_rewards(data: Experience) -> tuple[Tensor, Tensor]:
    """The range of the rewards of transitions that did not terminate."""
    low, high = (data.reward if data.terminated.all() else data.reward[~data.terminated]).aminmax()
    return low, high


def _winsorize(examples: Examples, predicted: Tensor | None) -> Tensor:
    """The targets, each clipped to a range around its prediction, or around a linear fit if there is none yet.

    Rare collisions would otherwise dominate the squared error, and hide the small effect that an action has at every
    step. Repeated over rounds, this is Huber's regression for each output separately. The range does not shrink as the
    model improves, so newly visited states are still learned quickly.
    """
    linear, errors = _linear_fit(examples)
    center = examples.points @ linear if predicted is None else predicted
    limit = _CLIP * errors.maximum((examples.targets - center).double().square().mean(0).sqrt().float())
    return examples.targets.clamp(center - limit, center + limit)


def _linear_fit(examples: Examples) -> tuple[Tensor, Tensor]:
    """The weights of a linear fit, and each output's root mean square error under it."""
    inputs, targets, weights = (column.double() for column in examples)
    root = (weights / weights.sum()).sqrt()[:, None]
    linear = least_squares(root * inputs, root * targets)
    return linear.float(), (root * (targets - inputs @ linear)).norm(dim=0).float()


def _error_scale(targets: Tensor, linear_errors: Tensor) -> Tensor:
    """Each output's scale in the loss: the error of a linear fit, which is what the units have left to explain."""
    scale = linear_errors.maximum(_LEAST_SCALE * targets.std(0, correction=0))
    scale[-1] /= _REWARD_IMPORTANCE
    scale[:-1].clamp_min_(1e-5)  # so that rounding errors in a constant state variable are not fitted
    return scale.where(scale > 0, 1)
