"""Finds groups: images that belong together, as one patient's do, and must stay in one split.

A `Grouping` is one way to tell them, such as by a column, by DICOM's PatientID, by folders or by
file names. Unless the user names one, the most reliable that fits the images is taken.

An `Entry` is what folders and tables say of one image. `labels` and a grouping's keys have one
value for each entry. Images with equal keys are in one group, and None is in no group.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedssl.data import slides
from fedssl.data.holding_out import joined, merged_groups, rows_by_site
from fedssl.data.images import UNLABELLED
from fedssl.data.sources import group_columns
from fedssl.data.sources.columns import plain_name
from fedssl.data.sources.folder_roles import FEWEST_GROUPS, are_identifiers, is_container
from fedssl.data.sources.group_columns import restates, values_in
from fedssl.data.sources.listing import (
    NO_GROUPS,
    Embedded,
    Entry,
    Frame,
    Hints,
    Listing,
    Source,
    file_of,
    name_key,
    name_of,
    split_named_in,
    whole_of,
)
from fedssl.runtime.text import listed

# What the names of one video's frames, one patient's images or one picture's copies start with.
_SHARED_STARTS = re.compile(
    r"(?P<anywhere>.+?[._](?:mp4|avi|mov|mkv|webm|mpe?g|wmv)(?=[-_. #\d])"
    r"|(?:.*?[-_ ])?(?:patient|subject|participant)[-_ ]?\d+(?=[-_ ]|\.\D*\d)"
    r"|(?:sub|case|person)[-_ ]?\d+(?=[-_. ]\D*\d))"
    r"|(?P<in_split>.+?(?=[-_. ](?:frame|slice|tile|patch)[-_ ]?\d)|.+(?=\.rf\.[0-9a-f]{32})"
    r"|(?:(?:p|pt|pat)\d{1,4}|(?:subj|sub|case|person|video|vid|clip|slide)[-_ ]?\d{1,4})(?=[-_ ]))"
)

# A value for each image. Images with the same one belong together, and None joins nothing.
Keys = Sequence[Hashable]


class Grouping(NamedTuple):
    """One way to tell the groups.

    Attributes:
        name: What a note calls it, such as "their folders".
        keys: One for each image, which is None if the image is in no group.
        column: The column that the keys come from, if any.
        may_be_patients: Whether its groups may be whole patients, and not parts or batches.
        warning: What speaks against it, for the user to read.
    """

    name: str
    keys: Keys
    column: str | None = None
    may_be_patients: bool = False
    warning: str = ""


def with_groups(source: Source, hints: Hints) -> Source:
    """Returns the source with a group number for each image.

    Each site's grouping is chosen separately, as it would be on the site's own machine. A patient
    who is at two sites has the same number at both. The frames, slices or tiles of one file are
    always one group, though `--data.group none` parts the frames of a stack.
    """
    if not source.entries and not hints.group_column:
        return source
    entries, whole = source.all_entries(), joined(list(source.splits.values()))
    items, apart = [entry.item for entry in entries], np.arange(len(whole))
    if hints.group == NO_GROUPS:
        parts = [(row, file_of(item)) for row, item in enumerate(items) if whole_of(item) != item]
        return source.with_whole(replace(whole, groups=merged_groups(apart, parts)))

    links: list[tuple[int, Hashable]] = [
        (row, item.file) for row, item in enumerate(items) if isinstance(item, Frame)
    ]
    labels, notes, groupings = _labels_of(whole), list[str](), list[Grouping]()
    by_site = rows_by_site(whole.sites, len(source.sites)) if hints.sites and source.sites else []
    for rows in filter(len, by_site or [apart]):
        at_site = [entries[row] for row in rows], [labels[row] for row in rows]
        for grouping in _groupings_at_site(*at_site, source, hints, notes):
            groupings.append(grouping)
            # Two tables may call the column of patients differently.
            kind = "column" if grouping.column else grouping.name
            links += [(row, (kind, k)) for row, k in zip(rows, grouping.keys, strict=True) if k]
    if hints.group_column:
        notes += _check_group_column(groupings, entries, hints)
    groups = merged_groups(apart, links)

    if names := sorted({grouping.name for grouping in groupings if any(grouping.keys)}):
        count = len(np.unique(groups))
        too_few = ", and too few to hold out a share" if count < 3 else ""
        notes.insert(
            0,
            f"The images form {count} groups by {' and '.join(names)}, which splits keep whole"
            f"{too_few}. --data.group changes that.",
        )
    if not hints.has_targets:
        used = {plain_name(grouping.column or "") for grouping in groupings}
        notes += _notes_on_unused_columns(entries, used)
    source = replace(source, notes=[*dict.fromkeys(notes), *source.notes])
    return source.with_whole(replace(whole, groups=groups))


def _groupings_at_site(
    entries: Sequence[Entry], labels: Keys, source: Source, hints: Hints, notes: list[str]
) -> list[Grouping]:
    """Returns the groupings for one site's images, and adds to `notes` what is in doubt."""
    if hints.group:
        groupings = [_chosen_grouping(entries, labels, source, hints)]
    else:
        groupings = _guessed_groupings(entries, labels, source)
    notes += [grouping.warning for grouping in groupings if grouping.warning]
    if not groupings:
        notes += _notes_on_possible_groups(entries, labels)
    elif groupings[0].column:
        group_columns.refuse_merged_cells(entries, groupings[0].column, hints)
    return groupings


