"""The style and the helpers that all of fedssl's matplotlib figures share."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedssl.reporting.fonts import add_fallbacks
from fedssl.runtime.text import printable

_STYLE = {
    "text.parse_math": False,  # a class may be called $5 to $10
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser has fonts for every script
    "pdf.fonttype": 42,  # TrueType, as publishers refuse Type 3
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@contextmanager
def styled() -> Iterator[None]:
    """Applies fedssl's style. A figure must be both made and saved within this context."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # as_file says so, once
        yield


def panels(count: int, columns: int = 3, height: float = 2.8) -> tuple[Figure, list[Axes]]:
    """Returns a figure with `count` panels in rows of `columns`, each `height` inches high."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((10 if count > 1 else 7, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def label(text: object, width: int = 22) -> str:
    """Returns a user's text as a label of at most `width` letters."""
    shown = printable(text)
    if len(shown) > width:
        shown = f"{shown[: width - 1]}…"
    # A legend hides any label that starts with an underscore.
    return f" {shown}" if shown.startswith("_") else shown


def show_grid(axes: Axes, images: np.ndarray) -> None:
    """Draws rows x columns x C x H x W uint8 images, with white gaps between them.

    Of more than three channels it shows the first three.
    """
    images = images[:, :, :3] if images.shape[2] >= 3 else images[:, :, [0, -1, 0]]
    gap = max(images.shape[-1] // 16, 1)
    framed = np.pad(images, [(0, 0)] * 3 + [(gap, gap)] * 2, constant_values=255)
    rows, columns, _, height, width = framed.shape
    sheet = framed.transpose(0, 3, 1, 4, 2).reshape(rows * height, columns * width, 3)
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    axes.imshow(sheet, interpolation="nearest", extent=extent, aspect=height / width)
    axes.set(xticks=[], yticks=[], frame_on=False)


def as_file(figure: Figure, format: str) -> bytes:
    """Returns the content of a `png`, `svg` or `pdf` file of the figure."""
    content = io.BytesIO()
    if format != "svg":
        add_fallbacks(figure)
    # The layout alone can clip the labels beside an image, whose aspect is fixed.
    figure.savefig(content, format=format, dpi=max(figure.dpi, 110), bbox_inches="tight")
    return content.getvalue()
