"""A TIFF's pages as images and bands, by the axes that the file gives them."""

import math
from typing import Any

import numpy as np

from fedssl.data.rasters import check_size


def frames_in(series: Any) -> int:
    """How many images it holds: one for each depth, time or position."""
    return math.prod(series.shape[axis] for axis in _frame_axes(series))


def has_named_axes(series: Any) -> bool:
    """One axis of plain pages may be bands as well as images."""
    above = series.axes.partition("Y")[0]
    return len(above) > 1 or above in ("C", "Z", "T")


def frame_of(series: Any, index: int) -> np.ndarray:
    """H x W x C. Where each page is a plane, only those of this image are read."""
    axes, page = _frame_axes(series), series.keyframe
    place = np.unravel_index(index, [series.shape[axis] for axis in axes])
    chosen = tuple(
        dict(zip(axes, place, strict=True)).get(k, slice(None)) for k in range(series.ndim)
    )
    above = series.ndim - page.ndim
    check_size(page.imagewidth, page.imagelength, series.size // frames_in(series) // page.size)
    if len(series) == math.prod(series.shape[:above]) > 1:
        numbers = np.arange(len(series)).reshape(series.shape[:above])[chosen[:above]]
        pages = np.stack([series[int(number)].asarray() for number in np.ravel(numbers)])
        values = pages.reshape(*np.shape(numbers), *page.shape)[(..., *chosen[above:])]
    else:
        values = series.asarray()[chosen]
    left = [name for axis, name in enumerate(series.axes) if axis not in axes]
    values = np.moveaxis(values, [left.index("Y"), left.index("X")], [0, 1])
    return values.reshape(*values.shape[:2], -1)


def _frame_axes(series: Any) -> list[int]:
    named = has_named_axes(series)
    return [axis for axis, name in enumerate(series.axes) if named and name not in "CSYX"]