def group_names(source: Source, hints: Hints, classes: Sequence[str]) -> tuple[list[str], str]:
    """Returns each image's group name, and a phrase for how groups were found, for `predict`.

    No label helps here. Unless the user or a column says otherwise, a group is a file of several
    images, or else those of one folder whose names start alike.

    Args:
        classes: The model's. A folder that is named as one, or as a split, is above the groups.
    """
    entries = [entry._replace(label=None) for entry in source.all_entries()]
    labels = [None] * len(entries)
    if hints.group == NO_GROUPS:
        return [name_of(entry.item) for entry in entries], "nothing"
    grouping: Grouping | None
    if hints.group_column:
        grouping = _chosen_grouping(entries, labels, source, hints)
    elif hints.group:
        depth, class_keys = int(hints.group.partition(":")[2] or 1), set(map(name_key, classes))
        grouping = Grouping(
            "their folders", [_folder_of_group(e, depth, class_keys, source.root) for e in entries]
        )
    else:
        groupings = _groupings_that_fit(
            [entry._replace(folders=()) for entry in entries], labels, source
        )
        grouping = next(
            (grouping for grouping in groupings if grouping.column or grouping.may_be_patients),
            None,
        )
    if grouping and hints.group_column:
        list(_check_group_column([grouping], entries, hints))

    def group_name(entry: Entry, key: Hashable) -> str:
        if isinstance(key, tuple):
            return "/".join(key)
        if key or grouping or isinstance(entry.item, Frame) or slides.is_slide(str(entry.item)):
            return str(key or name_of(file_of(entry.item)))
        if not (start := _shared_start(entry)):
            return _parent(entry) or "."
        return os.path.join(_parent(entry), start[1] if isinstance(start, tuple) else str(start))  # noqa: PTH118

    keys = grouping.keys if grouping else labels
    return list(
        map(group_name, entries, keys)
    ), grouping.name if grouping else "their files, folders and names"


def _folder_of_group(entry: Entry, depth: int, classes: set[str], root: str) -> str:
    """Returns an image's folder at this depth below any that are named as classes or splits."""
    folders = Path(os.path.relpath(_parent(entry) or ".", root)).parts
    levels = list(enumerate(folders, start=1))
    above = [level for level, name in levels if name_key(name) in classes or split_named_in(name)]
    below = [level for level, name in levels[max(above, default=0) :] if not is_container(name)]
    return str(Path(root, *folders[: below[:depth][-1] if below else None]))


def _labels_of(whole: Listing) -> list[Hashable]:
    """Returns each image's class number, or the bytes of its findings and numbers, or None."""
    labels = whole.labels.tolist()
    predicted = labels if whole.values is None else [row.tobytes() for row in whole.values]
    return [
        None if label == UNLABELLED else value
        for label, value in zip(labels, predicted, strict=True)
    ]


