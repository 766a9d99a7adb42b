"""Reads the segmentation masks of a data set, and keeps them at the size of its decoded images.

A mask's code is a hash of its pixels. An `ImageSet` has it in `values`, so that a corrected mask
counts as a changed label.
"""

import hashlib
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedssl.data import volumes
from fedssl.data.decoding import decoding
from fedssl.data.mask_files import RawMask, nearest, read_mask
from fedssl.data.mask_values import (
    MOST_CLASSES,
    NOT_LABELLED,
    ValueCensus,
    name_of_value,
    value_named,
)
from fedssl.data.sources.listing import Frame, Item, MaskFiles, file_of
from fedssl.errors import UsageError
from fedssl.runtime.progress import progress_bar
from fedssl.runtime.text import listed


@dataclass(frozen=True)
class MaskSet:
    """Compressed square masks, each under its code.

    Attributes:
        values: The value that stands for each class in a mask.
        packed: Under each code, the mask's values as compressed int32.
    """

    values: Sequence[int]
    packed: Mapping[int, bytes]

    def classes_in(self, code: int) -> Tensor:
        """Returns the S x S class numbers of a mask, with -1 where a pixel is not labelled."""
        stored = torch.frombuffer(bytearray(zlib.decompress(self.packed[code])), dtype=torch.int32)
        labels = torch.full_like(stored, -1)
        for label, value in enumerate(self.values):
            labels.masked_fill_(stored == value, label)
        return labels.long().view(math.isqrt(len(labels)), -1)

    def with_earlier(self, packed: Mapping[int, bytes]) -> "MaskSet":
        """Returns the set with these masks added: earlier versions that a site's gate stored."""
        return replace(self, packed={**packed, **self.packed})


@dataclass(frozen=True)
class LoadedMasks:
    """The result of reading a data set's masks.

    Attributes:
        masks: The masks.
        codes: The code of each image that has a mask.
        classes: The names of the classes.
        reading: A line that tells the user how the values were read.
    """

    masks: MaskSet
    codes: dict[Item, int]
    classes: list[str]
    reading: str

    def codes_of(self, items: Sequence[Item]) -> Tensor:
        """Returns N x 1 codes, which are NaN for an image without a mask."""
        codes = [self.codes.get(item, math.nan) for item in items]
        return torch.tensor(codes, dtype=torch.float64)[:, None]


class _Survey(NamedTuple):
    """What one pass over the masks' files found.

    Attributes:
        census: The counts of their values, at full size.
        shrunk: Each image's mask at the side of the decoded images, as compressed int32.
        palette_entries: Each pair of a palette's index and its colour's value that is in use. A
            mask without a palette adds its values with None as the index.
    """

    census: ValueCensus
    shrunk: dict[Item, bytes]
    palette_entries: set[tuple[int | None, int]]


def load_masks(
    items: Sequence[Item],
    files: MaskFiles,
    side: int,
    classes: Sequence[str] | None,
    ignore: Sequence[str],
) -> LoadedMasks:
    """Reads the masks of those items that have one, and shrinks them to `side`.

    Args:
        files: The files of each image's mask.
        classes: The classes' names, which hold their values. By default they are found.
        ignore: The values that mean "not labelled".
    """
    ignored = [value_named(name, "ignore") for name in ignore]
    values = list(map(value_named, classes or ()))
    read_all = partial(_each_mask, [item for item in items if file_of(item) in files], files)
    census, shrunk, palette_entries = _survey(read_all(), side)
    is_exact = all(index is not None for index, _ in palette_entries) or all(
        volumes.is_volume(str(file)) for file in files
    )
    if by_colour := _need_colours(palette_entries, values):
        census, shrunk, _ = _survey(read_all(), side, by_colour)
    if values in ([], [0, 255]) and census.mixes_ones_with_255():
        census, shrunk, _ = _survey(read_all(), side, by_colour, scales_ones=True)
    if not values and len(census.pixels.keys() - {*ignored, NOT_LABELLED}) < 2:
        raise UsageError(
            f"all {len(shrunk)} masks are blank: outline something, or set --data.classes"
        )
    values = values or census.classes(ignored, is_exact)
    names = list(classes or map(name_of_value, values))
    if not 2 <= len(set(values)) == len(values) <= MOST_CLASSES:
        raise UsageError(
            f"the masks need 2 to {MOST_CLASSES} classes with a value each, but their values are "
            f"{listed(names, 8) or 'none'}: give each class one value, or set --data.classes"
        )
    readings, packed, codes = census.readings(values, ignored), {}, {}
    stored_values, class_values = np.array(sorted(readings.items()), np.int32).T
    for item, content in shrunk.items():
        mask = class_values[
            stored_values.searchsorted(np.frombuffer(zlib.decompress(content), np.int32))
        ]
        # Float64 holds 48 bits exactly.
        codes[item] = int.from_bytes(hashlib.blake2b(mask.tobytes(), digest_size=6).digest())
        packed[codes[item]] = zlib.compress(mask.tobytes())
    reading = _describe_reading(census, readings, names, values, len(codes))
    return LoadedMasks(MaskSet(values, packed), codes, names, reading)


