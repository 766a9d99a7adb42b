"""Turns a list of entries, whose classes and sites are names, into a `Source` that numbers them."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fedssl.data.images import UNLABELLED
from fedssl.data.sources.listing import (
    Entry,
    Listing,
    Source,
    class_key,
    in_order,
    name_key,
    places_of,
    with_entries,
)
from fedssl.data.sources.walking import file_contents
from fedssl.runtime.text import listed


def tabulate(entries: Sequence[Entry], classes: Sequence[str] | None = None) -> Source:
    """Returns the source of these entries. A file of several frames gets an entry for each.

    If `classes` are given, each entry's label is the position of its class among them.
    """
    notes: list[str] = []
    entries = _with_frames(entries, notes)
    site_names, sites = _numbered([entry.site for entry in entries], "sites", name_key, notes)
    if classes is None:
        classes, labels = _numbered([e.label for e in entries], "classes", class_key, notes)
    else:  # two of a set's classes may share a name, so its labels are their positions
        labels = np.array([int(entry.label or UNLABELLED) for entry in entries], np.int64)
    whole = Listing([entry.item for entry in entries], labels, np.arange(len(entries)), sites)
    return with_entries(Source({}, list(classes), sites=site_names, notes=notes), entries, whole)


def _with_frames(entries: Iterable[Entry], notes: list[str]) -> list[Entry]:
    """Returns an entry for each frame of each file, with its DICOM patient and study."""
    expanded, empty = [], 0
    for entry in entries:
        frames, patient, study = file_contents(entry.item)
        empty += not frames
        expanded += [entry._replace(item=item, patient=patient, study=study) for item in frames]
    if empty:
        notes.append(f"{empty} DICOM files hold no image, and are left out.")
    return expanded


def _numbered(
    names: Sequence[str | None], kind: str, key_of: Callable[[str], str], notes: list[str]
) -> tuple[list[str], np.ndarray]:
    """Returns the distinct names in order, and each name's number. `kind` is for the note."""
    spellings = {name for name in names if name}
    ordered = in_order(spellings, key_of)
    if merged := sorted(spellings - set(ordered)):
        notes.append(f"Some {kind} have several spellings, which count as one: {listed(merged)}.")
    return ordered, places_of(names, ordered, key_of)
