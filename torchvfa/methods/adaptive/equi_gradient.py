"""Equi-gradient TD(λ) (Loth, Davy, Coulom & Preux, 2006)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchvfa.data import Batches, Exploration, Policy, Spaces, Transitions
from torchvfa.data.replay import ReplayBuffer, random_stretches
from torchvfa.data.sampling import spread_sample
from torchvfa.data.warp import Warp
from torchvfa.functional import Bounds
from torchvfa.inputs import check_choice, check_count, check_number
from torchvfa.linalg import root_mean_square
from torchvfa.methods.adaptive.candidate_network import CandidateNetwork
from torchvfa.methods.adaptive.stop_rules import STOP_RULES, has_settled, stop_rule
from torchvfa.methods.base import Method
from torchvfa.methods.core import Backup, Diagnostics, DivergenceError
from torchvfa.methods.core.diagnostics import CONVERGED
from torchvfa.methods.core.lookahead import Model
from torchvfa.methods.core.support import Support
from torchvfa.nn.gaussians import Periods
from torchvfa.solvers import System, homotopy

_DESCENT_SIZE = 2000  # the most transitions in one descent. More would slow every step of its path
_FIT_DESCENTS = 100  # before `fit` first checks for convergence: enough to learn the swing-up task
_DOUBLINGS = 3  # how often `fit` may double its number of descents while the values still drift
_FIT_TOLERANCE = (
    1e-3  # of the rewards' size: a TD error below this is at most 10% of a reward in the values at γ = 0.99
)
_PATH_DEPTH = 0.02  # a descent that has not met its stop rule ends at this share of its first penalty
_BUFFER_SIZE = 20_000  # transitions: 100 episodes of mountain car, and a few megabytes
_REPLAY_LENGTH = 50  # consecutive transitions: five times the length of a trace at λ = 0.9
_WARM_UP = 500  # transitions. One short episode may stay in a corner of the states and of the rewards


class EquiGradientTD(CandidateNetwork):
    """TD(λ) on a Gaussian network that starts empty and adds its own units.

    Each update is a *descent*: a LASSO regression of the λ-weighted TD errors on the present units and on candidates
    centred at the visited states. The regularisation path is followed until a stop rule holds, and that fit is added to
    the values in full, so there is no learning rate.

    Args:
        gamma: The discount, in [0, 1].
        model: With a model it learns V, as in the paper. Without one it learns Q, or V if the data has no actions.
        lam: The trace parameter λ, in [0, 1].
        lam_halflife: If given, λ starts at 1, and its distance to ``lam`` halves with this number of descents. Long
            traces learn fast while the values are still poor, and short ones have less variance later.
        widths: The candidates' widths, as fractions of each state variable's range.
        preference: The L1 penalty on a new unit, divided by that on changing a present one.
        narrow_cost: A unit's penalty is proportional to ``width ** -narrow_cost``. Zero treats all widths alike.
        stop, stop_ratio: End the descent where ‖ŷ‖² (``"fitted"``) or ‖y − ŷ‖² (``"residual"``) is ``stop_ratio``·‖y‖².
        residual_gradient: Regress the one-step TD errors on φ − γφ′ instead. Biased if transitions are stochastic.
        symmetry: Maps ``(n, d)`` states to mirror images of equal value. For Q it also needs an attribute ``actions``,
            which lists each action's mirror image.
        periods: Each state variable's period, or None where it has none.
        capacity: The most units. Beyond it, those that are easiest to replace are removed, and the rest refitted.
        redundancy: A unit is also removed if that changes the values by less than this share of their size.
        max_candidates: The most new units that one descent considers.
        gap: The strength of advantage learning for Q, as in `AdaptiveQ`. It does not apply to the residual gradient, or
            to data with action masks.
        replay: For Q, how many of the last 20,000 transitions join each descent. Zero keeps no replay buffer.
        n_actions, seed: As for `Method`.

    Attributes:
        level: A constant that is added to every value, on a continuing task. Otherwise it is zero or empty.
        support: Where the data of ``fit`` tried each action. An untried action is valued below the others.
        reward_range: ``(2,)``, of the rewards that ``update`` has seen. It is infinite once the level is final.
        first_states: The states that ``update`` has seen, until there are enough to choose the input warp from.
    """

    controls = True

    descents: Tensor
    level: Tensor
    reward_range: Tensor
    first_states: Tensor

    def __init__(
        self,
        *,
        gamma: float,
        model: Model | None = None,
        lam: float = 0.5,
        lam_halflife: float | None = None,
        widths: Sequence[float] = (0.04, 0.08, 0.16),
        preference: float = 1.7,
        narrow_cost: float = 0.8,
        stop: str = "fitted",
        stop_ratio: float = 0.7,
        residual_gradient: bool = False,
        symmetry: Callable[[Tensor], Any] | None = None,
        periods: Periods = None,
        capacity: int = 256,
        redundancy: float = 0.01,
        max_candidates: int = 300,
        gap: float = 0.8,
        replay: int = 600,
        n_actions: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            gamma=gamma,
            model=model,
            widths=widths,
            narrow_cost=narrow_cost,
            symmetry=symmetry,
            periods=periods,
            capacity=capacity,
            redundancy=redundancy,
            max_candidates=max_candidates,
            n_actions=n_actions,
            seed=seed,
        )
        self.lam = check_number("lam", lam, 0, 1)
        self.lam_halflife = None if lam_halflife is None else check_number("lam_halflife", lam_halflife, 0, strict=True)
        self.preference = check_number("preference", preference, 0, strict=True)
        self.stop = check_choice("stop", stop, STOP_RULES)
        self.stop_ratio = check_number("stop_ratio", stop_ratio, 0, 1, strict=True)
        self.residual_gradient = residual_gradient
        self.gap = check_number("gap", gap, 0, 0.99)
        self.replay = check_count("replay", replay, 0)
        self.replay_buffer = ReplayBuffer()
        self.support = Support()
        self.register_fitted("level", "reward_range", "first_states")
        self.register_buffer("descents", torch.tensor(0))

    def choose(self, state: np.ndarray, mask: np.ndarray | None = None) -> int:
        is_plain = self.symmetry is None and not len(self.support.tried)
        return super().choose(state, mask) if is_plain else Method.choose(self, state, mask)

    def _infers_actions(self, spaces: Spaces) -> bool:
        return self.model is None and spaces.n_actions is not None

    def _build(self, spaces: Spaces) -> None:
        # A V method with a model acts greedily, as in the paper.
        self.exploration = Exploration(0.01, max_hold=60) if self.n_actions else Exploration(0.0)
        super()._build(spaces)

    def _reset(self) -> None:
        super()._reset()
        self.level = self.reward_range = self.first_states = self.level.new_empty(0)
        self.support = Support().to(self.device)
        self.descents.zero_()
        self.replay_buffer.write(None)

    def _outputs(self, state: Tensor) -> Tensor:
        return self.support.lower(super()._outputs(state), state)

    def _values(self, state: Tensor) -> Tensor:
        return super()._values(state) + self.level.sum()

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        """Pass over the data until only noise is left to fit, or the values have stopped drifting."""
        self._reset()
        sample, descents_per_pass, continuing = spread_sample(batches, _BUFFER_SIZE), 0, self.gamma < 1
        self.input_warp = Warp.of(sample.state, self._periodic())
        self.support = Support.of(sample.state, None if self.symmetry else sample.action, self.n_actions)
        for batch in batches:
            self._visit(batch)
            descents_per_pass += len(_split(batch))
            continuing = continuing and not batch.terminated.any()
        self.reward_range = sample.reward.new_tensor([-math.inf, math.inf])
        self.level = sample.reward.mean() / (1 - self.gamma) if continuing else sample.reward.new_zeros(())
        scale = root_mean_square(self._centered_reward(sample))
        half = math.ceil(_FIT_DESCENTS / descents_per_pass / 2)
        checks, halfway = [half * 2**doubling for doubling in range(_DOUBLINGS + 2)], None
        for done in range(1, checks[-1] + 1):
            reports = [
                self._descend(part, policy, _FIT_TOLERANCE * scale) for batch in batches for part in _split(batch)
            ]
            if continuing:
                self._solve_for_level(batches, policy)
            converged = not any(report["solver/steps"] for report in reports)
            if done in checks and not converged:
                values = self(sample.state)
                converged = halfway is not None and has_settled(halfway, values, scale, ignore_mean=continuing)
                halfway = values
            if converged:
                break
        return self._summary(reports, batch, policy) | {CONVERGED: float(converged)}

    def _update(self, data: Transitions, policy: Policy | None) -> Diagnostics:
        self.support = Support().to(self.device)  # online, an untried action is one to explore
        is_first = not len(self.visited)
        if is_first:
            self.reward_range = data.reward.new_tensor(Bounds())
        self._visit(data)
        if is_first or len(self.first_states):
            self._warm_up(data.state.double())
        self._follow_rewards(data)
        return self._summary([self._descend(self._with_replay(part), policy) for part in _split(data)], data, policy)

    def _periodic(self) -> Tensor:
        periods = self.periods or [None] * self.bound_spaces.state_size
        return torch.tensor([bool(period) for period in periods], device=self.device)

    def _warm_up(self, state: Tensor) -> None:
        """Collect the first states, and choose the input warp once there are enough.

        A trajectory that settles at an equilibrium crowds there as a heavy tail does. So a state variable with tight
        declared bounds is never warped online.
        """
        self.first_states = torch.cat([self.first_states.view(-1, state.shape[1]), state])
        if len(self.first_states) >= _WARM_UP:
            self.input_warp = Warp.of(self.first_states, self._periodic() | self._has_tight_bounds())
            self.first_states = state.new_empty(0)
            if self.input_warp.bends:
                self._remove_all_units()

    def _follow_rewards(self, data: Transitions) -> None:
        """Set the level to the value of the middle reward, if zero is far from the rewards and no episode has ended.

        The units would otherwise be spent on a constant. If all rewards are the same negative number, the level stays
        at zero, which is optimistic and so explores.
        """
        if not len(self.reward_range) or self.reward_range[1] == math.inf:
            return
        low, high = Bounds(*self.reward_range.tolist()).union(Bounds.of(data.reward))
        episodic, width, before = self.gamma == 1 or bool(data.terminated.any()), high - low, float(self.level.sum())
        self.reward_range = data.reward.new_tensor([-math.inf, math.inf] if episodic else [low, high])
        is_far = low > width / 2 or (width and high < -1.5 * width)  # an optimistic start does less harm, so allow more
        moves = is_far and not episodic and not len(self.first_states)
        self.level = data.reward.new_tensor((low + high) / 2 / (1 - self.gamma) if moves else 0.0)
        if abs(float(self.level) - before) * (1 - self.gamma) > width:  # the units were fitted to another level
            self._remove_all_units()

    def _solve_for_level(self, batches: Batches, policy: Policy | None) -> None:
        """Move the level to where the TD errors add up to zero. Descents would take 1/(1 − γ) passes to get there."""
        total = count = self.level.new_zeros(())
        for part in (part for batch in batches for part in _split(batch)):
            backup, errors = self._errors(part, policy, 0.0)
            total, count = total + backup.ratio @ errors, count + backup.ratio.sum()
        self.level = self.level + total / count.clamp_min(1e-300) / (1 - self.gamma)

    def _centered_reward(self, data: Transitions) -> Tensor:
        """The rewards under which the values are the present ones less the level."""
        return data.reward - (1 - data.discount(self.gamma)) * self.level.sum()

    def _errors(self, data: Transitions, policy: Policy | None, lam: float) -> tuple[Backup, Tensor]:
        """The backup, and the ``(n,)`` TD errors."""
        values, next_values = super()._values(data.state.double()), self._outputs(data.next_state.double())
        if self.n_actions and policy is None:
            backup = Backup.greedy(data, next_values, gamma=self.gamma, lam=lam)
        else:
            backup = Backup.of(data, policy, gamma=self.gamma, lam=lam, n_actions=self.n_actions)
        return backup, backup.errors(values.view(len(data), -1), next_values, self._centered_reward(data))

    def _summary(self, reports: list[Diagnostics], data: Transitions, policy: Policy | None) -> Diagnostics:
        totals = {key: sum(report[key] for report in reports) for key in reports[0]}
        return totals | {"value/bellman_error": self.bellman_error(data, policy), "basis/n_active": self.n_active}

    def _with_replay(self, data: Transitions) -> Transitions:
        """Add ``data`` to the replay buffer, and return it after some trajectory segments drawn from there."""
        if not (self.n_actions and self.replay):
            return data
        earlier, joined = len(self.replay_buffer), self.replay_buffer.joined(data)
        self.replay_buffer.write(joined[-_BUFFER_SIZE:])
        if earlier <= self.replay:
            return joined
        replayed = random_stretches(earlier, self.replay, self._generator(), _REPLAY_LENGTH)
        return joined[torch.cat([replayed, torch.arange(earlier, len(joined))])]

    def _descend(self, data: Transitions, policy: Policy | None, tolerance: float | None = None) -> Diagnostics:
        """Make one descent. With a ``tolerance``, errors smaller than it or than their noise are not fitted."""
        state, next_state = data.state.double(), data.next_state.double()
        lam = self.lam
        if self.lam_halflife:
            lam += (1 - lam) * 0.5 ** (int(self.descents) / self.lam_halflife)
        self.descents += 1
        # Recovering Q after advantage learning takes the best legal value, and a prediction has no mask.
        widens = policy is None and not self.residual_gradient and data.action_mask is None
        self._widening = self.gap if widens else 0.0
        backup, errors = self._errors(data, policy, lam)

        units = self._candidates(state, backup.action, errors)
        # The features are not normalised: that would make a unit far from the trajectory attractive.
        features = self._features(units, state, one_hot(backup.action, self.n_actions or 1).double())
        if self.residual_gradient:
            features -= backup.discount[:, None] * self._features(units, next_state, backup.next_probs)
            features, target = backup.ratio.sqrt()[:, None] * features, backup.ratio.sqrt() * errors
        else:
            target = backup.lambda_errors(errors)

        system = System.regression(features, target)
        factors = torch.where(units.weights == 0, units.costs, units.costs / self.preference)
        penalty = _PATH_DEPTH * float((system.vector.abs() / factors).max())
        if tolerance is not None:
            # In a small data set, the spread of the errors is mostly signal.
            noise = float(errors.std(correction=0)) * math.sqrt(len(data) / _DESCENT_SIZE)
            penalty = max(penalty, max(noise, tolerance) * float((features.norm(dim=0) / factors).median()) / len(data))
        stop = stop_rule(self.stop, self.stop_ratio, features, target)
        solution = homotopy(system, penalty, factors=factors, stop=stop, retire_at=-units.weights)
        changes = self._adopt(units._replace(weights=units.weights + solution.x))
        if not math.isfinite(self.weights.square().sum()):
            raise DivergenceError(
                f"{type(self).__name__} diverged: its weights grew without bound. Lower stop_ratio, or use AdaptiveQ."
            )
        return changes | {"solver/steps": solution.steps}


def _split(data: Transitions) -> list[Transitions]:
    """``data`` in equal parts, one for each descent."""
    size = math.ceil(len(data) / math.ceil(len(data) / _DESCENT_SIZE))
    return [data[start : start + size] for start in range(0, len(data), size)]
