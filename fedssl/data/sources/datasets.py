"""Any torch `Dataset`, and those of Hugging Face's `datasets`."""

import bisect
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from fedssl.data.sources.cells import as_split, as_text
from fedssl.data.sources.columns import Header, Row, find_columns
from fedssl.data.sources.listing import Hints, Indexed, Source
from fedssl.data.sources.table import Table
from fedssl.errors import UsageError

_ROLES = ("image", "label", "client")
# A flip that is drawn half of the time goes unseen in so many once in 65,000 runs.
_READ_TWICE = 16


def read_datasets(datasets: Dataset | Mapping[str, Dataset], hints: Hints) -> Source:
    """One data set, or one for each split. Each is gone through once, for its labels.

    An example is an image, a tuple (image, label, client) of which the last two are optional,
    or a dictionary with such keys.
    """
    table = Table(hints)
    for name, dataset in (datasets if isinstance(datasets, Mapping) else {"": datasets}).items():
        _add(table, dataset, as_split(str(name), "the dictionary of data sets"))
    return table.source()


def _add(table: Table, dataset: Any, split: str) -> None:
    is_stream = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")
    images = _Images(list(dataset) if is_stream else dataset, _features(dataset))
    _refuse_random_transform(images, table.hints)
    numberings: dict[int, int] = {}
    headers: dict[tuple[str, ...], Header] = {}
    for row in range(len(images.examples)):
        names, values = images.fields(row)
        if (header := headers.get(tuple(names))) is None:
            header = headers[tuple(names)] = Header(names, "the data set", kinds=images.kinds)
        origin = _origin(dataset, row)
        cells = ["" if at in header.roles.values() else _scalar(v) for at, v in enumerate(values)]
        for role, at in header.roles.items():
            if role == "image":
                continue
            value = _plain(values[at], role)
            known = getattr(_features(origin).get(names[at]), "names", [])
            if role == "label":
                if id(origin) not in numberings:
                    classes = getattr(origin, "classes", None)
                    numberings[id(origin)] = table.numbering(known if classes is None else classes)
                if isinstance(value, int) or numberings[id(origin)]:  # as torch numbers classes
                    header.class_columns.add(at)
            else:
                value = dict(enumerate(known)).get(value, value)
            cells[at] = as_text(value)
        image = _stored(values[header.roles["image"]])
        item = os.fspath(image) if isinstance(image, str | os.PathLike) else Indexed(images, row)
        place = f"example {row} of the data set"
        table.add(item, Row(place, header, cells), split, numberings.get(id(origin), 0))


def _scalar(value: Any) -> str:
    """Returns a number or a word as text, and nothing for an array or any other object."""
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    return as_text(value) if isinstance(value, str | int | float) else ""


def _refuse_random_transform(images: "_Images", hints: Hints) -> None:
    """Each image is read once, so one random draw would stand in for it throughout the run."""
    count = len(images.examples)
    for row in np.linspace(0, count - 1, _READ_TWICE * bool(count)).astype(int).tolist():
        first, second = (np.asarray(images[row]) for _ in range(2))
        if first.dtype != object and first.tobytes() != second.tobytes():
            hints.refuse(
                f"example {row} of the data set changes each time that it is read: remove the "
                "random steps from its transform, as fedssl reads each image once and draws its "
                "own views"
            )
            return


class _Images:
    def __init__(self, examples: Any, features: Mapping[str, Any]) -> None:
        self.examples, self.features = examples, features
        self.kinds = {name: type(feature).__name__ for name, feature in features.items()}

    def fields(self, row: int) -> tuple[list[str], list[Any]]:
        """An example's keys and values."""
        example = self.examples[row]
        if not isinstance(example, Mapping):
            values = list(example[:3]) if isinstance(example, tuple | list) else [example]
            return list(_ROLES[: len(values)]), values
        if "image" not in find_columns(header := list(map(str, example)), self.kinds):
            raise UsageError(f"the data set's examples have {header}: call one image")
        return header, list(example.values())

    def __getitem__(self, row: int) -> Image.Image | np.ndarray | bytes:
        header, values = self.fields(row)
        at = find_columns(header, self.kinds)["image"]
        if isinstance(image := _stored(values[at]), Image.Image | bytes):
            return image
        if isinstance(image, torch.Tensor):
            image = image.detach().cpu()
            return (image.float() if image.dtype == torch.bfloat16 else image).numpy()
        is_typed = isinstance(image, list) and hasattr(self.features.get(header[at]), "shape")
        return np.asarray(image, self.features[header[at]].dtype if is_typed else None)


def _stored(image: Any) -> Any:
    """The bytes or path of an image that Hugging Face has not decoded."""
    return image.get("bytes") or image.get("path") if isinstance(image, Mapping) else image


def _features(dataset: Any) -> Mapping[str, Any]:
    features = getattr(_origin(dataset, 0), "features", None)
    return features if isinstance(features, Mapping) else {}


def _origin(dataset: Any, row: int) -> Any:
    """The data set that a row comes from, which knows the names of its classes."""
    if hasattr(dataset, "classes"):
        return dataset
    if isinstance(dataset, Subset) and len(dataset):
        return _origin(dataset.dataset, int(dataset.indices[row]) % len(dataset.dataset))  # type: ignore[arg-type]
    if isinstance(dataset, ConcatDataset) and len(dataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, row)
        return _origin(dataset.datasets[part], row - [0, *dataset.cumulative_sizes][part])
    return dataset


def _plain(value: Any, role: str) -> Any:
    if np.ndim(value) and np.size(np.asarray(value)) != 1:
        raise UsageError(f"the data set gives an image several {role}s: give it one, or none")
    return np.asarray(value).item() if np.ndim(value) or hasattr(value, "item") else value
