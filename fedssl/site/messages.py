"""All that crosses the wire: named tensors, down to a client and back up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from fedssl.runtime.devices import all_to_device, read
from fedssl.runtime.metrics import Scalar
from fedssl.site.weights import Weights, norm


@dataclass(frozen=True)
class Client:
    """A client's id and its rows of the training set."""

    id: int
    rows: np.ndarray


@dataclass(frozen=True)
class Message:
    """What the server sends down: the weights to start from, and anything else."""

    weights: Weights = field(default_factory=dict)
    extras: Weights = field(default_factory=dict)

    def to(self, device: torch.device) -> "Message":
        return Message(all_to_device(self.weights, device), all_to_device(self.extras, device))


@dataclass(frozen=True)
class Update:
    """What a client sends up: its change to the weights, how much it counts, and anything else."""

    client: int
    delta: Weights = field(default_factory=dict)
    weight: float = 1
    extras: Weights = field(default_factory=dict)

    def to(self, device: torch.device) -> "Update":
        delta, extras = all_to_device(self.delta, device), all_to_device(self.extras, device)
        return replace(self, delta=delta, extras=extras)

    def is_finite(self) -> bool:
        """The host waits for the device to know."""
        return all(map(math.isfinite, read([norm(self.delta), norm(self.extras), self.weight])))


@dataclass(frozen=True)
class TrainingLog:
    """What comes up beside an update, or beside the sum of several.

    Attributes:
        clients: The ids of those who sent it.
        images: How many they saw in training.
        metrics: The mean of what they logged.
        trained: How many of them saw any.
        rows: How many images those hold, which is what their metrics count by.
        is_sum: Whether the single updates are out of reach.
    """

    clients: tuple[int, ...]
    images: int = 0
    metrics: dict[str, Scalar] = field(default_factory=dict)
    trained: int = 0
    rows: int = 0
    is_sum: bool = False

    @classmethod
    def silent(cls, client: Client) -> "TrainingLog":
        """Of a real site under privacy, whose single update is not measured either."""
        return cls((client.id,), trained=1, is_sum=True)

    @classmethod
    def of(
        cls, clients: Sequence[Client], images: int, metrics: dict[str, Scalar]
    ) -> "TrainingLog":
        sizes = [len(client.rows) for client in clients if images]
        return cls(tuple(client.id for client in clients), images, metrics, len(sizes), sum(sizes))


def nest(name: object, tensors: Weights) -> Weights:
    """The tensors as `name/...`, so that several sets fit in one flat dictionary."""
    return {f"{name}/{key}": tensor for key, tensor in tensors.items()}


def unnest(name: object, tensors: Weights) -> Weights:
    """The set that `nest` put under this name; empty if there is none."""
    prefix = f"{name}/"
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def size_in_bytes(*sets: Weights) -> int:
    return sum(tensor.nbytes for tensors in sets for tensor in tensors.values())
