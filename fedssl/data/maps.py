"""Writes a predicted mask or heat map for each image, at the image's own size.

The maps of a volume's slices, or of a large image's tiles, are put together into one file. A
"whole" is such a volume or large image, or else an image that has no parts.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from fedssl.data import slides, volumes
from fedssl.data.decoding import decoding, upright_size
from fedssl.data.rasters import Box
from fedssl.data.sources.listing import Frame, Item, name_of, whole_of
from fedssl.runtime.files import replacing

# A function from a width and a height to a map's H x W values, or H x W x 3 colours.
Drawing = Callable[[int, int], np.ndarray]

LONGEST_OF_SLIDE = 4096


def map_files(items: Iterable[Item], folder: Path) -> dict[Item, Path]:
    """Returns the file in `folder` for each whole image's map.

    Maps are named as their images. If names repeat, they keep the images' folders, and failing that
    also their suffixes, or get a number.
    """
    wholes = list(dict.fromkeys(map(whole_of, items)))
    paths = [Path(os.path.abspath(_file_name(whole))) for whole in wholes]  # noqa: PTH100
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    naming_schemes = [
        [_with_map_suffix(Path(path.name)) for path in paths],
        [_with_map_suffix(path.relative_to(root)) for path in paths],
        [Path(f"{path.relative_to(root)}{_with_map_suffix(path).suffix}") for path in paths],
        [Path(f"{row}-{_with_map_suffix(path).name}") for row, path in enumerate(paths)],
    ]
    names = next(
        scheme
        for scheme in naming_schemes
        if len({str(n).casefold() for n in scheme}) == len(scheme)
    )
    return {whole: folder / name for whole, name in zip(wholes, names, strict=True)}


@dataclass
class _Mosaic:
    """The map of a large image, put together from those of its tiles.

    A pixel that several tiles cover comes from the one in which it lies farthest from an edge.

    Attributes:
        size: The image's width and height.
        scale: The map's size over the image's. A slide's is shrunk, as it would not fit in memory.
        values: The map so far.
    """

    size: tuple[int, int]
    scale: float
    values: np.ndarray | None = None

    def add(self, box: Box, drawing: Drawing) -> None:
        """Draws a tile's map into the box, wherever no earlier tile was more central."""
        left, top, right, bottom = (round(edge * self.scale) for edge in box)
        if right == left or bottom == top:
            return
        tile = drawing(right - left, bottom - top)
        if self.values is None:
            shape = [round(length * self.scale) for length in self.size[::-1]]
            self.values = np.zeros((*shape, *tile.shape[2:]), tile.dtype)
            self._margins = np.zeros(shape, np.uint16)
        rows, columns = (np.minimum(np.arange(n), np.arange(n)[::-1]) + 1 for n in tile.shape[:2])
        margins, part = np.minimum.outer(rows, columns), np.s_[top:bottom, left:right]
        is_more_central = margins > self._margins[part]
        self.values[part][is_more_central] = tile[is_more_central]
        self._margins[part][is_more_central] = margins[is_more_central]


@dataclass
class MapWriter:
    """Writes maps as they come, and holds a volume or a mosaic only until it has all its parts.

    Attributes:
        files: The file of each whole image's map, from `map_files`.
        waiting: How many parts of each whole image are still to come.
        written: Called with each file that is complete.
    """

    files: dict[Item, Path]
    waiting: Counter[Item]
    written: Callable[[Path], object]
    _slices: dict[Item, dict[int, np.ndarray]] = field(default_factory=dict)
    _mosaics: dict[Item, _Mosaic] = field(default_factory=dict)

    def add(self, item: Item, drawing: Drawing) -> None:
        """Takes the map of an image, slice or tile, and writes the whole once it is complete."""
        whole, values = whole_of(item), None
        self.waiting[whole] -= 1
        with decoding():
            if isinstance(item, Frame) and item.box:
                self._mosaic(item.file).add(item.box, drawing)
                values = None if self.waiting[whole] else self._mosaics.pop(whole).values
            elif isinstance(item, Frame) and whole != item:
                self._slices.setdefault(whole, {})[item.row] = drawing(*upright_size(item))
                if not self.waiting[whole]:
                    values = np.stack(
                        [plane for _, plane in sorted(self._slices.pop(whole).items())]
                    )
            else:
                values = drawing(*upright_size(item))
        if values is not None:
            self._write(whole, values)

    def _mosaic(self, file: str) -> _Mosaic:
        if file not in self._mosaics and slides.is_slide(file):
            size = slides.size_of(file)
            self._mosaics[file] = _Mosaic(size, min(LONGEST_OF_SLIDE / max(size), 1))
        elif file not in self._mosaics:
            self._mosaics[file] = _Mosaic(upright_size(file), 1)
        return self._mosaics[file]

    def _write(self, whole: Item, values: np.ndarray) -> None:
        (path := self.files[whole]).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(whole, str) and volumes.is_volume(whole):
            volumes.write_like(whole, values, path)
        else:
            with replacing(path) as file:
                Image.fromarray(values).save(file, "PNG")
        self.written(path)


def _file_name(whole: Item) -> str:
    """Returns the path that a map is named after. An image without a file gets its row's number."""
    if isinstance(whole, Frame):
        return f"{os.path.splitext(whole.file)[0]}-{whole.row + 1}.png"  # noqa: PTH122
    if isinstance(whole, str):
        return whole
    return Path(name_of(whole)).name if name_of(whole) != str(whole) else f"{whole.row}.png"


def _with_map_suffix(path: Path) -> Path:
    return path if volumes.is_volume(path.name) else path.with_suffix(".png")
