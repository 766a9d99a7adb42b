"""The types for images that are listed but not yet decoded, and how their names are compared.

An item says where one image is. A `Listing` has the items of one split with their labels, and a
`Source` has all splits. An `Entry` holds what folders and tables say of one image, from which its
label and its group are worked out. A group is the images of one patient, slide or scene.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedssl.data import volumes
from fedssl.data.images import Target
from fedssl.data.rasters import Box
from fedssl.data.sources.columns import Row
from fedssl.errors import UsageError
from fedssl.runtime.text import listed
from fedssl.storage.migrations.splits import ReadingRules

NO_GROUPS = "none"

# A name of an earlier group counts before one of a later group, as in train_dev.
_SPLIT_NAMES = (
    dict.fromkeys(["train", "training"], "train")
    | dict.fromkeys(["val", "valid", "validation"], "val")
    | dict.fromkeys(["test", "testing"], "test"),
    {"dev": "val", "eval": "test", "evaluation": "test"},
)


def split_named_in(name: str) -> str | None:
    """Returns `train`, `val`, `test` or `unlabelled` for a name such as `seg_train`, or None.

    Of several such words, the last counts.
    """
    if re.search("unlabell?ed", name := unicodedata.normalize("NFKC", name).lower()):
        return "unlabelled"
    if re.fullmatch("labell?ed", name):
        return "train"
    return split_word_in(name)


def split_word_in(name: str) -> str | None:
    """Returns `train`, `val`, `test` or None by a name's words, even in `test_unlabelled`."""
    words = re.findall("[a-z]+", unicodedata.normalize("NFKC", name).lower())[::-1]
    return next((known[word] for known in _SPLIT_NAMES for word in words if word in known), None)


@dataclass
class Hints:
    """What the user said about how to read a source, through the arguments of `ImageData`.

    Attributes:
        sites: Whether the top folders, or a client column, are sites.
        encoding: The text encoding of its tables.
        group: What tells the groups: a column's name, `folder`, `folder:DEPTH` or `none`.
        has_targets: Whether the labels come from elsewhere than its folders, or are not needed.
        rules: How strictly, and as what, the source is read. A run that goes on keeps its own.
        waived: The complaints that those rules let pass.
    """

    sites: bool = False
    encoding: str | None = None
    group: str | None = None
    has_targets: bool = False
    rules: ReadingRules = field(default_factory=ReadingRules)
    waived: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.group = self.group and self.group.strip()
        if self.group and not self.group_column:
            self.group = self.group.lower()

    @property
    def group_column(self) -> str:
        """The column that `group` names, or else an empty string."""
        is_keyword = re.fullmatch(r"none|folder(:[1-9]\d?)?", self.group or "", re.IGNORECASE)
        return "" if is_keyword else self.group or ""

    def refuse(self, complaint: str) -> None:
        """Raises a `UsageError` under strict rules, and else adds the complaint to `waived`."""
        if self.rules.is_strict:
            raise UsageError(complaint)
        self.waived.append(complaint)


class Embedded(NamedTuple):
    """An image file that lies inside a Parquet or Arrow file, with the name that it had."""

    file: str
    column: str
    row: int
    name: str | None = None

    def __str__(self) -> str:
        return f"row {self.row} of {self.file}"


class Frame(NamedTuple):
    """One of the several images in a file: a frame, a volume's slice, or a tile with its box."""

    file: str
    row: int
    box: Box | None = None

    def __str__(self) -> str:
        return f"{self.file}#{self.row + 1}"


class Indexed(NamedTuple):
    """An image that a Python sequence gives on request, as `images[row]`."""

    images: Any
    row: int

    def __str__(self) -> str:
        return f"image {self.row}"


# A path is a str, which takes a fifth of a Path's memory.
Item = str | Embedded | Frame | Indexed


# The files of each image's mask, under the image's `file_of`.
MaskFiles = Mapping[Item, Sequence[str]]


def file_of(item: Item) -> Item:
    """Returns the file of a frame, slice or tile, and any other item as it is."""
    return item.file if isinstance(item, Frame) else item


def whole_of(item: Item) -> Item:
    """Returns the file of a volume's slice or of a tile, and any other item as it is.

    Unlike `file_of`, it leaves the frames of a stack or a video apart.
    """
    is_part = isinstance(item, Frame) and bool(item.box or volumes.is_volume(item.file))
    return file_of(item) if is_part else item


def name_of(item: Item) -> str:
    """Returns what tables and messages call an image."""
    return item.name if isinstance(item, Embedded) and item.name else str(item)


@dataclass(frozen=True)
class Listing:
    """The items of one split, with a row for each in every array.

    Attributes:
        items: Where each image is.
        labels: The number of each one's class, or -1.
        groups: The number of each one's group. A held-out split never parts a group.
        sites: The number of each one's site, or -1.
        keys: The hash by which a stored split knows each.
        values: N x T findings and numbers. The labels then only stratify the splits.
    """

    items: Sequence[Item]
    labels: np.ndarray
    groups: np.ndarray | None = None
    sites: np.ndarray | None = None
    keys: np.ndarray | None = None
    values: np.ndarray | None = None

    @classmethod
    def of(cls, images: Any, labels: np.ndarray, groups: np.ndarray | None = None) -> "Listing":
        """Returns the listing of an array of images in memory."""
        return cls([Indexed(images, row) for row in range(len(labels))], labels, groups)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Listing":
        """Returns the listing of these rows, in this order."""
        optional = self.groups, self.sites, self.keys, self.values
        columns = [None if column is None else column[rows] for column in optional]
        return Listing([self.items[row] for row in rows], self.labels[rows], *columns)


