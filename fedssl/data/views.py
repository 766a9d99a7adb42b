"""The built-in augmentations, which are SimCLR's. A view is an augmented copy of an image.

The views of a whole batch are made at once on the device, from random numbers that are drawn on
the host for each image separately.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedssl.data import colour, geometry
from fedssl.data.images import Normalisation
from fedssl.data.levels import Levels
from fedssl.options.limits import NonNegative, PositiveShare, Range, Share, check_fields
from fedssl.options.marks import Needs
from fedssl.options.sizes import Size, as_size, height_and_width, longer_side, scaled
from fedssl.runtime.devices import to_device
from fedssl.runtime.schedules import Progress

if TYPE_CHECKING:
    TransformLike = str | Callable[[Any], Any] | None
else:  # the flag takes its type from this
    TransformLike = str | None

MOST_VIEWS = 32
_SHORTEST_SIDE, _LONGEST_SIDE = 8, 1024
_ASPECT_RATIO = 4 / 3
_CROP_ATTEMPTS = 10
_BLUR_SIGMAS = (0.1, 2.0)
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)

_Type = TypeVar("_Type")
# An option of the built-in augmentations, which does nothing beside a transform.
BuiltIn = Annotated[_Type, Needs("views.transform", None)]
_NEEDS_JITTER = Needs("views.jitter")
_NEEDS_COLOUR = Needs(
    "data.channels",
    test=lambda channels: Levels.parse(channels, None).count == 3,
    words="three `--data.channels`",
)


class Draws(NamedTuple):
    """The random choices for N views, in the order in which they are applied.

    Attributes:
        boxes: N x 4, each crop's top, left, height and width.
        flips: N booleans, true where the view is mirrored from left to right.
        vertical_flips: The same from top to bottom.
        quarter_turns: N counts from 0 to 3.
        jitter_kinds: N x 4, the order of the changes of brightness, contrast, saturation and hue.
            Images that are not RGB have only the first two.
        jitter_amounts: The amount of each of those changes, or NaN where it is not made.
        greys: N booleans, true where the view loses its colour.
        blur_sigmas: N standard deviations in pixels, with 0 for no blur.
    """

    boxes: np.ndarray
    flips: np.ndarray
    vertical_flips: np.ndarray
    quarter_turns: np.ndarray
    jitter_kinds: np.ndarray
    jitter_amounts: np.ndarray
    greys: np.ndarray
    blur_sigmas: np.ndarray

    @classmethod
    def joined(cls, parts: Iterable["Draws"]) -> "Draws":
        """Returns the draws of all these parts, one after the other."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True, kw_only=True)
