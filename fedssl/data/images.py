"""Decoded images, and what a method may know about them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedssl.data.pixels import Pixels

UNLABELLED = -1
MAX_CLIENTS = 100_000


class Target(NamedTuple):
    """A finding that an image has or lacks, or a number."""

    name: str
    is_number: bool = False


@dataclass(frozen=True)
class ImageSet:
    """One split.

    Attributes:
        pixels: N x C x S x S uint8. Over 256 MiB they stay on disk, and indexing gives tensors.
        labels: N of them, which may be `UNLABELLED`.
        sites: Where the data has sites, the number of each image's, or -1.
        names: Where each image came from.
        groups: A number for each, which images that belong together share.
        values: With targets in place of classes, a row for each. It is NaN where not assessed.
            With masks, its one column has the code of each image's mask.
    """

    pixels: Pixels
    labels: Tensor
    sites: np.ndarray | None = None
    names: Sequence[str] = ()
    groups: np.ndarray | None = None
    values: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def worth(self, rows: Tensor | np.ndarray, weights: np.ndarray | None = None) -> float:
        """How many independent images a score on these is as sure as. A group counts as one."""
        groups = np.asarray(rows) if self.groups is None else self.groups[np.asarray(rows)]
        totals = np.bincount(np.unique(groups, return_inverse=True)[1], weights)
        return float(totals.sum() ** 2 / (totals @ totals or 1))

    @property
    def has_labels(self) -> bool:
        return bool((self.labels != UNLABELLED).any())


@dataclass(frozen=True)
class DataSpec:
    """The facts about the data that shape a method's networks.

    Attributes:
        images: The size of the training set, which `Batch.indices` point into.
        labelled: Whether training sees any labels.
        reading: The `channels`, `range` and `fit` of `ImageData`, where not the defaults.
    """

    image_size: int = 32
    classes: int = 0
    clients: int = 1
    images: int = 0
    labelled: bool = False
    channels: int = 3
    reading: Mapping[str, Any] = field(default_factory=dict, hash=False)
