"""Decodes many images at once: in threads, with progress, and where it pays into a cache."""

import hashlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from fedssl.data.cache import Cache, key_of
from fedssl.data.decoding import Content, Corrupt, decode, decoding, in_reading_order, opened
from fedssl.data.levels import Levels, RangeNeeded
from fedssl.data.pixels import Pixels
from fedssl.data.rasters import Raster
from fedssl.data.sources.listing import Embedded, Frame, Indexed, Item
from fedssl.errors import UsageError

Caching = bool | Literal["auto"]

# Part of the cache's name. Raise it when the same file comes to decode to other pixels.
_DECODER_VERSION = 4
_WORTH_CACHING_BYTES = 2**24
_RESIDENT_BYTES = 2**28
_BLOCK_BYTES, _BLOCK_IMAGES = 2**24, 1024
_MOST_THREADS = 16
_LARGEST_AUTOMATIC_SIZE = 64
_GLANCED_AT, _MOST_REMARKS = 15, 5
_NORMALISED = 20  # standard deviations


def typical_size(items: Sequence[Item], levels: Levels) -> int:
    """The median shorter side of the first few, up to 64."""
    with decoding():
        sides = [min(image.size) for _, image in _readable(items[:_GLANCED_AT], levels)]
    return int(np.clip(np.median(sides or [0]), 8, _LARGEST_AUTOMATIC_SIZE))


def fitted(levels: Levels, items: Sequence[Item], needing: Item) -> Levels:
    """With what the first of these tell, or else the one image that could not be read without."""
    with decoding():
        for some in (items, [needing]):
            images = (image for _, image in _readable(some, levels))
            levels = levels.fitted_to(image for image in images if isinstance(image, Raster))
    return levels


