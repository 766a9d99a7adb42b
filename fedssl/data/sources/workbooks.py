"""Reads the table of images in an Excel workbook."""

import itertools
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import openpyxl

from fedssl.data.sources.cells import StoredNumber, as_text
from fedssl.data.sources.columns import Header
from fedssl.data.sources.sheets import LINES_ABOVE_HEADER, Sheet, likeness_to_header, typed_rows
from fedssl.errors import UsageError

_MAX_UNPACKED_MIB = 256
# Tables pack up to some 30 times. What packs far better is one element over and over, and the
# parser would keep an object for each.
_MOST_PACKED, _HARMLESS_MIB = 100, 4
_MOST_CELLS = 20_000_000
_MOST_ROWS = 2**20  # which is Excel's own limit


def read_workbook(path: Path) -> Sheet:
    """Reads the one visible sheet that has a column of images. Formulas give their saved values."""
    try:
        _check_unpacked_size(path)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"openpyxl\.")  # about styles and drop-downs
            with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
                sheet, header_row, names = _find_table(book, path)
                lines = list(_lines(sheet, header_row, len(names), path))
            if any("" in cells for _, cells in lines):
                _check_formulas(path, sheet.title, header_row, len(names), dict(lines))
    except UsageError:
        raise
    # The archive, its XML and the workbook each have errors of their own.
    except Exception as error:
        raise UsageError(
            f"cannot read {path} ({error}): save it again as .xlsx, without a password"
        ) from error
    header = Header(names, path, delimiter="")
    return header, typed_rows(header, lines)


def _check_unpacked_size(path: Path) -> None:
    """Refuses a workbook whose archive would fill the memory once it is unpacked."""
    with zipfile.ZipFile(path) as archive:
        parts = archive.infolist()
    if sum(part.file_size for part in parts) > _MAX_UNPACKED_MIB * 2**20:
        raise UsageError(
            f"{path} unpacks to over the limit of {_MAX_UNPACKED_MIB} MiB: save it as CSV"
        )
    overpacked = (p.file_size for p in parts if p.file_size > _MOST_PACKED * p.compress_size)
    if sum(overpacked) > _HARMLESS_MIB * 2**20:
        raise UsageError(f"{path} unpacks to over {_MOST_PACKED} times its size: save it as CSV")


def _find_table(book: Any, path: Path) -> tuple[Any, int, list[str]]:
    """Returns the sheet, the number of its header's row, and the names in that row."""
    tables = []
    for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        sheet.reset_dimensions()  # some programs state a wrong size
        candidates = []
        for number, row in enumerate(itertools.islice(sheet.rows, LINES_ABOVE_HEADER), start=1):
            names = list(map(_text_of, row))
            while names and not names[-1]:
                names.pop()
            if likeness := likeness_to_header(names):
                candidates.append((likeness, (sheet, number, names)))
        if candidates:
            tables.append(max(candidates, key=lambda candidate: candidate[0])[1])
    if not tables:
        raise UsageError(f"{path} has no header with a path column: add a row such as path, label")
    if len(tables) > 1:
        first, second = (sheet.title for sheet, _, _ in tables[:2])
        raise UsageError(
            f"{path} lists images in the sheets {first!r} and {second!r}: join them, or hide one"
        )
    return tables[0]


def _lines(sheet: Any, header_row: int, width: int, path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yields the place and the cells' texts of each row below the header that holds anything."""
    first = header_row + 1
    for number, row in enumerate(sheet.iter_rows(min_row=first, max_col=width), start=first):
        if number > _MOST_ROWS or number * width > _MOST_CELLS:
            raise UsageError(f"{path} is over the limit of {_MOST_CELLS:,} cells: save it as CSV")
        if any(cell.value is not None for cell in row):
            yield f"row {number} of {path}", list(map(_text_of, row))


def _check_formulas(
    path: Path, title: str, header_row: int, width: int, lines: dict[str, list[str]]
) -> None:
    """Refuses formulas that a script saved without values, which would pass for empty cells."""
    with closing(openpyxl.load_workbook(path, read_only=True)) as book:
        (sheet := book[title]).reset_dimensions()
        formulas = [
            (cells[at], lines[place][at], place)
            for place, cells in _lines(sheet, header_row, width, path)
            for at in range(width)
            if place in lines and cells[at].startswith("=")
        ]
    # Some may rightly give an empty text, but not all.
    if formulas and not any(value for _, value, _ in formulas):
        formula, _, place = formulas[0]
        raise UsageError(
            f"{place} has the formula {formula[:60]!r} without its value: open the workbook in a "
            "spreadsheet, and save it"
        )


def _text_of(cell: Any) -> str:
    """Returns a cell as text. A percentage is read as it is shown, as Excel saves it in CSV."""
    if type(cell.value) not in (int, float):
        return as_text(cell.value)
    if cell.number_format.endswith("%") and not cell.number_format.endswith("\\%"):
        return StoredNumber(f"{100 * cell.value:.15g}%")
    return StoredNumber(f"{cell.value:.15g}")  # Excel's precision hides a formula's rounding
