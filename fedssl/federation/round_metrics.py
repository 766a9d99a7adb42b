"""What a round's clients logged and sent, kept on the device until they are done."""

import math
from collections import Counter
from collections.abc import Collection

import numpy as np
from torch import Tensor

from fedssl.devices import read
from fedssl.errors import Diverged
from fedssl.federation.drift import drift_metrics
from fedssl.federation.messages import Client, Message, Update, Work, size_in_bytes
from fedssl.federation.weights import Weights, norm
from fedssl.metrics import Scalar, Tally
from fedssl.ranks import Ranks

_TOTALS = ("comm/bytes_down", "comm/bytes_up", "train/clients", "train/images")


class RoundMetrics:
    """Totals, and means by the clients' sizes, over all ranks.

    Args:
        trained: The names of the tensors that lengths are taken over.
        is_blind: Whether each update that it is shown is just the mean of all.
    """

    def __init__(
        self, round: int, ranks: Ranks, trained: Collection[str] = (), is_blind: bool = False
    ) -> None:
        self.round, self.ranks, self._trained, self._is_blind = round, ranks, trained, is_blind
        self.totals = Counter(dict.fromkeys(_TOTALS, 0))
        self.means = Tally()
        self._start_over()

    def length(self, delta: Weights) -> Tensor:
        """Over what is trained. BatchNorm's statistics move on a far larger scale."""
        return norm({name: change for name, change in delta.items() if name in self._trained})

    def add_message(self, message: Message) -> None:
        self.totals["comm/bytes_down"] += size_in_bytes(message.weights, message.extras)

    def add_upload(self, update: Update) -> None:
        """As it travels, before any step has decoded it."""
        self._totals["comm/bytes_up"] += size_in_bytes(update.delta, update.extras)

    def add(self, client: Client, update: Update, work: Work) -> None:
        length = self.length(update.delta)
        rest = {name: change for name, change in update.delta.items() if name not in self._trained}
        sizes = length, norm(rest), norm(update.extras), update.weight
        self._sizes += [(client.id, size) for size in sizes]
        if work.images:
            self._totals.update({"train/clients": 1, "train/images": work.images})
            self._logged += [(name, len(client.rows), v) for name, v in work.logged.items()]
            if update.delta and not self._is_blind:
                self._logged.append(("update/norm", 1, length))

    def drop_if_broken(self, update: Update, work: Work) -> bool:
        """If it is not finite, count what it cost and nothing else."""
        if is_broken := not update.is_finite():
            self._totals["train/images"] += work.images
        self._totals["train/dropped"] += int(is_broken)
        return is_broken

    def settle(self) -> list[int]:
        """Take in what every rank added since the last call, and return the clients' ids.

        Raises `Diverged`, on every rank, if an update is not finite.
        """
        values = iter(read([v for _, v in self._sizes] + [v for _, _, v in self._logged]))
        sizes = [(client, next(values)) for client, _ in self._sizes]
        logged = [(name, weight, next(values)) for name, weight, _ in self._logged]
        everyones = []
        for their_sizes, their_logged, totals in self.ranks.gather((sizes, logged, self._totals)):
            everyones += their_sizes
            self.totals.update(totals)
            for name, weight, value in their_logged:
                self.means.add({name: value}, weight)
        self._start_over()
        if broken := [client for client, size in everyones if not math.isfinite(size)]:
            if self._is_blind:
                raise Diverged(
                    f"round {self.round}: a client's update was too large for "
                    "--secure_aggregation or not finite, and was not applied; try a lower --lr"
                )
            raise Diverged(
                f"round {self.round}: client {min(broken)} sent a non-finite update, which was "
                "not applied; try a lower --lr or --server.lr, --precision 32 or --drop_nonfinite"
            )
        return list(dict(everyones))

    def add_drift(self, mine: list[tuple[float, Tensor]], weighted_sum: Weights) -> None:
        """From the weight and `length` of each update that this rank added to the sum."""
        if self._is_blind:
            return
        sum_length, *values = read([self.length(weighted_sum), *(v for pair in mine for v in pair)])
        weights, lengths = np.concatenate(self.ranks.gather(values)).reshape(-1, 2).T
        if weights.any() and any(name in self._trained for name in weighted_sum):
            self.means.add(drift_metrics(weights, lengths, sum_length / weights.sum()), 1)

    def metrics(self) -> dict[str, Scalar]:
        return {**self.totals, **self.means.means()}

    def _start_over(self) -> None:
        self._sizes: list[tuple[int, Scalar]] = []
        self._logged: list[tuple[str, int, Scalar]] = []
        self._totals: Counter[str] = Counter()
