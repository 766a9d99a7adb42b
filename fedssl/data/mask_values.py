"""Decides which values in a set of masks are classes, and which mean "not labelled".

A value is a mask's own number, or `COLOUR` plus the 24 bits of a colour that is no grey. A stray
value is one that JPEG or a soft edge left near a class. A pixel is "inside" if its four neighbours
have its value too, which is rare for strays.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedssl.errors import UsageError
from fedssl.runtime.text import listed

COLOUR, NOT_LABELLED = 2**24, -1
MOST_CLASSES = 64

# A class that is no index has an inside, or else much of all that is outlined, as vessels do.
_LEAST_INSIDE, _LEAST_OF_OUTLINED = 0.2, 0.1
# JPEG's noise stays this near a class, and a blurred edge is taken for a class up to the second.
_NOISE, _FARTHEST_STRAY = 8, 32
# In masks without such noise, any value with this share of all that is outlined is a class.
_LEAST_WITHOUT_NOISE, _MOST_THIN_CLASSES = 0.005, 4
_LARGEST_INDEX, _MOST_CANDIDATES = 100, 1000


def value_named(name: str, flag: str = "classes") -> int:
    """Returns the value in a class's name, such as `255`, `#ff0000` or `nucleus=255`."""
    text = name.rpartition("=")[2].strip()
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return int(values_of(np.frombuffer(bytes.fromhex(text[1:]), np.uint8)))
    if not re.fullmatch(r"[0-9]{1,5}", text):
        raise UsageError(
            f"--data.{flag} has {name!r}, which is no value of a mask: give numbers or colours, "
            "as in 255, '#ff0000' or nucleus=255"
        )
    return int(text)


def name_of_value(value: int) -> str:
    """Returns a value as a class is named by default: a number, or a colour such as `#ff0000`."""
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def values_of(colours: np.ndarray) -> np.ndarray:
    """Returns the mask value of each RGB colour: its level if grey, else `COLOUR` plus its bits."""
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def colours_of(values: Iterable[int]) -> np.ndarray:
    """Returns the N x 3 colours of these values, which reverses `values_of`."""
    rows = [[v >> 16 & 255, v >> 8 & 255, v & 255] if v >= COLOUR else [v] * 3 for v in values]
    return np.array(rows, int).reshape(-1, 3)


def as_stored(classes: Sequence[str]) -> np.ndarray:
    """Returns the K classes' values as pixels to write: K numbers, or K x 3 if any is a colour."""
    values = list(map(value_named, classes))
    if max(values) >= COLOUR:
        return colours_of(values).astype(np.uint8)
    return np.array(values, np.uint8 if max(values) < 256 else np.uint16)


