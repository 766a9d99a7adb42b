"""Collects a round's metrics: what its clients logged, and the size of what they sent."""

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedssl.errors import Diverged
from fedssl.runtime.devices import read_scalars
from fedssl.runtime.metrics import Scalar, Tally
from fedssl.runtime.ranks import Ranks
from fedssl.site.messages import TrainingLog, Update, size_in_bytes
from fedssl.site.weights import Weights, norm

_TOTALS = ("comm/bytes_down", "comm/bytes_up", "train/clients", "train/images")


class _Magnitude(NamedTuple):
    """A norm or the weight of one reply, which must be finite, and who sent that reply."""

    clients: tuple[int, ...]
    is_sum: bool
    value: Scalar


class _Logged(NamedTuple):
    """One reply's value of a metric, and how much it counts in the round's mean."""

    name: str
    weight: int
    value: Scalar


class RoundMetrics:
    """The totals and the means of one round, over all processes.

    What a reply brings stays on the device until `settle`, so that the host need not wait for each
    client. A metric that clients log is averaged by their numbers of images.

    Args:
        round: The round's number, from 1.
        ranks: The processes that share out the clients.
        trained: The names of the tensors that gradients train.

    Attributes:
        totals: The counts, such as `comm/bytes_up`, by name.
        means: The other metrics.
    """

    def __init__(self, round: int, ranks: Ranks, trained: Collection[str] = ()) -> None:
        self.round, self.ranks, self._trained, self._has_sums = round, ranks, trained, False
        self.totals = Counter(dict.fromkeys(_TOTALS, 0))
        self.means = Tally()
        self._clear_pending()

    def trained_norm(self, delta: Weights) -> Tensor:
        """Returns the Euclidean norm of the change to the trained tensors.

        BatchNorm's statistics are left out, since they move on a far larger scale.
        """
        return norm({name: change for name, change in delta.items() if name in self._trained})

    def add_upload(self, update: Update, senders: int) -> None:
        """Counts the bytes of a reply as it travelled, for each client that it stands for."""
        bytes_each = size_in_bytes(update.delta, update.extras)
        self._pending_totals["comm/bytes_up"] += senders * bytes_each

    def add(self, update: Update, log: TrainingLog, is_update: bool) -> None:
        """Queues a decoded reply for `settle`: its norms to check, and its training metrics.

        The metrics count only if `is_update`, which means that the reply comes from training.
        """
        trained_norm = self.trained_norm(update.delta)
        buffers = {
            name: change for name, change in update.delta.items() if name not in self._trained
        }
        for value in (trained_norm, norm(buffers), norm(update.extras), update.weight):
            self._pending_magnitudes.append(_Magnitude(log.clients, log.is_sum, value))
        if log.trained_clients and is_update:
            self._pending_totals["train/clients"] += log.trained_clients
            self._pending_totals["train/images"] += log.images_seen
            for name, value in log.metrics.items():
                self._pending_logged.append(_Logged(name, log.images_held, value))
            if update.delta and not log.is_sum:
                self._pending_logged.append(_Logged("update/norm", 1, trained_norm))

    def drop_if_nonfinite(self, update: Update, log: TrainingLog) -> bool:
        """Returns whether the update is not finite, and if so counts it as dropped.

        A dropped update adds to `train/dropped` and `train/images`, and to no other metric.
        """
        is_dropped = not update.is_finite()
        if is_dropped:
            self._pending_totals["train/images"] += log.images_seen
        self._pending_totals["train/dropped"] += int(is_dropped)
        return is_dropped

    def settle(self) -> list[int]:
        """Reads the queued values from the device at once, and merges those of all processes.

        Returns the indices of the clients that replied. Raises `Diverged`, in every process, if a
        reply is not finite.
        """
        pending: list[_Magnitude | _Logged] = [*self._pending_magnitudes, *self._pending_logged]
        values = iter(read_scalars([entry.value for entry in pending]))
        own_magnitudes = [entry._replace(value=next(values)) for entry in self._pending_magnitudes]
        own_logged = [entry._replace(value=next(values)) for entry in self._pending_logged]
        of_each_rank = self.ranks.gather((own_magnitudes, own_logged, self._pending_totals))
        all_magnitudes = []
        for magnitudes, logged, totals in of_each_rank:
            all_magnitudes += magnitudes
            self.totals.update(totals)
            for entry in logged:
                self.means.add({entry.name: entry.value}, entry.weight)
        self._clear_pending()
        self._has_sums = any(entry.is_sum for entry in all_magnitudes)
        self._check_finite(all_magnitudes)
        return list(dict.fromkeys(client for entry in all_magnitudes for client in entry.clients))

    def add_drift(self, own_updates: list[tuple[float, Tensor]], weighted_sum: Weights) -> None:
        """Adds the metrics of how far the updates differ, unless only their sum could be seen.

        Args:
            own_updates: The weight and the `trained_norm` of each update that this process added.
            weighted_sum: The sum of all processes' updates, each times its weight.
        """
        if self._has_sums:
            return
        flat = [value for pair in own_updates for value in pair]
        norm_of_sum, *values = read_scalars([self.trained_norm(weighted_sum), *flat])
        weights, norms = np.concatenate(self.ranks.gather(values)).reshape(-1, 2).T
        if weights.any() and any(name in self._trained for name in weighted_sum):
            self.means.add(drift_metrics(weights, norms, norm_of_sum / weights.sum()), 1)

    def by_name(self) -> dict[str, Scalar]:
        """Returns all of the round's metrics so far."""
        return {**self.totals, **self.means.means()}

    def _check_finite(self, magnitudes: list[_Magnitude]) -> None:
        """Raises `Diverged` if a reply is not finite, and names its sender where that is known."""
        nonfinite = [entry for entry in magnitudes if not math.isfinite(entry.value)]
        if any(entry.is_sum for entry in nonfinite):
            raise Diverged(
                f"round {self.round}: a client's update was too large for "
                "--secure_aggregation or not finite, and was not applied; try a lower --lr"
            )
        if nonfinite:
            client_index = min(entry.clients[0] for entry in nonfinite)
            raise Diverged(
                f"round {self.round}: client {client_index} sent a non-finite update, which was "
                "not applied; try a lower --lr or --server.lr, --precision 32 or --drop_nonfinite"
            )

    def _clear_pending(self) -> None:
        self._pending_magnitudes: list[_Magnitude] = []
        self._pending_logged: list[_Logged] = []
        self._pending_totals: Counter[str] = Counter()


def drift_metrics(weights: np.ndarray, norms: np.ndarray, norm_of_mean: float) -> dict[str, float]:
    """Returns how far K updates differ, from their weights, their norms and their mean's norm.

    `drift/mean` is the weighted root mean square distance of the updates from their mean.
    `drift/agreement` is the mean cosine between two updates, in which each pair counts by the
    product of their weights and norms. It needs two updates that are not zero.
    """
    shares = weights / weights.sum()
    variance = shares @ norms**2 - norm_of_mean**2
    metrics = {"drift/mean": math.sqrt(max(variance, 0))}
    scaled_norms = shares * norms
    if np.count_nonzero(scaled_norms) > 1:
        own_products = scaled_norms @ scaled_norms
        agreement = (norm_of_mean**2 - own_products) / (scaled_norms.sum() ** 2 - own_products)
        metrics["drift/agreement"] = float(np.clip(agreement, -1, 1))
    return metrics
