"""The transport within one process: it runs each client in turn, on one working model.

A transport takes a query to the clients and brings back their replies. A visit is one client's
answer to a query. A real site uses this module too, to run its own client.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

from fedssl.data.pixels import MappedPixels
from fedssl.errors import UsageError
from fedssl.exchange.query import Delivery, Fetch, Query
from fedssl.exchange.steps.base import Replies, Reply, UpdateStep
from fedssl.methods import Method
from fedssl.runtime.schedules import Progress
from fedssl.runtime.seeding import seeded
from fedssl.site.client_states import ClientStates
from fedssl.site.client_trainer import ClientTrainer
from fedssl.site.messages import Client, Message, Update, nest, unnest
from fedssl.site.passes import FirstPass
from fedssl.site.site import Site, TrainingData
from fedssl.site.weights import Weights, split_weights, weights_of

# The prefixes under which a client's file holds the tensors that are not its model's.
_PREFIXES = _ALGORITHM, _STEPS, _LOSS_SCALE = "algorithm", "steps", "loss_scale"
# The most memory, in bytes, for the autograd graphs that all clients keep between two queries.
_GRAPH_BUDGET = 2**30


class StoredState(NamedTuple):
    """What one client keeps between its visits. Each part is empty before the first.

    Attributes:
        model: Its client-local tensors, or its whole model if the algorithm `keeps_weights`.
        algorithm: The algorithm's `site.state`.
        steps: The update steps' `site.step_state`.
        loss_scale: Its loss scale, under fp16.
    """

    model: Weights
    algorithm: Weights
    steps: Weights
    loss_scale: Weights

    @classmethod
    def of(cls, tensors: Weights) -> Self:
        """Returns the parts of the tensors in a client's file."""
        prefixes = tuple(f"{prefix}/" for prefix in _PREFIXES)
        model = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}
        return cls(model, *(unnest(prefix, tensors) for prefix in _PREFIXES))

    def tensors(self) -> Weights:
        """Returns the tensors for a client's file."""
        of_training = nest(_ALGORITHM, self.algorithm) | nest(_LOSS_SCALE, self.loss_scale)
        return self.model | of_training | nest(_STEPS, self.steps)


