"""Reads and writes a run's `split.safetensors`, which says which image was in which split.

An image is known there by its key, a 64-bit hash of its place in the source, so the file names no
image. With it, a run that goes on keeps its splits even if images were added.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from fedssl.data.holding_out import joined, merged_groups, regrouped
from fedssl.data.sources.listing import Indexed, Item, Listing, Source
from fedssl.errors import UsageError
from fedssl.runtime.files import SPLIT_FILE, read_safetensors_header, replacing
from fedssl.storage.migrations.splits import SPLIT_VERSION, upgrade_split

# Beside the splits, the file has the images that a limit left out, to tell new images from them.
UNUSED = "unused"
# It also has the pairs of near-copies that were made one group, so that a run keeps its groups.
COPIES = "copies"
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
    """Returns two sets of splits: the stored ones, and the new images by the split they came in.

    `given` has the source's own splits. A new image of a known group does not count as new: it goes
    where its group is.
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


def read_split(folder: Path) -> Keys | None:
    """Returns the keys that a run stored, or None if it stored none."""
    if not folder.is_dir():
        raise UsageError(f"--data.split {folder} is no folder: give that of a run")
    if not (path := folder / SPLIT_FILE).exists():
        return None
    read_safetensors_header(path, SPLIT_VERSION)
    return upgrade_split(load_file(path))


def write_split(keys: Keys, folder: Path) -> None:
    with replacing(folder / SPLIT_FILE) as file:
        file.write(save(keys, {"format_version": str(SPLIT_VERSION)}))
