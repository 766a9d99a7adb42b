"""What comes back from one query, and how several ranks share the work of taking it in."""

import itertools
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

Change = Callable[[Update], Update]


class NothingLeft(Exception):
    """Every answer to a query was dropped, so the round changes nothing."""


@dataclass(frozen=True)
class Receiving:
    """How a run takes in answers.

    Attributes:
        ranks: Those that share out the clients.
        cost: What a client costs its rank. Those that cost the same keep their order.
    """

    ranks: Ranks
    cost: Callable[[Client], float] = lambda client: 0
    states: ClientStates | None = None
    drops_nonfinite: bool = False


class Uploads:
    """The clients' answers. A client works when its answer is needed, so use them just once.

    Every rank gets the same from each way of using them, and nothing that is not finite. Under
    secure aggregation or privacy, the only way is `mean` or `sum`, without `of`.

    Attributes:
        weight: After `mean`, the sum of the updates' weights.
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
        self._dropped_before = round.report.totals["train/dropped"]

    @property
    def replying(self) -> Sequence[Client]:
        if self._hidden_by == "--privacy":  # whose noise does not cover who came
            self._refuse_if_hidden()
        return self._replying

    def __len__(self) -> int:
        return len(self.replying)

    def __bool__(self) -> bool:
        """Whether there is anything to combine. A hidden sum must not tell that nobody came."""
        return bool(self._replying or self._hidden_by)

    def __iter__(self) -> Iterator[Update]:
        """Each update in the clients' order. Among several ranks, each is sent to all."""
        self._take(singly=True)
        mine = self._received(self._replying[self._ranks.rank :: self._ranks.size])
        for _ in range(0, len(self._replying), self._ranks.size):
            updates = list(filter(None, itertools.islice(mine, 1)))
            self._settle()
            yield from self._gather(updates)

    def mean(self, of: Change | None = None, like: Weights | None = None) -> Weights:
        """The weighted mean of the deltas; empty if they weigh nothing. `sum` has the arguments."""
        total = self.sum(of, like)
        self.weight, self._extras = total.weight, total.extras
        return total.delta if total.weight else {}

    @property
    def extras(self) -> dict[Client, Weights]:
        """After `mean`, each client's extras, by id."""
        if any(self._extras.values()):
            self._refuse_if_hidden()
        return self._extras

    def collect(self, of: Change | None = None) -> dict[Client, Weights]:
        """Each client's extras, by id. `of` sees each update first, on the rank that took it in."""
        self._take(singly=True)
        return self._use(of or (lambda update: update))

    def sum(self, of: Change | None = None, like: Weights | None = None) -> Total:
        """It takes memory for one answer, and one all-reduce.

        Args:
            of: Turns each answer into the one to add, and so must see them singly.
            like: The names and shapes of the deltas, if not the query's.
        """
        self._take(singly=bool(of))
        like, report = like or self._query.like, self._round.report
        for step in self._steps:
            like = step.sent(like)
        running = RunningMean(like)
        lengths: list[tuple[float, Tensor]] = []

        def add(update: Update) -> Update:
            update = of(update) if of else update
            running.add(update.delta, update.weight)
            if self._query.is_update:
                lengths.append((update.weight, report.length(update.delta)))
            return update

        extras = self._use(add)
        total = Total(running.total(self._ranks), running.total_weight, extras)
        if self._query.is_update:
            report.add_drift(lengths, total.delta)
        for step in reversed(self._steps):
            total = step.at_server(total, self._round)
        return total

    def _refuse_if_hidden(self) -> None:
        if self._hidden_by:
            raise UsageError(
                f"{self._hidden_by} hides single updates, and the --algorithm reads them: "
                "have it call uploads.mean() alone, with no argument"
            )

    def _take(self, singly: bool) -> None:
        if self._is_used:
            raise RuntimeError("a round's uploads can be used once: keep list(uploads) instead")
        if singly:
            self._refuse_if_hidden()
        self._is_used = True

    def _use(self, use: Change) -> dict[Client, Weights]:
        """Use this rank's share of the answers. Returns the extras of all ranks."""
        shares = share_out(self._replying, self._receiving.cost, self._ranks.size)
        updates = filter(None, self._received(shares[self._ranks.rank]))
        mine = [Update(update.client, extras=use(update).extras) for update in updates]
        self._settle()
        return {u.client: u.extras for u in sorted(self._gather(mine), key=lambda u: u.client)}

    def _received(self, queue: Sequence[Client]) -> Iterator[Update | None]:
        """None for one that is dropped. Its client keeps the state that it had before."""
        report, replies = self._round.report, self._counted(queue)
        for step in reversed(self._steps):
            replies = step.receive(replies)
        for update, log in replies:
            if self._receiving.drops_nonfinite and report.drop_if_broken(update, log):
                yield None
            else:
                report.add(update, log, self._query.is_update)
                yield update

    def _counted(self, queue: Sequence[Client]) -> Replies:
        for update, log in self._fetch(queue):
            self._round.report.add_upload(update, len(log.clients))
            yield update, log

    def _settle(self) -> None:
        report, states = self._round.report, self._receiving.states
        visited = report.settle()
        if states and self._query.is_update:
            states.adopt(report.round, visited)
        if report.totals["train/dropped"] - self._dropped_before == len(self._replying) > 0:
            raise NothingLeft

    def _gather(self, mine: list[Update]) -> list[Update]:
        if self._ranks.size == 1:
            return mine
        everyones = self._ranks.gather([update.to(torch.device("cpu")) for update in mine])
        return [update.to(self._ranks.device) for theirs in everyones for update in theirs]


def hidden_by(steps: Sequence[UpdateStep]) -> str | None:
    return next((step.hides_updates for step in steps if step.hides_updates), None)


def share_out(
    cohort: Sequence[Client], cost: Callable[[Client], float], ranks: int
) -> list[list[Client]]:
    """Each rank's clients: the costliest first, each to the rank with the least work so far."""
    shares: list[list[Client]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for client in sorted(cohort, key=cost, reverse=True):
        idlest = loads.index(min(loads))
        shares[idlest].append(client)
        loads[idlest] += cost(client)
    return shares
