"""Reads NIfTI volumes as slices, and writes a predicted mask as a volume on the same grid."""

import functools
import gzip
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from fedssl.data.rasters import Raster
from fedssl.runtime.files import replacing

SUFFIXES = (".nii", ".nii.gz")

_MOST_VOXELS = 2**29
_PERCENTILES = (0.5, 99.5)
# Slices are axial unless another axis has voxels this much longer, and so is the one scanned along.
_THICKER = 1.5
_GEOMETRY_TOLERANCE = 0.01  # of a voxel


def is_volume(file: str) -> bool:
    return file.lower().endswith(SUFFIXES)


def count_slices(file: str) -> int:
    """Returns a volume's number of slices, and raises an error if its file is cut short."""
    image = _opened(file)
    voxels = image.dataobj
    if _is_cut_short(file, voxels.offset + math.prod(voxels.shape) * voxels.dtype.itemsize):
        raise EOFError("the file ends before its last voxel")
    return _shape(image)[int(_slice_orientation(image)[:, 0].argmin())]


def read_slice(file: str, row: int) -> Raster:
    """Returns a slice whose black and white are those of its volume, as MRI has no fixed scale."""
    slices, (low, high) = _read_volume(file, os.stat(file).st_ctime_ns)  # noqa: PTH116
    return Raster(slices[row], brightness=((slices[row] - low) / ((high - low) or 1)).clip(0, 1))


def check_same_grid(image_file: str, mask_file: str) -> None:
    """Raises a `ValueError` unless both have the same voxels, in any order of the axes."""
    image, mask = _opened(image_file), _opened(mask_file)
    (shape, affine), (mask_shape, mask_affine) = _oriented_grid(image), _oriented_grid(mask)
    if shape != mask_shape:
        raise ValueError(f"it has {_shape(mask)} voxels, and its volume {_shape(image)}")
    voxel = np.linalg.norm(affine[:3, :3], axis=0).min()
    if not np.allclose(affine, mask_affine, atol=_GEOMETRY_TOLERANCE * voxel):
        raise ValueError("its affine puts it elsewhere than its volume")


def write_like(source: str, slices: np.ndarray, path: Path) -> None:
    """Writes S x H x W values, as `read_slice` orders them, on the grid of another file."""
    from nibabel.orientations import apply_orientation, ornt_transform

    image, unchanged = _opened(source), np.array([[0, 1], [1, 1], [2, 1]])
    values = apply_orientation(slices, ornt_transform(unchanged, _slice_orientation(image)))
    volume = type(image)(values.reshape(image.shape[:3]), None, image.header, dtype=slices.dtype)
    volume.header["cal_min"] = volume.header["cal_max"] = 0
    volume.header.extensions.clear()
    with replacing(path) as file:
        is_packed = path.suffix.lower() == ".gz"
        file.write(gzip.compress(volume.to_bytes(), mtime=0) if is_packed else volume.to_bytes())


def _is_cut_short(file: str, length: int) -> bool:
    """Whether a file holds fewer than `length` bytes once it is unpacked."""
    if not file.lower().endswith(".gz"):
        return Path(file).stat().st_size < length
    with Path(file).open("rb") as packed:
        packed.seek(-4, os.SEEK_END)  # gzip ends with the length, which spares unpacking most files
        if int.from_bytes(packed.read(), "little") == length % 2**32:
            return False
    try:
        with gzip.open(file) as unpacked:
            return unpacked.seek(length) < length
    except EOFError:
        return True


def _opened(file: str) -> Any:
    import nibabel  # an extra

    image: Any = nibabel.load(file)
    if math.prod(image.shape) > _MOST_VOXELS:
        raise ValueError(f"{image.shape} voxels, over the limit of {_MOST_VOXELS:,}")
    return image


def _shape(image: Any) -> tuple[int, ...]:
    """Returns the sizes of the three axes in space, with 1 for any that the file lacks."""
    return (*image.shape, 1, 1)[:3]


def _slice_orientation(image: Any) -> np.ndarray:
    """Returns nibabel's orientation from the file's axes to slices, rows and columns.

    It follows the patient's axes, so a volume looks the same however it is stored.
    """
    from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

    stored = io_orientation(image.affine)
    spacing = np.linalg.norm(image.affine[:3, :3], axis=0)[stored[:, 0].argsort()]
    slice_axis = int(spacing.argmax()) if spacing.max() > _THICKER * spacing[2] else 2
    return ornt_transform(stored, axcodes2ornt(("RIP", "AIL", "SPL")[slice_axis]))


def _oriented_grid(image: Any) -> tuple[tuple[int, ...], np.ndarray]:
    """Returns a volume's shape and affine with its axes as slices, rows and columns."""
    from nibabel.orientations import inv_ornt_aff

    orientation, shape = _slice_orientation(image), _shape(image)
    ordered = tuple(shape[axis] for axis in orientation[:, 0].argsort())
    return ordered, image.affine @ inv_ornt_aff(orientation, shape)


@functools.lru_cache(maxsize=2)
def _read_volume(file: str, changed: int) -> tuple[np.ndarray, tuple[float, float]]:
    """Returns the S x H x W x bands values of a volume, and the values of its black and white.

    `changed` is the file's time of change, so that the cache holds no stale volume.
    """
    from nibabel.orientations import apply_orientation

    image = _opened(file)
    values = image.get_fdata(dtype=np.float32).reshape(*_shape(image), -1)
    sample = values.ravel("K")[:: 1 + values.size // 2**22]
    low, high = np.nanpercentile(sample, _PERCENTILES)
    return apply_orientation(values, _slice_orientation(image)), (float(low), float(high))
