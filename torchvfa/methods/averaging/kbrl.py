"""Kernel-based reinforcement learning (Ormoneit & Sen, 2002)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchvfa.caching import Cache
from torchvfa.data import Batches, Policy, Transitions, action_probabilities
from torchvfa.data.masks import masks_at
from torchvfa.data.sampling import shuffled
from torchvfa.data.states import Scaling, distinct_rows, inverse_spreads
from torchvfa.data.warp import Warp
from torchvfa.functional import clip_in_order, fill_untried, state_values
from torchvfa.inputs import as_tensor, as_vector, check_count, check_entries, check_memory
from torchvfa.methods.averaging.base import Averager
from torchvfa.methods.averaging.smoothing import Smoother
from torchvfa.methods.core import Diagnostics
from torchvfa.nn.csr import compressed, stack_rows
from torchvfa.nn.gaussians import Gaussians
from torchvfa.nn.interpolators import Shepard
from torchvfa.nn.interpolators.base import Stencil
from torchvfa.nn.interpolators.points import CHUNK_ENTRIES, nearest

_OUT_OF_REACH = 400  # an action whose kernel sum is 2⁻⁴⁰⁰ of another's has no data there. Products then stay normal
_PROBES = 500  # enough states for a median distance


class KBRL(Averager):
    """Q(s, a) is the mean of r + γ·max Q(s′) over the transitions with action a, weighted by a Gaussian around s.

    Args:
        gamma: The discount, in [0, 1].
        n_actions: By default, inferred from the data.
        width: The kernel's standard deviation, a float or ``(d,)``. By default it follows the spacing of the data.
        max_centers: Up to this many distinct next states, the solution is exact. Beyond that it is found at this many
            representative states, and the values of the other next states are interpolated from those.
        centered: Average the advantage r + γ·max Q(s′) − V(sᵢ) within each action, and V(sᵢ) over all actions. Then no
            action looks better only because it was taken in better states near s. V is the same either way.
        denoise: Whether to average noise out of the rewards first, and widen the kernel if the targets are still
            noisy. This does not apply to a finite task, or with a given width.
        seed: As for `Method`.

    Attributes:
        states: The distinct states of each action, one action after another.
        counts: ``(n_actions,)``, how many of them each action has.
        totals: ``(3, len(states))``: at each of those, the sums of the advantages and of V(sᵢ), and the count.
        bounds: The least and the greatest r + γ·max Q(s′), between which Q stays.
        inverse_widths: ``(d,)``, of the kernel in use.
        warp: The transform of the states before the kernel. It is the identity if a width was given.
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
        denoise: bool = True,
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
        self.denoise = denoise
        self.warp = Warp()
        self.register_fitted("states", "totals", "inverse_widths", "bounds")
        self.register_fitted("counts", dtype=torch.int64)
        self._kernels: Cache[list[Gaussians]] = Cache()

    def _values(self, state: Tensor) -> Tensor:
        if not len(self.totals):
            return state.new_zeros(len(state), self.n_actions or 1)
        points, totals = self.warp(state), self.totals.split(self.counts.tolist(), 1)
        parts = [_average(kernel, points, total) for kernel, total in zip(self._action_kernels(), totals, strict=True)]
        means, masses = (torch.stack(column, 1) for column in zip(*parts, strict=True))
        baseline = ((masses * math.log(2)).softmax(1) * means[..., 1]).sum(1, keepdim=True)
        tried = _in_reach(masses)
        return fill_untried(
            clip_in_order((means[..., 0] + baseline).where(tried, -math.inf), *self.bounds),
            tried,
            float(self.bounds.abs().max()),
        )

    def _fit(self, batches: Batches, policy: Policy | None) -> Diagnostics:
        data = batches.whole()
        assert data.action is not None and self.n_actions is not None
        m = min(self.max_centers, len(data))
        moves = m * min(self.n_actions * m, len(data) * (1 if m == len(data) else 8))  # at most, with 8 neighbours
        what, entries = f"A model of {len(data):,} transitions at {m:,} states", 4 * moves + 200 * len(data)
        check_memory(what, entries, "Lower max_centers, or use InterpolatedQ.update.", device=self.device)
        tabular = data.is_tabular()
        self.warp = (Warp.of(data.state) if self.width is None else Warp()).to(self.device)
        inverse_widths = self._choose_widths(data, tabular)
        data = data[data.action.argsort(stable=True)]
        assert data.action is not None
        first, sample = distinct_rows(torch.cat([data.state.double(), data.action[:, None]], 1))
        self.states, self.counts = data.state[first].double(), data.action[first].bincount(minlength=self.n_actions)

        representatives = Shepard().to(self.device)
        representatives.grow(data.next_state.double(), self.max_centers, self._generator())
        there = representatives.stencil(data.next_state.double())
        there = Stencil(there.index, there.weights * data.discount(self.gamma)[:, None])
        fit = partial(self._fit_at, inverse_widths, representatives, there, sample, policy=policy, tabular=tabular)
        if self.denoise and self.width is None and not tabular:
            return self._fit_smoothly(data, Smoother.of(data, self.n_actions, self.seed), fit)
        return fit(data, 1.0)[1]

    def _fit_at(
        self,
        inverse_widths: Tensor,
        representatives: Shepard,
        there: Stencil,
        sample: Tensor,
        data: Transitions,
        coarsening: float,
        *,
        policy: Policy | None,
        tabular: bool,
    ) -> tuple[Tensor, Diagnostics]:
        """Solve with a kernel that covers ``coarsening`` times as many transitions, and return the targets."""
        self.inverse_widths = inverse_widths * coarsening ** (-1 / max(int(inverse_widths.count_nonzero()), 1))
        backup = self._backup_at(representatives.basis, there, data, sample, policy)
        result = self._solve(backup, torch.zeros_like(representatives.basis[:, 0]), tabular=tabular)
        values = result.values[:, None]

        targets = data.reward + there.read(values)[:, 0]
        counts = sample.bincount().double()
        baselines = representatives.stencil(self.states).read(values)[:, 0] * counts * self.centered
        self.totals = torch.stack([sample.bincount(targets) - baselines, baselines, counts])
        self.bounds = torch.stack(targets.aminmax())
        report = {"value/bellman_error": self.bellman_error(data, policy), "basis/n_active": len(values)}
        return targets, report | result.diagnostics

    def _backup_at(
        self, centers: Tensor, there: Stencil, data: Transitions, sample: Tensor, policy: Policy | None
    ) -> Callable[[Tensor], Tensor]:
        """The backup of V at the centres, given each transition's discounted weights on them and index in `states`."""
        m, n_actions, reward, points = len(centers), len(self.counts), data.reward, self.warp(centers)
        last = torch.arange(m, m + 2, device=self.device).expand(len(reward), 2)
        outcomes = Stencil(
            torch.cat([there.index, last], 1),
            torch.cat([there.weights, reward[:, None], torch.ones_like(reward)[:, None]], 1),
        )
        totals, parts = outcomes.matrix(m + 2, rows=sample).t(), []
        samples = torch.arange(len(self.states), device=self.device).split(self.counts.tolist())
        for kernel, own in zip(self._action_kernels(), samples, strict=True):
            total = totals.index_select(1, own).coalesce()
            reached = torch.cat([total.indices()[0], last[0]]).unique()  # with many actions, each reaches few centres
            means, mass = _average(kernel, points, compressed(total.index_select(0, reached)))
            parts.append(
                (compressed(torch.threshold(means[:, :-1], 1e-15, 0)), reached[:-2], means[:, -1].clone(), mass)
            )
        moves, columns, rewards, masses = zip(*parts, strict=True)
        matrix, mean_reward = stack_rows(moves, columns, m), torch.cat(rewards)
        tried, mask = _in_reach(torch.stack(masses, 1)), None
        if data.next_action_mask is not None:
            mask = masks_at(centers, data.next_state[~data.terminated], data.next_action_mask[~data.terminated])[0]
        probs = None if policy is None else action_probabilities(policy, centers, n_actions, mask)

        all_tried = bool(tried.all())

        def backup(values: Tensor) -> Tensor:
            q = torch.addmv(mean_reward, matrix, values).view(-1, m).T
            return state_values(q if all_tried else fill_untried(q, tried), probs=probs, mask=mask)

        return backup

    def _action_kernels(self) -> list[Gaussians]:
        """The kernels at each action's states."""
        return self._kernels.get(
            (self.states, self.counts, self.inverse_widths),
            lambda: [
                Gaussians(part, self.inverse_widths) for part in self.warp(self.states).split(self.counts.tolist())
            ],
        )

    def _choose_widths(self, data: Transitions, tabular: bool) -> Tensor:
        """The inverse widths: as given, or else in proportion to the distance between neighbouring states."""
        state = self.warp(data.state.double())
        d, n_actions = state.shape[1], self.n_actions or 1
        if self.width is not None:
            return 1 / as_vector("width", self.width * d if len(self.width) == 1 else self.width, length=d).to(state)
        inverse = inverse_spreads(state)
        points = Scaling.of(state).standardize(state[distinct_rows(state)[0]])
        if len(points) == 1:
            return inverse
        probes = points[shuffled(len(points), self._generator(), self.device)[:_PROBES]]
        if tabular:  # so narrow that no state affects another
            squared_width = nearest(probes, points, 2)[1][:, 1].min() / 50**2
        else:  # wide enough for about 0.07·√n of an action's n states
            count = min(max(round(0.07 * math.sqrt(n_actions * len(points))), 1), len(points) - 1)
            squared_width = nearest(probes, points, count + 1)[1][:, -1].median() / d
        return inverse * squared_width.clamp_min(1e-12).rsqrt()


def _average(kernel: Gaussians, points: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
    """The ``(n, c)`` kernel means at some points, and the ``(n,)`` base-2 logarithms of the kernel sums.

    ``totals`` is a ``(c + 1, samples)`` matrix: c sums over the transitions at each sample, then their number.
    """
    means, masses = points.new_zeros(len(points), totals.shape[0] - 1), torch.full_like(points[:, 0], -math.inf)
    size = max(CHUNK_ENTRIES // max(totals.shape[1], 1), 16)
    for start in range(0, len(points) if totals.shape[1] else 0, size):
        exponents = kernel.exponents(points[start : start + size])
        peak = exponents.detach().amax(1)
        sums = totals @ exponents.sub_(peak[:, None]).clamp_min_(-_OUT_OF_REACH).exp2_().T
        means[start : start + size], masses[start : start + size] = (sums[:-1] / sums[-1]).T, peak + sums[-1].log2()
    return means, masses


def _in_reach(masses: Tensor) -> Tensor:
    """Whether each action has data near each state, from the logarithms of the kernel sums."""
    return masses >= masses.amax(1, keepdim=True) - _OUT_OF_REACH
