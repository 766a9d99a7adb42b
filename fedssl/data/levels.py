"""Decides which of an image's bands are read, and how their raw values become 256 levels.

A band is a channel, and a deep image has more than 8 bits per value. The range is the pair of raw
values that become black and white. Deep files share one range, which is measured on a sample of the
training images unless the user gives it. A `Raster` holds an image's raw values.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from fedssl.data.rasters import Raster
from fedssl.errors import UsageError
from fedssl.options.limits import Range
from fedssl.options.sizes import Size, as_size, input_shape

Ends = tuple[float, float]
Channels = int | list[int] | str
Fit = Literal["crop", "stretch"]
RangeLike = list[float] | str | None

MAX_CHANNELS = 512

_PERCENTILES = (0.1, 99.9)
_SAMPLED_IMAGES, _SAMPLED_VALUES, _MOST_BYTES_READ = 256, 2**14, 2**30


class RangeNeeded(Exception):
    """Raised when an image cannot be decoded until the data set has been sampled.

    What is missing is the range, or whether a fourth band is transparency or data.
    """


class TooFewBands(ValueError):
    """Raised when an image lacks a band that was asked for. Its argument is how many it has."""


@dataclass(frozen=True)
class Levels:
    """The options of `ImageData` that decide an image's pixels.

    Attributes:
        channels: How many bands are read, or which, counting from 1.
        range: The raw values of black and white. Without one, each image's type gives them. Within
            0 to 1, they are shares of that type's scale.
        awaits_range: Whether a deep image raises `RangeNeeded`, in place of going by its type.
        fit: Whether an image is stretched to its size, or covers it and is cropped.
        alpha: Whether a band that may be data is transparency. With None, `RangeNeeded` is raised.
        tile: The side of the tiles into which large images and slides are cut.
        shape: That of each example, if the examples are no pictures and are kept as floats.
    """

    channels: int | tuple[int, ...] = 3
    range: Ends | None = None
    awaits_range: bool = False
    fit: Fit = "crop"
    alpha: bool | None = False
    # A tile's box is in its own key of the cache, whose folder is named by this object's text.
    tile: int | None = field(default=None, repr=False)
    shape: tuple[int, ...] | None = field(default=None, repr=False)

    @classmethod
    def of_arrays(cls, shape: Sequence[int]) -> "Levels":
        """Returns the levels that keep arrays of this shape as they are."""
        if not shape or min(shape) < 1:
            raise UsageError(f"--data.shape must be sizes such as 12,1000, not {list(shape)}")
        return cls(shape[0] if len(shape) > 1 else 1, shape=tuple(shape))

    @property
    def array_size(self) -> Size | None:
        """What stands for the image size of arrays: their height and width, or their length."""
        if self.shape is None:
            return None
        return as_size(self.shape[-2:]) if len(self.shape) > 2 else self.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        """The type of decoded examples."""
        return np.dtype(np.float32 if self.shape else np.uint8)

    def decoded_shape(self, size: Size) -> tuple[int, ...]:
        return input_shape(size, self.count, self.reading)

    @classmethod
    def parse(
        cls, channels: Channels, range: RangeLike, fit: Fit = "crop", alpha: bool | None = None
    ) -> "Levels":
        """Returns the levels for the flags of these names, and refuses senseless values."""
        bands, ends = _numbers(channels), _numbers(range)
        if not bands or not all(band.is_integer() for band in bands):
            raise UsageError(
                f"--data.channels must be a count, or bands such as 4,3,2, not {channels}"
            )
        for number in (len(bands), *map(int, bands)):
            Range(at_least=1, at_most=MAX_CHANNELS).check("data.channels", number)
        if range is not None and not (len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf):
            raise UsageError(f"--data.range must be LOW,HIGH, such as 0,4095, not {range}")
        is_count = len(bands) == 1 and not isinstance(channels, list | tuple)
        chosen = int(bands[0]) if is_count else tuple(map(int, bands))
        given_range = (ends[0], ends[1]) if ends else None
        return cls(chosen, given_range, awaits_range=not ends, fit=fit, alpha=alpha)

    @property
    def count(self) -> int:
        """The number of channels of a decoded image."""
        return self.channels if isinstance(self.channels, int) else len(self.channels)

    @property
    def reading(self) -> dict[str, Any]:
        """The options of `ImageData` that read other images alike, for an encoder's file.

        Three channels, cropping and whatever is unset are left out.
        """
        if self.shape:
            return {"shape": list(self.shape)}
        options = {
            "channels": None if self.channels == 3 else self.channels,
            "range": self.range,
            "fit": None if self.fit == "crop" else self.fit,
            "alpha": self.alpha,
            "tile": self.tile,
        }
        return {name: value for name, value in options.items() if value is not None}

    @property
    def is_picture(self) -> bool:
        """Whether images are read as grey or colour pictures, and not as bands."""
        return self.channels in (1, 3)

    @property
    def bands_needed(self) -> int:
        """The fewest bands that a file must have."""
        if isinstance(self.channels, int):
            return 1 if self.is_picture else self.channels
        return max(self.channels)

    @property
    def scales_8_bits(self) -> bool:
        """Whether the range applies to 8-bit files too. One for deeper files leaves them alone."""
        return self.range is not None and self.range[0] >= 0 and 1 < self.range[1] <= 255

    def with_alpha_decided(self, raster: Raster) -> Raster:
        """Returns the raster with an ambiguous last band marked as alpha or as data, by `alpha`.

        It raises `RangeNeeded` if that matters and `alpha` is still None.
        """
        if raster.may_be_data and self.alpha is None and self.is_picture:
            raise RangeNeeded
        return replace(raster, alpha="") if raster.may_be_data and not self.alpha else raster

    def bands_of(self, raster: Raster) -> Sequence[int]:
        """Returns the positions of the bands that are read, from 0. A picture has one or three."""
        colours = raster.bands - bool(raster.alpha)
        if raster.bands < self.bands_needed or (self.channels, colours) == (3, 2):
            raise TooFewBands(raster.bands)
        if isinstance(self.channels, tuple):
            return [band - 1 for band in self.channels]
        if self.is_picture and colours in (1, 3):
            return range(colours)
        return range(self.channels)

    def remarks_on(self, raster: Raster) -> Iterator[str]:
        """Yields a phrase for each part of the image that is left out, with how to read it."""
        bands_read, flag_for_all = len(self.bands_of(raster)), f"--data.channels {raster.bands}"
        if isinstance(self.channels, int) and raster.bands - bool(raster.alpha) > bands_read:
            yield (
                f"has {raster.bands} bands, and is read up to band {bands_read}: {flag_for_all} "
                "reads all, and a list such as 4,3,2 reads those"
            )
        if raster.alpha and self.is_picture:
            yield f"has a band that is marked as alpha: {flag_for_all} reads it as data"
        if raster.pages > 1:
            yield (
                f"has {raster.pages} pages, and the first is read: if they are bands, list them in "
                "--data.channels, as in 1,2,3"
            )

    def band_as_bytes(self, raster: Raster, band: int) -> np.ndarray:
        """Returns one band as H x W uint8. Pixels that have no data, such as NaN, are black."""
        values = raster.values[..., band]
        if raster.is_deep and self.awaits_range:
            raise RangeNeeded
        has_data: Any
        if raster.is_deep:
            has_data = raster.has_data(values)
        else:  # in 8 bits, one band alone has the value of a gap all too often
            has_data = raster.has_data(raster.values).any(axis=2)
        if raster.is_deep or self.scales_8_bits:
            values = self._scaled_to_bytes(raster, band)
        return (255 - values if raster.is_negative else values) * has_data

    def _scaled_to_bytes(self, raster: Raster, band: int) -> np.ndarray:
        """Returns a band with the range, or the file's own scale or window, mapped onto 0..255."""
        values = raster.values[..., band]
        is_relative = self.range is None or 0 <= self.range[0] < self.range[1] <= 1
        low, high = self.range or ((0, 1) if raster.brightness is not None else _own_range(raster))
        if is_relative and raster.brightness is not None:
            values = raster.brightness[..., band]
        elif is_relative and self.range and values.dtype.kind in "iu":
            low, high = (end * (raster.white or 1) for end in self.range)
        elif is_relative and raster.window:
            low, high = raster.window
        values = np.nan_to_num(values, posinf=0, neginf=0)
        if (low, high) == (0, 65_535) and values.dtype == np.uint16 and raster.bands > 1:
            return (values >> 8).astype(np.uint8)  # as Pillow narrows colour
        # A narrow range far from zero needs more digits than float32 has.
        float_type = np.float32 if (high - low) * 2**10 > abs(low) else np.float64
        with np.errstate(over="ignore"):
            scaled = (values.astype(float_type) - low) * (255 / ((high - low) or 1))
        return np.rint(scaled.clip(0, 255)).astype(np.uint8)

    def fitted_to(self, rasters: Iterable[Raster]) -> "Levels":
        """Returns the levels with `range` and `alpha`, where unset, measured on these rasters.

        It samples pixels from at most the first 256 that are deep or have an ambiguous alpha.
        """
        samples, rng, bytes_read = [], np.random.default_rng(0), 0
        for raster in (r for r in rasters if r.is_deep or r.may_be_data):
            samples.append(_pixel_sample(raster, rng))
            bytes_read += raster.values.nbytes
            if len(samples) >= (16 if bytes_read > _MOST_BYTES_READ else _SAMPLED_IMAGES):
                break
        levels, doubtful = self, [sample for sample in samples if sample.may_be_data]
        if self.alpha is None and doubtful:
            levels = replace(self, alpha=_is_transparency(doubtful))
        deep = [
            replace(levels, alpha=bool(levels.alpha)).with_alpha_decided(s)
            for s in samples
            if s.is_deep
        ]
        if not (self.awaits_range and deep):
            return levels
        return replace(levels, range=levels._range_of(deep), awaits_range=False)

    def _range_of(self, rasters: list[Raster]) -> Ends | None:
        """Returns the range for a data set of which these are a sample.

        That is the window that most of them share, or the scale of their type if they use enough of
        it, or else their percentiles. None lets images of several types each use their own scale.
        """
        ((window, count),) = Counter(raster.window for raster in rasters).most_common(1)
        if window and 2 * count > len(rasters):
            return window
        have_brightness = all(raster.brightness is not None for raster in rasters)
        values_by_white: dict[int | None, list[np.ndarray]] = defaultdict(list)
        for raster in rasters:
            values = (
                raster.brightness
                if have_brightness and raster.brightness is not None
                else raster.values
            )
            values = values[..., list(self.bands_of(raster))]
            if (values := values[raster.has_data(values)]).size:
                values_by_white[1 if have_brightness else raster.white].append(
                    values.astype(np.float64)
                )
        if have_brightness and values_by_white:
            return (
                (0, 1)
                if (ends := _percentile_range(values_by_white[1]))[1] > 1 / 4
                else (0, ends[1] or 1)
            )
        if not all(
            _fills_its_type(white, *_percentile_range(values))
            for white, values in values_by_white.items()
        ):
            low, high = _percentile_range(
                [part for values in values_by_white.values() for part in values]
            )
            return (low, high) if low < high else (min(low, 0), max(high, 0) or 1)
        return (0, next(iter(values_by_white)) or 1) if len(values_by_white) == 1 else None


