"""Reads what is to be predicted of each image: one class, or several findings and numbers.

A target is one finding (present or absent) or one number. `kinds.py` lists the kinds of column. A
key is the name under which a column is looked up in a table's row, or `LABEL` for the table's label
column, whatever its name. A gap is a cell that stands for a missing value, such as an empty one.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedssl.data.holding_out import joined
from fedssl.data.images import UNLABELLED, Target
from fedssl.data.sources.cells import Cell, as_name, gaps_among_classes, is_gap
from fedssl.data.sources.columns import LABEL, Header, plain_name
from fedssl.data.sources.findings import check_count, read_finding, read_findings
from fedssl.data.sources.folder_roles import are_classes
from fedssl.data.sources.kinds import (
    CLASSES,
    FINDING,
    FINDINGS,
    KINDS,
    NO_NUMBER,
    NUMBER,
    TICKS,
    kind_among_several,
    kind_of_single,
)
from fedssl.data.sources.label_tables import columns_beside, with_tables
from fedssl.data.sources.listing import Entry, Hints, Source, class_key, in_order, places_of
from fedssl.data.sources.numbers import marks_by_table, read_numbers
from fedssl.errors import UsageError
from fedssl.runtime.text import listed


class Column(NamedTuple):
    """A column to predict, with its kind if the user stated one."""

    name: str
    kind: str | None


def columns_in(given: str | Sequence[str] | None) -> list[Column]:
    """Returns the columns that `--data.targets` names, each as NAME or NAME:KIND."""
    texts = given.split(",") if isinstance(given, str) else given or ()
    columns = []
    for text in filter(None, map(str.strip, texts)):
        name, _, kind = text.rpartition(":")
        columns.append(Column(name, kind) if name and kind in KINDS else Column(text, None))
    return columns


def targets_for(columns: Sequence[Column], names: Sequence[str]) -> list[Target]:
    """Returns the findings and numbers to predict, from the columns' stated kinds alone.

    The list is empty for a single column of classes, or of no stated kind. A single column of the
    kind `findings` gives one target for each of `names`.
    """
    if len(columns) == 1 and columns[0].kind in (None, CLASSES):
        return []
    if len(columns) == 1 and columns[0].kind == FINDINGS:
        return [Target(name) for name in names]
    return [Target(name, kind == NUMBER) for name, kind in columns]


def with_targets(
    source: Source,
    tables: Sequence[Path],
    columns: Sequence[Column],
    names: Sequence[str] | None,
    hints: Hints,
) -> Source:
    """Returns the source labelled from these tables, with classes or with findings and numbers.

    A table's label replaces the one that the source gave an image, such as its folder's name.

    Args:
        tables: The files that `--data.labels` names. A later one corrects an earlier one.
        columns: The columns to predict. By default it is the label column, or the only other one.
        names: The run's classes or findings, if it states them.
    """
    wanted = [column.name for column in columns]
    if hints.group_column:
        wanted.append(hints.group_column)
    source, added_tables = with_tables(source, tables, wanted, hints)
    if not (tables or columns):
        return _with_own_labels(source, names, hints)
    entries = source.all_entries()
    headers = list({row.header: None for entry in entries for row in entry.rows}) + added_tables
    keys = [_key_of(column, headers, source, hints) for column in columns] or [
        _default_key(added_tables)
    ]
    keeps_own_labels = keys == [LABEL] or not columns
    cells = [_cells(entries, key, added_tables if keeps_own_labels else None) for key in keys]
    if not _has_class_folders(entries, cells[0], keys[0]):
        entries = [entry._replace(label=None) if entry.is_in_class else entry for entry in entries]
    source = replace(source, entries=entries)
    is_chosen = bool(columns) or keys != [LABEL]
    if keeps_own_labels:  # the source's own labels stay where no table has one
        merged = {cell.image: cell for cell in _own_cells(source, added_tables)}
        merged |= {c.image: c for c in cells[0] if not is_gap(c.text) or c.image not in merged}
        cells = [list(merged.values())]
    columns = columns or [Column("label" if keys == [LABEL] else keys[0], None)]
    if len(columns) == 1:
        kind = columns[0].kind or _kind_of(cells[0], keys[0], names, is_chosen, hints)
        return _as_single(source, columns[0], kind, cells[0], names, hints)
    if must_be_alone := next((f"{n}:{k}" for n, k in columns if k in (CLASSES, FINDINGS)), None):
        raise UsageError(f"--data.targets {must_be_alone} must be alone: drop the others")
    kinds = [
        kind or kind_among_several(of_column)
        for (_, kind), of_column in zip(columns, cells, strict=True)
    ]
    return _as_targets(source, columns, kinds, cells, names, hints)


def _as_single(
    source: Source,
    column: Column,
    kind: str,
    cells: Sequence[Cell],
    names: Sequence[str] | None,
    hints: Hints,
) -> Source:
    """Returns the source labelled from one column's cells, which are read as this `kind`."""
    if kind != CLASSES:
        return _as_targets(source, [column], [kind], [cells], names, hints)
    name, _ = column
    return _as_classes(replace(source, columns=[f"{name}:{CLASSES}"]), name, cells, names)


