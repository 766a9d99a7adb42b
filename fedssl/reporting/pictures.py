"""Figures of a run's `ReportData`. Each function gives None where there is nothing to show."""

import math
import warnings

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedssl.reporting.drawing import label, panels, show_grid
from fedssl.storage.report_data import ReportData

_MOST_NAMES = 20
_OPACITY = 0.55
_HISTOGRAMS = {
    "probe_clients/histogram": ("Probe accuracy", "clients"),
    "temperature/histogram": ("Temperature", "images"),
}


def holdings(shown: ReportData) -> Figure | None:
    if "classes" not in shown.arrays:
        return None
    counts, turns = shown.arrays["classes"], shown.arrays.get("rotations")
    names = [*shown.classes, "no label" if shown.classes else "images"]
    used = len(names) - (not counts[:, -1].any())
    maps = {"Classes": (counts[:, :used], names[:used])}
    if turns is not None:
        bins = turns.shape[1]
        maps["Rotations"] = turns, [f"from {360 * b // bins}°" for b in range(bins)]
    figure, all_axes = panels(len(maps), height=3.6)
    for axes, (title, (values, rows)) in zip(all_axes, maps.items(), strict=True):
        order = np.arange(len(values))
        if len(values) > _MOST_NAMES:
            order = np.argsort(values.argmax(axis=1), kind="stable")
            axes.set(xticks=[], xlabel=f"the first {len(values)} clients, sorted by largest share")
        else:
            axes.set_xticks(order, map(label, shown.clients), rotation=40, ha="right")
            axes.set_xlabel("client")
        # Images without a label are often most, and would wash out the classes.
        darkest = values[:, : -1 if rows[-1] == "no label" else None].max(initial=0) or None
        image = axes.imshow(
            values[order].T, "Blues", aspect="auto", vmin=0, vmax=darkest, interpolation="nearest"
        )
        if len(rows) <= _MOST_NAMES:
            axes.set_yticks(range(len(rows)), map(label, rows))
        axes.set_title(title)
        is_cut = values.max() > image.get_clim()[1]
        figure.colorbar(image, label="training images", extend="max" if is_cut else "neither")
    return figure


def views(shown: ReportData) -> Figure | None:
    return sheet(shown.arrays.get("views"), ["image", "view 1", "view 2"])


def neighbours(shown: ReportData) -> Figure | None:
    return sheet(shown.arrays.get("neighbours"), ["test image", "nearest", *"2345"])


def mistakes(shown: ReportData) -> Figure | None:
    if (images := shown.arrays.get("mistakes/images")) is None:
        return None
    rows = math.ceil(len(images) / 6)
    figure = Figure((10, 2.1 * rows), layout="constrained")
    cases = zip(*shown.arrays["mistakes/classes"], shown.arrays["mistakes/confidence"], strict=True)
    for place, (truth, guess, confidence) in enumerate(cases):
        axes = figure.add_subplot(rows, 6, place + 1)
        show_grid(axes, images[None, None, place])
        said, labelled = (label(shown.classes[number], 20) for number in (guess, truth))
        axes.set_title(f"{said} ({confidence:.0%})", fontsize=8)
        axes.set_xlabel(f"is {labelled}", fontsize=8)
    return figure


def outlines(shown: ReportData) -> Figure | None:
    if (images := shown.arrays.get("outlines/images")) is None:
        return None
    names, masks = (
        shown.arrays["outlines/names"].tobytes().decode().split("\0"),
        shown.arrays["outlines/masks"],
    )
    palette = colormaps["tab10" if len(names) <= 10 else "tab20"]
    colours = np.array([palette(place % palette.N)[:3] for place in range(len(names))])
    # Black marks what is not labelled. A class that covers most is left clear.
    colours, opacities = np.vstack([colours, [0, 0, 0]]), np.full(len(names) + 1, _OPACITY)
    opacities[:-1] *= [(masks[0] == place).mean() <= 0.5 for place in range(len(names))]
    figure = Figure((10, 4.4), layout="constrained")
    for column, (image, iou) in enumerate(
        zip(images, shown.arrays["outlines/scores"], strict=True)
    ):
        for row, title in enumerate(["image", "label", "prediction"]):
            axes = figure.add_subplot(3, len(images), row * len(images) + column + 1)
            axes.imshow(_as_picture(image))
            if row:
                mask = masks[row - 1, column]
                axes.imshow(np.dstack([colours[mask], opacities[mask]]), interpolation="nearest")
            axes.set(xticks=[], yticks=[], ylabel="" if column else title)
            axes.set_title("" if row else f"IoU {iou:.0%}", fontsize=8)
    keys = [
        Patch(color=colours[k], label=label(name, 14))
        for k, name in enumerate(names)
        if opacities[k]
    ]
    figure.legend(handles=keys[:_MOST_NAMES], loc="outside right center", fontsize=7)
    return figure


