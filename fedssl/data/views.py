"""SimCLR's augmentations, made for a whole batch at once with a separate draw for each image."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedssl.data import colour, geometry
from fedssl.options.limits import NonNegative, PositiveShare, Range, Share, check_fields
from fedssl.runtime.devices import to_device
from fedssl.runtime.schedules import Progress

_MOST_VIEWS = 32
_SHORTEST_SIDE, _LONGEST_SIDE = 8, 1024
_ASPECT_RATIO = 4 / 3
_CROP_ATTEMPTS = 10
_BLUR_SIGMAS = (0.1, 2.0)
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)


class Draws(NamedTuple):
    """What becomes of each image, in the order that it happens. Each has a row for each image."""

    boxes: np.ndarray
    flips: np.ndarray
    upside_down: np.ndarray
    turns: np.ndarray
    kinds: np.ndarray
    amounts: np.ndarray
    greys: np.ndarray
    sigmas: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Views:
    """Random crop, flip, colour jitter, grey and blur, distributed as in torchvision.

    Saturation, hue and grey apply only to images of three channels.

    Args:
        count: How many views of each image a step compares. Many small ones teach more in the
            same time than two large ones.
        size: The side of a training view in pixels. By default it is that of the images, at which
            the encoder is always measured and used.
        crop_min: The smallest share of the image's area that a crop keeps.
        crop_max: The largest share.
        flip: Chance of a left-right flip.
        vertical_flip: Chance of a top-bottom flip.
        turn: Chance of 0 to 3 quarter turns, for images that have no upright, as from above.
        jitter: Chance of colour jitter: the next four changes, in a random order.
        brightness: Its factor lies within this distance of 1.
        contrast: Its factor lies within this distance of 1.
        saturation: Its factor lies within this distance of 1.
        hue: The largest turn of the colour wheel, up to 0.5.
        grey: Chance of losing all colour.
        blur: Chance of a Gaussian blur, over a tenth of the image's side.
        first_scale: The share of their side that training views have at first. Small ones are
            quicker: half the side takes about a third of the time.
        growth: The share of the rounds over which they then grow to their full side. With null
            they stay small.
    """

    count: Annotated[int, Range(at_least=2, at_most=_MOST_VIEWS)] = 2
    size: Annotated[int | None, Range(at_least=_SHORTEST_SIDE, at_most=_LONGEST_SIDE)] = None
    crop_min: float = 0.2
    crop_max: PositiveShare[float] = 1.0
    flip: Share[float] = 0.5
    vertical_flip: Share[float] = 0.0
    turn: Share[float] = 0.0
    jitter: Share[float] = 0.8
    brightness: NonNegative[float] = 0.4
    contrast: NonNegative[float] = 0.4
    saturation: NonNegative[float] = 0.4
    hue: Annotated[float, Range(at_least=0, at_most=0.5)] = 0.1
    grey: Share[float] = 0.2
    blur: Share[float] = 0.0
    first_scale: Annotated[float, Range(at_least=0.25, at_most=1)] = 1.0
    growth: PositiveShare[float | None] = 0.7

    def __post_init__(self) -> None:
        check_fields(self, "views.")
        Range(above=0, at_most=self.crop_max).check("views.crop_min", self.crop_min)

    def __call__(self, pixels: Tensor, rng: np.random.Generator, size: int | None = None) -> Tensor:
        """One view of each uint8 image, as floats in 0..1, with the side `size` or its own."""
        return self.apply(pixels, self.draw(pixels.shape, rng), size)

    def scale(self, progress: Progress) -> float:
        """The share of their full side that training views have in this round, in eighths."""
        grown = 0.0
        if self.growth:
            grown = min(progress.done / (self.growth * progress.total), 1) if progress.total else 1
        return round(8 * (self.first_scale + (1 - self.first_scale) * grown)) / 8

    def draw(self, shape: Sequence[int], rng: np.random.Generator) -> Draws:
        """On the host, so that they are the same on every device and never wait for it."""
        count, is_rgb = shape[0], shape[1] == 3
        boxes, flips = self.draw_boxes(count, shape[-1], rng), rng.random(count) < self.flip
        upside_down, turns = np.zeros(count, bool), np.zeros(count, int)
        if self.vertical_flip:
            upside_down = rng.random(count) < self.vertical_flip
        if self.turn:
            turns = rng.integers(4, size=count) * (rng.random(count) < self.turn)
        jitters, changes = rng.random(count) < self.jitter, 4 if is_rgb else 2
        kinds, amounts = np.zeros((count, changes), int), np.full((count, changes), np.nan, "f4")
        kinds[jitters], amounts[jitters] = self._draw_jitter(jitters.sum(), is_rgb, rng)
        greys = rng.random(count) < self.grey if is_rgb else np.zeros(count, bool)
        blurs, sigmas = rng.random(count) < self.blur, np.zeros(count)
        sigmas[blurs] = rng.uniform(*_BLUR_SIGMAS, blurs.sum())
        return Draws(boxes, flips, upside_down, turns, kinds, amounts, greys, sigmas)

    def apply(self, pixels: Tensor, draws: Draws, size: int | None = None) -> Tensor:
        images = pixels.float().div_(255)
        boxes, flips = _beside(images, draws.boxes), _beside(images, draws.flips)
        images = geometry.resized_crop(images, boxes, flips, size)
        _change(images, draws.upside_down, lambda some: some.flip(2))
        for quarters in (1, 2, 3):
            _change(images, draws.turns == quarters, partial(torch.rot90, k=quarters, dims=(2, 3)))
        _jitter(images, draws.kinds, draws.amounts)
        _change(images, draws.greys, colour.grey)
        if (blurs := draws.sigmas > 0).any():
            sigmas, radius = _beside(images, draws.sigmas[blurs]), max(images.shape[-1] // 20, 1)
            _change(images, blurs, partial(geometry.blur, sigmas=sigmas, radius=radius))
        return images.clamp_(0, 1)

    def draw_boxes(self, count: int, side: int, rng: np.random.Generator) -> np.ndarray:
        """Rows of (top, left, height, width): the first attempt that fits, or the whole image."""
        attempts = (count, _CROP_ATTEMPTS)
        area = side**2 * rng.uniform(self.crop_min, self.crop_max, attempts)
        aspect = np.exp(rng.uniform(-1, 1, attempts) * math.log(_ASPECT_RATIO))
        sizes = np.rint(np.sqrt(np.stack([area / aspect, area * aspect], axis=2)))
        fits = (sizes.min(axis=2) >= 1) & (sizes.max(axis=2) <= side)
        first_fit = sizes[np.arange(count), fits.argmax(axis=1)]
        size = np.where(fits.any(axis=1, keepdims=True), first_fit, side)
        corner = np.floor(rng.random((count, 2)) * (side - size + 1))
        return np.concatenate([corner, size], axis=1)

    def _draw_jitter(
        self, count: int, is_rgb: bool, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """A row for each image: its kinds of change in order, and their amounts or NaN for none."""
        strengths = self.brightness, self.contrast, self.saturation
        ranges = [(max(1 - s, 0), 1 + s) for s in strengths] + [(-self.hue, self.hue)]
        kinds = rng.random((count, 4 if is_rgb else 2)).argsort(axis=1)
        amounts = np.full(kinds.shape, np.nan, np.float32)
        for turn, drawn in zip(kinds.T, amounts.T, strict=True):
            for kind, (low, high) in enumerate(ranges):
                if low < high:
                    drawn[turn == kind] = rng.uniform(low, high, np.sum(turn == kind))
        return kinds, amounts


@dataclass(frozen=True)
class Crops:
    """Some of the views that a method wants of each image. They have the run's augmentations.

    Attributes:
        count: How many.
        size: Their side in pixels; by default that of the images.
        area: The least and most of an image that they show; by default as the run's `Views`.
    """

    count: int = 2
    size: int | None = None
    area: tuple[float, float] | None = None

    def of(self, pixels: Tensor, views: Views, rng: np.random.Generator) -> Tensor:
        """One such view of each uint8 image."""
        views = self.within(views)
        return views(pixels, rng, self.size) if self.size else views(pixels, rng)

    def within(self, views: Views) -> Views:
        return replace(views, crop_min=self.area[0], crop_max=self.area[1]) if self.area else views


def _change(images: Tensor, chosen: np.ndarray, change: Callable[[Tensor], Tensor]) -> None:
    if chosen.any():
        rows = _beside(images, np.flatnonzero(chosen))
        images[rows] = change(images[rows])


def _jitter(images: Tensor, kinds: np.ndarray, amounts: np.ndarray) -> None:
    """A GPU pays for each call, so every image's changes are lined up at its change of hue.
    That is then made once for all, with up to three mixes before it and three after."""
    stages = np.arange(kinds.shape[1]) - (kinds == _HUE).argmax(axis=1, keepdims=True)
    which, turn = np.nonzero(~np.isnan(amounts))
    order = stages[which, turn].argsort(kind="stable")
    which, turn = which[order], turn[order]
    kind, amount = kinds[which, turn], amounts[which, turn]
    greys = [(1 - amount) * (kind == each) for each in (_SATURATION, _CONTRAST)]
    rows, shares = _beside(images, which), _beside(images, np.stack([amount, *greys]))
    _, starts = np.unique(stages[which, turn], return_index=True)
    for start, end in pairwise([*starts, len(which)]):
        some, (own, *others) = images.index_select(0, rows[start:end]), shares[:, start:end]
        some = colour.hue(some, own) if kind[start] == _HUE else colour.mix(some, own, *others)
        images.index_copy_(0, rows[start:end], some)


def _beside(images: Tensor, draws: np.ndarray) -> Tensor:
    dtype = images.dtype if draws.dtype.kind == "f" else None
    return to_device(torch.as_tensor(draws, dtype=dtype), images.device)
