"""Decoded images on disk. Files only grow, so neither a crash nor a writer harms a reader."""

import hashlib
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock

from fedssl.data.pixels import MappedPixels
from fedssl.data.sources.listing import Embedded, Frame, Indexed, Item

_RECORD = np.dtype([("key", "S16"), ("checksum", "<u4")])


def key_of(item: Item) -> bytes:
    """It changes when the item's file does, even if a copy keeps its size and date."""
    if isinstance(item, Indexed):
        return os.urandom(16)
    file, row = (item.file, item.row) if isinstance(item, Embedded | Frame) else (item, -1)
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError:
        return os.urandom(16)  # decoding will say what is wrong
    facts = (os.path.abspath(file), row, status.st_size, status.st_mtime_ns, status.st_ctime_ns)  # noqa: PTH100
    box = (item.box,) if isinstance(item, Frame) and item.box else ()
    return hashlib.blake2b(ascii(facts + box).encode(), digest_size=16).digest()


class Cache:
    """Row k of `pixels` is the image whose key is row k of `index`, which is written after it."""

    def __init__(self, folder: Path, size: int, channels: int) -> None:
        self.folder, self.shape, self.row_bytes = folder, (channels, size, size), channels * size**2
        self._pixels, self._index = folder / "pixels", folder / "index"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Other processes wait here, and then find the work done. A torn end is cut off."""
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(self.folder / "lock"):
            widths = {self._pixels: self.row_bytes, self._index: _RECORD.itemsize}
            for file in widths:
                file.touch()
            whole = min(file.stat().st_size // width for file, width in widths.items())
            for file, width in widths.items():
                if file.stat().st_size != whole * width:
                    os.truncate(file, whole * width)
            yield

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The row of each key, or -1."""
        known = np.fromfile(self._index, _RECORD)["key"]
        if not len(known):
            return np.full(len(keys), -1)
        order = known.argsort()
        rows = order[known.searchsorted(keys, sorter=order).clip(max=len(known) - 1)]
        return np.where(known[rows] == keys, rows, -1)

    def append(self, keys: np.ndarray, images: Sequence[np.ndarray]) -> None:
        with self._pixels.open("ab") as file:
            file.writelines(image.data for image in images)
            file.flush()
            os.fsync(file.fileno())
        records = [(key, zlib.crc32(image.data)) for key, image in zip(keys, images, strict=True)]
        with self._index.open("ab") as file:
            file.write(np.array(records, _RECORD).tobytes())

    def mapped(self, rows: np.ndarray) -> MappedPixels:
        records = np.fromfile(self._index, _RECORD)
        stored = np.memmap(self._pixels, np.uint8, "r", shape=(len(records), *self.shape))
        return MappedPixels(np.asarray(stored), rows, records["checksum"][rows])