def _chosen_grouping(
    entries: Sequence[Entry], labels: Keys, source: Source, hints: Hints
) -> Grouping:
    """Returns the grouping by the column or the folder depth that `--data.group` names."""
    if column := hints.group_column:
        keys = values_in(entries, column)
        if plain_name(column) in ("patient", "patientid"):
            keys = [key or entry.patient or None for key, entry in zip(keys, entries, strict=True)]
        return Grouping(f"the column {column}", keys, column)
    depth = int((hints.group or "").partition(":")[2] or 1)
    below = [
        _meaningful_folders(
            entry, source.classes[label] if isinstance(label, int) else None, source.root
        )
        for entry, label in zip(entries, labels, strict=True)
    ]
    while len({folders[:depth] for folders in below}) == 1 < len(set(below)):
        hints.refuse(
            f"--data.group {hints.group} makes one group of all the images in "
            f"{'/'.join(below[0][:depth])}: give folder:{depth + 1} for the folders within it"
        )
        depth += 1
    folder_keys = [
        folders[:depth] or _parent(entry) for entry, folders in zip(entries, below, strict=True)
    ]
    return Grouping("folder", folder_keys)


def _meaningful_folders(entry: Entry, label: str | None, root: str) -> tuple[str, ...]:
    """Returns an image's folders, without its split's, site's, class's and any like `images`."""
    folders = entry.folders
    if entry.is_listed and folders:
        folders = Path(os.path.relpath(Path(*folders), root)).parts
        folders = tuple(name for name in folders if name not in ("..", entry.site))
    folders = tuple(name for name in folders if not (split_named_in(name) or is_container(name)))
    return _without(
        folders, next((n for n in folders if name_key(n) == name_key(label or "")), None)
    )


def _guessed_groupings(entries: Sequence[Entry], labels: Keys, source: Source) -> list[Grouping]:
    """Returns the likeliest grouping, and further ones while a column covers only some images.

    If the last is by something smaller than a patient, such as a lesion, a grouping by patients
    that contains its groups replaces it.
    """
    chosen, groupings = [], _groupings_that_fit(entries, labels, source)
    for grouping in groupings:
        chosen.append(grouping)
        if not grouping.column or all(_has_column(entry, grouping.column) for entry in entries):
            break
    if chosen and group_columns.is_below_individual(chosen[-1].column or ""):
        parts = chosen[-1]
        chosen[-1] = next(
            (grouping for grouping in groupings if _are_patients_of(grouping, parts)), parts
        )
    return chosen


def _are_patients_of(grouping: Grouping, parts: Grouping) -> bool:
    """Whether each of the lesions or slides in `parts` lies in one of the grouping's groups."""
    are_larger = grouping.may_be_patients and _count_groups(grouping.keys) < _count_groups(
        parts.keys
    )
    return are_larger and all(grouping.keys) and _lie_within(parts.keys, grouping.keys)


def _has_column(entry: Entry, column: str) -> bool:
    return any(row.get(column) is not None for row in entry.rows)


