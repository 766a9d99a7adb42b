"""Examples that are no pictures, such as signals and spectrograms. They keep shape and floats."""

from collections.abc import Sequence

import numpy as np

from fedssl.data.sources.listing import Indexed, Item
from fedssl.errors import UsageError
from fedssl.options.sizes import shape_text

Shape = tuple[int, ...]

_EXAMPLES_INSPECTED = 16


def shapes_of_arrays(items: Sequence[Item]) -> list[Shape]:
    """Returns the distinct shapes in a sample of the items, or nothing if they are pictures.

    Files and PIL images are pictures. So are arrays with two or three axes that hold bytes, have
    three or four channels, are square, or vary in their height.
    """
    if not items:
        return []
    rows = np.unique(np.linspace(0, len(items) - 1, _EXAMPLES_INSPECTED).astype(int))
    shapes: dict[Shape, None] = {}
    for item in (items[row] for row in rows):
        example = item.images[item.row] if isinstance(item, Indexed) else None
        if not isinstance(example, np.ndarray) or _looks_like_picture(example):
            return []
        shapes[example.shape] = None
    if all(len(shape) in (2, 3) for shape in shapes) and len({s[:-1] for s in shapes}) > 1:
        return []
    return list(shapes)


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """Returns the only shape, and refuses arrays of several."""
    if len(shapes) > 1:
        first, second = map(shape_text, shapes[:2])
        raise UsageError(
            f"the examples are arrays of {first} and of {second}: crop or pad them to one shape, "
            "or give --data.image_size if they are pictures"
        )
    return shapes[0]


def note_on_pictures_made_of(shapes: Sequence[Shape]) -> str:
    return (
        f"Warning: arrays of {shape_text(shapes[0])} are scaled and rounded into pictures. Without "
        "--data.image_size, channels and range, a new run keeps their shape and floats."
    )


def as_floats(example: object, shape: Shape) -> np.ndarray:
    """Returns a float32 copy of an example, or raises a ValueError that says what is wrong."""
    if not isinstance(example, np.ndarray) or example.dtype.kind not in "buif":
        raise ValueError(f"it is no array of {shape_text(shape)} real numbers")
    if example.shape != shape:
        raise ValueError(f"its shape is {shape_text(example.shape)}, not {shape_text(shape)}")
    with np.errstate(over="ignore"):
        floats = np.array(example, np.float32, order="C")
    if not np.isfinite(floats).all():
        raise ValueError("it has values that are NaN or infinite")
    return floats


def _looks_like_picture(example: np.ndarray) -> bool:
    """What is no array of numbers counts too, so that decoding names it as corrupt."""
    if example.dtype.kind not in "buifc" or not example.ndim or not example.size:
        return True
    if example.ndim not in (2, 3) or example.dtype.kind == "c":
        return False
    if example.dtype in (np.uint8, bool):
        return True
    first, *_, last = example.shape
    has_colours = example.ndim == 3 and bool({first, last} & {3, 4})
    middle = example.shape[-2]
    is_square = middle == last or (example.ndim == 3 and first == middle and last <= first)
    return has_colours or is_square
