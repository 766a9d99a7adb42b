"""The decoded images of one split, and the facts about the data that a method may know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedssl.data.pixels import Pixels
from fedssl.options.sizes import Size, height_and_width, input_shape

UNLABELLED = -1
MAX_CLIENTS = 100_000


class Target(NamedTuple):
    """A column that is predicted: a finding, which an image has or lacks, or a number."""

    name: str
    is_number: bool = False


class Normalisation(NamedTuple):
    """The mean that is subtracted from each channel, and the std by which it is then divided."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class ImageSet:
    """The N examples of one split, such as the training set.

    Attributes:
        pixels: N x C x H x W uint8 pictures, or N float32 arrays of the shape that they were
            given in. Over 256 MiB they are not held in memory, and indexing reads a tensor.
        labels: N class numbers, with `UNLABELLED` where there is none.
        sites: If the data has sites, the number of each example's site, or -1 for none.
        names: Where each example came from, such as its file.
        groups: N numbers. The examples of one patient, slide or scene share theirs.
        values: N x T values, if T targets are predicted in place of classes. NaN means not
            assessed. With masks, the one column has the code of each image's mask.
    """

    pixels: Pixels
    labels: Tensor
    sites: np.ndarray | None = None
    names: Sequence[str] = ()
    groups: np.ndarray | None = None
    values: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def effective_sample_size(
        self, rows: Tensor | np.ndarray, weights: np.ndarray | None = None
    ) -> float:
        """Returns how many independent images would give a score as precise as these rows do.

        This is Kish's effective sample size, with each group as one unit whose weight is the sum
        of its images' `weights`.
        """
        groups = np.asarray(rows) if self.groups is None else self.groups[np.asarray(rows)]
        _, group_indices = np.unique(groups, return_inverse=True)
        group_weights = np.bincount(group_indices, weights)
        return float(group_weights.sum() ** 2 / (group_weights @ group_weights or 1))

    @property
    def has_labels(self) -> bool:
        return bool((self.labels != UNLABELLED).any())


@dataclass(frozen=True)
class DataSpec:
    """The facts about the data that shape a method's networks. `Method.build` receives one.

    Attributes:
        image_size: The side of the pictures, or their height and width. For arrays, it is the
            last two sizes of a shape that has three or more, and else the last one.
        classes: The number of classes.
        clients: The number of clients in the federation.
        images: The size of the training set, which `Batch.indices` point into.
        labelled: Whether training sees any labels.
        channels: The number of bands of a picture, or the first size of an array's shape.
        reading: The options of `ImageData` that read other examples alike, such as `range`,
            `fit` and `shape`.
        normalisation: That of the user's own transform, if it has one. A new encoder applies it
            to all its inputs.

    Example:
        >>> DataSpec(image_size=(256, 128)).shape
        (3, 256, 128)
    """

    image_size: Size = 32
    classes: int = 0
    clients: int = 1
    images: int = 0
    labelled: bool = False
    channels: int = 3
    reading: Mapping[str, Any] = field(default_factory=dict, hash=False)
    normalisation: Normalisation | None = None

    @property
    def is_picture(self) -> bool:
        """Whether the examples are pictures, and not arrays of floats such as signals."""
        return "shape" not in self.reading

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example as the encoder gets it, such as (3, 32, 32) or (12, 1000)."""
        return input_shape(self.image_size, self.channels, self.reading)

    def view_shape(self, size: Size | None) -> tuple[int, ...]:
        """Returns the shape of one view for `Crops` of this size, or of an example for None."""
        if size is None:
            return self.shape
        if self.is_picture:
            return self.channels, *height_and_width(size)
        return (size,) if isinstance(size, int) else size
