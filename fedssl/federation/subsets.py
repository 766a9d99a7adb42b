"""`--data.keep`: each client chooses the images to train on, from its own alone."""

from dataclasses import replace

import numpy as np

from fedssl.data import Assignment, ImageData
from fedssl.evaluation import embed
from fedssl.evaluation.subsets import select_subset
from fedssl.models import load_encoder
from fedssl.runtime.seeding import stream

_CLASSES_IF_UNKNOWN = 10


def keep_subsets(data: ImageData, assignment: Assignment, seed: int) -> Assignment:
    if data.keep == 1:
        return assignment
    proxy = load_encoder(data.proxy) if data.proxy and data.keep_by == "sas" else None
    pixels, classes = assignment.apply(data.train.pixels), len(data.classes) or _CLASSES_IF_UNKNOWN

    def kept(client: int, rows: np.ndarray) -> np.ndarray:
        rng, budget = stream(seed, "keep", client), kept_count(data.keep, len(rows))
        if budget == len(rows):
            return rows
        if proxy is None:
            return rows[np.sort(rng.permutation(len(rows))[:budget])]
        features = embed(proxy, pixels, rows)
        return rows[select_subset(features, budget, classes, int(rng.integers(2**31)))]

    held = enumerate(assignment.members, assignment.first)
    return replace(assignment, members=[kept(client, rows) for client, rows in held])


def kept_count(keep: float, images: int) -> int:
    return min(max(round(keep * images), 2), images)
