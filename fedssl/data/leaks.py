"""Checks a finished split for leaks: held-out images that have near-copies in training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fedssl.data import copies
from fedssl.data.holding_out import joined
from fedssl.data.images import UNLABELLED
from fedssl.data.pixels import Pixels, in_blocks
from fedssl.data.sources import Listing
from fedssl.errors import UsageError

# Public benchmarks have a few copies in every hundred images, and must keep their splits.
_TOLERATED_SHARE = 0.05
# Of fewer images, the share says little about how a given split was made.
_FEWEST_TO_STOP = 20
_FEWEST_LOOK_ALIKES = 5
_SAME_COLOUR = 3  # in levels, between the means of each band
_HELD_OUT = {"test": "test", "val": "validation"}


class CopiesInTraining(UsageError):
    """Raised when a split that the user gave has many near-copies of training images."""


class Leak(NamedTuple):
    """The images of one held-out split that have a near-copy in training.

    Attributes:
        certain: How many also have their original's colours, unlike two drawings of one shape.
        sentence: Says how many there are in all, with an example.
    """

    certain: int
    sentence: str


@dataclass(frozen=True)
class Copies:
    """The near-copies among the images of all splits.

    Attributes:
        pairs: N x 2, the key of each image that has copies, and that of the first of them.
        leaks: One for each held-out split of which too many images have a copy in training.
        notes: What the user should know in any case.
    """

    pairs: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    leaks: dict[str, Leak] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def refuse_leaks(self, given: set[str]) -> None:
        """Raises `CopiesInTraining` if a `given` split has a leak of 20 or more certain copies.

        `given` names the splits that came with the source, which fedssl cannot draw again.
        """
        for name, (certain, sentence) in self.leaks.items():
            if name in given and certain >= _FEWEST_TO_STOP:
                raise CopiesInTraining(
                    f"{sentence}: put copies in one split (fedssl audit lists them), or add "
                    "--data.group none to go on as it is"
                )

    def warnings(self) -> list[str]:
        return [
            f"Warning: {sentence}. Their scores are too high, and fedssl audit lists them."
            for _, sentence in self.leaks.values()
        ]


def find_copies(
    listings: Mapping[str, Listing], pixels: Mapping[str, Pixels], always_search: bool
) -> Copies:
    """Returns the near-copies among the decoded splits, of which `train` must be the first.

    Args:
        always_search: Whether to search even if a sample shows that few held-out images have
            copies.
    """
    whole = joined(list(listings.values()))
    assert whole.keys is not None
    split_of = np.repeat(list(listings), list(map(len, listings.values())))
    descriptors, train_size = copies.edge_descriptors(list(pixels.values())), len(listings["train"])
    held_out = [name for name in _HELD_OUT if len(listings[name])]
    shares = (
        copies.share_with_close_match(descriptors[split_of == name], descriptors[:train_size])
        for name in held_out
    )
    if not (always_search or any(share >= _TOLERATED_SHARE / 2 for share in shares)):
        return Copies()
    first_copy, notes = _first_copies(copies.sets_of_copies(descriptors), whole)
    leaks = {}
    for name in held_out:
        leaking = np.flatnonzero((split_of == name) & (first_copy < train_size))
        if len(leaking) >= _TOLERATED_SHARE * len(listings[name]):
            example, original = whole.items[leaking[0]], whole.items[first_copy[leaking[0]]]
            colours = _mean_colours(pixels)
            colour_differences = abs(colours[leaking] - colours[first_copy[leaking]]).max(axis=1)
            leaks[name] = Leak(
                int((colour_differences <= _SAME_COLOUR).sum()),
                f"{len(leaking)} of the {len(listings[name])} {_HELD_OUT[name]} images have a "
                f"near-copy in training, as {example} has in {original}",
            )
    rows = np.flatnonzero(np.bincount(first_copy)[first_copy] > 1)
    return Copies(np.stack([whole.keys[rows], whole.keys[first_copy[rows]]], 1), leaks, notes)


def _mean_colours(pixels: Mapping[str, Pixels]) -> np.ndarray:
    """Returns images x bands, the mean level of each band, for one split after the other."""
    blocks = (block for split in pixels.values() for block in in_blocks(split))
    return np.concatenate([block.numpy().mean(axis=(2, 3), dtype="f4") for block in blocks])


def _first_copies(sets: list[np.ndarray], whole: Listing) -> tuple[np.ndarray, list[str]]:
    """Returns, for each image, the first row of its set of near-copies, and any warning.

    An image in no set gets its own row. So do those of a set that makes up most of a class, which
    is warned of: as one group, that class could not be both trained on and scored.
    """
    first_copy, notes = np.arange(len(whole)), []
    class_sizes = np.bincount(whole.labels - UNLABELLED)
    for rows in sets:
        labels, counts = np.unique(whole.labels[rows], return_counts=True)
        is_most_of_class = (2 * counts > class_sizes[labels - UNLABELLED]) & (labels != UNLABELLED)
        if (is_most_of_class & (counts >= _FEWEST_LOOK_ALIKES)).any():
            first, second = (whole.items[row] for row in rows[:2])
            notes = [
                f"Warning: most images of a class are nearly one picture, as {first} and {second} "
                "are. Its scores say little about new images."
            ]
        else:
            first_copy[rows] = rows[0]
    return first_copy, notes
