"""What a round's clients logged and sent, kept on the device until they are done."""

import math
from collections import Counter
from collections.abc import Collection

import numpy as np
from torch import Tensor

from fedssl.errors import Diverged
from fedssl.runtime.devices import read_scalars
from fedssl.runtime.metrics import Scalar, Tally
from fedssl.runtime.ranks import Ranks
from fedssl.site.messages import TrainingLog, Update, size_in_bytes
from fedssl.site.weights import Weights, norm

_TOTALS = ("comm/bytes_down", "comm/bytes_up", "train/clients", "train/images")


class RoundMetrics:
    """Totals, and means by the clients' sizes, over all ranks.

    Args:
        trained: The names of the tensors that lengths are taken over.
    """

    def __init__(self, round: int, ranks: Ranks, trained: Collection[str] = ()) -> None:
        self.round, self.ranks, self._trained, self._has_sums = round, ranks, trained, False
        self.totals = Counter(dict.fromkeys(_TOTALS, 0))
        self.means = Tally()
        self._start_over()

    def length(self, delta: Weights) -> Tensor:
        """Over what is trained. BatchNorm's statistics move on a far larger scale."""
        return norm({name: change for name, change in delta.items() if name in self._trained})

    def add_upload(self, update: Update, senders: int) -> None:
        """As it travels, before any step has decoded it."""
        self._totals["comm/bytes_up"] += senders * size_in_bytes(update.delta, update.extras)

    def add(self, update: Update, log: TrainingLog, is_update: bool) -> None:
        length = self.length(update.delta)
        rest = {name: change for name, change in update.delta.items() if name not in self._trained}
        self._sizes += [(log, size) for size in (length, norm(rest), norm(update.extras))]
        self._sizes.append((log, update.weight))
        if log.trained and is_update:
            self._totals.update({"train/clients": log.trained, "train/images": log.images})
            self._logged += [(name, log.rows, value) for name, value in log.metrics.items()]
            if update.delta and not log.is_sum:
                self._logged.append(("update/norm", 1, length))

    def drop_if_broken(self, update: Update, log: TrainingLog) -> bool:
        """If it is not finite, count what it cost and nothing else."""
        if is_broken := not update.is_finite():
            self._totals["train/images"] += log.images
        self._totals["train/dropped"] += int(is_broken)
        return is_broken

    def settle(self) -> list[int]:
        """Take in what every rank added since the last call, and return the clients' ids.

        Raises `Diverged`, on every rank, if an update is not finite.
        """
        values = iter(read_scalars([v for _, v in self._sizes] + [v for _, _, v in self._logged]))
        sizes = [(log.clients, log.is_sum, next(values)) for log, _ in self._sizes]
        logged = [(name, weight, next(values)) for name, weight, _ in self._logged]
        everyones = []
        for their_sizes, their_logged, totals in self.ranks.gather((sizes, logged, self._totals)):
            everyones += their_sizes
            self.totals.update(totals)
            for name, weight, value in their_logged:
                self.means.add({name: value}, weight)
        self._start_over()
        self._has_sums = any(is_sum for _, is_sum, _ in everyones)
        if broken := {ids: is_sum for ids, is_sum, size in everyones if not math.isfinite(size)}:
            if any(broken.values()):
                raise Diverged(
                    f"round {self.round}: a client's update was too large for "
                    "--secure_aggregation or not finite, and was not applied; try a lower --lr"
                )
            raise Diverged(
                f"round {self.round}: client {min(broken)[0]} sent a non-finite update, which was "
                "not applied; try a lower --lr or --server.lr, --precision 32 or --drop_nonfinite"
            )
        return list({client: None for clients, _, _ in everyones for client in clients})

    def add_drift(self, mine: list[tuple[float, Tensor]], weighted_sum: Weights) -> None:
        """From the weight and `length` of each update that this rank added to the sum."""
        if self._has_sums:
            return
        sum_length, *values = read_scalars(
            [self.length(weighted_sum), *(v for pair in mine for v in pair)]
        )
        weights, lengths = np.concatenate(self.ranks.gather(values)).reshape(-1, 2).T
        if weights.any() and any(name in self._trained for name in weighted_sum):
            self.means.add(drift_metrics(weights, lengths, sum_length / weights.sum()), 1)

    def metrics(self) -> dict[str, Scalar]:
        return {**self.totals, **self.means.means()}

    def _start_over(self) -> None:
        self._sizes: list[tuple[TrainingLog, Scalar]] = []
        self._logged: list[tuple[str, int, Scalar]] = []
        self._totals: Counter[str] = Counter()


def drift_metrics(weights: np.ndarray, lengths: np.ndarray, mean_length: float) -> dict[str, float]:
    """`drift/mean`, the weighted root mean square distance of the updates from their mean, and
    `drift/agreement`, their mean pairwise cosine, each pair counting by weights and lengths."""
    shares = weights / weights.sum()
    metrics = {"drift/mean": math.sqrt(max(shares @ lengths**2 - mean_length**2, 0))}
    parts = shares * lengths
    if np.count_nonzero(parts) > 1:
        agreement = (mean_length**2 - parts @ parts) / (parts.sum() ** 2 - parts @ parts)
        metrics["drift/agreement"] = float(np.clip(agreement, -1, 1))
    return metrics
