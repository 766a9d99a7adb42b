"""Decodes many images at once, in threads and with a progress bar.

An item says where one image is, such as by its path. `Levels` says which bands are read, and the
range of raw values that spans black to white. A small set goes into memory. A large one goes into a
cache on disk if it comes from files, and is decoded on demand if it comes from a `Dataset`.
"""

import hashlib
import itertools
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from fedssl.data.cache import Cache, cache_key
from fedssl.data.decoding import (
    Content,
    Corrupt,
    decode,
    decoding,
    in_reading_order,
    opened,
    upright_size,
)
from fedssl.data.levels import Levels, RangeNeeded
from fedssl.data.on_demand import DecodedOnDemand
from fedssl.data.pixels import MappedPixels, Pixels
from fedssl.data.rasters import Raster
from fedssl.data.sources.listing import Embedded, Frame, Indexed, Item
from fedssl.errors import UsageError
from fedssl.options.sizes import Size, height_and_width, size_text

Caching = bool | Literal["auto"]

# Part of the cache's name. Raise it when the same file comes to decode to other pixels.
_DECODER_VERSION = 4
_WORTH_CACHING_BYTES = 2**24
# A split that takes more is not held in memory.
_RESIDENT_BYTES = 2**28
_BLOCK_BYTES, _BLOCK_IMAGES = 2**24, 1024
_MOST_THREADS = 16
_SMALLEST_AUTOMATIC_SIZE, _LARGEST_AUTOMATIC_SIZE = 8, 64
_IMAGES_INSPECTED, _MOST_REMARKS = 15, 5
_TINY_BYTES = 4096
# Values within this distance of 0, some of them negative, look like standardised pixels.
_LARGEST_STANDARDISED = 20


class Loaded(NamedTuple):
    """The decoded images, and each one's index among the items, which may skip corrupt ones."""

    pixels: Pixels
    rows: np.ndarray


def typical_size(items: Sequence[Item], levels: Levels) -> int:
    """Returns the median shorter side of the first few images, within 8 and 64."""
    with decoding():
        sides = [min(image.size) for _, image in _readable(items[:_IMAGES_INSPECTED], levels)]
    return int(np.clip(np.median(sides or [0]), _SMALLEST_AUTOMATIC_SIZE, _LARGEST_AUTOMATIC_SIZE))


def notes_on_proportions(items: Sequence[Item], levels: Levels, size: Size) -> list[str]:
    """Returns a warning if the size is tall and the first few images are wide, or the reverse.

    Pillow and screens give the width first, so the two sides are easily swapped.
    """
    height, width = height_and_width(size)
    if levels.shape or height == width:
        return []
    with decoding():
        sizes = [upright_size(item) for item, _ in _readable(items[:_IMAGES_INSPECTED], levels)]
    if not sizes or any((w - h) * (width - height) >= 0 for w, h in sizes):
        return []
    return [
        f"Warning: --data.image_size {size_text(size)} gives the height first, but the images are "
        f"{'wide' if height > width else 'tall'}: {width}x{height} would keep their proportions."
    ]


def fit_levels(levels: Levels, sample: Sequence[Item], undecodable: Item) -> Levels:
    """Returns the levels with `range` and `alpha`, where unset, measured on the sample's start.

    Args:
        undecodable: The image that could not be decoded without them. It decides whatever the
            sample leaves open.
    """
    with decoding():
        for items in (sample, [undecodable]):
            images = (image for _, image in _readable(items, levels))
            levels = levels.fitted_to(image for image in images if isinstance(image, Raster))
    return levels


