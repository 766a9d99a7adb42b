"""Lists the files under a folder by their kind, with a note on whatever is passed over.

A file is known by its `Names`: the names of its folders below the root, and then its own.
"""

import importlib.util
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fedssl.data import slides, tiffs, volumes
from fedssl.data.sources.exports import CVAT_TABLE, ROBOFLOW_TABLE
from fedssl.data.sources.listing import Frame, Item, split_named_in
from fedssl.errors import UsageError
from fedssl.runtime.text import listed

TABLE_SUFFIXES = (".parquet", ".arrow")

IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".hif", ".j2k", ".jfif", ".jp2", ".jpe"),
    *(".jpeg", ".jpg", ".mpo", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}
# Images of kinds that cannot be decoded. Unlike notes and thumbnails, they would be missed.
_UNREAD = {
    *(".arw", ".cr2", ".cr3", ".czi", ".dng", ".exr", ".jxl", ".lif", ".nd2", ".nef", ".npy"),
    *(".orf", ".pdf", ".psd", ".raf", ".rw2", ".svg"),
}
_VOLUMES = (".nrrd", ".mha", ".mhd", ".mgz", ".h5", ".hdf5", ".npz")
_VIDEOS = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".m4v")
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".gz", ".7z", ".rar")
_SHEETS = (".csv", ".tsv", ".jsonl", ".xlsx")
# What to do about the kinds of file that may hold images or labels. Others are only counted.
_REMEDIES = {
    **dict.fromkeys(_UNREAD, "convert them to PNG, JPEG or TIFF"),
    **dict.fromkeys(_VOLUMES, "save them as NIfTI"),
    **dict.fromkeys(_VIDEOS, "save their frames as images, in a folder for each video"),
    **dict.fromkeys(_ARCHIVES, "unpack any that holds images"),
    **dict.fromkeys(_SHEETS, "give one as the source"),
    **dict.fromkeys([".xls", ".ods"], "save any that holds labels as .xlsx"),
    ".json": "give any that holds labels as --data.labels",
    **dict.fromkeys(TABLE_SUFFIXES, "give their own folder, and name their images img or image"),
    ".dcm": 'pip install pydicom, or ".[dicom]"',
    **dict.fromkeys(volumes.SUFFIXES, 'pip install nibabel, or ".[volumes]"'),
    **dict.fromkeys(slides.SUFFIXES, 'pip install openslide-python openslide-bin, or ".[slides]"'),
}
# The files that are images once a library is installed.
_READERS = dict.fromkeys(volumes.SUFFIXES, "nibabel") | dict.fromkeys(slides.SUFFIXES, "openslide")
_METADATA = {"metadata.csv", "metadata.jsonl", "metadata.parquet", ROBOFLOW_TABLE, CVAT_TABLE}
# What operating systems, scanners and Hugging Face keep for their own use.
_SYSTEM_FILES = re.compile(
    r"thumbs\.db|desktop\.ini|dicomdir|~\$.*|cache-.*\.arrow|(dataset_(info|dict)|state)\.json",
    re.IGNORECASE,
)
_SYSTEM_FOLDERS = {"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir"}

_MOST_SORTED, _MOST_FRAMES = 20_000, 100_000

Names = tuple[str, ...]


