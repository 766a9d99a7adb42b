"""The answers to one query, and how several processes share the work of taking them in."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.exchange.query import Delivery, Fetch
from fedssl.exchange.steps.base import Replies, ServerSide, Total, UpdateStep
from fedssl.runtime.ranks import Ranks
from fedssl.site.client_states import ClientStates
from fedssl.site.messages import Client, Update
from fedssl.site.weights import RunningMean, Weights

# Turns one client's update into another.
Change = Callable[[Update], Update]


class NothingLeft(Exception):
    """Raised when every answer to a query was dropped, so that the round changes nothing."""


@dataclass(frozen=True)
class Receiving:
    """The settings by which the server takes in answers.

    Attributes:
        ranks: The processes that share out the clients.
        cost: Estimates the work of simulating a client, to balance the processes' loads.
        states: The clients' stored states. A client's new state replaces its old one only once its
            update is accepted.
        drops_nonfinite: Whether to leave out an update that is not finite, and not end the run.
    """

    ranks: Ranks
    cost: Callable[[Client], float] = lambda client: 0
    states: ClientStates | None = None
    drops_nonfinite: bool = False


class Uploads:
    """The clients' updates from one exchange, which the server hook `aggregate` is handed.

    A simulated client trains only when its update is read, so that memory holds one update at a
    time. For that reason the updates can be read just once, in one of three ways: `mean()`, a loop
    over them, or `collect()`. Secure aggregation and privacy hide the single updates, and allow
    only `mean()` without `of`.

    With several processes, each must make the same calls, and each gets the same results. An update
    that is not finite never arrives: it ends the run, or under `--drop_nonfinite` is left out.

    Attributes:
        weight: After `mean`, the sum of the updates' weights.

    Example:
        >>> import fedssl
        >>> class HalfStep(fedssl.Average):
        ...     def aggregate(self, round, uploads):
        ...         mean = uploads.mean()
        ...         round.log("mine/weight", uploads.weight)
        ...         return {name: change / 2 for name, change in mean.items()}
    """

    def __init__(
        self,
        delivery: Delivery,
        replying: Sequence[Client],
        fetch: Fetch,
        round: ServerSide,
        receiving: Receiving,
    ) -> None:
        self._replying, self._hidden_by = replying, hidden_by(delivery.steps)
        self._query, self._steps = delivery.query, delivery.steps
        self._fetch, self._round = fetch, round
        self._receiving, self._ranks, self._is_used = receiving, receiving.ranks, False
        self._dropped_before = round.metrics.totals["train/dropped"]

    @property
    def replying(self) -> Sequence[Client]:
        """The clients that have not dropped out. Reading this does not use up the updates."""
        if self._hidden_by == "--privacy":  # its noise does not hide which clients replied
            self._refuse_if_hidden()
        return self._replying

    def __len__(self) -> int:
        return len(self.replying)

    def __bool__(self) -> bool:
        """Returns whether there is anything to combine.

        A hidden sum always counts as something, since it must not reveal that no client replied.
        """
        return bool(self._replying or self._hidden_by)

    def __iter__(self) -> Iterator[Update]:
        """Yields each update, in the order in which the clients were asked."""
        self._mark_used(reads_single_updates=True)
        own_share = self._received(self._replying[self._ranks.rank :: self._ranks.size])
        # Each process runs one client at a time.
        for _ in range(0, len(self._replying), self._ranks.size):
            update = next(own_share, None)
            self._settle()
            yield from self._gather([] if update is None else [update])

    def mean(self, of: Change | None = None, like: Weights | None = None) -> Weights:
        """Returns the weighted mean of the updates' deltas, or `{}` if their weights sum to 0.

        A delta is a client's change to the model, and its weight is `Update.weight`.

        Args:
            of: A function that is applied to each update before it is averaged. It runs only in the
                process that received that update.
            like: Tensors with the names and shapes of the deltas, if those differ from the model's.
        """
        total = self.sum(of, like)
        self.weight, self._extras = total.weight, total.extras
        return total.delta if total.weight else {}

    @property
    def extras(self) -> dict[Client, Weights]:
        """After `mean`, each client's `Update.extras`: the tensors that are not averaged."""
        if any(self._extras.values()):
            self._refuse_if_hidden()
        return self._extras

    def collect(self, of: Change | None = None) -> dict[Client, Weights]:
        """Reads every update, and returns each client's `Update.extras`. Deltas are discarded.

        `of` is applied to each update first, in the process that received it, and may change its
        extras.
        """
        self._mark_used(reads_single_updates=True)
        return self._process_share(of or (lambda update: update))

    def sum(self, of: Change | None = None, like: Weights | None = None) -> Total:
        """Adds up the updates, and returns the total after each step's `at_server`.

        It takes memory for one update, and one all-reduce. The arguments are those of `mean`.
        """
        self._mark_used(reads_single_updates=bool(of))
        like, metrics = like or self._query.like, self._round.metrics
        for step in self._steps:
            like = step.received_like(like)
        running = RunningMean(like)
        weights_and_norms: list[tuple[float, Tensor]] = []

        def add(update: Update) -> Update:
            update = of(update) if of else update
            running.add(update.delta, update.weight)
            if self._query.is_update:
                weights_and_norms.append((update.weight, metrics.trained_norm(update.delta)))
            return update

        extras = self._process_share(add)
        total = Total(running.total(self._ranks), running.total_weight, extras)
        if self._query.is_update:
            metrics.add_drift(weights_and_norms, total.delta)
        for step in reversed(self._steps):
            total = step.at_server(total, self._round)
        return total

    def _refuse_if_hidden(self) -> None:
        if self._hidden_by:
            raise UsageError(
                f"{self._hidden_by} hides single updates, and the --algorithm reads them: "
                "have it call uploads.mean() alone, with no argument"
            )

    def _mark_used(self, reads_single_updates: bool) -> None:
        """Records the one read of the updates. It refuses a second, or one of hidden updates."""
        if self._is_used:
            raise RuntimeError("a round's uploads can be used once: keep list(uploads) instead")
        if reads_single_updates:
            self._refuse_if_hidden()
        self._is_used = True

    def _process_share(self, process: Change) -> dict[Client, Weights]:
        """Calls `process` on this rank's share of the updates. Returns the extras of all ranks."""
        shares = share_out(self._replying, self._receiving.cost, self._ranks.size)
        updates = filter(None, self._received(shares[self._ranks.rank]))
        without_deltas = [
            Update(update.client, extras=process(update).extras) for update in updates
        ]
        self._settle()
        in_order = sorted(self._gather(without_deltas), key=lambda update: update.client)
        return {update.client: update.extras for update in in_order}

    def _received(self, queue: Sequence[Client]) -> Iterator[Update | None]:
        """Yields each client's decoded update, or None for one that is dropped as not finite."""
        metrics, replies = self._round.metrics, self._counted(queue)
        for step in reversed(self._steps):
            replies = step.receive(replies)
        for update, log in replies:
            if self._receiving.drops_nonfinite and metrics.drop_if_nonfinite(update, log):
                yield None
            else:
                metrics.add(update, log, self._query.is_update)
                yield update

    def _counted(self, queue: Sequence[Client]) -> Replies:
        """Yields the replies as they travelled, and counts their bytes."""
        for update, log in self._fetch(queue):
            self._round.metrics.add_upload(update, len(log.clients))
            yield update, log

    def _settle(self) -> None:
        """Checks the replies so far with all ranks, and commits the accepted clients' new states.

        A client whose update was dropped keeps the state that it had before. If every update was
        dropped, it raises `NothingLeft`.
        """
        metrics, states = self._round.metrics, self._receiving.states
        accepted = metrics.settle()
        if states and self._query.is_update:
            states.adopt(metrics.round, accepted)
        dropped = metrics.totals["train/dropped"] - self._dropped_before
        if dropped and dropped == len(self._replying):
            raise NothingLeft

    def _gather(self, own_updates: list[Update]) -> list[Update]:
        """Returns the updates of all ranks, on this rank's device."""
        if self._ranks.size == 1:
            return own_updates
        of_each_rank = self._ranks.gather(
            [update.to(torch.device("cpu")) for update in own_updates]
        )
        return [update.to(self._ranks.device) for updates in of_each_rank for update in updates]


def hidden_by(steps: Sequence[UpdateStep]) -> str | None:
    """Returns the flag of the first step that hides single updates from the server, if any does."""
    return next((step.hides_updates for step in steps if step.hides_updates), None)


def share_out(
    cohort: Sequence[Client], cost: Callable[[Client], float], ranks: int
) -> list[list[Client]]:
    """Returns each rank's clients, chosen so that the ranks have about the same work.

    The costliest client comes first, and each goes to the rank with the least work so far. Clients
    of the same cost keep their order.
    """
    shares: list[list[Client]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for client in sorted(cohort, key=cost, reverse=True):
        idlest = loads.index(min(loads))
        shares[idlest].append(client)
        loads[idlest] += cost(client)
    return shares
