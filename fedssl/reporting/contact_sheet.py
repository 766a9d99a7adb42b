"""Writes the table of images that `fedssl suggest` wants labelled, and a web page to fill it in.

On the page, people label the images by keys and clicks, and then save the same table with its cells
filled. `contact_sheet.html` and `contact_sheet.js` are the page itself.
"""

import base64
import hashlib
import io
import json
from collections.abc import Sequence
from importlib.resources import files
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from fedssl.reporting.templates import template
from fedssl.runtime.tables import as_csv
from fedssl.runtime.text import printable

# The name of the table's last column, which says how each image was picked, and its values.
PICKED = "picked"
AT_RANDOM, AS_USEFUL, IN_DOUBT = "random", "useful", "doubted"
# How labels are entered: one class for each image, several findings in one cell, or a column for
# each finding or number.
Kind = Literal["classes", "findings", "columns"]


class Pick(NamedTuple):
    """An image to label.

    Attributes:
        name: Its file's name, as the table has it.
        pixels: The C x S x S uint8 image, as the encoder sees it.
        guess: The classifier's prediction, or "" if there is none.
        how: `AT_RANDOM`, `AS_USEFUL` or `IN_DOUBT`.
        doubted: The image's current label, if the classifier contradicts it, and otherwise "".
    """

    name: str
    pixels: np.ndarray
    guess: str
    how: str
    doubted: str = ""


class Sheet(NamedTuple):
    """The images to label, which can be written as a table and as a page.

    Attributes:
        columns: The names of the columns to fill in.
        kind: How labels are entered.
        names: The classes or findings that get a button.
        picks: The new images to label.
        doubts: The labelled images whose label is in doubt. They are on the page, and join the
            table only if someone labels them again there.
    """

    columns: Sequence[str]
    kind: Kind
    names: Sequence[str]
    picks: Sequence[Pick]
    doubts: Sequence[Pick] = ()

    @property
    def header(self) -> list[str]:
        return ["file", "guess", *self.columns, PICKED]

    def table(self) -> bytes:
        """Returns the CSV file, with empty cells for the labels."""
        blank = [""] * len(self.columns)
        return as_csv([self.header, *([p.name, p.guess, *blank, p.how] for p in self.picks)])

    def page(self, table: str) -> bytes:
        """Returns the HTML page that saves a table under the file name `table`.

        The page needs no server, and its content security policy lets only its own script run.
        """
        script = files(__package__).joinpath("contact_sheet.js").read_text(encoding="utf-8")
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        new = "Each has its line of the table, and the classifier's guess if there is one."
        doubted = "All other labels speak against these. Label one again only if it is wrong."
        page = template("contact_sheet.html").render(
            table=printable(table),
            header=_csv_line(self.header),
            kind=self.kind,
            names=self.names,
            columns=self.columns,
            sections=[
                ("New images", new, list(map(_template_fields, self.picks))),
                ("Labels in doubt", doubted, list(map(_template_fields, self.doubts))),
            ],
            script=script,
            script_hash=digest,
        )
        return page.encode(errors="backslashreplace")


def _template_fields(pick: Pick) -> dict[str, str]:
    """Returns the template's variables for one image.

    The page builds the image's CSV line from `before`, then the entered labels, and then `after`.
    """
    return {
        # As JSON, since HTML would change the line breaks that a file's name can hold.
        "before": json.dumps(_csv_line([pick.name, pick.guess])),
        "after": pick.how,
        "picture": _as_base64_jpeg(pick.pixels),
        "name": printable(pick.name),
        "guess": pick.guess,
        "doubted": printable(pick.doubted),
    }


def _csv_line(cells: Sequence[str]) -> str:
    return as_csv([cells]).decode().removesuffix("\n")


def _as_base64_jpeg(image: np.ndarray) -> str:
    picture = Image.fromarray(image[:3].transpose(1, 2, 0) if len(image) >= 3 else image[0])
    picture.save(file := io.BytesIO(), "JPEG", quality=92)
    return base64.b64encode(file.getvalue()).decode()