@dataclass(eq=False)
class Simulator:
    """Answers queries for simulated clients, and keeps their states apart.

    Attributes:
        methods: The kinds of model, usually one. Client k has `methods[k % len(methods)]`.
        trainers: For each of those, the trainer with its working copy.
        data: The images of all clients.
        states: Where clients keep tensors between visits; None if they have none to keep.
        keeps_weights: Whether a client keeps its whole model, and not only the client-local part.
        drops_nonfinite: Whether the server drops an update that is not finite.
        reuses_passes: Whether a client may keep the encoder's passes from the query for the
            cohort's statistics, with their graphs, and train on them.
    """

    methods: Sequence[Method]
    trainers: Sequence[ClientTrainer]
    data: TrainingData
    states: ClientStates | None
    keeps_weights: bool
    drops_nonfinite: bool
    reuses_passes: bool

    def __post_init__(self) -> None:
        self._shared_and_local = [split_weights(method) for method in self.methods]
        self._passes: dict[int, list[FirstPass]] = {}
        self._round_of_passes: Progress | None = None

    def deliver(self, delivery: Delivery) -> tuple[Sequence[Client], Fetch]:
        """Returns all the clients, as simulated ones always reply, and a function to run them."""
        return delivery.clients, partial(self.replies, delivery)

    def replies(self, delivery: Delivery, queue: Sequence[Client]) -> Replies:
        """Yields each client's reply in turn, and runs the client only when that is needed.

        A query that is marked `at_once` gets one reply for the whole queue.
        """
        query, messages = delivery.query, delivery.messages
        if query.at_once and queue:
            site = self.site(queue[0], messages[queue[0]], delivery.progress)
            site.played_together = queue
            yield self.visit(site, query, delivery.steps)
            return
        for client, next_client in itertools.zip_longest(queue, queue[1:]):
            will_train = next_client is not None and query.uses_client_model
            if will_train and isinstance(self.data.pixels, MappedPixels):
                self.data.pixels.prefetch(next_client.rows)
            site = self.site(client, messages[client], delivery.progress)
            yield self.visit(site, query, delivery.steps)

    def site(self, client: Client, message: Message, progress: Progress) -> Site:
        """Returns the client's side of an exchange, before its model and state are loaded."""
        trainer = self.trainers[client % len(self.trainers)]
        return Site(client, message, progress, trainer, self.data)

    def visit(self, site: Site, query: Query, steps: Sequence[UpdateStep]) -> Reply:
        """Runs one client: loads its model and state, answers, and stores what has changed."""
        if not query.uses_client_model:
            return reply_with(query.answer(site), site, steps)
        self._restore(site)
        self._hand_over_passes(site, query)
        with seeded(self.data.seed, "client", site.progress.done, site.client.id):
            update, log = reply_with(query.answer(site), site, steps)
        if not query.is_update:
            self._passes[site.client] = site.first_passes if site.graph_budget > 0 else []
            return update, log
        # A dropped visit leaves no trace. Where none may be dropped, the device need not be asked.
        is_dropped = self.states and self.drops_nonfinite and not update.is_finite()
        if not is_dropped:
            self._store(site)
        return update, log

    def stored_state(self, client: Client) -> StoredState:
        """Returns what the client kept from its last visit."""
        tensors = self.states.load(client.id) if self.states else None
        return StoredState.of(tensors or {})

    def _restore(self, site: Site) -> None:
        """Turns the working model into this client's, and gives the site its stored state."""
        shared, local = self._shared_and_local[site.client % len(self.methods)]
        stored, per_image = self.stored_state(site.client), site.model.per_image
        site.state, site.step_state, site.is_new = stored.algorithm, stored.steps, not stored.model
        if site.trainer.fp16:
            site.trainer.fp16.load_client_state(stored.loss_scale)
        own = {name: tensor for name, tensor in stored.model.items() if name not in per_image}
        site.load((site.received.weights or shared) | local | own)
        for name in stored.model.keys() & per_image:
            site.model.get_buffer(name)[site.rows] = stored.model[name]

    def _hand_over_passes(self, site: Site, query: Query) -> None:
        """Gives the site the forward passes that it kept from an earlier query of this round.

        Before a query for statistics, it also sets how many bytes of graphs the site may keep.
        """
        if self._round_of_passes != site.progress:
            self._passes, self._round_of_passes = {}, site.progress
        site.first_passes = self._passes.pop(site.client, [])
        if self.reuses_passes and not query.is_update:
            tapes = (first.tape for passes in self._passes.values() for first in passes)
            site.graph_budget = _GRAPH_BUDGET - sum(tape.nbytes for tape in tapes if tape)

    def _store(self, site: Site) -> None:
        """Saves what the client keeps until its next visit."""
        if not self.states:
            if site.state:
                raise UsageError("an --algorithm that uses site.state must set keeps_state = True")
            return
        model, trainer, own = site.model, site.trainer, {}
        if site.images_seen or not site.is_new:  # a client that has never trained stays new
            own = weights_of(model) if self.keeps_weights else split_weights(model)[1]
            own |= {name: own[name][site.rows] for name in model.per_image}
        loss_scale = trainer.fp16.client_state() if trainer.fp16 else {}
        trainer.sharing_batches.gather(None)  # no rank may still be reading the file
        if trainer.sharing_batches.rank == 0:
            stored = StoredState(own, site.state, site.step_state, loss_scale)
            self.states.save(site.client.id, site.progress.done + 1, stored.tensors())


def reply_with(update: Update, site: Site, steps: Sequence[UpdateStep]) -> Reply:
    """Returns a site's reply: the update after each step's `at_client`, and its training log."""
    update = replace(update, client=site.client)  # an algorithm may have given the plain index
    for step in steps:
        update = step.at_client(update, site)
    return update, site.training_log()
