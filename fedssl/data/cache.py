"""A cache of decoded images on disk, which several processes can share.

Its files only grow, so neither a crash nor another writer harms a process that is reading them.
"""

import hashlib
import math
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


def cache_key(item: Item) -> bytes:
    """Returns a 16-byte key from the path, size, and modification and change times of a file.

    An item that has no file gets a random key, and so is never found again.
    """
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
    """A folder of decoded images of one shape, in the two files `pixels` and `index`.

    Row k of `pixels` is the image whose key and checksum are row k of `index`. The index is
    written second, so it never names an image that is not wholly there.
    """

    def __init__(self, folder: Path, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.folder, self.shape, self.dtype = folder, shape, dtype
        self.row_bytes = math.prod(shape) * dtype.itemsize
        self._pixels, self._index = folder / "pixels", folder / "index"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks out other processes, and cuts off any row that a crash left unfinished."""
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(self.folder / "lock"):
            row_bytes = {self._pixels: self.row_bytes, self._index: _RECORD.itemsize}
            for file in row_bytes:
                file.touch()
            whole_rows = min(file.stat().st_size // size for file, size in row_bytes.items())
            for file, size in row_bytes.items():
                if file.stat().st_size != whole_rows * size:
                    os.truncate(file, whole_rows * size)
            yield

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns the row of each key, or -1 where the cache lacks it."""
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
        """Returns the images in these rows, without reading them into memory."""
        records = np.fromfile(self._index, _RECORD)
        stored = np.memmap(self._pixels, self.dtype, "r", shape=(len(records), *self.shape))
        return MappedPixels(np.asarray(stored), rows, records["checksum"][rows])
