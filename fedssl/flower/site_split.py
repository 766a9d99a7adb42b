"""Keeps a site's labelled images in their splits from one run to the next.

One more label would reshuffle a random split. The site's gate never lets an image that a head was
fitted on be held out, so the test set would shrink with every run.
"""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedssl.data import ImageData
from fedssl.data.stored_split import Keys, read_split, write_split
from fedssl.evaluation.features import labelled_rows
from fedssl.flower.policy import Policy
from fedssl.run.config import Config

_SPLITS = ("train", "val", "test")
# A run that changes one of these asks for another split.
_SPLIT_OPTIONS = ("source", "seed", "limit", "val_fraction", "test_fraction", "group")


def as_split_before(
    policy: Policy, config: Config, make: Callable[[Path | None], ImageData]
) -> ImageData:
    """Returns the site's data, with each labelled image in the split that it had in the last run.

    It also stores the present split, for the next run.

    Args:
        policy: The site's settings, which say where such notes are kept.
        config: The run's options.
        make: Returns the data with the split that is stored in a folder, or with a new one.
    """
    flags = json.dumps([config[f"data.{name}"] for name in _SPLIT_OPTIONS]).encode()
    folder = policy.file("splits", f"-{hashlib.sha256(flags).hexdigest()[:12]}")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    data, before = make(None), read_split(folder) or {}
    has_moved = any(
        np.isin(before[old], data.split_keys[new]).any()
        for old in before
        for new in _SPLITS
        if new != old
    )
    data = make(folder) if has_moved else data
    write_split(_labelled_keys(data), folder)
    return data


def _labelled_keys(data: ImageData) -> Keys:
    """Returns, for each split, the keys that identify its labelled images."""
    keys = {}
    for split in _SPLITS:
        all_keys = data.split_keys[split]
        has_all = len(all_keys) == len(getattr(data, split))  # unless corrupt images were skipped
        keys[split] = all_keys[labelled_rows(data, split).numpy()] if has_all else all_keys
    return keys
