"""Images that are more than an 8-bit picture: deeper values, or any number of bands."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, Literal

import numpy as np
from PIL import Image, ImageOps

MAX_MEGAPIXELS = 250

_BITS, _PHOTOMETRIC, _ORIENTATION, _SAMPLES = 258, 262, 274, 277
_SAMPLE_FORMAT, _PROFILE, _GDAL_NO_DATA = 339, 34675, 42113
_NOTE = 270
_WHITE_IS_ZERO, _RGB = 0, 2

Alpha = Literal["", "A", "a"]


@dataclass(frozen=True)
class Raster:
    """An upright image's raw values.

    Attributes:
        values: H x W x C.
        alpha: Whether the file calls its last band alpha; "a" if the others are multiplied by it.
        bits: How many bits of each value are in use, if the file says.
        no_data: The value that marks a gap.
        pages: How many pages the file has, if only the first was read.
        shares: The values from 0 for black to 1 for white, if the file says how they are shown.
        window: The raw values that the file would have shown, if its units are absolute.
        may_be_data: Whether that alpha may be a band, as TIFF writers call any fourth one alpha.
    """

    values: np.ndarray
    alpha: Alpha = ""
    bits: int | None = None
    no_data: float | None = None
    is_negative: bool = False
    profile: bytes | None = None
    pages: int = 1
    shares: np.ndarray | None = None
    window: tuple[float, float] | None = None
    may_be_data: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[1], self.values.shape[0]

    @property
    def bands(self) -> int:
        return self.values.shape[2]

    @property
    def is_deep(self) -> bool:
        return self.values.dtype != np.uint8

    @property
    def white(self) -> int | None:
        """What a viewer would show as white. Pillow widens 16 bits to 32, and Python 8 to 64."""
        kind, width = self.values.dtype.kind, self.values.itemsize
        if kind == "u" and width <= 2:
            return 2 ** (self.bits or 8 * width) - 1
        return 1 if kind == "f" else {4: 65_535, 8: 255}.get(width)

    def has_data(self, values: np.ndarray) -> np.ndarray:
        if self.no_data is None:
            return np.isfinite(values)
        # A float32's no-data value is often written with too few digits.
        with np.errstate(over="ignore", invalid="ignore"):
            tolerance = 1e-5 * (values.dtype.kind == "f")
            return np.isfinite(values) & ~np.isclose(values, np.float64(self.no_data), tolerance, 0)


def check_size(width: int, height: int, bands: int = 1) -> None:
    if width * height * max(bands / 4, 1) > MAX_MEGAPIXELS * 10**6:
        many = f" of {bands} bands" * (bands > 4)
        raise ValueError(
            f"{width} x {height} pixels{many}, over the limit of {MAX_MEGAPIXELS} million"
        )


def from_array(values: np.ndarray) -> Raster:
    """The bands may come first, as in torch, or last."""
    if values.ndim not in (2, 3) or values.dtype.kind not in "buif" or not values.size:
        raise ValueError(f"an array of {values.dtype} with the shape {values.shape} is no image")
    values = np.atleast_3d(values * np.uint8(255) if values.dtype == bool else values)
    first, middle, last = values.shape
    if last > 4 and (first <= 4 or (first != middle and (middle == last or first < last))):
        values = values.transpose(1, 2, 0)
    if values.dtype.kind == "f" and values.min() >= -1e-3 and values.max() <= 1 + 1e-3:
        values = values.clip(0, 1)  # resizing overshoots
    return Raster(values)


def from_pillow(image: Image.Image) -> Raster:
    is_negative = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO
    profile = image.info.get("icc_profile")
    turn_upright(image)
    if has_deep_mode(image):
        return Raster(np.atleast_3d(np.asarray(image)), is_negative=is_negative, profile=profile)
    alpha: Alpha = "A" if image.has_transparency_data else ""
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    return Raster(np.atleast_3d(np.asarray(image.convert(mode + alpha))), alpha, profile=profile)


def from_deep_png(image: Image.Image, file: BinaryIO) -> Raster:
    """Pillow keeps only the upper byte of a colour PNG's values."""
    from imagecodecs import png_decode

    orientation = image.getexif().get(_ORIENTATION, 1)
    file.seek(0)
    values = _upright(png_decode(file.read()), orientation)
    alpha: Alpha = "" if values.shape[2] == 3 else "A"
    return Raster(values, alpha, profile=image.info.get("icc_profile"))