@dataclass
class ValueCensus:
    """Counts the values in a set of masks, and tells the classes from the strays by those counts.

    Attributes:
        pixels: How many pixels have each value.
        inside: How many of those have it in all four neighbours too.
        per_mask: Each distinct set of values that a mask has.
    """

    pixels: Counter[int] = field(default_factory=Counter)
    inside: Counter[int] = field(default_factory=Counter)
    per_mask: set[frozenset[int]] = field(default_factory=set)

    def add(self, mask: np.ndarray) -> list[int]:
        """Counts one more mask, and returns the values in it."""
        middle = mask[1:-1, 1:-1]
        is_inside = (middle == mask[:-2, 1:-1]) & (middle == mask[2:, 1:-1])
        is_inside &= (middle == mask[1:-1, :-2]) & (middle == mask[1:-1, 2:])
        self.pixels.update(counts := _counts(mask.ravel()))
        self.inside.update(_counts(middle[is_inside]))
        self.per_mask.add(frozenset(counts))
        return list(counts)

    def classes(self, ignored: Sequence[int], is_exact: bool = False) -> list[int]:
        """Returns the values that are classes, in rising order.

        Args:
            ignored: The values that the user says mean "not labelled".
            is_exact: Whether the files are of a kind that has no soft edges, as volumes are.
        """
        present = sorted(self.pixels.keys() - {*ignored, NOT_LABELLED})
        if self._is_binary(ignored):
            return [0, max([*present, 1])]
        small = [value for value in present if value != 255]
        are_class_indices = bool(small[1:]) and small[-1] < min(2 * len(small) + 8, 200)
        if are_class_indices and not self._are_specks_around_255():
            return small  # beside these, 255 is the usual mark for "not labelled"
        classes = present if is_exact and not self._is_noisy() else self._without_strays(present)
        has_void = classes[-1:] == [255] and len(classes) > 3 and classes[-2] < _LARGEST_INDEX
        return classes[:-1] if has_void else classes

    def mixes_ones_with_255(self) -> bool:
        """Whether some masks draw the object as 1 and others as 255, with 0 as the background."""
        has_ones = any(1 in values and values <= {0, 1} for values in self.per_mask)
        has_void = any(values - {0} == {1, 255} for values in self.per_mask)
        present = self._without_strays(sorted(self.pixels.keys() - {1, NOT_LABELLED}))
        return has_ones and not has_void and present == [0, 255]

    def readings(self, classes: Sequence[int], ignored: Sequence[int]) -> dict[int, int]:
        """Returns a map from each value that occurs to its class's value, or to `NOT_LABELLED`.

        A stray value goes to the nearest of the `classes`, if that is near enough.
        """
        present = sorted(self.pixels)
        gaps = _distances(classes, classes)
        tolerance = min((gaps[gaps > 0].min(initial=255) - 1) // 4, _FARTHEST_STRAY)
        distances = _distances(present, classes)
        meaning = {
            value: classes[to_classes.argmin()] if to_classes.min() <= tolerance else NOT_LABELLED
            for value, to_classes in zip(present, distances, strict=True)
        }
        if list(classes) in ([0, 1], [0, 255]) and self._is_binary(ignored):
            meaning |= {1: classes[1], 255: classes[1]}
        return meaning | dict.fromkeys([*ignored, NOT_LABELLED], NOT_LABELLED)

    def remarks(self, readings: dict[int, int]) -> list[str]:
        """Returns phrases that list the values read as a nearby class, and those not labelled.

        `readings` is the result of the method of that name.
        """
        moved = [v for v, _ in self.pixels.most_common() if readings[v] not in (v, NOT_LABELLED)]
        lost = [v for v, _ in self.pixels.most_common() if readings[v] == NOT_LABELLED]
        return [
            f"{listed(list(map(name_of_value, values)), 4)} "
            f"({sum(self.pixels[v] for v in values) / self.pixels.total():.2%}) {fate}"
            for values, fate in ((moved, "read as the class meant"), (lost, "not labelled"))
            if values
        ]

    def _is_binary(self, ignored: Sequence[int]) -> bool:
        """Whether each mask is of 0 and 1, or of 0 and 255."""
        value_sets = (values - {*ignored, NOT_LABELLED} for values in self.per_mask)
        return all(values <= {0, 1} or values <= {0, 255} for values in value_sets)

    def _without_strays(self, present: list[int]) -> list[int]:
        """Returns those of the values that are common or solid enough to be classes.

        The most common come first, and a value near one that was accepted is taken for its stray.
        """
        ranked = sorted(present, key=lambda value: -self.pixels[value])
        colours, pixels = colours_of(ranked), np.array([self.pixels[value] for value in ranked])
        is_noisy, classes, outlined = self._is_noisy(), list[int](), 0
        # JPEG spreads a colour over so many values that none is common or has an inside.
        is_spread = is_noisy and max(present, default=0) >= COLOUR
        reach = _FARTHEST_STRAY if is_spread else _NOISE
        for place, value in enumerate(ranked[:_MOST_CANDIDATES]):
            is_apart = (_distances([value], classes) > reach).all()
            count = pixels[place]
            if is_spread and is_apart:
                count = pixels[abs(colours - colours[place]).max(axis=1) <= reach // 2].sum()
            outlined = outlined or max(pixels.sum() - count, 1)
            is_clear = self._is_solid(value) or count >= _LEAST_OF_OUTLINED * outlined
            if (is_clear and is_apart) or (
                not is_noisy and count >= _LEAST_WITHOUT_NOISE * outlined
            ):
                classes.append(value)
        return sorted(classes)

    def _is_solid(self, value: int) -> bool:
        """Whether the value forms areas, and not only edges or specks."""
        return self.inside[value] >= _LEAST_INSIDE * self.pixels[value]

    def _is_noisy(self) -> bool:
        """Whether many values form no area, as after JPEG or with soft edges."""
        return sum(not self._is_solid(value) for value in self.pixels) > _MOST_THIN_CLASSES

    def _are_specks_around_255(self) -> bool:
        """Whether the values below 255 are only noise around outlines that are drawn in 255."""
        small = [value for value in self.pixels if 0 < value < 255]
        is_little = sum(self.pixels[value] for value in small) < self.inside[255]
        return is_little and not any(map(self._is_solid, small))


def _distances(values: Sequence[int], others: Sequence[int]) -> np.ndarray:
    """Returns a len(values) x len(others) matrix of the largest difference in any RGB channel."""
    return np.abs(colours_of(values)[:, None] - colours_of(others)).max(axis=2)


def _counts(values: np.ndarray) -> dict[int, int]:
    """Returns how often each value occurs.

    It sorts runs of equal values, which in a mask are far fewer than its pixels.
    """
    starts = np.flatnonzero(np.diff(values, prepend=NOT_LABELLED - 1))
    distinct, runs = np.unique(values[starts], return_inverse=True)
    totals = np.bincount(runs, np.diff(starts, append=len(values)), len(distinct))
    return dict(zip(distinct.tolist(), totals.astype(int).tolist(), strict=True))
