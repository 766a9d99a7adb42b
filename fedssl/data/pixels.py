"""Images too many for memory, read from a mapped file as they are needed."""

import hashlib
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fedssl.data.geometry import rotate
from fedssl.runtime.devices import to_device

_CHUNK_BYTES = 2**22
_PREFETCH_BYTES = 2**30
_SHARE_OF_GPU = 0.25
_READER = ThreadPoolExecutor(1, "fedssl-prefetch")


@dataclass(frozen=True)
class MappedPixels:
    """Stands in for an N x 3 x S x S uint8 tensor. Indexing it gives a tensor on `device`.

    Attributes:
        stored: The file's images.
        rows: Where each of these lies among them.
        checksums: Of each one's pixels.
        angles: The degrees by which each is turned as it is read.
    """

    stored: np.ndarray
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
    def nbytes(self) -> int:
        return self.shape.numel()

    def __getitem__(self, index: Tensor | np.ndarray | slice) -> Tensor:
        chosen = index.cpu().numpy() if isinstance(index, Tensor) else index
        images = to_device(self.stored.take(self.rows[chosen], axis=0), self.device)
        return images if self.angles is None else _turned(images, self.angles[chosen])

    def to(self, device: torch.device) -> "Pixels":
        """On a GPU with room to spare, a real tensor."""
        moved = replace(self, device=device)
        room = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
        if self.nbytes >= _SHARE_OF_GPU * room:
            return moved
        whole = torch.empty(self.shape, dtype=torch.uint8, device=device)
        for start in range(0, len(self), 256):
            whole[start : start + 256] = moved[start : start + 256]
        return whole

    def prefetch(self, rows: np.ndarray) -> Future:
        """Have another thread read these from the disk into the system's own cache."""
        stored = np.sort(self.rows[rows[: max(_PREFETCH_BYTES // self.shape[1:].numel(), 1)]])
        chunks = np.array_split(stored, 1 + len(stored) * self.shape[1:].numel() // _CHUNK_BYTES)
        return _READER.submit(lambda: sum(self.stored.take(part, axis=0).size for part in chunks))


Pixels = Tensor | MappedPixels


def subset(pixels: Pixels, rows: np.ndarray) -> Pixels:
    """Those images. Mapped ones stay on the disk."""
    if not isinstance(pixels, MappedPixels):
        return pixels[to_device(rows, pixels.device)]
    angles = None if pixels.angles is None else pixels.angles[rows]
    return replace(pixels, rows=pixels.rows[rows], checksums=pixels.checksums[rows], angles=angles)


def turned(pixels: Pixels, angles: np.ndarray) -> Pixels:
    """Each uint8 image turned by its angle in degrees."""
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
    if isinstance(pixels, MappedPixels):
        return pixels.checksums
    return np.array([zlib.crc32(image.tobytes()) for image in pixels.numpy()], dtype=np.uint32)


def in_blocks(pixels: Pixels) -> Iterator[Tensor]:
    """A few at a time, so that mapped ones are never all in memory."""
    return (pixels[start : start + 256] for start in range(0, len(pixels), 256))


def digests(pixels: Pixels, size: int = 16) -> np.ndarray:
    """That many bytes for each image, which are equal if the pixels are."""
    images = (image for block in in_blocks(pixels) for image in block.cpu().numpy())
    each = (hashlib.blake2b(image.tobytes(), digest_size=size).digest() for image in images)
    return np.fromiter(each, f"S{size}", len(pixels))
