"""One round, from top to bottom: sample, send, fit, sum the updates, and step the server.

`Rounds.training_step` is the whole of it. In between, the algorithm's `run_round` calls
`Round.exchange` to send, and then `Uploads.mean` to have the clients fit and to sum.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from lightning.pytorch import LightningModule

from fedssl.data import Pixels, Views
from fedssl.exchange.protection import Protection
from fedssl.exchange.query import Query, Transport
from fedssl.exchange.round_metrics import RoundMetrics
from fedssl.exchange.sites import Sites
from fedssl.exchange.steps.base import ServerSide
from fedssl.exchange.uploads import NothingLeft, Receiving, Uploads
from fedssl.federation.clock import Clock
from fedssl.federation.servers import Server
from fedssl.methods import Method
from fedssl.runtime.metrics import publish
from fedssl.runtime.products import quick_products
from fedssl.runtime.quiet import quiet_lightning
from fedssl.runtime.ranks import Ranks
from fedssl.runtime.schedules import Progress
from fedssl.runtime.seeding import seeded, stream
from fedssl.site.messages import Client, Message
from fedssl.site.site import SiteTask
from fedssl.site.weights import Weights, add_into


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
    clock: Clock | None
    views: Views
    public: Pixels = torch.empty(0)
    transport: Transport
    protection: Protection
    receiving: Receiving
    ranks: Ranks
    seed: int

    @quick_products()
    def training_step(self, batch: int, batch_idx: int) -> None:
        started = time.perf_counter()
        progress = Progress(self.current_epoch, self.trainer.max_epochs or 0)
        self.method.start_round(progress)
        round = Round(self, progress)
        delta: Weights = {}
        with seeded(self.seed, "server", progress.done), quiet_lightning(), suppress(NothingLeft):
            delta = self.run_algorithm(round)
        self.step_server(delta, progress)
        round.log("server/lr", self.server.rate(progress))
        if self.clock:
            self.clock.end_round(round.ends_at, len(round.cohort), round.metrics.totals)
            round.log("time/simulated_s", self.clock.now)
        round.log("time/round_s", time.perf_counter() - started)
        publish(self.trainer, progress.done + 1, round.metrics.by_name())

    def sample(self, progress: Progress) -> list[Client]:
        """The round's cohort, unless privacy draws it: uniform, without replacement."""
        rng = stream(self.seed, "cohort", progress.done)
        ids = rng.choice(len(self.clients), self.clients_per_round, replace=False)
        return [self.clients[client] for client in sorted(ids)]

    def run_algorithm(self, round: "Round") -> Weights:
        """The change that the round's exchanges ask of the weights."""
        raise NotImplementedError

    def query_of(self, task: SiteTask) -> Query:
        """How one of the algorithm's tasks travels."""
        raise NotImplementedError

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

    It has `progress`, `state`, `ranks` and `log` from `ServerSide`.

    Attributes:
        method: The global model.
        weights: Its live shared tensors. Return a change for the server to step on instead.
        clients: All clients.
        cohort: This round's sample of them.
        sites: The road to them, which `exchange` takes.
        clock: The simulated clock, if the run has one.
        ends_at: The time on that clock at which the round will end.
        public: The public images, as uint8.
        views: The run's augmentations.
        rng: For the algorithm's draws.
    """

    def __init__(self, federation: Rounds, progress: Progress) -> None:
        receiving, protection, seed = federation.receiving, federation.protection, federation.seed
        report = RoundMetrics(progress.done + 1, receiving.ranks, federation.trained_names)
        super().__init__(progress, federation.server_state, federation.ranks, report)
        self.method, self.weights = federation.method, federation.weights
        self.clients, self.cohort = federation.clients, federation.sample(progress)
        if protection.account:
            self.cohort = [self.clients[client] for client in protection.account.sample(self)]
        self.clock, transport = federation.clock, federation.transport
        self.ends_at, late = 0.0, set[Client]()
        if self.clock:
            self.clock.check_deadline()  # again, as the clock has learned the bytes of a visit
            self.ends_at, late = self.clock.end_of_wait(self.cohort), self.clock.late(self.cohort)
        self.sites = Sites(transport, protection, receiving, self, federation.dropout, seed, late)
        self.public, self.views = federation.public, federation.views
        self.rng = stream(seed, "server", progress.done)
        self._query_of = federation.query_of

    def exchange(
        self, clients: Sequence[Client], send: Callable[[Client], Message], task: SiteTask
    ) -> Uploads:
        """Send each client its message, and have those that do not drop out run the task."""
        return self.sites.ask(self._query_of(task), send, clients)
