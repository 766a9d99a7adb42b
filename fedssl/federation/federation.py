"""A federation is a LightningModule whose epoch is one round. round.py has that round."""

import copy
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, get_args

from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.optim import Optimizer

from fedssl.data import IID, BatchPlan, ImageData, Partition, Views
from fedssl.devices import all_to_device, to_device
from fedssl.errors import UsageError, check_choice, check_range
from fedssl.federation.algorithms import Average
from fedssl.federation.client_states import ClientStates
from fedssl.federation.client_trainer import ClientTrainer
from fedssl.federation.cohort import check_cohort, means_to_send
from fedssl.federation.compression import Compression, Uncompressed
from fedssl.federation.loss_runners import Compile, check_compile, choose_step
from fedssl.federation.messages import Client, Message, size_in_bytes
from fedssl.federation.precision import PrecisionName, precision_plugin
from fedssl.federation.privacy import Privacy, Private
from fedssl.federation.round import Round, Rounds
from fedssl.federation.secure_settings import check_secure
from fedssl.federation.servers import FedAdam, FedAvg, Server
from fedssl.federation.simulator import Simulator
from fedssl.federation.site import TrainingData
from fedssl.federation.stragglers import Stragglers
from fedssl.federation.subsets import keep_subsets
from fedssl.federation.update_steps import UpdateStep
from fedssl.federation.update_steps.compressing import Compressing
from fedssl.federation.update_steps.faults import Fault, Faults
from fedssl.federation.update_steps.secure_sum import SecureSum
from fedssl.federation.weights import (
    Weights,
    copy_into,
    split_weights,
    trained_parameters,
    weights_of,
)
from fedssl.methods import Method
from fedssl.methods.context import Context
from fedssl.models.freezing import frozen_tensors
from fedssl.options.declaring import Changeable, Configurable
from fedssl.ranks import Ranks
from fedssl.seeding import check_seed

Parallel = Literal["clients", "batch"]


