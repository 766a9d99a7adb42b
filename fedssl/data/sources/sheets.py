"""Reads tables in files, as a spreadsheet, a script or a labelling tool saves them.

Such a table is called a sheet here. It may be CSV with any usual delimiter, JSON, JSON Lines, an
Excel workbook or CVAT's XML. A "place" is what a message calls a row, such as its line.
"""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fedssl.data.sources import exports
from fedssl.data.sources.cells import StoredNumber, as_text, unpacked
from fedssl.data.sources.columns import Header, Row, find_columns
from fedssl.errors import UsageError
from fedssl.runtime.text import from_spreadsheet

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json", ".xlsx", ".xlsm", ".xml")
OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
SAVE_AS_UTF_8 = "save it in UTF-8 or set --data.encoding"
LINES_ABOVE_HEADER = 50

_MAX_MIB = 512
_MOST_KEYS = 5000
_HUGGING_FACE_CELL = r"""\{'bytes': None, 'path': ['"](.*)['"]\}"""  # from Dataset.to_csv

Sheet = tuple[Header, Iterator[Row]]
# Rows with their places: as lists of cells, and as dictionaries by column.
Lines = Iterable[tuple[str, Sequence[str]]]
Records = Iterable[tuple[str, dict[str, Any]]]


def read_sheet(path: Path, encoding: str | None, notes: list[str]) -> Sheet:
    """Returns a table's header and its rows that hold anything. It may add to `notes`."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise UsageError(f"{path} is no file: check --data.labels")
    if suffix in OTHER_SPREADSHEETS:
        raise UsageError(f"{path} is a kind of spreadsheet that is not read: save it as .xlsx")
    if path.stat().st_size > _MAX_MIB * 2**20:
        raise UsageError(f"{path} is over the limit of {_MAX_MIB} MiB: list fewer images")
    if suffix in (".xlsx", ".xlsm"):
        from fedssl.data.sources.workbooks import read_workbook  # openpyxl is slow to import

        return read_workbook(path)
    if suffix == ".xml":
        return _from_records(exports.cvat_records(path), path)
    text = _read_text(path, encoding, notes)
    if suffix == ".jsonl":
        return _from_records(_json_lines(text, path), path)
    if suffix == ".json":
        return _from_records(_json_list(text, path), path)
    sheet = _from_csv(text, path)
    return exports.with_roboflow_labels(*sheet) if path.name == exports.ROBOFLOW_TABLE else sheet


def file_named_in(row: Row) -> str:
    """Returns the path in a row's image column, and refuses a row without one."""
    if not (cell := row.of_role("image")):
        raise UsageError(f"{row.place} has no path: fill it in, or remove the line")
    stored = re.fullmatch(_HUGGING_FACE_CELL, cell)
    return stored[1].replace("\\\\", "/") if stored else cell


def likeness_to_header(cells: Sequence[str]) -> tuple[int, int] | None:
    """Returns how much a line looks like the header, or None if it names no column of images.

    The result is (number of recognised columns, number of cells), and the highest wins.
    """
    columns = find_columns(cells)
    return (len(columns), len(cells)) if "image" in columns else None


def typed_rows(header: Header, lines: Lines) -> Iterator[Row]:
    """Yields a `Row` for each line of cells, skipping empty lines, comments and repeated headers.

    Short lines are padded, and a line with more cells than the header is refused.
    """
    width = len(header.names)
    for place, line in lines:
        cells = [
            cell if isinstance(cell, StoredNumber) else unpacked(from_spreadsheet(cell.strip()))
            for cell in line
        ]
        cells += [""] * (width - len(cells))
        if not any(cells) or cells == header.names or cells[0].startswith("# "):
            continue
        if any(cells[width:]):
            raise UsageError(
                f"{place} has more cells than the header: quote any with {header.delimiter!r}"
            )
        yield Row(place, header, cells)


