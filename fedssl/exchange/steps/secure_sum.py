"""Answers as integers that wrap around, so that masks can hide each and cancel in their sum.

A deployment adds the masks in `flower/masking.py`. A simulation has nobody to hide from.
"""

import math
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import torch
from torch import Tensor

from fedssl.exchange.steps.base import Replies, Reply, ServerSide, Total, UpdateStep
from fedssl.exchange.steps.ranges import Ranges
from fedssl.exchange.steps.sums import add_up
from fedssl.runtime.devices import host_float64, read_scalars, to_device
from fedssl.runtime.metrics import Scalar
from fedssl.site.messages import Client, TrainingLog, Update, nest, unnest
from fedssl.site.site import Site
from fedssl.site.weights import Weights, norm

FEWEST_CLIENTS = 3  # of two, each could subtract its own update from the sum
# The most sites that share masks. Recovering a secret takes a time that grows with its square.
LARGEST_GROUP = 50
# A trained weight may change by this much in a visit. Without a range of its own it takes 32 bits,
# or 64 if those could miss the precision that the docs promise.
_LARGEST_CHANGE = 16
# With 16 bits, a tensor's range has so many steps. The rest is room for each client's rounding.
_STEPS_IN_RANGE = 32_000
# 16 bits serve while the clients, times their weight over that of the lightest that could be left,
# are no more than this. The mean then stays within a sixtieth of the range, whoever drops out.
_MOST_FOR_16_BITS = 1024
_LARGEST_UNIT = 2.0**-40
# All else takes 64 bits, in steps of this size.
_WIDE_UNIT = 2.0**-32
_METRIC_UNIT = 2.0**-24
_ALWAYS_LOGGED = ("train/loss", "train/lr", "train/skipped_share", "update/norm")
_COHORT, _FIGURES, _SINGLE, _DOUBLE = "secure_cohort", "figures", "single", "double"
_RANGES, _LARGEST = "secure_ranges", "largest_changes"


def fewest_in_sum(sites: int, threshold: float) -> int:
    """Returns how many sites' masks must come off with a site's own, as that site can check."""
    if sites > LARGEST_GROUP:
        return (LARGEST_GROUP + 1) // 2
    return _fewest_to_reply(sites, threshold)


def _fewest_to_reply(asked: int, threshold: float) -> int:
    return max(FEWEST_CLIENTS, math.ceil(threshold * asked - 1e-9))


