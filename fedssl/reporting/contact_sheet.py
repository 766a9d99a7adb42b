"""The page of images that goes with a table to fill in."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from fedssl.reporting.templates import template
from fedssl.runtime.text import printable


def contact_sheet(
    table: str, pixels: np.ndarray, names: Sequence[str], guesses: Sequence[str]
) -> bytes:
    """The images are as the encoder sees them, in the order of the table's lines."""
    shown = zip(map(_picture, pixels), map(printable, names), map(printable, guesses), strict=True)
    page = template("contact_sheet.html").render(table=printable(table), images=list(shown))
    return page.encode()


def _picture(image: np.ndarray) -> str:
    picture = Image.fromarray(image[:3].transpose(1, 2, 0) if len(image) >= 3 else image[0])
    picture.save(file := io.BytesIO(), "JPEG", quality=92)
    return base64.b64encode(file.getvalue()).decode()
