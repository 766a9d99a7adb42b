"""Attaches the rows of tables of labels to a source's images, by the file that each row names."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedssl.data.sources.cells import as_name
from fedssl.data.sources.columns import Header
from fedssl.data.sources.exports import as_uploaded, paths_behind
from fedssl.data.sources.listing import Hints, Item, Source, class_key, name_key, name_of
from fedssl.data.sources.sheets import file_named_in, read_sheet
from fedssl.errors import UsageError
from fedssl.runtime.text import listed


class _Match(NamedTuple):
    """How well an image's path fits a table's cell. A greater one fits better.

    Attributes:
        is_exact: Whether it is in the very folder that the cell names.
        shared_folders: How many of the cell's folders it has, counted from the file upwards.
        is_below_table: Whether it lies somewhere below the table's own folder.
    """

    is_exact: bool
    shared_folders: int
    is_below_table: bool


class ImageFinder:
    """Finds the images that a table's cell names, by path, end of a path, file name or folder."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.items, self._by_name, self._by_upload = items, defaultdict(list), defaultdict(list)
        self._by_folder: dict[str, list[int]] = defaultdict(list)
        for row, item in enumerate(items):
            for folder in _parts(name_of(item))[-3:-1]:
                self._by_folder[class_key(folder)].append(row)
            name = _parts(name_of(item))[-1]
            file = name.partition("#")[0]
            stems = (spelling.rpartition(".")[0] for spelling in (name, file.removesuffix(".gz")))
            for key in {name, file, *map(class_key, stems)}:
                self._by_name[key].append(row)
            if (uploaded := as_uploaded(name)) != name:
                self._by_upload[uploaded].append(row)

    def rows(self, cell: str, folder: Path, place: object) -> list[int]:
        """Returns the positions of the images that a cell names, and refuses an unclear cell.

        There are several for a file of frames or a folder, and none if the file is another site's.

        Args:
            cell: A path, a name or a labelling tool's address.
            folder: The table's folder, from which a relative path starts.
            place: What messages call the row.
        """
        for path in paths_behind(cell) or [cell]:
            if (matches := self._matches(path, folder)) is not None:
                break
        else:
            return self._in_folder(cell, place)
        if len(files := {name_of(self.items[row]).partition("#")[0] for row in matches}) > 1:
            first, second, *_ = sorted(files)
            raise UsageError(
                f"{place} names {cell!r}, which may be {first} or {second}: give its path"
            )
        return matches

    def _in_folder(self, cell: str, place: object) -> list[int]:
        """Returns the images in the one folder, such as a patient's, whose path ends like this."""
        *above, name = _parts(cell.rstrip("/\\"))
        rows_by_folder: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for row in self._by_folder.get(key := class_key(as_name(name) or ""), []):
            folders = _absolute_parts(name_of(self.items[row]))[:-1]
            depth = len(folders) - 1 - (class_key(folders[-1]) != key)
            if folders[depth - len(above) : depth] == above:
                rows_by_folder[tuple(folders[: depth + 1])].append(row)
        if not rows_by_folder:
            raise UsageError(f"{place} names {cell!r}, which is no image of the source: correct it")
        if len(rows_by_folder) > 1:
            first, second, *_ = ("/".join(folder) for folder in sorted(rows_by_folder))
            raise UsageError(
                f"{place} names {cell!r}, which may be {first} or {second}: give its path"
            )
        return next(iter(rows_by_folder.values()))

    def _matches(self, path: str, folder: Path) -> list[int] | None:
        """Returns the images whose paths end most like this one, or None if there are none.

        The list is empty if the path names a file that exists, but is none of these images.
        """
        *wanted_folders, name = _parts(path)
        exact_folders = [_absolute_parts(each)[:-1] for each in (folder / path, path)]
        table_folders = _absolute_parts(folder)
        candidates = self._by_name.get(name) or self._by_upload.get(name)
        rows_by_match: dict[_Match, list[int]] = defaultdict(list)
        for row in candidates or self._by_name.get(class_key(as_name(name) or ""), []):
            folders = _absolute_parts(name_of(self.items[row]))[:-1]
            from_the_end = zip(folders[::-1], wanted_folders[::-1], strict=False)
            differing = (depth for depth, (a, b) in enumerate(from_the_end) if a != b)
            match = _Match(
                is_exact=folders in exact_folders,
                shared_folders=next(differing, len(wanted_folders)),
                is_below_table=folders[: len(table_folders)] == table_folders,
            )
            rows_by_match[match].append(row)
        best, rows = max(rows_by_match.items(), default=(_Match(False, 0, False), []))
        if best.is_exact:
            return rows
        if any(os.path.isfile(each) for each in (folder / path, path)):  # noqa: PTH113
            return []
        is_in_other_folder = bool(wanted_folders) and not best.shared_folders
        return None if not rows or is_in_other_folder else rows


def with_tables(
    source: Source, tables: Sequence[Path], wanted: Sequence[str], hints: Hints
) -> tuple[Source, list[Header]]:
    """Returns the source with each table row attached to its image, and the tables' headers.

    Tables that lie among the source's images are read too, before `tables`, if they have one of the
    `wanted` columns.
    """
    notes, headers = list(source.notes), list[Header]()
    given = {table.resolve() for table in tables}
    beside = [path for path in source.tables if path.resolve() not in given]
    used = [path for path in beside if wanted and _has_any(path, wanted, hints)]
    if unused := [str(path) for path in beside if path not in used]:
        notes.append(
            f"The tables {listed(unused)} are not used: name their columns in --data.targets, or "
            "give one as --data.labels or as the source."
        )
    if not used and not tables:
        return replace(source, notes=notes), headers
    entries = list(source.all_entries())
    finder = ImageFinder([entry.item for entry in entries])
    for path in [*used, *tables]:
        header, rows = read_sheet(path, hints.encoding, notes)
        headers.append(header)
        for row in rows:
            for image in finder.rows(file_named_in(row), path.parent, row.place):
                entries[image] = entries[image].with_row(row)
    return replace(source, entries=entries, notes=notes), headers


def columns_beside(source: Source, hints: Hints) -> list[str]:
    """Returns the columns that could be predicted, of the tables among the source's images."""
    headers = (_header(path, hints) for path in source.tables)
    return [name for header in headers if header for name in header.offered]


def _has_any(path: Path, columns: Sequence[str], hints: Hints) -> bool:
    header = _header(path, hints)
    return header is not None and any(header.position(name) is not None for name in columns)


def _header(path: Path, hints: Hints) -> Header | None:
    """Returns a table's header, or None for a file that lists no images."""
    try:
        return read_sheet(path, hints.encoding, [])[0]
    except UsageError:
        return None


def _absolute_parts(path: str | Path) -> list[str]:
    return _parts(os.path.abspath(path))  # noqa: PTH100 - links must stay as they are


def _parts(path: str) -> list[str]:
    """Returns the names in a path with either kind of slash, in a form without letter case."""
    return [name_key(part).lower() for part in re.split(r"[/\\]+", path) if part != "."] or [""]
