"""Draws the figures of `fedssl compare`: each condition's mean curve, and each run's last value.

A *condition* is a set of runs that differ only by seed. A *block* is the comparison within one
value of `--columns`, and gets a panel of its own.
"""

import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from fedssl.reporting.columns import MEGABYTE, Axis, by_seed, spent
from fedssl.reporting.comparison import Comparison
from fedssl.reporting.drawing import label
from fedssl.reporting.pivot import Blocks, row_names
from fedssl.storage import RunRecord

# A figure shows no more conditions than it has colours for.
MAX_CONDITIONS = 20

_AXIS_TITLES = {
    "rounds": "Round",
    "images": "Images seen",
    "bytes": "Megabytes sent",
    "seconds": "Seconds of training",
    "simulated": "Simulated seconds",
}
# Okabe and Ito's colours, which the colour-blind can tell apart. Markers do that in grey print.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = "os^Dv<>PX"
_MARKERS_PER_CURVE = 12
# The style of the line that marks a target, or the score without training.
_REFERENCE_LINE: dict[str, Any] = {"color": "0.35", "linewidth": 0.9, "linestyle": ":"}
_LINE_HEIGHT, _PANEL_WIDTH, _PAGE_WIDTH = 0.16, 3.3, 6.8  # inches
_LETTERS_PER_INCH = 14

# The arguments of `Axes.plot` for each condition, by its name.
Styles = dict[str, dict[str, Any]]


def compared(comparison: Comparison, x: Axis = "rounds", target: float | None = None) -> Figure:
    """Returns a figure for the screen: curves on the left, and last values on the right.

    Args:
        comparison: The conditions and the metric. A metric without curves gets only the last
            values.
        x: What the curves are drawn against.
        target: A score to mark with a line.
    """
    styles, has_curves = _styles(list(comparison.conditions)), _has_curves(comparison)
    height = max(3.4, 0.8 + _height_of_names(styles, 44))
    figure, panels = Figure((10, height), layout="constrained"), 2 if has_curves else 1
    if has_curves:
        _draw_curves(figure.add_subplot(1, panels, 1), comparison, styles, x, target)
    _draw_last_values(figure.add_subplot(1, panels, panels), comparison, styles, 44)
    _add_legend(figure, [comparison], styles, has_curves, target)
    return figure


def for_paper(blocks: Blocks, x: Axis = "rounds", target: float | None = None) -> Figure:
    """Returns a figure for print, with a panel for each block.

    A panel shows the curves, or the last values if any run lacks a curve. The figure is as wide as
    a paper's column, or with several blocks as its page, so that its text needs no scaling.
    """
    styles, has_curves = _styles(row_names(blocks)), all(map(_has_curves, blocks.values()))
    columns = min(len(blocks), 3)
    rows = math.ceil(len(blocks) / columns)
    height = 2.3 if has_curves else 0.9 + _height_of_names(styles, 22)
    size = min(_PANEL_WIDTH * columns, _PAGE_WIDTH), height * rows
    figure = Figure(size, dpi=300, layout="constrained")
    for index, (title, block) in enumerate(blocks.items()):
        first = next(iter(figure.axes), None)
        shared = {"sharey": first, "sharex": None if has_curves else first}
        axes = figure.add_subplot(rows, columns, index + 1, **shared)
        if has_curves:
            _draw_curves(axes, block, styles, x, target)
        else:
            _draw_last_values(axes, block, styles, 22)
        axes.set_title(_wrap(title, 30))
        if index % columns:  # only the first panel of a row labels the shared axis
            axes.set_ylabel("")
            axes.tick_params(labelleft=False)
    _add_legend(figure, list(blocks.values()), styles, has_curves, target)
    return figure


def curve_rows(blocks: Blocks) -> list[list[str]]:
    """Returns the plotted curves as rows for a CSV file, with a header.

    There is a row for each evaluation of each run, with the metric and its position on each `Axis`.
    """
    metric, axes = next(iter(blocks.values())).metric, get_args(Axis)
    all_runs = [run for block in blocks.values() for run in block.runs]
    if not any("time/simulated_s" in run.results for run in all_runs):
        axes = tuple(axis for axis in axes if axis != "simulated")
    rows = [["column", "group", "run", "seed", *axes, metric]]
    for heading, block in blocks.items():
        for name, runs in block.conditions.items():
            for run in runs:
                rounds, values = run.curve(metric)
                identity = [heading, name, str(run.folder.path), str(run.summary["seeds"]["run"])]
                points = zip(*(spent(run, x, rounds) for x in axes), values, strict=True)
                rows += [[*identity, *(f"{value:.15g}" for value in point)] for point in points]
    has_headings = any(blocks)
    return rows if has_headings else [row[1:] for row in rows]


def _draw_curves(
    axes: Axes, block: Comparison, styles: Styles, x: Axis, target: float | None
) -> None:
    """Draws each condition's mean curve, within a band from its lowest run to its highest."""
    unit = block.column.unit
    for name, style in styles.items():
        if name not in block.conditions:
            continue
        positions, values = _aligned_curves(block.conditions[name], block.metric, x)
        positions, values = positions / (MEGABYTE if x == "bytes" else 1), values / unit.size
        every = math.ceil(len(positions) / _MARKERS_PER_CURVE)
        axes.plot(positions, values.mean(axis=0), markevery=every, **style)
        band = {"color": style["color"], "alpha": 0.18, "linewidth": 0}
        axes.fill_between(positions, values.min(axis=0), values.max(axis=0), **band)
    if target is not None:
        axes.axhline(target / unit.size, **_REFERENCE_LINE)
    words = block.names.words
    quantity = f"{block.metric} ({unit.symbol})" if unit.symbol else block.metric
    axes.set(
        xlabel=words.get(x, _AXIS_TITLES[x]), ylabel=_wrap(words.get(block.metric, quantity), 30)
    )
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=x == "rounds"))
    if x == "images":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)


