"""Tuning a Gaussian process by marginal likelihood, on a sample."""

from dataclasses import dataclass

from torch import Tensor

from torchvfa.methods.kernel.dictionary import Dictionary
from torchvfa.methods.kernel.model_selection import TunedModel, choose_kernel
from torchvfa.methods.kernel.steps import Steps
from torchvfa.methods.kernel.tuning import TUNING_CENTERS, Spectrum, Widths, sketch


@dataclass(frozen=True)
class Tuned:
    """The noise and the overall variance that maximise a kernel's marginal likelihood.

    Attributes:
        noise: σ², in the kernel's units.
        variance: The factor on both the kernel and σ². It changes no posterior mean.
        loss: The negative log likelihood.
    """

    noise: float
    variance: float
    loss: float


def as_regression(steps: Steps, gamma: float, *, white: bool) -> Steps:
    """The transitions as a regression: reward = V(point) − V(next point) + noise of equal variance."""
    weights = slice(steps.state_size, None)
    if white:
        rows = Steps(steps.table.clone(), steps.state_size)
        rows.next_point[:, weights] *= gamma
        return rows
    rows, scale = steps.to_ends(gamma), (1 + steps.returns(gamma)[2] ** 2).rsqrt()
    rows.point[:, weights] *= scale[:, None]
    rows.next_point[:, weights] *= scale[:, None]
    rows.reward.mul_(scale)
    return rows


def best_constant(rows: Steps) -> Tensor:
    """The constant V that fits a regression best, or zero if all constants fit alike."""
    response = rows.response(1)
    return response @ rows.reward / (response @ response).clamp_min(1e-12)


def design(dictionary: Dictionary, rows: Steps, limit: int = TUNING_CENTERS) -> Tensor:
    """A regression's design matrix, on the features of a small dictionary."""
    small, features = sketch(dictionary, rows.point, limit)
    return features - small.features(rows.next_point) if rows.alive.any() else features


def likeliest(features: Tensor, target: Tensor, noise: float | None) -> Tuned:
    """The best overall variance, and the best noise if it is None."""
    spectrum = Spectrum(features, None if noise is None else features.new_tensor([noise]))
    losses, variances = spectrum.evidence(target)
    best = losses.argmin()
    return Tuned(float(spectrum.noises[best]), float(variances[best]) or 1.0, float(losses[best]))


def tune(dictionary: Dictionary, rows: Steps, noise: float | None, limit: int) -> Tuned:
    """Tune the widths that are None by marginal likelihood, then the noise for up to ``limit`` centres."""

    def tuned(size: int) -> Tuned:
        return likeliest(design(dictionary, rows, min(size, limit)), rows.reward, noise)

    Widths(dictionary.kernel, rows.state).search(lambda: tuned(TUNING_CENTERS).loss)
    return tuned(limit)


def choose_by_likelihood(
    candidates: list[Dictionary], rows: Steps, noise: float | None, limit: int
) -> tuple[int, Tensor, Tuned]:
    """Tune each kernel on a regression. Return the best one's index and noise, and a prior mean if that is tuned."""
    prior_mean = best_constant(rows) * (noise is None)
    rows = rows.centered(prior_mean, 1)
    results, choice = [tune(candidate, rows, noise, limit) for candidate in candidates], 0
    if len(candidates) > 1:
        errors = [held_out_error(each, rows, result.noise) for each, result in zip(candidates, results, strict=True)]
        choice = errors.index(min(errors))
    return choice, prior_mean, results[choice]


def choose_for_bootstraps(
    candidates: list[Dictionary], rows: Steps, noise: float | None, limit: int
) -> tuple[int, Tensor, Tuned]:
    """The same for truncated returns, which a pilot model completes, since V(end) is correlated with their noise."""
    choice = choose_kernel(candidates, rows, 1.0, limit, centered=noise is None)
    pilot = TunedModel(candidates[choice], rows, 1.0, limit, centered=noise is None)
    return choice, pilot.prior_mean, likeliest(pilot.dictionary.features(rows.point), pilot.target, noise)


def held_out_error(dictionary: Dictionary, rows: Steps, noise: float) -> float:
    """The squared error when blocks of consecutive transitions are held out in turn."""
    spectrum = Spectrum(design(dictionary, rows), rows.reward.new_tensor([noise]))
    return float(spectrum.held_out_errors(rows.reward).square().sum())
