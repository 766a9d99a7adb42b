"""One round, from top to bottom: sample, send, fit, sum the updates, and step the server.

`Rounds.training_step` is the whole of it. In between, the algorithm's `run_round` calls
`Round.exchange` to send, and then `Uploads.mean` to have the clients fit and to sum. The cohort is
the clients that are sampled for the round.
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
    """A LightningModule whose every epoch is one round.

    Its subclass `Federated` puts the parts together, and sets the attributes that are listed here.
    """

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
        """Runs one whole round, and logs its metrics. An epoch has just this one step."""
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
        """Returns a cohort, drawn uniformly without replacement. Privacy draws one of its own."""
        rng = stream(self.seed, "cohort", progress.done)
        indices = rng.choice(len(self.clients), self.clients_per_round, replace=False)
        return [self.clients[index] for index in sorted(indices)]

    def run_algorithm(self, round: "Round") -> Weights:
        """Holds the round's exchanges, and returns the change that they ask of the weights."""
        raise NotImplementedError

    def query_of(self, task: SiteTask) -> Query:
        """Returns the query that asks clients to run one of the algorithm's tasks."""
        raise NotImplementedError

    def step_server(self, delta: Weights, progress: Progress) -> None:
        """Moves the global weights by the round's combined change.

        The server's optimiser takes the negated change to each trained parameter as its gradient.
        Buffers just have their change added, since momentum could turn a running variance negative.
        """
        trained = {
            n: weight
            for n, weight in self.method.named_parameters()
            if n in delta and weight.requires_grad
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
    """The server's side of one round: the global model, the clients, and the way to reach them.

    The server hooks of an algorithm (`run_round`, `send` and `aggregate`) are handed one, and so
    are `UpdateStep.send` and `UpdateStep.at_server`. It is made anew for each round. No client sees
    it, and it holds none of their images. With several processes, each runs the hooks, and all must
    do the same in them.

    Attributes:
        method: The global model. It does not change until the hooks have returned.
        weights: Its shared tensors, by their names in its `state_dict`: all but the client-local
            and the frozen ones. They are live, so do not change them. Return a change from
            `aggregate` instead, for the server to step on.
        clients: All K clients of the run, so that `round.clients[k]` is client k.
        cohort: The clients that are sampled for this round, in ascending order. Some may drop out.
            `run_round` may replace the list, except under privacy.
        progress: `done` rounds are finished, of `total`.
        state: The algorithm's tensors on the server, by name. It is empty in the first round, lasts
            from each round to the next, and is saved in checkpoints. Privacy keeps `clip` in it.
        public: The P x C x H x W public images, which every party has, in the form of
            `Site.images`. P is 0 unless the run has `--data.public_fraction` or
            `--data.public_source`.
        views: The run's augmentations. `round.views(images, round.rng)` makes a view of each image.
        rng: A NumPy generator for the algorithm's draws, fixed by the seed and the round.
        clock: The simulated `Clock`, or None if the run has none.
        ends_at: The time on that clock, in seconds, at which the round will end. An asynchronous
            algorithm sets it.
        ranks: The processes of the run, with this one's `rank` and `device`.

    Example:
        >>> import fedssl
        >>> class LogsBrightness(fedssl.Average):
        ...     site_tasks = ("visit", "measure")
        ...     needs_single_updates = True
        ...
        ...     def run_round(self, round):
        ...         message = fedssl.Message(round.weights)
        ...         replies = round.exchange(round.cohort, lambda client: message, self.measure)
        ...         for client, extras in replies.collect().items():
        ...             round.log("mine/brightness", extras["brightness"])
        ...         return super().run_round(round)
        ...
        ...     def measure(self, site):
        ...         brightness = site.some_images(32).float().mean()
        ...         return fedssl.Update(site.client, extras={"brightness": brightness})
    """

    def __init__(self, federation: Rounds, progress: Progress) -> None:
        receiving, protection, seed = federation.receiving, federation.protection, federation.seed
        metrics = RoundMetrics(progress.done + 1, receiving.ranks, federation.trained_names)
        super().__init__(progress, federation.server_state, federation.ranks, metrics)
        self.method, self.weights = federation.method, federation.weights
        self.clients, self.cohort = federation.clients, federation.sample(progress)
        if protection.account:
            self.cohort = [self.clients[index] for index in protection.account.sample(self)]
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
        """Sends each client a message, and has those that do not drop out run a task.

        A round may hold several exchanges, except under privacy.

        Args:
            clients: Whom to ask, such as `round.cohort`.
            send: Returns the `Message` for a client.
            task: Runs at each client, from its `Site` to its `Update`. For a deployment it must be
                a method of the algorithm that is named in `site_tasks`.

        Returns:
            The updates. A simulated client works only once they are read.
        """
        return self.sites.ask(self._query_of(task), send, clients)
