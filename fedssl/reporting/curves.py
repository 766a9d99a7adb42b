"""Figures of metrics over rounds."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from fedssl.reporting.comparison import Comparison, is_share
from fedssl.reporting.drawing import label, panels, wrapped
from fedssl.storage import RunRecord

_MOST_POINTS = 500
_MOST_CURVES = 20

LEARNING = {
    "Accuracy": ["probe/accuracy", "probe/val_accuracy", "knn/accuracy", "head/accuracy"],
    "Loss": ["train/loss", "train/objective"],
    "Effective rank": ["rank/effective", "rank/projection"],
}
DIAGNOSTICS = {
    "Mutual information, nats": ["mi/bound", "mi/local", "mi/client", "mi/ceiling"],
    "Naming the client": ["verification/accuracy"],
    "Alignment and uniformity": ["geometry/alignment", "geometry/uniformity"],
    "Client drift": ["drift/mean", "update/norm"],
    "Agreement between updates": ["drift/agreement"],
    "Probe accuracy by client": ["probe_clients/mean", "probe_clients/worst_tenth"],
    "Privacy spent": ["privacy/epsilon"],
}
TEMPERATURES = {
    "Temperature": ["temperature/mean", "temperature/p05", "temperature/p95"],
    "Entropy over negatives": ["temperature/entropy"],
    "The hardest negative's share": ["temperature/hardest_share"],
}
_SPECTRA = {"features": "Features", "projection": "Projections", "cross": "Across the two views"}


def curves(run: RunRecord, groups: dict[str, list[str]]) -> Figure | None:
    """A panel for each group of which the run has any metric."""
    found = {t: [m for m in metrics if len(run.curve(m)[0])] for t, metrics in groups.items()}
    found = {title: metrics for title, metrics in found.items() if metrics}
    if not found:
        return None
    figure, all_axes = panels(len(found))
    for axes, (title, metrics) in zip(all_axes, found.items(), strict=True):
        for metric in metrics:
            rounds, values = _thinned(*run.curve(metric))
            style = "--" if metric.endswith("ceiling") else ".-" if len(rounds) < 30 else "-"
            axes.plot(rounds, values, style, label=metric)
        if "probe/accuracy" in metrics:
            (rounds, low), (_, high) = (run.curve(f"probe/accuracy_{e}") for e in ("low", "high"))
            axes.fill_between(rounds, low, high, alpha=0.2, linewidth=0)
        _finish(axes, title, is_share(metrics[0]))
        axes.legend(fontsize=8)
    return figure


def spectra(run: RunRecord) -> Figure | None:
    if "spectrum_features/001" not in run.summary:
        return None
    figure, all_axes = panels(len(_SPECTRA), height=3.2)
    for axes, (name, title) in zip(all_axes, _SPECTRA.items(), strict=True):
        metrics = sorted(m for m in run.summary if m.startswith(f"spectrum_{name}/"))
        colours = colormaps["viridis"](np.linspace(0, 0.9, len(metrics)))
        largest = np.nanmax(run.curve(metrics[0])[1], initial=1e-12)
        for metric, colour in zip(metrics, colours, strict=True):
            rounds, values = run.curve(metric)
            shown = np.log10(values.clip(min=1e-7 * largest))
            axes.plot(rounds, shown, color=colour, label=str(int(metric[-3:])))
        _finish(axes, title, False)
        # By hand, because a logarithmic axis writes its ticks as mathematics.
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda power, _: f"{10**power:.2g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.legend(fontsize=6, title="k-th", loc="upper left", bbox_to_anchor=(1, 1))
    all_axes[0].set_ylabel("eigenvalue")
    return figure


def compared(comparison: Comparison) -> Figure:
    """Each group's mean curve within its runs' range, and every run's last value."""
    metric, groups = comparison.metric, list(comparison.groups.items())[:_MOST_CURVES]
    names = [wrapped(name, 44) for name, _ in groups]
    lines = max(name.count("\n") + 1 for name in names)
    figure, (left, right) = panels(2, height=max(3.4, 0.8 + (0.1 + 0.15 * lines) * len(groups)))
    palette = colormaps["tab10" if len(groups) <= 10 else "tab20"]
    for place, (_, runs) in enumerate(groups):
        each = [dict(zip(*run.curve(metric), strict=True)) for run in runs]
        rounds = sorted(set.intersection(*map(set, each)))
        values = np.array([[curve[round] for round in rounds] for curve in each])
        colour = palette(place)
        left.plot(rounds, values.mean(axis=0), color=colour)
        left.fill_between(rounds, values.min(0), values.max(0), color=colour, alpha=0.2, lw=0)
        lasts = [run.summary[metric] for run in runs]
        right.plot(lasts, [place] * len(runs), "o", color=colour, alpha=0.7)
    _finish(left, f"{label(metric, 40)}: mean and range of seeds", is_share(metric))
    right.set_yticks(range(len(groups)), names, fontsize=8)
    right.set(title="Each run's last value", ylim=(len(groups) - 0.5, -0.5))
    right.xaxis.set_major_locator(MaxNLocator(4))
    if is_share(metric):
        right.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _finish(axes: Axes, title: str, in_percent: bool) -> None:
    axes.set(title=title, xlabel="round")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(alpha=0.25)
    if in_percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _thinned(rounds: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A long run's curve as the means of short stretches."""
    starts = np.arange(0, len(rounds), -(-len(rounds) // _MOST_POINTS))
    sizes = np.diff(starts, append=len(rounds))
    return np.add.reduceat(rounds, starts) / sizes, np.add.reduceat(values, starts) / sizes
