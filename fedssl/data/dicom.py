"""Reads DICOM images by the standard's pixel pipeline (PS3.3 C.7.6.3 and C.11).

Stored values pass the modality LUT, which gives them units, then the window or VOI LUT, which says
how to show them, and last the polarity, which says whether high values are dark.
"""

import functools
from typing import Any, BinaryIO

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.pixels import (
    apply_color_lut,
    apply_modality_lut,
    apply_voi_lut,
    get_decoder,
    pixel_array,
)

from fedssl.data import dicom_codecs
from fedssl.data.rasters import Raster, check_size

_TAGS: Any = ["Rows", "NumberOfFrames", "PatientID", "StudyInstanceUID"]
# An enhanced file keeps these beside its frames, or once for all of them.
_FUNCTIONAL_GROUPS = ("PixelValueTransformationSequence", "FrameVOILUTSequence")


def read_header(file: str) -> tuple[int, str, str]:
    """Returns a file's number of frames, its patient's ID and its study's UID.

    A report, a plan or an index has 0 frames.
    """
    dataset = dcmread(file, stop_before_pixels=True, specific_tags=_TAGS)
    frames = int(dataset.get("NumberOfFrames") or 1) * ("Rows" in dataset)
    return frames, str(dataset.get("PatientID", "")), str(dataset.get("StudyInstanceUID", ""))


@functools.lru_cache(maxsize=2)
def read_whole(file: str, changed: float) -> Dataset:
    """Returns a file of many frames, which is read once for all of them.

    `changed` is the file's time of change, so that the cache holds no stale file.
    """
    return dcmread(file)


def read_frame(file: BinaryIO | Dataset, index: int = 0) -> Raster:
    """Returns one frame in its modality's units, such as Hounsfield's, with bright values high."""
    _add_codecs()
    dataset = file if isinstance(file, Dataset) else dcmread(file)
    check_size(dataset.Columns, dataset.Rows)
    stored, interpretation = pixel_array(dataset, index=index), dataset.PhotometricInterpretation
    if interpretation == "PALETTE COLOR":
        colours = apply_color_lut(stored, dataset)[..., :3]
        return Raster(colours, brightness=colours / np.float32(np.iinfo(colours.dtype).max))
    tags = _tags_of_frame(dataset, index)
    if stored.dtype.kind == "f":
        return Raster(np.atleast_3d(stored))
    if dataset.SamplesPerPixel > 1:
        return Raster(stored, brightness=stored / np.float32(2**dataset.BitsStored - 1))
    return _grey_raster(stored, tags)


def _grey_raster(stored: np.ndarray, tags: Dataset) -> Raster:
    """Returns a `Raster` of H x W stored values, in the modality's units and with padding as NaN.

    It also has the brightness under the file's window, or for a CT the window itself.
    """
    level_count = 2**tags.BitsStored
    stored_limits = np.array([0, level_count - 1]) - level_count // 2 * tags.PixelRepresentation
    values, limits = apply_modality_lut(stored, tags), apply_modality_lut(stored_limits, tags)
    brightness, window = _through_window(values, tags), None
    has_no_units = np.array_equal(limits, [0, level_count - 1])
    if brightness is None and has_no_units:
        brightness = values / (level_count - 1)

    # A CT's window is one way to look at units that all scanners share, so its files keep those.
    if tags.get("Modality") == "CT" and not has_no_units:
        brightness = None
        if tags.get("WindowCenter") is not None and tags.get("WindowWidth"):
            centre = float(np.ravel(tags.WindowCenter)[0])
            width = float(np.ravel(tags.WindowWidth)[0])
            window = centre - width / 2, centre + width / 2

    values = values.astype(np.float32)
    if tags.PhotometricInterpretation == "MONOCHROME1" or tags.PresentationLUTShape == "INVERSE":
        total = float(limits.sum())
        values = total - values
        brightness = None if brightness is None else 1 - brightness
        window = window and (total - window[1], total - window[0])
    if (padding := tags.get("PixelPaddingValue")) is not None:
        low, high = sorted([padding, tags.get("PixelPaddingRangeLimit", padding)])
        values[(low <= stored) & (stored <= high)] = np.nan
    if brightness is not None:
        brightness = np.where(np.isnan(values), np.nan, brightness)[..., None]
    return Raster(values[..., None], brightness=brightness, window=window)


def _through_window(values: np.ndarray, tags: Dataset) -> np.ndarray | None:
    """Returns the brightness from 0 to 1 under the file's window or VOI LUT, if it has either."""
    if tags.get("VOILUTSequence"):
        return _through_table(values, tags.VOILUTSequence[0], tags.original_encoding[1])
    if tags.get("WindowCenter") is None or np.ravel(tags.get("WindowWidth") or 0)[0] < 1:
        return None
    with np.errstate(over="ignore"):
        black, white = apply_voi_lut(np.array([-1e30, 1e30]), tags)
        return (apply_voi_lut(values, tags) - black) / (white - black)


def _through_table(values: np.ndarray, table: Dataset, is_little_endian: bool | None) -> np.ndarray:
    """Returns the brightness from 0 to 1 under a VOI LUT (C.11.2.1.1).

    pydicom's own function wraps around in a long table of 8-bit entries.
    """
    count, first, bits = table.LUTDescriptor
    count, entries = count or 2**16, table.LUTData
    if isinstance(entries, bytes):
        # Entries of 8 bits may take a byte each, or a word.
        word = ">u2" if is_little_endian is False else "<u2"
        entries = np.frombuffer(entries, word if len(entries) >= 2 * count else "u1")
    elif np.size(entries) < count:
        entries = np.array(entries, "<u2", ndmin=1).view("u1")
    places = (np.rint(values).astype(np.int64) - first).clip(0, count - 1)
    return np.ravel(entries)[places] / (2**bits - 1)


def _tags_of_frame(dataset: Dataset, index: int) -> Dataset:
    """Returns the tags that say how to show one frame, merged from the file's and the frame's."""
    tags = Dataset()
    tags.set_original_encoding(*dataset.original_encoding)
    tags.update({e.tag: e for e in dataset.group_dataset(0x0028)})
    tags.file_meta = dataset.file_meta
    tags.Modality = dataset.get("Modality")
    tags.PresentationLUTShape = dataset.get("PresentationLUTShape")
    shared, per_frame = (
        dataset.get(f"{k}FunctionalGroupsSequence") or [] for k in ("Shared", "PerFrame")
    )
    for groups in (*shared[:1], *per_frame[index : index + 1]):
        for name in _FUNCTIONAL_GROUPS:
            for group in groups.get(name, [])[:1]:
                tags.update({element.tag: element for element in group})
    # Anonymisers and some scanners leave elements empty, which says as much as leaving them out.
    for element in [element for element in tags.group_dataset(0x0028) if element.is_empty]:
        del tags[element.tag]
    if "RescaleSlope" in tags or "RescaleIntercept" in tags:
        tags.RescaleSlope = tags.get("RescaleSlope", 1)
        tags.RescaleIntercept = tags.get("RescaleIntercept", 0)
    return tags


@functools.cache
def _add_codecs() -> None:
    for syntax in dicom_codecs.DECODER_DEPENDENCIES:
        get_decoder(syntax).add_plugin("imagecodecs", (dicom_codecs.__name__, "decode"))