def _groupings_that_fit(
    entries: Sequence[Entry], labels: Keys, source: Source
) -> Iterator[Grouping]:
    """Yields the groupings that fit these images, the most reliable first.

    The order is: columns named like groups, DICOM's PatientID, a column whose values repeat as
    patients do, folders, DICOM's study, and file names.
    """
    predicted = {plain_name(column.rpartition(":")[0]) for column in source.columns}
    columns = [name for name in _columns_without_role(entries) if plain_name(name) not in predicted]
    for column in group_columns.named_columns(columns):
        if group_columns.holds_groups(column, keys := values_in(entries, column), labels):
            yield Grouping(f"the column {column}", keys, column)
    folders = _folder_keys(entries, labels)
    patients = [entry.patient for entry in entries]
    # An export may give all the images of a class one made-up patient.
    if _count_groups(patients) > 1 and not (folders and restates(patients, labels)):
        or_studies = [entry.patient or entry.study for entry in entries]
        yield Grouping("DICOM's PatientID", or_studies, may_be_patients=True)
    repeating = (
        Grouping(f"the column {column}", keys, column, may_be_patients=True)
        for column in columns
        if group_columns.may_repeat_as_groups(entries, column)
        and group_columns.repeats_as_groups(column, keys := values_in(entries, column), labels)
    )
    # The column with the largest groups, as a patient has several visits.
    coarsest = min(repeating, key=lambda grouping: _count_groups(grouping.keys), default=None)
    if coarsest and not (folders and _lie_within(coarsest.keys, folders)):
        yield _within_given_splits(coarsest, entries)
    if folders:
        names = {key[-1] for key in folders if isinstance(key, tuple)}
        yield Grouping("their folders", folders, may_be_patients=are_identifiers(names))
    studies = [entry.study for entry in entries]
    if 1 < _count_groups(studies) < len(entries):
        yield Grouping("DICOM's study", studies)
    starts = list(map(_shared_start, entries))
    are_shared = 1 < _count_groups(starts) < sum(map(bool, starts))
    if are_shared and not (all(starts) and restates(starts, labels)):
        yield Grouping("their file names", starts)


def _within_given_splits(grouping: Grouping, entries: Sequence[Entry]) -> Grouping:
    """Returns the grouping with each group divided by the source's own splits, and any warning.

    A column that merely repeats as patients do is too weak a reason to refuse those splits.
    """
    keys = [key and (entry.split, key) for entry, key in zip(entries, grouping.keys, strict=True)]
    if _count_groups(keys) == _count_groups(grouping.keys):
        return grouping
    warning = (
        f"Warning: the given splits share values of {grouping.column}. If those are patients, the "
        "scores are too high: put each in one split."
    )
    return grouping._replace(keys=keys, warning=warning)


def _lie_within(groups: Keys, others: Keys) -> bool:
    """Whether each of the `groups` lies wholly within one of the `others`."""
    return len({pair for pair in zip(groups, others, strict=True) if pair[0]}) == _count_groups(
        groups
    )


def _columns_without_role(entries: Sequence[Entry]) -> list[str]:
    """Returns the names of the columns without a role. One that a table has twice is left out."""
    headers = {row.header: None for entry in entries for row in entry.rows}
    names = {header.names[at]: None for header in headers for at in header.others}
    counts = [Counter(map(plain_name, header.names)) for header in headers]
    twice = {name for of_header in counts for name, count in of_header.items() if count > 1}
    return [name for name in names if plain_name(name) not in twice]


def _folders_below_class(entries: Sequence[Entry]) -> list[tuple[str, ...]]:
    """Returns each image's folders without that of its class, if the classes have folders.

    They do only if most images agree, since patient 1 may happen to have the label 1.
    """
    labelled = [entry for entry in entries if entry.label]
    named_as_class = sum(entry.label in entry.folders for entry in labelled)
    if 2 * named_as_class < len(labelled):
        return [entry.folders for entry in entries]
    return [_without(entry.folders, entry.label) for entry in entries]


def _without(folders: tuple[str, ...], name: str | None) -> tuple[str, ...]:
    """Returns the folders without the first of that name."""
    if name not in folders:
        return folders
    at = folders.index(name)
    return folders[:at] + folders[at + 1 :]


def _folder_keys(entries: Sequence[Entry], labels: Keys) -> Keys | None:
    """Returns each image's folder path as its key, cut at the first depth that looks like groups.

    That is a depth with many folders, or else one with a few that look like patients. It returns
    None if there is no such depth.
    """
    below = _folders_below_class(entries)
    levels = [
        [folders[:depth] if len(folders) >= depth else None for folders in below]
        for depth in range(1, max(map(len, below)) + 1)
    ]
    # With the split, as a manifest's folders may be mere shards that all splits share.
    levels_by_split = [
        [
            key and (e.split, *key) if e.is_listed else key
            for e, key in zip(entries, level, strict=True)
        ]
        for level in levels
    ]
    for level, keys in zip(levels, levels_by_split, strict=True):
        if _count_groups(level) >= FEWEST_GROUPS and not restates(level, labels):
            return keys
    for level, keys in zip(levels, levels_by_split, strict=True):
        trained = [
            key if e.split == "train" else None for e, key in zip(entries, level, strict=True)
        ]
        if _are_few_patients(trained, labels):
            return keys
    return None


