"""Finding copies that were cropped or mirrored, which a hash of the whole image misses.

A coarse description of each of several windows finds likely pairs. Each pair is then aligned, and
counts by the correlation of its fine detail, which look-alikes do not share.
"""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from fedssl.data import colour, geometry
from fedssl.data.pixels import Pixels, in_blocks

THRESHOLD = 0.85

_SIDE, _FREQUENCIES, _BLOCK = 32, 6, 1024
_CANDIDATES, _LEAST_COSINE, _STEPS = 3, 0.75, 6
_CELL, _CELLS_SEARCHED = 256, 12


def _windows() -> Iterator[tuple[float, float, float, float]]:
    """As (top, left, height, width), near enough to any crop that keeps over half the area."""
    yield 0, 0, _SIDE, _SIDE
    yield from ((top, left, 28, 28) for top, left in [(2, 2), *itertools.product((0, 4), repeat=2)])
    yield from ((top, left, 24, 24) for top, left in itertools.product((0, 4, 8), repeat=2))
    for start in (0, 3, 6):
        yield from [(start, 0, 26, _SIDE), (0, start, _SIDE, 26)]


_WINDOWS = torch.tensor(list(_windows()), dtype=torch.float32)


def thumbnails(pixels: Pixels) -> Tensor:
    """N x 1 x 32 x 32, grey and uint8."""
    greys = (colour.grey(block.float()) for block in in_blocks(pixels))
    small = (F.interpolate(grey, (_SIDE, _SIDE), mode="bilinear", antialias=True) for grey in greys)
    return torch.cat([block.round().byte() for block in small])


