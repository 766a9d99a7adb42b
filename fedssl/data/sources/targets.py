"""What is to be predicted: one class an image, or several findings and numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedssl.data.holding_out import joined
from fedssl.data.images import UNLABELLED, Target
from fedssl.data.sources.columns import as_label, as_name, as_site, plain_name
from fedssl.data.sources.grouping import FEWEST_FOLDERS, NO_GROUPS
from fedssl.data.sources.label_tables import GROUP, LABEL, Row, embedded_rows, rows_of
from fedssl.data.sources.listing import Hints, Listing, Source, class_key, in_order, places_of
from fedssl.data.sources.manifest import read_sheet
from fedssl.errors import UsageError
from fedssl.runtime.text import listed

CLASSES, FINDINGS, FINDING, NUMBER = KINDS = "classes", "findings", "finding", "number"
_MOST_GRADES, _MOST_TARGETS = 20, 1000
_YES = ("1", "true", "yes", "y", "x", "wahr", "ja")
_NO = ("0", "false", "no", "n", "falsch", "nein")
_NOTHING = ("none", "no finding", "no findings")
Column = tuple[str, str | None]


def columns_in(given: str | Sequence[str] | None) -> list[Column]:
    """Each name with its kind, if that follows it after a colon."""
    texts = given.split(",") if isinstance(given, str) else given or ()
    parts = [text.strip().rpartition(":") for text in texts if text.strip()]
    return [
        (name, kind) if kind in KINDS and name else (name + mark + kind, None)
        for name, mark, kind in parts
    ]


def targets_for(columns: Sequence[Column], names: Sequence[str]) -> list[Target]:
    """Without a look at any table. `names` are those of the findings, if they share one cell."""
    if len(columns) == 1 and columns[0][1] in (None, CLASSES, FINDINGS):
        return [Target(name) for name in names if columns[0][1] == FINDINGS]
    return [Target(name, kind == NUMBER) for name, kind in columns]


def with_targets(
    source: Source,
    tables: Sequence[Path],
    columns: Sequence[Column],
    names: Sequence[str] | None,
    hints: Hints,
) -> Source:
    """The source with the tables' labels over its own, read as classes or as targets.

    Args:
        names: The run's classes or findings, if it states them.
    """
    if not (tables or columns or _kind_of(source.classes, LABEL) != CLASSES):
        return source
    whole, notes = joined(list(source.splits.values())), list(source.notes)
    wanted = {plain_name(name) for name, _ in columns}
    headers = {path: _header(path, hints) for path in source.tables if columns}
    own_tables = [path for path, header in headers.items() if wanted & set(map(plain_name, header))]
    if own_tables or tables:
        offered, rows = rows_of([*own_tables, *tables], whole.items, hints, notes)
    else:
        offered, rows = embedded_rows(whole.items) if columns else ([], [])
    offered = offered or [name for header in headers.values() for name in header]
    keys = [plain_name(name) for name, _ in columns] or [_obvious(rows, offered, bool(tables))]
    if keys == ["label"] and "label" not in map(plain_name, offered):
        keys = [LABEL]
    for name, kind in columns:
        if not kind and plain_name(name) not in map(plain_name, offered) and keys != [LABEL]:
            raise UsageError(
                f"--data.targets {name} is no column: choose among {listed(offered, 20) or 'none'}"
            )
    cells, places = _cells(rows, keys, len(whole))
    own = np.array([*source.classes, None], object)[whole.labels]
    if tables and _are_patients(own, cells[:, 0]):
        rows = [*((k, Row("", {GROUP: name})) for k, name in enumerate(own) if name), *rows]
    elif keys == [LABEL] or not columns:  # the source's own labels stay where no table has one
        cells[:, 0] = np.where(cells[:, 0] == None, own, cells[:, 0])  # noqa: E711
    columns = columns or [(next((n for n in offered if plain_name(n) == keys[0]), "label"), None)]
    alone = len(columns) == 1
    columns = [
        (name, kind or _kind_of(set(filter(None, values)), name, alone))
        for (name, kind), values in zip(columns, cells.T, strict=True)
    ]
    whole = replace(whole, groups=_regrouped(whole, rows, hints, notes))
    source = replace(source, notes=notes, columns=[f"{name}:{kind}" for name, kind in columns])
    if columns[0][1] == CLASSES:
        return _as_classes(source, whole, cells[:, 0])
    return _as_targets(source, whole, columns, cells, places, names)


def _are_patients(folders: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the source's classes are really groups: the tables never agree with them."""
    pairs = {(class_key(f), class_key(k)) for f, k in zip(folders, labels, strict=True) if f and k}
    own, given = ({pair[side] for pair in pairs} for side in (0, 1))
    # One label for each folder, and one folder for each label, only renames the classes.
    return len(own) >= FEWEST_FOLDERS and own.isdisjoint(given) and len(pairs) > len(given)