def _are_few_patients(folders: Sequence[tuple[str, ...] | None], labels: Keys) -> bool:
    """Whether these folders, though few, look like patients.

    They do if they are named like identifiers, or if each holds one class and some class has
    several of them.
    """
    names = {folder[-1] for folder in folders if folder}
    if not 1 < len(names) < FEWEST_GROUPS:
        return False
    pairs = {(f, k) for f, k in zip(folders, labels, strict=True) if f and k is not None}
    class_count = len({label for _, label in pairs})
    return are_identifiers(names) or 1 < class_count < len(pairs) == len(
        {folder for folder, _ in pairs}
    )


def _shared_start(entry: Entry) -> Hashable:
    """Returns the start of a file's name that tells its video or patient, or None."""
    name = os.path.basename(name_of(entry.item)).lower()  # noqa: PTH119
    if not (match := _SHARED_STARTS.match(name)):
        return None
    # Each split may number its own videos, but a name with a suffix or a patient is one thing.
    return match["anywhere"] or (entry.split, match["in_split"])


def _notes_on_possible_groups(entries: Sequence[Entry], labels: Keys) -> Iterator[str]:
    """Yields a notice for each thing that was not taken for groups, but may tell them."""
    by_class = defaultdict(set)
    for entry, folders, label in zip(entries, _folders_below_class(entries), labels, strict=True):
        if folders and entry.split == "train" and label is not None:
            by_class[entry.site, label].add(_parent(entry))
    if unused_folders := {
        folder
        for class_folders in by_class.values()
        if len(class_folders) > 1
        for folder in class_folders
    }:
        yield (
            f"The folders {listed(sorted(unused_folders), 4)} are not taken for groups, so each "
            "may be in several splits. If they are patients, add --data.group folder."
        )
    starts = list(map(_shared_start, entries))
    if all(starts) and set(labels) != {None} and _count_groups(starts) < len(starts):
        yield (
            f"Warning: by names such as {entries[0].item}, each class is one video or patient. "
            "Held-out images come from it too, so their scores say little about new ones."
        )
    for column in group_columns.named_columns(_columns_without_role(entries)):
        if len(values := set(filter(None, values_in(entries, column)))) > 1:
            yield (
                f"The column {column} ({listed(sorted(values))}) is not taken for groups. If its "
                f"values are patients, add --data.group {column}."
            )


def _check_group_column(
    groupings: Sequence[Grouping], entries: Sequence[Entry], hints: Hints
) -> Iterator[str]:
    """Refuses a `--data.group` column without any value, and yields a note if it has gaps."""
    column = hints.group_column
    lacking = sum(not key for grouping in groupings for key in grouping.keys)
    if lacking == len(entries):
        choices = listed([*_columns_without_role(entries)[:20], "folder"], 21)
        hints.refuse(f"--data.group {column} is no column with values: give {choices} or none")
    if lacking:
        yield f"{lacking} images have no {column}, so each is a group of its own."


def _notes_on_unused_columns(entries: Sequence[Entry], used: set[str]) -> Iterator[str]:
    headers = {row.header: None for entry in entries for row in entry.rows}
    names = {header.names[at]: None for header in headers for at in header.others}
    if unused := [repr(name) for name in names if plain_name(name) not in used]:
        yield (
            f"These columns are not used: {listed(unused, 20)}. To predict some, name them in "
            "--data.targets, and name one of patients in --data.group."
        )


def _parent(entry: Entry) -> str:
    """Returns the path of an image's folder."""
    item = entry.item
    return os.path.dirname(item.name or "" if isinstance(item, Embedded) else str(item))  # noqa: PTH120


def _count_groups(keys: Keys) -> int:
    return len(set(filter(None, keys)))
