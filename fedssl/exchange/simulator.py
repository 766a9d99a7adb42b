"""Plays each client in turn on a resident model, and keeps their states apart."""

import itertools
from collections.abc import Sequence
from functools import partial

from fedssl.data.pixels import MappedPixels
from fedssl.errors import UsageError
from fedssl.exchange.query import GIVEN, Delivery, Fetch, Query, Question
from fedssl.exchange.steps import Replies, UpdateStep
from fedssl.exchange.steps.secure_sum import SecureSum
from fedssl.methods import Method
from fedssl.runtime.schedules import Progress
from fedssl.runtime.seeding import seeded
from fedssl.site.client_states import ClientStates
from fedssl.site.client_trainer import ClientTrainer
from fedssl.site.messages import Client, Message, TrainingLog, Update, nest, unnest
from fedssl.site.passes import FirstPass
from fedssl.site.site import Site, TrainingData
from fedssl.site.weights import Weights, split_weights, weights_of

_BESIDE_THE_MODEL = _ALGORITHM, _STEPS, _LOSS_SCALE = "algorithm", "steps", "loss_scale"
_ROOM_FOR_GRAPHS = 2**30


class Simulator:
    """The transport within one process. Client k trains a copy of `methods[k % len(methods)]`.

    Args:
        reuses_passes: Whether a client's first passes may wait, with their graphs, for its fit.
    """

    def __init__(
        self,
        methods: Sequence[Method],
        trainers: Sequence[ClientTrainer],
        data: TrainingData,
        states: ClientStates | None,
        keeps_weights: bool,
        drops_nonfinite: bool,
        reuses_passes: bool,
    ) -> None:
        self.trainers, self.data, self.states = trainers, data, states
        self.keeps_weights, self.sharing_batches = keeps_weights, trainers[0].sharing_batches
        self.drops_nonfinite, self.reuses_passes = drops_nonfinite, reuses_passes
        self._defaults = [split_weights(method) for method in methods]
        self._passes: dict[int, list[FirstPass]] = {}
        self._passes_of: Progress | None = None

    def deliver(self, delivery: Delivery) -> tuple[Sequence[Client], Fetch]:
        return delivery.clients, partial(self.replies, delivery)

    def replies(self, delivery: Delivery, queue: Sequence[Client]) -> Replies:
        if isinstance(query := delivery.query, Question):
            for group in [queue] if query.at_once and queue else ([c] for c in queue):
                yield reply_to(query, group, delivery.messages[group[0].id], delivery.steps)
            return
        for client, upcoming in itertools.zip_longest(queue, queue[1:]):
            if upcoming and isinstance(self.data.pixels, MappedPixels):
                self.data.pixels.prefetch(upcoming.rows)
            message = delivery.messages[client.id]
            yield self.visit(client, message, query, delivery.steps, delivery.progress)

    def visit(
        self,
        client: Client,
        message: Message,
        query: Query,
        steps: Sequence[UpdateStep],
        progress: Progress,
    ) -> tuple[Update, TrainingLog]:
        """Play one client: it answers, and then runs its half of each step."""
        kind = client.id % len(self.trainers)
        site = Site(client, message, progress, self.trainers[kind], self.data)
        shared, local = self._defaults[kind]
        kept, site.state, site.carried, loss_scale = self._load(client)
        if half := self.trainers[kind].half:
            half.load_client_state(loss_scale)
        site.is_new = not kept
        start = (message.weights or shared) | local
        site.load(start | {k: t for k, t in kept.items() if k not in site.model.per_image})
        for name in kept.keys() & site.model.per_image:
            site.model.get_buffer(name)[site.rows] = kept[name]
        self._hand_over_passes(site, query)
        with seeded(self.data.seed, "client", progress.done, client.id):
            update = query.answer(site)
            for step in steps:
                update = step.at_client(update, site)
        if not query.is_update:
            self._passes[client.id] = site.first_passes if site.room_for_graphs > 0 else []
        # A dropped visit leaves no trace. Where none may be dropped, the device need not be asked.
        elif not (self.states and self.drops_nonfinite) or update.is_finite():
            self._keep(site, half.client_state() if half else {})
        return update, site.log()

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
        self.sharing_batches.gather(None)  # no rank may still be reading the file
        if self.sharing_batches.rank == 0:
            stored = tensors | nest(_ALGORITHM, site.state) | nest(_LOSS_SCALE, loss_scale)
            stored |= nest(_STEPS, site.carried)
            self.states.save(site.client.id, site.progress.done + 1, stored)


def reply_to(
    question: Question, clients: Sequence[Client], message: Message, steps: Sequence[UpdateStep]
) -> tuple[Update, TrainingLog]:
    """What some clients send up together."""
    ids, given = tuple(client.id for client in clients), unnest(GIVEN, message.extras)
    update = Update(ids[0], {}, 0, question.answer(clients, Message(message.weights, given)))
    log = TrainingLog(ids, 0, {}, 0, 0, is_sum=True)
    for secure in (step for step in steps if isinstance(step, SecureSum)):
        update = secure.encode(update, clients, log, message.extras)
    return update, log
