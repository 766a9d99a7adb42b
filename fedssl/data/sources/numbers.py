"""Reads numbers as people write them: with either decimal mark, with thousands, and with units.

A cell such as `1,015` is ambiguous on its own. The other cells of its table decide.
"""

import functools
import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fedssl.data.sources.cells import Cell, StoredNumber
from fedssl.data.sources.columns import Header
from fedssl.data.sources.listing import Hints
from fedssl.errors import UsageError

_UNIT = (
    r"%|‰|°[CF]?|[$€£¥]|[kcmμn]?m[23]?|[kmμn]?g|[mμd]?[lL]|m?s|min|h|px|Hz|dB|HU|mmHg|lbs?|ft|in"
    r"|[hkM]?Pa|bar|psi|bpm|rpm|pp[mb]|k?cal|[km]?[VW]|k?J|m?Gy|ha|oz|sec|hours?|hrs?|[kM]Hz|mph"
    r"|I?U/\w{1,2}|y|yrs?|years?|months?|weeks?|days?|Y|Jahre|ans|EUR|USD|CHF"
    r"|[kmμn]?(?:g|m|mol)/\w{1,3}"
)
_NUMBER = re.compile(
    r"(?P<sign>[-+]?)(?P<currency>[$€£¥] ?)?(?P<late_sign>-?)"
    r"(?P<digits>[.,]?\d[\d.,' ]*?)(?P<exponent>[eE][-+]?\d{1,2})?"
    rf" ?(?P<unit>{_UNIT})?",
    re.ASCII,
)
_LONGEST = 60  # characters
_CODES_FOR_GAP = {-999, -9999, -99_999}
_LARGEST = 3e38  # in float32
_OTHER_MARK = {".": ",", ",": "."}
# Spreadsheets part cells by semicolons where the comma is the decimal mark. Text in a workbook,
# which has no delimiter, may be from anywhere.
_USUAL_MARKS: dict[str | None, str | None] = {";": ",", "": None}


class WrittenNumber(NamedTuple):
    """A number in a cell, for which it may be unknown whether the decimal mark is `.` or `,`.

    Attributes:
        values: Its value under each decimal mark that it can be read with. `1,015` has two.
        unit: Its unit or currency, or an empty string.
    """

    values: Mapping[str, float]
    unit: str

    @property
    def is_ambiguous(self) -> bool:
        return len(set(self.values.values())) > 1

    @property
    def smallest(self) -> float:
        """The reading nearest to zero, so 1.015 for `1,015`."""
        return min(self.values.values(), key=abs)

    def with_mark(self, mark: str | None) -> float:
        """Returns the value under this decimal mark, or else `smallest`."""
        return self.values.get(mark or "", self.smallest)


def parse_number(text: str) -> WrittenNumber | None:
    """Returns the ways to read this text as a number, or None if it is no number."""
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2019", "'")
    if len(text) > _LONGEST or not (match := _NUMBER.fullmatch(text)):
        return None
    values, sign = {}, match["sign"] or match["late_sign"]
    for mark, other in _OTHER_MARK.items():
        whole, _, decimals = match["digits"].partition(mark)
        # India groups by twos above the first thousand.
        grouped = rf"[1-9]\d{{0,2}}(?:([{other}' ])\d{{3}}(?:\1\d{{3}})*|(?:,\d\d)+,\d{{3}})"
        if re.fullmatch(rf"\d*|{grouped}", whole) and re.fullmatch(r"\d*", decimals):
            digits = re.sub(r"\D", "", whole)
            values[mark] = float(f"{sign}0{digits}.{decimals}{match['exponent'] or ''}")
    if not values or max(map(abs, values.values())) > _LARGEST:
        return None
    return WrittenNumber(values, (match["currency"] or match["unit"] or "").strip())


# A function from a table to the decimal marks that its unambiguous numbers use.
MarksByTable = Callable[[Header | None], set[str]]


def marks_by_table(columns: Sequence[Sequence[Cell]]) -> MarksByTable:
    """Returns a function that finds, once for each table, the decimal marks in these columns."""

    @functools.cache
    def marks_of(table: Header | None) -> set[str]:
        texts = {
            cell.text
            for cells in columns
            for cell in cells
            if _table_of(cell) is table and not isinstance(cell.text, StoredNumber)
        }
        return _marks_shown(map(parse_number, texts))

    return marks_of


