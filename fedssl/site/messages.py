"""What travels between the server and a client: a `Message` down, and an `Update` up."""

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
    """What the server sends to one client. The client finds it in `site.received`.

    Both fields map names to tensors, and both count in `comm/bytes_down`.

    Attributes:
        weights: The tensors of the model to start from, by their names in its `state_dict`; usually
            `round.weights`. They are loaded into `site.model` before the client's hooks run, unless
            the client keeps its own model.
        extras: Any other tensors, under names of your choice.

    Example:
        >>> import torch
        >>> import fedssl
        >>> class SendsTheRound(fedssl.Average):
        ...     def send(self, round, client):
        ...         extras = {"done": torch.tensor(round.progress.done)}
        ...         return fedssl.Message(round.weights, extras)
    """

    weights: Weights = field(default_factory=dict)
    extras: Weights = field(default_factory=dict)

    def to(self, device: torch.device) -> "Message":
        """Returns the same message with its tensors on this device."""
        return Message(all_to_device(self.weights, device), all_to_device(self.extras, device))


@dataclass(frozen=True)
class Update:
    """What one client sends to the server: its change to the weights, and anything else.

    A client makes it in `Average.upload` or `Average.visit`. It then goes through the update steps,
    and the server reads it from the `uploads` in `Average.aggregate`. Under secure aggregation or
    privacy, the server sees only the sum of a cohort's updates. The tensors count in
    `comm/bytes_up`.

    The fields cannot be set, so use `dataclasses.replace`, or add to `extras` in place.

    Attributes:
        client: The sender. Give `site.client` or its index. The server always gets the `Client`.
        delta: For each shared tensor of the model, by its name, the client's value minus the one
            that it received, in that tensor's shape. It is float32, or int64 for a counter.
            `site.change()` returns this. It is empty if the client sends no change.
        weight: How much the update counts in `uploads.mean()`: by default 1, and in `Average` the
            client's number of images. Privacy sets it to 1. Under secure aggregation it should be
            at most the algorithm's `weigh(client)`.
        extras: Any other tensors, under names of your choice. They are not averaged, and the server
            finds them in `uploads.extras`. Privacy refuses them, and secure aggregation does not
            let the server read them.

    Example:
        >>> import fedssl
        >>> class SendsItsMean(fedssl.Average):
        ...     def upload(self, site):
        ...         extras = {"mean": site.some_images(32).float().mean()}
        ...         weight = self.weigh(site.client)
        ...         return fedssl.Update(site.client, site.change(), weight, extras)
    """

    client: Client
    delta: Weights = field(default_factory=dict)
    weight: float = 1
    extras: Weights = field(default_factory=dict)

    def to(self, device: torch.device) -> "Update":
        """Returns the same update with its tensors on this device."""
        delta, extras = all_to_device(self.delta, device), all_to_device(self.extras, device)
        return replace(self, delta=delta, extras=extras)

    def is_finite(self) -> bool:
        """Returns whether it holds no NaN or infinity. On a GPU the host must wait to find out."""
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
        """Returns the log of clients that together trained on `images_seen` images."""
        sizes = [len(client.rows) for client in clients] if images_seen else []
        indices = tuple(client.id for client in clients)
        return cls(indices, images_seen, metrics, len(sizes), sum(sizes))


def nest(name: object, tensors: Weights) -> Weights:
    """Returns the tensors with `name/` before each key, so that sets can share one dictionary."""
    return {f"{name}/{key}": tensor for key, tensor in tensors.items()}


def unnest(name: object, tensors: Weights) -> Weights:
    """Returns the tensors that `nest` put under this name, with their first keys; perhaps none."""
    prefix = f"{name}/"
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def size_in_bytes(*sets: Weights) -> int:
    return sum(tensor.nbytes for tensors in sets for tensor in tensors.values())