def from_tiff(file: BinaryIO, bands_needed: int, frame: int = 0) -> Raster:
    """One image of a stack. Of plain pages the first, or all as bands if that has too few."""
    from tifffile import TiffFile

    from fedssl.data import stacks

    file.seek(0)
    with TiffFile(file, name="image") as tiff:
        page: Any = tiff.pages.first
        shape, is_flat = tiff.series[0].shape, page.samplesperpixel == 1
        pages = shape[0] if is_flat and len(shape) == 3 else 1
        check_size(page.imagewidth, page.imagelength, page.samplesperpixel)
        # Unless told otherwise, tifffile stores an H x W x C array as H pages of W x C.
        if pages > 1 and tiff.is_shaped and 2 * shape[2] <= min(shape[:2]):
            check_size(*shape)
            values, pages = tiff.asarray(), 1
        elif stacks.has_named_axes(tiff.series[0]):
            values, pages = stacks.frame_of(tiff.series[0], frame), 1
        elif 1 < bands_needed <= pages:
            check_size(page.imagewidth, page.imagelength, pages)
            values, pages = tiff.asarray().transpose(1, 2, 0), 1
        else:  # as planes, depth, height, width, interleaved samples
            whole = page.asarray(squeeze=False, maxworkers=1)[:, 0]
            values = whole.transpose(1, 2, 0, 3).reshape(*whole.shape[1:3], -1)
        no_data = page.tags.valueof(_GDAL_NO_DATA)
        raster = replace(
            _checked(_upright(values, page.tags.valueof(_ORIENTATION, 1))),
            bits=page.bitspersample if page.bitspersample in range(1, 16) else None,
            no_data=float(no_data.replace(",", ".")) if no_data else None,
            is_negative=page.photometric == _WHITE_IS_ZERO,
            profile=page.tags.valueof(_PROFILE),
            pages=pages,
        )
        alphas: dict[tuple[int, ...], Alpha] = {(1,): "a", (2,): "A"}
        alpha = alphas.get(tuple(page.extrasamples), "")
    return replace(raster, alpha=alpha, may_be_data=bool(alpha))


def is_plain_tiff(image: Any) -> bool:
    """Whether Pillow reads all that it holds. Palettes, inks and faxes are Pillow's anyway."""
    tags = image.tag_v2
    photometric, samples = tags.get(_PHOTOMETRIC, 0), tags.get(_SAMPLES, 1)
    bits = max(tags.get(_BITS, [1]))
    if photometric > _RGB or bits < 8:
        return True
    is_single = samples == (3 if photometric == _RGB else 1) and not image.is_animated
    is_single = is_single and _GDAL_NO_DATA not in tags and "ImageJ" not in str(tags.get(_NOTE))
    return is_single and bits == 8 and max(tags.get(_SAMPLE_FORMAT, [1])) == 1


def has_deep_mode(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def turn_upright(image: Image.Image) -> None:
    image.load()
    with suppress(SyntaxError, ValueError, TypeError):  # a viewer ignores a damaged tag
        ImageOps.exif_transpose(image, in_place=True)


def _checked(values: np.ndarray) -> Raster:
    if values.dtype.kind == "c":
        raise ValueError("its values are complex")
    return Raster(values * np.uint8(255) if values.dtype == bool else values)


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    values = values[:, ::-1] if orientation in (2, 3, 6, 7) else values
    return values[::-1] if orientation in (3, 4, 7, 8) else values
