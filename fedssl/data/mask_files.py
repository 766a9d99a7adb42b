"""Reads a segmentation mask's file as integers, without ever interpolating between them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from fedssl.data import rasters, volumes
from fedssl.data.decoding import Corrupt, opened, upright_size
from fedssl.data.mask_values import NOT_LABELLED, values_of
from fedssl.data.sources.listing import Frame, Item
from fedssl.errors import UsageError


class RawMask(NamedTuple):
    """A mask as its file has it.

    Attributes:
        values: H x W numbers, as `mask_values` defines them.
        palette: If those are indices into a palette, the value of each index's colour.
    """

    values: np.ndarray
    palette: np.ndarray | None = None


def read_mask(image: Item, files: Sequence[str]) -> RawMask:
    """Returns the mask of a whole image or slice. Of several files, the later lie on top."""
    masks = [_one_mask(image, file) for file in files]
    size = upright_size(image)
    for file, mask in zip(files, masks, strict=True):
        if (mask_size := mask.values.shape[::-1]) != size:
            raise UsageError(
                f"{file} has {mask_size[0]} x {mask_size[1]} pixels, and its image {image} has "
                f"{size[0]} x {size[1]}: save the mask at the image's size"
            )
    values = masks[0].values
    for mask in masks[1:]:
        values = np.where(mask.values > 0, mask.values, values)
    return masks[0]._replace(values=values)


def nearest(values: np.ndarray, side: int) -> np.ndarray:
    """Resizes H x W values to side x side by nearest-neighbour sampling."""
    rows, columns = (((np.arange(side) + 0.5) * n / side).astype(int) for n in values.shape)
    return values[rows][:, columns]


def _one_mask(image: Item, file: str) -> RawMask:
    """Returns the mask in one file, or its slice that belongs to this image."""
    item: Item = file
    try:
        if isinstance(image, Frame):
            item = Frame(file, image.row)
            if volumes.is_volume(image.file):
                volumes.check_same_grid(image.file, file)
        with opened(item, file) as mask:
            return _from_picture(mask) if isinstance(mask, Image.Image) else _from_raster(mask)
    except Corrupt as error:
        raise UsageError(str(error).partition(", or add --data.skip_corrupt")[0]) from error
    # nibabel has errors of its own.
    except Exception as error:
        raise UsageError(f"{file} is no mask of {image} ({error}): replace it") from error


def _from_picture(mask: Image.Image) -> RawMask:
    """Returns the upright mask of a PIL image. One with a palette keeps its indices."""
    rasters.turn_upright(mask)
    if mask.mode == "P":
        colours, palette = np.zeros(3 * 256, np.uint8), mask.getpalette() or []
        colours[: len(palette)] = palette
        return RawMask(np.asarray(mask).astype(np.int32), values_of(colours.reshape(-1, 3)))
    if mask.mode in ("1", "L"):
        return RawMask(np.asarray(mask.convert("L")).astype(np.int32))
    return _from_raster(rasters.from_pillow(mask))


def _from_raster(mask: rasters.Raster) -> RawMask:
    """Returns the mask of a grey or colour raster. Transparent pixels are the background."""
    bands = np.nan_to_num(mask.values, nan=NOT_LABELLED).round().clip(NOT_LABELLED, 65_535)
    colours = bands[..., : mask.bands - bool(mask.alpha)].astype(np.int32)
    if colours.shape[2] not in (1, 3):
        raise ValueError(f"it has {mask.bands} bands, where a mask has one value or one colour")
    values = colours[..., 0] if colours.shape[2] == 1 else values_of(colours)
    if mask.alpha and not (is_drawn := bands[..., -1] > bands[..., -1].max() / 4).all():
        # On a clear layer, black strokes are all that tells the object from the background.
        values = np.where(is_drawn, np.where(values == 0, 255, values), 0).astype(np.int32)
    return RawMask(values)
