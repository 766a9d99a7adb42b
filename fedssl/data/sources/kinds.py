"""Decides from all of a column's cells what kind of target it holds.

The kinds are those that `--data.targets NAME:KIND` can state: `classes`, `findings` for lists in a
cell, `finding` for yes and no, `ticks` for the same with empty cells as no, and `number`.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from fedssl.data.sources.cells import Cell, StoredList, as_name, is_gap
from fedssl.data.sources.columns import plain_name, words_in
from fedssl.data.sources.findings import (
    TICK_MARKS,
    are_separated_by_commas,
    are_separated_by_spaces,
    findings_in,
    is_answer,
)
from fedssl.data.sources.listing import Hints, class_key
from fedssl.data.sources.numbers import WrittenNumber, parse_number

CLASSES, FINDINGS, FINDING, TICKS, NUMBER = "classes", "findings", "finding", "ticks", "number"
KINDS = CLASSES, FINDINGS, FINDING, TICKS, NUMBER
# Beside numbers, these are gaps too.
NO_NUMBER = ("-", "none", "\u2013", "\u2014", ".")

_MOST_GRADES = 20
_FEWEST_OF_A_CLASS = 5
_CLASS_WORDS = {
    *("id", "idx", "code", "class", "category", "type", "species", "dx", "diagnosis"),
    *("character", "classid", "categoryid", "labelid"),
}
_LABEL_WORDS = ("label", "labels", "finelabel", "target")


def kind_among_several(cells: Sequence[Cell]) -> str:
    """Returns the kind of a column that is predicted beside others: a finding or a number."""
    texts = distinct_values(cells)
    if all(map(is_answer, texts)):
        return FINDING
    # Whichever it mostly is, so that the message quotes the cell that is not.
    numbers = [text for text in texts if parse_number(text)]
    if all(map(is_answer, numbers)) or 2 * len(numbers) < len(texts):
        return FINDING
    return NUMBER


def kind_of_single(cells: Sequence[Cell], column: str, is_chosen: bool, hints: Hints) -> str:
    """Returns the kind of the only column that is predicted, and refuses one that is ambiguous.

    Args:
        column: The column's name.
        is_chosen: Whether the user named it. The label column may hold a single class.
    """
    if any(isinstance(cell.text, StoredList) for cell in cells):
        return FINDINGS
    counts, texts = Counter(cell.text for cell in cells), distinct_values(cells)
    if is_chosen and counts[""] and _is_only_yes(texts):
        return FINDING

    filled_texts = {text for text in texts if text.lower() not in NO_NUMBER}
    numbers = {text: number for text in filled_texts if (number := parse_number(text))}
    are_all_numbers = len(numbers) == len(filled_texts)
    are_in_table = all(cell.row for cell in cells)
    if not are_all_numbers and _has_findings(texts, are_in_table):
        return FINDINGS
    if are_in_table and (pair := _pair_of_findings(filled_texts)):
        cell = next(cell for cell in cells if cell.text == pair)
        hints.refuse(
            f"{cell.quoted(column)}, which may be one number or two findings: give "
            f"--data.targets {column}:number or {column}:findings"
        )
        return CLASSES

    filled = sum(counts[text] for text in filled_texts)
    are_mostly_numbers = 2 * sum(counts[text] for text in numbers) > filled
    decimals = sum(not number.smallest.is_integer() for number in numbers.values())
    if are_all_numbers or (are_mostly_numbers and len(numbers) > _MOST_GRADES):
        if _are_measurements(numbers, filled, column, are_in_table):
            return NUMBER
    elif are_mostly_numbers and decimals > 3:
        return NUMBER  # with a few other cells, one of which will be quoted

    if is_chosen and len(texts) > 2 * _MOST_GRADES and len(texts) > 0.9 * filled:
        cell = next(cell for cell in cells if cell.text in texts)
        hints.refuse(
            f"{cell.quoted(column)}, and nearly every image has another value: name another "
            f"column, or give --data.targets {column}:classes if each is a class"
        )
    return CLASSES


def _is_only_yes(texts: Collection[str]) -> bool:
    """Whether the only value is a tick or a word for yes."""
    words = [(as_name(text) or "").lower() for text in texts]
    return len(words) == 1 and words[0] in (*TICK_MARKS, "1", "yes", "y", "true", "ja")


def distinct_values(cells: Sequence[Cell]) -> set[str]:
    """Returns the distinct texts of the cells, without gaps."""
    return {text for text in {cell.text for cell in cells} if not is_gap(text)}


def _has_findings(texts: Collection[str], are_in_table: bool) -> bool:
    """Whether cells list several findings, some of which also occur alone or in other lists.

    Commas and spaces count as separators only in a table, and not in the names of class folders.
    """
    lists = [findings_in(text, by_commas=False) for text in texts]
    counts = Counter(class_key(part) for parts in lists for part in parts)
    in_company = (part for parts in lists if len(parts) > 1 for part in parts)
    if any(counts[class_key(part)] > 1 for part in in_company):
        return True
    return are_in_table and (are_separated_by_commas(texts) or are_separated_by_spaces(texts))


def _pair_of_findings(texts: Collection[str]) -> str | None:
    """Returns a cell such as `1,2` that could be two numbered findings and no decimal, or None.

    In every cell with a comma, the two numbers must be in rising order and also occur alone. A cell
    that ends in `,5` is taken for a score, and is never returned.
    """
    if not all(re.fullmatch(r"\d{1,2}(,\d{1,2})?", text) for text in texts):
        return None
    pairs = {text: text.split(",") for text in texts if "," in text}
    fit = all(a in texts and b in texts and int(a) < int(b) for a, b in pairs.values())
    return min((text for text in pairs if fit and not text.endswith(",5")), default=None)


def _are_measurements(
    numbers: dict[str, WrittenNumber], filled: int, column: str, are_in_table: bool
) -> bool:
    """Whether numbers measure something, as ages do, or only name classes or a few grades.

    Args:
        numbers: The distinct numbers, under their texts.
        filled: How many cells have a value.
        are_in_table: Whether they come from a table, and not from the names of folders.
    """
    values = {number.smallest for number in numbers.values()}
    decimals = sum(not value.is_integer() for value in values)
    if decimals > _MOST_GRADES:
        return True
    if not are_in_table or _CLASS_WORDS & set(words_in(column)):
        return False
    if decimals or any(number.is_ambiguous for number in numbers.values()):
        return True
    if len(values) <= _MOST_GRADES:
        return False
    if any(number.unit for number in numbers.values()):
        return True
    if any(re.fullmatch(r"0\d+", text) for text in numbers):  # as codes are padded
        return False
    if plain_name(column) not in _LABEL_WORDS:
        return True
    # Classes are counted from 0 or 1, or are a choice of codes that each come many times.
    values.discard(-1)
    are_sparse = 2 * len(values) < max(values) - min(values)
    return not (
        0 <= min(values) <= 1 or (are_sparse and filled >= _FEWEST_OF_A_CLASS * len(values))
    )
