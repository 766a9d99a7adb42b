"""A bound on each update's length, which may follow a quantile (arXiv 1905.03871)."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.exchange.steps.base import ServerSide, Total, UpdateStep
from fedssl.exchange.steps.noise import normal
from fedssl.runtime.devices import read_scalars
from fedssl.site.messages import Update
from fedssl.site.site import Site
from fedssl.site.weights import Weights, norm

VOTE = "vote"


@dataclass
class Clipping(UpdateStep):
    """Clips the change to these tensors as one vector, which weighs 1. Nothing else may be sent.

    Attributes:
        algorithm: The name under which to refuse one that sends more.
        first: The first round's clip, which is then `round.state["clip"]`.
        quantile: The share of updates to leave whole. With None the clip never moves.
        lr: How fast it moves, in its logarithm.
        count_noise: The standard deviation of the noise that the server adds to the count of
            whole updates.
    """

    names: Collection[str]
    algorithm: str
    first: float
    quantile: float | None = None
    lr: float = 0.2
    count_noise: float = 0.0

    def send(self, round: ServerSide) -> Weights:
        first = torch.tensor(self.first, dtype=torch.float64)
        return {"clip": round.state.setdefault("clip", first)}

    def at_client(self, update: Update, site: Site) -> Update:
        if others := update.extras.keys() | (update.delta.keys() - site.weights.keys()):
            raise UsageError(
                f"--privacy cannot cover --algorithm {self.algorithm}, as its clients send "
                f"{min(others)}, outside the clipped sum: use Average or FedProx"
            )
        delta, clip = self.sent(update.delta), float(site.received.extras["clip"])
        clipped, length = _clipped(delta, clip)
        extras = {} if self.quantile is None else {VOTE: (length <= clip).float() - 0.5}
        return Update(update.client, clipped, 1, extras)

    def sent(self, like: Weights) -> Weights:
        return {name: like[name] for name in self.names}

    def at_server(self, total: Total, round: ServerSide) -> Total:
        clip = round.state["clip"]
        round.log("privacy/clip", float(clip))
        if self.quantile is not None and total.weight:
            votes = read_scalars([extras[VOTE] for extras in total.extras.values()])
            lead = sum(votes) + self.count_noise * float(normal(round.secret, ()))
            whole = 0.5 + lead / total.weight
            round.state["clip"] = clip * math.exp(-self.lr * (whole - self.quantile))
        return replace(total, extras={})


@dataclass
class Bounding(UpdateStep):
    """Holds an answer to the length that its query declares, and to weight 1, with no extras."""

    bound: float

    def at_client(self, update: Update, site: Site) -> Update:
        return Update(update.client, _clipped(update.delta, self.bound)[0], 1)

    def at_server(self, total: Total, round: ServerSide) -> Total:
        return replace(total, extras={})


def _clipped(tensors: Weights, bound: float) -> tuple[Weights, Tensor]:
    """Also their length before."""
    length = norm(tensors)
    clipped = torch._foreach_mul(list(tensors.values()), bound / length.clamp(min=bound))
    return dict(zip(tensors, clipped, strict=True)), length
