"""Examples that are no pictures, such as signals and spectrograms. They keep shape and floats."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedssl.data.decoding import in_reading_order
from fedssl.data.sources.listing import Item
from fedssl.errors import UsageError
from fedssl.options.sizes import shape_text

Shape = tuple[int, ...]

_EXAMPLES_INSPECTED = 16
# A line of text may be this many times wider than high. What is longer still is a signal.
_MOST_ELONGATED = 20
# Floats in 0..1 that all stay below this would take fewer than four of the 256 levels.
_DARKEST_PICTURE = 4 / 255


def shapes_of_arrays(items: Sequence[Item]) -> list[Shape]:
    """Returns the distinct shapes in a sample of the items, or nothing if they are pictures.

    Files and PIL images are pictures. So are arrays with two or three axes that hold bytes, have
    three or four channels, or are square, unless they are very elongated. Arrays that vary in their
    height are pictures too.
    """
    if not items:
        return []
    shapes: dict[Shape, None] = {}
    for example in _sample(items):
        if not isinstance(example, np.ndarray) or _looks_like_picture(example):
            return []
        shapes[example.shape] = None
    if all(len(shape) in (2, 3) for shape in shapes) and len({s[:-1] for s in shapes}) > 1:
        return []
    return list(shapes)


def note_on_float_pictures(items: Sequence[Item]) -> str | None:
    """Returns a notice if these pictures are arrays of floats, which might as well be signals.

    It raises `UsageError` if their values are so small that 256 levels would leave almost nothing.
    """
    examples: list[np.ndarray] = []
    for example in _sample(items):
        if not (isinstance(example, np.ndarray) and example.dtype.kind == "f" and example.size):
            return None
        examples.append(example)
    if not examples:
        return None
    shape = ",".join(map(str, examples[0].shape))
    values = np.concatenate([example.ravel() for example in examples])
    if 0 <= values.min() < values.max() < _DARKEST_PICTURE:
        raise UsageError(
            f"the arrays' values reach only {values.max():.2g}, so as pictures they would be "
            f"black: give --data.shape {shape} to keep them as floats, or --data.range "
            f"0,{values.max():.2g}"
        )
    return (
        f"Floats of {shape_text(examples[0].shape)} are read as pictures, which are resized and "
        f"rounded to 256 levels. If they are not pictures, give --data.shape {shape}."
    )


def _sample(items: Sequence[Item]) -> Iterator[object]:
    """Yields a few examples from all parts of the list."""
    rows = np.unique(np.linspace(0, len(items) - 1, _EXAMPLES_INSPECTED).astype(int))
    return (example for _, example in in_reading_order(items, rows.tolist() if items else []))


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


def _looks_like_picture(example: np.ndarray) -> bool:
    """Whether it is read as a picture. What holds no numbers is, so that decoding names it."""
    if example.dtype.kind not in "buifc" or not example.ndim or not example.size:
        return True
    if example.ndim not in (2, 3) or example.dtype.kind == "c":
        return False
    *_, shorter, longer = sorted(example.shape)
    if longer > _MOST_ELONGATED * shorter:
        return False
    if example.dtype in (np.uint8, bool):
        return True
    first, *_, last = example.shape
    has_colours = example.ndim == 3 and bool({first, last} & {3, 4})
    middle = example.shape[-2]
    is_square = middle == last or (example.ndim == 3 and first == middle and last <= first)
    return has_colours or is_square
