"""Any torch `Dataset`, or one of Hugging Face's `datasets`, as a source."""

import bisect
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from fedssl.data.sources.cells import as_split, as_text
from fedssl.data.sources.columns import Header, Row, find_columns
from fedssl.data.sources.listing import Hints, Indexed, Source
from fedssl.data.sources.table import Table
from fedssl.errors import UsageError

_FIELDS_OF_TUPLE = ("image", "label", "client")
# This many examples are read twice. A flip half of the time then goes unseen once in 65,000 runs.
_READ_TWICE = 16


def read_datasets(datasets: Any, hints: Hints) -> Source:
    """Lists the examples of one data set, or of a dictionary with one for each split.

    An example is an image, a tuple (image, label, client) of which the last two are optional, or
    a dictionary with such keys. Each is read here for its label, and its image is not kept.
    """
    table = Table(hints)
    by_split = datasets if isinstance(datasets, Mapping) else {"": datasets}
    for name, dataset in by_split.items():
        _add_examples(table, dataset, as_split(str(name), "the dictionary of data sets"))
    return table.source()


def _add_examples(table: Table, dataset: Any, split: str) -> None:
    """Adds a row to the table for each example, with its label, client and other plain values."""
    is_stream = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")
    images = _Images(_Spooled(dataset) if is_stream else dataset, _features(dataset))
    _refuse_random_transform(images, table.hints)
    numbering_by_origin: dict[int, int] = {}
    headers: dict[tuple[str, ...], Header] = {}
    for row in range(len(images.examples)):
        names, values = images.fields(row)
        if tuple(names) not in headers:
            headers[tuple(names)] = Header(names, "the data set", kinds=images.kinds)
        header, origin = headers[tuple(names)], _origin(dataset, row)
        has_role = header.roles.values()
        cells = ["" if at in has_role else _scalar_text(value) for at, value in enumerate(values)]
        for role, at in header.roles.items():
            if role == "image":
                continue
            value = _single_value(values[at], role)
            value_names = getattr(_features(origin).get(names[at]), "names", [])
            if role == "label":
                if id(origin) not in numbering_by_origin:
                    classes = getattr(origin, "classes", None)
                    class_names = value_names if classes is None else classes
                    numbering_by_origin[id(origin)] = table.numbering(class_names)
                if isinstance(value, int) or numbering_by_origin[id(origin)]:
                    header.class_columns.add(at)  # to torch, a whole number is a class
            else:
                value = dict(enumerate(value_names)).get(value, value)
            cells[at] = as_text(value)
        image = _undecoded(values[header.roles["image"]])
        item = os.fspath(image) if isinstance(image, str | os.PathLike) else Indexed(images, row)
        place = f"example {row} of the data set"
        table.add(item, Row(place, header, cells), split, numbering_by_origin.get(id(origin), 0))


def _scalar_text(value: Any) -> str:
    """Returns a number or a word as text, and nothing for an array or any other object."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    return as_text(value) if isinstance(value, str | int | float) else ""


def _single_value(value: Any, role: str) -> Any:
    """Returns a label, client or split as a plain Python value."""
    if np.ndim(value) and np.size(np.asarray(value)) != 1:
        raise UsageError(f"the data set gives an image several {role}s: give it one, or none")
    return np.asarray(value).item() if np.ndim(value) or hasattr(value, "item") else value


def _refuse_random_transform(images: "_Images", hints: Hints) -> None:
    """Refuses a data set that augments, since one draw would stand in for each image throughout."""
    count = len(images.examples)
    rows = np.linspace(0, count - 1, _READ_TWICE).astype(int).tolist() if count else []
    for row in rows:
        first, second = np.asarray(images[row]), np.asarray(images[row])
        if first.dtype != object and first.tobytes() != second.tobytes():
            hints.refuse(
                f"example {row} of the data set changes each time that it is read: remove the "
                "random steps from its transform, and give them to the federation as its views"
            )
            return


class _Spooled:
    """The examples of a stream, kept in a nameless temporary file so that they can be indexed."""

    def __init__(self, stream: Iterable[Any]) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = []
        for example in stream:
            self._offsets.append(self._file.tell())
            pickle.dump(_without_tensors(example), self._file)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, row: int) -> Any:
        with self._lock:
            self._file.seek(self._offsets[row])
            return pickle.load(self._file)


def _without_tensors(example: Any) -> Any:
    """Returns the example with arrays for tensors, since a slice would pickle its whole storage."""
    if isinstance(example, Mapping):
        return {name: _without_tensors(value) for name, value in example.items()}
    if isinstance(example, tuple | list) and any(map(torch.is_tensor, example[:3])):
        return tuple(map(_without_tensors, example))
    return _as_array(example) if isinstance(example, torch.Tensor) else example


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


class _Images:
    """Gives the image of each example of a data set, and reads it anew each time.

    Attributes:
        features: The types of a Hugging Face data set's columns, by name.
        kinds: The names of those types.
    """

    def __init__(self, examples: Any, features: Mapping[str, Any]) -> None:
        self.examples, self.features = examples, features
        self.kinds = {name: type(feature).__name__ for name, feature in features.items()}

    def fields(self, row: int) -> tuple[list[str], list[Any]]:
        """Returns an example's keys and its values."""
        example = self.examples[row]
        if not isinstance(example, Mapping):
            values = list(example[:3]) if isinstance(example, tuple | list) else [example]
            return list(_FIELDS_OF_TUPLE[: len(values)]), values
        names = list(map(str, example))
        if "image" not in find_columns(names, self.kinds):
            raise UsageError(f"the data set's examples have {names}: call one image")
        return names, list(example.values())

    def __getitem__(self, row: int) -> Image.Image | np.ndarray | bytes:
        names, values = self.fields(row)
        at = find_columns(names, self.kinds)["image"]
        image, feature = _undecoded(values[at]), self.features.get(names[at])
        if isinstance(image, Image.Image | bytes):
            return image
        if isinstance(image, torch.Tensor):
            return _as_array(image)
        # Hugging Face gives an array as nested lists, and keeps its type in the feature.
        is_typed = isinstance(image, list) and hasattr(feature, "shape")
        return np.asarray(image, self.features[names[at]].dtype if is_typed else None)


def _undecoded(image: Any) -> Any:
    """Returns the bytes or path of an image that Hugging Face has not decoded, or else itself."""
    return image.get("bytes") or image.get("path") if isinstance(image, Mapping) else image


def _features(dataset: Any) -> Mapping[str, Any]:
    """Returns the column types of a Hugging Face data set, and nothing for any other."""
    features = getattr(_origin(dataset, 0), "features", None)
    return features if isinstance(features, Mapping) else {}


def _origin(dataset: Any, row: int) -> Any:
    """Returns the data set that this row comes from, unwrapping any `Subset` or `ConcatDataset`."""
    if hasattr(dataset, "classes"):
        return dataset
    if isinstance(dataset, Subset) and len(dataset):
        return _origin(dataset.dataset, int(dataset.indices[row]) % len(dataset.dataset))  # type: ignore[arg-type]
    if isinstance(dataset, ConcatDataset) and len(dataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, row)
        return _origin(dataset.datasets[part], row - [0, *dataset.cumulative_sizes][part])
    return dataset
