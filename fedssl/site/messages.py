"""All that crosses the wire: named tensors, down to a client and back up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch

from fedssl.runtime.devices import all_to_device, read_scalars
from fedssl.runtime.metrics import Scalar
from fedssl.site.weights import Weights, norm


class Client(int):
    """A participant in the federation, simulated or real.

    A client is an `int`: its index among the run's clients, from 0. So every hook can use it in the
    same way, as a row of a tensor, an index into `round.clients` or a key of `uploads.extras`.
    `send` and `weigh` are handed one, and so are `site.client`, `update.client` and the keys of
    `uploads.extras`. Within a loss, `batch.client` is the same index as a scalar tensor on the
    device.

    Attributes:
        id: The index as a plain `int`, for what is stored in a checkpoint.
        rows: N integers, the rows of its N images in the training set. A deployment's server has no
            images, so there only `len(client.rows)` has a meaning. In a private deployment the
            sites do not report that number either.

    Example:
        >>> import numpy as np
        >>> import torch
        >>> from fedssl.federation import Client
        >>> client = Client(2, rows=np.arange(40))
        >>> len(client.rows)
        40
        >>> torch.tensor([10, 11, 12])[client]
        tensor(12)
    """

    rows: np.ndarray

    def __new__(cls, id: int, rows: np.ndarray) -> Self:
        client = super().__new__(cls, id)
        client.rows = rows
        return client

    def __reduce__(self) -> tuple[type[Self], tuple[int, np.ndarray]]:
        return type(self), (self.id, self.rows)

    @property
    def id(self) -> int:
        return int(self)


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

    client: Client
    delta: Weights = field(default_factory=dict)
    weight: float = 1
    extras: Weights = field(default_factory=dict)

    def to(self, device: torch.device) -> "Update":
        delta, extras = all_to_device(self.delta, device), all_to_device(self.extras, device)
        return replace(self, delta=delta, extras=extras)

    def is_finite(self) -> bool:
        """The host waits for the device to know."""
        return all(
            map(math.isfinite, read_scalars([norm(self.delta), norm(self.extras), self.weight]))
        )


@dataclass(frozen=True)
class TrainingLog:
    """The counts and metrics that come with an update, or with the sum of several.

    Attributes:
        clients: The indices of the clients that it is from.
        images_seen: How many images they trained on, with each epoch counted anew.
        metrics: The means of what their losses logged.
        trained_clients: How many of them took any step.
        images_held: How many images those clients hold, which is what their metrics count by.
        is_sum: Whether the update is only to be used as part of a sum, and not measured singly.
    """

    clients: tuple[int, ...]
    images_seen: int = 0
    metrics: dict[str, Scalar] = field(default_factory=dict)
    trained_clients: int = 0
    images_held: int = 0
    is_sum: bool = False

    @classmethod
    def withheld(cls, client: Client) -> Self:
        """Returns the log of a real site under privacy, which tells only that it took part."""
        return cls((client.id,), trained_clients=1, is_sum=True)

    @classmethod
    def of(cls, clients: Sequence[Client], images_seen: int, metrics: dict[str, Scalar]) -> Self:
        """Returns the log of clients that together trained on so many images."""
        sizes = [len(client.rows) for client in clients] if images_seen else []
        indices = tuple(client.id for client in clients)
        return cls(indices, images_seen, metrics, len(sizes), sum(sizes))


def nest(name: object, tensors: Weights) -> Weights:
    """The tensors as `name/...`, so that several sets fit in one flat dictionary."""
    return {f"{name}/{key}": tensor for key, tensor in tensors.items()}


def unnest(name: object, tensors: Weights) -> Weights:
    """The set that `nest` put under this name; empty if there is none."""
    prefix = f"{name}/"
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def size_in_bytes(*sets: Weights) -> int:
    return sum(tensor.nbytes for tensors in sets for tensor in tensors.values())
