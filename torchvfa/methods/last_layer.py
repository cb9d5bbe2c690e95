"""Refitting the last linear layer of any value network by least squares (LS-DQN; Levine et al., 2017)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor, nn

from torchvfa.adapt import eliminate
from torchvfa.adapt.wiring import Target, find_heads, find_last_linear, module_input, target_tensors, unwrap
from torchvfa.data import Batches, Data, Transitions
from torchvfa.distributed import Communicator
from torchvfa.functional import Bounds, return_bounds, state_values
from torchvfa.inputs import check_choice, check_count, check_entries, check_finite, check_number
from torchvfa.linalg import jitter, ridge_inverse
from torchvfa.methods.core import Diagnostics, DivergenceError, TDTargets
from torchvfa.methods.core.feature_table import FeatureTable
from torchvfa.methods.core.moments import Moments, action_sums
from torchvfa.nn.rbf import AdaptiveRBF

_ROOM = 2**25  # float64 features kept between sweeps; beyond this the network is run again in each


@torch.no_grad()
def refit_last_layer(
    network: nn.Module,
    data: Data,
    *,
    gamma: float,
    method: str = "fitted_q",
    lam: float = 0.0,
    prior: float = 0.03,
    shared: float = 0.0,
    sweeps: int = 1,
    max_features: int | None = None,
    target: Target | None = None,
    process_group: Any = None,
) -> Diagnostics:
    """Solve, in place, for the weights and bias of the ``nn.Linear`` that gives ``network``'s output.

    Args:
        network: From ``(n, d)`` states to Q, ``(n, n_actions)``, or to V, ``(n, 1)``.
        data: Transitions, or a re-iterable of them. Maxima keep to their action masks.
        method: ``"fitted_q"`` regresses on r + γ·max Q′. ``"lstd"`` finds the greedy policy's fixed point.
        lam: λ, for ``"lstd"``. Traces follow the transitions in order, as far as each starts where the last ended.
        prior: A ridge penalty on the change in the weights, as a fraction of the features' mean square.
        shared: The prior variance of a change common to all actions' weights, relative to that of a change in one
            action's. Above zero, the values of rarely taken actions follow the others'.
        sweeps: The number of iterations of fitted Q iteration, or of policy iteration for ``"lstd"``.
        max_features: If given, only so many of the layer's inputs keep a weight, chosen by backward elimination.
            The rest are pruned if they are the units of an `AdaptiveRBF` that nothing else reads.
        target: A target network, or its tensors by name. It becomes a copy of the refitted network.
        process_group: In a distributed run, the ranks that pool their data and share the result. By default all.

    Returns:
        ``value/bellman_error`` after the refit, and ``basis/n_active``, the number of inputs fitted.
    """
    solver = _Solver(
        check_number("gamma", gamma, 0, 1),
        check_number("lam", lam, 0, 1),
        check_number("prior", prior, 0, strict=True),
        check_number("shared", shared, 0),
        check_count("sweeps", sweeps),
        Communicator.of(process_group),
    )
    solve = solver.lstd if check_choice("method", method, ("fitted_q", "lstd")) == "lstd" else solver.fitted_q
    if lam and method != "lstd":
        raise ValueError(f'lam needs method="lstd", got lam={lam} with method={method!r}.')
    limit = None if max_features is None else check_count("max_features", max_features)
    layer = _LastLayer(unwrap("network", network), data, solver.ranks)
    copies = target_tensors(target, layer.network, "")

    table = layer.table()
    weights = solve(table, layer.read())
    if limit is not None and len(layer.columns) > limit:
        weights = layer.thin(weights, table, limit)
        table = layer.table()
        weights = solve(table, weights)
    layer.write(weights)
    for name, tensor in layer.network.state_dict().items():
        if isinstance(copies.get(name), Tensor):
            copies[name].copy_(tensor)
    return {"value/bellman_error": solver.bellman_error(table, weights), "basis/n_active": len(layer.columns)}


class _LastLayer:
    """A network's last linear layer as ``(k, outputs)`` weights on features, of which the last stands for the bias."""

    def __init__(self, network: nn.Module, data: Data, ranks: Communicator) -> None:
        self.network, self._ranks = network, ranks
        sample = next(iter(Batches(data))).state[:2].cpu().numpy()
        self.name = find_last_linear(network, sample)
        self._linear = cast(nn.Linear, network.get_submodule(self.name))
        self._batches = Batches(data, self._prepare)
        self.columns = torch.arange(self._linear.in_features, device=self._linear.weight.device)
        self._sources: dict[AdaptiveRBF, int] = {}  # the layers that nothing else reads, each with its first column
        for module in network.modules():
            if isinstance(module, AdaptiveRBF) and self.name in (heads := find_heads(network, module, sample)):
                free = heads[self.name] + (~module.active).nonzero()
                self.columns = self.columns[~torch.isin(self.columns, free)]
                if len(heads) == 1:
                    self._sources[module] = heads[self.name]

    def table(self) -> FeatureTable:
        return FeatureTable(self._features, self._batches, room=_ROOM)

    def read(self) -> Tensor:
        bias = [] if self._linear.bias is None else [self._linear.bias[None]]
        return torch.cat([self._linear.weight.mT[self.columns], *bias]).double()

    def write(self, weights: Tensor) -> None:
        weights = weights.to(self._linear.weight.dtype).contiguous()
        self._ranks.broadcast([weights])
        if not weights.isfinite().all():
            raise DivergenceError("The refit found no finite weights. Raise prior, or lower gamma.")
        self._linear.weight[:, self.columns] = weights[: len(self.columns)].mT
        if self._linear.bias is not None:
            self._linear.bias.copy_(weights[-1])

    def thin(self, weights: Tensor, table: FeatureTable, limit: int) -> Tensor:
        """Keep ``limit`` columns, and return their weights, refitted to make up for the other columns."""
        size, gram = len(self.columns), weights.new_zeros(len(weights), len(weights))
        for chunk in table:
            gram.addmm_(chunk.phi.mT, chunk.phi)
        self._ranks.add_up([gram])
        is_bias = torch.arange(len(weights), device=weights.device) >= size
        removed, weights = eliminate(gram + jitter(gram).diag(), weights, at_least=size - limit, spared=is_bias)
        self._ranks.broadcast([removed])
        self.write(weights.masked_fill(removed[:, None], 0))
        for source, first in self._sources.items():
            source.prune(source.slots[torch.isin(first + source.slots, self.columns[removed[:size]])])
        self.columns = self.columns[~removed[:size]]
        return weights[~removed]

    def _features(self, state: Tensor) -> Tensor:
        phi = module_input(self.network, self._linear, state.to(self._linear.weight))[:, self.columns].double()
        check_finite("The last layer's input", phi)
        return phi if self._linear.bias is None else nn.functional.pad(phi, (0, 1), value=1.0)

    def _prepare(self, batch: Transitions) -> Transitions:
        outputs = self._linear.out_features
        if outputs > 1:
            if batch.action is None:
                raise ValueError(f"data must have actions, since network has {outputs} outputs, got none.")
            check_entries("action", batch.action, batch.action < outputs, f"indices of the network's {outputs} outputs")
            if batch.action_mask is not None and batch.action_mask.shape[1] != outputs:
                width = batch.action_mask.shape[1]
                raise ValueError(f"action_mask must have an entry for each of the {outputs} outputs, got {width}.")
        return batch.to(self._linear.weight.device)


