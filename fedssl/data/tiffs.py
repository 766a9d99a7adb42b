"""Reads a TIFF's pages as images and bands, by the axes that the file gives them.

A series is tifffile's array of pages with named axes: Y and X, C or S for bands, and others such as
Z and T. A frame is one image of a file that has several depths, times or positions.
"""

import math
import re
from typing import Any, BinaryIO

import numpy as np
from PIL.ExifTags import Base as Tag

from fedssl.data.rasters import WHITE_IS_ZERO, Alpha, Raster, check_size, upright

_GDAL_NO_DATA, _RGB, _YCBCR = 42113, 2, 6
_ALPHAS: dict[tuple[int, ...], Alpha] = {(1,): "a", (2,): "A"}
# A smaller pyramid is a tile with previews. Maps come in larger tiles than slides do.
_LEAST_SLIDE_SIDE, _LEAST_MAP_SIDE = 1024, 4097
_PREVIEW = re.compile(r"(label|macro|overview|thumbnail)( image)?", re.IGNORECASE)


def count_frames(file: str) -> int:
    """Returns how many images a file holds. A slide counts as one."""
    from tifffile import TiffFile

    with TiffFile(file) as tiff:
        if not (tiff.pages.is_multipage or tiff.is_imagej) or _is_slide(tiff):
            return 1
        return sum(map(_frames_in, _series_of(tiff)))


def is_slide_file(file: str) -> bool:
    """Returns whether this TIFF is a pyramid of a slide, and not of a map."""
    from tifffile import TiffFile

    with TiffFile(file) as tiff:
        return _is_slide(tiff) and not tiff.is_geotiff


def read_frame(file: BinaryIO, bands_needed: int, frame: int = 0) -> Raster:
    """Returns one frame of a file.

    Of pages without named axes it reads the first, or all as bands if `bands_needed` asks for that.
    """
    from tifffile import TiffFile

    file.seek(0)
    with TiffFile(file, name="image") as tiff:
        if _is_slide(tiff):
            raise ValueError("it is a whole slide or scene, which must be cut into tiles first")
        series, frame = _locate(tiff, frame)
        page: Any = series.keyframe
        values, pages = _read_values(tiff, series, frame, bands_needed)
        if values.dtype.kind == "c":
            raise ValueError("its values are complex")
        values = values * np.uint8(255) if values.dtype == bool else values
        no_data, alpha = page.tags.valueof(_GDAL_NO_DATA), _ALPHAS.get(tuple(page.extrasamples), "")
        return Raster(
            upright(values, page.tags.valueof(Tag.Orientation, 1)),
            alpha,
            bits=page.bitspersample if page.bitspersample in range(1, 16) else None,
            no_data=float(no_data.replace(",", ".")) if no_data else None,
            is_negative=page.photometric == WHITE_IS_ZERO,
            profile=page.tags.valueof(Tag.InterColorProfile),
            pages=pages,
            may_be_data=bool(alpha),
        )


def _read_values(tiff: Any, series: Any, frame: int, bands_needed: int) -> tuple[np.ndarray, int]:
    """Returns H x W x C values, and the number of pages if only the first was read, or else 1."""
    page = series.keyframe
    is_stack_of_planes = page.samplesperpixel == 1 and len(series.shape) == 3
    pages = series.shape[0] if is_stack_of_planes else 1
    check_size(page.imagewidth, page.imagelength, page.samplesperpixel)
    if _has_named_axes(series):
        return _frame_of(series, frame), 1
    if pages > 1 and tiff.is_shaped and _has_bands_last(series):
        check_size(*series.shape)
        return series.asarray(), 1
    if 1 < bands_needed <= pages:
        check_size(page.imagewidth, page.imagelength, pages)
        return series.asarray().transpose(1, 2, 0), 1
    # A page's axes are its planes, depth, height, width and interleaved samples.
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    return planes.transpose(1, 2, 0, 3).reshape(*planes.shape[1:3], -1), pages


