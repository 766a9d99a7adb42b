"""Users' text, made safe to show."""

import re


def printable(text: object) -> str:
    """Control characters, and the bytes of a file name that is not UTF-8, become a mark."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in str(text))


def for_spreadsheet(cell: str) -> str:
    """A spreadsheet would take text that starts like a formula for one."""
    is_number = re.fullmatch(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?", cell)
    return f"'{cell}" if cell.startswith(tuple("=+-@'\t\r")) and not is_number else cell


def listed(names: list[str], most: int = 3) -> str:
    return printable(", ".join(names[:most] + ["..."] * (len(names) > most)))
