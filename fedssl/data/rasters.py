"""Holds images that are more than an 8-bit picture: deep ones, or ones with any number of bands.

A band is a channel. A deep image has values of another type than uint8, such as 16 bits or floats.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO, Literal

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

MAX_MEGAPIXELS = 250

WHITE_IS_ZERO = 0  # TIFF's photometric interpretation for a negative

Alpha = Literal["", "A", "a"]
# A part of an image: its left, top, right and bottom, in pixels.
Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Raster:
    """An upright image's raw values, with what its file says about how to show them.

    Attributes:
        values: H x W x C, of any numeric type.
        alpha: "A" if the file calls its last band alpha, or "a" if the others are multiplied by it.
        bits: How many bits of each value are in use, if the file says.
        no_data: The value that marks a gap.
        is_negative: Whether high values are dark.
        profile: Its ICC colour profile.
        pages: How many pages the file has, if only the first was read.
        brightness: H x W x C from 0 for black to 1 for white, if the file says how it is shown.
        window: The raw values that the file would show as black and white, if they have units.
        may_be_data: Whether that alpha may be a band, as TIFF writers call any fourth one alpha.
    """

    values: np.ndarray
    alpha: Alpha = ""
    bits: int | None = None
    no_data: float | None = None
    is_negative: bool = False
    profile: bytes | None = None
    pages: int = 1
    brightness: np.ndarray | None = None
    window: tuple[float, float] | None = None
    may_be_data: bool = False

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height, in Pillow's order."""
        return self.values.shape[1], self.values.shape[0]

    @property
    def bands(self) -> int:
        return self.values.shape[2]

    @property
    def is_deep(self) -> bool:
        """Whether its values are anything but bytes."""
        return self.values.dtype != np.uint8

    @property
    def white(self) -> int | None:
        """The value that a viewer would show as white, if its type has one.

        Pillow widens 16 bits to 32, and Python's integers widen 8 bits to 64.
        """
        kind, width = self.values.dtype.kind, self.values.itemsize
        if kind == "u" and width <= 2:
            return 2 ** (self.bits or 8 * width) - 1
        return 1 if kind == "f" else {4: 65_535, 8: 255}.get(width)

    def has_data(self, values: np.ndarray) -> np.ndarray:
        """Returns which of these values are neither NaN, infinite nor the mark of a gap."""
        if self.no_data is None:
            return np.isfinite(values)
        # A float32's no-data value is often written with too few digits.
        with np.errstate(over="ignore", invalid="ignore"):
            tolerance = 1e-5 * (values.dtype.kind == "f")
            return np.isfinite(values) & ~np.isclose(values, np.float64(self.no_data), tolerance, 0)


def check_size(width: int, height: int, bands: int = 1) -> None:
    """Raises a `ValueError` for an image that is too large to decode."""
    if width * height * max(bands / 4, 1) > MAX_MEGAPIXELS * 10**6:
        many = f" of {bands} bands" * (bands > 4)
        raise ValueError(
            f"{width} x {height} pixels{many}, over the limit of {MAX_MEGAPIXELS} million"
        )


def from_array(values: np.ndarray) -> Raster:
    """Returns the raster of an H x W, C x H x W or H x W x C array, told apart by the sizes."""
    if values.ndim not in (2, 3) or values.dtype.kind not in "buif" or not values.size:
        raise ValueError(f"an array of {values.dtype} with the shape {values.shape} is no image")
    values = np.atleast_3d(values * np.uint8(255) if values.dtype == bool else values)
    first, middle, last = values.shape
    may_be_many_bands_first = first != middle and (middle == last or first < last)
    if last > 4 and (first <= 4 or may_be_many_bands_first):
        values = values.transpose(1, 2, 0)
    if values.dtype.kind == "f" and values.min() >= -1e-3 and values.max() <= 1 + 1e-3:
        values = values.clip(0, 1)  # resizing overshoots
    return Raster(values)


def from_pillow(image: Image.Image) -> Raster:
    """Returns the upright raster of a PIL image: its deep values, or grey or RGB with any alpha."""
    is_negative = getattr(image, "tag_v2", {}).get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO
    profile = image.info.get("icc_profile")
    turn_upright(image)
    if has_deep_mode(image):
        return Raster(np.atleast_3d(np.asarray(image)), is_negative=is_negative, profile=profile)
    alpha: Alpha = "A" if image.has_transparency_data else ""
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    return Raster(np.atleast_3d(np.asarray(image.convert(mode + alpha))), alpha, profile=profile)


def from_libpng(image: Image.Image, file: BinaryIO) -> Raster:
    """Reads a PNG that Pillow reads only in part: 16-bit colour, or grey with a transparent key."""
    from imagecodecs import png_decode

    orientation = image.getexif().get(Tag.Orientation, 1)
    file.seek(0)
    values = upright(png_decode(file.read()), orientation)
    alpha: Alpha = "" if values.shape[2] == 3 else "A"
    return Raster(values, alpha, profile=image.info.get("icc_profile"))


def has_deep_mode(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def turn_upright(image: Image.Image) -> None:
    """Loads an image, and turns it in place as its EXIF tag says."""
    image.load()
    with suppress(SyntaxError, ValueError, TypeError):  # a viewer ignores a damaged tag
        ImageOps.exif_transpose(image, in_place=True)


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Returns H x W x C values turned as this EXIF orientation says."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    values = values[:, ::-1] if orientation in (2, 3, 6, 7) else values
    return values[::-1] if orientation in (3, 4, 7, 8) else values
