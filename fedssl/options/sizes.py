"""The size of a picture, which is one side or a height and a width, and an example's shape."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fedssl.errors import UsageError
from fedssl.options.limits import Range

Size = int | tuple[int, ...]
# What a user may give: 64, [256, 128] or "256x128".
SizeLike = int | list[int] | str | None

_SIDES = Range(at_least=8, at_most=1024)


def height_and_width(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])


def as_size(sides: Sequence[int]) -> Size:
    """Returns one number for a height and a width that are equal, and else the tuple."""
    is_square = len(sides) == 2 and sides[0] == sides[1]
    return int(sides[0]) if is_square else tuple(map(int, sides))


def size_text(size: Size) -> str:
    """Returns the size as `--data.image_size` takes it, such as `64` or `256x128`."""
    return str(size) if isinstance(size, int) else "x".join(map(str, size))


def parse_size(given: object, flag: str = "data.image_size") -> Size:
    """Returns the size that a side, a pair or a text such as `256x128` stands for."""
    text = " ".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    cells = re.split(r"\s*[x,]\s*|\s+", text.lower().strip("[]() "))
    if len(cells) > 2 or not all(re.fullmatch(r"-?[0-9]{1,9}", cell) for cell in cells):
        raise UsageError(
            f"--{flag} must be a side, or a height and a width such as 256x128, not {given}"
        )
    height, width = int(cells[0]), int(cells[-1])
    for side in (height, width):
        _SIDES.check(flag, side)
    return as_size((height, width))


def scaled(size: Size, factor: float) -> Size:
    """Returns the size with each side multiplied by `factor`, and at least 1."""
    return as_size([max(round(factor * side), 1) for side in height_and_width(size)])


def longer_side(size: Size) -> int:
    return size if isinstance(size, int) else max(size)


def input_shape(image_size: Size, channels: int, reading: Mapping[str, Any]) -> tuple[int, ...]:
    """Returns the shape of one example as an encoder gets it.

    That is channels x height x width for a picture. For other arrays it is the "shape" in
    `reading`, which holds the data options that the examples were read with.
    """
    return tuple(reading.get("shape") or (channels, *height_and_width(image_size)))


def shape_text(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))