def _read_text(path: Path, encoding: str | None, notes: list[str]) -> str:
    """Returns a file's text. It notes an encoding that was guessed and is not Unicode."""
    from ftfy import guess_bytes

    try:
        content = path.read_bytes()
        text, used_encoding = (
            (content.decode(encoding), encoding) if encoding else guess_bytes(content)
        )
    except LookupError as error:
        raise UsageError(
            f"--data.encoding {encoding} is no text encoding: give one such as shift_jis or cp1251"
        ) from error
    except (UnicodeError, OSError) as error:
        raise UsageError(f"cannot read {path} ({error}): {SAVE_AS_UTF_8}") from error
    if not encoding and not used_encoding.startswith("utf"):
        notes.append(
            f"{path} is not Unicode, and is read as {used_encoding.removeprefix('sloppy-')}. "
            "If its names look wrong, set --data.encoding."
        )
    return text.removeprefix("\ufeff")


def _from_csv(text: str, path: Path) -> Sheet:
    skipped, delimiter, names = _find_header(text, path)

    def lines() -> Lines:
        rest = itertools.islice(io.StringIO(text, newline=""), skipped, None)
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
        try:
            for line in reader:
                yield f"line {skipped + reader.line_num} of {path}", line
        except csv.Error as error:
            raise UsageError(f"{path} is not valid CSV ({error}): check its quotes") from error

    header = Header(list(map(from_spreadsheet, names)), path, delimiter)
    return header, typed_rows(header, lines())


def _find_header(text: str, path: Path) -> tuple[int, str, list[str]]:
    """Returns the number of lines up to the header's end, the delimiter, and the header's cells."""
    lines = itertools.islice(io.StringIO(text, newline=""), LINES_ABOVE_HEADER)
    candidates = []
    for number, line in enumerate(lines, start=1):
        for delimiter in ",;\t|":
            start = line[: csv.field_size_limit()].replace("\0", "")
            cells = next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])
            if likeness := likeness_to_header(cells):
                candidates.append((likeness, (number, delimiter, cells)))
    if not candidates:
        raise UsageError(
            f"{path} has no header with a path column: start it with a line such as "
            f"path,label,client,split, and {SAVE_AS_UTF_8}"
        )
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _json_lines(text: str, path: Path) -> Records:
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if line.strip():
            place = f"line {number} of {path}"
            yield place, _as_record(_parsed(line, place), place)


def _json_list(text: str, path: Path) -> Records:
    """Yields the records of a JSON list, or of JSON Lines in a file that is named .json."""
    if not text.lstrip().startswith("["):  # as Dataset.to_json writes, whatever the suffix
        if re.match(r"\s*\{.*\}\s*\n\s*\{", text):
            yield from _json_lines(text, path)
            return
        raise UsageError(
            f'{path} is no list of images: write [{{"path": ..., "label": ...}}, ...]. COCO\'s '
            "boxes and outlines are not supported"
        )
    for number, value in enumerate(_parsed(text, path), start=1):
        place = f"entry {number} of {path}"
        for record in exports.label_studio_records(_as_record(value, place), place):
            yield place, record


def _parsed(text: str, place: object) -> Any:
    try:
        return json.loads(text)
    except RecursionError as error:
        raise UsageError(f"{place} is nested too deeply: give each image a flat object") from error
    except ValueError as error:
        raise UsageError(f'{place} is no JSON object ({error}): write {{"path": ...}}') from error


def _as_record(value: object, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f'{place} is no JSON object: write {{"path": ...}}')
    return value


def _from_records(records: Records, path: Path) -> Sheet:
    """Returns the records as a sheet, with a column for each key that any of them has."""

    def text_of(value: object) -> str:
        is_image = isinstance(value, dict) and "path" in value  # as Dataset.to_json writes one
        return as_text(value["path"] if is_image and isinstance(value, dict) else value)

    records = list(records)
    if len(names := list({name: None for _, record in records for name in record})) > _MOST_KEYS:
        raise UsageError(f"{path} has over {_MOST_KEYS} keys: give all images the same few")
    header = Header(names, path)
    rows = (
        Row(place, header, [text_of(record.get(n)) for n in names]) for place, record in records
    )
    return header, rows