def _pixel_sample(raster: Raster, rng: np.random.Generator) -> Raster:
    """Returns a raster of one row, with a random sample of this one's pixels."""
    area, most = math.prod(raster.size), max(_SAMPLED_VALUES // raster.bands, 256)
    places = np.arange(area) if area <= most else rng.integers(area, size=most)
    chosen = np.divmod(places[None], raster.size[0])
    brightness = None if raster.brightness is None else raster.brightness[chosen]
    return replace(raster, values=raster.values[chosen], brightness=brightness)


def _is_transparency(rasters: list[Raster]) -> bool:
    """Whether the last band looks like alpha: opaque somewhere, and seldom half transparent."""
    last = np.concatenate([r.values[..., -1].ravel() / (r.white or 1) for r in rasters])
    return bool((last == 1).any() and np.isin(last, [0, 1]).mean() > 0.75)


def _percentile_range(samples: list[np.ndarray]) -> Ends:
    """Returns the range of the values without their most extreme tenth of a percent each way."""
    values = np.concatenate(samples)
    low, high = np.percentile(values, _PERCENTILES, method="nearest")
    if low == high:  # a few spots on a plain ground
        low, high = values.min(), values.max()
    return float(f"{low:.7g}"), float(f"{high:.7g}")


def _fills_its_type(white: int | None, low: float, high: float) -> bool:
    """Whether values from `low` to `high` suit a scale from 0 to `white`.

    Over 8 bits they must reach a quarter of the way, or too few levels would be left.
    """
    return white is not None and 0 <= low <= high <= white and (white <= 255 or 4 * high > white)


def _own_range(raster: Raster) -> Ends:
    """Returns (0, white of the image's type) if its values fit in that, else their min and max."""
    values = np.nan_to_num(raster.values, posinf=0, neginf=0)
    values = values[raster.has_data(values)]
    low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
    white = raster.white or 65_535
    return (0, white) if low >= 0 and high <= white else (low, high)


def _numbers(given: object) -> list[float]:
    """Returns the numbers in a list or in a text such as 4,3,2, or none if it has other things."""
    cells = (
        given if isinstance(given, list | tuple) else re.split(r"\s*,\s*|\s+", str(given).strip())
    )
    try:
        return [float(cell) for cell in cells]
    except (ValueError, TypeError):
        return []
