"""Arrays as a source: a NumPy file, or a tuple of arrays that have a row for each example."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fedssl.errors import UsageError

SUFFIXES = (".npy", ".npz")


class ArrayRows:
    """A data set whose example k is a dictionary with row k of each of several arrays."""

    def __init__(self, columns: Mapping[str, Any], title: object) -> None:
        self.columns = columns
        lengths = {name: len(array) if array.ndim else 0 for name, array in columns.items()}
        if other := next((n for n, length in lengths.items() if length != lengths["image"]), None):
            raise UsageError(
                f"{title} has {lengths['image']} examples, and {lengths[other]} values of {other}: "
                "give each array a row for each example"
            )

    def __len__(self) -> int:
        return len(self.columns["image"])

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: array[row] for name, array in self.columns.items()}


def is_tuple_of_arrays(source: object) -> bool:
    """Whether this is a tuple of arrays: (examples, labels) or (examples, labels, clients)."""
    if not isinstance(source, tuple) or len(source) not in (2, 3):
        return False
    are_arrays = all(isinstance(part, np.ndarray | Tensor) for part in source)
    return are_arrays and source[0].ndim > 1 and all(part.ndim == 1 for part in source[1:])


def rows_of_tuple(arrays: Sequence[Any]) -> ArrayRows:
    return ArrayRows(dict(zip(("image", "label", "client"), arrays, strict=False)), "the tuple")


def rows_of_file(path: Path) -> ArrayRows:
    """Returns the examples of a .npy file, which is mapped, or of a .npz file, which is read.

    In a .npz file, the array with the most axes holds the examples. Each other one is a column,
    such as `label` (or `y`), `client`, `split` or `patient`. No pickled object is loaded.
    """
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            arrays = {"image": loaded}
        else:
            with loaded:
                arrays = {name: np.asarray(loaded[name]) for name in loaded.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"cannot read {path} ({str(error).partition('. ')[0]}): save arrays of numbers or "
            "text with numpy.savez"
        ) from error
    most_axes = max((array.ndim for array in arrays.values()), default=0)
    candidates = [name for name, array in arrays.items() if array.ndim == most_axes]
    if most_axes < 2 or len(candidates) > 1:
        raise UsageError(
            f"{path} must have one array with a row for each example, and more axes than any "
            "other: join the examples, and name each one's split in an array called split"
        )
    examples = arrays.pop(candidates[0])
    if "y" in arrays and "label" not in arrays:
        arrays["label"] = arrays.pop("y")
    columns = {name: _as_column(array) for name, array in arrays.items()}
    return ArrayRows({**columns, "image": examples}, path)


def _as_column(array: np.ndarray) -> np.ndarray:
    """Returns N x 1 as N values, and bytes as text."""
    array = array[:, 0] if array.shape[1:] == (1,) else array
    return np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
