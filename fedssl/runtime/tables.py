"""Writes CSV files that a spreadsheet opens safely, with no cell that it takes for a formula."""

import csv
from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from types import SimpleNamespace

from fedssl.runtime.files import replacing
from fedssl.runtime.text import for_spreadsheet


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Returns the rows as CSV. Numbers stay as they are, and other cells are escaped as text."""
    lines: list[str] = []
    cells = ([c if isinstance(c, Real) else for_spreadsheet(str(c)) for c in row] for row in rows)
    # Told to end lines with \n, the writer of Python 3.11 would not quote a cell that holds \r.
    csv.writer(SimpleNamespace(write=lines.append)).writerows(cells)
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Returns the rows as CSV in UTF-8, with escapes for what that cannot encode."""
    return csv_text(rows).encode(errors="backslashreplace")


def write_table(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Writes the rows to a CSV file atomically."""
    with replacing(path) as file:
        file.write(as_csv(rows))
