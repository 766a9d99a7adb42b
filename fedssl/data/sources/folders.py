"""Reads folders of images, with a subfolder for each class, and perhaps splits and sites above.

A `Tree` lists a folder's files. A file is known by its `Names`: the names of its folders below the
root, and then its own. An `Entry` is one image with its label, split and site.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedssl.data.sources.exports import CVAT_NO_LABEL
from fedssl.data.sources.folder_roles import separate_masks
from fedssl.data.sources.listing import (
    Entry,
    Hints,
    MaskFiles,
    Source,
    class_key,
    split_named_in,
    split_word_in,
)
from fedssl.data.sources.manifest import add_manifest
from fedssl.data.sources.table import Table
from fedssl.data.sources.tabulating import tabulate
from fedssl.data.sources.walking import Names, Tree, remedy_for
from fedssl.errors import UsageError
from fedssl.runtime.text import listed

# The field of an `Entry` that each role of a metadata file's columns fills.
_FIELDS = {"label": "label", "client": "site", "split": "split"}


def read_tree(tree: Tree, hints: Hints) -> Source:
    """Returns the tree's images, with the labels, splits and sites that their folders give.

    A metadata file among them overrides the folders. Masks are kept apart from the images.
    """
    root = tree.root
    if not tree.images:
        kind = max(sorted(+tree.unread), key=tree.unread.__getitem__, default=None)
        only, remedy = (f", only {kind} files", remedy_for(kind)) if kind else ("", "add some")
        raise UsageError(f"{root} holds no images{only}: {remedy}, or fix --data.source")
    notes: list[str] = []
    metadata = _read_metadata(tree, hints, notes)
    is_described = any(fields.keys() - {"rows"} for fields in metadata.values())
    files = separate_masks(tree, hints.has_targets or is_described, hints)
    notes[:0] = tree.notices()

    entries = []
    if not hints.sites or any("site" in fields for fields in metadata.values()):
        entries = _entries(root, files.images, notes, is_described)
    elif all(split_named_in(top) for top in _by_top_folder(files.images)):
        for top, inside in _by_top_folder(files.images).items():
            entries += _site_entries(root / top, inside, notes, split_named_in(top))
    else:
        entries = _site_entries(root, files.images, notes)
    if metadata:
        entries = [e._replace(**metadata.get(str(Path(str(e.item))), {})) for e in entries]

    source = tabulate(entries)
    source.notes.extend([*notes, *_notes_on_training_folders(root, entries)])
    masks: MaskFiles = {
        _path_of(root, image): [_path_of(root, mask) for mask in its_masks]
        for image, its_masks in files.masks.items()
    }
    unpaired = [_path_of(root, names) for names in files.unpaired]
    is_for_masks = files.is_for_masks or (bool(masks) and len(source.classes) < 2)
    return replace(source, masks=masks, unpaired=unpaired, is_for_masks=is_for_masks)


def _notes_on_training_folders(root: Path, entries: list[Entry]) -> Iterator[str]:
    """Yields a note for folders whose names suggest that they were not meant as they are read."""
    folders = {os.path.dirname(str(e.item)) for e in entries if e.split == "train"}  # noqa: PTH120
    names = {name for folder in folders for name in Path(folder).relative_to(root).parts}
    if held_out := sorted(name for name in names if split_word_in(name) in ("val", "test")):
        yield (
            f"Images in folders named {listed(held_out)} are trained on. If those are splits, put "
            "them beside a train folder and no other."
        )
    if CVAT_NO_LABEL in names:
        yield f"Images in {CVAT_NO_LABEL} have no label: rename it if it is a class."


def read_any_layout(tree: Tree, hints: Hints) -> Source:
    """Returns the images without their masks, whatever the folders are called. None has a label."""
    tree.unread.subtract(Path(names[-1]).suffix.lower() for names in tree.sheets)
    notes, images = tree.notices(), separate_masks(tree, True, hints).images
    source = tabulate([Entry(_path_of(tree.root, names), folders=names[:-1]) for names in images])
    if masks := len(tree.images) - len(images):
        notes.append(f"{masks} masks lie among the images, and are left out.")
    tables = [tree.root.joinpath(*names) for names in sorted(tree.sheets + tree.metadata)]
    return replace(source, notes=notes + source.notes, root=str(tree.root), tables=tables)


def _read_metadata(tree: Tree, hints: Hints, notes: list[str]) -> dict[str, dict[str, Any]]:
    """Returns, under each image's path, the fields of its `Entry` that a metadata file gives."""
    described: dict[str, dict[str, Any]] = {}
    for names in sorted(tree.metadata, key=len):
        path, table = tree.root.joinpath(*names), Table(hints)
        try:
            if path.suffix == ".parquet":
                from fedssl.data.sources.parquet import add_file

                add_file(table, path)
            else:
                add_manifest(table, path)
        except UsageError as error:  # the name is common, and the images do without it
            notes.append(f"{path} is not used: {error}.")
            if path.suffix in (".csv", ".jsonl"):  # if a column of it is asked for, that will stop
                tree.sheets.append(names)
            continue
        entries, classes = table.with_common_classes()
        notes += table.notices()
        fields = ["rows", *(field for role, field in _FIELDS.items() if role in table.roles)]
        for entry in entries:
            label = classes[int(entry.label)] if classes and entry.label else entry.label
            all_fields = entry._replace(label=label)._asdict()
            described[str(entry.item)] = {field: all_fields[field] for field in fields}
        below = (n for n in tree.images if n[: len(names) - 1] == names[:-1])
        unlisted = [file for n in below if (file := str(tree.root.joinpath(*n))) not in described]
        if unlisted and "label" in fields:
            described |= {file: {"label": None} for file in unlisted}
            notes.append(f"{path} gives no label to {len(unlisted)} images: {listed(unlisted)}.")
    return described