def _each_mask(items: Sequence[Item], files: MaskFiles) -> Iterator[tuple[Item, RawMask]]:
    """Yields each item with its mask. A file is read once for all its tiles or slices."""
    items_by_whole: dict[Item, list[Item]] = defaultdict(list)
    for item in sorted(items, key=lambda item: str(file_of(item))):
        items_by_whole[item.file if isinstance(item, Frame) and item.box else item].append(item)
    with decoding(), progress_bar("Reading masks", len(items), "masks") as bar:
        for whole, items_of_whole in items_by_whole.items():
            mask = read_mask(whole, files[file_of(whole)])
            for item in items_of_whole:
                if isinstance(item, Frame) and item.box:
                    left, top, right, bottom = item.box
                    yield item, mask._replace(values=mask.values[top:bottom, left:right])
                else:
                    yield item, mask
                bar.update()


def _survey(
    masks: Iterator[tuple[Item, RawMask]],
    side: int,
    by_colour: bool = False,
    scales_ones: bool = False,
) -> _Survey:
    """Counts the masks' values, and shrinks each mask to this side.

    Args:
        by_colour: Whether a mask with a palette is read by its colours, and not by its indices.
        scales_ones: Whether a mask of 0 and 1 is read as one of 0 and 255.
    """
    census, shrunk, palette_entries = ValueCensus(), {}, set[tuple[int | None, int]]()
    for item, (values, palette) in masks:
        if by_colour and palette is not None:
            values, palette = palette[values], None
        if scales_ones and values.max() == 1:
            values = np.where(values == 1, 255, values)
        for value in census.add(values):
            palette_entries.add((None, value) if palette is None else (value, int(palette[value])))
        shrunk[item] = zlib.compress(nearest(values, side).astype(np.int32).tobytes(), 1)
    return _Survey(census, shrunk, palette_entries)


def _need_colours(palette_entries: set[tuple[int | None, int]], stated: Sequence[int]) -> bool:
    """Whether a palette's indices do not tell the classes, as after a tool has reordered it.

    That is so if an index has several colours, or if other masks or the `stated` classes use a
    palette's colour as their value.
    """
    entries = {(index, colour) for index, colour in palette_entries if index is not None}
    indices = {index for index, _ in entries}
    colours = {colour for _, colour in entries}
    used_elsewhere = {value for index, value in palette_entries if index is None} | set(stated)
    return len(entries) > len(indices) or bool(used_elsewhere & (colours - indices))


def _describe_reading(
    census: ValueCensus,
    readings: dict[int, int],
    names: Sequence[str],
    values: Sequence[int],
    count: int,
) -> str:
    """Returns the line that gives each class's share of the pixels of `count` masks."""
    totals = dict.fromkeys([*values, NOT_LABELLED], 0)
    for value, pixels in census.pixels.items():
        totals[readings[value]] += pixels
    whole = max(census.pixels.total(), 1)
    shares = [f"{n} ({totals[v] / whole:.1%})" for n, v in zip(names, values, strict=True)]
    facts = "; ".join([listed(shares, 12), *census.remarks(readings)])
    return (
        f"{count} masks are read as {len(names)} classes: {facts}. --data.classes and "
        "--data.ignore change that."
    )
