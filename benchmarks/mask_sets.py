"""The sets of the benchmarks of masks, their draws of 20 masks, and one scorer for every model."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

MASKS, _VALIDATED = 20, 40
# The value of each class. A pixel of any other value is not scored.
VALUES = {"cells": [0, 128, 255], "ultrasound": [0, 255], "streets": list(range(11))}
_HAS_BACKGROUND = ("cells", "ultrasound")


class Draw(NamedTuple):
    """The images of one draw.

    Attributes:
        outlined: The training images whose masks may be used.
        others: The training images whose masks are held back.
        val: Some of those others, by whose masks every model's settings are chosen.
    """

    outlined: list[Path]
    others: list[Path]
    val: list[Path]
    test: list[Path]


def draw(source: Path, seed: int) -> Draw:
    train, test = (sorted(source.glob(f"**/{split}/images/*")) for split in ("train", "test"))
    mixed = [train[row] for row in np.random.default_rng(seed).permutation(len(train))]
    return Draw(mixed[:MASKS], mixed[MASKS:], mixed[-_VALIDATED:], test)


def mask_file(image: Path) -> Path:
    return image.parent.parent / "masks" / f"{image.stem}.png"


def classes_in(mask: Path, values: list[int]) -> np.ndarray:
    """Returns the place of each pixel's class, or -1."""
    places = np.full(256, -1)
    places[values] = range(len(values))
    return places[np.asarray(Image.open(mask))]


def mean_iou(source: Path, predictions: Iterable[tuple[Path, np.ndarray]]) -> float:
    """Returns the classes' mean IoU in percent, over all pixels at the images' own sizes.

    Args:
        predictions: Each image, with the place of each pixel's class.
    """
    values = VALUES[source.name]
    pairs = np.zeros(len(values) ** 2)
    for image, predicted in predictions:
        truth = classes_in(mask_file(image), values)
        pairs += np.bincount((truth * len(values) + predicted)[truth >= 0], minlength=len(pairs))
    confusion = pairs.reshape(len(values), -1)
    both = confusion.diagonal()
    ious = both / (confusion.sum(0) + confusion.sum(1) - both)
    return 100 * float(np.nanmean(ious[int(source.name in _HAS_BACKGROUND) :]))