def _with_own_labels(source: Source, names: Sequence[str] | None, hints: Hints) -> Source:
    """Returns the source labelled from its own label column, where no other labels are given.

    That column was first read as classes. It is read again if it holds findings or a number.
    """
    cells = _own_cells(source, []) if source.entries else []
    if (kind := _kind_of(cells, LABEL, names, is_chosen=False, hints=hints)) != CLASSES:
        return _as_single(source, Column("label", None), kind, cells, names, hints)
    if not source.classes or not any(cell.row for cell in cells):
        return source
    labels = np.concatenate([listing.labels for listing in source.splits.values()])
    return replace(source, readings=[_describe_classes("label", source.classes, labels)])


def _key_of(column: Column, headers: Sequence[Header], source: Source, hints: Hints) -> str:
    """Returns the key under which to look up this column in a row: its name, or `LABEL`.

    It raises `UsageError` if no table has the column, unless the user stated its kind.
    """
    name, kind = column
    if any(header.position(name) is not None for header in headers):
        return name
    if plain_name(name) == "label":
        return LABEL
    if kind:  # a site without labels takes part in a run that states its targets
        return name
    offered = [name for header in headers for name in header.offered]
    choices = list(dict.fromkeys(offered + columns_beside(source, hints)))
    raise UsageError(
        f"--data.targets {name} is no column: choose among {listed(choices, 20) or 'none'}"
    )


def _default_key(headers: Sequence[Header]) -> str:
    """Returns the key of the column to predict where the user names none."""
    if any("label" in header.roles for header in headers):
        return LABEL
    offered = list({name: None for header in headers for name in header.offered})
    if len(offered) != 1:
        choices = listed(offered, 20) or "none"
        raise UsageError(f"--data.labels has no label column: give --data.targets, from {choices}")
    return offered[0]


def _cells(entries: Sequence[Entry], key: str, only: Sequence[Header] | None = None) -> list[Cell]:
    """Returns the cell in the column `key` for each image that has one.

    Where several tables have the image, the last one wins, unless its value is missing. Two rows of
    one table that disagree raise `UsageError`. `only` limits the tables to those with these
    headers.
    """
    cells = []
    for image, entry in enumerate(entries):
        latest: Cell | None = None
        for row in entry.rows:
            if (only is not None and row.header not in only) or (text := row.get(key)) is None:
                continue
            if latest and latest.row and not is_gap(latest.text):
                if is_gap(text):
                    continue
                if latest.row.header is row.header and not _are_same(latest.text, text):
                    raise UsageError(
                        f"{row.place} says {text} where {latest.row.place} says {latest.text}: "
                        "keep one"
                    )
            latest = Cell(image, text, row)
        if latest:
            cells.append(latest)
    return cells


def _are_same(first: str, second: str) -> bool:
    return class_key(as_name(first) or "") == class_key(as_name(second) or "")


def _own_cells(source: Source, added_tables: Sequence[Header]) -> list[Cell]:
    """Returns the labels that the source had before any label table was added to it.

    Each comes from the image's row in the source itself, or else from its class. `added_tables`
    holds the headers of the added tables, whose rows are ignored.
    """
    labels = np.concatenate([listing.labels for listing in source.splits.values()]).tolist()
    cells = []
    for image, (entry, label) in enumerate(zip(source.all_entries(), labels, strict=True)):
        row = entry.rows[0] if entry.rows and entry.rows[0].header not in added_tables else None
        at = row.header.roles.get("label") if row else None
        if row and at is not None and at not in row.header.class_columns:
            cells.append(Cell(image, row.cells[at], row))
        elif entry.label is not None and label != UNLABELLED:
            cells.append(Cell(image, source.classes[label], None))
    return cells