class Views:
    """Random crop, flip, colour jitter, grey and blur, as in SimCLR (arXiv 2002.05709).

    Each is distributed as torchvision's transform of that name. Saturation, hue and grey apply
    only to images of three channels.

    Args:
        count: How many views of each image a step compares. Many small ones teach more in the
            same time than two large ones.
        size: The longer side of a training view in pixels. By default it is that of the images,
            at which the encoder is always measured and used.
        crop_min: The smallest share of the image's area that a crop keeps.
        crop_max: The largest share of the image's area that a crop keeps.
        flip: The chance of a left-right flip.
        vertical_flip: The chance of a top-bottom flip.
        turn: The chance of 0 to 3 quarter turns, for images that have no upright, as from above.
            Images that are not square get a half turn or none.
        jitter: The chance of colour jitter: the next four changes, in a random order.
        brightness: The factor on the brightness lies within this distance of 1.
        contrast: The factor on the contrast lies within this distance of 1.
        saturation: The factor on the saturation lies within this distance of 1.
        hue: The largest turn of the colour wheel, up to 0.5.
        grey: The chance of losing all colour.
        blur: The chance of a Gaussian blur, over a tenth of the image's shorter side.
        first_scale: The share of their side that training views have at first. Small ones are
            quicker: half the side takes about a third of the time.
        growth: The share of the rounds over which they then grow to their full side. With null
            they stay small.
        transform: Your own augmentation in place of all these, as my_module.make. That function
            returns a callable from one example to one view or to a list of views. From Python,
            give the callable itself.

    Example:
        >>> images = torch.randint(256, (5, 3, 32, 32), dtype=torch.uint8)
        >>> Views(crop_min=0.5, size=16).one_of_each(images, np.random.default_rng(0)).shape
        torch.Size([5, 3, 16, 16])
    """

    count: Annotated[int, Range(at_least=2, at_most=MOST_VIEWS)] = 2
    size: BuiltIn[Annotated[int | None, Range(at_least=_SHORTEST_SIDE, at_most=_LONGEST_SIDE)]] = (
        None
    )
    crop_min: BuiltIn[float] = 0.2
    crop_max: BuiltIn[PositiveShare[float]] = 1.0
    flip: BuiltIn[Share[float]] = 0.5
    vertical_flip: BuiltIn[Share[float]] = 0.0
    turn: BuiltIn[Share[float]] = 0.0
    jitter: BuiltIn[Share[float]] = 0.8
    brightness: Annotated[NonNegative[float], _NEEDS_JITTER] = 0.4
    contrast: Annotated[NonNegative[float], _NEEDS_JITTER] = 0.4
    saturation: Annotated[NonNegative[float], _NEEDS_JITTER, _NEEDS_COLOUR] = 0.4
    hue: Annotated[float, Range(at_least=0, at_most=0.5), _NEEDS_JITTER, _NEEDS_COLOUR] = 0.1
    grey: BuiltIn[Annotated[Share[float], _NEEDS_COLOUR]] = 0.2
    blur: BuiltIn[Share[float]] = 0.0
    first_scale: BuiltIn[Annotated[float, Range(at_least=0.25, at_most=1)]] = 1.0
    growth: Annotated[PositiveShare[float | None], Needs("views.first_scale", other_than=(1,))] = (
        0.7
    )
    transform: TransformLike = None

    def __post_init__(self) -> None:
        check_fields(self, "views.")
        Range(above=0, at_most=self.crop_max).check("views.crop_min", self.crop_min)

    def __call__(
        self, pixels: Tensor, rng: np.random.Generator, size: Size | None = None
    ) -> Tensor:
        """Returns one view of each of N x C x H x W uint8 images, as floats in 0..1.

        The views have the given size, or else that of the images.
        """
        return self.apply(pixels, self.draw(pixels.shape, rng), size)

    def one_of_each(self, pixels: Tensor, rng: np.random.Generator) -> Tensor:
        """Returns one view of each image, at the full size of a training view."""
        if not self.size:
            return self(pixels, rng)
        image_size = as_size(pixels.shape[-2:])
        return self(pixels, rng, scaled(image_size, self.size / longer_side(image_size)))

    @property
    def normalisation(self) -> Normalisation | None:
        """The normalisation that a new encoder must apply, which only a user's transform has."""
        return None

    def scale(self, progress: Progress) -> float:
        """Returns the share of their full side that views have in this round, in whole eighths."""
        grown = 0.0
        if self.growth:
            grown = min(progress.done / (self.growth * progress.total), 1) if progress.total else 1
        return round(8 * (self.first_scale + (1 - self.first_scale) * grown)) / 8

    def draw(self, shape: Sequence[int], rng: np.random.Generator) -> Draws:
        """Returns the random choices for one view of each image in a batch of N x C x H x W.

        They are made on the CPU, so they are the same on every device and never wait for it.
        """
        if self.transform is not None:
            raise TypeError("views with a transform draw nothing until views_for has tried it")
        count, channels, height, width = shape
        is_rgb = channels == 3
        boxes = self.draw_boxes(count, (height, width), rng)
        flips = rng.random(count) < self.flip
        vertical_flips, quarter_turns = np.zeros(count, bool), np.zeros(count, int)
        if self.vertical_flip:
            vertical_flips = rng.random(count) < self.vertical_flip
        if self.turn:
            quarter_turns = rng.integers(4, size=count) * (rng.random(count) < self.turn)
        if height != width:  # an odd number would swap the sides
            quarter_turns -= quarter_turns % 2
        is_jittered = rng.random(count) < self.jitter
        changes = 4 if is_rgb else 2
        kinds = np.zeros((count, changes), int)
        amounts = np.full((count, changes), np.nan, np.float32)
        kinds[is_jittered], amounts[is_jittered] = self._draw_jitter(
            is_jittered.sum(), changes, rng
        )
        greys = rng.random(count) < self.grey if is_rgb else np.zeros(count, bool)
        is_blurred, sigmas = rng.random(count) < self.blur, np.zeros(count)
        sigmas[is_blurred] = rng.uniform(*_BLUR_SIGMAS, is_blurred.sum())
        return Draws(boxes, flips, vertical_flips, quarter_turns, kinds, amounts, greys, sigmas)

    def apply(self, pixels: Tensor, draws: Draws, size: Size | None = None) -> Tensor:
        """Returns the views that `draws` describe, of uint8 images, as floats in 0..1."""
        images = pixels.float().div_(255)
        boxes, flips = _on_device_of(images, draws.boxes), _on_device_of(images, draws.flips)
        images = geometry.resized_crop(images, boxes, flips, size)
        _change_some(images, draws.vertical_flips, lambda some: some.flip(2))
        for quarters in (1, 2, 3):
            turn = partial(torch.rot90, k=quarters, dims=(2, 3))
            _change_some(images, draws.quarter_turns == quarters, turn)
        _jitter(images, draws.jitter_kinds, draws.jitter_amounts)
        _change_some(images, draws.greys, colour.grey)
        is_blurred = draws.blur_sigmas > 0
        if is_blurred.any():
            sigmas = _on_device_of(images, draws.blur_sigmas[is_blurred])
            radius = max(min(images.shape[-2:]) // 20, 1)
            _change_some(images, is_blurred, partial(geometry.blur, sigmas=sigmas, radius=radius))
        return images.clamp_(0, 1)

    def draw_boxes(self, count: int, size: Size, rng: np.random.Generator) -> np.ndarray:
        """Returns `count` x 4 crops of an image of this size: top, left, height and width.

        As in torchvision, each is the first of ten attempts that fits, or else the whole image. A
        crop's proportions differ from the image's own by a factor of at most 4/3.
        """
        sides = np.array(height_and_width(size))
        attempts = (count, _CROP_ATTEMPTS)
        area_shares = rng.uniform(self.crop_min, self.crop_max, attempts)
        aspects = np.exp(rng.uniform(-1, 1, attempts) * math.log(_ASPECT_RATIO))
        heights = np.sqrt(sides[0] ** 2 * area_shares / aspects)
        widths = np.sqrt(sides[1] ** 2 * area_shares * aspects)
        tried = np.rint(np.stack([heights, widths], axis=2))
        fits = ((tried >= 1) & (tried <= sides)).all(axis=2)
        first_fit = tried[np.arange(count), fits.argmax(axis=1)]
        crop_sides = np.where(fits.any(axis=1, keepdims=True), first_fit, sides)
        corners = np.floor(rng.random((count, 2)) * (sides - crop_sides + 1))
        return np.concatenate([corners, crop_sides], axis=1)

    def _draw_jitter(
        self, count: int, changes: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `jitter_kinds` and `jitter_amounts` of `Draws`, each `count` x `changes`."""
        strengths = self.brightness, self.contrast, self.saturation
        ranges = [(max(1 - s, 0), 1 + s) for s in strengths] + [(-self.hue, self.hue)]
        kinds = rng.random((count, changes)).argsort(axis=1)
        amounts = np.full(kinds.shape, np.nan, np.float32)
        for position in range(changes):
            for kind, (low, high) in enumerate(ranges):
                if low < high:
                    has_kind = kinds[:, position] == kind
                    amounts[has_kind, position] = rng.uniform(low, high, has_kind.sum())
        return kinds, amounts


@dataclass(frozen=True)
class Crops:
    """Some views of one size that a method wants of each image, with the run's augmentations.

    A method lists these as its `crops`. The first arrive as `batch.views`, and any others as
    `batch.more_views`. With a transform of the user's own, that decides their size and area.

    Attributes:
        count: How many views.
        size: Their side in pixels, or their height and width; by default that of the images.
        area: The least and the most of an image that they show; by default as the run's `Views`.

    Example:
        >>> crops = Crops(2, area=(0.4, 1)), Crops(6, size=16, area=(0.05, 0.4))  # as in DINO
    """

    count: int = 2
    size: Size | None = None
    area: tuple[float, float] | None = None

    def of(self, pixels: Tensor, views: Views, rng: np.random.Generator) -> Tensor:
        """Returns one such view of each of N x C x H x W uint8 images."""
        views = self.within(views)
        return views(pixels, rng, self.size) if self.size else views(pixels, rng)

    def within(self, views: Views) -> Views:
        """Returns `views` with its range of crop areas replaced by `area`, if that is set."""
        return replace(views, crop_min=self.area[0], crop_max=self.area[1]) if self.area else views


def _change_some(images: Tensor, is_chosen: np.ndarray, change: Callable[[Tensor], Tensor]) -> None:
    """Replaces the chosen images in place by what `change` makes of them."""
    if is_chosen.any():
        rows = _on_device_of(images, np.flatnonzero(is_chosen))
        images[rows] = change(images[rows])


def _jitter(images: Tensor, kinds: np.ndarray, amounts: np.ndarray) -> None:
    """Makes each image's colour changes in place, in that image's own order.

    A GPU pays for each call. So the changes of all images are lined up in stages, with every
    change of hue at stage 0. Each other stage, up to three before and three after, is one `mix`.
    """
    hue_positions = (kinds == _HUE).argmax(axis=1, keepdims=True)
    stages = np.arange(kinds.shape[1]) - hue_positions
    rows, positions = np.nonzero(~np.isnan(amounts))
    by_stage = stages[rows, positions].argsort(kind="stable")
    rows, positions = rows[by_stage], positions[by_stage]
    kind, amount = kinds[rows, positions], amounts[rows, positions]
    grey_weight = (1 - amount) * (kind == _SATURATION)
    mean_weight = (1 - amount) * (kind == _CONTRAST)
    rows_on_device = _on_device_of(images, rows)
    weights = _on_device_of(images, np.stack([amount, grey_weight, mean_weight]))
    _, starts = np.unique(stages[rows, positions], return_index=True)
    for start, end in pairwise([*starts, len(rows)]):
        some = images.index_select(0, rows_on_device[start:end])
        if kind[start] == _HUE:
            some = colour.hue(some, weights[0, start:end])
        else:
            some = colour.mix(some, *weights[:, start:end])
        images.index_copy_(0, rows_on_device[start:end], some)


def _on_device_of(images: Tensor, draws: np.ndarray) -> Tensor:
    """Returns the draws as a tensor beside the images. Floats take the images' type."""
    dtype = images.dtype if draws.dtype.kind == "f" else None
    return to_device(torch.as_tensor(draws, dtype=dtype), images.device)
