"""Which images make up each step, and the batches of views that a method receives."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from fedssl.data.images import UNLABELLED
from fedssl.data.pixels import Pixels
from fedssl.data.views import Crops, Draws, Views
from fedssl.options.limits import Range
from fedssl.runtime.devices import to_device

# Views are made for several steps in one pass, because each operation has a fixed host cost.
_PIXELS_PER_PASS = 512 * 32 * 32
# A visit's steps are all drawn before its first.
MAX_STEPS, MAX_EPOCHS = 1_000_000, 10_000
BatchSize = Annotated[int, Range(at_least=2)]


@dataclass
class Batch:
    """The input of one training step.

    Attributes:
        views: V x N x C x S x S floats in 0..1. V is --views.count, unless `crops` say otherwise.
        indices: The N images' rows in the training set.
        labels: The labels that training may see; `UNLABELLED` elsewhere.
        client: The client's id, a scalar.
        more_views: The same as `views`, for each of the method's `crops` after the first.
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
    """How much one visit to a set of images trains: whole epochs, or a number of steps."""

    batch_size: int
    epochs: int = 1
    steps: int | None = None

    def images_seen(self, size: int) -> int:
        return size * self.epochs if self.steps is None else self.steps * min(self.batch_size, size)

    def step_sizes(self, size: int) -> list[int]:
        if self.steps is None or not size:
            return [len(rows) for rows in self.split(np.arange(size))] * self.epochs
        return [min(self.batch_size, size)] * self.steps

    def draw(self, rows: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """The rows of each step. An epoch drops no image, and steps are all of full size."""
        if self.steps is None or not len(rows):
            return [b for _ in range(self.epochs) for b in self.split(rng.permutation(rows))]
        size = min(self.batch_size, len(rows))
        batches: list[np.ndarray] = []
        while len(batches) < self.steps:
            batches.extend(rng.permutation(rows)[: len(rows) // size * size].reshape(-1, size))
        return batches[: self.steps]

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        cuts = np.arange(self.batch_size, len(rows), self.batch_size)
        if len(cuts) and len(rows) - cuts[-1] == 1:  # a lone image would have no negatives
            cuts = np.append(cuts[:-1], cuts[-1] - 1) if self.batch_size > 2 else cuts[:-1]
        return np.split(rows, cuts) if len(rows) else []


@dataclass(frozen=True)
class Batches:
    """Makes each step's views where the pixels already are, so it needs no loader workers.

    Attributes:
        repeats: Whether each pass gives the same views, and leaves `rng` where it was.
        made: The batches themselves, if an earlier pass has made them all.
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
        return (replace(self, rng=copy.deepcopy(self.rng)) if self.repeats else self)._make()

    def _make(self) -> Iterator[Batch]:
        device = self.pixels.device
        client = torch.full((), self.client, device=device)
        pairs = max(self.crops[0].count // 2, 1) * len(self.steps[0])
        steps_per_pass = max(_PIXELS_PER_PASS // (self.pixels.shape[-1] ** 2 * pairs), 1)
        for start in range(0, len(self.steps), steps_per_pass):
            steps = self.steps[start : start + steps_per_pass]
            passes = [self._one_pass(crops, steps) for crops in self.crops]
            for (rows, views), *more in zip(*passes, strict=True):
                labels = (
                    torch.full_like(rows, UNLABELLED) if self.labels is None else self.labels[rows]
                )
                yield Batch(views, rows, labels, client, tuple(views for _, views in more))

    def _one_pass(self, crops: Crops, steps: list[np.ndarray]) -> list[tuple[Tensor, Tensor]]:
        """Each step's rows, and its V x N views of this kind."""
        repeated = np.concatenate([np.tile(rows, crops.count) for rows in steps])
        indices = to_device(repeated, self.pixels.device)
        views = crops.of(self._select(indices, repeated), self.views, self.rng)
        sizes = [crops.count * len(rows) for rows in steps]
        return [
            (rows.chunk(crops.count)[0], made.unflatten(0, (crops.count, -1)))
            for rows, made in zip(indices.split(sizes), views.split(sizes), strict=True)
        ]

    def _select(self, rows: Tensor, on_host: np.ndarray) -> Tensor:
        pixels = self.pixels
        return pixels.index_select(0, rows) if isinstance(pixels, Tensor) else pixels[on_host]


def stacked(clients: Sequence[Batches]) -> Batch:
    """The only batch of each client, made in one pass. Each tensor has a row for each client."""
    first, (crops,) = clients[0], clients[0].crops
    repeated = np.stack([np.tile(each.steps[0], crops.count) for each in clients])
    views, device = crops.within(first.views), first.pixels.device
    shape = repeated.shape[1], *first.pixels.shape[1:]
    drawn = zip(*(views.draw(shape, each.rng) for each in clients), strict=True)
    indices = to_device(repeated, device)
    pixels = first._select(indices.flatten(), repeated.flatten())
    made = views.apply(pixels, Draws(*map(np.concatenate, drawn)), crops.size)
    rows = indices[:, : len(first.steps[0])]
    labels = torch.full_like(rows, UNLABELLED) if first.labels is None else first.labels[rows]
    ids = to_device(np.array([each.client for each in clients]), device)
    return Batch(made.unflatten(0, (len(clients), crops.count, -1)), rows, labels, ids)
