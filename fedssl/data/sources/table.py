"""Rows of images with a label, a client and a split. Every source that has rows gives them here."""

import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedssl.data.images import UNLABELLED
from fedssl.data.sources.columns import as_label, as_name, as_site, as_split, find_columns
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
    """Gathers the rows of several files or data sets, each of which may number its classes anew.

    Attributes:
        roles: Which of `image`, `label`, `client` and `split` have had a column.
    """

    def __init__(self, hints: Hints) -> None:
        self.hints = hints
        self.entries: list[Entry] = []
        self.notes: list[str] = []
        self.roles: set[str] = set()
        self._numberings: dict[tuple[str, ...], int] = {(): 0}
        self._numbering_of: list[int] = []
        self._files: dict[str, Entry] = {}
        self._blanks: set[str] = set()
        self._unused: dict[str, None] = {}
        self._names_in = functools.cache(_names_in)
        self._below = functools.cache(_images_below)

    def numbering(self, class_names: Sequence[object]) -> int:
        """What `add` takes, for rows whose labels are positions among these names."""
        return self._numberings.setdefault(tuple(map(str, class_names)), len(self._numberings))

    def use_columns(
        self, header: Sequence[str], kinds: Mapping[str, str] | None = None
    ) -> dict[str, int]:
        """The position of each role's column."""
        columns = find_columns(header, kinds, self.hints.group)
        self.roles |= set(columns)
        self._unused |= {n: None for at, n in enumerate(header) if n and at not in columns.values()}
        return columns

    def add(
        self,
        item: Item,
        cells: Mapping[str, object],
        place: object,
        split: str = "train",
        numbering: int = 0,
    ) -> None:
        """`split` is that of a row which names none itself."""
        split = as_split(cells.get("split"), place, split)
        label, site = as_label(cells.get("label")), as_site(cells.get("client"))
        if label is None and (blank := as_name(cells.get("label"))):
            self._blanks.add(blank)
        if split == "unlabelled":
            split, label = "train", None
        group = (name := as_site(cells.get("group"))) and class_key(name)
        # With the split, as a table's folders may be mere shards that all splits share.
        parts = Path(item).parts[:-1] if isinstance(item, str) else ()
        folders = (split, *(part for part in parts if part != label)) if parts else ()
        entry = Entry(item, split, label, site, group, folders=folders)
        if isinstance(item, str) and (first := self._files.setdefault(item, entry)) is not entry:
            if first != entry:
                raise UsageError(f"{place} lists {item} again, with other values: keep one line")
            return
        self.entries.append(entry)
        self._numbering_of.append(numbering)

    def locate(self, cell: str, folder: Path) -> str | None:
        """The file that a cell names. Windows and Macs ignore letter case, so it may be wrong."""
        file = folder / os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111
        if os.path.isfile(file):  # noqa: PTH113 - Path raises on a name that is too long
            return str(file)
        found = Path()
        for part in file.parts:
            names = self._names_in(found)
            found /= names.get(part) or names.get(name_key(part).lower(), part)
        if os.path.isfile(found):  # noqa: PTH113
            return str(found)
        files = self._below(folder).get(class_key(cell), [])
        if len(files) > 1:
            raise UsageError(f"{cell} may be {files[0]} or {files[1]}: give its path")
        return files[0] if files else None

    def source(self, title: object) -> Source:
        entries, classes = self.matched()
        source = tabulate(entries, self.hints, classes)
        if classes is None and (split := _counted_apart(source)):
            self.notes.append(
                f"The {split} labels are bare numbers that stop before training's do. They are "
                "matched by number: if each split counts its own classes, give names."
            )
        source.notes.extend(self.notices(title))
        return source

    def notices(self, title: object) -> list[str]:
        notes = list(self.notes)
        if self._blanks:
            notes.append(
                f"The labels {listed(sorted(self._blanks))} count as none: rename any that is a "
                "class."
            )
        if any(entry.label and entry.label.lower() == "none" for entry in self.entries):
            notes.append(
                "The label None counts as a class: empty those cells if it means no label."
            )
        if self._unused and not self.hints.has_targets:
            notes.append(
                f"{title} has columns that are not used: {listed([*map(repr, self._unused)], 20)}. "
                "To predict some, name them in --data.targets."
            )
        return notes

    def matched(self) -> tuple[list[Entry], list[str] | None]:
        """The entries, and the classes that their labels number, if the source names any."""
        labels: dict[int, set[str]] = defaultdict(set)
        pairs = list(zip(self.entries, self._numbering_of, strict=True))
        for entry, numbering in sorted(pairs, key=lambda pair: pair[0].split != "train"):
            labels[numbering].update([entry.label] if entry.label else [])
        declared = self._declared(labels)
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
        written = {(n, label) for n, own in labels.items() if n not in declared for label in own}
        for name in in_order((label for _, label in written), class_key):
            position(name)
        positions |= {(numbering, label): position(label) for numbering, label in written}
        entries = [e._replace(label=positions.get((n, e.label or ""))) for e, n in pairs]
        return entries, [name for _, name in classes.values()]

    def _declared(self, labels: Mapping[int, set[str]]) -> dict[int, tuple[str, ...]]:
        """The names of each numbering that fits its labels; training's come first."""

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


def _counted_apart(source: Source) -> str | None:
    """A split whose labels are 0, 1, ... and fewer than the classes."""
    if source.classes != list(map(str, range(len(source.classes)))):
        return None
    for split, listing in source.splits.items():
        own = set(listing.labels.tolist()) - {UNLABELLED}
        if split != "train" and own and max(own) + 1 == len(own) < len(source.classes):
            return split
    return None


def _names_in(folder: Path) -> dict[str, str]:
    """Each name under itself, and under its caseless form."""
    names = [path.name for path in folder.glob("*")]
    return {name_key(name).lower(): name for name in names} | {name: name for name in names}


def _images_below(folder: Path) -> dict[str, list[str]]:
    """By their names, with and without the suffix, for a table that has only those."""
    found = defaultdict(list)
    for file in itertools.islice(each_image(Tree(folder)), _MOST_SEARCHED):
        for name in {Path(file).name, Path(file).stem}:
            found[class_key(name)].append(file)
    return found
