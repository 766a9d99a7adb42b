"""Reads whole-slide images of pathology with OpenSlide, as tiles that show tissue.

A box is a tile's left, top, right and bottom in the pixels of the slide's finest level.
"""

import functools
import importlib.util
import os
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from fedssl.data import tiffs
from fedssl.data.rasters import Box

SUFFIXES = (".svs", ".ndpi", ".scn", ".mrxs")
USUAL_TILE = 224

# A tile's side is given at this scale, which is a 20x objective, so that all scanners agree.
_MICRONS_A_PIXEL = 0.5
# A scale beyond these is a TIFF's default resolution in dots per inch, and not a measurement.
_PLAUSIBLE_MICRONS = (0.05, 5)
_SAMPLES_A_SIDE = 4
# Glass is grey or white, and stained tissue has colour: bands that differ by this many levels.
_LEAST_COLOUR, _LEAST_TISSUE = 15, 0.25


def can_be_read() -> bool:
    """Whether OpenSlide, which is an extra, is installed."""
    return importlib.util.find_spec("openslide") is not None


def is_slide(file: str) -> bool:
    """Whether a file has a slide's suffix, or is a TIFF pyramid of one."""
    if file.lower().endswith((".tif", ".tiff")) and can_be_read():
        with suppress(Exception):  # decoding will say what is wrong with it
            return tiffs.is_slide_file(file)
    return file.lower().endswith(SUFFIXES)


def size_of(file: str) -> tuple[int, int]:
    """Returns a slide's width and height at full resolution."""
    return _opened(file).dimensions


def tissue_boxes(file: str, tile: int) -> list[Box]:
    """Returns the squares of a grid that are at least a quarter tissue, row by row.

    `tile` is their side in pixels of half a micron, or in the slide's own if it states no scale.
    """
    slide = _opened(file)
    microns = float(slide.properties.get("openslide.mpp-x") or 0)
    has_scale = _PLAUSIBLE_MICRONS[0] < microns < _PLAUSIBLE_MICRONS[1]
    side = round(tile * _MICRONS_A_PIXEL / microns) if has_scale else tile
    columns, rows = (length // side for length in slide.dimensions)
    boxes = []
    for top in range(0, rows * side if columns else 0, side):  # a strip at a time, to save memory
        samples = columns * _SAMPLES_A_SIDE, _SAMPLES_A_SIDE
        strip = _region(slide, (0, top, columns * side, top + side), side / _SAMPLES_A_SIDE)
        colourfulness = np.ptp(np.asarray(strip.resize(samples, Image.Resampling.BOX)), axis=2)
        tissue_shares = (
            (colourfulness > _LEAST_COLOUR).reshape(_SAMPLES_A_SIDE, columns, -1).mean((0, 2))
        )
        lefts = (side * np.flatnonzero(tissue_shares >= _LEAST_TISSUE)).tolist()
        boxes += [(left, top, left + side, top + side) for left in lefts]
    return boxes


def read_tile(file: str, box: Box, least_side: int) -> Image.Image:
    """Returns a box in RGB, from the coarsest pyramid level where it still spans `least_side`."""
    return _region(_opened(file), box, (box[2] - box[0]) / least_side)


def _region(slide: Any, box: Box, shrinkage: float) -> Image.Image:
    """Returns a box in RGB, from a level at most `shrinkage` times coarser than the finest.

    What was not scanned is white.
    """
    (left, top, right, bottom), level = box, slide.get_best_level_for_downsample(1.01 * shrinkage)
    size = [max(round(n / slide.level_downsamples[level]), 1) for n in (right - left, bottom - top)]
    region = slide.read_region((left, top), level, size)
    return Image.composite(region.convert("RGB"), Image.new("RGB", region.size, "white"), region)


def _opened(file: str) -> Any:
    return _kept_open(file, os.stat(file).st_ctime_ns)  # noqa: PTH116


@functools.lru_cache(maxsize=4)
def _kept_open(file: str, changed: int) -> Any:
    """Opens a slide. `changed` is its time of change, so that the cache holds no stale one."""
    import openslide  # an extra

    return openslide.OpenSlide(file)
