"""The examples of a split as one tensor, or as a stand-in for one that is too large for memory.

"Pixels" are N x C x H x W uint8 for pictures. For other arrays, such as signals, they are float32
in the shape that the user gave.
"""

import hashlib
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedssl.data.geometry import rotate
from fedssl.runtime.devices import to_device

_BLOCK_IMAGES = 256
_CHUNK_BYTES = 2**22
_PREFETCH_BYTES = 2**30
_SHARE_OF_GPU = 0.25
_READER = ThreadPoolExecutor(1, "fedssl-prefetch")


class Store(Protocol):
    """The part of a NumPy array that `MappedPixels` reads examples through."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class MappedPixels:
    """Stands in for a tensor of N examples. Indexing it reads them, as a tensor on `device`.

    Attributes:
        stored: A memory-mapped file of decoded examples, or a data set that is decoded on demand.
        rows: The place in `stored` of each of the N examples.
        checksums: The CRC-32 of each of the N examples.
        angles: The degrees by which each picture is turned as it is read.
    """

    stored: Store
    rows: np.ndarray
    checksums: np.ndarray
    angles: np.ndarray | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), *self.stored.shape[1:]])

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.stored.dtype == np.uint8 else torch.float32

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.stored.dtype.itemsize

    def __getitem__(self, index: Tensor | np.ndarray | slice) -> Tensor:
        chosen = index.cpu().numpy() if isinstance(index, Tensor) else index
        images = to_device(self.stored[np.asarray(self.rows[chosen])], self.device)
        return images if self.angles is None else _turned(images, self.angles[chosen])

    def to(self, device: torch.device) -> "Pixels":
        """Returns a stand-in that reads to this device, or a real tensor on a GPU with room."""
        moved = replace(self, device=device)
        room = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
        if self.nbytes >= _SHARE_OF_GPU * room:
            return moved
        whole = torch.empty(self.shape, dtype=self.dtype, device=device)
        for start in range(0, len(self), _BLOCK_IMAGES):
            whole[start : start + _BLOCK_IMAGES] = moved[start : start + _BLOCK_IMAGES]
        return whole

    def prefetch(self, rows: np.ndarray) -> Future:
        """Reads these rows of a mapped file in another thread, to warm the system's page cache."""
        if not isinstance(self.stored, np.ndarray):  # a data set need not allow a second thread
            rows = rows[:0]
        example_bytes = self.shape[1:].numel() * self.stored.dtype.itemsize
        in_file_order = np.sort(self.rows[rows[: max(_PREFETCH_BYTES // example_bytes, 1)]])
        chunks = np.array_split(
            in_file_order, 1 + len(in_file_order) * example_bytes // _CHUNK_BYTES
        )
        return _READER.submit(lambda: sum(self.stored[part].size for part in chunks if len(part)))


Pixels = Tensor | MappedPixels


def are_pictures(pixels: Pixels) -> bool:
    return pixels.dtype == torch.uint8


def as_inputs(pixels: Tensor) -> Tensor:
    """Returns stored examples as an encoder takes them: pictures in 0..1, and arrays unchanged."""
    return pixels / 255 if are_pictures(pixels) else pixels


def subset(pixels: Pixels, rows: np.ndarray) -> Pixels:
    """Returns the examples at these rows. Those that are not in memory stay out of it."""
    if not isinstance(pixels, MappedPixels):
        return pixels[to_device(rows, pixels.device)]
    angles = None if pixels.angles is None else pixels.angles[rows]
    return replace(pixels, rows=pixels.rows[rows], checksums=pixels.checksums[rows], angles=angles)


def turned(pixels: Pixels, angles: np.ndarray) -> Pixels:
    """Returns each picture turned anticlockwise by its angle in degrees."""
    if isinstance(pixels, MappedPixels):
        return replace(pixels, angles=angles)
    return _turned(pixels, angles)


def _turned(pixels: Tensor, angles: np.ndarray) -> Tensor:
    degrees, result = to_device(angles.astype(np.float32), pixels.device), torch.empty_like(pixels)
    step = max(_CHUNK_BYTES // pixels.shape[1:].numel(), 1)
    for start in range(0, len(pixels), step):
        rows = slice(start, start + step)
        result[rows] = rotate(pixels[rows].float(), degrees[rows]).round()
    return result


def checksums(pixels: Pixels) -> np.ndarray:
    """Returns the CRC-32 of each example's bytes."""
    if isinstance(pixels, MappedPixels):
        return pixels.checksums
    return np.array([zlib.crc32(image.tobytes()) for image in pixels.numpy()], dtype=np.uint32)


def in_blocks(pixels: Pixels) -> Iterator[Tensor]:
    """Yields the examples a few at a time, so that mapped ones are never all in memory."""
    for start in range(0, len(pixels), _BLOCK_IMAGES):
        yield pixels[start : start + _BLOCK_IMAGES]


def digests(pixels: Pixels, size: int = 16) -> np.ndarray:
    """Returns a hash of `size` bytes for each example. Equal examples have equal hashes."""
    images = (image for block in in_blocks(pixels) for image in block.cpu().numpy())
    hashes = (hashlib.blake2b(image.tobytes(), digest_size=size).digest() for image in images)
    return np.fromiter(hashes, f"S{size}", len(pixels))
