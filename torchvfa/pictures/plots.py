"""Drawing with matplotlib."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import EllipseCollection
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import StepPatch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from torchvfa.pictures.subject import POLICY, VALUE, Subject
from torchvfa.pictures.views import View

_GREY = "#d9d9d9"
# Okabe & Ito's colours, which colour-blind readers can tell apart.
_ACTION_COLORS = ["#0072b2", "#f0e442", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "#000000"]
_MOST_BARS = 10  # as many variables or actions as there is room to name
_LONGEST_NAME = 22


def render(subject: Subject, axes: tuple[int, int] | None) -> dict[str, np.ndarray]:
    """The pixels of each picture, by log key."""
    # A name may hold a character that the font lacks.
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return {key: _pixels(plot) for key, plot in _plots(subject, View(subject, axes))}


def _plots(subject: Subject, view: View) -> Iterator[tuple[str, Axes]]:
    answers = subject.answers(view.states, view.masks)
    yield VALUE, _numbers("Value", view, answers[VALUE])
    if POLICY in answers:
        yield from _policy(view, answers[POLICY], subject.action_names)
    if len(subject.variables) > 1:
        yield "value/importance", _importances(subject)
    yield "value/visits", _visits(view)
    if subject.units is not None and len(subject.units[0]) and all(axis.variable.start is None for axis in view.axes):
        yield "basis/units", _units(view, *(part.detach().to("cpu", torch.float64) for part in subject.units))
    for key, layer in subject.maps(view.states).items():
        yield key, _numbers(_title(key), view, layer.cpu())
    for key, (label, x, y) in subject.curves.items():
        plot = _new_plot(_title(key))
        plot.plot(x.cpu(), y.cpu(), linewidth=1)
        plot.set(xlabel=label, xscale="log" if len(x) and 0 < x.min() < x.max() / 50 else "linear")
        yield key, plot


def _numbers(title: str, view: View, numbers: Tensor, colors: str = "viridis") -> Axes:
    plot = _state_plot(title, view, "mean over other variables")
    _show(plot, view, view.lay_out(numbers), cmap=colors)
    return plot


def _policy(view: View, actions: Tensor, names: Sequence[str] | None) -> Iterator[tuple[str, Axes]]:
    if not actions.is_floating_point():
        yield POLICY, _choices(view, actions, names)
        return
    columns = actions.reshape(len(actions), -1).T
    for i, column in enumerate(columns):
        name = names[i] if names and len(names) == len(columns) else f"action[{i}]"
        yield POLICY + f"_{i}" * (i > 0), _numbers(f"Policy: {_label(name)}", view, column, "plasma")


def _choices(view: View, actions: Tensor, names: Sequence[str] | None) -> Axes:
    count = max(len(names or ()), int(actions.max()) + 1)
    plot = _state_plot("Greedy action", view, "most common over other variables")
    few = count <= len(_ACTION_COLORS)
    colors = ListedColormap(_ACTION_COLORS[:count]) if few else colormaps["turbo"].resampled(count)
    scale = _show(plot, view, view.lay_out(actions), cmap=colors, vmin=-0.5, vmax=count - 0.5)
    ticks = range(0, count, -(-count // _MOST_BARS))
    scale.set_yticks(ticks, [_label(names[i]) if names and i < len(names) else str(i) for i in ticks], fontsize=9)
    scale.set_ylim(-0.5, count - 0.5)
    return plot


def _visits(view: View) -> Axes:
    plot = _state_plot("Visits, relative to the most", view)
    visits = (view.visits / view.visits.max()).where(view.visited, torch.nan)
    _show(plot, view, visits, cmap="magma", norm=LogNorm()).yaxis.set_major_formatter("{x:g}")
    return plot


def _units(view: View, centers: Tensor, widths: Tensor) -> Axes:
    """A dot at each centre, and a line or an ellipse that reaches one width out."""
    plot = _state_plot(f"{len(centers):,} units, with their widths", view)
    columns = [axis.variable.columns.start for axis in view.axes]
    ranges = torch.tensor([high - low for low, high in (axis.extent for axis in view.axes)])
    centers, widths = centers[:, columns], widths[:, columns].minimum(10 * ranges)  # a width may be infinite
    color = (0.0, 0.45, 0.7, min(0.7, 4 / len(centers) ** 0.5))  # fainter when there are many
    if len(view.axes) == 1:
        order = centers[:, 0].argsort()
        plot.errorbar(
            centers[order, 0].numpy(), range(len(order)), xerr=widths[order, 0].numpy(), fmt="k.", ecolor=color
        )
        plot.set(ylabel="unit")
        return plot
    _image(plot, view, torch.where(view.visited, 0, torch.nan), cmap=ListedColormap(["white"]))
    style: dict[str, Any] = {"facecolors": "none", "edgecolors": color, "linewidths": 0.6, "units": "xy"}
    diameters = (2 * widths).T.numpy()
    plot.add_collection(
        EllipseCollection(diameters[0], diameters[1], 0, offsets=centers, offset_transform=plot.transData, **style)
    )
    plot.scatter(centers[:, 0], centers[:, 1], s=5, c="black", linewidths=0)
    return plot


def _importances(subject: Subject) -> Axes:
    plot = _new_plot("Importance", "share of the change when a variable is shuffled")
    shown, shares = subject.ranking()[:_MOST_BARS], subject.importances
    height, places = 0.8 / len(shares), np.arange(len(shown))
    for i, (key, share) in enumerate(shares.items()):
        label, color = ("value", _ACTION_COLORS[0]) if key == VALUE else ("action", _ACTION_COLORS[2])
        plot.barh(places - 0.4 + (i + 0.5) * height, share[shown].tolist(), height, label=label, color=color)
    plot.set_yticks(places, [_label(subject.variables[i].name) for i in shown], fontsize=9)
    plot.set(ylim=(len(shown) - 0.5, -0.5), xlim=(0, None))
    plot.legend(loc="lower right", frameon=False, fontsize=9, handlelength=1, borderpad=0)
    return plot


def _state_plot(title: str, view: View, if_averaged: str = "") -> Axes:
    """An empty plot over the variables of a view."""
    notes = [if_averaged] * bool(view.averages and if_averaged) + ["grey: never visited"] * (not view.visited.all())
    plot = _new_plot(title, "; ".join(notes))
    for axis, side, limits in zip(view.axes, (plot.xaxis, plot.yaxis), ("xlim", "ylim"), strict=False):
        side.set_label_text(_label(axis.variable.name))
        side.set_major_locator(MaxNLocator(5, integer=axis.whole, steps=[1, 2, 5, 10]))
        plot.set(**{limits: axis.extent})
    return plot


def _show(plot: Axes, view: View, grid: Tensor, **colors: Any) -> Axes:
    """Draw a grid as an image or a line, and return the axes whose y axis shows the values."""
    if len(view.axes) == 2:
        return plot.figure.colorbar(_image(plot, view, grid, **colors), fraction=0.06, pad=0.03).ax
    (axis,) = view.axes
    edges = np.linspace(*axis.extent, len(grid) + 1)
    plot.add_artist(StepPatch(~view.visited.numpy(), edges, color=_GREY, lw=0, transform=plot.get_xaxis_transform()))
    plot.plot(axis.ticks, grid, "." if axis.whole else "-", color=_ACTION_COLORS[0])
    return plot


def _image(plot: Axes, view: View, grid: Tensor, **colors: Any) -> Any:
    plot.set_facecolor(_GREY)  # which shows through NaN
    extent = (*view.axes[0].extent, *view.axes[1].extent)
    return plot.imshow(grid.T.numpy(), origin="lower", extent=extent, aspect="auto", interpolation="nearest", **colors)


def _new_plot(title: str, note: str = "") -> Axes:
    figure = Figure(figsize=(4.2, 2.75), dpi=160)  # fits a TensorBoard card, and is legible at half size
    FigureCanvasAgg(figure)
    figure.text(0.5, 0.935, title, ha="center", fontsize=11)
    figure.text(0.5, 0.875, note, ha="center", fontsize=9, color="#444444")
    return figure.add_subplot()


def _pixels(plot: Axes) -> np.ndarray:
    """Render a plot, with margins that fit its labels. Measuring only those is far quicker than a layout engine."""
    figure: Any = plot.figure
    font = plot.yaxis.label.get_fontproperties()

    def room(axes: Axes) -> float:
        ruler, texts = figure.canvas.get_renderer(), (label.get_text() for label in axes.get_yticklabels())
        widths = [ruler.get_text_width_height_descent(text, font, False)[0] for text in texts]
        return (max(widths, default=0) + 24 + 34 * bool(axes.get_ylabel())) / figure.bbox.width

    right = 1 - room(figure.axes[1]) if len(figure.axes) > 1 else 0.96
    figure.subplots_adjust(left=room(plot), right=right, top=0.85, bottom=0.17)
    figure.canvas.draw()
    return np.asarray(figure.canvas.buffer_rgba())[..., :3]


def _title(key: str) -> str:
    return key.rpartition("/")[2].replace("_", " ").capitalize()


def _label(name: str) -> str:
    """A user-supplied name, shortened to fit, and escaped so that matplotlib does not read it as a formula."""
    text = " ".join(str(name).split())
    return (text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 1]}…").replace("$", r"\$")