@dataclass
class Loader:
    """Turns items, such as the paths of files, into pixels of one size.

    Attributes:
        size: The size of the decoded pictures.
        root: The folder for the cache.
        cache: Whether decoded files are kept for later runs. With auto, large sets are.
        skip_corrupt: Whether an item that cannot be decoded is left out, in place of an error.
        levels: How raw values become pixels. It gains a range once an image needs one.
        skipped: The items that were left out.
    """

    size: Size
    root: Path
    cache: Caching
    skip_corrupt: bool
    levels: Levels

    def __post_init__(self) -> None:
        self.skipped: list[Item] = []
        self._shape = self.levels.decoded_shape(self.size)
        self._image_bytes = math.prod(self._shape) * self.levels.dtype.itemsize
        self._example_by_remark: dict[str, Item] = {}
        self._has_measured_range = False

    @property
    def has_own_range(self) -> bool:
        """Whether the range was measured on the images, and is more than that of their type."""
        return self._has_measured_range and self.levels.range not in (None, (0, 1), (0, 255))

    @property
    def notes(self) -> list[str]:
        """What the user should know about the images that were loaded so far."""
        notes = [f"{item}, for one, {remark}." for remark, item in self._example_by_remark.items()]
        if self.has_own_range and self.levels.range:
            low, high = self.levels.range
            notes.append(
                f"Raw values from {low:g} to {high:g} span black to white: --data.range sets that."
            )
        return notes

    def load(self, items: Sequence[Item], source: object) -> Loaded:
        """Decodes the items. `source`, such as their folder, names their cache."""
        skipped_before = len(self.skipped)
        while True:
            try:
                return self._load(items, source)
            except RangeNeeded as need:
                del self.skipped[skipped_before:]
                self._measure_range(items, *need.args)

    def _measure_range(self, items: Sequence[Item], undecodable: Item) -> None:
        """Fits `levels` to a random sample of the items, and refuses normalised pictures."""
        # A source may list its images class by class.
        shuffled = [items[row] for row in np.random.default_rng(0).permutation(len(items))]
        self._has_measured_range |= self.levels.awaits_range
        self.levels = fit_levels(self.levels, shuffled, undecodable)
        low, high = self.levels.range or (0, 1)
        looks_standardised = -_LARGEST_STANDARDISED < low < 0 and high < _LARGEST_STANDARDISED
        if isinstance(items[0], Indexed) and looks_standardised:
            raise UsageError(
                f"the data set's values run from {low:.3g} to {high:.3g}: remove any Normalize "
                "from its transform, as the encoder scales its own input, or give their range, or "
                "their shape to keep them as floats"
            )

    def _load(self, items: Sequence[Item], source: object) -> Loaded:
        """Decodes into memory, on demand or through the cache, whichever suits the items."""
        is_large = len(items) * self._image_bytes > _RESIDENT_BYTES
        is_cached = self._is_worth_caching(items)
        if not is_cached and not is_large:
            return self._into_memory(items)
        if _is_from_dataset(items[0]) and self.cache is not True:
            return self._on_demand(items)
        try:
            with ExitStack() as stack:
                folder = self._folder(source) if is_cached else self._temporary_folder(stack)
                cache = Cache(folder, self._shape, self.levels.dtype)
                return self._through_cache(cache, items, is_large)
        except OSError as error:
            raise UsageError(
                f"cannot keep decoded images in {self.root} ({error}): change --data.root"
            ) from error

    def _is_worth_caching(self, items: Sequence[Item]) -> bool:
        """Whether to keep the decoded images for later runs, which only files can be."""
        if not items or isinstance(items[0], Indexed) or self.cache is False:
            return False
        if self.cache is True or len(items) * self._image_bytes >= _WORTH_CACHING_BYTES:
            return True
        return _file_bytes(items) >= _WORTH_CACHING_BYTES

    def _into_memory(self, items: Sequence[Item]) -> Loaded:
        pixels = np.empty((len(items), *self._shape), self.levels.dtype)
        is_decoded = np.zeros(len(items), dtype=bool)
        for rows, images in self._decoded_blocks(items, range(len(items))):
            pixels[rows], is_decoded[rows] = images, True
        kept = pixels if is_decoded.all() else pixels[is_decoded]
        return Loaded(torch.from_numpy(kept), np.flatnonzero(is_decoded))

    def _on_demand(self, items: Sequence[Item]) -> Loaded:
        """Decodes each item once, so that a bad one shows now, and keeps only its checksum."""
        checksums = np.zeros(len(items), np.uint32)
        is_decoded = np.zeros(len(items), dtype=bool)
        for rows, images in self._decoded_blocks(items, range(len(items))):
            checksums[rows], is_decoded[rows] = [zlib.crc32(image.data) for image in images], True
        decoded_rows = np.flatnonzero(is_decoded)
        store = DecodedOnDemand(items, checksums, self.size, self.levels)
        return Loaded(MappedPixels(store, decoded_rows, checksums[decoded_rows]), decoded_rows)

    def _through_cache(self, cache: Cache, items: Sequence[Item], is_large: bool) -> Loaded:
        """Adds the items that the cache lacks, and then reads or maps all from it."""
        keys = np.fromiter(map(cache_key, items), "S16", len(items))
        with decoding():  # the cache holds pixels, and nothing of the bands that were left out
            for item, image in _readable(items[:_IMAGES_INSPECTED], self.levels):
                self._note_remarks(item, image)
        with cache.locked():
            missing = np.flatnonzero(cache.find(keys) < 0)
            needed, free = len(missing) * cache.row_bytes, shutil.disk_usage(cache.folder).free
            if needed > free:
                raise UsageError(
                    f"{len(missing)} images of {size_text(self.size)} pixels take "
                    f"{needed / 2**30:.1f} GiB, and {self.root} has {free / 2**30:.1f} free: "
                    "change --data.root, lower --data.image_size or set --data.limit"
                )
            for rows, images in self._decoded_blocks(items, missing.tolist()):
                cache.append(keys[rows], images)
            cache_rows = cache.find(keys)
            decoded_rows = np.flatnonzero(cache_rows >= 0)
            if not len(decoded_rows):
                return self._into_memory([])
            pixels = cache.mapped(cache_rows[decoded_rows])
        return Loaded(pixels if is_large else pixels[:], decoded_rows)

    def _decoded_blocks(
        self, items: Sequence[Item], rows: Sequence[int]
    ) -> Iterator[tuple[list[int], list[np.ndarray]]]:
        """Yields (rows, decoded images) in blocks, and adds skipped corrupt items to `skipped`."""

        def decode_or_skip(row: int, content: Content) -> np.ndarray | None:
            item = items[row]
            try:
                on_raster = partial(self._note_remarks, item)
                return decode(item, content, self.size, self.levels, on_raster)
            except Corrupt:
                if not self.skip_corrupt:
                    raise
            return None

        waiting = in_reading_order(items, rows)
        block_size = int(np.clip(_BLOCK_BYTES // self._image_bytes, _MOST_THREADS, _BLOCK_IMAGES))
        threads = min(torch.get_num_threads(), _MOST_THREADS)
        seconds = 0.1 if os.isatty(2) else 30  # a log file gets a line now and then
        bar = tqdm(
            desc="Decoding",
            total=len(rows),
            delay=max(seconds, 1),
            mininterval=seconds,
            leave=False,
        )
        with decoding(), bar, ThreadPoolExecutor(threads) as pool:
            while block := list(itertools.islice(waiting, block_size)):
                # Pillow frees Python's lock as it works, but a tiny image is over too soon.
                are_tiny = all(_is_tiny(content) for _, content in block)
                images = (map if are_tiny else pool.map)(decode_or_skip, *zip(*block, strict=True))
                image_by_row = {}
                for (row, _), image in zip(block, images, strict=True):
                    bar.update()
                    if image is None:
                        self.skipped.append(items[row])
                    else:
                        image_by_row[row] = image
                if image_by_row:
                    yield list(image_by_row), list(image_by_row.values())

    def _note_remarks(self, item: Item, image: Image.Image | Raster) -> None:
        """Keeps one example for each remark on bands or pages that are left out."""
        if isinstance(image, Raster) and len(self._example_by_remark) < _MOST_REMARKS:
            raster = replace(self.levels, alpha=bool(self.levels.alpha)).with_alpha_decided(image)
            for remark in self.levels.remarks_on(raster):
                self._example_by_remark.setdefault(remark, item)

    def _folder(self, source: object) -> Path:
        """Returns the cache's folder for this source, size and levels."""
        # The text of `levels` leaves out the shape, so that pictures keep their folder.
        key = (source, self.levels.shape or self.levels)
        digest = hashlib.blake2b(ascii(key).encode(), digest_size=8).hexdigest()
        return self.root / "decoded" / f"{digest}-{size_text(self.size)}px-v{_DECODER_VERSION}"

    def _temporary_folder(self, stack: ExitStack) -> Path:
        """Returns a folder whose files are deleted at once, and live on while they are mapped."""
        self.root.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(dir=self.root, ignore_cleanup_errors=True)
        return Path(stack.enter_context(folder))


def _is_from_dataset(item: Item) -> bool:
    """Whether the item is from a user's `Dataset`, and not a file or a built-in set's array."""
    return isinstance(item, Indexed) and not isinstance(item.images, np.ndarray)


def _readable(items: Sequence[Item], levels: Levels) -> Iterator[tuple[Item, Image.Image | Raster]]:
    """Yields (item, opened image) for each picture that can be opened, and nothing for arrays.

    It works a block at a time, so that the first items come first, whichever files they are in.
    """
    for start in range(0, 0 if levels.shape else len(items), 256):
        for row, content in in_reading_order(items, range(start, min(start + 256, len(items)))):
            with suppress(Corrupt), opened(items[row], content, levels) as image:
                if isinstance(image, Raster):
                    levels.bands_of(image)  # here its error gets the item's name
                yield items[row], image


def _file_bytes(items: Sequence[Item]) -> int:
    files = {item.file if isinstance(item, Embedded | Frame) else str(item) for item in items}
    return sum(file.stat().st_size for file in map(Path, files) if file.is_file())


def _is_tiny(content: Content) -> bool:
    return isinstance(content, bytes | np.ndarray) and np.asarray(content).nbytes < _TINY_BYTES
