"""Buffered asynchronous rounds: FedBuff (arXiv 2106.06639)."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fedssl.errors import UsageError
from fedssl.federation.algorithms.average import Average, FederationView
from fedssl.federation.round import Round
from fedssl.options.limits import Count, NonNegative
from fedssl.site.messages import Client, Message, Update, nest, unnest
from fedssl.site.site import Site
from fedssl.site.weights import Weights, trained_parameters

# `round.state` holds the running visits, and each version of the weights that one started from.
_VISITS, _VERSIONS, _STALENESS = "visits", "versions", "staleness"
# Times are stored as whole numbers, since not every device has float64.
_TICKS_IN_A_SECOND = 10**6


class Visit(NamedTuple):
    """One client's local training, from when it gets the weights until its update arrives.

    Attributes:
        end: The simulated time at which its update arrives, in ticks (microseconds).
        client_index: Which client it is.
        version: How many rounds were done when it got its weights.
    """

    end: int
    client_index: int
    version: int


class FedBuff(Average):
    """Buffered asynchronous rounds on a simulated clock (FedBuff, arXiv 2106.06639).

    Clients train all the time, and the server steps whenever its buffer of updates is full. The
    buffer holds --clients_per_round updates, and each step counts as a round. A client that
    finishes is replaced at once, so no one waits for the slowest. An update's staleness is the
    number of steps that the server has taken since its client started. Each client discounts its
    own update by that, so the server needs only the buffer's sum.

    Args:
        concurrency: How many clients train at a time. By default twice the buffer's size.
        staleness_power: An update from weights that are s rounds old is divided by 1 + s to this
            power.

    Example:
        >>> import fedssl
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn")
        >>> clients = fedssl.IID(clients=4)
        >>> federation = fedssl.Federation(
        ...     method, data, partition=clients, clients_per_round=2, algorithm=fedssl.FedBuff()
        ... )
    """

    default_weighting = "equal"
    is_asynchronous = True

    def __init__(
        self,
        concurrency: Count[int | None] = None,
        staleness_power: NonNegative[float] = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.concurrency, self.staleness_power = concurrency, staleness_power

    def run_round(self, round: Round) -> Weights:
        """Returns the combined change from the next buffer of updates to arrive.

        The simulated clock decides which clients finish next. Each of them then trains from the
        version of the global weights that it got when it started.
        """
        current = {name: tensor.clone() for name, tensor in round.weights.items()}
        round.state |= nest(f"{_VERSIONS}/{round.progress.done}", current)
        buffer, running = self._fill_buffer(round)
        round.cohort = [round.clients[index] for index in sorted(v.client_index for v in buffer)]
        round.ends_at = buffer[-1].end / _TICKS_IN_A_SECOND
        staleness = {visit.client_index: round.progress.done - visit.version for visit in buffer}
        starts = {v.client_index: unnest(f"{_VERSIONS}/{v.version}", round.state) for v in buffer}
        self._store_running(round, running)
        round.log("train/staleness", sum(staleness.values()) / len(buffer))

        def send(client: Client) -> Message:
            return Message(starts[client], {_STALENESS: torch.tensor(staleness[client])})

        uploads = round.exchange(round.cohort, send, self.visit)
        if not (delta := self.aggregate(round, uploads) if uploads else {}):
            return {}
        senders = [(starts[client], self.weigh(client)) for client in uploads.replying]
        return delta | _change_to_buffers(round, delta, senders)

    def upload(self, site: Site) -> Update:
        update, trained = super().upload(site), trained_parameters(site.model)
        discount = (1 + int(site.received.extras[_STALENESS])) ** -self.staleness_power
        discounted = {name: discount * t for name, t in update.delta.items() if name in trained}
        return replace(update, delta=update.delta | discounted)

    def check(self, federation: FederationView) -> None:
        super().check(federation)
        clients = len(federation.clients)
        if (self.concurrency or 0) > clients:
            raise UsageError(
                f"--algorithm.concurrency {self.concurrency} is more than the {clients} clients: "
                "lower it"
            )

    def _fill_buffer(self, round: Round) -> tuple[list[Visit], list[Visit]]:
        """Returns the visits that end next, in that order, and those that are still running."""
        assert round.clock is not None
        size, buffer = len(round.cohort), list[Visit]()
        stored = round.state[_VISITS].tolist() if _VISITS in round.state else []
        running, now = [Visit(*row) for row in stored], _ticks(round.clock.now)
        visit_seconds = round.clock.visit_seconds
        while len(buffer) < size:
            # A client is in a buffer only once, as a masked sum needs distinct clients.
            busy = {visit.client_index for visit in running + buffer}
            idle = [client.id for client in round.clients if client not in busy]
            vacancies = (self.concurrency or 2 * size) - len(running)
            for client_index in round.rng.permutation(idle)[:vacancies].tolist():
                end = now + _ticks(float(visit_seconds[client_index]))
                running.append(Visit(end, client_index, round.progress.done))
            buffer.append(first := min(running))
            running.remove(first)
            now = first.end
        return buffer, running

    def _store_running(self, round: Round, running: list[Visit]) -> None:
        """Stores the running visits, and forgets the weights from which none of them started."""
        round.state[_VISITS] = torch.tensor(running, dtype=torch.int64)
        needed = tuple(f"{_VERSIONS}/{visit.version}/" for visit in running)
        for name in list(round.state):
            if name.startswith(f"{_VERSIONS}/") and not name.startswith(needed):
                del round.state[name]


def _change_to_buffers(round: Round, delta: Weights, senders: list[tuple[Weights, int]]) -> Weights:
    """Returns the change that sets each torch buffer to the weighted mean of the clients' values.

    These buffers are tensors such as BatchNorm's statistics, and not FedBuff's buffer of updates.
    Adding up changes that were measured from older values could turn a variance negative.

    Args:
        delta: The weighted mean of the clients' changes.
        senders: For each update, the model that its client started from, and its weight in the
            mean.
    """
    trained = trained_parameters(round.method)
    names = [name for name, t in delta.items() if name not in trained and t.is_floating_point()]
    total = sum(weight for _, weight in senders)
    mean_start = {n: sum(start[n] * weight / total for start, weight in senders) for n in names}
    return {name: delta[name] + mean_start[name] - round.weights[name] for name in names}


def _ticks(seconds: float) -> int:
    return round(seconds * _TICKS_IN_A_SECOND)