@dataclass
class SecureSum(UpdateStep):
    """All that a client sends joins the sum: its weighted delta, extras, counts and metrics.

    Attributes:
        shared: The model's tensors. A delta may have others too.
        weigh: The most that a client's answer may weigh.
        threshold: The share of the clients that must reply.
        tracked: The names of the method's own metrics, which all clients must agree on.
        is_clipped: Whether privacy bounds the answers, which rounding must then not lengthen.
        bits: Those of a trained weight's change, where they are enough.
        kept_ranges: The state of `Ranges`.
        update: The name of the query, if its answers are updates.
        is_noised: Whether the delta is whole numbers already, as `SiteNoise` leaves it.
    """

    shared: Weights
    trained: Collection[str]
    weigh: Callable[[Client], int]
    threshold: float
    tracked: Sequence[str]
    is_clipped: bool = False
    bits: int = 32
    kept_ranges: Weights = field(default_factory=dict)
    update: str | None = None
    is_noised: bool = False
    hides_updates = "--secure_aggregation"

    def fewest(self, asked: int) -> int:
        return _fewest_to_reply(asked, self.threshold)

    def send(self, round: ServerSide) -> Weights:
        """The rounding is set for all that are asked, and counts most if only the lightest stay."""
        weights = sorted(map(self.weigh, round.asked)) or [0]
        lightest = weights[: self.fewest(len(weights))]
        is_even = fmean(weights) <= 2 * fmean(lightest)
        told = {_COHORT: torch.tensor([len(round.asked), max(sum(weights), 1), is_even])}
        ranges = self._ranges.current() if self._ranges else None
        if ranges is not None and len(weights) * sum(weights) <= _MOST_FOR_16_BITS * sum(lightest):
            told[_RANGES] = ranges
        return told

    def at_client(self, update: Update, site: Site) -> Update:
        """The update may be the sum of several, where a simulation played them at once."""
        asked, total_weight, is_even = site.received.extras[_COHORT].tolist()
        senders, log = site.clients, site.log()
        count = asked / len(senders)
        narrow = {name: t for name, t in update.delta.items() if name in self.trained}
        narrow = update.delta if self.is_noised else narrow
        rest = {name: t for name, t in update.delta.items() if name not in narrow}
        wide = {name: update.weight / total_weight * host_float64(t) for name, t in rest.items()}
        extras = nest(_SINGLE, {n: t for n, t in update.extras.items() if _is_single(t)})
        extras |= nest(_DOUBLE, {n: t for n, t in update.extras.items() if not _is_single(t)})
        extras = {name: host_float64(t) for name, t in extras.items()}
        is_measured = not (log.is_sum or self.is_noised)
        metrics = log.metrics | ({"update/norm": norm(narrow)} if is_measured else {})
        found = read_scalars([*_ends(narrow), *metrics.values()])
        ends, values = found[: 2 * len(narrow)], found[2 * len(narrow) :]
        # An update that weighs less than it might counts as a smaller one of full weight.
        most_weight = sum(map(self.weigh, senders))
        fullness = update.weight / most_weight if most_weight else 0
        sizes = torch.tensor(ends, dtype=torch.float64).view(-1, 2).abs().amax(1) * fullness
        largest = dict(zip(narrow, sizes.tolist(), strict=True))
        # Within these limits no sum wraps around. NaN is not within them.
        fits = bool((sizes <= (2**31 if self.is_noised else 0.999 * _LARGEST_CHANGE)).all())
        fits = fits and bool(most_weight or not update.weight)
        fits = fits and float(_largest(wide | nest("extras", extras))) < 2**62 * _WIDE_UNIT / count
        ranges = {}
        if self.is_noised:
            kind = torch.int16 if self.bits == 16 and self.update else torch.int32
            delta = _whole(narrow, 1, kind, fits)
        elif _RANGES in site.received.extras:
            ranges = self._by_name(site.received.extras[_RANGES])
            share = update.weight / total_weight
            delta = {
                name: _in_range(t, largest[name], ranges[name], fullness, share)
                if fits
                else torch.zeros_like(t, dtype=torch.int16)
                for name, t in narrow.items()
            }
        else:
            kind = torch.int32 if is_even else torch.int64
            factor = update.weight / _unit(total_weight, kind)
            delta = _whole(narrow, factor, kind, fits, to_nearest=not self.is_clipped)
        delta |= _whole(wide, 1 / _WIDE_UNIT, torch.int64, fits)
        extras = _whole(extras, 1 / _WIDE_UNIT, torch.int64, fits)
        if self._ranges:
            steps = [largest.get(name, 0) / _LARGEST_UNIT if fits else 0 for name in self.trained]
            cut = sum(size > ranges.get(name, math.inf) for name, size in largest.items())
            # A heavy client counts more, as it may take more steps and must not be cut each round.
            votes = max(len(senders), round(asked * most_weight / total_weight))
            extras[_LARGEST] = votes * torch.tensor([*map(math.ceil, steps), cut, 1])
        counts = [not fits, total_weight * len(log.clients), update.weight if fits else 0]
        counts += [log.images, log.trained, log.rows]
        weighted = self._weighted(dict(zip(metrics, values, strict=True)), log.rows, count)
        figures = torch.tensor([*counts, *weighted], dtype=torch.float64) / _METRIC_UNIT
        return Update(update.client, delta, 1, extras | {_FIGURES: figures.long()})

    def receive(self, replies: Replies) -> Replies:
        """One reply for all that came: the weighted mean of the deltas, and the extras' sum."""
        return (self._decoded(update, log.clients) for update, log in add_up(replies))

    def at_server(self, total: Total, round: ServerSide) -> Total:
        if not (self._ranges and total.extras):
            return total
        *largest, cut, votes = sum(own[_LARGEST] for own in total.extras.values()).tolist()  # type: ignore[union-attr]
        self._ranges.follow(torch.tensor(largest) * (_LARGEST_UNIT / votes))
        round.log("comm/cut_share", cut / votes / len(largest))
        extras = {
            client: {name: t for name, t in own.items() if name != _LARGEST}
            for client, own in total.extras.items()
        }
        return replace(total, extras=extras)

    @property
    def _ranges(self) -> Ranges | None:
        """Under privacy the ranges would tell of the updates outside the budget."""
        if self.bits == 16 and self.update and self.trained and not self.is_clipped:
            return Ranges(self.kept_ranges, self.update)
        return None

    def _decoded(self, summed: Update, clients: tuple[int, ...]) -> Reply:
        device = next(iter(self.shared.values())).device
        figures = (host_float64(summed.extras.pop(_FIGURES)) * _METRIC_UNIT).tolist()
        unfit, total_weights, weight, images, trained, rows, *logged = figures
        total_weight = total_weights / len(clients)
        current = self._ranges.current() if self._ranges else None
        ranges = {} if current is None else self._by_name(current)
        delta = {
            name: self._mean(name, total, total_weight, weight or 1, ranges, device)
            for name, total in summed.delta.items()
        }
        extras = {name: host_float64(t) * _WIDE_UNIT for name, t in summed.extras.items()}
        singles = {n: to_device(t.float(), device) for n, t in unnest(_SINGLE, extras).items()}
        named = zip(self._names, logged[::2], logged[1::2], strict=True)
        metrics: dict[str, Scalar] = {name: total / held for name, total, held in named if held}
        log = TrainingLog(clients, round(images), metrics, round(trained), round(rows), True)
        extras = unnest(_DOUBLE, extras) | singles
        if self._ranges:
            extras[_LARGEST] = host_float64(summed.extras[_LARGEST])
        return Update(summed.client, delta, math.nan if unfit else weight, extras), log

    def _by_name(self, ranges: Tensor) -> dict[str, float]:
        return dict(zip(self.trained, ranges.tolist(), strict=True))

    @property
    def _names(self) -> list[str]:
        return sorted({*_ALWAYS_LOGGED, *self.tracked})

    def _weighted(self, metrics: dict[str, float], rows: int, count: float) -> list[float]:
        """For each metric, its value times the client's size, and that size; or two zeros."""
        if unknown := metrics.keys() - self._names:
            warnings.warn(
                f"--secure_aggregation leaves out the metric {min(unknown)}, which the loss did "
                "not track when it was tried on a made-up batch: track it in every step",
                stacklevel=1,
            )
        products = [rows * metrics.get(name, math.nan) for name in self._names]
        limit = 2**62 * _METRIC_UNIT / count
        return [
            part for each in products for part in ((each, rows) if abs(each) < limit else (0, 0))
        ]

    def _mean(
        self,
        name: str,
        total: Tensor,
        total_weight: float,
        weight: float,
        ranges: dict[str, float],
        device: torch.device,
    ) -> Tensor:
        if self.is_noised:
            return total.float() / weight
        if total.dtype == torch.int16:
            return total.float() * (ranges[name] * total_weight / _STEPS_IN_RANGE / weight)
        if name in self.trained:
            return total.float() * (_unit(total_weight, total.dtype) / weight)
        mean = host_float64(total) * (_WIDE_UNIT * total_weight / weight)
        is_counter = name in self.shared and not self.shared[name].is_floating_point()
        return to_device(mean.round().long() if is_counter else mean.float(), device)


