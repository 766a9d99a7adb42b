"""Reads findings: things that an image has or lacks, such as a fracture or rust.

A table gives either a column of yes and no for each finding, or one column whose cells list them. A
finding that was not assessed in an image is NaN. A gap is a cell that stands for a missing value.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from fedssl.data.sources.cells import Cell, as_name, is_gap
from fedssl.data.sources.listing import Hints, class_key, in_order
from fedssl.errors import UsageError

TICK_MARKS = ("x", "\u00d7", "✓", "✔", "✔\ufe0f", "☑", "✅", "√", "*")

_YES = {
    *("1", "+1", "+", "true", "t", "yes", "y", "pos", "positive", "present", *TICK_MARKS),
    *("wahr", "ja", "j", "vrai", "oui", "verdadero", "sí", "si", "sim", "vero"),
}
_NO = {
    *("0", "false", "f", "no", "n", "neg", "negative", "absent", "none", "☐"),
    *("falsch", "nein", "nee", "faux", "non", "falso", "não"),
}
# These mean "absent" where nothing else does, and otherwise "unsure".
_MINUS = {"-1", "-", "\u2013", "\u2212", "\u22121"}
_NOTHING = ("none", "no finding", "no findings", "-")


def is_answer(text: str) -> bool:
    """Whether this text says yes or no in one of the usual ways."""
    word = _word(text)
    return word in _YES or word in _NO or word in _MINUS


def read_finding(
    cells: Sequence[Cell], column: str, empty_is_absent: bool | None, hints: Hints
) -> tuple[list[float], list[str]]:
    """Reads a column for one finding. Returns 1, 0 or NaN for each cell, and remarks on that.

    Args:
        column: The column's name, for messages.
        empty_is_absent: What the user said of empty cells, if anything.
    """
    words = {text: _word(text) for text in {cell.text for cell in cells} if not is_gap(text)}
    if unreadable := next((c for c in cells if c.text in words and not is_answer(c.text)), None):
        raise UsageError(
            f"{unreadable.quoted(column)}: write 1 or 0, or leave it empty. A column of classes "
            "must be the only one in --data.targets"
        )
    words_used = set(words.values())
    # Of -1 and -, the number is the answer and the dash is the gap.
    words_for_absent = words_used & _NO or words_used & {"-1", "\u22121"} or words_used & _MINUS
    remarks = [
        f"{word} is {'absent' if word in words_for_absent else 'unsure'}"
        for word in words_used & _MINUS
    ]
    are_ticks = bool(words_used & _YES) and words_used & _YES <= set(TICK_MARKS)
    empty_cell = next((cell for cell in cells if not cell.text), None)
    if (
        empty_cell
        and words_used
        and not words_for_absent
        and not are_ticks
        and empty_is_absent is None
    ):
        hints.refuse(
            f"{empty_cell.quoted(column)}, and no cell says absent: in --data.targets, write "
            f"{column}:ticks if empty cells mean absent, or {column}:finding if not assessed"
        )
    # A table that has a word for absent leaves a cell empty for another reason.
    tables_with_absent = {
        cell.row.header for cell in cells if cell.row and words.get(cell.text) in words_for_absent
    }

    def value_of(cell: Cell) -> float:
        if not cell.text:
            is_unticked = (
                are_ticks and cell.row is not None and cell.row.header not in tables_with_absent
            )
            return 0.0 if empty_is_absent or is_unticked else np.nan
        word = words.get(cell.text)
        return 1.0 if word in _YES else 0.0 if word in words_for_absent else np.nan

    if empty_cell and value_of(empty_cell) == 0:
        remarks.append("an empty cell is absent")
    return list(map(value_of, cells)), sorted(remarks)


def read_findings(
    cells: Sequence[Cell], names: Sequence[str] | None
) -> tuple[list[str], np.ndarray]:
    """Reads cells that list findings. Returns their names, and cells x findings of 1, 0 or NaN.

    Args:
        names: The findings, if the run states them.
    """
    texts = {text for text in {cell.text for cell in cells} if not is_gap(text)} - {"-1"}
    if names:
        by_commas = not any("," in name for name in names)
    else:
        by_commas = are_separated_by_commas(texts) or not any(re.search("[|;]", t) for t in texts)
    findings_by_text = {text: findings_in(text, by_commas) for text in texts}
    if names:
        known = set(map(class_key, names))
        findings_by_text |= {
            text: text.split()
            for text in texts
            if class_key(text) not in known and set(map(class_key, text.split())) <= known
        }
    elif are_separated_by_spaces(texts):
        findings_by_text = {
            text: " ".join(findings).split() for text, findings in findings_by_text.items()
        }
    if any(text.lower() in _NOTHING[:-1] for text in texts):
        findings_by_text.pop("-", None)  # beside a word for no finding, a dash is a gap
    names = list(
        names
        or in_order(
            (finding for findings in findings_by_text.values() for finding in findings), class_key
        )
    )
    position = {class_key(name): at for at, name in enumerate(names)}
    columns_by_text = {
        text: [position.get(class_key(finding)) for finding in findings]
        for text, findings in findings_by_text.items()
    }
    check_count(len(names))
    values = np.full((len(cells), len(names)), np.nan, np.float32)
    for row, cell in zip(values, cells, strict=True):
        if cell.text in columns_by_text:
            row[:] = 0
            row[[at for at in columns_by_text[cell.text] if at is not None]] = 1
    return names, values


def check_count(targets: int, most: int = 1000) -> None:
    """Refuses more targets than a head can be fitted for."""
    if targets > most:
        raise UsageError(f"there are {targets} targets, over the limit of {most}: name fewer")


def findings_in(text: str, by_commas: bool) -> list[str]:
    """Returns the findings that a cell lists between bars, semicolons and perhaps commas."""
    parts = (as_name(part) for part in re.split("[|;,]" if by_commas else "[|;]", text))
    return [part for part in parts if part and part.lower() not in _NOTHING]


def are_separated_by_commas(texts: Collection[str]) -> bool:
    """Whether commas separate findings, as in "rust, miner", or only words: "cyst, benign".

    They do if at least half of the parts beside a comma occur in several different lists, and
    either one of those occurs alone or the lists differ in length.
    """
    lists = {frozenset(map(class_key, findings_in(text, by_commas=True))) for text in texts}
    counts = Counter(part for parts in lists for part in parts)
    beside_commas = {
        class_key(part) for text in texts if "," in text for part in findings_in(text, True)
    }
    recurring = [part for part in beside_commas if counts[part] > 1]
    is_any_alone = any(frozenset([part]) in lists for part in recurring)
    differ_in_length = len({len(parts) for parts in lists if parts & beside_commas}) > 1
    return (is_any_alone or differ_in_length) and 2 * len(recurring) >= len(beside_commas) > 0


def are_separated_by_spaces(texts: Collection[str]) -> bool:
    """Whether spaces separate findings, as in "rust miner", and not words, as in "hot dog".

    Several cells, and most of those with a space, must hold only words that also come alone.
    """
    if any(re.search("[|;,]", text) for text in texts):
        return False
    lists = {
        frozenset(map(class_key, text.split())) for text in texts if text.lower() not in _NOTHING
    }
    alone = {word for words in lists if len(words) == 1 for word in words}
    several_words = [words for words in lists if len(words) > 1]
    made_of_findings = sum(words <= alone for words in several_words)
    return made_of_findings > 1 and 2 * made_of_findings > len(several_words)


def _word(text: str) -> str:
    return (as_name(text) or "").lower()