@dataclass
class Loader:
    """Turns items into pixels of one size.

    Attributes:
        levels: With the range, once images that need one have been loaded.
        skipped: The items that could not be decoded, if those are skipped.
    """

    size: int
    root: Path
    cache: Caching
    skip_corrupt: bool
    levels: Levels

    def __post_init__(self) -> None:
        self.skipped: list[Item] = []
        self._image_bytes = self.levels.count * self.size**2
        self._remarks: dict[str, Item] = {}
        self._found_range = False

    @property
    def has_own_range(self) -> bool:
        return self._found_range and self.levels.range not in (None, (0, 1), (0, 255))

    @property
    def notes(self) -> list[str]:
        notes = [f"{item}, for one, {remark}." for remark, item in self._remarks.items()]
        if self.has_own_range and self.levels.range:
            low, high = self.levels.range
            notes.append(
                f"Raw values from {low:g} to {high:g} span black to white: --data.range sets that."
            )
        return notes

    def load(self, items: Sequence[Item], source: object) -> tuple[Pixels, np.ndarray]:
        """The pixels, and the rows of the items that they show. `source` names their cache."""
        skipped_before = len(self.skipped)
        while True:
            try:
                return self._load(items, source)
            except RangeNeeded as need:
                del self.skipped[skipped_before:]
                self._find_range(items, *need.args)

    def _find_range(self, items: Sequence[Item], needing: Item) -> None:
        # A source may list its images class by class.
        mixed = [items[row] for row in np.random.default_rng(0).permutation(len(items))]
        self._found_range |= self.levels.awaits_range
        self.levels = fitted(self.levels, mixed, needing)
        low, high = self.levels.range or (0, 1)
        if isinstance(items[0], Indexed) and -_NORMALISED < low < 0 and high < _NORMALISED:
            raise UsageError(
                f"the data set's values run from {low:.3g} to {high:.3g}: remove any Normalize "
                "from its transform, as the encoder scales its own input, or give their range"
            )

    def _load(self, items: Sequence[Item], source: object) -> tuple[Pixels, np.ndarray]:
        decoded_bytes = len(items) * self._image_bytes
        is_large = decoded_bytes > _RESIDENT_BYTES
        lasts = bool(items) and not isinstance(items[0], Indexed) and self.cache is not False
        if lasts and self.cache == "auto" and decoded_bytes < _WORTH_CACHING_BYTES:
            lasts = _file_bytes(items) >= _WORTH_CACHING_BYTES
        if not lasts and not is_large:
            return self._into_memory(items)
        try:
            with ExitStack() as stack:
                folder = self._folder(source) if lasts else self._temporary_folder(stack)
                return self._through(Cache(folder, self.size, self.levels.count), items, is_large)
        except OSError as error:
            raise UsageError(
                f"cannot keep decoded images in {self.root} ({error}): change --data.root"
            ) from error

    def _into_memory(self, items: Sequence[Item]) -> tuple[Pixels, np.ndarray]:
        pixels = np.empty((len(items), self.levels.count, self.size, self.size), dtype=np.uint8)
        is_good = np.zeros(len(items), dtype=bool)
        for rows, images in self._blocks(items, range(len(items))):
            pixels[rows], is_good[rows] = images, True
        return torch.from_numpy(pixels if is_good.all() else pixels[is_good]), is_good.nonzero()[0]

    def _through(
        self, cache: Cache, items: Sequence[Item], is_large: bool
    ) -> tuple[Pixels, np.ndarray]:
        keys = np.fromiter(map(key_of, items), "S16", len(items))
        with decoding():  # the cache holds pixels, and nothing of what was left out
            for item, image in _readable(items[:_GLANCED_AT], self.levels):
                self._notice(item, image)
        with cache.locked():
            missing = np.flatnonzero(cache.find(keys) < 0)
            needed, free = len(missing) * cache.row_bytes, shutil.disk_usage(cache.folder).free
            if needed > free:
                raise UsageError(
                    f"{len(missing)} images of {self.size} pixels take {needed / 2**30:.1f} GiB, "
                    f"and {self.root} has {free / 2**30:.1f} free: change --data.root, lower "
                    "--data.image_size or set --data.limit"
                )
            for rows, images in self._blocks(items, missing.tolist()):
                cache.append(keys[rows], images)
            places = cache.find(keys)
            good = np.flatnonzero(places >= 0)
            if not len(good):
                return self._into_memory([])
            pixels = cache.mapped(places[good])
        return (pixels if is_large else pixels[:]), good

    def _blocks(
        self, items: Sequence[Item], rows: Sequence[int]
    ) -> Iterator[tuple[list[int], list[np.ndarray]]]:
        def attempt(row: int, content: Content) -> np.ndarray | None:
            item = items[row]
            try:
                return decode(item, content, self.size, self.levels, partial(self._notice, item))
            except Corrupt:
                if not self.skip_corrupt:
                    raise
            return None

        waiting = in_reading_order(items, rows)
        count = int(np.clip(_BLOCK_BYTES // self._image_bytes, _MOST_THREADS, _BLOCK_IMAGES))
        threads = min(torch.get_num_threads(), _MOST_THREADS)
        # In a log file, a line now and then.
        every = 0.1 if os.isatty(2) else 30
        bar = tqdm(
            desc="Decoding", total=len(rows), delay=max(every, 1), mininterval=every, leave=False
        )
        with decoding(), bar, ThreadPoolExecutor(threads) as pool:
            while block := list(itertools.islice(waiting, count)):
                # Pillow frees Python's lock as it works, but a tiny image is over too soon.
                is_tiny = all(_is_tiny(content) for _, content in block)
                images = (map if is_tiny else pool.map)(attempt, *zip(*block, strict=True))
                good = {}
                for (row, _), image in zip(block, images, strict=True):
                    bar.update()
                    if image is None:
                        self.skipped.append(items[row])
                    else:
                        good[row] = image
                if good:
                    yield list(good), list(good.values())

    def _notice(self, item: Item, image: Image.Image | Raster) -> None:
        if isinstance(image, Raster) and len(self._remarks) < _MOST_REMARKS:
            known = replace(self.levels, alpha=bool(self.levels.alpha)).settled(image)
            for remark in self.levels.remarks_on(known):
                self._remarks.setdefault(remark, item)

    def _folder(self, source: object) -> Path:
        digest = hashlib.blake2b(ascii((source, self.levels)).encode(), digest_size=8).hexdigest()
        return self.root / "decoded" / f"{digest}-{self.size}px-v{_DECODER_VERSION}"

    def _temporary_folder(self, stack: ExitStack) -> Path:
        """Its files are deleted at once, and live on for as long as they are mapped."""
        self.root.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(dir=self.root, ignore_cleanup_errors=True)
        return Path(stack.enter_context(folder))


def _readable(items: Sequence[Item], levels: Levels) -> Iterator[tuple[Item, Image.Image | Raster]]:
    """A block at a time, so that the first to come are the first items, from whichever files."""
    for start in range(0, len(items), 256):
        for row, content in in_reading_order(items, range(start, min(start + 256, len(items)))):
            with suppress(Corrupt), opened(items[row], content, levels) as image:
                if isinstance(image, Raster):
                    levels.bands_of(image)  # here its error gets the item's name
                yield items[row], image


def _file_bytes(items: Sequence[Item]) -> int:
    files = {item.file if isinstance(item, Embedded | Frame) else str(item) for item in items}
    return sum(file.stat().st_size for file in map(Path, files) if file.is_file())


def _is_tiny(content: Content) -> bool:
    return isinstance(content, bytes | np.ndarray) and np.asarray(content).nbytes < 4096