def nearest_crops(
    queries: Tensor, bank: Tensor, owners: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each query's highest correlation with a row of the bank, and that row.

    Either of the two thumbnails may be a crop of the other, and may be mirrored. With `owners`,
    the bank is the queries themselves, and only others' rows count.
    """
    parts, wholes, scores = _pairs(queries, bank, owners, parts_ask=True)
    if owners is None:
        rows, asking, more = _pairs(bank, queries, None, parts_ask=False)
    else:  # the same pairs, from the other side
        rows, asking, more = parts, wholes, scores
    asking, rows, scores = map(torch.cat, [(parts, asking), (wholes, rows), (scores, more)])
    best = torch.full((len(queries),), -1.0).scatter_reduce(0, asking, scores, "amax")
    is_best, matches = scores == best[asking], torch.zeros(len(queries), dtype=torch.int64)
    return best, matches.scatter_reduce(0, asking[is_best], rows[is_best], "amax")


def _pairs(
    parts: Tensor, wholes: Tensor, owners: Tensor | None, parts_ask: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of likely parts, rows of their wholes, and how well each pair agrees."""
    sides = [_describe(each, _WINDOWS[0]) for each in (parts, parts.flip(3))]
    found = []
    for window in tqdm(_WINDOWS, "Searching crops", delay=5, leave=False, disable=None):
        seen = _describe(wholes, window)
        found += [
            _roughly_nearest(*((own, seen) if parts_ask else (seen, own)), owners) for own in sides
        ]
    cosines, rows = (torch.stack(column, dim=1) for column in zip(*found, strict=True))
    cosines, tries = cosines.topk(_CANDIDATES)
    asking, rank = (cosines > _LEAST_COSINE).nonzero().T
    tries = tries[asking, rank]
    part, whole = (asking, rows[asking, tries])[:: 1 if parts_ask else -1]
    scores = torch.empty(len(tries))
    for block in torch.arange(len(tries)).split(_BLOCK) if len(tries) else ():
        images, is_mirrored = parts[part[block]].float(), tries[block] % 2 == 1
        images[is_mirrored] = images[is_mirrored].flip(3)
        scores[block] = _agreement(
            images, wholes[whole[block]].float(), _WINDOWS[tries[block] // 2]
        )
    return part, whole, scores


def _roughly_nearest(queries: Tensor, bank: Tensor, owners: Tensor | None) -> tuple[Tensor, Tensor]:
    """Highest cosines and their rows, from only the cells of the bank nearest each query."""
    centres = bank[::_CELL]
    searched = min(_CELLS_SEARCHED, len(centres))
    homes = torch.cat([(block @ centres.T).max(dim=1).indices for block in bank.split(_BLOCK)])
    visits = torch.cat(
        [(block @ centres.T).topk(searched).indices for block in queries.split(_BLOCK)]
    )
    cosines, rows = torch.full((visits.numel(),), -1.0), torch.zeros_like(visits).flatten()
    cells = (
        c.argsort(stable=True).split(c.bincount(minlength=len(centres)).tolist())
        for c in (homes, visits.flatten())
    )
    for members, visitors in zip(*cells, strict=True):
        for slots in visitors.split(_BLOCK) if len(members) and len(visitors) else ():
            products = queries[slots // searched] @ bank[members].T
            if owners is not None:
                products.masked_fill_(owners[slots // searched, None] == owners[members], -1)
            cosines[slots], places = products.max(dim=1)
            rows[slots] = members[places]
    best, slot = cosines.view_as(visits).max(dim=1)
    return best, rows.view_as(visits).gather(1, slot[:, None])[:, 0]


def _describe(images: Tensor, window: Tensor) -> Tensor:
    """The window's lowest cosine coefficients, raised where they are naturally weak."""
    frequencies = torch.arange(_FREQUENCIES, dtype=torch.float32)
    places = (torch.arange(_SIDE) + 0.5 - window[:2, None]) / window[2:, None]
    waves = (torch.pi * frequencies[:, None, None] * places).cos() * ((places > 0) & (places < 1))
    down, across = waves.unbind(dim=1)
    weights = frequencies.hypot(frequencies[:, None]) ** 0.75
    blocks = (down @ block.float() @ across.T * weights for block in images.split(_BLOCK))
    return F.normalize(torch.cat(list(blocks)).flatten(1), eps=1.0)


def _agreement(parts: Tensor, wholes: Tensor, boxes: Tensor) -> Tensor:
    """Moves each box to where its part lies (Lucas and Kanade), and correlates the detail there."""
    unmirrored = torch.zeros(len(parts), dtype=torch.bool)
    smooth = _blurred(parts, 1.0)
    size = (smooth - smooth.mean((2, 3), keepdim=True)).flatten(1).norm(dim=1).clamp(min=1e-3)
    down, across = torch.gradient(smooth / size.view(-1, 1, 1, 1), dim=(2, 3))
    place = (torch.arange(_SIDE) + 0.5) / _SIDE
    slopes = torch.cat([down, across, down * place[:, None], across * place], dim=1).flatten(2)
    solver = torch.linalg.solve(slopes @ slopes.mT + 1e-5 * torch.eye(4), slopes)
    target = _centred(smooth)
    for _ in range(_STEPS):
        seen = _centred(_blurred(geometry.resized_crop(wholes, boxes, unmirrored), 1.0))
        step = (solver @ (target - seen)[..., None])[..., 0]
        boxes = boxes + step * boxes[:, 2:].repeat(1, 2) / _SIDE
        corner = boxes[:, :2].clamp(0, _SIDE / 2)
        boxes = torch.cat(
            [corner, boxes[:, 2:].clamp(min=_SIDE / 2).minimum(_SIDE - corner)], dim=1
        )
    pair = parts, geometry.resized_crop(wholes, boxes, unmirrored)
    first, second = (_centred(_blurred(each, 0.6) - _blurred(each, 1.2)) for each in pair)
    return (first * second).sum(dim=1)


def _blurred(images: Tensor, sigma: float) -> Tensor:
    pixels = torch.arange(_SIDE)
    weights = (-0.5 * ((pixels - pixels[:, None]) / sigma).square()).softmax(dim=1)
    weights[weights < 1e-6] = 0  # subnormal numbers are slow
    return weights @ images @ weights.T


def _centred(images: Tensor) -> Tensor:
    flat = images.flatten(1)
    return F.normalize(flat - flat.mean(dim=1, keepdim=True), eps=1.0)
