"""Renders a table of strings as plain text, Markdown, LaTeX or CSV, and escapes each cell."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

from fedssl.runtime.tables import csv_text
from fedssl.runtime.text import printable

Format = Literal["text", "markdown", "latex", "csv"]
Cells = Sequence[Sequence[str]]

# More columns fit a page of LaTeX only with narrow gaps, and standard deviations in small print.
_MAX_ROOMY_COLUMNS = 4
# pdflatex reads no Greek.
_GREEK = {
    unicodedata.lookup(f"GREEK {case} LETTER {name.replace('lambda', 'lamda')}"): rf"$\{name}$"
    for case, names in {
        "SMALL": "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho "
        "sigma tau upsilon phi chi psi omega",
        "CAPITAL": "Gamma Delta Theta Xi Pi Sigma Phi Psi Omega",
    }.items()
    for name in names.split()
}
_SIGNS = {"±": "pm", "≤": "leq", "≥": "geq", "∞": "infty", "≈": "approx", "↑": "uparrow"}
_LATEX_ESCAPES = str.maketrans(
    {special: "\\" + special for special in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # after a row's end, either would be its argument
    | {sign: rf"$\{name}$" for sign, name in _SIGNS.items()}
    | _GREEK
)


class Best(str):
    """Marks a cell as the best of its column. LaTeX sets it in bold."""


class Heading(str):
    """A column's heading, which can stand under a wider heading that spans several columns.

    Attributes:
        above: That wider heading, or "" if there is none. Neighbours with the same one share it.
        meaning: The column's full description. The LaTeX output gives it in a comment, unless it is
            the heading's own text.
    """

    above: str
    meaning: str

    def __new__(cls, text: str, above: str, meaning: str) -> "Heading":
        heading = super().__new__(cls, text)
        heading.above, heading.meaning = above, meaning
        return heading


def render(table: Cells, format: Format = "text") -> str:
    """Returns the table in this format, without a final newline. Its first row is the header."""
    if format == "latex":
        return _latex(table)
    header, *body = ([printable(cell) for cell in row] for row in table)
    above = [printable(getattr(cell, "above", "")) for cell in table[0]]
    if format == "text":
        # A wider heading stands once, over the first of its columns.
        spanning = ["" if this == last else this for last, this in itertools.pairwise(["", *above])]
        return _text([spanning, header, *body] if any(above) else [header, *body])
    header = [": ".join(filter(None, pair)) for pair in zip(above, header, strict=True)]
    rows = [header, *body]
    return _markdown(rows) if format == "markdown" else csv_text(rows).rstrip("\n")


def _text(table: Cells) -> str:
    widths = [max(map(_terminal_width, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(_padded, row, widths)).rstrip() for row in table)


def _terminal_width(cell: str) -> int:
    """Returns how many columns of a terminal the text takes. A Chinese letter takes two."""
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in cell)


def _padded(cell: str, width: int) -> str:
    return cell + " " * (width - _terminal_width(cell))


def _markdown(table: Cells) -> str:
    # An underscore between two letters needs no escape, which keeps names such as val_loss plain.
    special = r"[\\`*|<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])"
    header, *body = ([re.sub(special, r"\\\g<0>", cell) for cell in row] for row in table)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def _latex(table: Cells) -> str:
    header, *body = (" & ".join(map(_latex_cell, row)) + r" \\" for row in table)
    renamed = {c: c.meaning for c in table[0] if isinstance(c, Heading) and c != c.meaning}
    count = len(table[0]) - 1
    columns = "l" + "r" * count
    if count > _MAX_ROOMY_COLUMNS and isinstance(table[0][-1], Heading):
        columns = rf"@{{}}l*{{{count}}}{{@{{\enspace}}r}}@{{}}"
        body = [re.sub(r" (\$\\pm\$) ([\d.,]+)", r"{\\scriptsize\1\2}", row) for row in body]
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{columns}}} % needs \usepackage{{booktabs}}",
            *(printable(f"% {name} is {meaning}") for name, meaning in renamed.items()),
            *(r"\toprule", *_latex_spanning_header(table[0]), header, r"\midrule"),
            *(*body, r"\bottomrule", r"\end{tabular}"),
        ]
    )


def _latex_spanning_header(header: Sequence[str]) -> list[str]:
    """Returns the line of the wider headings and the line of their rules, if there are any."""
    cells, rules, first = [], [], 1
    for above, columns in itertools.groupby(getattr(cell, "above", "") for cell in header):
        count = len(list(columns))
        cells.append(rf"\multicolumn{{{count}}}{{c}}{{{_latex_cell(above)}}}")
        if above:
            rules.append(rf"\cmidrule(lr){{{first}-{first + count - 1}}}")
        first += count
    return [" & ".join(cells) + r" \\", " ".join(rules)] if rules else []


def _latex_cell(cell: str) -> str:
    """Returns the cell with LaTeX's special letters escaped, and with real minus signs."""
    text = re.sub(r"(?<![^ (])-(?=\d)", "$-$", printable(cell).translate(_LATEX_ESCAPES))
    return rf"\textbf{{{text}}}" if isinstance(cell, Best) else text