@dataclass
class Tree:
    """The files under a folder, by kind, each as its `Names`.

    Attributes:
        root: The folder.
        images: The images, in order.
        tables: The Parquet and Arrow files.
        metadata: The files that describe images, as in a Hugging Face image folder.
        sheets: The spreadsheets, which may hold labels.
        texts: The text files, which may hold boxes.
        unread: A count of the files that are left out, by suffix. Tables count until they are read.
        notes: What the user should know of the folders.
    """

    root: Path
    images: list[Names] = field(default_factory=list)
    tables: list[Names] = field(default_factory=list)
    metadata: list[Names] = field(default_factory=list)
    sheets: list[Names] = field(default_factory=list)
    texts: list[Names] = field(default_factory=list)
    unread: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def notices(self) -> list[str]:
        """Returns the `notes`, and lines on the files that are left out."""
        unread = sorted((+self.unread).items())
        lines = [
            f"{count} {kind} files are left out: {_REMEDIES[kind]}."
            for kind, count in unread
            if kind in _REMEDIES
        ]
        others = sorted(((n, kind) for kind, n in unread if kind not in _REMEDIES), reverse=True)
        if others:
            total = sum(count for count, _ in others)
            counts = listed([f"{count} {kind}" for count, kind in others], 10)
            lines.append(f"{total} files are no images, and are left out: {counts}.")
        return self.notes + lines


def remedy_for(kind: str) -> str:
    """Returns what to do with a folder that holds only files with this suffix."""
    return _REMEDIES.get(kind, "add some images")


def walk(root: Path, by_site: bool = False) -> Tree:
    """Returns the tree of a folder, following links.

    A folder that several links lead to is read once for each split. With `by_site`, each site reads
    a held-out folder for itself.
    """

    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot list {error.filename} ({error.strerror}): check --data.source")

    tree, can_read_dicom = Tree(root), importlib.util.find_spec("pydicom") is not None
    visited: set[tuple[Path, object]] = set()
    first_seen: dict[Path, Names] = {}
    read_twice: dict[Names, Names] = {}
    skipped: list[Names] = []
    without_images: list[Names] = []
    list_by_kind = {"image": tree.images, "metadata": tree.metadata}
    list_by_kind |= dict.fromkeys(TABLE_SUFFIXES, tree.tables) | (
        {".dcm": tree.images} if can_read_dicom else {}
    )
    for parent, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        here, above = Path(parent).resolve(), Path(parent).relative_to(root).parts
        visited.add((here, _purpose_of(above, by_site)))
        if first_seen.setdefault(here, above) != above:
            read_twice[above] = first_seen[here]
        visible, subfolders[:] = sorted(filter(_is_visible, subfolders)), []
        for name in visible:
            target, path = (here / name).resolve(), (*above, name)
            if here.is_relative_to(target) or (target, _purpose_of(path, by_site)) in visited:
                skipped.append(path)
            else:
                subfolders.append(name)
        kinds = {name: _kind_of(parent, name) for name in filter(_is_visible, names)}
        for name, kind in kinds.items():
            if kind in list_by_kind:
                list_by_kind[kind].append((*above, name))
            if kind in _SHEETS:
                tree.sheets.append((*above, name))
            elif kind == ".txt":
                tree.texts.append((*above, name))
            if kind == "broken link":
                without_images.append((*above, name))
            elif kind not in ("image", "metadata", "system") and not (
                kind == ".dcm" and can_read_dicom
            ):
                tree.unread[kind] += 1
        if above and not visible and not any(kind in list_by_kind for kind in kinds.values()):
            without_images.append(above)
    for paths in list_by_kind.values():
        paths.sort()
    pairs_read_twice = [
        f"{_shown(a)} and {_shown(b)}" for a, b in read_twice.items() if a[:-1] not in read_twice
    ]
    remarks = {
        "These are one folder, whose images are read twice": pairs_read_twice,
        "These folders are skipped, as links lead to them twice": list(map(_shown, skipped)),
        "These folders or links hold no images": list(map(_shown, without_images)),
    }
    tree.notes += [f"{remark}: {listed(paths, 10)}." for remark, paths in remarks.items() if paths]
    return tree