def read_numbers(
    cells: Sequence[Cell], column: str, marks_beside: MarksByTable, hints: Hints
) -> tuple[list[float], list[str]]:
    """Returns the value of each cell, and remarks on how they were read.

    Each table's decimal mark is decided from all of its cells. The marks of its other columns
    count only where this column leaves it open.
    """
    numbers = {text: parse_number(text) for text in {cell.text for cell in cells}}
    parsed: list[WrittenNumber] = []
    by_table: dict[Header | None, list[tuple[Cell, WrittenNumber]]] = defaultdict(list)
    for cell in cells:
        if (number := numbers[cell.text]) is None:
            raise UsageError(
                f"{cell.quoted(column)}: write a number or leave it empty, or give "
                f"--data.targets {column}:classes"
            )
        if isinstance(cell.text, StoredNumber):  # which says nothing of how text is written
            parsed.append(WrittenNumber({".": number.smallest}, number.unit))
            continue
        parsed.append(number)
        by_table[_table_of(cell)].append((cell, number))
    remarks = [f"in {unit}" for unit in _shared_unit(cells, parsed, column)]
    marks: dict[Header | None, str | None] = {}
    for table, in_table in by_table.items():
        if ambiguous := next((pair for pair in in_table if pair[1].is_ambiguous), None):
            cell, number = ambiguous
            marks[table] = _decimal_mark(in_table, marks_beside)
            if marks[table] is None:
                small, large = sorted(number.values.values(), key=abs)
                hints.refuse(
                    f"{cell.quoted(column)}, which may be {small:.10g} or {large:.10g}: save the "
                    "column without thousands separators, and with more or fewer than three "
                    "decimals"
                )
            remarks.append(f"{cell.text!r} is {number.with_mark(marks[table]):.10g}")
    values = [
        number.with_mark(marks.get(_table_of(cell)))
        for cell, number in zip(cells, parsed, strict=True)
    ]
    _refuse_code_for_gap(cells, values, column, hints)
    return values, list(dict.fromkeys(remarks))


def _refuse_code_for_gap(
    cells: Sequence[Cell], values: Sequence[float], column: str, hints: Hints
) -> None:
    """Refuses a lone negative value such as -999, which surveys write for a missing one.

    A single such cell would pull the whole fit.
    """
    negative = {value for value in values if value < 0}
    if len(negative) == 1 and negative <= _CODES_FOR_GAP and len(set(values)) > 2:
        cell = cells[values.index(negative.pop())]
        hints.refuse(
            f"{cell.quoted(column)}, and no other value is negative: empty those cells if they "
            "stand for a missing value"
        )


def _table_of(cell: Cell) -> Header | None:
    return cell.row.header if cell.row else None


def _shared_unit(cells: Sequence[Cell], numbers: Sequence[WrittenNumber], column: str) -> list[str]:
    """Returns a list of the column's one unit, or an empty list, and refuses several units.

    Zero is the same in any unit.
    """
    cell_by_unit = {
        re.sub(r"(?<=\w{2})s$", "", number.unit): cell
        for cell, number in zip(cells, numbers, strict=True)
        if number.smallest
    }
    if "%" not in cell_by_unit:  # beside percentages, 0.5 may be a half or half a percent
        cell_by_unit.pop("", None)
    if len(cell_by_unit) > 1:
        first, second, *_ = cell_by_unit.values()
        raise UsageError(
            f"{second.quoted(column)}, but another cell is {first.text!r}: write all in one unit"
        )
    return list(cell_by_unit)


def _decimal_mark(
    numbers: Sequence[tuple[Cell, WrittenNumber]], marks_beside: MarksByTable
) -> str | None:
    """Returns the decimal mark of one table's column, or None if the cells leave it open.

    Some of those cells are ambiguous, with a single mark before three digits.
    """
    table = _table_of(numbers[0][0])
    ambiguous = [(cell.text, number) for cell, number in numbers if number.is_ambiguous]
    doubtful_marks = {mark for text, _ in ambiguous for mark in ".," if mark in text}
    marks_in_column = _marks_shown(number for _, number in numbers)
    if len(doubtful_marks) != 1 or len(marks_in_column) > 1:
        return None
    if marks_in_column:
        return marks_in_column.pop()
    (mark,) = doubtful_marks

    # As in 985 and 1,015: below a thousand there is no mark, and above it always one.
    clear = [abs(n.smallest) for _, n in numbers if n.smallest and not n.is_ambiguous]
    as_decimals = statistics.median(abs(number.smallest) for _, number in ambiguous)
    are_hundreds = bool(clear) and 100 <= max(clear) < 1000
    are_thousands = are_hundreds and statistics.median(clear) > as_decimals
    if not are_thousands and len(marks_in_table := marks_beside(table)) == 1:
        return next(iter(marks_in_table))
    usual = _USUAL_MARKS.get(table.delimiter if table else None, ".")
    # A program that writes 985 without decimals would not write 1.250 for one and a quarter.
    ends_in_zero = any(re.search(r"[.,]\d\d0", text) for text, _ in ambiguous)
    if are_thousands and (mark != usual or ends_in_zero):
        return _OTHER_MARK[mark]
    return mark if not are_thousands and mark == usual else None


def _marks_shown(numbers: Iterable[WrittenNumber | None]) -> set[str]:
    """Returns the decimal marks of those numbers that can be read in only one way."""
    return {mark for each in numbers if each and len(each.values) == 1 for mark in each.values}
