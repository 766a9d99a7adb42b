"""Which images make up each training step, and the batches of views that a method receives.

A view is an augmented copy of an image. A visit is one client's training in one round.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from fedssl.data.images import UNLABELLED
from fedssl.data.pixels import Pixels
from fedssl.data.transforms import TransformViews
from fedssl.data.views import Crops, Draws, Views
from fedssl.options.limits import Range
from fedssl.runtime.devices import to_device

# Views are made for several steps in one pass, because each operation has a fixed host cost.
_PIXELS_PER_PASS = 512 * 32 * 32
# The steps of a visit are all drawn before its first, so their number needs a limit.
MAX_STEPS, MAX_EPOCHS = 1_000_000, 10_000
BatchSize = Annotated[int, Range(at_least=2)]


@dataclass
class Batch:
    """The input of one training step: V views of each of N images.

    Attributes:
        views: V x N x C x H x W floats in 0..1, or V x N arrays if the data are no pictures. V is
            --views.count, unless the method's `crops` or the user's transform say otherwise.
        indices: The rows of the N images in the training set.
        labels: The N labels, with `UNLABELLED` where training may see none.
        client: The client's number, as a scalar tensor.
        more_views: The same as `views`, for each of the method's `crops` after the first.

    Example:
        >>> rows = torch.arange(8)
        >>> batch = Batch(torch.rand(2, 8, 3, 32, 32), rows, rows % 2, torch.tensor(0))
        >>> batch.views.flatten(0, 1).shape  # all views as one input of an encoder
        torch.Size([16, 3, 32, 32])
    """

    views: Tensor
    indices: Tensor
    labels: Tensor
    client: Tensor
    more_views: tuple[Tensor, ...] = ()

    def __len__(self) -> int:
        return len(self.indices)

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        tensors = self.views, self.indices, self.labels, self.client, *self.more_views
        views, indices, labels, client, *more = (
            tensor.to(device, non_blocking=non_blocking) for tensor in tensors
        )
        return Batch(views, indices, labels, client, tuple(more))


@dataclass(frozen=True)
class BatchPlan:
    """How much one visit to a set of images trains: whole epochs, or else a number of steps."""

    batch_size: int
    epochs: int = 1
    steps: int | None = None

    def images_seen(self, size: int) -> int:
        """Returns the sum of the batch sizes in a visit to `size` images."""
        return size * self.epochs if self.steps is None else self.steps * min(self.batch_size, size)

    def batch_sizes(self, size: int) -> list[int]:
        """Returns the size of each batch in a visit to `size` images."""
        if self.steps is None or not size:
            return [len(rows) for rows in self.split(np.arange(size))] * self.epochs
        return [min(self.batch_size, size)] * self.steps

    def draw(self, rows: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """Returns the shuffled rows of each step of a visit.

        An epoch drops no image, so its last batch may be small. A number of steps has only full
        batches, and shuffles again whenever too few images are left.
        """
        if self.steps is None or not len(rows):
            epochs = (self.split(rng.permutation(rows)) for _ in range(self.epochs))
            return [batch for epoch in epochs for batch in epoch]
        size = min(self.batch_size, len(rows))
        in_full_batches = len(rows) // size * size
        batches: list[np.ndarray] = []
        while len(batches) < self.steps:
            batches.extend(rng.permutation(rows)[:in_full_batches].reshape(-1, size))
        return batches[: self.steps]

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        """Cuts the rows into batches, avoiding a last batch of one, which has no negatives."""
        cuts = np.arange(self.batch_size, len(rows), self.batch_size)
        if len(cuts) and len(rows) - cuts[-1] == 1:
            if self.batch_size > 2:
                cuts[-1] -= 1  # the last batch borrows an image from the one before
            else:
                cuts = cuts[:-1]  # the last batch has three
        return np.split(rows, cuts) if len(rows) else []


@dataclass(frozen=True)
class Batches:
    """Iterates over the `Batch` of each step, in place of a DataLoader.

    The built-in views are made where the pixels already are, so no loader workers are needed.

    Attributes:
        pixels: The whole training set.
        steps: The rows of each step.
        views: The augmentations.
        rng: The generator that draws them.
        client: The client's number.
        labels: The visible label of each image in `pixels`; by default none is visible.
        crops: The views that the method wants.
        repeats: Whether each iteration gives the same views, and leaves `rng` where it was.
        made: The batches themselves, if an earlier iteration has made them all.
    """

    pixels: Pixels
    steps: list[np.ndarray]
    views: Views
    rng: np.random.Generator
    client: int = 0
    labels: Tensor | None = None
    crops: Sequence[Crops] = (Crops(),)
    repeats: bool = False
    made: Sequence[Batch] = ()

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Batch]:
        if self.made or not self.steps:
            return iter(self.made)
        batches = replace(self, rng=copy.deepcopy(self.rng)) if self.repeats else self
        return batches._make()

    def _make(self) -> Iterator[Batch]:
        client = torch.full((), self.client, device=self.pixels.device)
        if isinstance(self.views, TransformViews):
            steps = self._by_transform(self.views)
        else:
            steps = self._by_built_in_views()
        for rows, (views, *more_views) in steps:
            yield Batch(views, rows, self._labels_of(rows), client, tuple(more_views))

    def _by_transform(self, views: TransformViews) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Yields each step's rows, and its V x N views for each of `crops`."""
        for step in self.steps:
            rows = to_device(step, self.pixels.device)
            yield rows, views.of_batch(self._select(rows, step), self.crops, self.rng)

    def _by_built_in_views(self) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Yields each step's rows and its views for each of `crops`, made many steps at a time."""
        pairs_of_views = max(self.crops[0].count // 2, 1) * len(self.steps[0])
        area = self.pixels.shape[2:].numel()
        steps_per_pass = max(_PIXELS_PER_PASS // (area * pairs_of_views), 1)
        for start in range(0, len(self.steps), steps_per_pass):
            steps = self.steps[start : start + steps_per_pass]
            passes = [self._one_pass(crops, steps) for crops in self.crops]
            for (rows, views), *more in zip(*passes, strict=True):
                yield rows, [views, *(views for _, views in more)]

    def _one_pass(self, crops: Crops, steps: list[np.ndarray]) -> list[tuple[Tensor, Tensor]]:
        """Returns, for each of `steps`, its N rows and its V x N x C x H x W views for `crops`."""
        row_of_each_view = np.concatenate([np.tile(rows, crops.count) for rows in steps])
        indices = to_device(row_of_each_view, self.pixels.device)
        views = crops.of(self._select(indices, row_of_each_view), self.views, self.rng)
        sizes = [crops.count * len(rows) for rows in steps]
        return [
            (rows.chunk(crops.count)[0], of_step.unflatten(0, (crops.count, -1)))
            for rows, of_step in zip(indices.split(sizes), views.split(sizes), strict=True)
        ]

    def _select(self, rows: Tensor, rows_on_host: np.ndarray) -> Tensor:
        """Returns the images at these rows, which are given both as a tensor and as an array."""
        pixels = self.pixels
        return pixels.index_select(0, rows) if isinstance(pixels, Tensor) else pixels[rows_on_host]

    def _labels_of(self, rows: Tensor) -> Tensor:
        return torch.full_like(rows, UNLABELLED) if self.labels is None else self.labels[rows]


def stacked(clients: Sequence[Batches]) -> Batch:
    """Returns the only batch of each of K clients, with the built-in views made in one pass.

    Each tensor gains a first axis of K. The views are those that each client would make alone.
    """
    first = clients[0]
    (crops,) = first.crops
    views, device = crops.within(first.views), first.pixels.device
    row_of_each_view = np.stack([np.tile(client.steps[0], crops.count) for client in clients])
    shape_for_one_client = row_of_each_view.shape[1], *first.pixels.shape[1:]
    draws = Draws.joined([views.draw(shape_for_one_client, client.rng) for client in clients])
    indices = to_device(row_of_each_view, device)
    pixels = first._select(indices.flatten(), row_of_each_view.flatten())
    all_views = views.apply(pixels, draws, crops.size).unflatten(0, (len(clients), crops.count, -1))
    rows = indices[:, : len(first.steps[0])]
    client_indices = to_device(np.array([client.client for client in clients]), device)
    return Batch(all_views, rows, first._labels_of(rows), client_indices)