def _has_class_folders(entries: Sequence[Entry], cells: Sequence[Cell], key: str) -> bool:
    """Whether the images' top folders name classes, judged by comparing them with the tables.

    The tables' label column is compared if it has values, and otherwise `cells`, of column `key`.
    """
    labels = [cell for cell in _cells(entries, LABEL) if not is_gap(cell.text)]
    known = {c.image: as_name(c.text) for c in labels or cells if not is_gap(c.text)}
    pairs = [
        (entry.folders[0], known.get(k)) for k, entry in enumerate(entries) if entry.is_in_class
    ]
    return are_classes(pairs, is_label_column=bool(labels) or key == LABEL)


def _kind_of(
    cells: Sequence[Cell], key: str, names: Sequence[str] | None, is_chosen: bool, hints: Hints
) -> str:
    """Infers which of `KINDS` the only predicted column has, such as classes or a number.

    Args:
        cells: The column's cells.
        key: The column's name, or `LABEL`.
        names: The run's classes or findings, if it states them. Numbers are then classes.
        is_chosen: Whether the column is not just the default label column.
        hints: The user's options for reading the source.
    """
    if boxes := next((cell for cell in cells if cell.text.startswith(("[{", '{"'))), None):
        hints.refuse(
            f"{boxes.quoted('its label')}: label whole images, as boxes and outlines are not "
            "supported"
        )
    header = next((cell.row.header for cell in cells if cell.row), None)
    at = header.position(key) if header else None
    if header and at in header.class_columns:
        return CLASSES
    column = "label" if not header or at is None else header.names[at]
    kind = kind_of_single(cells, column, is_chosen, hints)
    if names and kind == NUMBER:
        return CLASSES
    is_label = key in (LABEL, "label")
    if kind in (NUMBER, FINDINGS) and hints.rules.keeps_as_classes(cells, is_label):
        hints.refuse(f"{column} holds no classes, and is read as by --data.targets {column}:{kind}")
        return CLASSES
    return kind


def _as_classes(
    source: Source, column: str, cells: Sequence[Cell], stated: Sequence[str] | None
) -> Source:
    """Returns the source with these cells as its labels. `stated` are the run's classes, if any."""
    names = {text: as_name(text) or "" for text in {cell.text for cell in cells}}
    may_be_signed = "-1" in stated if stated else True
    declared = {cell.text for cell in cells if not cell.row} | set(stated or ())
    gaps = gaps_among_classes(set(names.values()), may_be_signed) - declared
    classes = in_order(set(names.values()) - gaps, class_key)
    if set(classes) == set(source.classes):
        classes = source.classes
    labels = np.full(len(source.entries), UNLABELLED, np.int64)
    labels[[cell.image for cell in cells]] = places_of([names[c.text] for c in cells], classes)
    remarks = [f"{gap} is no label" for gap in sorted(gaps - {""})]
    readings = [_describe_classes(column, classes, labels, remarks)]
    return _with_labels(replace(source, classes=classes, readings=readings), labels)


def _as_targets(
    source: Source,
    columns: Sequence[Column],
    kinds: Sequence[str],
    cells: Sequence[Sequence[Cell]],
    names: Sequence[str] | None,
    hints: Hints,
) -> Source:
    """Returns the source labelled with findings and numbers.

    `kinds[i]` and `cells[i]` belong to `columns[i]`. `names` are the run's findings, if stated.
    """
    images = len(source.entries)
    if kinds[0] == FINDINGS:
        targets, values, remarks = _read_listed_findings(columns[0].name, cells[0], names, images)
    else:
        targets, values, remarks = _read_target_columns(columns, kinds, cells, images, hints)
    source = replace(
        source,
        classes=[],
        targets=targets,
        columns=[f"{column.name}:{kind}" for column, kind in zip(columns, kinds, strict=True)],
        readings=list(map(_describe_target, targets, values.T, remarks)),
    )
    return _with_labels(source, _strata(targets, values), values)


