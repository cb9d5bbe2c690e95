"""Projecting a function of states onto a grid over one or two state variables."""

import torch
from torch import Tensor

from torchvfa.data.states import Scaling
from torchvfa.nn.interpolators.points import nearest
from torchvfa.pictures.subject import Subject, Variable

_CELLS = 80  # along an axis: about as many as a TensorBoard card has room for
_VISITED = 0.1  # the weight of one state at about two bandwidths. A cell with less counts as never visited


class Axis:
    """The grid cells along one variable, and the kernel weight of each visited state in each cell.

    Attributes:
        whole: Whether there is a cell for each whole number.
        ticks: The ``(cells,)`` centres.
        weights: ``(cells, n)``, 1 for a state at a cell's centre.
    """

    def __init__(self, variable: Variable, states: Tensor, bandwidth: float) -> None:
        self.variable = variable
        values = variable.read(states)
        low, high = _span(values)
        self.whole = variable.start is not None or (high - low <= _CELLS and bool((values == values.round()).all()))
        if variable.start is not None:
            low, high = variable.start, variable.start + states[:, variable.columns].shape[1] - 1
        if self.whole:
            self.ticks = torch.arange(round(low), round(high) + 1, dtype=torch.float64)
            self.weights = (self.ticks[:, None] == values).double()
        else:
            low, high = (low, high) if low < high else (low - 0.5 - abs(low) / 2, high + 0.5 + abs(high) / 2)
            self.ticks = torch.linspace(low, high, _CELLS, dtype=torch.float64)
            distances = (self.ticks[:, None] - values) / (bandwidth * (high - low))
            self.weights = (-0.5 * distances.square().clamp_max(100)).exp()  # clamped, as denormals are slow

    @property
    def extent(self) -> tuple[float, float]:
        """The outer edges of the first and the last cell."""
        half = float(self.ticks[1] - self.ticks[0]) / 2 if len(self.ticks) > 1 else 0.5
        return float(self.ticks[0]) - half, float(self.ticks[-1]) + half


class View:
    """A grid over one or two variables.

    If no other variable varies, a cell shows the function at its centre. Otherwise it shows the mean over the nearby
    visited states, or their most common action. A slice at fixed values of the other variables would mostly show states
    that never occur.

    Attributes:
        averages: Whether cells show such means.
        states, masks: Where to evaluate the function for `lay_out`.
        visits, visited: The total weight of the visited states near each cell, and whether that counts as visited.
    """

    def __init__(self, subject: Subject, axes: tuple[int, int] | None = None) -> None:
        states, variables = subject.states, subject.variables
        varies = (states != states[0]).any(0)
        varying = {i for i, variable in enumerate(variables) if varies[variable.columns].any()}
        if axes is None or len(variables) == 1:
            ranked = list(varying) if len(varying) <= 2 else [i for i in subject.ranking() if i in varying]
            shown = sorted(ranked[:2]) or [0]
        elif max(axes) < len(variables) and axes[0] != axes[1]:
            shown = list(axes)
        else:
            raise ValueError(f"axes must be two different variables below {len(variables)}, got {axes}.")
        self.averages = not varying <= set(shown)
        # About the spacing of the states, so that an evenly visited region has no holes. Means need a wider one.
        bandwidth = max(0.01, (1.2 if self.averages else 0.6) / len(states) ** 0.5)
        self.axes = [Axis(variables[i], states, bandwidth) for i in shown]
        self.visits = self._total(torch.ones(len(states), dtype=torch.float64))
        self.visited = self.visits > _VISITED
        self._on_grid = not self.averages and all(axis.variable.start is None for axis in self.axes)
        self.states, self.masks = self._grid(subject) if self._on_grid else (states, subject.masks)

    def lay_out(self, answers: Tensor) -> Tensor:
        """The grid of ``(n,)`` numbers or action indices at `states`, with NaN in the unvisited cells."""
        if self._on_grid:
            grid = answers.reshape(self.visits.shape)
        elif answers.is_floating_point():
            grid = self._total(answers.double()) / self.visits
        else:
            actions = answers.unique()
            votes = [self._total(torch.ones(()), answers == action) for action in actions]
            grid = actions[torch.stack(votes).argmax(0)]
        return grid.double().where(self.visited, torch.nan)

    def _total(self, numbers: Tensor, among: Tensor | slice = slice(None)) -> Tensor:
        """Each cell's weighted sum of a number for each visited state."""
        first, *second = (axis.weights[:, among] for axis in self.axes)
        return (first * numbers) @ second[0].T if second else (first * numbers).sum(1)

    def _grid(self, subject: Subject) -> tuple[Tensor, Tensor | None]:
        """The centre of each cell, with the legal actions of the nearest visited state."""
        states = subject.states[0].repeat(self.visits.numel(), 1)
        centers = torch.cartesian_prod(*(axis.ticks for axis in self.axes)).reshape(len(states), -1)
        states[:, [axis.variable.columns.start for axis in self.axes]] = centers
        if subject.masks is None:
            return states, None
        scaling = Scaling.of(subject.states)
        neighbors = nearest(scaling.standardize(states), scaling.standardize(subject.states), 1)[0]
        return states, subject.masks[neighbors[:, 0]]


def _span(values: Tensor) -> tuple[float, float]:
    """The range of ``values``, without any outliers that would squeeze the rest into a corner."""
    low, high = values.quantile(values.new_tensor([0.02, 0.98])).tolist()
    kept = values[(values >= 2 * low - high) & (values <= 2 * high - low)] if low < high else values
    return float(kept.min()), float(kept.max())