@dataclass(frozen=True)
class Source:
    """A data set as it is listed: the splits that it came with, and the names of things.

    Attributes:
        splits: `train`, and `val` and `test` if it has those.
        classes: The names of the classes.
        image_size: The side at which a named set is usually used.
        sites: The names of the sites.
        notes: What was assumed or left out, for the user to read.
        root: The folder that its files are under.
        tables: The spreadsheets among its files, which may have columns to predict.
        targets: The findings and numbers that are predicted, if no classes are.
        columns: The columns that are predicted, each with its kind as in `--data.targets`.
        readings: A line for each target that says how it was read.
        entries: What is known of each image, split after split. The named sets have none.
        masks: The masks that were found for its images.
        unpaired: The masks for which no image was found.
        is_for_masks: Whether its folders hold images and masks, and so stand for no classes.
    """

    splits: dict[str, Listing]
    classes: list[str] = field(default_factory=list)
    image_size: int | None = None
    sites: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    root: str = "."
    tables: list[Path] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    readings: list[str] = field(default_factory=list)
    entries: Sequence["Entry"] = ()
    masks: MaskFiles = field(default_factory=dict)
    unpaired: Sequence[str] = ()
    is_for_masks: bool = False

    def all_entries(self) -> Sequence["Entry"]:
        """Returns `entries`, or for a source without any, entries built from its splits."""
        return self.entries or [
            Entry(item, split, None if label < 0 else self.classes[label])
            for split, listing in self.splits.items()
            for item, label in zip(listing.items, listing.labels.tolist(), strict=True)
        ]

    def with_whole(self, whole: Listing) -> "Source":
        """Returns the source with its splits cut from `whole`, which lists them all in order."""
        ends = np.cumsum(list(map(len, self.splits.values())))
        parts = map(whole.take, np.split(np.arange(len(whole)), ends[:-1]))
        return replace(self, splits=dict(zip(self.splits, parts, strict=True)))


class Entry(NamedTuple):
    """One image, with all that its folders, tables and header say of it.

    Attributes:
        item: Where it is.
        split: The split that it came in.
        label: The name of its class.
        site: The name of its site.
        rows: The rows that tables have for it, the source's own first.
        folders: The folders between its split's or site's folder and its file.
        is_listed: Whether a manifest gave its path, all of whose folders are then in `folders`.
        patient: DICOM's PatientID.
        study: DICOM's StudyInstanceUID.
    """

    item: Item
    split: str = "train"
    label: str | None = None
    site: str | None = None
    rows: tuple[Row, ...] = ()
    folders: tuple[str, ...] = ()
    is_listed: bool = False
    patient: str = ""
    study: str = ""

    @property
    def is_in_class(self) -> bool:
        """Whether its label is the name of its top folder."""
        return not self.is_listed and self.folders[:1] == (self.label,)

    def with_row(self, row: Row) -> "Entry":
        return self._replace(rows=(*self.rows, row))


def with_entries(source: Source, entries: Sequence[Entry], whole: Listing) -> Source:
    """Returns the source with these entries, each in the split that it names.

    `whole` must list the same images in the same order.
    """
    rows: dict[str, list[int]] = {"train": []}
    for row, entry in enumerate(entries):
        rows.setdefault(entry.split, []).append(row)
    splits = {split: whole.take(np.array(split_rows, int)) for split, split_rows in rows.items()}
    return replace(
        source,
        splits=splits,
        entries=[entries[r] for split_rows in rows.values() for r in split_rows],
    )


def with_classes(source: Source, classes: Sequence[str] | None) -> Source:
    """Returns the source relabelled to these classes. Images of any other lose their label."""
    if classes is None or source.targets:
        return source
    # The last place maps the label -1 to itself.
    new_labels = places_of([*source.classes, None], classes)
    splits = {
        name: replace(listing, labels=new_labels[listing.labels])
        for name, listing in source.splits.items()
    }
    notes = list(source.notes)
    dropped = [source.classes[label] for label in np.flatnonzero(new_labels[:-1] < 0)]
    if classes and dropped:
        notes.append(f"Images of {listed(dropped)} have no label: they are not in --data.classes.")
    return replace(source, splits=splits, classes=list(classes), notes=notes)


def name_key(name: str) -> str:
    """Returns a key that all spellings of a name share.

    They may differ in letter case, in width, in the encoding of accents or in a last dot. A single
    letter keeps its case: in an alphabet, A and a are two classes.
    """
    composed = unicodedata.normalize("NFC", name.strip())
    if len(composed) == 1:
        is_wide = unicodedata.east_asian_width(composed) == "F"
        return unicodedata.normalize("NFKC", composed) if is_wide else composed
    return unicodedata.normalize("NFKC", composed).casefold().rstrip(".\0")


def class_key(name: str) -> str:
    """Returns a `name_key` that 1 and 01 also share, as a spreadsheet turns one into the other."""
    return re.sub(r"^0+(?=[0-9]+$)", "", name_key(name))


def in_order(names: Iterable[str], key_of: Callable[[str], str] = name_key) -> list[str]:
    """Returns one spelling of each name, sorted so that class2 comes before class10."""

    def natural(key: str) -> tuple[list[Any], str]:
        parts = re.split(r"([0-9]{1,18})", key)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], key

    spellings = {key_of(name): name for name in sorted(names)}
    return [spellings[key] for key in sorted(spellings, key=natural)]


def places_of(
    names: Sequence[str | None], among: Sequence[str], key_of: Callable[[str], str] = class_key
) -> np.ndarray:
    """Returns the position of each name in `among`, in whichever spelling, or else -1."""
    position = {key_of(name): place for place, name in enumerate(among)}
    position_by_spelling = {
        name: position.get(key_of(name), -1) for name in set(names) if name is not None
    }
    return np.array(
        [-1 if name is None else position_by_spelling[name] for name in names], np.int64
    )