def heat_maps(shown: ReportData) -> Figure | None:
    if (images := shown.arrays.get("heat/images")) is None:
        return None
    figure = Figure((10, 3), layout="constrained")
    cases = zip(
        images, *(shown.arrays[f"heat/{k}"] for k in ("maps", "scores", "labels")), strict=True
    )
    for column, (image, heat, score, truth) in enumerate(cases):
        for row in range(2):
            axes = figure.add_subplot(2, len(images), row * len(images) + column + 1)
            axes.imshow(_as_picture(image))
            axes.set(xticks=[], yticks=[])
            axes.set_title("" if row else f"{shown.classes[truth]}: {score:.2f}", fontsize=8)
        opacity = _OPACITY * np.clip((heat.astype(float) - 0.8) / 0.3, 0, 1)
        axes.imshow(heat, "autumn_r", vmin=0.9, vmax=1.4, alpha=opacity)
    return figure


def _as_picture(image: np.ndarray) -> np.ndarray:
    """Returns H x W x 3: its colours, or the mean of any other number of bands."""
    bands = image if len(image) == 3 else image.mean(axis=0, keepdims=True).repeat(3, axis=0)
    return bands.astype(np.uint8).transpose(1, 2, 0)


def sheet(images: np.ndarray | None, rows: list[str]) -> Figure | None:
    """Rows x columns of images, with a name for each row."""
    if images is None:
        return None
    row_height = 0.75 * min(images.shape[-2] / images.shape[-1], 2)
    figure = Figure((10, max(row_height, 0.25) * len(images) + 0.2), layout="constrained")
    show_grid(axes := figure.add_subplot(), images)
    axes.set_yticks(range(len(images)), rows[: len(images)])
    return figure


def embedding_map(shown: ReportData) -> Figure | None:
    from sklearn.manifold import TSNE  # slow to import

    features = shown.arrays.get("map/features", np.empty(0)).astype(np.float32)
    if len(features) < 4 or not np.ptp(features, axis=0).any():
        return None
    tsne = TSNE(perplexity=min(30, len(features) / 4), max_iter=500, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        points = tsne.fit_transform(features)
    figure, (left, right) = panels(2, height=4.4)
    _scatter(left, points, shown.arrays["map/classes"], shown.classes, "By class")
    _scatter(right, points, shown.arrays["map/clients"], shown.clients, "By client")
    return figure


def histograms(shown: ReportData) -> Figure | None:
    found = [name for name in _HISTOGRAMS if name in shown.arrays]
    if not found:
        return None
    figure, all_axes = panels(len(found))
    for axes, name in zip(all_axes, found, strict=True):
        title, counted = _HISTOGRAMS[name]
        values = shown.arrays[name].astype(float)
        axes.hist(values, 25, range=(values.min() - 1e-3, values.max() + 1e-3))
        axes.set(xlabel=title, ylabel=counted)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        if counted == "clients":
            axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _scatter(
    axes: Axes, points: np.ndarray, groups: np.ndarray, names: list[str], title: str
) -> None:
    present = np.unique(groups)
    palette = colormaps["tab10" if (present >= 0).sum() <= 10 else "tab20"]
    for place, group in enumerate(present):
        colour = "0.8" if group < 0 else palette(place % palette.N)
        name = "no label" if group < 0 else label(names[group], 14)
        axes.plot(*points[groups == group].T, ".", color=colour, markersize=5, label=name)
    axes.set(title=title, xticks=[], yticks=[], frame_on=False)
    if len(present) <= _MOST_NAMES + 1:
        axes.legend(fontsize=7, markerscale=2, loc="upper left", bbox_to_anchor=(1, 1))
