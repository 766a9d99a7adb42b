"""`Federated`, which a simulation and a deployment share: a run's options, put together.

It makes the parts that `Rounds` (round.py) runs a round with, and saves them in checkpoints.
"""

import copy
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal

from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.optim import Optimizer

from fedssl.data import BatchPlan, Views
from fedssl.data.batches import MAX_EPOCHS, MAX_STEPS, BatchSize
from fedssl.data.facts import DataFacts
from fedssl.data.transforms import Transform, views_for
from fedssl.errors import UsageError
from fedssl.exchange.compression import Compression, Uncompressed
from fedssl.exchange.privacy.account import Account
from fedssl.exchange.privacy.settings import Privacy
from fedssl.exchange.protection import Protection
from fedssl.exchange.query import Query, UpdateQuery
from fedssl.exchange.round_metrics import RoundMetrics
from fedssl.exchange.sites import Sites
from fedssl.exchange.steps.base import ServerSide, UpdateStep
from fedssl.exchange.steps.compressing import Compressing
from fedssl.exchange.steps.faults import Fault, Faults
from fedssl.exchange.steps.secure_sum import SecureSum
from fedssl.exchange.uploads import Receiving, hidden_by
from fedssl.federation.algorithms.average import Average
from fedssl.federation.clock import Clock
from fedssl.federation.cohort import (
    EMBEDDINGS_QUERY,
    share_embeddings,
    share_statistics,
    statistics_query,
)
from fedssl.federation.refusals import (
    check_clock,
    check_cohort,
    check_cohort_size,
    check_private,
    check_secret_cohort,
    check_secure,
    check_stragglers,
)
from fedssl.federation.round import Round, Rounds
from fedssl.federation.servers import FedAdam, FedAvg, Server
from fedssl.methods import Method
from fedssl.models.freezing import frozen_tensors
from fedssl.options.declaring import Configurable
from fedssl.options.limits import Count, Positive, PositiveShare, Range, Seed, Share
from fedssl.options.marks import (
    AUTOMATIC,
    CHANGEABLE,
    DEFINING,
    INHERITED,
    NEEDS_CLIENTS,
    Changeable,
    IfFederated,
    IfTrained,
    Needs,
    ReplacedBy,
)
from fedssl.runtime.devices import all_to_device
from fedssl.runtime.ranks import Ranks
from fedssl.runtime.schedules import Progress
from fedssl.site.client_states import ClientStates
from fedssl.site.messages import Client, size_in_bytes
from fedssl.site.passes import Trial, try_loss
from fedssl.site.precision import PrecisionName, resolve_precision
from fedssl.site.site import SiteTask
from fedssl.site.stragglers import Stragglers
from fedssl.site.weights import (
    Weights,
    copy_into,
    split_weights,
    take_from_first_rank,
    trained_parameters,
    weights_of,
)


def cohort_size_for(
    clients: int, clients_per_round: int | None, participation: float | None
) -> int:
    """Returns the number of clients sampled each round, from the two options that set it."""
    if participation:
        return max(int(participation * clients + 0.5), 1)
    return clients_per_round or min(10, clients)


