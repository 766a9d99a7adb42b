"""What the columns of a table of images are usually called, and what their cells mean."""

import re
from collections.abc import Mapping, Sequence

from fedssl.data.sources.listing import split_named_in
from fedssl.errors import UsageError

# In order of preference, in lower case and without separators.
_ALIASES = {
    "image": "img image path filepath imagepath imgpath filename file imagefile imagename jpg png "
    "imagefilename",
    "label": "label labels finelabel class classname category target character",
    "client": "client clientid site siteid sitename writerid userid hospital center centre",
    "split": "split set subset",
}
_NO_LABEL = {"", "-", "-1", "?", "#n/a", "n/a", "na", "nan", "null", "unlabeled", "unlabelled"}


def find_columns(header: Sequence[str], kinds: Mapping[str, str] | None = None) -> dict[str, int]:
    """The positions of those among `image`, `label`, `client` and `split` that it has.

    `kinds` has the columns' Hugging Face types, which tell images and labels of any name.
    """
    names = [re.sub(r"[\W_]", "", name.lower()) for name in header]
    found = {role: [a for a in aliases.split() if a in names] for role, aliases in _ALIASES.items()}
    columns = {role: names.index(aliases[0]) for role, aliases in found.items() if aliases}
    types = [(kinds or {}).get(name) for name in header]
    images = [at for at, kind in enumerate(types) if kind in ("Image", "Array2D", "Array3D")]
    if images and columns.get("image") not in images:
        columns["image"] = images[0]
    free = [at for at, k in enumerate(types) if k == "ClassLabel" and at not in columns.values()]
    if len(free) == 1:
        columns.setdefault("label", free[0])
    return columns


def as_name(cell: object) -> str | None:
    """A column of whole numbers with a gap is saved as 3.0, or in some countries as 3,0."""
    text = "" if cell is None else " ".join(str(cell).split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text) or None


def as_label(cell: object) -> str | None:
    name = as_name(cell) or ""
    return None if name.lower() in _NO_LABEL else name


def as_site(cell: object) -> str | None:
    """Only what a program writes for a gap counts as one: NA may be North America."""
    name = as_name(cell) or ""
    return None if name.lower() in ("", "#n/a", "n/a", "nan", "null") else name


def as_split(cell: object, place: object, default: str = "train") -> str:
    if split := split_named_in(str(cell)):
        return split
    if as_label(cell) is None:
        return default
    raise UsageError(f"{place} has the split {cell!r}: write train, val or test, or leave it empty")
