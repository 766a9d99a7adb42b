"""Makes users' text, such as file and class names, safe to show in a terminal or spreadsheet."""

import io
import re
import sys


def printable(text: object) -> str:
    """Returns the text on one line, with nothing in it that could control a terminal.

    White space becomes a plain space. Control characters, and the bytes of a file name that is not
    UTF-8, become the replacement character.
    """

    def shown(character: str) -> str:
        if character.isprintable():
            return character
        return " " if character.isspace() else "\ufffd"

    return "".join(map(shown, str(text)))


def escape_what_cannot_be_shown() -> None:
    """Makes `print` write escapes for the characters that the console's encoding lacks.

    A console that is not UTF-8 would otherwise end the program at the first foreign name.
    """
    raising_modes = "strict", "surrogateescape"
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in raising_modes:
        sys.stdout.reconfigure(errors="backslashreplace")


def for_spreadsheet(cell: str) -> str:
    """Returns the cell with an apostrophe in front if a spreadsheet could take it for a formula."""
    is_number = re.fullmatch(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?", cell)
    return f"'{cell}" if cell.startswith(tuple("=+-@'\t\r")) and not is_number else cell


def from_spreadsheet(cell: str) -> str:
    """Undoes `for_spreadsheet`, for a cell that was copied from a table that fedssl wrote."""
    return cell[1:] if cell.startswith("'") and for_spreadsheet(cell[1:]) == cell else cell


def listed(names: list[str], most: int = 3) -> str:
    """Returns the first `most` names with commas between, and "..." if there are more."""
    shown = names if len(names) <= most else [*names[:most], "..."]
    return printable(", ".join(shown))
