"""Reads a table's cells as names, and tells which of them are gaps, that is, missing values."""

import ast
import json
import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import NamedTuple

from fedssl.data.sources.columns import Row
from fedssl.data.sources.listing import split_named_in
from fedssl.errors import UsageError

# What programs write for a gap, a spreadsheet's errors among them.
_GAP = r"|#n/a|#nv|#.*[!?]|<na>|n/a|nan|null|\\n"
_NO_LABEL = re.compile(_GAP + r"|\?|na|unlabell?ed", re.IGNORECASE)
_LONGEST_LIST = 10_000  # characters


class Cell(NamedTuple):
    """What is known of one image in one column.

    Attributes:
        image: The image's position among the source's entries.
        text: What the cell says.
        row: The row that it is in, or None for a label that comes from the image's folder.
    """

    image: int
    text: str
    row: Row | None

    def quoted(self, column: str) -> str:
        """Returns where this cell is and what it holds, as the start of an error message."""
        place = self.row.place if self.row else "a folder"
        return f"{place} has {self.text[:60]!r} for {column}"


class StoredList(str):
    """The text of a cell that was stored as a list, with `|` between its items."""


class StoredNumber(str):
    """The text of a cell that was stored as a number, so that its point is a decimal point."""


def as_text(value: object) -> str:
    """Returns a value of a JSON, Parquet or Excel file as a CSV file would hold it."""
    if isinstance(value, Mapping) and list(value) == ["choices"]:  # from Label Studio
        value = value["choices"]
    if isinstance(value, list) and all(isinstance(item, str | int) for item in value):
        items = [str(item).strip() for item in value]
        return StoredList("|".join(items)) if len(items) > 1 else "".join(items) or "none"
    if isinstance(value, list | Mapping):
        return json.dumps(value, default=str)
    if isinstance(value, float | Decimal):
        return StoredNumber(value)
    return "" if value is None else str(value).strip()


def unpacked(text: str) -> str:
    """Returns `a|b` for a cell that holds a list as text, such as `['a', 'b']`.

    JSON and pandas write lists in that way. Any other text is returned unchanged.
    """
    if text.startswith(("['", '["', "[]", '{"choices"')) and len(text) < _LONGEST_LIST:
        try:
            return as_text(ast.literal_eval(text))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return text
    return text


def as_name(cell: object) -> str | None:
    """Returns a cell as the name of a class or site, or None if it is empty.

    A spreadsheet saves the whole number 3 as 3.0, as 3,0 or as 3.00E+00, which all become `3`.
    """
    text = "" if cell is None else " ".join(str(cell).split())
    if re.fullmatch(r"-?\d([.,]\d{1,18})?[eE][-+][01]\d", text):
        text = f"{Decimal(text.replace(',', '.')):f}"
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text) or None


def is_gap(text: str) -> bool:
    """Whether this stands for no value in any column. `-` and `-1` depend on the other cells."""
    return _NO_LABEL.fullmatch(text) is not None


def gaps_among_classes(names: Collection[str], may_be_signed: bool) -> set[str]:
    """Returns the values in a column of classes that mean "no label".

    `-` means that too, unless the column also has signs such as `+`. So does `-1`, unless the only
    other class is `1`, or the column has `+1` or one of `-2` to `-9`.

    Args:
        names: The distinct values.
        may_be_signed: Whether -1 may be a class. To torch and Hugging Face, it never is.
    """
    gaps = set(filter(is_gap, names))
    others = set(names) - gaps - {"-", "-1"}
    if not any(re.fullmatch(r"[-+/±]+|\d\+", name) for name in others):
        gaps.add("-")
    is_signed = others == {"1"} or any(re.fullmatch(r"-[2-9]|\+1", name) for name in others)
    if not (may_be_signed and is_signed):
        gaps.add("-1")
    return gaps & set(names)


def as_site(cell: object) -> str | None:
    """Returns a cell as the name of a site or group, or None for a gap.

    Only what a program writes for a gap counts as one, since NA may be North America.
    """
    name = as_name(cell) or ""
    return None if re.fullmatch(_GAP, name.lower()) else name


def as_split(cell: str | None, place: object, default: str = "train") -> str:
    """Returns the split that a cell names, or `default` if its value is missing.

    Any other text raises `UsageError`, whose message names the cell's location, `place`.
    """
    if not cell:
        return default
    if split := split_named_in(cell):
        return split
    if is_gap(cell) or as_name(cell) in ("-", "-1"):
        return default
    raise UsageError(f"{place} has the split {cell!r}: write train, val or test, or leave it empty")
