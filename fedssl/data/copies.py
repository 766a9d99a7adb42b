"""Finding sets of near-copies quickly enough to do so before every run.

Closeness alone tells little: two handwritten ones, or two cells from one production line, are as
close as two frames of a video. Copies also stand apart, in that the next image is much farther
away than they are from each other. `fedssl audit` searches more slowly, and finds crops too.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.data.pixels import Pixels, in_blocks
from fedssl.runtime.seeding import stream

# Distances are 1 minus the cosine of two descriptions.
_NEAR = 0.05
# How many times farther the next image must be. Links are shorter in a crowd, copies or not.
_GAP, _GAP_OF_CROWD = 8, 16
_EXACT = 1e-5

_FREQUENCIES = 16
_LEAST_DETAIL = 1.0  # in grey levels
_NEIGHBOURS, _CELLS_JOINED, _BLOCK = 8, 3, 2048
_GLANCED_AT = 256


def describe(splits: Sequence[Pixels]) -> Tensor:
    """Returns N x 256 unit rows that describe each image's edges. A blank image gets zeros.

    They are the grey image's lowest cosine coefficients, weighted by their frequency. Mirroring
    keeps the first half of a row and negates the second.
    """
    frequencies = torch.arange(_FREQUENCIES, dtype=torch.float32)
    down, across = (_cosine_basis(frequencies, side) for side in splits[0].shape[-2:])
    weights = frequencies.hypot(frequencies[:, None])
    rows = [torch.zeros(0, _FREQUENCIES**2, dtype=torch.float16)]
    for block in (block for pixels in splits for block in in_blocks(pixels)):
        grey = block.sum(1, dtype=torch.int32).float() / block.shape[1]
        edges = down @ grey @ across.T * weights
        edges = torch.cat([edges[..., ::2].flatten(1), edges[..., 1::2].flatten(1)], dim=1)
        has_detail = edges.norm(dim=1, keepdim=True) > _LEAST_DETAIL
        rows.append((F.normalize(edges) * has_detail).half())
    return torch.cat(rows)


def _cosine_basis(frequencies: Tensor, side: int) -> Tensor:
    """Returns a row of `side` weights for each frequency."""
    waves = (torch.pi * frequencies[:, None] * (torch.arange(side) + 0.5) / side).cos() / side
    waves[side:] = 0  # a tiny image has no such detail
    return waves


def share_with_close_match(queries: Tensor, bank: Tensor) -> float:
    """Estimates from a sample an upper bound on the share of the queries that have a copy."""
    sample = queries[:: math.ceil(len(queries) / _GLANCED_AT)]
    best = torch.stack([_cosines(sample, block).amax(1) for block in bank.split(_BLOCK)]).amax(0)
    return float((best > 1 - _NEAR).float().mean())


def sets_of_copies(descriptions: Tensor) -> list[np.ndarray]:
    """Returns the rows of each set of copies. A set comes after any smaller sets within it.

    Images are joined from the closest pair on, as in single-linkage clustering. A cluster is a
    set of copies if its longest link is short, and the next link is several times as long.
    """
    from scipy.cluster.hierarchy import DisjointSet

    first, second, distances = _shortest_links(descriptions)
    order = np.argsort(distances, kind="stable")
    clusters, found = DisjointSet(np.union1d(first, second).tolist()), []
    longest: dict[int, float] = {}  # the longest link within each cluster, by its root

    def close(root: int, next_link: float) -> None:
        length = longest.pop(root, math.inf)
        gap = _GAP if clusters.subset_size(root) <= _NEIGHBOURS else _GAP_OF_CROWD
        if length <= _NEAR and next_link >= gap * length:
            found.append(np.array(sorted(clusters.subset(root))))

    for a, b, distance in zip(
        *(x[order].tolist() for x in (first, second, distances)), strict=True
    ):
        if not clusters.connected(a, b):
            close(clusters[a], distance)
            close(clusters[b], distance)
            clusters.merge(a, b)
            longest[clusters[a]] = distance
    for root in list(longest):
        close(root, math.inf)
    return found


def _shortest_links(descriptions: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the two ends and the lengths of the links in a minimum spanning forest."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import minimum_spanning_tree

    first, second, distances = map(torch.cat, zip(*_links(descriptions), strict=True))
    count = len(descriptions)
    # A sparse matrix would add up the lengths of a link that several cells have.
    _, once = np.unique((first * count + second).numpy(), return_index=True)
    lengths, ends = distances.clamp(min=_EXACT).numpy()[once], (first[once], second[once])
    forest = minimum_spanning_tree(coo_array((lengths, ends), (count, count))).tocoo()
    return forest.row, forest.col, forest.data


def _links(descriptions: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields the two ends and the lengths of links from each image that has a close match.

    It is linked to its nearest images, and to the 16th, 32nd and so on, so that a cluster of any
    size has links that lead out of it. Of identical images only the first is searched, as they
    would all fall into one cell and be compared in every pair.
    """
    detailed = descriptions.any(dim=1).nonzero()[:, 0]
    firsts: dict[bytes, int] = {}
    array = descriptions.numpy()
    originals = torch.tensor(
        [firsts.setdefault(array[row].tobytes(), row) for row in detailed.tolist()],
        dtype=torch.long,
    )
    is_repeat = originals != detailed
    yield detailed[is_repeat], originals[is_repeat], torch.zeros(int(is_repeat.sum()))
    for members in _cells(descriptions, detailed[~is_repeat]):
        ranks = [*range(_NEIGHBOURS), *(_NEIGHBOURS * 2**k - 1 for k in range(1, 20))]
        ranks = [rank for rank in ranks if rank < len(members) - 1]
        bank = descriptions[members].float()
        for start in range(0, len(members), _BLOCK // 8):
            cosines = _cosines(bank[start : start + _BLOCK // 8], bank)
            cosines.diagonal(start).fill_(-1)
            rows = (cosines.amax(1) > 1 - _NEAR).nonzero()[:, 0]
            if len(rows):
                nearest, places = (x[:, ranks] for x in cosines[rows].sort(descending=True))
                own = members[start + rows].repeat_interleave(places.shape[1])
                yield own, members[places.flatten()], 1 - nearest.flatten()


def _cells(descriptions: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """Yields overlapping sets of these rows. Close images are nearly always in one together."""
    if len(rows) <= _BLOCK:
        yield rows
        return
    chosen = stream(0, "copies").permutation(len(rows))[: 2 * math.isqrt(len(rows))]
    centres = descriptions[rows[chosen]]
    homes = torch.cat(
        [
            _cosines(descriptions[part], centres).topk(_CELLS_JOINED)[1]
            for part in rows.split(_BLOCK)
        ]
    ).flatten()
    for slots in homes.argsort(stable=True).split(homes.bincount().tolist()):
        yield rows[slots // _CELLS_JOINED]


def _cosines(queries: Tensor, bank: Tensor) -> Tensor:
    """Returns the cosine of each pair, with the query mirrored where that fits better."""
    # Normalised again, since half precision would put an exact copy at a distance.
    (kept, negated), (their_kept, their_negated) = (
        F.normalize(rows.float()).chunk(2, dim=1) for rows in (queries, bank)
    )
    return (negated @ their_negated.T).abs_().addmm_(kept, their_kept.T)