def is_plain(image: Any) -> bool:
    """Whether Pillow reads all that this opened TIFF holds. Only it reads palettes and faxes."""
    tags = image.tag_v2
    photometric = tags.get(Tag.PhotometricInterpretation, 0)
    samples, bits = tags.get(Tag.SamplesPerPixel, 1), max(tags.get(Tag.BitsPerSample, [1]))
    has_more_images = Tag.SubIFDs in tags or image.is_animated
    if has_more_images and Tag.TileWidth in tags and photometric == _YCBCR:  # as slides are
        return False
    if photometric > _RGB or bits < 8:
        return True
    is_single = samples == (3 if photometric == _RGB else 1) and not has_more_images
    has_special_tags = _GDAL_NO_DATA in tags or "ImageJ" in str(tags.get(Tag.ImageDescription))
    return (
        is_single
        and not has_special_tags
        and bits == 8
        and max(tags.get(Tag.SampleFormat, [1])) == 1
    )


def _is_slide(tiff: Any) -> bool:
    """Whether it is a pyramid so large that it would show nothing at the size of an image."""
    series, page = tiff.series[0], tiff.pages.first
    least = _LEAST_MAP_SIDE if tiff.is_geotiff else _LEAST_SLIDE_SIDE
    return (series.is_pyramidal or tiff.is_svs) and max(page.imagewidth, page.imagelength) >= least


def _series_of(tiff: Any) -> list[Any]:
    """Returns the series that hold images: the first, and in OME-TIFF all later but previews."""
    first, *later = tiff.series if tiff.is_ome else tiff.series[:1]
    return [first, *(series for series in later if not _PREVIEW.fullmatch(series.name or ""))]


def _locate(tiff: Any, frame: int) -> tuple[Any, int]:
    """Returns the series that holds this frame of the file, and the frame's number in it."""
    for series in _series_of(tiff):
        if frame < _frames_in(series):
            return series, frame
        frame -= _frames_in(series)
    raise ValueError("it has fewer images than when it was listed")


def _has_bands_last(series: Any) -> bool:
    """Whether the pages are really the rows of one image.

    Unless told otherwise, tifffile stores an H x W x C array as H pages of W x C.
    """
    return series.axes in ("YXC", "YXS") or 2 * series.shape[2] <= min(series.shape[:2])


def _frames_in(series: Any) -> int:
    """Returns how many images a series holds: one for each depth, time or position."""
    return math.prod(series.shape[axis] for axis in _frame_axes(series))


def _has_named_axes(series: Any) -> bool:
    """Whether the file says what its pages are. Plain pages may be bands as well as images."""
    above = series.axes.partition("Y")[0]
    return len(above) > 1 or above in ("C", "Z", "T")


def _frame_of(series: Any, index: int) -> np.ndarray:
    """Returns one frame as H x W x C. Where each page is a plane, only its own are read."""
    frame_axes, page = _frame_axes(series), series.keyframe
    position = np.unravel_index(index, [series.shape[axis] for axis in frame_axes])
    position_by_axis = dict(zip(frame_axes, position, strict=True))
    selection = tuple(position_by_axis.get(axis, slice(None)) for axis in range(series.ndim))
    check_size(page.imagewidth, page.imagelength, series.size // _frames_in(series) // page.size)
    outer = series.ndim - page.ndim  # this many axes count pages, and the rest lie within one
    if len(series) == math.prod(series.shape[:outer]) > 1:
        page_numbers = np.arange(len(series)).reshape(series.shape[:outer])[selection[:outer]]
        pages = np.stack([series[int(number)].asarray() for number in np.ravel(page_numbers)])
        values = pages.reshape(*np.shape(page_numbers), *page.shape)[(..., *selection[outer:])]
    else:
        values = series.asarray()[selection]
    axis_names = [name for axis, name in enumerate(series.axes) if axis not in frame_axes]
    values = np.moveaxis(values, [axis_names.index("Y"), axis_names.index("X")], [0, 1])
    return values.reshape(*values.shape[:2], -1)


def _frame_axes(series: Any) -> list[int]:
    """Returns the positions of the axes that tell frames apart: all but bands, rows and columns."""
    named = _has_named_axes(series)
    return [axis for axis, name in enumerate(series.axes) if named and name not in "CSYX"]
