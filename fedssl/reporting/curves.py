"""Figures of metrics over rounds."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedssl.reporting.columns import is_share
from fedssl.reporting.drawing import panels
from fedssl.storage import RunRecord

_MOST_POINTS = 500

LEARNING = {
    "Accuracy": [
        *("probe/accuracy", "probe/val_accuracy", "knn/accuracy", "head/accuracy"),
        "classifier/accuracy",
    ],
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
            axes.fill_between(rounds, low, high, alpha=0.2, linewidth=0, label="95% interval")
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
        _finish(axes, "Eigenvalue", False)
        axes.set_title(title)
        # By hand, because a logarithmic axis writes its ticks as mathematics.
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(lambda power, _: f"{10**power:.2g}")
        axes.legend(fontsize=6, title="k-th", loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _finish(axes: Axes, quantity: str, in_percent: bool) -> None:
    axes.set(ylabel=quantity, xlabel="Round")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(alpha=0.25)
    if in_percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _thinned(rounds: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A long run's curve as the means of short stretches."""
    starts = np.arange(0, len(rounds), -(-len(rounds) // _MOST_POINTS))
    sizes = np.diff(starts, append=len(rounds))
    return np.add.reduceat(rounds, starts) / sizes, np.add.reduceat(values, starts) / sizes
