"""Draws a report's pictures from the arrays that a run has stored as its `ReportData`.

`fedssl.callbacks.report_samples` collects those arrays. Each function here returns None if the run
has nothing for its picture.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedssl.reporting.drawing import label, panels, show_grid
from fedssl.storage.report_data import ReportData

# An axis or a legend names at most this many clients or classes.
_MAX_NAMES = 20
_OVERLAY_OPACITY = 0.55
_MISTAKES_PER_ROW = 6
# Fewer clients make no histogram.
_MIN_HISTOGRAM_CLIENTS = 5
_NO_LABEL = "no label"


class _Counts(NamedTuple):
    """The data of one panel of `images_per_client`.

    Attributes:
        title: The panel's title.
        counts: The clients x K counts of training images, for K classes or ranges of rotation.
        names: The name of each of the K columns.
    """

    title: str
    counts: np.ndarray
    names: list[str]


def images_per_client(data: ReportData) -> Figure | None:
    """Draws how many training images of each class, and of each rotation, each client holds.

    If all images fall in one class or one range of rotation, that panel has a bar for each client
    in place of a heat map.
    """
    if "classes" not in data.arrays:
        return None
    counts = data.arrays["classes"]  # the last column counts the images without a label
    names = [*data.classes, _NO_LABEL if data.classes else "images"]
    if not counts[:, -1].any():
        counts, names = counts[:, :-1], names[:-1]
    tables = [_Counts("Classes", counts, names)]
    if (rotations := data.arrays.get("rotations")) is not None:
        bins = rotations.shape[1]
        tables.append(
            _Counts("Rotations", rotations, [f"from {360 * b // bins}°" for b in range(bins)])
        )

    figure, all_axes = panels(len(tables), height=3.6)
    for axes, table in zip(all_axes, tables, strict=True):
        has_one_kind = table.counts.any(axis=0).sum() == 1
        (_draw_bars if has_one_kind else _draw_heat_map)(axes, table, data.clients)
    return figure


def views(data: ReportData) -> Figure | None:
    """Draws some training images, each above two of its augmented views."""
    return image_grid(data.arrays.get("views"), ["image", "view 1", "view 2"])


def neighbours(data: ReportData) -> Figure | None:
    """Draws some test images, each above its five nearest training images."""
    return image_grid(data.arrays.get("neighbours"), ["test image", "nearest", "2", "3", "4", "5"])


def image_grid(images: np.ndarray | None, rows: list[str]) -> Figure | None:
    """Draws a grid of images, with a name beside each row.

    Args:
        images: A uint8 array of shape (rows, columns, C, H, W), or None to draw nothing.
        rows: The name of each row.
    """
    if images is None:
        return None
    row_height = 0.75 * min(images.shape[-2] / images.shape[-1], 2)
    figure = Figure((10, max(row_height, 0.25) * len(images) + 0.2), layout="constrained")
    axes = figure.add_subplot()
    show_grid(axes, images)
    axes.set_yticks(range(len(images)), rows[: len(images)])
    return figure


def mistakes(data: ReportData) -> Figure | None:
    """Draws the most confidently misclassified test images, each with its prediction and label."""
    if (images := data.arrays.get("mistakes/images")) is None:
        return None
    rows = math.ceil(len(images) / _MISTAKES_PER_ROW)
    figure = Figure((10, 2.1 * rows), layout="constrained")
    cases = zip(*data.arrays["mistakes/classes"], data.arrays["mistakes/confidence"], strict=True)
    for index, (truth, prediction, confidence) in enumerate(cases):
        axes = figure.add_subplot(rows, _MISTAKES_PER_ROW, index + 1)
        show_grid(axes, images[None, None, index])
        predicted, labelled = (label(data.classes[k], 16) for k in (prediction, truth))
        axes.set_xlabel(f"{confidence:.0%} {predicted}\nlabelled {labelled}", fontsize=8)
    return figure


def outlines(data: ReportData) -> Figure | None:
    """Draws some test images, each above its true mask and its predicted one."""
    if (images := data.arrays.get("outlines/images")) is None:
        return None
    names = data.arrays["outlines/names"].tobytes().decode().split("\0")
    true_masks, predicted_masks = data.arrays["outlines/masks"]
    # A pixel's class indexes these. An unlabelled pixel is -1, and so takes the last: black.
    palette = colormaps["tab10" if len(names) <= 10 else "tab20"]
    colours = np.array([*(palette(k % palette.N)[:3] for k in range(len(names))), (0, 0, 0)])
    is_background = [(true_masks == k).mean() > 0.5 for k in range(len(names))]
    opacities = np.where([*is_background, False], 0, _OVERLAY_OPACITY)

    figure = Figure((10, 3.9), layout="constrained")
    overlays = {"image": None, "label": true_masks, "prediction": predicted_masks}
    ious = data.arrays["outlines/scores"]
    for row, (title, masks) in enumerate(overlays.items()):
        for column, image in enumerate(images):
            axes = figure.add_subplot(len(overlays), len(images), row * len(images) + column + 1)
            axes.imshow(_as_rgb(image))
            if masks is None:
                axes.set_title(f"IoU {ious[column]:.0%}", fontsize=8)
            else:
                mask = masks[column]
                axes.imshow(np.dstack([colours[mask], opacities[mask]]), interpolation="nearest")
            axes.set(xticks=[], yticks=[], frame_on=False, ylabel="" if column else title)
    keys = [
        Patch(color=colours[k], label=label(name, 14))
        for k, name in enumerate(names)
        if not is_background[k]
    ]
    figure.legend(handles=keys[:_MAX_NAMES], loc="outside right center", fontsize=7)
    return figure


def heat_maps(data: ReportData) -> Figure | None:
    """Draws some test images with their defect scores, each above its patches' heat map."""
    if (images := data.arrays.get("heat/images")) is None:
        return None
    maps, scores, labels = (data.arrays[f"heat/{name}"] for name in ("maps", "scores", "labels"))
    figure = Figure((10, 2.8), layout="constrained")
    for column, image in enumerate(images):
        above, below = (
            figure.add_subplot(2, len(images), k + column + 1) for k in (0, len(images))
        )
        for axes in (above, below):
            axes.imshow(_as_rgb(image))
            axes.set(xticks=[], yticks=[], frame_on=False)
        above.set_title(
            f"{label(data.classes[labels[column]], 12)}: {scores[column]:.2f}", fontsize=8
        )
        # The colour fades in around the threshold, which is at 1.
        opacity = _OVERLAY_OPACITY * np.clip((maps[column].astype(float) - 0.8) / 0.3, 0, 1)
        below.imshow(maps[column], "autumn_r", vmin=0.9, vmax=1.4, alpha=opacity)
    return figure


