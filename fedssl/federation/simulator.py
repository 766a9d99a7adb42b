"""Plays each client in turn on a resident model, and keeps their states apart."""

from collections.abc import Callable, Sequence

from fedssl.data import MappedPixels
from fedssl.errors import UsageError
from fedssl.federation.client_states import ClientStates
from fedssl.federation.client_trainer import ClientTrainer
from fedssl.federation.cohort import take_means
from fedssl.federation.messages import Client, Message, Update, Work, nest, unnest
from fedssl.federation.site import Site, Task, TrainingData
from fedssl.federation.update_steps import UpdateStep
from fedssl.federation.weights import Weights, split_weights, weights_of
from fedssl.methods import Method
from fedssl.ranks import Ranks
from fedssl.schedules import Progress
from fedssl.seeding import seeded

_BESIDE_THE_MODEL = _ALGORITHM, _STEPS, _LOSS_SCALE = "algorithm", "steps", "loss_scale"

Visit = Callable[[Client], tuple[Update, Work]]


class Simulator:
    """Client k trains a working copy of `methods[k % len(methods)]`."""

    def __init__(
        self,
        methods: Sequence[Method],
        trainers: Sequence[ClientTrainer],
        data: TrainingData,
        states: ClientStates | None,
        keeps_weights: bool,
        sharing_batches: Ranks,
        steps: Sequence[UpdateStep] = (),
        drops_nonfinite: bool = False,
    ) -> None:
        self.trainers, self.data, self.states, self.steps = trainers, data, states, steps
        self.keeps_weights, self.sharing_batches = keeps_weights, sharing_batches
        self.drops_nonfinite = drops_nonfinite
        self._defaults = [split_weights(method) for method in methods]

    def visit(
        self, client: Client, message: Message, task: Task, progress: Progress
    ) -> tuple[Update, Work]:
        kind = client.id % len(self.trainers)
        message = take_means(self.trainers[kind].model, message)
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
        with seeded(self.data.seed, "client", progress.done, client.id):
            update = task(site)
            for step in self.steps:
                update = step.at_client(update, site)
        # A dropped visit leaves no trace. Where none may be dropped, the device need not be asked.
        if not (self.states and self.drops_nonfinite) or update.is_finite():
            self._keep(site, half.client_state() if half else {})
        return update, Work(site.images_seen, site.logged.means())

    def prefetch(self, client: Client) -> None:
        if isinstance(self.data.pixels, MappedPixels):
            self.data.pixels.prefetch(client.rows)

    def kept_by(self, client: Client) -> tuple[Weights, Weights]:
        """The client's tensors of the model, and those of the algorithm."""
        own, of_algorithm, *_ = self._load(client)
        return own, of_algorithm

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