def _header(path: Path, hints: Hints) -> list[str]:
    """Empty for a file that lists no images."""
    try:
        return read_sheet(path, hints.encoding, [])[0]
    except UsageError:
        return []


def _obvious(rows: Sequence[tuple[int, Row]], offered: Sequence[str], are_given: bool) -> str:
    if not are_given or not rows or any(LABEL in row.cells for _, row in rows):
        return LABEL
    if len(offered) != 1:
        choices = listed(list(offered), 20) or "none"
        raise UsageError(f"--data.labels has no label column: give --data.targets, from {choices}")
    return plain_name(offered[0])


def _cells(
    rows: Sequence[tuple[int, Row]], keys: Sequence[str], images: int
) -> tuple[np.ndarray, np.ndarray]:
    """And where each was read. A later table corrects an earlier one."""
    cells, places = np.full((2, images, len(keys)), None)
    for image, row in rows:
        for column, key in enumerate(keys):
            text = row.cells.get(key)
            # Only among numbers is -1 a value.
            if (cell := "-1" if as_name(text) == "-1" and key != LABEL else as_label(text)) is None:
                continue
            before, place = cells[image, column], places[image, column]
            differs = before and class_key(before) != class_key(cell)
            if differs and _file_of(place) == _file_of(row.place):
                raise UsageError(f"{row.place} says {cell} where {place} says {before}: keep one")
            cells[image, column], places[image, column] = cell, row.place
    return cells, places


def _file_of(place: str) -> str:
    return place.partition(" of ")[2]


def _kind_of(values: Iterable[str], column: str, is_alone: bool = True) -> str:
    values = list(values)
    numbers = [_number(value) for value in values]
    if not is_alone:
        is_binary = all(value.lower() in (*_YES, *_NO, "-1") for value in values)
        return FINDING if is_binary or np.isnan(numbers).mean() > 0.5 else NUMBER
    parts = Counter(class_key(part) for value in values for part in _findings_in(value))
    several = (own for value in values if len(own := _findings_in(value)) > 1)
    if any(parts[class_key(part)] > 1 for own in several for part in own):
        return FINDINGS
    decimals = sum(not number.is_integer() for number in numbers if np.isfinite(number))
    has_many_values = column not in (LABEL, "label") and len(values) > _MOST_GRADES
    is_measured = decimals > _MOST_GRADES or has_many_values
    return NUMBER if is_measured and np.isnan(numbers).mean() < 0.1 else CLASSES


def _as_classes(source: Source, whole: Listing, cells: np.ndarray) -> Source:
    classes = in_order((cell for cell in cells if cell and cell != "-1"), class_key)
    if set(classes) == set(source.classes):
        classes = source.classes
    labels = places_of(list(cells), classes)
    return _cut(replace(source, classes=classes), replace(whole, labels=labels))


