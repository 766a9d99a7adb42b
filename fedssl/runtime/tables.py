"""CSV files that a spreadsheet opens safely."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from fedssl.runtime.files import replacing
from fedssl.runtime.text import for_spreadsheet


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    cells = ([for_spreadsheet(str(cell)) for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue()


def as_csv(rows: Iterable[Iterable[object]]) -> bytes:
    return csv_text(rows).encode(errors="backslashreplace")


def write_table(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with replacing(path) as file:
        file.write(as_csv(rows))