class Federated(Configurable, Rounds):
    """The server's side of a federated run, which needs none of the images.

    It is a LightningModule whose epoch is one round. A subclass says how the clients are reached:
    `Federation` simulates them, and a deployment's `Coordinator` talks to real sites.

    Args:
        method: What each client minimises. It holds the global weights.
        data: What is known of the images.
        clients: Who takes part.
        elsewhere: How many more do, if this is a site that knows only itself.
        algorithm: What is exchanged and how it is combined; `Average()` by default.
        server: The step on the combined update; `FedAdam()` by default, or `FedAvg()` for an
            encoder that is trained already.
        views: The augmentations: `Views()` by default, or any callable from one example to one
            view or to a list of views, such as a transform of lightly or torchvision.
        privacy: Differential privacy for each client; none by default.
        compression: How a client's update is made smaller; not at all by default.
        secure_aggregation: Whether the server learns only the sum of the updates. That is the
            default of a deployment. A simulation rounds the updates in the same way.
        secure_threshold: The share of the cohort that must reply for a secure sum to be unmasked.
        secure_bits: The bits in which a trained weight travels each way, under secure aggregation.
        clients_per_round: Clients sampled each round. By default 10, or all if there are fewer.
        participation: The share of the clients sampled each round, in place of their number.
        dropout: The chance that a sampled client returns nothing.
        stragglers: The chance that a sampled client stops after a random part of its steps.
        client_speed: On the simulated clock, the images that the median client trains on in a
            second; 100 by default. This, --client_bandwidth, --client_spread or --deadline starts
            that clock.
        client_bandwidth: The median client's megabits a second. By default transfers take no time.
        client_spread: The factor by which a typical client differs from the median in speed and in
            bandwidth; 2 by default.
        deadline: The simulated seconds after which a round goes on without its slow clients.
        faulty: The share of the clients that spoil each of their updates.
        fault: How a faulty client spoils its update: by a factor, with Gaussian noise, or with NaN.
        fault_scale: A faulty client's factor, which may be negative; or the norm of its noise over
            that of its update.
        drop_nonfinite: Whether to leave out an update that is not finite, and not end the run.
        batch_size: Images in a step; each gives two views, or --views.count.
        local_epochs: Passes that a client makes over its images in a round.
        local_steps: Steps that a client takes in a round. When set, they replace the epochs.
        precision: The precision in which clients train. auto is bf16 where the device has it, and
            otherwise float32.
        client_folder: Where clients keep their local state; by default a temporary folder.
        seed: Fixes the first weights, the partition, the cohorts and the views.
    """

    # Whether client k is the data's site k.
    has_real_sites = True
    # Whether the sites are on other machines.
    is_deployed = False

    def __init__(
        self,
        method: Method,
        data: DataFacts,
        clients: list[Client],
        elsewhere: int = 0,
        *,
        algorithm: Average | None = None,
        server: Server | None = None,
        views: Views | Transform | None = None,
        privacy: Privacy | None = None,
        compression: Compression | None = None,
        secure_aggregation: Annotated[bool, NEEDS_CLIENTS, INHERITED] = False,
        secure_threshold: Annotated[
            float, Range(above=0.5, at_most=1), Needs("secure_aggregation"), INHERITED
        ] = 0.6,
        secure_bits: Annotated[Literal[16, 32], Needs("secure_aggregation"), INHERITED] = 16,
        clients_per_round: IfTrained[
            Annotated[Count[int | None], ReplacedBy("participation"), AUTOMATIC]
        ] = None,
        participation: IfTrained[PositiveShare[float | None]] = None,
        dropout: IfFederated[Share[float]] = 0.0,
        stragglers: IfTrained[Share[float]] = 0.0,
        client_speed: IfFederated[Annotated[float | None, Range(at_least=0.001)]] = None,
        client_bandwidth: IfFederated[Annotated[float | None, Range(at_least=0.001)]] = None,
        client_spread: IfFederated[Annotated[float | None, Range(at_least=1, at_most=10)]] = None,
        deadline: IfFederated[Positive[float | None]] = None,
        faulty: IfFederated[Share[float]] = 0.0,
        fault: Annotated[Fault, Needs("faulty")] = "scaled",
        fault_scale: Annotated[
            float, Range(at_least=-1e6, at_most=1e6), Needs("fault", "scaled", "noisy")
        ] = 10.0,
        drop_nonfinite: IfFederated[Annotated[bool, CHANGEABLE, DEFINING]] = False,
        batch_size: IfTrained[BatchSize] = 128,
        local_epochs: IfTrained[
            Annotated[int, Range(at_least=1, at_most=MAX_EPOCHS), ReplacedBy("local_steps")]
        ] = 1,
        local_steps: IfTrained[Annotated[int | None, Range(at_least=1, at_most=MAX_STEPS)]] = None,
        precision: Changeable[PrecisionName] = "auto",
        client_folder: str | Path | None = None,
        seed: Annotated[Seed[int], INHERITED] = 0,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.clients, count = clients, len(clients) + elsewhere
        self.clients_per_round = cohort_size_for(count, clients_per_round, participation)
        check_cohort_size(self.clients_per_round, count)
        check_stragglers(stragglers, local_steps)
        self.plan, self.dropout = BatchPlan(batch_size, local_epochs, local_steps), dropout
        self.algorithm = algorithm or Average()
        self.server = server or (FedAvg() if method.origin.is_trained else FedAdam())
        self.data, self.views, self.seed = data, views_for(views, data), seed
        self.client_precision, self.client_folder, self.privacy = precision, client_folder, privacy

        self.method, *others = self.algorithm.client_methods(method)
        self.other_methods = nn.ModuleList(others)
        for each in self.methods:
            each.expect_visits(2 * self.clients_per_round < count)
            each.initialise(data.spec(count, self.views.normalisation), seed)
            each.use_views(self.views)
        self.algorithm.check(self)
        # The weights before any training, with which the trained ones are compared.
        self.start = {
            name: tensor.clone()
            for name, tensor in weights_of(self.method).items()
            if name not in self.method.per_image
        }

        self.stragglers, self.drops_nonfinite = Stragglers(stragglers, seed), drop_nonfinite
        trained = trained_parameters(self.method).keys()
        self.faults = Faults.among(count, faulty, fault, fault_scale, trained, seed)
        self.compression = compression or Uncompressed()
        self.secure_threshold = secure_threshold if secure_aggregation else None
        self.secure_bits: int = secure_bits
        self.secure_ranges: Weights = {}
        needs_trial = self.method.adapter.trains or secure_aggregation
        self.trial = try_loss(self.method) if needs_trial else Trial({}, {}, [])

        self.clock, timing = None, (client_speed, client_bandwidth, client_spread, deadline)
        if any(timing) or self.algorithm.is_asynchronous:
            images = [self.plan.images_seen(len(client.rows)) for client in clients]
            traffic = 2 * size_in_bytes(split_weights(self.method)[0])
            self.clock = Clock.drawn(images, traffic, seed, *timing)
            check_clock(self.clock, self.algorithm, bool(privacy), self.is_deployed)

        self.account = None
        if privacy:
            self.account = Account(
                privacy,
                cohort_size=self.clients_per_round,
                clients=count,
                trained=list(trained),
                algorithm=type(self.algorithm).__name__,
                has_statistics=bool(self.trial.values),
                is_cohort_public=self.is_deployed or elsewhere > 0,
            )
        self._make_queries()
        self._check_protection()

    def weigh(self, client: Client) -> int:
        """Returns how much a client's answers count. Under privacy all count the same."""
        return 1 if self.privacy else self.algorithm.weigh(client)

    def query_of(self, task: SiteTask) -> Query:
        return self._update_query(task)

    def _update_query(self, task: SiteTask) -> Query:
        name = getattr(task, "__name__", repr(task))
        return UpdateQuery(name, task, self.weights, self._own_steps)

    def query_named(self, name: str) -> Query | None:
        """Returns the query of this name, or None if the run's code declares none.

        A site on another machine is sent only the name, and looks the query up here.
        """
        known = {query.name: query for query in (self._statistics, EMBEDDINGS_QUERY)}
        if name in self.algorithm.site_tasks:
            return self._update_query(getattr(self.algorithm, name))
        return known.get(name)

    def update_steps(self) -> Sequence[UpdateStep]:
        """Returns all that an update goes through, in the order in which a client applies it."""
        return self.protection.steps(self._update_query(self.algorithm.visit))

    def run_algorithm(self, round: Round) -> Weights:
        """Gathers what the loss needs of the cohort, and then has the algorithm run the round."""
        if not round.progress.done and (frozen := frozen_tensors(self.method)):
            round.log("comm/frozen_bytes", size_in_bytes(frozen) * len(self.clients))
        if not self.method.adapter.trains or (self.account and not self.account.open_round(round)):
            return {}
        if self.method.meets_cohort:
            share_embeddings(round)
        if self.trial.values:
            share_statistics(round, self._statistics, self.plan.batch_size)
        delta = self.algorithm.run_round(round)
        if self.account:
            self.account.close_round()
        return delta

    def images_per_round(self) -> float:
        """Returns the mean images that a round trains on, if none drops out and each fits once."""
        seen = [self.stragglers.images_seen(sizes) for sizes in self.batch_sizes()]
        return fmean(seen) * self.clients_per_round

    def identity(self) -> dict[str, int]:
        """Returns checksums of the data and its clients, which a resumed run must match."""
        raise NotImplementedError

    def batch_sizes(self) -> list[list[int]]:
        """Returns the sizes of each client's batches in one visit."""
        return [self.plan.batch_sizes(len(client.rows)) for client in self.clients]

    def sites_between_rounds(self, progress: Progress) -> Sites:
        """Returns the way to the sites for the queries of an evaluation.

        Every rank puts those to all sites. None drops out by chance, as that would give away its
        part as the difference between two sums.
        """
        alone = Ranks(device=self.ranks.device)
        side = ServerSide(progress, self.server_state, alone, RoundMetrics(progress.done, alone))
        return Sites(self.transport, self.protection, Receiving(alone), side)

    @property
    def methods(self) -> list[Method]:
        """The kinds of model that clients have, of which the global one is the first."""
        return [self.method, *(other for other in self.other_methods if isinstance(other, Method))]

    def model_with(self, weights: Weights, client: int = 0) -> Method:
        """Returns a copy of this client's kind of model, with these tensors loaded into it."""
        model = copy.deepcopy(self.methods[client % len(self.methods)])
        copy_into(
            weights_of(model),
            {name: t for name, t in weights.items() if name not in model.per_image},
        )
        return model

    def client_model(self, client: Client) -> Method:
        """Returns a copy of the model with the tensors that this client keeps."""
        raise NotImplementedError

    # Lightning's side.

    def configure_callbacks(self) -> list[Callback]:
        """Refuses a Trainer that clips gradients, ahead of Lightning, whose advice does not fit."""
        if self.trainer.gradient_clip_val:
            raise UsageError(
                "a Federation's Trainer cannot clip its clients' gradients: give the method "
                "gradient_clip (--gradient_clip)"
            )
        return []

    def setup(self, stage: str) -> None:
        if self.trainer.precision != "32-true":
            raise UsageError("give precision to the Federation, and leave its Trainer at 32 bits")
        if (self.trainer.max_epochs or 0) < 1:
            raise UsageError("give the Federation's Trainer max_epochs: the number of rounds")
        if self.account:
            self.account.check_budget(self.trainer.max_epochs or 0)
        self.prepare(Ranks.of(self.trainer), self.trainer.max_epochs or 0)

    def on_fit_start(self) -> None:
        self.open_sites()
        if self.states:
            self.states.begin(resuming=self.trainer.ckpt_path is not None)

    def prepare(self, ranks: Ranks, rounds: int) -> None:
        """Makes the state of a run on these processes, before any checkpoint is loaded into it."""
        self.ranks, self.sharing_clients, algorithm = ranks, ranks, self.algorithm
        for each in self.methods:  # another federation may have been given them since
            each.use_views(self.views)
        if self.method.origin.is_own:  # a module that the user has made is not drawn from the seed
            take_from_first_rank(self, ranks)
            self.start = ranks.of_first(self.start)
        _, client_local = split_weights(self.method)
        has_loss_scale = resolve_precision(self.client_precision, ranks.device.type) == "16-mixed"
        clients_keep_state = (
            algorithm.keeps_state
            or algorithm.keeps_weights
            or has_loss_scale
            or any(step.keeps_state for step in self.update_steps())
            or bool(client_local)
        )
        self.states = self.make_states() if clients_keep_state else None
        self.server_state: Weights = {}

    def make_states(self) -> ClientStates:
        return ClientStates(Path(self.client_folder) if self.client_folder else None, self.ranks)

    def open_sites(self) -> None:
        """Makes what a round needs to reach the sites, once the weights are on their device."""
        self._make_queries()
        self.receiving = Receiving(
            self.sharing_clients, self._work_of, self.states, self.drops_nonfinite
        )

    def train_dataloader(self) -> range:
        return range(1)

    def configure_optimizers(self) -> Optimizer:
        return self.server.optimizer([p for p in self.method.parameters() if p.requires_grad])

    def forward(self, images: Tensor) -> Tensor:
        return self.method(images)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["client_states"] = self.states.state_dict() if self.states else None
        checkpoint["server_state"] = self.server_state
        if self.clock:
            checkpoint["clock"] = self.clock.state_dict()
        checkpoint["secure_ranges"] = self.secure_ranges
        # The seed cannot make these again: a file may change, and a user's module may be random.
        if self.method.origin.is_trained or self.method.origin.is_own:
            checkpoint["start"] = self.start

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.states:  # the run had none if only its new precision needs them
            self.states.load_state_dict(checkpoint["client_states"] or {"rounds": {}})
        self.start = checkpoint.get("start", self.start)
        if self.clock:
            self.clock.load_state_dict(checkpoint["clock"])
        self.secure_ranges |= {k: t.cpu() for k, t in checkpoint.get("secure_ranges", {}).items()}
        self.server_state = all_to_device(checkpoint["server_state"], self.ranks.device)

    def _work_of(self, client: Client) -> float:
        return self.plan.images_seen(len(client.rows))

    def _make_queries(self) -> None:
        """Makes the queries and their protection, which refer to the weights where they now are."""
        self.weights, trained = split_weights(self.method)[0], trained_parameters(self.method)
        self.trained_names = set(trained)
        self._own_steps = [*self.faults, *self.algorithm.update_steps(self.method)]
        self._statistics = statistics_query(self.trial, self.weigh, self.method.device)
        compressing, secure = None, None
        if not isinstance(self.compression, Uncompressed):
            compressing = Compressing(self.compression, trained, is_clipped=bool(self.privacy))
        if (threshold := self.secure_threshold) is not None:
            secure = SecureSum(
                self.weights,
                trained,
                self.weigh,
                threshold,
                tracked=self.trial.metrics,
                is_clipped=bool(self.privacy),
                bits=self.secure_bits,
                ranges_by_query=self.secure_ranges,
            )
        self.protection = Protection(self.account, compressing, secure)

    def _check_protection(self) -> None:
        """Refuses what privacy or secure aggregation cannot cover, or a cohort cannot give."""
        algorithm, method, cohort_size = self.algorithm, self.method, self.clients_per_round
        if self.account:
            check_private(self.account, algorithm, method, self.trial, self.data)
        if secure := self.protection.secure_sum:
            compression = type(self.compression).__name__ if self.protection.compressing else None
            check_secure(algorithm, compression, cohort_size)
            if self.account and not self.account.is_cohort_public:
                check_secret_cohort(self.account, secure, self.dropout)
        if (flag := hidden_by(self.update_steps())) and self.drops_nonfinite:
            raise UsageError(
                f"{flag} hides the single updates that --drop_nonfinite reads: drop one"
            )
        check_cohort(method, self.trial, algorithm, cohort_size, flag)
