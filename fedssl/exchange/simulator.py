"""Plays each client in turn on a resident model, and keeps their states apart."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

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

_BESIDE_THE_MODEL = _ALGORITHM, _STEPS, _LOSS_SCALE = "algorithm", "steps", "loss_scale"
_ROOM_FOR_GRAPHS = 2**30


@dataclass(eq=False)
class Simulator:
    """The transport within one process. Client k trains a copy of `methods[k % len(methods)]`.

    Attributes:
        reuses_passes: Whether a client's first passes may wait, with their graphs, for its fit.
    """

    methods: Sequence[Method]
    trainers: Sequence[ClientTrainer]
    data: TrainingData
    states: ClientStates | None
    keeps_weights: bool
    drops_nonfinite: bool
    reuses_passes: bool

    def __post_init__(self) -> None:
        self._defaults = [split_weights(method) for method in self.methods]
        self._passes: dict[int, list[FirstPass]] = {}
        self._passes_of: Progress | None = None

    def deliver(self, delivery: Delivery) -> tuple[Sequence[Client], Fetch]:
        return delivery.clients, partial(self.replies, delivery)

    def replies(self, delivery: Delivery, queue: Sequence[Client]) -> Replies:
        query, messages = delivery.query, delivery.messages
        if query.at_once and queue:
            site = self.site(queue[0], messages[queue[0].id], delivery.progress)
            site.together = queue
            yield self.visit(site, query, delivery.steps)
            return
        for client, upcoming in itertools.zip_longest(queue, queue[1:]):
            will_train = upcoming is not None and query.uses_client_model
            if will_train and isinstance(self.data.pixels, MappedPixels):
                self.data.pixels.prefetch(upcoming.rows)
            site = self.site(client, messages[client.id], delivery.progress)
            yield self.visit(site, query, delivery.steps)

    def site(self, client: Client, message: Message, progress: Progress) -> Site:
        trainer = self.trainers[client.id % len(self.trainers)]
        return Site(client, message, progress, trainer, self.data)

    def visit(self, site: Site, query: Query, steps: Sequence[UpdateStep]) -> Reply:
        """Play one client, with its model and state unless the query is a question."""
        if not query.uses_client_model:
            return sent_up(query.answer(site), site, steps)
        client = site.client
        shared, local = self._defaults[client.id % len(self.methods)]
        kept, site.state, site.carried, loss_scale = self._load(client)
        if half := site.trainer.half:
            half.load_client_state(loss_scale)
        site.is_new = not kept
        start = (site.received.weights or shared) | local
        site.load(start | {k: t for k, t in kept.items() if k not in site.model.per_image})
        for name in kept.keys() & site.model.per_image:
            site.model.get_buffer(name)[site.rows] = kept[name]
        self._hand_over_passes(site, query)
        with seeded(self.data.seed, "client", site.progress.done, client.id):
            update, log = sent_up(query.answer(site), site, steps)
        if not query.is_update:
            self._passes[client.id] = site.first_passes if site.room_for_graphs > 0 else []
        # A dropped visit leaves no trace. Where none may be dropped, the device need not be asked.
        elif not (self.states and self.drops_nonfinite) or update.is_finite():
            self._keep(site, half.client_state() if half else {})
        return update, log

    def kept_by(self, client: Client) -> tuple[Weights, Weights]:
        """The client's tensors of the model, and those of the algorithm."""
        own, of_algorithm, *_ = self._load(client)
        return own, of_algorithm

    def _hand_over_passes(self, site: Site, query: Query) -> None:
        if self._passes_of != site.progress:
            self._passes, self._passes_of = {}, site.progress
        site.first_passes = self._passes.pop(site.client.id, [])
        if self.reuses_passes and not query.is_update:
            tapes = (first.tape for passes in self._passes.values() for first in passes)
            site.room_for_graphs = _ROOM_FOR_GRAPHS - sum(tape.nbytes for tape in tapes if tape)

    def _load(self, client: Client) -> list[Weights]:
        stored = (self.states.load(client.id) if self.states else None) or {}
        others = tuple(f"{part}/" for part in _BESIDE_THE_MODEL)
        own = {name: tensor for name, tensor in stored.items() if not name.startswith(others)}
        return [own, *(unnest(part, stored) for part in _BESIDE_THE_MODEL)]

    def _keep(self, site: Site, loss_scale: Weights) -> None:
        if not self.states:
            if site.state:
                raise UsageError("an --algorithm that uses site.state must set keeps_state = True")
            return
        model, tensors = site.model, {}
        if site.images_seen or not site.is_new:
            tensors = weights_of(model) if self.keeps_weights else split_weights(model)[1]
            tensors |= {name: tensors[name][site.rows] for name in model.per_image}
        site.trainer.sharing_batches.gather(None)  # no rank may still be reading the file
        if site.trainer.sharing_batches.rank == 0:
            stored = tensors | nest(_ALGORITHM, site.state) | nest(_LOSS_SCALE, loss_scale)
            stored |= nest(_STEPS, site.carried)
            self.states.save(site.client.id, site.progress.done + 1, stored)


def sent_up(update: Update, site: Site, steps: Sequence[UpdateStep]) -> Reply:
    """After the client's half of each step."""
    update = replace(update, client=site.client)  # an algorithm may have given the plain index
    for step in steps:
        update = step.at_client(update, site)
    return update, site.log()
