"""The header and the rows of a table of images, and the usual names of its columns.

A column's role is what fedssl uses it for without being told: `image`, `label`, `client` or
`split`.
"""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fedssl.errors import UsageError

# Stands for the label column of any table, whatever that table calls it.
LABEL = "\0label"

# In order of preference, in lower case and without separators.
_ALIASES = {
    "image": "img image path filepath imagepath imgpath filename file imagefile imagename jpg png "
    "imagefilename imageid imageindex",
    "label": "label labels finelabel class classname category target character diagnosis dx "
    "finding findings findinglabels",
    "client": "client clientid site siteid sitename writerid userid hospital center centre",
    "split": "split set subset",
}
_OF_LABEL_STUDIO = {
    *("id", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement"),
    "history",
}


class Header:
    """The columns of one table.

    Args:
        kinds: The Hugging Face type of each column, by its name, if the table has those.

    Attributes:
        names: The name of each column.
        table: What messages call the table.
        delimiter: That of a CSV file. It is empty for a workbook, and None for a program's table.
        roles: The position of the column for each role that the table fills.
        others: The positions of the columns that have no role, and may hold something to use.
        class_columns: The positions of the columns that are declared to hold classes.
    """

    def __init__(
        self,
        names: Sequence[str],
        table: object,
        delimiter: str | None = None,
        kinds: Mapping[str, str] | None = None,
    ) -> None:
        self.names, self.table, self.delimiter = [n.strip() for n in names], str(table), delimiter
        self.roles = find_columns(names, kinds)
        self.class_columns = {
            at for at, name in enumerate(names) if (kinds or {}).get(name) == "ClassLabel"
        }
        plain = list(map(plain_name, names))
        is_label_studios = {"annotationid", "leadtime"} <= set(plain)
        self.others = [
            at
            for at, name in enumerate(plain)
            if self.names[at]
            and at not in self.roles.values()
            and not name.startswith("guess")  # which `suggest` wrote
            and not (is_label_studios and name in _OF_LABEL_STUDIO)
        ]
        if is_label_studios and "label" not in self.roles:
            choices = [at for at in self.others if plain[at] == "choice"] or self.others
            if len(choices) == 1:
                self.roles["label"] = choices[0]
                self.others.remove(self.roles["label"])
        self._positions: dict[str, int | None] = {LABEL: self.roles.get("label")}

    @property
    def offered(self) -> list[str]:
        """The names of the columns that could be predicted."""
        label = [self.roles["label"]] if "label" in self.roles else []
        return [self.names[at] for at in sorted([*label, *self.others])]

    def position(self, name: str) -> int | None:
        """Returns the position of the column that a user means by this name, if there is one."""
        if name not in self._positions:
            self._positions[name] = self._find(name)
        return self._positions[name]

    def _find(self, name: str) -> int | None:
        """Finds a column's position by ever looser spellings, and refuses a name that fits two."""
        # A name without signs may stand for one with them, but ER- never stands for ER+.
        spellings: list[Callable[[str], str]] = [str.strip, _with_signs]
        if _with_signs(name) == plain_name(name):
            spellings.append(plain_name)
        for spelling in spellings:
            positions = [
                at for at, column in enumerate(self.names) if spelling(column) == spelling(name)
            ]
            if len(positions) > 1:
                first, second = (self.names[at] for at in positions[:2])
                raise UsageError(
                    f"{self.table} has the columns {first!r} and {second!r}, and {name!r} may be "
                    "either: give each its own name, and spell it as the table does"
                )
            if positions:
                return positions[0]
        return None


class Row(NamedTuple):
    """One row of a table, as text.

    Attributes:
        place: What messages call the row, such as its line.
        header: The table's columns.
        cells: The text in each column.
    """

    place: object
    header: Header
    cells: Sequence[str]

    def get(self, name: str) -> str | None:
        """Returns the cell of that column, or None if the table has no such column."""
        return None if (at := self.header.position(name)) is None else self.cells[at]

    def of_role(self, role: str) -> str | None:
        """Returns the cell of the column with this role, or None if the table has none."""
        return None if (at := self.header.roles.get(role)) is None else self.cells[at]


def find_columns(header: Sequence[str], kinds: Mapping[str, str] | None = None) -> dict[str, int]:
    """Returns the position of the column for each role that this header fills.

    `kinds` has the columns' Hugging Face types, which tell images and labels of any name.
    """
    names, columns = list(map(plain_name, header)), {}
    for role, aliases in _ALIASES.items():
        if present := [alias for alias in aliases.split() if alias in names]:
            columns[role] = names.index(present[0])
    if "image" not in columns and kinds is None and "id" in names:  # of a file, in a sheet
        columns["image"] = names.index("id")
    types = [(kinds or {}).get(name) for name in header]
    images = [at for at, kind in enumerate(types) if kind in ("Image", "Array2D", "Array3D")]
    if images and columns.get("image") not in images:
        columns["image"] = images[0]
    of_classes = [at for at, kind in enumerate(types) if kind == "ClassLabel"]
    without_role = [at for at in of_classes if at not in columns.values()]
    if len(without_role) == 1:
        columns.setdefault("label", without_role[0])
    return columns


def plain_name(name: str) -> str:
    """Returns a name in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())


def words_in(name: str) -> list[str]:
    """Returns the words of a name such as `PatientNr` or `category_id`, in lower case."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _with_signs(name: str) -> str:
    """Returns a name in lower case without separators, keeping signs such as in ER+ and ER-."""
    name = unicodedata.normalize("NFKC", name).lower().replace("\u2212", "-")
    return re.sub(r"(?<=\w)-(?=\w)|[^\w+<>=≤≥%-]|_", "", name)
