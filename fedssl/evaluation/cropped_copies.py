"""Finds copies of images that were cropped or mirrored, which a hash of the whole image misses.

It works on 32 x 32 grey thumbnails, in two stages. First, a coarse descriptor of each image is
compared with those of several windows of the others, which gives candidate pairs. Then each pair is
aligned, and scored by the correlation of its fine detail, which mere look-alikes do not share.

In a pair, the *crop* is the image that may be a part of the other, the *original*.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from fedssl.data import colour, geometry
from fedssl.data.pixels import Pixels, in_blocks

# A pair whose detail correlates more than this counts as a copy.
THRESHOLD = 0.85

_SIDE = 32
# The descriptor has this many cosine frequencies in each direction.
_FREQUENCIES = 6
_BLOCK = 1024
# Each image has this many candidates aligned, if their descriptors have at least this cosine.
_CANDIDATES, _MIN_COSINE = 3, 0.75
_ALIGNMENT_STEPS = 6
# The nearest descriptor is sought in only so many clusters, which have about this size each.
_CLUSTERS_SEARCHED, _CLUSTER_SIZE = 12, 256


def _windows() -> Iterator[tuple[float, float, float, float]]:
    """Yields (top, left, height, width) boxes, one near any crop of over half the area."""
    yield 0, 0, _SIDE, _SIDE
    yield from ((top, left, 28, 28) for top, left in [(2, 2), *itertools.product((0, 4), repeat=2)])
    yield from ((top, left, 24, 24) for top, left in itertools.product((0, 4, 8), repeat=2))
    for start in (0, 3, 6):
        yield from [(start, 0, 26, _SIDE), (0, start, _SIDE, 26)]


_WINDOWS = torch.tensor(list(_windows()), dtype=torch.float32)


class _Pairs(NamedTuple):
    """Candidate pairs: the row of each crop, the row of its original, and their correlation."""

    crops: Tensor
    originals: Tensor
    scores: Tensor


def thumbnails(pixels: Pixels) -> Tensor:
    """Returns the images as N x 1 x 32 x 32 grey uint8 thumbnails."""
    greys = (colour.grey(block.float()) for block in in_blocks(pixels))
    small = (F.interpolate(grey, (_SIDE, _SIDE), mode="bilinear", antialias=True) for grey in greys)
    return torch.cat([block.round().byte() for block in small])


def nearest_crops(
    queries: Tensor, bank: Tensor, owners: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns each query's highest correlation with an image of the bank, and that image's row.

    Either of the two may be a crop of the other, and may be mirrored. A query without any candidate
    gets a correlation of -1.

    Args:
        queries: The `thumbnails` to look up.
        bank: The `thumbnails` to search.
        owners: If the bank is the queries themselves, the client of each. Only other clients'
            images then count.
    """
    as_crop = _candidate_pairs(queries, bank, owners, queries_are_crops=True)
    as_original = as_crop  # with one set of images, they are the same pairs from the other side
    if owners is None:
        as_original = _candidate_pairs(bank, queries, None, queries_are_crops=False)
    query_rows = torch.cat([as_crop.crops, as_original.originals])
    bank_rows = torch.cat([as_crop.originals, as_original.crops])
    scores = torch.cat([as_crop.scores, as_original.scores])

    best = torch.full((len(queries),), -1.0).scatter_reduce(0, query_rows, scores, "amax")
    is_best, matches = scores == best[query_rows], torch.zeros(len(queries), dtype=torch.int64)
    return best, matches.scatter_reduce(0, query_rows[is_best], bank_rows[is_best], "amax")


