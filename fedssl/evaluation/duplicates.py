"""Finding copies of images, a block of pairs at a time."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedssl.data.pixels import Pixels, in_blocks

_BLOCK = 2048


def perceptual_hashes(pixels: Pixels, side: int = 8) -> Tensor:
    """pHash of side^2 bits as unit rows, whose cosine is 1 - 2 x the share of bits that differ."""
    import imagehash

    images = (image for block in in_blocks(pixels) for image in block.numpy())
    bits = [imagehash.phash(_as_picture(image), side).hash for image in images]
    return (2 * torch.from_numpy(np.array(bits)).float().reshape(-1, side**2) - 1) / side


def nearest(queries: Tensor, bank: Tensor, owners: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each unit query's highest cosine in the bank, and that row.

    With `owners`, the bank is the queries themselves, and only others' rows count.
    """
    best, rows = queries.new_full((len(queries),), -torch.inf), torch.zeros(len(queries)).long()
    for start in range(0, len(queries), _BLOCK):
        mine = slice(start, start + _BLOCK)
        for offset in range(0, len(bank), _BLOCK):
            theirs = slice(offset, offset + _BLOCK)
            cosines = queries[mine] @ bank[theirs].T
            if owners is not None:
                cosines.masked_fill_(owners[mine, None] == owners[theirs], -torch.inf)
            # Finding where the maximum lies costs several times more than its value.
            better = (cosines.amax(dim=1) > best[mine]).nonzero()[:, 0]
            best[start + better], places = cosines[better].max(dim=1)
            rows[start + better] = offset + places
    return best, rows


def exact_copies(queries: np.ndarray, bank: np.ndarray, owners: Tensor | None = None) -> Tensor:
    """For each query's digest, a row of the bank that has it, or -1; `owners` as in `nearest`."""
    holders: dict[bytes, dict[int, int]] = {}
    for row, digest in enumerate(bank.tolist()):
        holders.setdefault(digest, {}).setdefault(0 if owners is None else int(owners[row]), row)
    found = []
    for row, digest in enumerate(queries.tolist()):
        own = None if owners is None else int(owners[row])
        found.append(next((r for owner, r in holders.get(digest, {}).items() if owner != own), -1))
    return torch.tensor(found, dtype=torch.int64)


def _as_picture(image: np.ndarray) -> Image.Image:
    is_colour = len(image) == 3
    return Image.fromarray(image.transpose(1, 2, 0) if is_colour else image.mean(0, np.float32))