class _ReadTargets(NamedTuple):
    """The findings and numbers that were read from a table.

    Attributes:
        targets: The T targets.
        values: An images x T array, with NaN where a value is missing.
        remarks: For each target, notes for the user on how it was read.
    """

    targets: list[Target]
    values: np.ndarray
    remarks: list[list[str]]


def _read_listed_findings(
    column: str, cells: Sequence[Cell], stated: Sequence[str] | None, images: int
) -> _ReadTargets:
    """Reads one column whose cells list findings. `stated` are the run's findings, if any."""
    names, by_cell = read_findings(cells, stated)
    if not names:
        raise UsageError(f"{column} lists no finding: fill it in, or fix --data.targets")
    values = np.full((images, len(names)), np.nan, np.float32)
    values[[cell.image for cell in cells]] = by_cell
    remarks = [[f"from the lists in {column}"]] * len(names)
    return _ReadTargets([Target(name) for name in names], values, remarks)


def _read_target_columns(
    columns: Sequence[Column],
    kinds: Sequence[str],
    cells: Sequence[Sequence[Cell]],
    images: int,
    hints: Hints,
) -> _ReadTargets:
    """Reads each column as one finding or one number."""
    check_count(len(columns))
    targets = [Target(c.name, kind == NUMBER) for c, kind in zip(columns, kinds, strict=True)]
    values, all_remarks = np.full((images, len(columns)), np.nan, np.float32), []
    marks = marks_by_table([cells[at] for at, target in enumerate(targets) if target.is_number])
    for at, column in enumerate(columns):
        filled = cells[at]
        if targets[at].is_number:
            filled = [c for c in filled if not is_gap(c.text) and c.text.lower() not in NO_NUMBER]
            by_cell, remarks = read_numbers(filled, column.name, marks, hints)
        else:
            empty_is_absent = {TICKS: True, FINDING: False}.get(column.kind or "")
            by_cell, remarks = read_finding(filled, column.name, empty_is_absent, hints)
        values[[cell.image for cell in filled], at] = by_cell
        all_remarks.append(remarks)
    return _ReadTargets(targets, values, all_remarks)


def _strata(targets: Sequence[Target], values: np.ndarray) -> np.ndarray:
    """Returns one integer for each image, by which to stratify the validation and test splits.

    It is 1 + the index of the image's rarest finding, 0 if the image has no finding, and -1 if all
    of its values are missing.
    """
    is_present = (values == 1) & [not target.is_number for target in targets]
    rarest = np.where(is_present, is_present.sum(axis=0), np.inf).argmin(axis=1)
    strata = np.where(is_present.any(axis=1), rarest + 1, 0)
    return np.where(np.isnan(values).all(axis=1), UNLABELLED, strata)


def _with_labels(source: Source, labels: np.ndarray, values: np.ndarray | None = None) -> Source:
    """Returns the source with a new label, and a new row of target values, for every image."""
    return source.with_whole(
        replace(joined(list(source.splits.values())), labels=labels, values=values)
    )


def _describe_classes(
    column: str, classes: Sequence[str], labels: np.ndarray, remarks: Sequence[str] = ()
) -> str:
    """Returns the line that tells the user how a column was read as classes."""
    counts = Counter(labels.tolist())
    each = listed([f"{name} ({counts[label]})" for label, name in enumerate(classes)], 6)
    facts = [each or "no values", *remarks]
    if counts[UNLABELLED]:
        facts.append(f"{counts[UNLABELLED]} images have no label")
    if len(classes) > 10 and all(name.isdecimal() for name in classes):
        facts.append(f"--data.targets {column}:number reads it as a number")
    return f"{column} is read as {len(classes)} classes: {'; '.join(facts)}."


def _describe_target(target: Target, values: np.ndarray, remarks: Sequence[str]) -> str:
    """Returns the line that tells the user how a finding or a number was read."""
    known = values[~np.isnan(values)]
    if not len(known):
        facts = ["no values"]
    elif target.is_number:
        facts = [f"{len(known)} values from {known.min():.7g} to {known.max():.7g}"]
    else:
        facts = [f"{int(known.sum())} present and {int((known == 0).sum())} absent"]
    facts += remarks
    if len(known) and (missing := len(values) - len(known)):
        facts.append(f"{missing} {'image is' if missing == 1 else 'images are'} not assessed")
    kind = "a number" if target.is_number else "a finding"
    return f"{target.name} is read as {kind}: {'; '.join(facts)}."
