"""Partitions that give each client a set number of classes, or of pieces of them."""

import math
from typing import Any

import numpy as np

from fedssl.data.partitions.base import Assignment, Partition
from fedssl.errors import UsageError
from fedssl.options.limits import Count


class Shards(Partition):
    """Sorts the images by label, cuts them into equal shards, and deals those out at random.

    This is the pathological split of McMahan et al. (arXiv 1602.05629).

    Args:
        shards: The number of shards for each client.

    Example:
        >>> partition = Shards(shards=2, clients=100)
    """

    def __init__(self, shards: Count[int] = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shards = shards

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> Assignment:
        count = self.clients * self.shards
        if count > len(labels):
            raise UsageError(
                f"--partition.shards {self.shards} for {self.clients} clients is more than the "
                f"{len(labels)} training images: lower either"
            )
        pieces = np.array_split(np.concatenate(self.rows_by_class(labels, rng)), count)
        shards_by_client = rng.permutation(count).reshape(self.clients, self.shards)
        return Assignment(
            [np.concatenate([pieces[piece] for piece in dealt]) for dealt in shards_by_client]
        )


class KClasses(Partition):
    """Gives each client a fixed number of classes. Clients with the same class share it equally.

    Args:
        classes: The number of classes for each client.

    Example:
        >>> partition = KClasses(classes=2, clients=10)
    """

    def __init__(self, classes: Count[int] = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classes = classes

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> Assignment:
        by_class = self.rows_by_class(labels, rng)
        fewest = math.ceil(len(by_class) / self.clients)
        if not fewest <= self.classes <= len(by_class):
            raise UsageError(
                f"--partition.classes must be from {fewest} to {len(by_class)} for {self.clients} "
                f"clients to hold all {len(by_class)} classes, not {self.classes}"
            )
        holders: list[list[int]] = [[] for _ in by_class]
        holder_counts = np.zeros(len(by_class))
        for client in range(self.clients):
            # The least held classes first, with ties broken at random, so that all are covered.
            for label in np.argsort(holder_counts + rng.random(len(holder_counts)))[: self.classes]:
                holders[label].append(client)
                holder_counts[label] += 1
        parts: list[list[np.ndarray]] = [[] for _ in range(self.clients)]
        for rows, clients in zip(by_class, holders, strict=True):
            if len(rows) < len(clients) * (2 if self.classes == 1 else 1):
                raise UsageError(
                    f"a class of {len(rows)} images is too small for its {len(clients)} holders: "
                    "lower --partition.clients or --partition.classes"
                )
            for client, share in zip(clients, np.array_split(rows, len(clients)), strict=True):
                parts[client].append(share)
        return Assignment([np.concatenate(shares) for shares in parts])
