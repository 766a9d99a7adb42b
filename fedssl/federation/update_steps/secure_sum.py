"""Updates as integers that wrap around, so that masks can hide each and cancel in their sum.

A deployment adds the masks in `flower/masking.py`. A simulation has nobody to hide from.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedssl.devices import host_float64, read, to_device
from fedssl.errors import UsageError
from fedssl.federation.messages import Client, Update, Work, nest, unnest
from fedssl.federation.site import Site
from fedssl.federation.update_steps.base import Replies, ServerSide, UpdateStep
from fedssl.federation.weights import Weights, norm

FEWEST_CLIENTS = 3  # of two, each could subtract its own update from the sum
# A trained weight may change by this much in a visit, and takes 32 bits.
_LARGEST_CHANGE = 16
# All else takes 64 bits, in steps of this size.
_WIDE_UNIT = 2.0**-24
_LOGGED = ("train/loss", "train/objective", "train/lr", "update/norm")
_COHORT, _FIGURES, _SINGLE, _DOUBLE = "secure_cohort", "figures", "single", "double"


@dataclass
class SecureSum(UpdateStep):
    """All that a client sends joins the sum: its weighted delta, extras, counts and metrics.

    The rest of the round is then shown, for each client that came, the mean of them all.

    Attributes:
        shared: The tensors that a delta may have.
        weigh: The most that a client's update may weigh.
        threshold: The share of the clients that must reply.
    """

    shared: Weights
    trained: Collection[str]
    clients: Sequence[Client]
    weigh: Callable[[Client], int]
    threshold: float
    hides_updates = "--secure_aggregation"
    is_blinding = True

    def fewest(self, asked: int) -> int:
        return max(FEWEST_CLIENTS, math.ceil(self.threshold * asked - 1e-9))

    def send(self, round: ServerSide) -> Weights:
        weight = sum(self.weigh(self.clients[client]) for client in round.asked[-1])
        return {_COHORT: torch.tensor([len(round.asked[-1]), max(weight, 1)])}

    def at_client(self, update: Update, site: Site) -> Update:
        count, total_weight = site.received.extras[_COHORT].tolist()
        weighted = {name: update.weight * change for name, change in update.delta.items()}
        narrow = {name: t for name, t in weighted.items() if name in self.trained}
        wide = {name: host_float64(t) for name, t in weighted.items() if name not in narrow}
        extras = nest(_SINGLE, {n: t for n, t in update.extras.items() if _is_single(t)})
        extras |= nest(_DOUBLE, {n: t for n, t in update.extras.items() if not _is_single(t)})
        extras = {name: host_float64(t) for name, t in extras.items()}
        extras[_FIGURES] = self._figures(update, site, total_weight)
        # Within these limits no sum wraps around. NaN is not within them.
        fits = _largest(narrow) <= 0.999 * _LARGEST_CHANGE * self.weigh(site.client)
        fits = fits and _largest(wide | nest("extras", extras)) < 2**62 * _WIDE_UNIT / count
        unit = _unit(total_weight)
        # Rounding towards zero never lengthens an update, which privacy relies on.
        delta = {name: _whole(t / unit, fits).int() for name, t in narrow.items()}
        delta |= {name: _whole(t / _WIDE_UNIT, fits).long() for name, t in wide.items()}
        extras = {name: _whole(t / _WIDE_UNIT, fits).long() for name, t in extras.items()}
        extras[_FIGURES][0] = int(not fits)
        return Update(update.client, delta, 1, extras)

    def receive(self, replies: Replies) -> Replies:
        clients, sums = _add_up(replies)
        if not clients:
            return
        count, extras = len(clients), unnest("extras", sums)
        extras = {name: host_float64(t) * _WIDE_UNIT for name, t in extras.items()}
        unfit, total_weights, weight, images, trained, rows, *logged = extras[_FIGURES].tolist()
        unit, device = _unit(total_weights / count), next(iter(self.shared.values())).device
        delta = {
            name: self._mean(name, t, unit, weight or 1)
            for name, t in unnest("delta", sums).items()
        }
        singles = unnest(_SINGLE, extras)
        extras = {name: t / count for name, t in unnest(_DOUBLE, extras).items()}
        extras |= {name: to_device((t / count).float(), device) for name, t in singles.items()}
        means = {name: total / rows for name, total in zip(_LOGGED, logged, strict=True) if total}
        each, left = divmod(round(images), round(trained) or 1)
        for place, client in enumerate(clients):
            work = Work(each + (place < left) if place < trained else 0, dict(means))
            yield Update(client, delta, math.nan if unfit else weight / count, extras), work

    def _figures(self, update: Update, site: Site, total_weight: int) -> Tensor:
        """The first is for whether the update fits. Metrics count by the client's size."""
        length = norm({name: t for name, t in update.delta.items() if name in self.trained})
        logged = site.logged.means() | {"update/norm": length}
        trained = bool(site.images_seen)
        rows = trained * len(site.client.rows)
        metrics = [rows * value for value in read([logged.get(name, 0) for name in _LOGGED])]
        counts = [0, total_weight, float(update.weight), site.images_seen, trained, rows]
        return torch.tensor([*counts, *metrics], dtype=torch.float64)

    def _mean(self, name: str, total: Tensor, unit: float, weight: float) -> Tensor:
        if name in self.trained:
            return total.float() * (unit / weight)
        like, mean = self.shared[name], host_float64(total) * (_WIDE_UNIT / weight)
        return to_device(
            mean.float() if like.is_floating_point() else mean.round().long(), like.device
        )


def _add_up(replies: Replies) -> tuple[list[int], Weights]:
    clients: list[int] = []
    sums: Weights = {}
    for update, _ in replies:
        tensors = nest("delta", update.delta) | nest("extras", update.extras)
        sums = sums or {name: torch.zeros_like(t) for name, t in tensors.items()}
        if {n: t.shape for n, t in tensors.items()} != {n: t.shape for n, t in sums.items()}:
            raise UsageError(
                "--secure_aggregation sums what the clients send, and this --algorithm has them "
                "send different tensors: give all the same names and shapes"
            )
        torch._foreach_add_(list(sums.values()), [tensors[name] for name in sums])
        clients.append(update.client)
    return clients, sums


def _unit(total_weight: float) -> float:
    return _LARGEST_CHANGE * total_weight / 2**31


def _is_single(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32


def _largest(tensors: Weights) -> float:
    filled = [tensor for tensor in tensors.values() if tensor.numel()]
    return float(torch.nn.utils.get_total_norm(filled, math.inf))


def _whole(tensor: Tensor, fits: bool) -> Tensor:
    return tensor.trunc() if fits else torch.zeros_like(tensor)
