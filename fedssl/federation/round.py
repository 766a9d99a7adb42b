"""One round, from top to bottom: sample, send, fit, sum the updates, and step the server.

`Rounds.training_step` is the whole of it. In between, the algorithm's `run_round` calls
`Round.exchange` to send, and then `Uploads.mean` to have the clients fit and to sum.
"""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.federation.messages import Client, Message, Update
from fedssl.federation.round_metrics import RoundMetrics
from fedssl.federation.servers import Server
from fedssl.federation.simulator import Simulator, Visit
from fedssl.federation.site import Task
from fedssl.federation.update_steps import Replies, ServerSide, Total
from fedssl.federation.weights import RunningMean, Weights, add_into
from fedssl.methods import Method
from fedssl.metrics import publish
from fedssl.quiet import quiet_lightning
from fedssl.ranks import Ranks
from fedssl.schedules import Progress
from fedssl.seeding import seeded, stream


class _NothingLeft(Exception):
    """Every update of an exchange was dropped, so the round changes nothing."""


class Rounds(LightningModule):
    """What a `Federation` does in each epoch, with the parts that it has put together."""

    method: Method
    weights: Weights
    trained_names: set[str]
    server: Server
    server_state: Weights
    clients: list[Client]
    clients_per_round: int
    dropout: float
    drops_nonfinite: bool
    sites: Simulator
    ranks: Ranks
    sharing_clients: Ranks
    seed: int

    def training_step(self, batch: int, batch_idx: int) -> None:
        started = time.perf_counter()
        progress = Progress(self.current_epoch, self.trainer.max_epochs or 0)
        self.method.start_round(progress)
        round = Round(self, progress)
        delta: Weights = {}
        with seeded(self.seed, "server", progress.done), quiet_lightning(), suppress(_NothingLeft):
            delta = self.run_algorithm(round)
        self.step_server(delta, progress)
        round.log("server/lr", self.server.rate(progress))
        round.log("time/round_s", time.perf_counter() - started)
        publish(self.trainer, progress.done + 1, round.report.metrics())

    def sample(self, progress: Progress) -> list[Client]:
        """The round's cohort: uniform, without replacement."""
        rng = stream(self.seed, "cohort", progress.done)
        ids = rng.choice(len(self.clients), self.clients_per_round, replace=False)
        return [self.clients[client] for client in sorted(ids)]

    def run_algorithm(self, round: "Round") -> Weights:
        """The change that the round's exchanges ask of the weights."""
        raise NotImplementedError

    def dispatch(
        self, clients: Sequence[Client], messages: Mapping[int, Message], task: Task, at: Progress
    ) -> tuple[Sequence[Client], Visit]:
        """The clients that will reply, and how to get each reply. Here, by playing the client:
        it runs the task, and then its half of each update step."""
        return clients, lambda client: self.sites.visit(client, messages[client.id], task, at)

    def step_server(self, delta: Weights, progress: Progress) -> None:
        """The optimiser moves what is trained; all else just takes the mean.

        Server momentum could turn a running variance negative.
        """
        trained = {
            n: p for n, p in self.method.named_parameters() if n in delta and p.requires_grad
        }
        gradients = torch._foreach_neg([delta[name] for name in trained]) if trained else ()
        for parameter, gradient in zip(trained.values(), gradients, strict=True):
            parameter.grad = gradient
        add_into(self.weights, {name: t for name, t in delta.items() if name not in trained})
        optimizer = self.optimizers()
        assert not isinstance(optimizer, list)
        for group in optimizer.param_groups:
            group["lr"] = self.server.rate(progress)
        optimizer.step()  # it skips what has no gradient, so an empty round moves nothing
        self.method.zero_grad()


class Round(ServerSide):
    """All that an algorithm's server-side hooks can reach. Every rank runs them alike.

    It has `progress`, `state`, `ranks`, `asked` and `log` from `ServerSide`.

    Attributes:
        method: The global model.
        weights: Its live shared tensors. Return a change for the server to step on instead.
        clients: All clients.
        cohort: This round's sample of them: uniform, without replacement.
        public: The public images, as uint8.
        views: The run's augmentations.
        rng: For the algorithm's draws.
        for_method: What joins each later message to a client, by its id.
    """

    def __init__(self, federation: Rounds, progress: Progress) -> None:
        trained, sharing = federation.trained_names, federation.sharing_clients
        is_blind = any(step.is_blinding for step in federation.sites.steps)
        report = RoundMetrics(progress.done + 1, sharing, trained, is_blind)
        super().__init__(progress, federation.server_state, federation.ranks, report)
        self.method, self.weights = federation.method, federation.weights
        self.clients, self.cohort = federation.clients, federation.sample(progress)
        self.public, self.views = federation.sites.data.public, federation.sites.data.views
        self.rng = stream(federation.seed, "server", progress.done)
        self.for_method: dict[int, Weights] = {}
        self._federation = federation

    def exchange(
        self, clients: Sequence[Client], send: Callable[[Client], Message], task: Task
    ) -> "Uploads":
        """Send each client its message, and have those that do not drop out run the task."""
        federation, messages = self._federation, {}
        self.asked.append([client.id for client in clients])
        for_steps = {k: t for step in federation.sites.steps for k, t in step.send(self).items()}
        for client in clients:
            message = send(client)
            extras = message.extras | for_steps | self.for_method.get(client.id, {})
            messages[client.id] = replace(message, extras=extras)
            self.report.add_message(messages[client.id])
        willing = [client for client in clients if not self._drops_out(client)]
        if any(len(willing) < step.fewest(len(clients)) for step in federation.sites.steps):
            willing = []
        return Uploads(self, *federation.dispatch(willing, messages, task, self.progress))

    def _drops_out(self, client: Client) -> bool:
        seed, chance = self._federation.seed, self._federation.dropout
        return (
            chance > 0 and stream(seed, "dropout", self.progress.done, client.id).random() < chance
        )


