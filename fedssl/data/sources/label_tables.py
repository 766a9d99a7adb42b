"""Tables of labels that are laid over a source, and which image each of their rows means."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedssl.data.sources.columns import as_name, find_columns, plain_name
from fedssl.data.sources.listing import Embedded, Hints, Item, class_key, name_key, name_of
from fedssl.data.sources.manifest import file_named, read_sheet
from fedssl.errors import UsageError

_IMAGE, LABEL, GROUP = "\0image", "\0label", "\0group"


@dataclass(frozen=True)
class Row:
    """Its cells by their columns' plain names, and again by their roles, as under `LABEL`."""

    place: str
    cells: Mapping[str, str]


class Finder:
    """Knows images by their paths, by the ends of those, and by their names without a suffix."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.items, self._by_name = items, defaultdict(list)
        for row, item in enumerate(items):
            name = _parts(name_of(item))[-1]
            for key in {name, class_key(name.rpartition(".")[0]), name.partition("#")[0]}:
                self._by_name[key].append(row)

    def rows(self, cell: str, folder: Path, place: str) -> list[int]:
        """Several if the cell names a file of several frames, and none if it is another site's."""
        cell = re.sub(r"^'(?=[-=+@'])", "", cell)
        wanted, shared = _parts(cell), defaultdict(list)
        spellings = [_parts(os.path.abspath(path)) for path in (folder / cell, cell)]  # noqa: PTH100
        named, beside = self._by_name.get(wanted[-1]), _parts(os.path.abspath(folder))  # noqa: PTH100
        for row in named or self._by_name.get(class_key(as_name(wanted[-1]) or ""), []):
            own = _parts(os.path.abspath(name_of(self.items[row])))[:-1]  # noqa: PTH100
            pairs = zip(own[::-1], wanted[-2::-1], strict=False)
            length = next((k for k, (a, b) in enumerate(pairs) if a != b), len(wanted) - 1)
            is_exact = any(own == each[:-1] for each in spellings)
            shared[is_exact, length, own[: len(beside)] == beside].append(row)
        (is_exact, length, _), found = max(shared.items(), default=((False, 0, False), []))
        if not is_exact and any(os.path.isfile(path) for path in (folder / cell, cell)):  # noqa: PTH113
            return []
        if not found or (not is_exact and length < min(len(wanted) - 1, 1)):
            raise UsageError(f"{place} names {cell!r}, which is no image of the source: correct it")
        if len(files := {name_of(self.items[row]).partition("#")[0] for row in found}) > 1:
            first, second, *_ = sorted(files)
            raise UsageError(
                f"{place} names {cell!r}, which may be {first} or {second}: give its path"
            )
        return found


def rows_of(
    tables: Sequence[Path], items: Sequence[Item], hints: Hints, notes: list[str]
) -> tuple[list[str], list[tuple[int, Row]]]:
    """The columns that could be predicted, and each row with the place of its image."""
    finder, offered, rows = Finder(items), [], []
    for path in tables:
        header, lines = read_sheet(path, hints.encoding, notes)
        roles = find_columns(header, group=hints.group)
        columns = {plain_name(name): at for at, name in enumerate(header)}
        columns |= {f"\0{role}": at for role, at in roles.items()}
        for place, line in lines:
            row = Row(place, {name: line[at] for name, at in columns.items()})
            file = file_named(row.cells.get(_IMAGE), place)
            rows += [(image, row) for image in finder.rows(file, path.parent, place)]
        taken = {at for role, at in roles.items() if role != "label"}
        others = (name for at, name in enumerate(header) if at not in taken and name.strip())
        offered += [name for name in others if not plain_name(name).startswith("guess")]
    return list(dict.fromkeys(offered)), rows


def embedded_rows(items: Sequence[Item]) -> tuple[list[str], list[tuple[int, Row]]]:
    """The same for images that lie in a Parquet or Arrow file, from its other columns."""
    from fedssl.data.sources.parquet import plain_columns

    files = {item.file for item in items if isinstance(item, Embedded)}
    tables, rows = {file: plain_columns(Path(file)) for file in sorted(files)}, []
    for place, item in enumerate(items):
        if isinstance(item, Embedded):
            cells = {plain_name(name): own[item.row] for name, own in tables[item.file].items()}
            rows.append((place, Row(str(item), cells)))
    return list({name: None for table in tables.values() for name in table}), rows


def _parts(path: str) -> list[str]:
    return [name_key(part).lower() for part in re.split(r"[/\\]+", path) if part != "."] or [""]