def embedding_map(data: ReportData, by_client: bool = True) -> Figure | None:
    """Draws a t-SNE map of some images' features, coloured by class and by client.

    A panel whose points would all have one colour is left out, unless it is the only one.
    """
    features = data.arrays.get("map/features", np.empty(0)).astype(np.float32)
    if len(features) < 4 or not np.ptp(features, axis=0).any():
        return None
    from sklearn.manifold import TSNE  # slow to import

    tsne = TSNE(perplexity=min(30, len(features) / 4), max_iter=500, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        points = tsne.fit_transform(features)
    colourings = {"By class": (data.arrays["map/classes"], data.classes)}
    if by_client:
        colourings["By client"] = data.arrays["map/clients"], data.clients
    colourings = {title: pair for title, pair in colourings.items() if np.ptp(pair[0])}

    figure, all_axes = panels(max(len(colourings), 1), height=4.4)
    for axes, (title, (numbers, names)) in zip(all_axes, colourings.items(), strict=False):
        _draw_points(axes, points, numbers, names)
        axes.set_title(title)
    if not colourings:
        all_axes[0].plot(*points.T, ".", markersize=5)
    for axes in all_axes:
        axes.set(xticks=[], yticks=[], frame_on=False)
    return figure


def histograms(
    data: ReportData, of_clients: bool = True, of_training: bool = True
) -> Figure | None:
    """Draws up to two histograms, each only if the run has stored its values.

    Args:
        data: The run's stored arrays.
        of_clients: Whether to draw the clients' linear-probe accuracies.
        of_training: Whether to draw the loss's temperatures, for a method that learns one for each
            training image.
    """
    shown = {}
    accuracies = data.arrays.get("probe_clients/histogram", np.empty(0))
    if of_clients and len(accuracies) >= _MIN_HISTOGRAM_CLIENTS:
        shown["clients"] = "Probe accuracy", accuracies
    if of_training and "temperature/histogram" in data.arrays:
        shown["images"] = "Temperature", data.arrays["temperature/histogram"]
    if not shown:
        return None
    figure, all_axes = panels(len(shown))
    for axes, (counted, (quantity, values)) in zip(all_axes, shown.items(), strict=True):
        values = values.astype(float)
        axes.hist(values, 25, range=(values.min() - 1e-3, values.max() + 1e-3))
        axes.set(xlabel=quantity, ylabel=counted)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        if counted == "clients":
            axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _draw_heat_map(axes: Axes, table: _Counts, clients: list[str]) -> None:
    """Draws the counts with a column for each client, and a row for each class or rotation."""
    title, counts, names = table
    if len(counts) > _MAX_NAMES:
        counts = counts[np.argsort(counts.argmax(axis=1), kind="stable")]
    _label_clients(axes, clients, "largest share")
    # Images without a label are often the most, and would wash out the classes.
    labelled = counts[:, :-1] if names[-1] == _NO_LABEL else counts
    darkest = labelled.max(initial=0) or None
    image = axes.imshow(
        counts.T, "Blues", aspect="auto", vmin=0, vmax=darkest, interpolation="nearest"
    )
    if len(names) <= _MAX_NAMES:
        axes.set_yticks(range(len(names)), map(label, names))
    axes.set_title(title)
    is_clipped = counts.max() > image.get_clim()[1]
    axes.figure.colorbar(image, label="training images", extend="max" if is_clipped else "neither")


def _draw_bars(axes: Axes, table: _Counts, clients: list[str]) -> None:
    """Draws a bar for each client, for a table in which only one column has any images."""
    sizes, kind = table.counts.sum(axis=1), table.names[table.counts.sum(axis=0).argmax()]
    axes.bar(range(len(sizes)), np.sort(sizes)[::-1] if len(sizes) > _MAX_NAMES else sizes)
    _label_clients(axes, clients, "size")
    axes.set_ylabel("training images" if kind == "images" else f"training images ({label(kind)})")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))