def _as_targets(
    source: Source,
    whole: Listing,
    columns: Sequence[Column],
    cells: np.ndarray,
    places: np.ndarray,
    names: Sequence[str] | None,
) -> Source:
    if columns[0][1] == FINDINGS:
        found = [
            {class_key(part): part for part in _findings_in(cell or "")} for cell in cells[:, 0]
        ]
        names = names or in_order((name for own in found for name in own.values()), class_key)
        values = np.array([[class_key(name) in own for name in names] for own in found], np.float32)
        values[cells[:, 0] == None] = np.nan  # noqa: E711
    else:
        values = np.full(cells.shape, np.nan, np.float32)
        for image, column in zip(*cells.nonzero(), strict=True):
            place = places[image, column] or str(whole.items[image])
            values[image, column] = _value(cells[image, column], columns[column], place)
    if len(targets := targets_for(columns, names or ())) > _MOST_TARGETS:
        raise UsageError(
            f"there are {len(targets)} targets, over the limit of {_MOST_TARGETS}: name fewer"
        )
    # Held-out splits keep the share of each image's rarest finding.
    is_found = (values == 1) & [not target.is_number for target in targets]
    rarest = np.where(is_found, is_found.sum(0), np.inf).argmin(1) + 1
    labels = np.where(np.isnan(values).all(1), UNLABELLED, rarest * is_found.any(1))
    whole = replace(whole, labels=labels, values=values)
    return _cut(replace(source, classes=[], targets=targets), whole)


def _value(cell: str, column: Column, place: str) -> float:
    name, kind = column
    if kind == NUMBER and np.isfinite(number := _number(cell)):
        return number
    if kind == FINDING and cell.lower() in (*_YES, *_NO, "-1"):
        return np.nan if cell == "-1" else float(cell.lower() in _YES)
    wanted = "a number" if kind == NUMBER else "1 or 0"
    raise UsageError(f"{place} has {cell!r} for {name}: write {wanted}, or leave it empty")


def _number(cell: str) -> float:
    """With a point or a comma before its decimals."""
    is_plain = re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d{1,2})?", cell)
    return float(cell.replace(",", ".")) if is_plain else np.nan


def _findings_in(cell: str) -> list[str]:
    parts = (part.strip() for part in re.split("[|;]", cell))
    return [part for part in parts if part and part.lower() not in _NOTHING]


def _regrouped(
    whole: Listing, rows: Sequence[tuple[int, Row]], hints: Hints, notes: list[str]
) -> np.ndarray | None:
    """A table's column of patients joins the groups that are known."""
    sites = whole.sites if hints.sites and whole.sites is not None else np.zeros(len(whole))
    named = _named_in(rows, GROUP, sites)
    if not named or hints.group == NO_GROUPS:
        return whole.groups
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    groups = np.arange(len(whole)) if whole.groups is None else whole.groups
    size, numbers = int(groups.max()) + 1, dict[object, int]()
    theirs = [size + numbers.setdefault(name, len(numbers)) for name in named.values()]
    links = np.ones(len(theirs)), (groups[list(named)], theirs)
    graph = coo_array(links, (size + len(numbers),) * 2)
    merged = connected_components(graph, directed=False)[1][groups]
    if len(set(merged)) < len(set(groups)):
        notes.append(f"By the table of labels, the images form {len(set(merged))} groups.")
    return merged


def _named_in(
    rows: Sequence[tuple[int, Row]], column: str, sites: np.ndarray
) -> dict[int, tuple[object, str]]:
    """The site and the cell of each image that has one in that column."""
    cells = ((image, as_site(row.cells.get(column))) for image, row in rows)
    return {image: (sites[image], class_key(cell)) for image, cell in cells if cell}


def _cut(source: Source, whole: Listing) -> Source:
    ends = np.cumsum(list(map(len, source.splits.values())))
    parts = map(whole.take, np.split(np.arange(len(whole)), ends[:-1]))
    return replace(source, splits=dict(zip(source.splits, parts, strict=True)))
