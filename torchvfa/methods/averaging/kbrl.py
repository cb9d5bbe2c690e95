"""Kernel-based reinforcement learning (Ormoneit & Sen, 2002)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchvfa.data import Batches, Policy, Transitions
from torchvfa.inputs import as_tensor, as_vector, check_count, check_entries, check_memory
from torchvfa.methods.averaging.base import Averager, fill_untried
from torchvfa.methods.base import Diagnostics
from torchvfa.methods.clipping import clip_in_order
from torchvfa.methods.recurrence import states_recur
from torchvfa.methods.targets import root_mean_square, state_value, taken
from torchvfa.nn.csr import compressed
from torchvfa.nn.gaussians import Gaussians
from torchvfa.nn.interpolators import Shepard
from torchvfa.nn.interpolators.base import Stencil
from torchvfa.nn.interpolators.points import CHUNK_ENTRIES, distinct_rows, inverse_spreads, nearest, shuffled

_OUT_OF_REACH = 400  # an action whose samples weigh 2⁻⁴⁰⁰ of another's has no data there
_PROBES = 500


class KBRL(Averager):
    """Q(s, a) is the mean of r + γ·max Q(s′) over the rows that took ``a``, weighted by a Gaussian kernel around s.

    Args:
        gamma: The discount, in [0, 1].
        n_actions: By default, the data's.
        width: The kernel's standard deviation, a float or ``(d,)``. By default it follows the spacing of the data.
        max_centers: Up to this many distinct successors, the solution is exact. Beyond, it is found at as many
            representative states, and the other successors' values are interpolated from those.
        centered: Average r + γ·max Q(s′) − V(sᵢ) within each action, and V(sᵢ) over the rows of all actions. Then no
            action looks better only because its rows near s lie in better places. V is the same either way.
        seed: As for `Method`.

    Attributes:
        states: The distinct states of each action, one action after another.
        counts: ``(n_actions,)``, how many of them each action has.
        totals: ``(3, len(states))``: over the rows at each, the sums of r + γ·max Q(s′) − V(sᵢ), of V(sᵢ), and of one.
        bounds: The least and the greatest r + γ·max Q(s′), between which Q stays.
        inverse_widths: ``(d,)``, of the kernel in use.
    """

    states: Tensor
    counts: Tensor
    totals: Tensor
    inverse_widths: Tensor
    bounds: Tensor

    def __init__(
        self,
        *,
        gamma: float,
        n_actions: int | None = None,
        width: Any = None,
        max_centers: int = 2000,
        centered: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(gamma=gamma, n_actions=n_actions, seed=seed)
        self.width = None
        if width is not None:
            widths = as_vector("width", torch.atleast_1d(as_tensor("width", width)))
            check_entries("width", widths, widths > 0, "positive numbers")
            self.width = widths.tolist()
        self.max_centers = check_count("max_centers", max_centers)
        self.centered = centered
        self.register_fitted("states", "totals", "inverse_widths", "bounds")
        self.register_fitted("counts", dtype=torch.int64)
        self._kernels: list[Gaussians] = []

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._kernels = []

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._kernels = []
        return super()._apply(*args, **kwargs)

    def _values(self, state: Tensor) -> Tensor:
        if not len(self.totals):
            return state.new_zeros(len(state), self.n_actions or 1)
        means, masses = self._average(state, self.totals.split(self.counts.tolist(), 1))
        baseline = ((masses * math.log(2)).softmax(1) * means[..., 1]).sum(1, keepdim=True)
        tried = _in_reach(masses)
        return fill_untried(clip_in_order((means[..., 0] + baseline).where(tried, -math.inf), *self.bounds), tried)

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        data = batches.whole()
        assert data.action is not None and self.n_actions is not None
        m = min(self.max_centers, len(data))
        what, entries = f"A model of {len(data):,} rows at {m:,} states", 4 * self.n_actions * m * m + 200 * len(data)
        check_memory(what, entries, "Lower max_centers, or use InterpolatedQ.update.", device=self.device)
        self.inverse_widths, self._kernels = self._choose_widths(data), []
        data = data[data.action.argsort(stable=True)]
        assert data.action is not None
        first, sample = distinct_rows(torch.cat([data.state.double(), data.action[:, None]], 1))
        self.states, self.counts = data.state[first].double(), data.action[first].bincount(minlength=self.n_actions)

        representatives = Shepard().to(self.device)
        representatives.grow(data.next_state.double(), self.max_centers, self._generator())
        there = representatives.stencil(data.next_state.double())
        there = Stencil(there.index, there.weights * data.discount(self.gamma)[:, None])
        values, sweeps = self._solve_at(representatives.basis, there, data.reward, sample, policy)

        targets = data.reward + there.read(values[:, None])[:, 0]
        counts = sample.bincount().double()
        baselines = representatives.stencil(self.states).read(values[:, None])[:, 0] * counts * self.centered
        self.totals = torch.stack([sample.bincount(targets) - baselines, baselines, counts])
        self.bounds = torch.stack(targets.aminmax())
        rows = shuffled(len(data), self._generator(), self.device)[:_PROBES]
        errors = targets[rows] - taken(self._values(data.state[rows].double()), data.action[rows])
        return {"value/bellman_error": root_mean_square(errors), "basis/n_active": len(values), "solver/steps": sweeps}

    def _solve_at(
        self, centers: Tensor, there: Stencil, reward: Tensor, sample: Tensor, policy: Policy | None
    ) -> tuple[Tensor, int]:
        """V at the centres, from each row's discounted weights on them, its reward and its place in `states`."""
        m, n_actions = len(centers), len(self.counts)
        last = torch.arange(m, m + 2, device=self.device).expand(len(reward), 2)
        outcomes = Stencil(
            torch.cat([there.index, last], 1),
            torch.cat([there.weights, reward[:, None], torch.ones_like(reward)[:, None]], 1),
        )
        totals = outcomes.matrix(m + 2, rows=sample).t()
        actions = torch.arange(len(self.states), device=self.device).split(self.counts.tolist())
        means, masses = self._average(centers, [compressed(totals.index_select(1, part)) for part in actions])
        moves = compressed(torch.threshold_(means[..., :m], 1e-15, 0).reshape(m * n_actions, m))
        mean_reward, value = means[..., m].flatten().clone(), state_value(policy, centers, self.n_actions or 1)
        tried = _in_reach(masses)
        return self._solve(
            lambda values: value(fill_untried(torch.addmv(mean_reward, moves, values).view(m, -1), tried)),
            centers.new_zeros(m),
        )

    def _average(self, state: Tensor, totals: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Kernel means, ``(n, n_actions, c)``, and the base-2 logarithms of the kernel sums, ``(n, n_actions)``.

        ``totals`` holds a ``(c + 1, samples)`` matrix for each action: c sums over rows, then the number of rows.
        """
        if not self._kernels:
            self._kernels = [Gaussians(part, self.inverse_widths) for part in self.states.split(self.counts.tolist())]
        means = state.new_zeros(len(state), len(totals), totals[0].shape[0] - 1)
        masses = state.new_full(means.shape[:2], -math.inf)
        for action, (kernel, total) in enumerate(zip(self._kernels, totals, strict=True)):
            if not total.shape[1]:
                continue
            size = max(CHUNK_ENTRIES // total.shape[1], 16)
            for rows in (slice(start, start + size) for start in range(0, len(state), size)):
                exponents = kernel.exponents(state[rows])
                peak = exponents.detach().amax(1)
                sums = total @ exponents.sub_(peak[:, None]).clamp_min_(-_OUT_OF_REACH).exp2_().T
                means[rows, action] = (sums[:-1] / sums[-1]).T
                masses[rows, action] = peak + sums[-1].log2()
        return means, masses

    def _choose_widths(self, data: Transitions) -> Tensor:
        """The inverse widths: as given, or else in proportion to the distance between neighbouring states."""
        state = data.state.double()
        d, n_actions = state.shape[1], self.n_actions or 1
        if self.width is not None:
            return 1 / as_vector("width", self.width * d if len(self.width) == 1 else self.width, length=d).to(state)
        inverse = inverse_spreads(state)
        points = (state[distinct_rows(state)[0]] - state.mean(0)) * inverse
        if len(points) == 1:
            return inverse
        probes = points[shuffled(len(points), self._generator(), self.device)[:_PROBES]]
        if states_recur(data):  # so narrow that each state stands alone
            squared_width = nearest(probes, points, 2)[1][:, 1].min() / 50**2
        else:  # wide enough for about 0.07·√n of an action's n states
            count = min(max(round(0.07 * math.sqrt(n_actions * len(points))), 1), len(points) - 1)
            squared_width = nearest(probes, points, count + 1)[1][:, -1].median() / d
        return inverse * squared_width.clamp_min(1e-12).rsqrt()


def _in_reach(masses: Tensor) -> Tensor:
    """Whether each action has data near each state, from the logarithms of the kernel sums."""
    return masses >= masses.amax(1, keepdim=True) - _OUT_OF_REACH
