"""Reads and writes a run's `split.safetensors`, which says which image was in which split.

An image is known there by its key, a 64-bit hash of its place in the source, so the file names no
image. With it, a run that goes on keeps its splits even if images were added.
"""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedssl.data.holding_out import Splitter, joined, merged_groups, regrouped
from fedssl.data.sources.listing import Frame, Indexed, Item, Listing, Source
from fedssl.errors import UsageError
from fedssl.runtime.files import SPLIT_FILE, check_format, replacing

FORMAT_VERSION = 2
# Beside the splits, the file has the images that a limit left out, to tell new images from them.
UNUSED = "unused"
# It also has the pairs of near-copies that were made one group, so that a run keeps its groups.
COPIES = "copies"
# An empty entry that marks a run whose data may hold what a new run would be refused for.
OLDER_RUN = "older_run"
# The keys of the images in each split, and in the entries above.
Keys = dict[str, np.ndarray]


def keys_of(source: Source) -> Keys:
    """Returns the keys of each split's images. They stay the same if the whole source is moved."""

    def key(split: str, row: int, item: Item) -> bytes:
        place: object = row
        if not isinstance(item, Indexed):
            file, frame = (item, None) if isinstance(item, str) else (item.file, item.row)
            place = os.path.relpath(file, source.root).replace(os.sep, "/"), frame
        return hashlib.blake2b(ascii((split, place)).encode(), digest_size=8).digest()

    return {
        split: np.frombuffer(
            b"".join(key(split, *pair) for pair in enumerate(listing.items)), "<i8"
        )
        for split, listing in source.splits.items()
    }


def restore_splits(
    given: Mapping[str, Listing], stored: Keys
) -> tuple[dict[str, Listing], dict[str, Listing]]:
    """Returns the splits as they were stored, and the images of each given split that are new.

    A new image of a known group does not count as new: it goes where its group is.
    """
    whole = joined(list(given.values()))
    assert whole.keys is not None
    assert whole.groups is not None
    row_of = {key: row for row, key in enumerate(whole.keys.tolist())}
    rows = {
        name: [row_of[key] for key in keys.tolist() if key in row_of]
        for name, keys in stored.items()
    }
    is_new = ~np.isin(whole.keys, np.concatenate(list(stored.values())))
    for name in rows.keys() - {UNUSED}:
        follows = is_new & np.isin(whole.groups, whole.groups[rows[name]])
        rows[name], is_new = [*rows[name], *np.flatnonzero(follows)], is_new & ~follows
    restored = {name: whole.take(np.array(rows[name], int)) for name in rows if name != UNUSED}
    return restored, only_with_keys(given, whole.keys[is_new])


def only_with_keys(splits: Mapping[str, Listing], keys: np.ndarray) -> dict[str, Listing]:
    """Returns the splits with only those images whose keys are among these."""
    return {
        name: listing.take(np.flatnonzero(np.isin(np.asarray(listing.keys), keys)))
        for name, listing in splits.items()
    }


def with_copies_joined(given: Mapping[str, Listing], pairs: np.ndarray) -> dict[str, Listing]:
    """Returns the splits with one group for the two images of each pair of keys."""
    whole = joined(list(given.values()))
    assert whole.keys is not None
    assert whole.groups is not None
    first_copy = dict(pairs.tolist())
    rows = np.flatnonzero(np.isin(whole.keys, pairs[:, 0])).tolist()
    groups = merged_groups(whole.groups, ((row, first_copy[whole.keys[row]]) for row in rows))
    return regrouped(given, groups)


def as_first_formats_split(
    source: Source, given: Mapping[str, Listing], splitter: Splitter, has_labels: bool
) -> tuple[dict[str, Listing], Splitter]:
    """Returns the images and the splitter with which a run that stored no split drew its own.

    Such a run knew no groups but the demo's, and no frame of a file but the first.
    """
    known = {}
    for name, listing in given.items():
        if source.splits[name].sites is not None:  # a source of files or rows
            listing = replace(listing, groups=np.arange(len(listing)))
        is_first = [not isinstance(item, Frame) or not item.row for item in listing.items]
        known[name] = listing.take(np.flatnonzero(is_first))
    return known, replace(splitter, scores_unlabelled=not has_labels)


def is_older_run(folder: Path) -> bool:
    """Whether the run began before ambiguous tables and unsupported layouts were refused."""
    return (stored := read_split(folder)) is None or OLDER_RUN in stored


def read_split(folder: Path) -> Keys | None:
    """Returns the keys that a run stored, or None for a run from before splits were stored."""
    if not folder.is_dir():
        raise UsageError(f"--data.split {folder} is no folder: give that of a run")
    if not (path := folder / SPLIT_FILE).exists():
        return None
    try:
        with safe_open(path, "np") as file:
            version = (file.metadata() or {}).get("format_version")
            check_format(path, version, FORMAT_VERSION)
            keys = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{path} is damaged ({error}): restore it") from error
    return keys | ({OLDER_RUN: np.zeros(0, np.int64)} if version == "1" else {})


def write_split(keys: Keys, folder: Path) -> None:
    with replacing(folder / SPLIT_FILE) as file:
        file.write(save(keys, {"format_version": str(FORMAT_VERSION)}))
