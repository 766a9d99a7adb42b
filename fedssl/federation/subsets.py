"""Has each client train on only a share of its images (`--data.keep`), which it chooses alone."""

from dataclasses import replace

import numpy as np

from fedssl.data import Assignment, ImageData
from fedssl.evaluation import embed
from fedssl.evaluation.subsets import select_subset
from fedssl.models import load_encoder
from fedssl.runtime.seeding import stream

_CLASSES_IF_UNKNOWN = 10


def keep_subsets(data: ImageData, assignment: Assignment, seed: int) -> Assignment:
    """Returns the assignment with only the images that each client keeps.

    A client chooses them at random, or with `--data.keep_by sas` by a proxy encoder's features.
    """
    if data.keep == 1:
        return assignment
    proxy = load_encoder(data.proxy) if data.proxy and data.keep_by == "sas" else None
    pixels, classes = assignment.apply(data.train.pixels), len(data.classes) or _CLASSES_IF_UNKNOWN

    def kept_rows(client_index: int, rows: np.ndarray) -> np.ndarray:
        rng, budget = stream(seed, "keep", client_index), kept_count(data.keep, len(rows))
        if budget == len(rows):
            return rows
        if proxy is None:
            return rows[np.sort(rng.permutation(len(rows))[:budget])]
        features = embed(proxy, pixels, rows)
        return rows[select_subset(features, budget, classes, int(rng.integers(2**31)))]

    members = enumerate(assignment.members, assignment.first)
    return replace(
        assignment, members=[kept_rows(client_index, rows) for client_index, rows in members]
    )


def kept_count(keep: float, images: int) -> int:
    """Returns how many images the share `keep` is: at least 2, if there are that many."""
    return min(max(round(keep * images), 2), images)
