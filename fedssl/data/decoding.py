"""Turns an image file into pixels: those that a viewer would show, or the bands that were chosen.

An item says where an image is, and its content is what must be decoded: a path, the bytes of a
file, a PIL image or an array. A band is a channel. A deep image has more than 8 bits per value, and
is held as a `Raster`. `Levels` says which bands are read and how their values become bytes.
"""

import functools
import io
import itertools
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import Base as Tag

from fedssl.data import rasters, slides, tiffs, volumes
from fedssl.data.levels import Levels, RangeNeeded, TooFewBands
from fedssl.data.rasters import Box, Raster
from fedssl.data.sources.listing import Embedded, Frame, Indexed, Item
from fedssl.errors import UsageError
from fedssl.options.sizes import Size, height_and_width, longer_side, shape_text

# Formats are told by content, whatever the name. Pillow knows more, but hands some of those to
# other programs.
_FORMATS = ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "DIB", "GIF", "PPM", "JPEG2000", "AVIF"]
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_AS_SHOWN = Levels()

Content = str | bytes | Image.Image | np.ndarray


class Corrupt(UsageError):
    """Raised for an image that cannot be decoded. `--data.skip_corrupt` leaves such images out."""


@contextmanager
def decoding() -> Iterator[None]:
    """Sets up the image libraries for a block of decoding, and silences their needless warnings.

    Our limit on pixels replaces Pillow's, which a phone's camera can pass.
    """
    with ExitStack() as stack, warnings.catch_warnings():
        stack.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = None
        # About tags that are not needed, and files that the other library reads.
        warnings.filterwarnings("ignore", module=r"PIL\.|pydicom\.")
        for logger in map(logging.getLogger, ("PIL.TiffImagePlugin", "tifffile")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def in_reading_order(items: Sequence[Item], rows: Sequence[int]) -> Iterator[tuple[int, Content]]:
    """Yields each of these rows with its item's content, in the order that is cheapest to read.

    Each Parquet file is gone through once, and the frames of one file come together.
    """
    embedded = sorted((item, row) for row in rows if isinstance(item := items[row], Embedded))
    for _, of_one_file in itertools.groupby(embedded, key=lambda pair: pair[0].file):
        from fedssl.data.sources import parquet  # pyarrow is slow to import

        file_items, file_rows = zip(*of_one_file, strict=True)
        yield from zip(file_rows, parquet.contents(file_items), strict=True)
    frames = sorted((item, row) for row in rows if isinstance(item := items[row], Frame))
    for frame, row in frames:
        yield row, frame.file
    for row in rows:
        if isinstance(item := items[row], Indexed):
            yield row, item.images[item.row]
        elif isinstance(item, str):
            yield row, item


def decode(
    item: Item,
    content: Content,
    size: Size,
    levels: Levels = _AS_SHOWN,
    on_raster: Callable[[Raster], object] = id,
) -> np.ndarray:
    """Returns an image as C x H x W uint8 at this size, or as float32 if `levels` has a shape.

    Args:
        item: What messages call the image, and which frame or tile of its file it is.
        content: From `in_reading_order`.
        size: The image is stretched to it, or covers it and is cropped, as `levels.fit` says.
        levels: Which bands are read, and how raw values become bytes.
        on_raster: Called with any image that is more than an 8-bit picture.
    """
    if levels.shape:
        return _decode_array(item, content, levels.shape)
    height, width = height_and_width(size)
    with opened(item, content, levels, longer_side(size)) as image:
        if isinstance(image, Raster):
            image = levels.with_alpha_decided(image)
            on_raster(image)
        else:
            image.draft(None, (2 * width, 2 * height))  # a JPEG decodes far faster at 1/8
            if levels.scales_8_bits or not levels.is_picture:
                image = rasters.from_pillow(image)
        parts = [image] if isinstance(image, Image.Image) else _as_pil_images(image, levels)
        if levels.is_picture:
            shown = _as_shown(parts[0])
            parts = [shown.convert("L") if levels.channels == 1 else shown]
        if parts[0].size != (width, height):
            fit = ImageOps.fit if levels.fit == "crop" else Image.Image.resize
            parts = [fit(part, (width, height), Image.Resampling.BICUBIC) for part in parts]
        return np.ascontiguousarray(np.dstack([np.asarray(p) for p in parts]).transpose(2, 0, 1))


def _decode_array(item: Item, content: Content, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return _as_floats(content, shape)
    except ValueError as error:
        raise Corrupt(
            f"cannot use {item} ({error}): replace or remove it, or add --data.skip_corrupt"
        ) from error


def _as_floats(example: object, shape: tuple[int, ...]) -> np.ndarray:
    """Returns a float32 copy of an example, or raises a ValueError that says what is wrong."""
    if not isinstance(example, np.ndarray) or example.dtype.kind not in "buif":
        raise ValueError(f"it is no array of {shape_text(shape)} real numbers")
    if example.shape != shape:
        raise ValueError(f"its shape is {shape_text(example.shape)}, not {shape_text(shape)}")
    with np.errstate(over="ignore"):
        floats = np.array(example, np.float32, order="C")
    if not np.isfinite(floats).all():
        raise ValueError("it has values that are NaN or infinite")
    return floats


def upright_size(item: Item) -> tuple[int, int]:
    """Returns the width and height of an image as a viewer shows it."""
    ((_, content),) = in_reading_order([item], [0])
    with opened(item, content) as image:
        # A PNG would be decoded to look for a tag that it seldom has.
        if isinstance(image, Raster) or (image.format == "PNG" and "exif" not in image.info):
            return image.size
        if image.getexif().get(Tag.Orientation, 1) in (5, 6, 7, 8):
            rasters.turn_upright(image)
        return image.size


@contextmanager
def opened(
    item: Item, content: Content, levels: Levels = _AS_SHOWN, side: int = slides.USUAL_TILE
) -> Iterator[Image.Image | Raster]:
    """Opens an image for a block, and turns any error within it into one that names the item.

    A plain picture comes as a PIL image of which only the header is read so far. Anything deeper or
    with other bands comes as a `Raster`.

    Args:
        side: The least side that a slide's tile should have. It chooses the level of the pyramid.
    """
    try:
        if isinstance(item, Frame) and item.box:
            yield _tile(item.file, item.box, levels, side)
        elif isinstance(content, str) and volumes.is_volume(content):
            yield volumes.read_slice(content, item.row if isinstance(item, Frame) else 0)
        elif isinstance(content, str) and content.lower().endswith(slides.SUFFIXES):
            raise ValueError("OpenSlide cannot read it as a slide")
        elif isinstance(content, np.ndarray):
            yield _from_array(content)
        elif isinstance(content, Image.Image):
            yield _as_raster_if_deep(content.copy())
        elif isinstance(content, bytes):
            yield _from_file(io.BytesIO(content), levels, item)
        else:
            with Path(content).open("rb") as file:
                yield _from_file(file, levels, item)
    except RangeNeeded:
        raise RangeNeeded(item) from None
    except TooFewBands as error:
        raise UsageError(
            f"{item} has too few bands for --data.channels: set it to {error}, or remove the image"
        ) from error
    # Each format's decoder has errors of its own.
    except Exception as error:
        reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise Corrupt(
            f"cannot decode {item} ({reason}): replace or remove it, or add --data.skip_corrupt"
        ) from error


def _tile(file: str, box: Box, levels: Levels, side: int) -> Image.Image | Raster:
    """Returns a box of a slide or of a large image."""
    whole = _whole_image(file, os.stat(file).st_ctime_ns, levels)  # noqa: PTH116
    if whole is None:
        return slides.read_tile(file, box, side)
    if isinstance(whole, Image.Image):
        return whole.crop(box)
    part = np.s_[box[1] : box[3], box[0] : box[2]]
    brightness = None if whole.brightness is None else whole.brightness[part]
    return replace(whole, values=whole.values[part], brightness=brightness)


@functools.lru_cache(maxsize=2)
def _whole_image(file: str, changed: int, levels: Levels) -> Image.Image | Raster | None:
    """Returns an upright image for all its tiles, or None for a slide, which is read in parts.

    `changed` is the file's time of change, so that the cache holds no stale image.
    """
    if slides.is_slide(file):
        return None
    with Path(file).open("rb") as content:
        if isinstance(image := _from_file(content, levels, file), Image.Image):
            rasters.turn_upright(image)
        return image


def _from_array(values: np.ndarray) -> Image.Image | Raster:
    """Returns a PIL image for an array of 8-bit RGB, and a `Raster` for any other."""
    raster = rasters.from_array(values)
    if raster.bands == 3 and not raster.is_deep:
        return Image.fromarray(raster.values)
    return raster


def _from_file(file: BinaryIO, levels: Levels, item: Item) -> Image.Image | Raster:
    """Opens a file with the library that reads all that it holds, chosen by its first bytes."""
    start, formats = file.read(132), _FORMATS
    file.seek(0)
    if start[128:] == b"DICM":
        from fedssl.data import dicom  # an extra

        if not isinstance(item, Frame):
            return dicom.read_frame(file)
        dataset = dicom.read_whole(item.file, os.fstat(file.fileno()).st_ctime)
        return dicom.read_frame(dataset, item.row)
    if isinstance(item, Frame):
        return tiffs.read_frame(file, levels.bands_needed, item.row)
    if start[4:8] == b"ftyp":
        _register_heif()
        formats = [*formats, "HEIF"]
    is_tiff = start.startswith(_TIFF_STARTS)
    try:
        image = Image.open(file, formats=formats)
    except (Image.UnidentifiedImageError, ValueError):
        if not is_tiff:
            raise
        return tiffs.read_frame(file, levels.bands_needed)
    rasters.check_size(*image.size)
    if is_tiff and not tiffs.is_plain(image):
        return tiffs.read_frame(file, levels.bands_needed)
    # A PNG's header gives the bits of a value, and then a type that is 0 for plain grey.
    if image.format == "PNG":
        bits, is_grey = start[24], start[25] == 0
        has_transparent_key = is_grey and bits != 8 and "transparency" in image.info
        if has_transparent_key or (bits == 16 and not is_grey):
            return rasters.from_libpng(image, file)
    return _as_raster_if_deep(image)


def _as_raster_if_deep(image: Image.Image) -> Image.Image | Raster:
    return rasters.from_pillow(image) if rasters.has_deep_mode(image) else image


@functools.cache
def _register_heif() -> None:
    from pi_heif import register_heif_opener

    register_heif_opener()


def _as_pil_images(raster: Raster, levels: Levels) -> list[Image.Image]:
    """Returns the raster in 8 bits: as one picture, or as one grey image for each chosen band."""
    planes = [
        Image.fromarray(levels.band_as_bytes(raster, band)) for band in levels.bands_of(raster)
    ]
    if not levels.is_picture:
        return planes
    mode = "L" if len(planes) == 1 else "RGB"
    if raster.alpha:
        opacity = Levels(range=(0, raster.white or 1))
        planes.append(
            Image.fromarray(
                opacity.band_as_bytes(replace(raster, is_negative=False, no_data=None), -1)
            )
        )
    picture = Image.merge(mode + raster.alpha, planes)
    picture.info["icc_profile"] = raster.profile
    return [picture]


def _as_shown(image: Image.Image) -> Image.Image:
    """Returns the RGB picture that a viewer shows: upright, in sRGB, and on a white ground."""
    profile = image.info.get("icc_profile")
    rasters.turn_upright(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA", "La") else "RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("CMYK", "LAB"):
        image = image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")
    to_srgb = _to_srgb(profile, image.mode) if isinstance(profile, bytes) else None
    image = to_srgb.apply(image) if to_srgb else image.convert("RGB")
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


@functools.lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform from an ICC profile, or None for one that a viewer would ignore.

    That is a profile which is damaged, or is for other channels than the image has.
    """
    try:
        source, target = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        # Threads share the transform, so it must keep no last pixel.
        return ImageCms.buildTransform(source, target, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (ImageCms.PyCMSError, OSError):
        return None