def _aligned_curves(
    runs: Sequence[RunRecord], metric: str, x: Axis
) -> tuple[np.ndarray, np.ndarray]:
    """Returns positions on the x axis, and the runs x positions values of the metric there.

    Runs that were measured at different rounds are interpolated, over the range that all of them
    cover.
    """
    all_rounds, all_values = zip(*(run.curve(metric) for run in runs), strict=True)
    all_positions = [spent(run, x, rounds) for run, rounds in zip(runs, all_rounds, strict=True)]
    if len(set(map(tuple, all_rounds))) == 1:
        return np.mean(all_positions, axis=0), np.array(all_values)
    positions = np.unique(np.concatenate(all_positions))
    first, last = max(at[0] for at in all_positions), min(at[-1] for at in all_positions)
    positions = positions[(first <= positions) & (positions <= last)]
    curves = zip(all_positions, all_values, strict=True)
    return positions, np.array([np.interp(positions, at, values) for at, values in curves])


def _draw_last_values(axes: Axes, block: Comparison, styles: Styles, name_width: int) -> None:
    """Draws a row for each condition, with a dot for each run.

    Without curves to show the start, a line marks the score without training.
    """
    column, scale = block.column, block.column.unit.size
    for row, name in enumerate(styles):
        runs = block.conditions.get(name, ())
        dots: dict[str, Any] = styles[name] | {"linestyle": "", "alpha": 0.8}
        axes.plot([column.of(run) / scale for run in runs], [row] * len(runs), **dots)
        if runs and not _has_curves(block):
            start = np.mean([column.at_start(run) for run in runs]) / scale
            axes.plot([start] * 2, [row - 0.5, row + 0.5], **_REFERENCE_LINE)
    axes.set_yticks(range(len(styles)), [_wrap(name, name_width) for name in styles], fontsize=8)
    axes.set(xlabel=_wrap(column.heading(block.names), 40), ylim=(len(styles) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="x", alpha=0.25)


def _add_legend(
    figure: Figure, blocks: list[Comparison], styles: Styles, has_curves: bool, target: float | None
) -> None:
    """Puts the legend under the panels, and makes the figure taller by as much as that takes."""
    width, height = figure.get_size_inches()
    letters, column, title = int(_LETTERS_PER_INCH * width), blocks[0].column, None
    conditions = [runs for block in blocks for runs in block.conditions.values()]
    if has_curves:
        entries = [Line2D([], [], label=_wrap(name, letters), **s) for name, s in styles.items()]
        if target is not None:
            entries.append(Line2D([], [], label="Target", **_REFERENCE_LINE))
        counts = [len(by_seed(runs, column.of)) for runs in conditions]
        if max(counts) > 1:
            seeds = " to ".join(map(str, sorted({min(counts), max(counts)})))
            title = f"Mean and range of {seeds} seeds"
    else:
        entries = [Line2D([], [], color="0.35", marker="o", ls="", ms=4, label="One run")]
        if any(not np.isnan(column.at_start(runs[0])) for runs in conditions):
            entries.append(Line2D([], [], label="Untrained", **_REFERENCE_LINE))

    labels = [str(entry.get_label()) for entry in entries]
    columns = max(letters // (max(map(len, labels)) + 6), 1)
    lines = math.ceil(sum(map(_count_lines, labels)) / columns) + bool(title)
    figure.set_size_inches(width, height + (_LINE_HEIGHT + 0.02) * lines)
    sizes: dict[str, Any] = {"fontsize": 8, "title_fontsize": 8, "columnspacing": 1.2}
    figure.legend(handles=entries, loc="outside lower center", ncols=columns, title=title, **sizes)


def _has_curves(block: Comparison) -> bool:
    """Returns whether every run measured the metric during training, and not only afterwards."""
    return all(len(run.curve(block.metric)[0]) for run in block.runs)


def _styles(names: Sequence[str]) -> Styles:
    """Returns a colour and a marker for each of the first `MAX_CONDITIONS` names."""
    many = map(colormaps["tab20"], range(MAX_CONDITIONS))
    colours = _COLOURS if len(names) <= len(_COLOURS) else many
    return {
        name: {"color": colour, "marker": marker, "markersize": 3.5, "linewidth": 1.3}
        for name, colour, marker in zip(names, colours, itertools.cycle(_MARKERS), strict=False)
    }


def _height_of_names(styles: Styles, width: int) -> float:
    """Returns the inches that the conditions' names take as rows, wrapped to this many letters."""
    lines = max(_count_lines(_wrap(name, width)) for name in styles)
    return (0.1 + _LINE_HEIGHT * lines) * len(styles)


def _count_lines(text: str) -> int:
    return text.count("\n") + 1


def _wrap(text: str, width: int) -> str:
    """Returns the text on several lines. It is never cut, as its end may tell names apart."""
    return "\n".join(label(line, width) for line in textwrap.wrap(text, width))