def _label_clients(axes: Axes, clients: list[str], order: str) -> None:
    """Names the clients along the x axis, or if they are too many says what they are sorted by."""
    if len(clients) > _MAX_NAMES:
        axes.set(xticks=[], xlabel=f"the first {len(clients)} clients, sorted by {order}")
    else:
        axes.set_xticks(range(len(clients)), map(label, clients), rotation=40, ha="right")
        axes.set_xlabel("client")


def _draw_points(axes: Axes, points: np.ndarray, numbers: np.ndarray, names: list[str]) -> None:
    """Draws N x 2 points, coloured by class or by client.

    `numbers` gives each point's index in `names`. A point with a negative index is drawn in grey,
    as unlabelled.
    """
    present = np.unique(numbers)
    palette = colormaps["tab10" if (present >= 0).sum() <= 10 else "tab20"]
    for position, number in enumerate(present):
        colour = "0.8" if number < 0 else palette(position % palette.N)
        name = _NO_LABEL if number < 0 else label(names[number], 14)
        axes.plot(*points[numbers == number].T, ".", color=colour, markersize=5, label=name)
    if len(present) <= _MAX_NAMES + 1:
        axes.legend(fontsize=7, markerscale=2, loc="upper left", bbox_to_anchor=(1, 1))


def _as_rgb(image: np.ndarray) -> np.ndarray:
    """Returns a C x H x W image as H x W x 3. Any but three channels are averaged to grey."""
    rgb = image if len(image) == 3 else image.mean(axis=0, keepdims=True).repeat(3, axis=0)
    return rgb.astype(np.uint8).transpose(1, 2, 0)
