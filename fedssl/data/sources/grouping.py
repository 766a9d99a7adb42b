"""Which images belong together, as those of one patient do, and so must stay in one split."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from fedssl.data.sources.listing import Embedded, Entry, Frame, Hints
from fedssl.errors import UsageError
from fedssl.runtime.text import listed

NO_GROUPS, BY_FOLDER = "none", "folder"
FEWEST_FOLDERS = 5

Key = Callable[[Entry], object]


def groups_of(entries: Sequence[Entry], hints: Hints, notes: list[str]) -> list[object]:
    """A key for each. Sites that are clients are looked at apart, as on their own machines."""
    choice, may_come_later = hints.group, hints.has_targets  # in a table of labels
    if choice == NO_GROUPS:
        return list(range(len(entries)))
    by_site: dict[str | None, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_site[entry.site if hints.sites else None].append(entry)
    ways = {site: _way(own, choice) for site, own in by_site.items()}
    keys: list[object] = []
    for row, entry in enumerate(entries):
        file = entry.item.file if isinstance(entry.item, Frame) else None
        key = ways[site := entry.site if hints.sites else None][1](entry) or file
        keys.append((site, key) if key else row)
    if choice not in (None, BY_FOLDER) and not may_come_later and not any(e.group for e in entries):
        raise UsageError(
            f"--data.group {choice} is no column with values: name one, folder or none"
        )
    ungrouped = (entry for site, own in by_site.items() if not ways[site][0] for entry in own)
    if few := _few_folders(entry for entry in ungrouped if entry.label or may_come_later):
        notes.append(
            f"The folders {listed(sorted(few), 4)} are too few to be taken for groups, so each may "
            "be in several splits. If they are patients, add --data.group folder."
        )
    if named := sorted({name for name, _ in ways.values() if name}):
        notes.append(
            f"The images form {len(set(keys))} groups by {' and '.join(named)}, which splits keep "
            f"whole{', and too few to hold out a share' * (len(set(keys)) < 3)}. --data.group "
            "changes that."
        )
    return keys


def _way(entries: Sequence[Entry], choice: str | None) -> tuple[str, Key]:
    def count(key: Key) -> int:
        return len(set(filter(None, map(key, entries))))

    def restates(key: Key) -> bool:
        """A column such as group may be the label again, and so may an export's one patient."""
        return count(lambda e: key(e) and (key(e), e.label)) <= count(lambda e: e.label)

    folders = [_at_depth(depth) for depth in range(max(len(e.folders) for e in entries))]
    # Not a level such as images/, which every class has.
    deep = next(
        (key for key in folders if count(key) >= FEWEST_FOLDERS and not restates(key)), None
    )
    if choice == BY_FOLDER:
        return "folder", deep or _parent
    if choice or (count(lambda e: e.group) and not restates(lambda e: e.group)):
        return "their column", lambda entry: entry.group
    if count(lambda entry: entry.patient) > 1 and not (deep and restates(lambda e: e.patient)):
        return "DICOM's PatientID", lambda entry: entry.patient or entry.study
    if deep:
        return "the folders below each class", deep
    if 1 < count(lambda entry: entry.study) < len(entries):
        return "DICOM's study", lambda entry: entry.study
    return "", lambda entry: None


def _few_folders(entries: Iterable[Entry]) -> set[str]:
    """Those that share a class with another, as patients' folders do."""
    by_class = defaultdict(set)
    for entry in entries:
        if entry.folders and entry.split == "train":
            by_class[entry.site, entry.label].add(_parent(entry))
    return {folder for own in by_class.values() if len(own) > 1 for folder in own}


def _at_depth(depth: int) -> Key:
    return lambda entry: entry.folders[: depth + 1] if len(entry.folders) > depth else None


def _parent(entry: Entry) -> str:
    item = entry.item
    return os.path.dirname(item.name or "" if isinstance(item, Embedded) else str(item))  # noqa: PTH120
