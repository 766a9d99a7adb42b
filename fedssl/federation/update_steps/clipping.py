"""A bound on each update's length, which may follow a quantile (arXiv 1905.03871)."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from fedssl.devices import read
from fedssl.errors import UsageError
from fedssl.federation.messages import Update
from fedssl.federation.site import Site
from fedssl.federation.update_steps.base import ServerSide, Total, UpdateStep
from fedssl.federation.update_steps.noise import normal
from fedssl.federation.weights import Weights, norm


@dataclass
class Clipping(UpdateStep):
    """Clips the change to these tensors as one vector. Nothing else may leave the client.

    Attributes:
        algorithm: The name under which to refuse one that sends more.
        first: The first round's clip, which is then `round.state["clip"]`.
        quantile: The share of updates to leave whole. With None the clip never moves.
        lr: How fast it moves, in its logarithm.
        count_noise: The standard deviation of the noise on the count of whole updates.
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
        if update.extras:
            raise UsageError(
                f"--privacy cannot cover --algorithm {self.algorithm}, as its clients send "
                f"{min(update.extras)}, outside the clipped sum: use Average or FedProx"
            )
        delta, clip = self.sent(update.delta), float(site.received.extras["clip"])
        length = norm(delta)
        clipped = torch._foreach_mul(list(delta.values()), clip / length.clamp(min=clip))
        extras = {} if self.quantile is None else {"is_whole": length <= clip}
        return replace(update, delta=dict(zip(delta, clipped, strict=True)), extras=extras)

    def sent(self, like: Weights) -> Weights:
        return {name: like[name] for name in self.names}

    def at_server(self, total: Total, round: ServerSide) -> Total:
        clip = round.state["clip"]
        round.log("privacy/clip", float(clip))
        if self.quantile is not None:
            votes = read([extras["is_whole"] for extras in total.extras.values()])
            lead = sum(votes) - len(votes) / 2 + self.count_noise * float(normal(round.secret, ()))
            whole = 0.5 + lead / total.weight
            round.state["clip"] = clip * math.exp(-self.lr * (whole - self.quantile))
        return replace(total, extras={})
