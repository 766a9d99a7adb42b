"""From entries to a `Source`, whose classes, sites and groups are numbers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fedssl.data.images import UNLABELLED
from fedssl.data.sources.contents import opened_up
from fedssl.data.sources.grouping import groups_of
from fedssl.data.sources.listing import Entry, Hints, Listing, Source, class_key, in_order, name_key
from fedssl.runtime.text import listed


def tabulate(
    entries: Sequence[Entry], hints: Hints, classes: Sequence[str] | None = None
) -> Source:
    """`classes` fixes their order, if they are known."""
    notes: list[str] = []
    entries = opened_up(entries, notes)
    site_names, site_of = _number((entry.site for entry in entries), "sites", name_key, notes)
    if classes is None:
        classes, label_of = _number((e.label for e in entries), "classes", class_key, notes)
    else:  # two of a set's classes may share a name, so its labels are their positions
        label_of = {str(position): position for position in range(len(classes))}
    numbers: dict[object, int] = {}
    groups = [numbers.setdefault(key, len(numbers)) for key in groups_of(entries, hints, notes)]
    whole = Listing(
        [entry.item for entry in entries],
        np.array([label_of.get(entry.label or "", UNLABELLED) for entry in entries], np.int64),
        np.array(groups, np.int64),
        np.array([site_of.get(entry.site or "", -1) for entry in entries], np.int64),
    )
    rows: dict[str, list[int]] = defaultdict(list, train=[])
    for row, entry in enumerate(entries):
        rows[entry.split].append(row)
    splits = {split: whole.take(np.array(own, int)) for split, own in rows.items()}
    return Source(splits, list(classes), sites=site_names, notes=notes)


def _number(
    names: Iterable[str | None], kind: str, key_of: Callable[[str], str], notes: list[str]
) -> tuple[list[str], dict[str, int]]:
    found = {name for name in names if name}
    ordered = in_order(found, key_of)
    if merged := sorted(found - set(ordered)):
        notes.append(f"Some {kind} have several spellings, which count as one: {listed(merged)}.")
    position = {key_of(name): index for index, name in enumerate(ordered)}
    return ordered, {name: position[key_of(name)] for name in found}