def _site_entries(
    root: Path, files: list[Names], notes: list[str], split: str | None = None
) -> list[Entry]:
    """Returns the entries under `root`, which has one subfolder for each site.

    `split` is the split that the name of `root` gives, if it gives one.
    """
    sites = _by_top_folder(files)
    if "" in sites:
        raise UsageError(
            f"{root / sites[''][0][0]} lies in no site's folder: move it, or choose another "
            "--partition than Natural"
        )
    return [
        entry._replace(
            site=site,
            split=split if split in ("val", "test") else entry.split,
            label=None if split == "unlabelled" else entry.label,
        )
        for site, site_files in sites.items()
        for entry in _entries(root / site, site_files, notes)
    ]


def _entries(
    root: Path, files: list[Names], notes: list[str], is_described: bool = False
) -> list[Entry]:
    """Returns the entries of a folder of classes, or of a folder of splits that hold classes.

    Args:
        is_described: Whether a metadata file gives the labels, so a split needs no class folders.
    """
    folders = _by_top_folder(files)
    splits = {name: split_named_in(name) for name in folders if name}
    if len(folders) == 1 and list(splits.values()) == [None]:  # as an archive unpacks
        ((wrapper, inside),) = folders.items()
        if {"train"} < {split_named_in(name) for name in _by_top_folder(inside) if name} - {None}:
            return _entries(root / wrapper, inside, notes, is_described)
    training = [name for name, split in splits.items() if split == "train"]
    holds_classes = any(
        is_described or len(names) > 1 for name in training for names in folders[name]
    )
    # Among vehicles "train" is a class. It is a split if it holds classes, or only splits join it.
    if not splits or not (all(splits.values()) or holds_classes):
        return [
            Entry(_path_of(root, names), "train", _class_of(names), folders=_folders_of(names))
            for names in files
        ]
    if stray := next((name for name, split in splits.items() if not split), None):
        raise UsageError(
            f"{root / stray} is not named train, val, test or unlabelled: rename or move it"
        )
    if not training and "unlabelled" not in splits.values():
        raise UsageError(f"{root} has no train folder: add one, or give a folder of classes")
    trained_classes = {
        class_key(_class_of(names) or "").lower() for name in training for names in folders[name]
    }
    entries = []
    for name, split_files in folders.items():
        folder, split, labels = root / name, splits.get(name), list(map(_class_of, split_files))
        # Such as test/images/, which is no class.
        has_classes = any(label and class_key(label).lower() in trained_classes for label in labels)
        if any(labels) and not has_classes and split != "unlabelled":
            notes.append(
                f"The images in {folder} have no labels: training has none of its classes."
            )
        entry_split = split if split in ("val", "test") else "train"
        for names, label in zip(split_files, labels, strict=True):
            label = label if has_classes and split != "unlabelled" else None
            entries.append(
                Entry(_path_of(folder, names), entry_split, label, folders=_folders_of(names))
            )
    return entries


def _by_top_folder(files: list[Names]) -> dict[str, list[Names]]:
    """Returns the files under each top folder. Those that lie loose come under the empty name."""
    folders: dict[str, list[Names]] = {}
    for names in files:
        top, rest = (names[0], names[1:]) if len(names) > 1 else ("", names)
        folders.setdefault(top, []).append(rest)
    return folders


def _class_of(names: Names) -> str | None:
    """Returns a file's top folder as its class, or None if it has none or that means unlabelled."""
    if len(names) < 2 or names[0] == CVAT_NO_LABEL or split_named_in(names[0]) == "unlabelled":
        return None
    return names[0]


def _folders_of(names: Names) -> Names:
    """Returns a file's folders, without a top one that only marks it as unlabelled."""
    return names[:-1] if _class_of(names) else names[1:-1]


def _path_of(root: Path, names: Names) -> str:
    return os.path.join(root, *names)  # noqa: PTH118 - several times quicker than Path
