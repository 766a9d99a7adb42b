"""Encodes answers as integers that wrap around, so that masks can hide each and cancel in the sum.

This is the arithmetic of secure aggregation. A deployment then adds the masks, which are random
integers that add up to zero, in `flower/masking.py`. A simulation has nobody to hide from and adds
none, but it rounds in the same way, and so gets the same result.

An answer has a delta, which is its change to the model, a weight in the mean, and extras, which are
any other tensors. Each client multiplies its delta by its weight before it rounds, since the server
can only add. The unit of each integer is chosen so that the sum of all clients cannot overflow:

- The change to a trained tensor takes 16 bits where `Ranges` knows how large it will be. It takes
  32 bits otherwise, or 64 if the clients' weights are very uneven.
- Buffers, extras, counts and metrics take 64 bits.

A tensor's range is the largest change that its 16 bits can stand for. Each client votes on the next
round's ranges, by adding its largest change to each tensor to the masked sum.
"""

import math
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.exchange.steps.base import Replies, Reply, ServerSide, Total, UpdateStep
from fedssl.exchange.steps.fixed_point import extremes, largest_magnitude, to_integers
from fedssl.exchange.steps.ranges import Ranges
from fedssl.exchange.steps.sums import add_up
from fedssl.runtime.devices import host_float64, read_scalars, to_device
from fedssl.runtime.metrics import Scalar
from fedssl.site.messages import Client, TrainingLog, Update, nest, unnest
from fedssl.site.site import Site
from fedssl.site.weights import Weights, norm

FEWEST_CLIENTS = 3  # of two, each could subtract its own update from the sum
# The most sites that share masks. Recovering a secret takes a time that grows with its square.
MAX_NEIGHBOURS = 50
# A trained weight may change by this much in a visit.
_MAX_CHANGE = 16
# With 16 bits, a tensor's range has this many steps. The rest is room for each client's rounding.
_STEPS_IN_RANGE = 32_000
# 16 bits serve while the clients, times their weight over that of the lightest that could be left,
# are no more than this. The mean then stays within a sixtieth of the range, whoever drops out.
_MAX_FOR_16_BITS = 1024
# What 1 stands for in the 64-bit integers: of buffers and extras, of counts and metrics, and of the
# largest changes that `Ranges` follows.
_WIDE_UNIT, _FIGURE_UNIT, _LARGEST_UNIT = 2.0**-32, 2.0**-24, 2.0**-40
_ALWAYS_LOGGED = ("train/loss", "train/lr", "train/skipped_share", "update/norm")
# The names of the extras that go down to the sites, and of those that come up.
_COHORT, _RANGES = "secure_cohort", "secure_ranges"
_FIGURES, _LARGEST, _FLOAT32, _FLOAT64 = "figures", "largest_changes", "single", "double"


def fewest_in_sum(sites: int, threshold: float) -> int:
    """Returns the fewest sites that can be in an unmasked sum, as far as one site can check.

    Args:
        sites: How many sites are asked.
        threshold: The share of them that must reply. Where they are too many for all to share
            masks, a site can check only that half of its own neighbours do.
    """
    if sites > MAX_NEIGHBOURS:
        return (MAX_NEIGHBOURS + 1) // 2
    return _min_replies(sites, threshold)


def _min_replies(asked: int, threshold: float) -> int:
    return max(FEWEST_CLIENTS, math.ceil(threshold * asked - 1e-9))


class _Cohort(NamedTuple):
    """What each site is told of the clients that are asked, so that all round in the same way.

    Attributes:
        size: Their number.
        total_weight: The most that all their answers together may weigh.
        is_even: Whether their weights are alike enough for 32 bits to be precise.
    """

    size: int
    total_weight: int
    is_even: int


class _Counts(NamedTuple):
    """The counts that each client adds to the masked sum, ahead of its metrics.

    Attributes:
        overflows: 1 if its answer was too large or not finite, and was replaced by zeros.
        total_weights: The cohort's `total_weight`, from which the server knows the units.
        weight: The weight of its update.
        images_seen: As in its `TrainingLog`, like the next two.
    """

    overflows: float
    total_weights: float
    weight: float
    images_seen: float
    trained_clients: float
    images_held: float