def each_image(tree: Tree, folders: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yields the path of each image under `tree.root`, in memory that does not grow with them.

    The tree gets only the notes and the counts of what is left out. A very large folder is sorted a
    part at a time. `folders` are those that the walk is in, from the root down.
    """
    folder = folders[-1] if folders else tree.root
    try:
        entries = os.scandir(folder)
    except OSError as error:
        tree.notes.append(f"Skipped {folder}, which cannot be listed ({error.strerror}).")
        return
    with entries:
        while part := sorted(itertools.islice(entries, _MOST_SORTED), key=lambda e: e.name):
            for entry in (entry for entry in part if _is_visible(entry.name)):
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                    above = (*(folders or [folder]), inner := Path(entry.path))
                    if not any(map(inner.samefile, above[:-1])):  # a link may lead back
                        yield from each_image(tree, above)
                elif (kind := _kind_of(str(folder), entry.name)) in ("image", ".dcm"):
                    yield entry.path
                elif kind not in ("metadata", "system", *_SHEETS):
                    tree.unread[kind] += 1


def is_image(file: Path) -> bool:
    return _kind_of(str(file.parent), file.name) in ("image", ".dcm")


def each_frame(items: Iterable[Item]) -> Iterator[Item]:
    """Yields the items, with a `Frame` for each image of a file that holds several."""
    return (frame for item in items for frame in file_contents(item).images)


class FileContents(NamedTuple):
    """The images that one file holds, and for DICOM its patient's ID and its study's UID."""

    images: list[Item]
    patient: str = ""
    study: str = ""


def file_contents(item: Item) -> FileContents:
    """Looks into a TIFF, a volume or a DICOM file. Any other item is one image.

    A file that cannot be read counts as one image too, which decoding will then name.
    """
    if not isinstance(item, str):
        return FileContents([item])
    suffix = os.path.splitext(item)[1].lower()  # noqa: PTH122
    count, patient, study = 1, "", ""
    with suppress(Exception):
        if suffix in (".tif", ".tiff"):
            count = tiffs.count_frames(item)
        elif volumes.is_volume(item):
            return FileContents([Frame(item, row) for row in range(volumes.count_slices(item))])
        elif suffix not in (*IMAGE_SUFFIXES, *_READERS) and importlib.util.find_spec("pydicom"):
            from fedssl.data.dicom import read_header

            count, patient, study = read_header(item)
    if not 0 <= count <= _MOST_FRAMES:
        return FileContents([item])
    images: list[Item] = [item] if count == 1 else [Frame(item, row) for row in range(count)]
    return FileContents(images, patient, study)


def _kind_of(folder: str, name: str) -> str:
    """Returns `image`, `metadata`, `system` or `broken link`, or else the file's suffix.

    A DICOM file gives `.dcm`, whatever it is called.
    """
    suffix = name[name.rfind(".") :].lower() if "." in name else ""
    if suffix in IMAGE_SUFFIXES:
        return "image"
    if name in _METADATA:
        return "metadata"
    if _SYSTEM_FILES.fullmatch(name):
        return "system"
    if packed := re.search(r"\.(nii|tar)\.(gz|bz2|xz)$", name.lower()):
        suffix = packed[0]
    if suffix in _READERS and importlib.util.find_spec(_READERS[suffix]):
        return "image"
    if packed or suffix in _REMEDIES:
        return suffix
    file = Path(folder, name)
    if file.is_symlink() and not file.exists():
        return "broken link"
    # A scanner's export has names such as IM0001 and 1.2.840.3.
    if re.fullmatch(r"(\.\d+|\.dicom|\.ima)?", suffix) and file.is_file():
        with suppress(OSError), file.open("rb") as content:
            if content.read(132)[128:] == b"DICM":
                return ".dcm"
    return suffix or "without a suffix"


def _purpose_of(folder: Names, by_site: bool) -> object:
    """Returns a folder's split, or with `by_site` (split, site) for a held-out one.

    `walk` reads a linked folder once for each distinct result.
    """
    split = next(filter(None, map(split_named_in, reversed(folder))), None)
    site = next((name for name in folder if not split_named_in(name)), None)
    return (split, site) if by_site and split in ("val", "test") else split


def _shown(names: Names) -> str:
    return "/".join(names)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FOLDERS
