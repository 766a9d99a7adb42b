"""Partitions that give each client a set number of classes, or of pieces of them."""

from typing import Any

import numpy as np

from fedssl.data.partitions.base import Assignment, Partition
from fedssl.errors import UsageError
from fedssl.options.limits import Count


class Shards(Partition):
    """The images are sorted by label and cut into equal shards, which are dealt out at random.

    Args:
        shards: Shards for each client.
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
        hands = rng.permutation(count).reshape(self.clients, self.shards)
        return Assignment([np.concatenate([pieces[piece] for piece in hand]) for hand in hands])


class KClasses(Partition):
    """Each client holds exactly this many classes, and a class's holders share it equally.

    Args:
        classes: Classes for each client.
    """

    def __init__(self, classes: Count[int] = 2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classes = classes

    def assign(self, labels: np.ndarray, rng: np.random.Generator) -> Assignment:
        by_class = self.rows_by_class(labels, rng)
        fewest = -(-len(by_class) // self.clients)
        if not fewest <= self.classes <= len(by_class):
            raise UsageError(
                f"--partition.classes must be from {fewest} to {len(by_class)} for {self.clients} "
                f"clients to hold all {len(by_class)} classes, not {self.classes}"
            )
        holders: list[list[int]] = [[] for _ in by_class]
        held = np.zeros(len(by_class))
        for client in range(self.clients):
            # The least held classes first, with ties broken at random, so that all are covered.
            for label in np.argsort(held + rng.random(len(held)))[: self.classes]:
                holders[label].append(client)
                held[label] += 1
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
