"""What the columns of a table of images are usually called, and what their cells mean."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

from fedssl.data.sources.listing import split_named_in
from fedssl.errors import UsageError

# In order of preference, in lower case and without separators.
_ALIASES = {
    "image": "img image path filepath imagepath imgpath filename file imagefile imagename jpg png "
    "imagefilename imageid imageindex",
    "label": "label labels finelabel class classname category target character diagnosis dx "
    "finding findings findinglabels",
    "client": "client clientid site siteid sitename writerid userid hospital center centre",
    "split": "split set subset",
}
_GROUPS = [
    kind + end
    for kind in ("patient", "subject", "participant", "case", "lesion", "slide", "scene", "group")
    for end in ("id", "", "number", "no", "name")
]
# What programs write for a gap, a spreadsheet's errors among them.
_GAP = r"|#n/a|#nv|#.*[!?]|<na>|n/a|nan|null|\\n"
_NO_LABEL = re.compile(_GAP + r"|-|-1|\?|na|unlabell?ed", re.IGNORECASE)


def find_columns(
    header: Sequence[str], kinds: Mapping[str, str] | None = None, group: str | None = None
) -> dict[str, int]:
    """The positions of those among `image`, `label`, `client`, `split` and `group` that it has.

    `kinds` has the columns' Hugging Face types, which tell images and labels of any name.
    """
    names = list(map(plain_name, header))
    found = {role: [a for a in aliases.split() if a in names] for role, aliases in _ALIASES.items()}
    columns = {role: names.index(aliases[0]) for role, aliases in found.items() if aliases}
    if "image" not in columns and kinds is None and "id" in names:  # of a file, in a sheet
        columns["image"] = names.index("id")
    types = [(kinds or {}).get(name) for name in header]
    images = [at for at, kind in enumerate(types) if kind in ("Image", "Array2D", "Array3D")]
    if images and columns.get("image") not in images:
        columns["image"] = images[0]
    free = [at for at, k in enumerate(types) if k == "ClassLabel" and at not in columns.values()]
    if len(free) == 1:
        columns.setdefault("label", free[0])
    unused = [
        name if at not in columns.values() or group else None for at, name in enumerate(names)
    ]
    for name in [plain_name(group)] if group else _GROUPS:
        if name in unused:
            return columns | {"group": unused.index(name)}
    return columns


def as_name(cell: object) -> str | None:
    """A column of whole numbers with a gap is saved as 3.0, as 3,0 or as 3.00E+00."""
    text = "" if cell is None else " ".join(str(cell).split())
    if re.fullmatch(r"-?\d([.,]\d{1,18})?[eE][-+][01]\d", text):
        text = f"{Decimal(text.replace(',', '.')):f}"
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text) or None


def as_label(cell: object) -> str | None:
    name = as_name(cell) or ""
    return None if _NO_LABEL.fullmatch(name) else name


def as_site(cell: object) -> str | None:
    """Only what a program writes for a gap counts as one: NA may be North America."""
    name = as_name(cell) or ""
    return None if re.fullmatch(_GAP, name.lower()) else name


def as_split(cell: object, place: object, default: str = "train") -> str:
    if split := split_named_in(str(cell)):
        return split
    if as_label(cell) is None:
        return default
    raise UsageError(f"{place} has the split {cell!r}: write train, val or test, or leave it empty")


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
