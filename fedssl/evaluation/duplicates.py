"""Finds exact and near copies of images for `fedssl audit`, without holding all pairs."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedssl.data.pixels import Pixels, in_blocks

_BLOCK = 2048


def perceptual_hashes(pixels: Pixels, side: int = 8) -> Tensor:
    """Returns each image's pHash of side^2 bits as a row of unit length.

    The cosine of two rows is 1 - 2 * (the share of their bits that differ).
    """
    import imagehash

    images = (image for block in in_blocks(pixels) for image in block.numpy())
    bits = [imagehash.phash(_as_picture(image), side).hash for image in images]
    return (2 * torch.from_numpy(np.array(bits)).float().reshape(-1, side**2) - 1) / side


def nearest(queries: Tensor, bank: Tensor, owners: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns each query's highest cosine with a row of the bank, and the number of that row.

    Args:
        queries: The N x D rows to look up, each of unit length.
        bank: The rows to search, each of unit length.
        owners: The client that holds each row, for when the bank is the queries themselves. A query
            is then matched only with other clients' rows.
    """
    best, rows = queries.new_full((len(queries),), -torch.inf), torch.zeros(len(queries)).long()
    for start in range(0, len(queries), _BLOCK):
        query_block = slice(start, start + _BLOCK)
        for offset in range(0, len(bank), _BLOCK):
            bank_block = slice(offset, offset + _BLOCK)
            cosines = queries[query_block] @ bank[bank_block].T
            if owners is not None:
                cosines.masked_fill_(owners[query_block, None] == owners[bank_block], -torch.inf)
            # Finding where the maximum lies costs several times more than its value.
            improved = (cosines.amax(dim=1) > best[query_block]).nonzero()[:, 0]
            best[start + improved], columns = cosines[improved].max(dim=1)
            rows[start + improved] = offset + columns
    return best, rows


def exact_copies(queries: np.ndarray, bank: np.ndarray, owners: Tensor | None = None) -> Tensor:
    """Returns, for each query's hash, a row of the bank with the same hash, or -1 if none has it.

    If the bank is the queries themselves, `owners` may give the client that holds each row. A query
    is then matched only with other clients' rows.
    """
    first_row_by_owner: dict[bytes, dict[int, int]] = {}
    for row, digest in enumerate(bank.tolist()):
        owner = 0 if owners is None else int(owners[row])
        first_row_by_owner.setdefault(digest, {}).setdefault(owner, row)
    matches = []
    for query, digest in enumerate(queries.tolist()):
        excluded = None if owners is None else int(owners[query])
        rows = (
            row for owner, row in first_row_by_owner.get(digest, {}).items() if owner != excluded
        )
        matches.append(next(rows, -1))
    return torch.tensor(matches, dtype=torch.int64)


def _as_picture(image: np.ndarray) -> Image.Image:
    is_colour = len(image) == 3
    return Image.fromarray(image.transpose(1, 2, 0) if is_colour else image.mean(0, np.float32))