def _candidate_pairs(
    crops: Tensor, originals: Tensor, owners: Tensor | None, queries_are_crops: bool
) -> _Pairs:
    """Returns the pairs of a crop and an original that may match, with their correlations.

    Args:
        crops: The thumbnails that may be crops.
        originals: The thumbnails that they may have been cut from.
        owners: If both are the same images, the client of each. A pair must then span two clients.
        queries_are_crops: Whether to find up to three candidates for each crop. Otherwise they are
            found for each original.
    """
    plain_and_mirrored = [_descriptors(images, _WINDOWS[0]) for images in (crops, crops.flip(3))]
    # Attempt 2 k + m compares window k of the originals with the crops, mirrored if m is 1.
    attempts = []
    for window in tqdm(_WINDOWS, "Searching crops", delay=5, leave=False, disable=None):
        of_window = _descriptors(originals, window)
        for of_crop in plain_and_mirrored:
            queries, bank = (of_crop, of_window) if queries_are_crops else (of_window, of_crop)
            attempts.append(_approximate_nearest(queries, bank, owners))
    cosines, matches = (torch.stack(column, dim=1) for column in zip(*attempts, strict=True))

    cosines, best_attempts = cosines.topk(_CANDIDATES)
    query_rows, rank = (cosines > _MIN_COSINE).nonzero().T
    attempt = best_attempts[query_rows, rank]
    crop_rows, original_rows = query_rows, matches[query_rows, attempt]
    if not queries_are_crops:
        crop_rows, original_rows = original_rows, crop_rows

    scores = torch.empty(len(attempt))
    for block in torch.arange(len(attempt)).split(_BLOCK) if len(attempt) else ():
        images, is_mirrored = crops[crop_rows[block]].float(), attempt[block] % 2 == 1
        images[is_mirrored] = images[is_mirrored].flip(3)
        boxes = _WINDOWS[attempt[block] // 2]
        scores[block] = _detail_correlation(images, originals[original_rows[block]].float(), boxes)
    return _Pairs(crop_rows, original_rows, scores)


def _approximate_nearest(
    queries: Tensor, bank: Tensor, owners: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns two vectors: each query's highest cosine in the bank, and that bank row's index.

    It is an inverted-file search. The bank is clustered around some of its own rows, and a query
    searches only its nearest clusters.

    Args:
        queries: N x D descriptors to look up.
        bank: M x D descriptors to search.
        owners: If both describe the same images, the client of each. A query then skips the images
            of its own client.
    """
    centres = bank[::_CLUSTER_SIZE]
    searched = min(_CLUSTERS_SEARCHED, len(centres))
    cluster_of_row = torch.cat(
        [(rows @ centres.T).max(dim=1).indices for rows in bank.split(_BLOCK)]
    )
    # A search is one query in one cluster, and its number is query * searched + rank.
    cluster_of_search = torch.cat(
        [(rows @ centres.T).topk(searched).indices for rows in queries.split(_BLOCK)]
    )

    def by_cluster(clusters: Tensor) -> tuple[Tensor, ...]:
        return clusters.argsort(stable=True).split(
            clusters.bincount(minlength=len(centres)).tolist()
        )

    cosines = torch.full((cluster_of_search.numel(),), -1.0)
    matches = torch.zeros_like(cluster_of_search).flatten()
    clusters = zip(by_cluster(cluster_of_row), by_cluster(cluster_of_search.flatten()), strict=True)
    for members, all_searches in clusters:
        for searches in all_searches.split(_BLOCK) if len(members) and len(all_searches) else ():
            query_rows = searches // searched
            products = queries[query_rows] @ bank[members].T
            if owners is not None:
                products.masked_fill_(owners[query_rows, None] == owners[members], -1)
            cosines[searches], nearest = products.max(dim=1)
            matches[searches] = members[nearest]
    best, rank = cosines.view_as(cluster_of_search).max(dim=1)
    return best, matches.view_as(cluster_of_search).gather(1, rank[:, None])[:, 0]


def _descriptors(images: Tensor, window: Tensor) -> Tensor:
    """Returns the normalised low-frequency cosine coefficients of this window of each thumbnail.

    Higher frequencies are naturally weaker, and so are weighted up. The mean brightness drops out.
    """
    frequencies = torch.arange(_FREQUENCIES, dtype=torch.float32)
    # Each pixel's position within the window, from 0 to 1, downwards and across.
    positions = (torch.arange(_SIDE) + 0.5 - window[:2, None]) / window[2:, None]
    is_inside = (positions > 0) & (positions < 1)
    waves = (torch.pi * frequencies[:, None, None] * positions).cos() * is_inside
    down, across = waves.unbind(dim=1)
    weights = frequencies.hypot(frequencies[:, None]) ** 0.75
    blocks = [down @ block.float() @ across.T * weights for block in images.split(_BLOCK)]
    return F.normalize(torch.cat(blocks).flatten(1), eps=1.0)


def _detail_correlation(crops: Tensor, originals: Tensor, boxes: Tensor) -> Tensor:
    """Returns the correlation of each crop's fine detail with that of its place in the original.

    Each box is a first guess at that place, and is refined by Lucas and Kanade's method.
    """
    unmirrored = torch.zeros(len(crops), dtype=torch.bool)
    smooth = _blur(crops, 1.0)
    norms = (smooth - smooth.mean((2, 3), keepdim=True)).flatten(1).norm(dim=1).clamp(min=1e-3)
    down, across = torch.gradient(smooth / norms.view(-1, 1, 1, 1), dim=(2, 3))
    # The Jacobian says how the image changes with the box's top, left, height and width.
    position = (torch.arange(_SIDE) + 0.5) / _SIDE
    jacobian = torch.cat(
        [down, across, down * position[:, None], across * position], dim=1
    ).flatten(2)
    least_squares = torch.linalg.solve(jacobian @ jacobian.mT + 1e-5 * torch.eye(4), jacobian)
    target = _standardise(smooth)
    for _ in range(_ALIGNMENT_STEPS):
        current = _standardise(_blur(geometry.resized_crop(originals, boxes, unmirrored), 1.0))
        step = (least_squares @ (target - current)[..., None])[..., 0]
        boxes = boxes + step * boxes[:, 2:].repeat(1, 2) / _SIDE
        corner = boxes[:, :2].clamp(0, _SIDE / 2)
        size = boxes[:, 2:].clamp(min=_SIDE / 2).minimum(_SIDE - corner)
        boxes = torch.cat([corner, size], dim=1)
    aligned = geometry.resized_crop(originals, boxes, unmirrored)
    return (_detail(crops) * _detail(aligned)).sum(dim=1)


def _detail(images: Tensor) -> Tensor:
    """Returns the images' difference of Gaussians, as standardised rows."""
    return _standardise(_blur(images, 0.6) - _blur(images, 1.2))


def _blur(images: Tensor, sigma: float) -> Tensor:
    pixels = torch.arange(_SIDE)
    weights = (-0.5 * ((pixels - pixels[:, None]) / sigma).square()).softmax(dim=1)
    weights[weights < 1e-6] = 0  # subnormal numbers are slow
    return weights @ images @ weights.T


def _standardise(images: Tensor) -> Tensor:
    """Returns each image as a row of mean 0 and length 1. A nearly flat image stays short."""
    flat = images.flatten(1)
    return F.normalize(flat - flat.mean(dim=1, keepdim=True), eps=1.0)