class Federation(Configurable, Rounds):
    """Trains a method across simulated clients: `Trainer(max_epochs=rounds).fit(federation)`.

    Args:
        method: What each client minimises. It holds the global weights.
        data: The images; the training split is shared among the clients.
        partition: Who holds which images; `IID()` by default.
        algorithm: What is exchanged and how it is combined; `Average()` by default.
        server: The step on the combined update; `FedAdam()` by default, or `FedAvg()` for an
            encoder that is trained already.
        views: The augmentations; `Views()` by default.
        privacy: Differential privacy for each client; none by default.
        compression: How a client's update is made smaller; not at all by default.
        secure_aggregation: Whether the server learns only the sum of the updates. A simulation
            rounds them as a deployment does, but needs no masks.
        secure_threshold: The share of the cohort that must reply for that sum to be opened.
        clients_per_round: Clients sampled each round. By default 10, or all if there are fewer.
        participation: The share of the clients sampled each round. It replaces that number.
        dropout: The chance that a sampled client returns nothing.
        stragglers: The chance that a sampled client stops after a random part of its steps.
        faulty: The share of the clients that spoil each of their updates.
        fault: How they do: by a factor, with Gaussian noise, or with NaN.
        fault_scale: That factor, which may be negative; or the noise's length over the update's.
        drop_nonfinite: Whether to leave out an update that is not finite, and not end the run.
        batch_size: Images in a step; each gives two views.
        local_epochs: Passes that a client makes over its images in a round.
        local_steps: Steps that a client takes in a round. When set, they replace the epochs.
        precision: Of the clients' networks. auto is bf16 on a GPU that has it, else float32.
        compile: Whether to compile the loss. auto does where the run is long enough to repay it.
        parallel: What several devices share out: the round's clients, or each client's batches.
        client_folder: Where clients keep their local state; by default a temporary folder.
        seed: Fixes the first weights, the partition, the cohorts and the views.
    """

    def __init__(
        self,
        method: Method,
        data: ImageData,
        *,
        partition: Partition | None = None,
        algorithm: Average | None = None,
        server: Server | None = None,
        views: Views | None = None,
        privacy: Privacy | None = None,
        compression: Compression | None = None,
        secure_aggregation: bool = False,
        secure_threshold: float = 0.6,
        clients_per_round: int | None = None,
        participation: float | None = None,
        dropout: float = 0.0,
        stragglers: float = 0.0,
        faulty: float = 0.0,
        fault: Fault = "scaled",
        fault_scale: float = 10.0,
        drop_nonfinite: Changeable[bool] = False,
        batch_size: int = 128,
        local_epochs: int = 1,
        local_steps: int | None = None,
        precision: Changeable[PrecisionName] = "auto",
        compile: Changeable[Compile] = "auto",
        parallel: Changeable[Parallel] = "clients",
        client_folder: str | Path | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        partition = partition or IID()
        check_seed("seed", seed)
        check_compile(compile)
        check_choice("parallel", parallel, get_args(Parallel))
        check_range("dropout", dropout, at_least=0, at_most=1)
        check_range("clients_per_round", clients_per_round, at_least=1)
        self.assignment = keep_subsets(data, partition(data.train, seed), seed)
        self.clients = [Client(*member) for member in enumerate(self.assignment.members)]
        check_range("participation", participation, above=0, at_most=1)
        if participation:
            clients_per_round = max(int(participation * len(self.clients) + 0.5), 1)
        if (clients_per_round or 0) > len(self.clients):
            raise UsageError(
                f"--clients_per_round {clients_per_round}, from a flag or config, is more than the "
                f"{len(self.clients)} of --partition.clients: lower it"
            )
        self.clients_per_round = clients_per_round or min(10, len(self.clients))
        self.plan, self.dropout = BatchPlan(batch_size, local_epochs, local_steps), dropout
        self.algorithm = algorithm or Average()
        self.server = server or (FedAvg() if method.origin.is_trained else FedAdam())
        self.data, self.views, self.seed = data, views or Views(), seed
        self.client_precision, self.client_compile = precision, compile
        self.parallel, self.client_folder = parallel, client_folder
        self.partition, self.privacy = partition, privacy
        self.visible_labels = data.visible_labels(self.assignment.members, seed)
        if privacy:
            counts = self.clients_per_round, len(self.clients)
            self.algorithm = Private(self.algorithm, privacy, *counts)
        self.method, *others = self.algorithm.client_methods(method)
        self.other_methods = nn.ModuleList(others)
        for each in self.methods:
            each.initialise(data.spec(len(self.clients)), seed)
        self.algorithm.check(self)
        self.stragglers, self.drops_nonfinite = Stragglers(stragglers, seed), drop_nonfinite
        if stragglers and local_steps == 1:
            raise UsageError("--stragglers take fewer steps than others: raise --local_steps")
        trained = trained_parameters(self.method).keys()
        self.faults = Faults.among(len(self.clients), faulty, fault, fault_scale, trained, seed)
        self.compression = compression or Uncompressed()
        self.secure_threshold = secure_threshold if secure_aggregation else None
        steps = self.update_steps()
        if isinstance(secure := steps[-1], SecureSum):
            check_secure(secure, self.algorithm, self.compression, self.clients_per_round, dropout)
        hiding = [step.hides_updates for step in steps]
        if drop_nonfinite and (flag := next(filter(None, hiding), None)):
            raise UsageError(
                f"{flag} hides the single updates that --drop_nonfinite reads: drop one"
            )
        if self.method.meets_cohort:
            check_cohort(self.clients_per_round, self.algorithm.keeps_weights, steps)

    def update_steps(self) -> list[UpdateStep]:
        """All that an update goes through, in the order that a client applies it."""
        steps = [*self.faults, *self.algorithm.update_steps(self.method)]
        trained = trained_parameters(self.method)
        if not isinstance(self.compression, Uncompressed):
            steps.append(Compressing(self.compression, trained, is_clipped=bool(self.privacy)))
        if self.secure_threshold is not None:
            shared, weigh = split_weights(self.method)[0], self.algorithm.weigh
            steps.append(SecureSum(shared, trained, self.clients, weigh, self.secure_threshold))
        return steps

    def run_algorithm(self, round: Round) -> Weights:
        if not round.progress.done and (frozen := frozen_tensors(self.method)):
            round.log("comm/frozen_bytes", size_in_bytes(frozen) * len(self.clients))
        if not self.method.adapter.trains:
            return {}
        if self.method.meets_cohort:
            message, task = Message(round.weights), self.algorithm.introduce
            replies = round.exchange(round.cohort, lambda _: message, task).collect()
            round.for_method = means_to_send(round.cohort, replies)
        return self.algorithm.run_round(round)

    def images_per_round(self) -> float:
        """On average, if no client drops out and each fits once."""
        rows = (self.method.training_rows(c.rows, self.visible_labels) for c in self.clients)
        seen = [self.stragglers.images_seen(self.plan.step_sizes(len(each))) for each in rows]
        return fmean(seen) * self.clients_per_round

    # For measuring. These see more than any real party could.

    @property
    def methods(self) -> list[Method]:
        return [self.method, *(other for other in self.other_methods if isinstance(other, Method))]

    def model_with(self, weights: Weights, client: int = 0) -> Method:
        """A copy of that client's kind of model, with these tensors in place of the global ones."""
        model = copy.deepcopy(self.methods[client % len(self.methods)])
        copy_into(weights_of(model), {k: t for k, t in weights.items() if k not in model.per_image})
        return model

    def client_model(self, client: Client) -> Method:
        return self.model_with(self.sites.kept_by(client)[0], client.id)

    def per_image(self, name: str) -> Tensor:
        """One of the method's `per_image` buffers, with every client's rows filled in."""
        whole = self.method.get_buffer(name).clone()
        for client in self.clients:
            if kept := self.sites.kept_by(client)[0]:
                whole[to_device(client.rows, whole.device)] = kept[name]
        return whole

    # Lightning's side.

    def configure_callbacks(self) -> list[Callback]:
        """It runs before Lightning's own refusal, whose advice could not be followed here."""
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
        if isinstance(self.algorithm, Private):
            self.algorithm.check_budget(self.trainer.max_epochs or 0)
        self.prepare(Ranks.of(self.trainer), self.trainer.max_epochs or 0)

    def on_fit_start(self) -> None:
        self.open_sites()
        if self.states:
            self.states.begin(resuming=self.trainer.ckpt_path is not None)

    def prepare(self, ranks: Ranks, rounds: int) -> None:
        """Make what a checkpoint will fill."""
        self.ranks, alone = ranks, Ranks(device=ranks.device)
        self.sharing_clients = ranks if self.parallel == "clients" else alone
        self.sharing_batches = ranks if self.parallel == "batch" else alone
        self.client_trainers = [self._make_client_trainer(m, rounds) for m in self.methods]
        self.pixels = self.assignment.apply(self.data.train.pixels.to(ranks.device))
        algorithm, has_loss_scale = self.algorithm, self.client_trainers[0].half is not None
        keeps = algorithm.keeps_state or algorithm.keeps_weights or has_loss_scale
        keeps = keeps or any(step.keeps_state for step in self.update_steps())
        self.states = self.make_states() if keeps or split_weights(self.method)[1] else None
        self.server_state: Weights = {}

    def make_states(self) -> ClientStates:
        return ClientStates(Path(self.client_folder) if self.client_folder else None, self.ranks)

    def open_sites(self) -> None:
        """Once the weights are on their device."""
        self.weights, device = split_weights(self.method)[0], self.ranks.device
        self.trained_names = set(trained_parameters(self.method))
        labels, public = self.visible_labels.to(device), self.data.public.pixels.to(device)
        self.sites = Simulator(
            self.methods,
            self.client_trainers,
            TrainingData(
                self.pixels, labels, public, self.views, self.plan, self.seed, self.stragglers
            ),
            self.states,
            self.algorithm.keeps_weights,
            self.sharing_batches,
            self.update_steps(),
            self.drops_nonfinite,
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

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.states:  # the run had none if only its new precision needs them
            self.states.load_state_dict(checkpoint["client_states"] or {"rounds": {}})
        self.server_state = all_to_device(checkpoint["server_state"], self.ranks.device)

    def _make_client_trainer(self, method: Method, rounds: int) -> ClientTrainer:
        ranks = self.sharing_batches
        precision = precision_plugin(self.client_precision, ranks.device.type)
        trainer = ClientTrainer(method, ranks.device, precision, ranks)
        steps = self._expected_steps(rounds)
        loss = choose_step(trainer.model, ranks, self.client_compile, steps)
        trainer.model.use(Context(loss=loss))
        return trainer

    def _expected_steps(self, rounds: int) -> Counter[int]:
        """How many steps one rank will take at each batch size."""
        visits = rounds * self.clients_per_round / self.sharing_clients.size
        rows = (self.method.training_rows(c.rows, self.visible_labels) for c in self.clients)
        sizes = Counter(size for each in rows for size in self.plan.step_sizes(len(each)))
        return Counter({size: round(n * visits / len(self.clients)) for size, n in sizes.items()})
