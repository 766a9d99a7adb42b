"""Gives a source segmentation masks as its labels, or the two classes good and defect."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedssl.data.holding_out import joined
from fedssl.data.images import UNLABELLED
from fedssl.data.sources.cells import is_gap
from fedssl.data.sources.columns import Row, plain_name
from fedssl.data.sources.folder_roles import is_container
from fedssl.data.sources.listing import (
    Entry,
    Hints,
    MaskFiles,
    Source,
    class_key,
    file_of,
    split_named_in,
    with_entries,
)
from fedssl.data.sources.table import Table
from fedssl.errors import UsageError
from fedssl.runtime.text import listed

GOOD_AND_DEFECT = ["good", "defect"]

_MASK_COLUMNS = ("mask", "maskpath", "maskfile", "maskfilename", "segmentation", "segmentationmask")


def are_masks_meant(source: Source, hints: Hints) -> bool:
    """Returns whether the source has masks, and nothing else to predict."""
    if hints.has_targets or not hints.rules.finds_masks:
        return False
    has_column = any(_mask_cell(row) for entry in source.entries for row in entry.rows)
    return source.is_for_masks or (has_column and not source.classes[1:] and _names_files(source))


def with_masks(source: Source, hints: Hints) -> Source:
    """Returns the source with the masks that its tables name too, and without any other label.

    Each image with a mask gets the label 0, which only guides the splits.
    """
    if source.unpaired:
        raise UsageError(
            f"the mask {source.unpaired[0]} has no image of its name: add that, or rename or "
            "remove the mask"
        )
    files, table = dict(source.masks), Table(hints)
    for entry in source.entries:
        for row in entry.rows:
            if cell := _mask_cell(row):
                files[file_of(entry.item)] = [_located(cell, row, table)]
    entries = [_as_unlabelled(entry) for entry in source.entries]
    source = replace(source, masks=files, classes=[], columns=["mask"], readings=[])
    return _relabelled(source, entries, [0 if _has_mask(e, files) else UNLABELLED for e in entries])


def with_good_class(source: Source, good: str) -> Source:
    """Returns the source with two classes: 0 for the class named `good`, and 1 for all others."""
    entries = [_with_folders_label(_in_named_split(entry)) for entry in source.all_entries()]
    labels = joined(list(source.splits.values())).labels.tolist()
    names: list[str | None] = []
    for entry, before, label in zip(entries, source.all_entries(), labels, strict=True):
        if entry != before:  # its folder has only now given it a label
            names.append(entry.label)
        else:
            names.append(None if label == UNLABELLED else source.classes[label])
    keys = [name and class_key(name) for name in names]
    if class_key(good) not in keys:
        raise UsageError(
            f"no image is of the class {good}, among {listed(source.classes) or 'none'}: put the "
            f"good images in a folder {good}/, or name their class in --data.good"
        )
    defect_classes = sorted({name for name in names if name and class_key(name) != class_key(good)})
    readings = []
    if defect_classes not in ([], ["defect"]):
        readings.append(f"Images of {listed(defect_classes, 10)} count as defects.")
    source = replace(source, classes=list(GOOD_AND_DEFECT), readings=readings)
    new_labels = [UNLABELLED if not key else int(key != class_key(good)) for key in keys]
    return _relabelled(source, entries, new_labels)


def _relabelled(source: Source, entries: list[Entry], labels: list[int]) -> Source:
    """Returns the source with these entries and labels, and without notes on its old classes."""
    whole = replace(joined(list(source.splits.values())), labels=np.array(labels, np.int64))
    # These were said of the folders as classes.
    outdated = ("masks are left out", "are trained on. If those", "training has none of its")
    notes = [note for note in source.notes if not any(words in note for words in outdated)]
    return with_entries(replace(source, notes=notes), entries, whole)


def _in_named_split(entry: Entry) -> Entry:
    """Returns the entry in the split that its top folder names, if that was taken for a class.

    That happens to a folder such as `test/` beside `good/` or `images/`.
    """
    if not entry.is_in_class or not (split := split_named_in(entry.folders[0])):
        return entry
    folders = entry.folders[1:]
    split = split if split in ("val", "test") else entry.split
    return entry._replace(split=split, label=folders[0] if folders else None, folders=folders)


def _with_folders_label(entry: Entry) -> Entry:
    """Returns a held-out entry with its top folder as its label, if it has none.

    The reader of folders drops the labels of a held-out split that shares no class with training,
    as a test set of defects may not. This restores them.
    """
    is_held_out = entry.split != "train" and not entry.is_listed
    if entry.label or not (is_held_out and entry.folders) or is_container(entry.folders[0]):
        return entry
    return entry._replace(label=entry.folders[0])


def _as_unlabelled(entry: Entry) -> Entry:
    """Returns the entry without its label, and without folders such as `images`."""
    entry = _in_named_split(entry)
    folders = tuple(name for name in entry.folders if not is_container(name))
    return entry._replace(label=None, folders=entry.folders if entry.is_listed else folders)


def _has_mask(entry: Entry, files: MaskFiles) -> bool:
    return file_of(entry.item) in files


def _mask_cell(row: Row) -> str | None:
    """Returns what a row has in a column that is named for masks, if anything."""
    names = (name for name in row.header.names if plain_name(name) in _MASK_COLUMNS)
    cell = row.get(name) if (name := next(names, None)) else None
    return None if cell is None or is_gap(cell) else cell


def _names_files(source: Source) -> bool:
    """Whether the `mask` column holds file names, and not labels such as yes and no."""
    cells = (_mask_cell(row) for entry in source.entries for row in entry.rows)
    return any(Path(cell).suffix[1:2].isalpha() for cell in cells if cell)


def _located(cell: str, row: Row, table: Table) -> str:
    """Returns the path of the mask that a cell names, and refuses one that is no file."""
    folder = Path(row.header.table).parent
    if (file := table.locate(cell, folder)) is None:
        raise UsageError(
            f"{row.place} names the mask {cell!r}, which is no file: give paths from "
            f"{folder.resolve()}, or empty the cell"
        )
    return file