def _n_actions(weights: Tensor) -> int | None:
    """A single output is V."""
    return weights.shape[1] if weights.shape[1] > 1 else None


def _greedy_in(weights: Tensor) -> Tensor | None:
    return weights if _n_actions(weights) else None


@dataclass(frozen=True)
class _Solver:
    """Solves A·w + P·(w − start) = b, where P is the prior's precision."""

    gamma: float
    lam: float
    prior: float
    shared: float
    sweeps: int
    ranks: Communicator

    def lstd(self, table: FeatureTable, start: Tensor) -> Tensor:
        weights = start
        for _ in range(self.sweeps):
            moments = self._moments(table, weights, self.gamma)
            weights = self._factor(moments, start)(moments.targets)
        return weights

    def fitted_q(self, table: FeatureTable, start: Tensor) -> Tensor:
        solve, n_actions = self._factor(self._moments(table, start, 0.0), start), _n_actions(start)
        weights, bounds = start, self._bounds(table, start)
        for _ in range(self.sweeps):
            sums = start.new_zeros(start.mT.shape)
            for chunk in table:
                targets = TDTargets.of(chunk.data, gamma=self.gamma, n_actions=n_actions)
                sums += action_sums(chunk, targets(chunk.predict(weights).next_values, bounds), n_actions)
            self.ranks.add_up([sums])
            weights = solve(sums)
        return weights

    def bellman_error(self, table: FeatureTable, weights: Tensor) -> float:
        totals = weights.new_zeros(2)
        for chunk in table:
            values = chunk.predict(weights)
            backup = chunk.backup(_greedy_in(weights), gamma=self.gamma, n_actions=_n_actions(weights))
            errors = backup.errors(values.values, values.next_values, chunk.data.reward)
            totals[0] += errors.square().sum()
            totals[1] += len(errors)
        self.ranks.add_up([totals])
        return float((totals[0] / totals[1]).sqrt())

    def _bounds(self, table: FeatureTable, start: Tensor) -> Bounds:
        """Bounds on the targets, from the rewards and the present values. Without them fitted Q can diverge."""
        ranges = [Bounds(0, 0)]  # a sample need not show that episodes end
        for chunk in table:
            mask = chunk.data.next_legal if _n_actions(start) else None
            ranges.append(Bounds.of(state_values(chunk.predict(start).next_values, mask=mask)))
            ranges.append(return_bounds(chunk.data.reward, chunk.data.discount(self.gamma)))
        return reduce(Bounds.union, self.ranks.gather(reduce(Bounds.union, ranges)))

    def _moments(self, table: FeatureTable, weights: Tensor, gamma: float) -> Moments:
        """A and b for the policy that is greedy in ``weights``, over the data of all ranks."""
        moments = Moments.of(table, _greedy_in(weights), gamma=gamma, lam=self.lam, n_actions=_n_actions(weights))
        self.ranks.add_up(moments.totals())
        return moments

    def _factor(self, moments: Moments, start: Tensor) -> Callable[[Tensor], Tensor]:
        """The map from n·b, ``(outputs, k)``, to the ``(k, outputs)`` weights."""
        k, outputs = start.shape
        ridge = self.prior * moments.scales.mean_squares.mean().clamp_min(1e-300)
        matrix = moments.matrix
        explained = matrix @ start.mT.reshape(-1, 1)
        # Across actions the prior's covariance is I + shared·11ᵀ, whose inverse is I less a constant.
        matrix.view(outputs, k, outputs, k).diagonal(0, 1, 3).sub_(ridge * self.shared / (1 + outputs * self.shared))
        inverse, count = ridge_inverse(matrix, ridge.expand(len(matrix))), moments.scales.count
        return lambda sums: start + inverse(sums.reshape(-1, 1) / count - explained).reshape(outputs, k).mT