@dataclass
class SecureSum(UpdateStep):
    """Turns all that a client sends into integers, of which the server reads only the sum.

    That is its weighted delta, its extras, its counts and its metrics.

    Attributes:
        shared: The model's shared tensors. A delta may have others too.
        trained: The names of those that gradients train.
        weigh: Returns the most that a client's answer may weigh.
        threshold: The share of the clients that must reply.
        tracked: The names of the method's own metrics, which all clients must agree on.
        is_clipped: Whether privacy bounds the answers' norms, which rounding must then not raise.
        bits: The bits for the change to a trained weight, where they are enough.
        ranges_by_query: The state of `Ranges`.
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
    ranges_by_query: Weights = field(default_factory=dict)
    update: str | None = None
    is_noised: bool = False
    hides_updates = "--secure_aggregation"

    def min_replies(self, asked: int) -> int:
        return _min_replies(asked, self.threshold)

    def send(self, round: ServerSide) -> Weights:
        """Tells the sites how to round: the cohort's size and weight, and for 16 bits the ranges.

        The units must suit the sum of all who are asked. They are then coarsest for the mean if
        only the lightest clients reply, so that case decides how many bits are needed.
        """
        weights = sorted(map(self.weigh, round.asked)) or [0]
        lightest = weights[: self.min_replies(len(weights))]
        is_even = fmean(weights) <= 2 * fmean(lightest)
        extras = {_COHORT: torch.tensor(_Cohort(len(round.asked), max(sum(weights), 1), is_even))}
        ranges = self._ranges.current() if self._ranges else None
        if ranges is not None and len(weights) * sum(weights) <= _MAX_FOR_16_BITS * sum(lightest):
            extras[_RANGES] = ranges
        return extras

    def at_client(self, update: Update, site: Site) -> Update:
        """Returns the update as integers, with the client's counts and metrics among its extras.

        The update may stand for several clients, where a simulation ran them at once.
        """
        cohort, log = _Cohort(*site.received.extras[_COHORT].tolist()), site.training_log()
        addends = cohort.size / len(site.clients)
        share = update.weight / cohort.total_weight
        trained = {
            name: change
            for name, change in update.delta.items()
            if self.is_noised or name in self.trained
        }
        buffers = {
            name: share * host_float64(change)
            for name, change in update.delta.items()
            if name not in trained
        }
        extras = _named_by_precision(update.extras)

        # An update that weighs less than it might counts as a smaller one of full weight.
        max_weight = sum(map(self.weigh, site.clients))
        fullness = update.weight / max_weight if max_weight else 0
        largest, metrics = self._measure(trained, fullness, log)
        # Within these limits no sum wraps around. NaN is not within them.
        trained_limit = 2**31 if self.is_noised else 0.999 * _MAX_CHANGE
        fits = (
            all(change <= trained_limit for change in largest.values())
            and bool(max_weight or not update.weight)
            and largest_magnitude(buffers | nest("extras", extras)) < 2**62 * _WIDE_UNIT / addends
        )

        ranges = {}
        if self.is_noised:
            dtype = torch.int16 if self.bits == 16 and self.update else torch.int32
            delta = to_integers(trained, 1, dtype, fits)
        elif _RANGES in site.received.extras:
            ranges = self._by_name(site.received.extras[_RANGES])
            delta = {
                name: _to_int16(change, largest[name], ranges[name], fullness, share)
                if fits
                else torch.zeros_like(change, dtype=torch.int16)
                for name, change in trained.items()
            }
        else:
            dtype = torch.int32 if cohort.is_even else torch.int64
            factor = update.weight / _unit_without_range(cohort.total_weight, dtype)
            delta = to_integers(trained, factor, dtype, fits, to_nearest=not self.is_clipped)
        delta |= to_integers(buffers, 1 / _WIDE_UNIT, torch.int64, fits)
        extras = to_integers(extras, 1 / _WIDE_UNIT, torch.int64, fits)

        if self._ranges:
            # A heavy client counts more, as it may take more steps and must not be cut each round.
            votes = max(len(site.clients), round(cohort.size * max_weight / cohort.total_weight))
            extras[_LARGEST] = votes * self._vote_on_ranges(largest, ranges, fits)
        counts = _Counts(
            overflows=not fits,
            total_weights=cohort.total_weight * len(log.clients),
            weight=update.weight if fits else 0,
            images_seen=log.images_seen,
            trained_clients=log.trained_clients,
            images_held=log.images_held,
        )
        figures = [*counts, *self._weighted_metrics(metrics, log.images_held, addends)]
        extras[_FIGURES] = (torch.tensor(figures, dtype=torch.float64) / _FIGURE_UNIT).long()
        return Update(update.client, delta, 1, extras)

    def receive(self, replies: Replies) -> Replies:
        """Yields one reply for all that came: the deltas' weighted mean, and the extras' sum."""
        return (self._decode(update, log.clients) for update, log in add_up(replies))

    def at_server(self, total: Total, round: ServerSide) -> Total:
        """Sets the next round's ranges from the sites' votes, and takes those out of the extras."""
        if not (self._ranges and total.extras):
            return total
        summed = torch.stack([extras[_LARGEST] for extras in total.extras.values()]).sum(dim=0)
        *largest, cut_tensors, votes = summed.tolist()
        self._ranges.follow(torch.tensor(largest) * (_LARGEST_UNIT / votes))
        round.log("comm/cut_share", cut_tensors / votes / len(largest))
        without_votes = {
            client: {name: t for name, t in extras.items() if name != _LARGEST}
            for client, extras in total.extras.items()
        }
        return replace(total, extras=without_votes)

    @property
    def _ranges(self) -> Ranges | None:
        """The ranges for 16 bits. Under privacy there are none, as no budget covers the votes."""
        if self.bits == 16 and self.update and self.trained and not self.is_clipped:
            return Ranges(self.ranges_by_query, self.update)
        return None

    @property
    def _metric_names(self) -> list[str]:
        return sorted({*_ALWAYS_LOGGED, *self.tracked})

    def _by_name(self, ranges: Tensor) -> dict[str, float]:
        return dict(zip(self.trained, ranges.tolist(), strict=True))

    def _measure(
        self, trained: Weights, fullness: float, log: TrainingLog
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Returns each tensor's largest change times `fullness`, and the client's metrics.

        `fullness` is the update's weight over the most that it might have. Both results are read
        from the device at once.
        """
        metrics = dict(log.metrics)
        if not (log.is_sum or self.is_noised):
            metrics["update/norm"] = norm(trained)
        values = read_scalars([*extremes(trained), *metrics.values()])
        ends, metric_values = values[: 2 * len(trained)], values[2 * len(trained) :]
        largest = torch.tensor(ends, dtype=torch.float64).view(-1, 2).abs().amax(1) * fullness
        return (
            dict(zip(trained, largest.tolist(), strict=True)),
            dict(zip(metrics, metric_values, strict=True)),
        )

    def _vote_on_ranges(
        self, largest: dict[str, float], ranges: dict[str, float], fits: bool
    ) -> Tensor:
        """Returns this client's vote on the next ranges, as T + 2 integers for T trained tensors.

        They are each tensor's largest change in units of `_LARGEST_UNIT`, the number of tensors
        that exceeded their range, and a 1, which counts the votes in the sum.
        """
        in_units = [largest.get(name, 0) / _LARGEST_UNIT if fits else 0 for name in self.trained]
        cut_tensors = sum(change > ranges.get(name, math.inf) for name, change in largest.items())
        return torch.tensor([*map(math.ceil, in_units), cut_tensors, 1])

    def _weighted_metrics(
        self, metrics: dict[str, float], images: int, addends: float
    ) -> list[float]:
        """Returns a flat list with `value * images` and `images` for each metric, sorted by name.

        Both are zero for a metric that the client lacks, or that could overflow in a sum of
        `addends` replies.
        """
        if unknown := metrics.keys() - self._metric_names:
            warnings.warn(
                f"--secure_aggregation leaves out the metric {min(unknown)}, which the loss did "
                "not track when it was tried on a made-up batch: track it in every step",
                stacklevel=1,
            )
        limit, figures = 2**62 * _FIGURE_UNIT / addends, list[float]()
        for name in self._metric_names:
            weighted = images * metrics.get(name, math.nan)
            figures += (weighted, images) if abs(weighted) < limit else (0, 0)
        return figures

    def _decode(self, summed: Update, clients: tuple[int, ...]) -> Reply:
        """Returns the reply that the summed integers of these clients stand for.

        Its weight is NaN if any client's answer did not fit, which ends the run as diverged.
        """
        device = next(iter(self.shared.values())).device
        figures = (host_float64(summed.extras.pop(_FIGURES)) * _FIGURE_UNIT).tolist()
        counts, logged = _Counts(*figures[: len(_Counts._fields)]), figures[len(_Counts._fields) :]
        total_weight = counts.total_weights / len(clients)
        current_ranges = self._ranges.current() if self._ranges else None
        ranges = {} if current_ranges is None else self._by_name(current_ranges)
        delta = {
            name: self._decode_mean(name, total, total_weight, counts.weight or 1, ranges, device)
            for name, total in summed.delta.items()
        }

        wide = {name: host_float64(t) * _WIDE_UNIT for name, t in summed.extras.items()}
        extras = unnest(_FLOAT64, wide)
        extras |= {name: to_device(t.float(), device) for name, t in unnest(_FLOAT32, wide).items()}
        if self._ranges:
            extras[_LARGEST] = host_float64(summed.extras[_LARGEST])

        sums = zip(self._metric_names, logged[::2], logged[1::2], strict=True)
        metrics: dict[str, Scalar] = {
            name: total / images for name, total, images in sums if images
        }
        log = TrainingLog(
            clients,
            images_seen=round(counts.images_seen),
            metrics=metrics,
            trained_clients=round(counts.trained_clients),
            images_held=round(counts.images_held),
            is_sum=True,
        )
        weight = math.nan if counts.overflows else counts.weight
        return Update(summed.client, delta, weight, extras), log

    def _decode_mean(
        self,
        name: str,
        total: Tensor,
        total_weight: float,
        weight: float,
        ranges: dict[str, float],
        device: torch.device,
    ) -> Tensor:
        """Returns the mean change to one tensor, from the sum of the clients' integers.

        `total_weight` is that of all who were asked, and `weight` that of those who replied.
        """
        if self.is_noised:
            return total.float() / weight
        if total.dtype == torch.int16:
            return total.float() * (ranges[name] * total_weight / _STEPS_IN_RANGE / weight)
        if name in self.trained:
            return total.float() * (_unit_without_range(total_weight, total.dtype) / weight)
        mean = host_float64(total) * (_WIDE_UNIT * total_weight / weight)
        is_counter = name in self.shared and not self.shared[name].is_floating_point()
        return to_device(mean.round().long() if is_counter else mean.float(), device)


