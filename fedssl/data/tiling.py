"""Cuts slides and large images into tiles. The tiles of one file form a group."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fedssl.data import slides, volumes
from fedssl.data.decoding import Corrupt, decoding, upright_size
from fedssl.data.holding_out import joined
from fedssl.data.rasters import Box
from fedssl.data.sources.listing import Frame, Item, Source, with_entries
from fedssl.errors import UsageError

# Neighbours share at least this much of a side, so that no object is only ever seen cut.
_OVERLAP = 1 / 8


def tiles_of(item: Item, side: int | None) -> list[Item]:
    """Returns a slide's tiles of tissue, a large image's tiles, or else the item itself.

    A file that cannot be read stays whole, and decoding will then name it.
    """
    boxes = None
    if side and isinstance(item, Frame) and volumes.is_volume(item.file):
        raise UsageError(f"--data.tile cannot cut the slices of {item.file}: drop it")
    if isinstance(item, str) and slides.is_slide(item):
        with suppress(Exception):  # OpenSlide has errors of its own
            boxes = slides.tissue_boxes(item, side or slides.USUAL_TILE)
    elif isinstance(item, str) and side:
        with decoding(), suppress(Corrupt):
            size = upright_size(item)
            boxes = covering(*size, side) if max(size) > side else None
    if boxes is None:
        return [item]
    return [Frame(str(item), number, box) for number, box in enumerate(boxes)]


def each_tile(
    items: Iterable[Item], side: int | None, lacks_tissue: Callable[[Item], object] = id
) -> Iterator[Item]:
    """Yields the `tiles_of` each item, and calls `lacks_tissue` with a slide that has none."""
    for item in items:
        if not (tiles := tiles_of(item, side)):
            lacks_tissue(item)
        yield from tiles


def covering(width: int, height: int, side: int) -> list[Box]:
    """Returns evenly spaced, overlapping boxes that cover an image, row by row."""

    def spans(length: int) -> list[tuple[int, int]]:
        count = 1 + math.ceil(max(length - side, 0) / (side * (1 - _OVERLAP)))
        starts = np.linspace(0, max(length - side, 0), count).round().astype(int).tolist()
        return [(start, min(start + side, length)) for start in starts]

    return [(x0, y0, x1, y1) for y0, y1 in spans(height) for x0, x1 in spans(width)]


def with_tiles(source: Source, side: int | None) -> Source:
    """Returns the source with an entry for each tile, which has the label and site of its file."""
    files = [(entry, tiles_of(entry.item, side)) for entry in source.entries]
    if all(tiles == [entry.item] for entry, tiles in files):
        return source
    for entry, tiles in files:
        if not tiles:
            raise UsageError(
                f"{entry.item} shows no stained tissue: remove it, or lower --data.tile"
            )
    entries = [entry._replace(item=tile) for entry, tiles in files for tile in tiles]
    file_of_tile = np.repeat(np.arange(len(files)), [len(tiles) for _, tiles in files])
    whole = joined(list(source.splits.values())).take(file_of_tile)
    whole = replace(whole, items=[entry.item for entry in entries])
    note = f"{len(files)} files are cut into {len(entries)} tiles. --data.tile sets their side."
    return with_entries(replace(source, notes=[*source.notes, note]), entries, whole)
