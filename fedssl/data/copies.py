"""Finds sets of near-copies among images, quickly enough to do so before every run.

Closeness alone tells little: two handwritten ones, or two cells from one production line, are as
close as two frames of a video. Copies also stand apart, in that the next image is much farther away
than they are from each other. `fedssl audit` searches more slowly, and finds crops too.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.data.pixels import Pixels, in_blocks
from fedssl.runtime.seeding import stream

# Distances are 1 minus the cosine of two descriptors.
_NEAR = 0.05
# How many times farther the next image must be. Links are shorter in a crowd, copies or not.
_GAP, _GAP_OF_CROWD = 8, 16
_EXACT = 1e-5

_FREQUENCIES = 16
_LEAST_DETAIL = 1.0  # in grey levels
_NEIGHBOURS, _CELLS_PER_IMAGE, _BLOCK = 8, 3, 2048
_QUERIES_SAMPLED = 256


def edge_descriptors(splits: Sequence[Pixels]) -> Tensor:
    """Returns an N x 256 float16 tensor that describes the edges of all the splits' images.

    Each row has norm 1, or is zero for a blank image. It holds the grey image's lowest discrete
    cosine (DCT) coefficients, weighted by their frequency. The even horizontal frequencies come
    first, so a mirrored image has the same first 128 values, and the other 128 negated.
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
    """Returns the DCT basis for an axis of `side` pixels, as a frequencies x side matrix."""
    waves = (torch.pi * frequencies[:, None] * (torch.arange(side) + 0.5) / side).cos() / side
    waves[side:] = 0  # a tiny image has no such detail
    return waves


def share_with_close_match(queries: Tensor, bank: Tensor) -> float:
    """Returns the share of a sample of the queries that have a close match in the bank.

    Not every close match is a copy, so this bounds the share of copies from above.
    """
    sample = queries[:: math.ceil(len(queries) / _QUERIES_SAMPLED)]
    best = torch.stack([_cosines(sample, block).amax(1) for block in bank.split(_BLOCK)]).amax(0)
    return float((best > 1 - _NEAR).float().mean())


def sets_of_copies(descriptors: Tensor) -> list[np.ndarray]:
    """Returns the rows of each set of copies. A set comes after any smaller sets within it.

    Images are joined from the closest pair on, as in single-linkage clustering. A cluster is a
    set of copies if its longest link is short, and the next link is several times as long.
    """
    from scipy.cluster.hierarchy import DisjointSet

    first, second, distances = _shortest_links(descriptors)
    order = np.argsort(distances, kind="stable")
    clusters, copy_sets = DisjointSet(np.union1d(first, second).tolist()), []
    longest_link: dict[int, float] = {}  # the longest link within each cluster, by its root

    def keep_if_copies(root: int, next_link: float) -> None:
        """Adds the cluster of `root` to `copy_sets` if it is tight and far from other images.

        `next_link` is the distance from the cluster to the nearest image outside it.
        """
        length = longest_link.pop(root, math.inf)
        gap = _GAP if clusters.subset_size(root) <= _NEIGHBOURS else _GAP_OF_CROWD
        if length <= _NEAR and next_link >= gap * length:
            copy_sets.append(np.array(sorted(clusters.subset(root))))

    for a, b, distance in zip(
        *(x[order].tolist() for x in (first, second, distances)), strict=True
    ):
        if not clusters.connected(a, b):
            keep_if_copies(clusters[a], distance)
            keep_if_copies(clusters[b], distance)
            clusters.merge(a, b)
            longest_link[clusters[a]] = distance
    for root in list(longest_link):
        keep_if_copies(root, math.inf)
    return copy_sets


def _shortest_links(descriptors: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the links (edges) of a minimum spanning forest over the close images.

    The three arrays hold each link's first image, its second image, and their distance.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import minimum_spanning_tree

    first, second, distances = map(torch.cat, zip(*_links(descriptors), strict=True))
    count = len(descriptors)
    # A sparse matrix would add up the lengths of a link that several cells have.
    _, distinct = np.unique((first * count + second).numpy(), return_index=True)
    lengths, ends = (
        distances.clamp(min=_EXACT).numpy()[distinct],
        (first[distinct], second[distinct]),
    )
    # Most versions of SciPy take only 32-bit indices here.
    graph = coo_array((lengths, tuple(np.asarray(ends, np.int32))), (count, count))
    forest = minimum_spanning_tree(graph).tocoo()
    return forest.row, forest.col, forest.data


def _links(descriptors: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields candidate links in batches, as (first images, second images, distances).

    The search runs within each of the overlapping subsets that `_cells` yields. An image that has a
    close match is linked to its 8 nearest neighbours, and to its 16th, 32nd and so on, so that a
    cluster of any size has links that lead out of it. Identical images are linked to the first of
    them, and only that one is searched, to avoid comparing them in every pair.
    """
    detailed = descriptors.any(dim=1).nonzero()[:, 0]
    first_with_descriptor: dict[bytes, int] = {}
    array = descriptors.numpy()
    originals = torch.tensor(
        [first_with_descriptor.setdefault(array[row].tobytes(), row) for row in detailed.tolist()],
        dtype=torch.long,
    )
    is_repeat = originals != detailed
    yield detailed[is_repeat], originals[is_repeat], torch.zeros(int(is_repeat.sum()))
    for members in _cells(descriptors, detailed[~is_repeat]):
        ranks = [*range(_NEIGHBOURS), *(_NEIGHBOURS * 2**k - 1 for k in range(1, 20))]
        ranks = [rank for rank in ranks if rank < len(members) - 1]
        bank = descriptors[members].float()
        for start in range(0, len(members), _BLOCK // 8):
            cosines = _cosines(bank[start : start + _BLOCK // 8], bank)
            cosines.diagonal(start).fill_(-1)
            rows = (cosines.amax(1) > 1 - _NEAR).nonzero()[:, 0]
            if len(rows):
                nearest, places = (x[:, ranks] for x in cosines[rows].sort(descending=True))
                linked = members[start + rows].repeat_interleave(places.shape[1])
                yield linked, members[places.flatten()], 1 - nearest.flatten()


def _cells(descriptors: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """Yields overlapping sets of these rows, so that the search need not compare all pairs.

    Each row joins the cells of its nearest few among some random centres, as in an inverted file
    index. Close images then nearly always share a cell.
    """
    if len(rows) <= _BLOCK:
        yield rows
        return
    centre_rows = stream(0, "copies").permutation(len(rows))[: 2 * math.isqrt(len(rows))]
    centres = descriptors[rows[centre_rows]]
    nearest_centres = torch.cat(
        [
            _cosines(descriptors[part], centres).topk(_CELLS_PER_IMAGE)[1]
            for part in rows.split(_BLOCK)
        ]
    ).flatten()
    for slots in nearest_centres.argsort(stable=True).split(nearest_centres.bincount().tolist()):
        yield rows[slots // _CELLS_PER_IMAGE]


def _cosines(queries: Tensor, bank: Tensor) -> Tensor:
    """Returns the cosine of each pair, with the query mirrored where that fits better."""
    # Normalised again, since half precision would put an exact copy at a distance.
    (kept, negated), (their_kept, their_negated) = (
        F.normalize(rows.float()).chunk(2, dim=1) for rows in (queries, bank)
    )
    return (negated @ their_negated.T).abs_().addmm_(kept, their_kept.T)
