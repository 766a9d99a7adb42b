"""Gathers rows of images, each with its label, client and split, into a `Source`.

Manifests, Parquet files and torch data sets all add their rows here. A numbering is the list of
class names by which one file or data set counts its labels from 0.
"""

import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedssl.data.images import UNLABELLED
from fedssl.data.sources.cells import as_name, as_site, as_split, gaps_among_classes
from fedssl.data.sources.columns import Header, Row
from fedssl.data.sources.exports import as_uploaded, paths_behind
from fedssl.data.sources.listing import (
    Entry,
    Hints,
    Item,
    Source,
    class_key,
    in_order,
    name_key,
    split_named_in,
)
from fedssl.data.sources.tabulating import tabulate
from fedssl.data.sources.walking import Tree, each_image
from fedssl.errors import UsageError
from fedssl.runtime.text import listed

_MOST_SEARCHED = 2_000_000


class Table:
    """The rows of several files or data sets, each of which may have its own numbering.

    Attributes:
        entries: One for each image so far.
        notes: What the user should know of how they were read.
    """

    def __init__(self, hints: Hints) -> None:
        self.hints = hints
        self.entries: list[Entry] = []
        self.notes: list[str] = []
        self._numberings: dict[tuple[str, ...], int] = {(): 0}
        self._numbering_of: list[int] = []
        self._headers: set[Header] = set()
        self._entry_of_file: dict[str, int] = {}
        self._gap_labels: set[str] = set()
        self._names_in = functools.cache(_names_in)
        self._images_below = functools.cache(_images_below)

    def numbering(self, class_names: Sequence[object]) -> int:
        """Registers a list of class names, and returns its id, to pass to `add` as `numbering`."""
        return self._numberings.setdefault(tuple(map(str, class_names)), len(self._numberings))

    @property
    def roles(self) -> set[str]:
        """Which of `image`, `label`, `client` and `split` any row had a column for."""
        return {role for header in self._headers for role in header.roles}

    def add(self, item: Item, row: Row, split: str = "train", numbering: int = 0) -> None:
        """Adds an image with its row. A file that is listed again must have the same values.

        Args:
            split: That of a row which names none itself.
            numbering: From `numbering`, or 0 if the row's label is a name.
        """
        self._headers.add(row.header)
        split = as_split(row.of_role("split"), row.place, split)
        if split == "unlabelled":
            at = row.header.roles.get("label")
            split = "train"
            row = row._replace(cells=["" if k == at else cell for k, cell in enumerate(row.cells)])
        label, site = as_name(row.of_role("label")), as_site(row.of_role("client"))
        folders = Path(item).parts[:-1] if isinstance(item, str) else ()
        entry = Entry(item, split, label, site, (row,), folders, is_listed=True)
        if isinstance(item, str):
            at = self._entry_of_file.setdefault(item, len(self.entries))
            if at < len(self.entries):
                if (first := self.entries[at])._replace(rows=entry.rows) != entry:
                    raise UsageError(
                        f"{row.place} lists {item} again, with other values: keep one line"
                    )
                self.entries[at] = first.with_row(row)
                return
        self.entries.append(entry)
        self._numbering_of.append(numbering)

    def locate(self, cell: str, folder: Path) -> str | None:
        """Returns the file that a cell names, by its path or by a labelling tool's address."""
        files = (self._locate(path, folder) for path in paths_behind(cell) or [cell])
        return next(filter(None, files), None)

    def _locate(self, cell: str, folder: Path) -> str | None:
        """Returns the file at a path from this folder, or else the one below it of that name."""
        file = folder / os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111
        if os.path.isfile(file):  # noqa: PTH113 - Path raises on a name that is too long
            return str(file)
        # Windows and Macs ignore letter case, so a table from there may have it wrong.
        respelled = Path()
        for part in file.parts:
            names = self._names_in(respelled)
            respelled /= names.get(part) or names.get(name_key(part).lower(), part)
        if os.path.isfile(respelled):  # noqa: PTH113
            return str(respelled)
        *above, name = cell.replace("\\", "/").split("/")
        of_that_name = self._images_below(folder).get(class_key(name), [])
        files = [f for f in of_that_name if list(Path(f).parts[-1 - len(above) : -1]) == above]
        if len(files) > 1:
            raise UsageError(f"{cell} may be {files[0]} or {files[1]}: give its path")
        return files[0] if files else None

    def source(self) -> Source:
        """Returns the source of all the rows so far."""
        entries, classes = self.with_common_classes()
        source = tabulate(entries, classes)
        if classes is None and (split := _split_with_fewer_numbers(source)):
            self.notes.append(
                f"The {split} labels are bare numbers that stop before training's do. They are "
                "matched by number: if each split counts its own classes, give names."
            )
        source.notes.extend(self.notices())
        return source

    def notices(self) -> list[str]:
        """Returns the `notes`, and what the user should know of labels that may be gaps."""
        notes = list(self.notes)
        if self._gap_labels:
            notes.append(
                f"The labels {listed(sorted(self._gap_labels))} count as none: rename any that is "
                "a class."
            )
        if any(entry.label and entry.label.lower() == "none" for entry in self.entries):
            notes.append(
                "The label None counts as a class: empty those cells if it means no label."
            )
        return notes

    def with_common_classes(self) -> tuple[list[Entry], list[str] | None]:
        """Returns the entries, and the names of the classes if any numbering gives names.

        Each entry's label is then the position of its class among those, as text. Classes of
        different numberings are matched by their names.
        """
        labels_by_numbering: dict[int, set[str]] = defaultdict(set)
        self._drop_gaps()
        pairs = list(zip(self.entries, self._numbering_of, strict=True))
        for entry, numbering in sorted(pairs, key=lambda pair: pair[0].split != "train"):
            labels_by_numbering[numbering].update([entry.label] if entry.label else [])
        declared = self._declared(labels_by_numbering)
        if not declared:
            return self.entries, None
        # Two of a set's classes may share a name, as two of ImageNet's do.
        classes: dict[tuple[str, int], tuple[str, str]] = {}

        def position(name: str, repeat: int = 0) -> str:
            return classes.setdefault((class_key(name), repeat), (str(len(classes)), name))[0]

        positions = {}
        for numbering, names in declared.items():
            seen = Counter[str]()
            for number, name in enumerate(names):
                if split_named_in(name) != "unlabelled":
                    positions[numbering, str(number)] = position(name, seen[class_key(name)])
                    seen[class_key(name)] += 1
        labels_as_names = {
            (n, label)
            for n, labels_of_one in labels_by_numbering.items()
            if n not in declared
            for label in labels_of_one
        }
        for name in in_order((label for _, label in labels_as_names), class_key):
            position(name)
        positions |= {(numbering, label): position(label) for numbering, label in labels_as_names}
        entries = [e._replace(label=positions.get((n, e.label or ""))) for e, n in pairs]
        return entries, [name for _, name in classes.values()]

    def _drop_gaps(self) -> None:
        """Sets the labels that mean a missing value to None, judging `-` and `-1` by all labels."""
        names = {entry.label for entry in self.entries if entry.label}
        is_typed_in = all(header.delimiter is not None for header in self._headers)
        self._gap_labels |= gaps_among_classes(names, may_be_signed=is_typed_in)
        self.entries = [
            entry._replace(label=None) if entry.label in self._gap_labels else entry
            for entry in self.entries
        ]

    def _declared(self, labels: Mapping[int, set[str]]) -> dict[int, tuple[str, ...]]:
        """Returns the class names of each numbering whose labels are all valid indices into them.

        `labels` has the distinct labels of each numbering, by its id, with training's first.
        """

        def fits(numbering: int, names: Sequence[str]) -> bool:
            return bool(names) and labels.get(numbering, set()) <= set(map(str, range(len(names))))

        given = list(self._numberings)
        declared = {n: given[n] for n in labels if fits(n, given[n])}
        for n in labels:
            if given[n] and n not in declared and not labels[n] <= set(given[n]):
                self.notes.append(
                    f"The class names {listed(list(given[n]))} are not used, as they do not cover "
                    f"the labels {listed(in_order(labels[n])[::-1])}."
                )
        first = next(iter(declared.values()), ())
        if labels.get(0) and fits(0, first):
            declared[0] = first
            self.notes.append(
                f"Labels that come without class names are taken to number {listed(list(first))}."
            )
        return declared


def _split_with_fewer_numbers(source: Source) -> str | None:
    """Returns a held-out split whose bare labels 0, 1, ... stop before training's do, if any.

    Such a split may have counted its own classes.
    """
    if source.classes != list(map(str, range(len(source.classes)))):
        return None
    for split, listing in source.splits.items():
        labels = set(listing.labels.tolist()) - {UNLABELLED}
        if split != "train" and labels and max(labels) + 1 == len(labels) < len(source.classes):
            return split
    return None


def _names_in(folder: Path) -> dict[str, str]:
    """Returns the names in a folder, each under itself and under its form without letter case."""
    names = [path.name for path in folder.glob("*")]
    return {name_key(name).lower(): name for name in names} | {name: name for name in names}


def _images_below(folder: Path) -> dict[str, list[str]]:
    """Returns the images below a folder, by their names with and without the suffix.

    That serves a table which has only those names.
    """
    files_by_name: dict[str, list[str]] = defaultdict(list)
    for file in itertools.islice(each_image(Tree(folder)), _MOST_SEARCHED):
        for name in {Path(file).name, Path(file).stem, as_uploaded(Path(file).name)}:
            if file not in files_by_name[class_key(name)][-1:]:
                files_by_name[class_key(name)].append(file)
    return files_by_name
