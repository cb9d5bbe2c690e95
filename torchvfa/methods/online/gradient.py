"""Gradient TD methods, which descend the projected Bellman error and so converge off-policy."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchvfa.inputs import check_number
from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.online.base import OnlineMethod, Step
from torchvfa.nn.features import Features


class TDC(OnlineMethod):
    """TD with gradient correction (Sutton et al., 2009; with traces and for Q, Maei, 2011).

    A second vector h learns the regression of the TD error on the features. With λ = 0 and importance ratio ρ, a step
    is w += αρ(δφ − γ(h·φ)φ′) and h += β(ρδ − h·φ)φ.

    Args:
        features, gamma, lam, step_size, passes, initial_weights, n_actions, model: As for `OnlineMethod`.
        correction_rate: β/α, the ratio of the two step sizes.
    """

    remedy = "Lower step_size, or use LSTD, which has none."
    n_vectors = 3
    follows_error = True

    def __init__(
        self,
        features: Features,
        *,
        gamma: float,
        lam: float = 0.0,
        step_size: float | None = None,
        correction_rate: float = 1.0,
        passes: int | None = None,
        initial_weights: Any = None,
        n_actions: int | None = None,
        model: Model | None = None,
    ) -> None:
        super().__init__(
            features,
            gamma=gamma,
            lam=lam,
            step_size=step_size,
            passes=passes,
            initial_weights=initial_weights,
            n_actions=n_actions,
            model=model,
        )
        self.correction_rate = check_number("correction_rate", correction_rate, 0, strict=True)

    def _sweep(
        self, vectors: Tensor, steps: Iterator[Step], old_values: list[float], carry: float
    ) -> tuple[list[float], list[float]]:
        (weights, trace, correction), outputs, values = vectors, vectors.shape[1], []
        every, weight_rows, trace_rows, correction_rows = vectors.flatten(0, 1).T, *(part.unbind() for part in vectors)
        flat_trace, flat_correction = trace.view(-1), correction.view(-1)
        for pair, phi, alpha, reward, _, action, next_probs, discount, ratio, next_carry in steps:
            now, after = pair.mm(every).tolist()
            value, expected_error, old_values = now[action], now[2 * outputs + action], after[:outputs]
            error = reward + discount * sum(map(float.__mul__, next_probs, old_values)) - value
            carry, next_phi = carry * ratio, pair[1]
            carried = (
                carry * float(flat_trace.dot(flat_correction)) if carry else 0.0
            )  # h·z, without this transition's term
            traced, own = carried + ratio * expected_error, carried if self.follows_error else carried + expected_error
            own_correction = -expected_error
            if self.lam:
                trace.mul_(carry)
                trace_rows[action].add_(phi, alpha=ratio)
                weights.add_(trace, alpha=alpha * error * self.follows_error)
                correction.add_(trace, alpha=alpha * self.correction_rate * error)
            else:
                own, own_correction = own + ratio * error * self.follows_error, own_correction + ratio * error
            weight_rows[action].add_(phi, alpha=alpha * own)
            correction_rows[action].add_(phi, alpha=alpha * self.correction_rate * own_correction)
            for row, share in zip(weight_rows, next_probs, strict=True):
                if share * discount * traced:
                    row.add_(next_phi, alpha=-alpha * share * discount * traced)
            carry = next_carry
            values.append(value)
        return values, old_values


class GTD2(TDC):
    """GTD2 (Sutton et al., 2009): `TDC` with h·φ in place of the TD error in w's step. It is steadier, and slower.

    Args:
        features, gamma, lam, step_size, correction_rate, passes, initial_weights, n_actions, model: As for `TDC`.
    """

    follows_error = False