def _in_range(
    change: Tensor, largest: float, limit: float, fullness: float, share: float
) -> Tensor:
    """Returns a client's part of the sum as int16, cut to its tensor's range.

    Args:
        largest: The largest value of the change, times `fullness`.
        fullness: The update's weight over the most that it might have.
        share: Its weight over the most that all clients might have.
    """
    if largest > limit:
        change = change.clamp(-limit / fullness, limit / fullness)
    return (change * (share * _STEPS_IN_RANGE / limit)).round_().to(torch.int16)


def _unit(total_weight: float, dtype: torch.dtype) -> float:
    return _LARGEST_CHANGE * total_weight / 2 ** (8 * dtype.itemsize - 1)


def _is_single(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32


def _ends(tensors: Weights) -> list[Tensor | float]:
    """Returns each tensor's two ends, which a CPU finds many times faster than its maximum norm."""
    return [
        end for t in tensors.values() for end in ((t.amin(), t.amax()) if t.numel() else (0, 0))
    ]


def _largest(tensors: Weights) -> Tensor:
    return torch.tensor([0, *read_scalars(_ends(tensors))], dtype=torch.float64).abs().amax()


def _whole(
    tensors: Weights, factor: float, dtype: torch.dtype, fits: bool, to_nearest: bool = False
) -> Weights:
    """Otherwise they are rounded towards zero."""
    if not fits:
        return {name: torch.zeros_like(t, dtype=dtype) for name, t in tensors.items()}
    scaled = ((name, t * factor) for name, t in tensors.items())
    return {name: (t.round_() if to_nearest else t).to(dtype) for name, t in scaled}
