"""A CSV or JSON Lines file that lists images, as a spreadsheet or a script saves it."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedssl.data.sources.columns import as_name, find_columns
from fedssl.data.sources.listing import Hints, Source
from fedssl.data.sources.table import Table
from fedssl.errors import UsageError

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")

_MAX_MIB = 512
_LINES_ABOVE_HEADER = 50
_SAVE_AS_UTF_8 = "save it in UTF-8 or set --data.encoding"
_HUGGING_FACE_CELL = r"""\{'bytes': None, 'path': ['"](.*)['"]\}"""  # from Dataset.to_csv

Rows = Iterator[tuple[str, dict[str, str]]]
Sheet = tuple[list[str], Iterator[tuple[str, list[str]]]]


def read_manifest(path: Path, hints: Hints) -> Source:
    """Relative paths start from the manifest's folder."""
    add_manifest(table := Table(hints), path)
    # Sorting a sheet must not change which images are held out.
    table.entries.sort(key=lambda entry: str(entry.item))
    return replace(table.source(path), tables=[path])


def add_manifest(table: Table, path: Path) -> None:
    text = _read_text(path, table.hints.encoding, table.notes)
    rows = _json_rows if path.suffix.lower() == ".jsonl" else _csv_rows
    for place, cells in rows(text, path, table):
        name = file_named(cells.get("image"), place)
        if (file := table.locate(name, path.parent)) is None:
            raise UsageError(
                f"{place} names {name!r}, which is no file: give paths from "
                f"{path.parent.resolve()} or absolute ones, and {_SAVE_AS_UTF_8}"
            )
        table.add(file, cells, place)


def file_named(cell: str | None, place: str) -> str:
    if not cell:
        raise UsageError(f"{place} has no path: fill it in, or remove the line")
    stored = re.fullmatch(_HUGGING_FACE_CELL, cell)
    return stored[1].replace("\\\\", "/") if stored else cell


def _read_text(path: Path, encoding: str | None, notes: list[str]) -> str:
    from ftfy import guess_bytes

    if path.stat().st_size > _MAX_MIB * 2**20:
        raise UsageError(f"{path} is over the limit of {_MAX_MIB} MiB: list fewer images")
    try:
        content = path.read_bytes()
        text, found = (content.decode(encoding), encoding) if encoding else guess_bytes(content)
    except LookupError as error:
        raise UsageError(
            f"--data.encoding {encoding} is no text encoding: give one such as shift_jis or cp1251"
        ) from error
    except (UnicodeError, OSError) as error:
        raise UsageError(f"cannot read {path} ({error}): {_SAVE_AS_UTF_8}") from error
    if not encoding and not found.startswith("utf"):
        notes.append(
            f"{path} is not Unicode, and is read as {found.removeprefix('sloppy-')}. If its names "
            "look wrong, set --data.encoding."
        )
    return text.removeprefix("\ufeff")


def read_sheet(path: Path, encoding: str | None, notes: list[str]) -> Sheet:
    """Its header, and each line that has anything: where it is, and a cell for each column."""
    if not path.is_file():
        raise UsageError(f"{path} is no file: check --data.labels")
    text = _read_text(path, encoding, notes)
    if path.suffix.lower() != ".jsonl":
        return _sheet(text, path)
    objects = list(_objects(text, path))
    header = list({name: None for _, own in objects for name in own})
    cells = ((place, [_as_cell(own.get(name)) for name in header]) for place, own in objects)
    return header, cells


def _as_cell(value: object) -> str:
    return "|".join(map(str, value)) or "none" if isinstance(value, list) else as_name(value) or ""


def _sheet(text: str, path: Path) -> Sheet:
    skipped, delimiter, header = _find_header(text, path)

    def lines() -> Iterator[tuple[str, list[str]]]:
        rest = itertools.islice(io.StringIO(text, newline=""), skipped, None)
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row] + [""] * (len(header) - len(row))
                if not any(cells) or row == header or row[0].startswith("# "):
                    continue
                place = f"line {skipped + reader.line_num} of {path}"
                if any(cells[len(header) :]):
                    raise UsageError(
                        f"{place} has more cells than the header: quote any with {delimiter!r}"
                    )
                yield place, cells
        except csv.Error as error:
            raise UsageError(f"{path} is not valid CSV ({error}): check its quotes") from error

    return header, lines()


def _csv_rows(text: str, path: Path, table: Table) -> Rows:
    header, lines = _sheet(text, path)
    columns = table.use_columns(header)
    rows = ((place, {role: row[at] for role, at in columns.items()}) for place, row in lines)
    return ((place, cells) for place, cells in rows if any(cells.values()))


def _objects(text: str, path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if line.strip():
            place = f"line {number} of {path}"
            try:
                yield place, dict(json.loads(line).items())
            except (ValueError, AttributeError) as error:
                raise UsageError(f'{place} is no JSON object: write {{"path": ...}}') from error


def _json_rows(text: str, path: Path, table: Table) -> Rows:
    for place, own in _objects(text, path):
        header, values = list(own), list(own.values())
        columns = table.use_columns(header)
        cells = {role: values[at] for role, at in columns.items() if values[at] is not None}
        if isinstance(cells.get("image"), dict):  # as Dataset.to_json writes an image
            cells["image"] = cells["image"].get("path") or ""
        if nested := [role for role, cell in cells.items() if isinstance(cell, list | dict)]:
            raise UsageError(f"{place} has a list as its {nested[0]}: give it a single value")
        yield place, {role: str(cell) for role, cell in cells.items()}


def _find_header(text: str, path: Path) -> tuple[int, str, list[str]]:
    """The number of lines up to its end, the delimiter, and its cells."""
    lines = itertools.islice(io.StringIO(text, newline=""), _LINES_ABOVE_HEADER)
    candidates = []
    for number, line in enumerate(lines, start=1):
        for delimiter in ",;\t|":
            start = line[: csv.field_size_limit()].replace("\0", "")
            cells = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])
            if "image" in (columns := find_columns(cells)):
                candidates.append(((len(columns), len(cells)), (number, delimiter, cells)))
    if not candidates:
        raise UsageError(
            f"{path} has no header with a path column: start it with a line such as "
            f"path,label,client,split, and {_SAVE_AS_UTF_8}"
        )
    return max(candidates, key=lambda candidate: candidate[0])[1]