class Uploads:
    """The clients' updates. A client works when its update is needed, so use them just once.

    Every rank gets the same answer from each way of using them, and none that is not finite.
    Where an update step hides single updates, the only way is a plain `mean()`.

    Attributes:
        weight: After `mean`, the sum of the updates' weights.
        extras: After `mean`, each client's extras, by id.
    """

    def __init__(self, round: Round, cohort: Sequence[Client], reply_of: Visit) -> None:
        self._round, self._cohort, self._reply_of, self._used = round, cohort, reply_of, False
        self._sites, self._ranks = round._federation.sites, round._federation.sharing_clients
        self._dropped_before = round.report.totals["train/dropped"]
        self._hidden_by = [step.hides_updates for step in self._sites.steps if step.hides_updates]

    def __len__(self) -> int:
        return len(self._cohort)

    def __bool__(self) -> bool:
        """Whether there is anything to combine. A hidden sum must not tell that nobody came."""
        return bool(self._cohort or self._hidden_by)

    def mean(
        self, of: Callable[[Update], Update] | None = None, like: Weights | None = None
    ) -> Weights:
        """The weighted mean of the deltas; empty if they weigh nothing.

        It takes memory for one update, and one all-reduce.

        Args:
            of: Turns each update into the one to average.
            like: The names and shapes of its deltas, if not those of the weights.
        """
        self._take(singly=bool(of or like))
        round, like = self._round, like or self._round.weights
        for step in self._sites.steps:
            like = step.sent(like)
        running = RunningMean(like)
        lengths: list[tuple[float, Tensor]] = []

        def add(update: Update) -> Update:
            update = of(update) if of else update
            running.add(update.delta, update.weight)
            lengths.append((update.weight, round.report.length(update.delta)))
            return update

        extras = self._each(add)
        total = Total(running.total(self._ranks), running.total_weight, extras)
        round.report.add_drift(lengths, total.delta)
        for step in reversed(self._sites.steps):
            total = step.at_server(total, round)
        self.weight, self.extras = total.weight, total.extras
        return total.delta if total.weight else {}

    def collect(self, of: Callable[[Update], Update] | None = None) -> dict[int, Weights]:
        """Each client's extras, by id. `of` sees each update first, on the rank that made it."""
        self._take(singly=True)
        return self._each(of or (lambda update: update))

    def __iter__(self) -> Iterator[Update]:
        """Each update in the cohort's order. Among several ranks, each is sent to all."""
        self._take(singly=True)
        mine = self._visit(self._cohort[self._ranks.rank :: self._ranks.size])
        for _ in range(0, len(self._cohort), self._ranks.size):
            updates = list(filter(None, itertools.islice(mine, 1)))
            self._settle()
            yield from self._gather(updates)

    def _each(self, use: Callable[[Update], Update]) -> dict[int, Weights]:
        """Use this rank's share of the updates. Returns the extras of all ranks."""
        plan, ranks = self._sites.data.plan, self._ranks
        shares = share_out(self._cohort, lambda c: plan.images_seen(len(c.rows)), ranks.size)
        updates = filter(None, self._visit(shares[ranks.rank]))
        mine = [Update(update.client, extras=use(update).extras) for update in updates]
        self._settle()
        return {u.client: u.extras for u in sorted(self._gather(mine), key=lambda u: u.client)}

    def _visit(self, queue: Sequence[Client]) -> Iterator[Update | None]:
        """None for one that is dropped. Its client keeps the state that it had before."""
        report, may_drop = self._round.report, self._round._federation.drops_nonfinite
        replies = self._arrivals(queue)
        for step in reversed(self._sites.steps):
            replies = step.receive(replies)
        for client, (update, work) in zip(queue, replies, strict=True):
            if may_drop and report.drop_if_broken(update, work):
                yield None
            else:
                report.add(client, update, work)
                yield update

    def _arrivals(self, queue: Sequence[Client]) -> Replies:
        for client, upcoming in itertools.zip_longest(queue, queue[1:]):
            if upcoming:
                self._sites.prefetch(upcoming)
            update, work = self._reply_of(client)
            self._round.report.add_upload(update)
            yield update, work

    def _settle(self) -> None:
        visited = self._round.report.settle()
        if states := self._sites.states:
            states.adopt(self._round.report.round, visited)
        if self._round.report.totals["train/dropped"] - self._dropped_before == len(self) > 0:
            raise _NothingLeft

    def _gather(self, mine: list[Update]) -> list[Update]:
        if self._ranks.size == 1:
            return mine
        everyones = self._ranks.gather([update.to(torch.device("cpu")) for update in mine])
        return [update.to(self._ranks.device) for theirs in everyones for update in theirs]

    def _take(self, singly: bool) -> None:
        if self._used:
            raise RuntimeError("a round's uploads can be used once: keep list(uploads) instead")
        if singly and self._hidden_by:
            raise UsageError(
                f"{self._hidden_by[0]} hides single updates, and the --algorithm reads them: "
                "have it call uploads.mean() alone, with no argument"
            )
        self._used = True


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
