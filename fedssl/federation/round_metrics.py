"""What a round's clients logged and sent, kept on the device until they are done."""

import math
from collections import Counter

import torch
from torch import Tensor

from fedssl.errors import Diverged
from fedssl.federation.messages import Client, Update, Work, size_in_bytes
from fedssl.federation.weights import norm
from fedssl.metrics import Scalar, Tally
from fedssl.ranks import Ranks

_TOTALS = ("comm/bytes_down", "comm/bytes_up", "train/clients", "train/images")


class RoundMetrics:
    """Totals, and means by the clients' sizes, over all ranks."""

    def __init__(self, round: int, ranks: Ranks) -> None:
        self.round, self.ranks = round, ranks
        self.totals = Counter(dict.fromkeys(_TOTALS, 0))
        self.means = Tally()
        self._start_over()

    def add(self, client: Client, update: Update, work: Work) -> None:
        length = norm(update.delta)
        self._lengths[client.id] = length + norm(update.extras) + update.weight
        self._totals["comm/bytes_up"] += size_in_bytes(update.delta, update.extras)
        if work.images:
            self._totals.update({"train/clients": 1, "train/images": work.images})
            self._means.add(work.logged, len(client.rows))
            self._means.add({"update/norm": length} if update.delta else {}, 1)

    def settle(self) -> list[int]:
        """Take in what every rank added since the last call, and return the clients' ids.

        Raises `Diverged`, on every rank, if an update is not finite.
        """
        lengths = [length.to(self.ranks.device) for length in self._lengths.values()]
        values = dict(
            zip(self._lengths, torch.stack(lengths).tolist() if lengths else [], strict=True)
        )
        means = {
            name: (float(m), self._means.weights[name]) for name, m in self._means.means().items()
        }
        visited: dict[int, float] = {}
        for their_values, their_means, totals in self.ranks.gather((values, means, self._totals)):
            visited |= their_values
            self.totals.update(totals)
            for name, (mean, weight) in their_means.items():
                self.means.add({name: mean}, weight)
        self._start_over()
        if broken := [client for client, value in visited.items() if not math.isfinite(value)]:
            raise Diverged(
                f"round {self.round}: client {min(broken)} sent a non-finite update, which was "
                "not applied; try a lower --lr or --server.lr, or --precision 32"
            )
        return list(visited)

    def metrics(self) -> dict[str, Scalar]:
        return {**self.totals, **self.means.means()}

    def _start_over(self) -> None:
        self._lengths: dict[int, Tensor] = {}
        self._totals: Counter[str] = Counter()
        self._means = Tally()
