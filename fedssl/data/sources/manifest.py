"""Reads a manifest as a source. A manifest is a table with a row for each image file."""

from pathlib import Path

from fedssl.data.sources.listing import Hints, Source
from fedssl.data.sources.sheets import SAVE_AS_UTF_8, file_named_in, read_sheet
from fedssl.data.sources.table import Table
from fedssl.errors import UsageError


def read_manifest(path: Path, hints: Hints) -> Source:
    """Returns the images that a manifest lists. Relative paths start from its folder."""
    table = Table(hints)
    add_manifest(table, path)
    # Sorting a sheet must not change which images are held out.
    table.entries.sort(key=lambda entry: str(entry.item))
    return table.source()


def add_manifest(table: Table, path: Path) -> None:
    """Adds a manifest's rows to the table, and refuses one that names no file."""
    header, rows = read_sheet(path, table.hints.encoding, table.notes)
    for row in rows:
        if header.roles and not any(row.cells[at] for at in header.roles.values()):
            continue  # such as a row of totals
        name = file_named_in(row)
        if (file := table.locate(name, path.parent)) is None:
            raise UsageError(
                f"{row.place} names {name!r}, which is no file: give paths from "
                f"{path.parent.resolve()} or absolute ones, and {SAVE_AS_UTF_8}"
            )
        table.add(file, row)