def _named_by_precision(extras: Weights) -> Weights:
    """Returns the extras in float64, with a prefix that says which to decode as float32 again."""
    float32 = {name: t for name, t in extras.items() if t.dtype == torch.float32}
    others = {name: t for name, t in extras.items() if name not in float32}
    named = nest(_FLOAT32, float32) | nest(_FLOAT64, others)
    return {name: host_float64(t) for name, t in named.items()}


def _to_int16(
    change: Tensor, largest: float, limit: float, fullness: float, share: float
) -> Tensor:
    """Returns a client's part of the sum for one tensor, cut to that tensor's range.

    Args:
        change: The client's change to the tensor.
        largest: The largest magnitude in that change, times `fullness`.
        limit: The tensor's range.
        fullness: The update's weight over the most that it might have.
        share: The update's weight over the most that all clients' together might have.
    """
    if largest > limit:
        change = change.clamp(-limit / fullness, limit / fullness)
    return (change * (share * _STEPS_IN_RANGE / limit)).round_().to(torch.int16)


def _unit_without_range(total_weight: float, dtype: torch.dtype) -> float:
    """Returns the value of one integer step, at which the largest weighted sum fits `dtype`."""
    return _MAX_CHANGE * total_weight / 2 ** (8 * dtype.itemsize - 1)
