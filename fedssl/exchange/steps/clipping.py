"""Steps that bound the Euclidean norm of what each client sends, so that noise can hide it."""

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

# The extra by which a client tells whether its update was within the clip: 0.5 if so, or -0.5.
VOTE = "vote"


@dataclass
class Clipping(UpdateStep):
    """Scales each update down to the round's clip, as one vector, and gives it a weight of 1.

    It refuses an algorithm whose clients send anything else. The clip is in `round.state["clip"]`,
    and can follow a quantile of the updates' norms (arXiv 1905.03871).

    Attributes:
        names: The tensors that an update may change. Other tensors of the model are left out.
        algorithm: The algorithm's name, for that refusal.
        first_clip: The clip of the first round.
        quantile: The share of the updates to leave unclipped. With None the clip never moves.
        lr: How fast the clip moves, in its logarithm.
        count_noise: The standard deviation of the noise that the server adds to the count of
            unclipped updates.
    """

    names: Collection[str]
    algorithm: str
    first_clip: float
    quantile: float | None = None
    lr: float = 0.2
    count_noise: float = 0.0

    def send(self, round: ServerSide) -> Weights:
        first_clip = torch.tensor(self.first_clip, dtype=torch.float64)
        return {"clip": round.state.setdefault("clip", first_clip)}

    def at_client(self, update: Update, site: Site) -> Update:
        if others := update.extras.keys() | (update.delta.keys() - site.weights.keys()):
            raise UsageError(
                f"--privacy cannot cover --algorithm {self.algorithm}, as its clients send "
                f"{min(others)}, outside the clipped sum: use Average or FedProx"
            )
        delta, clip = self.received_like(update.delta), float(site.received.extras["clip"])
        clipped, norm_before = _clipped(delta, clip)
        extras = {} if self.quantile is None else {VOTE: (norm_before <= clip).float() - 0.5}
        return Update(update.client, clipped, 1, extras)

    def received_like(self, like: Weights) -> Weights:
        return {name: like[name] for name in self.names}

    def at_server(self, total: Total, round: ServerSide) -> Total:
        """Logs the clip, and with a `quantile` moves it by the noisy share of unclipped updates."""
        clip = round.state["clip"]
        round.log("privacy/clip", float(clip))
        if self.quantile is not None and total.weight:
            votes = read_scalars([extras[VOTE] for extras in total.extras.values()])
            noisy_votes = sum(votes) + self.count_noise * float(normal(round.secret, ()))
            unclipped_share = 0.5 + noisy_votes / total.weight
            round.state["clip"] = clip * math.exp(-self.lr * (unclipped_share - self.quantile))
        return replace(total, extras={})


@dataclass
class Bounding(UpdateStep):
    """Clips an answer to the norm `bound`, gives it a weight of 1, and drops its extras."""

    bound: float

    def at_client(self, update: Update, site: Site) -> Update:
        return Update(update.client, _clipped(update.delta, self.bound)[0], 1)

    def at_server(self, total: Total, round: ServerSide) -> Total:
        return replace(total, extras={})


def _clipped(tensors: Weights, bound: float) -> tuple[Weights, Tensor]:
    """Returns the tensors scaled down to a joint norm of at most `bound`, and their old norm."""
    norm_before = norm(tensors)
    clipped = torch._foreach_mul(list(tensors.values()), bound / norm_before.clamp(min=bound))
    return dict(zip(tensors, clipped, strict=True)), norm_before
