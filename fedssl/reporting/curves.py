"""Draws a run's metrics against its rounds, for its report."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedssl.reporting.columns import is_share
from fedssl.reporting.drawing import panels
from fedssl.storage import RunRecord

# The metrics of each panel of a figure, by the panel's title.
Panels = Mapping[str, Sequence[str]]

LEARNING: Panels = {
    "Accuracy": [
        "probe/accuracy",
        "probe/val_accuracy",
        "knn/accuracy",
        "head/accuracy",
        "classifier/accuracy",
    ],
    "IoU": ["classifier/iou"],
    "AUROC": ["classifier/auroc"],
    "Mean error": ["classifier/mean_error"],
    "Loss": ["train/loss", "train/objective"],
    "Effective rank": ["rank/effective", "rank/projection"],
}
DIAGNOSTICS: Panels = {
    "Mutual information, nats": ["mi/bound", "mi/local", "mi/client", "mi/ceiling"],
    "Naming the client": ["verification/accuracy"],
    "Alignment and uniformity": ["geometry/alignment", "geometry/uniformity"],
    "Length of updates": ["drift/mean", "update/norm"],
    "Agreement between updates": ["drift/agreement"],
    "Probe accuracy by client": ["probe_clients/mean", "probe_clients/worst_tenth"],
    "Privacy spent": ["privacy/epsilon"],
}
TEMPERATURES: Panels = {
    "Temperature": ["temperature/mean", "temperature/p05", "temperature/p95"],
    "Entropy over negatives": ["temperature/entropy"],
    "The hardest negative's share": ["temperature/hardest_share"],
}
_SPECTRA = {"features": "Features", "projection": "Projections", "cross": "Across the two views"}

# A curve is thinned to `_MAX_POINTS`, and is drawn with dots if it has fewer than `_MAX_DOTS`.
_MAX_POINTS, _MAX_DOTS = 500, 30


def panels_of(run: RunRecord, wanted: Panels) -> Panels:
    """Returns those of the wanted panels and metrics that would show something of this run.

    A metric needs two points, and must not repeat another of its panel. A temperature that never
    changes gets no panel, and a pooled run none about clients. The AUROC is left out if an
    accuracy is shown.
    """
    shown: dict[str, list[str]] = {}
    for title, metrics in wanted.items():
        curves: dict[str, np.ndarray] = {}
        for metric in metrics:
            curve = np.stack(run.curve(metric))
            is_repeat = any(np.array_equal(curve, other) for other in curves.values())
            is_of_clients = metric.startswith("probe_clients/") and run.config.get("centralized")
            if curve.shape[1] > 1 and not (is_repeat or is_of_clients):
                curves[metric] = curve
        is_fixed = list(curves) == ["temperature/mean"] and not np.ptp(
            curves["temperature/mean"][1]
        )
        if curves and not is_fixed and not (title == "AUROC" and "Accuracy" in shown):
            shown[title] = list(curves)
    return shown


def curves(run: RunRecord, shown: Panels) -> Figure | None:
    """Returns a figure with the `shown` panels, as from `panels_of`, or None if there are none."""
    if not shown:
        return None
    # A legend stands under its panel, where it hides no curve.
    legend_lines = max(len(metrics) for metrics in shown.values())
    figure, all_axes = panels(len(shown), height=2.7 + 0.17 * legend_lines)
    for axes, (title, metrics) in zip(all_axes, shown.items(), strict=True):
        for metric in metrics:
            rounds, values = _thin(*run.curve(metric))
            style = "--" if metric.endswith("ceiling") else ".-" if len(rounds) < _MAX_DOTS else "-"
            axes.plot(rounds, values, style, label=metric)
        if "probe/accuracy" in metrics:
            (rounds, low), (_, high) = (run.curve(f"probe/accuracy_{e}") for e in ("low", "high"))
            axes.fill_between(rounds, low, high, alpha=0.2, linewidth=0)
        _label_axes(axes, title, in_percent=is_share(metrics[0]))
        axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(0, -0.2), borderpad=0)
    return figure


def spectra(run: RunRecord) -> Figure | None:
    """Returns a figure of the eigenvalues that `Spectrum` logged, against the rounds.

    It is None unless they were logged at least twice.
    """
    if len(run.curve("spectrum_features/001")[0]) < 2:
        return None
    figure, all_axes = panels(len(_SPECTRA), height=3.2)
    for axes, (name, title) in zip(all_axes, _SPECTRA.items(), strict=True):
        metrics = sorted(m for m in run.summary if m.startswith(f"spectrum_{name}/"))
        colours = colormaps["viridis"](np.linspace(0, 0.9, len(metrics)))
        largest = np.nanmax(run.curve(metrics[0])[1], initial=1e-12)
        for metric, colour in zip(metrics, colours, strict=True):
            rounds, values = run.curve(metric)
            logarithms = np.log10(values.clip(min=1e-7 * largest))
            axes.plot(rounds, logarithms, color=colour, label=str(int(metric[-3:])))
        _label_axes(axes, "Eigenvalue", in_percent=False)
        axes.set_title(title)
        # A logarithmic axis would write its ticks as mathematics, which is switched off.
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(lambda power, _: f"{10**power:.2g}")
        axes.legend(fontsize=6, title="k-th", loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _label_axes(axes: Axes, quantity: str, in_percent: bool) -> None:
    axes.set(ylabel=quantity, xlabel="Round")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(alpha=0.25)
    if in_percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _thin(rounds: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the curve with at most `_MAX_POINTS` points, each the mean of a stretch of rounds."""
    starts = np.arange(0, len(rounds), math.ceil(len(rounds) / _MAX_POINTS))
    sizes = np.diff(starts, append=len(rounds))
    return np.add.reduceat(rounds, starts) / sizes, np.add.reduceat(values, starts) / sizes
