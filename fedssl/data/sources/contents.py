"""What only a look inside a file tells: how many images it holds, and whose they are."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec

from fedssl.data import stacks
from fedssl.data.sources.listing import Entry, Frame, Item
from fedssl.data.sources.walking import IMAGE_SUFFIXES

_MOST_FRAMES = 100_000


def opened_up(entries: Iterable[Entry], notes: list[str]) -> list[Entry]:
    """Each frame as an entry. Those with no group yet get their DICOM patient's."""
    found, empty = [], 0
    for entry in entries:
        frames, patient, study = _look_into(entry.item)
        empty += not frames
        own = entry._replace(patient=patient, study=study) if patient or study else entry
        found += [own._replace(item=item) for item in _frames(entry.item, frames)]
    if empty:
        notes.append(f"{empty} DICOM files hold no image, and are left out.")
    return found


def each_frame(items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        yield from _frames(item, _look_into(item)[0])


def _frames(item: Item, count: int) -> list[Item]:
    return [item] if count == 1 else [Frame(str(item), index) for index in range(count)]


def _look_into(item: Item) -> tuple[int, str, str]:
    """A file that cannot be read counts as one image, which decoding will then name."""
    suffix = os.path.splitext(item)[1].lower() if isinstance(item, str) else ".png"  # noqa: PTH122
    found = 1, "", ""
    with suppress(Exception):
        if suffix in (".tif", ".tiff"):
            from tifffile import TiffFile

            with TiffFile(str(item)) as tiff:
                is_stack = tiff.pages.is_multipage or tiff.is_imagej
                found = stacks.frames_in(tiff.series[0]) if is_stack else 1, "", ""
        elif suffix not in IMAGE_SUFFIXES and find_spec("pydicom"):
            from fedssl.data.dicom import read_header

            found = read_header(str(item))
    return found if 0 <= found[0] <= _MOST_FRAMES else (1, "", "")
