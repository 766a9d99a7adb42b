"""`Federation`, which simulates all the clients of a run on one machine's images.

It is a LightningModule whose epoch is one round. round.py has that round.
"""

from collections import Counter
from functools import partial
from typing import Annotated, Any, Literal

from torch import Tensor

from fedssl.data import Assignment, ImageData
from fedssl.data.partitions import IID, Partition
from fedssl.exchange.one_batch import OneBatch
from fedssl.exchange.simulator import Simulator
from fedssl.federation.federated import Federated
from fedssl.federation.shortcuts import OneBatchChoice, against_one_batch
from fedssl.federation.subsets import keep_subsets
from fedssl.methods import Method
from fedssl.methods.cohort import Averaged, Cohort
from fedssl.methods.context import Context
from fedssl.models.freezing import frozen_tensors
from fedssl.options.limits import Seed
from fedssl.options.marks import CHANGEABLE, INCIDENTAL, NEVER_SENT, Changeable, IfFederated
from fedssl.runtime.devices import to_device
from fedssl.runtime.ranks import Ranks
from fedssl.site.client_trainer import ClientTrainer
from fedssl.site.loss_runners import Compile, Compiled, choose_step
from fedssl.site.messages import Client
from fedssl.site.precision import precision_plugin
from fedssl.site.site import TrainingData
from fedssl.site.tape import is_pure
from fedssl.site.weights import copy_into

Parallel = Literal["clients", "batch"]


class Federation(Federated):
    """Trains a method across simulated clients: `Trainer(max_epochs=rounds).fit(federation)`.

    Each epoch of the Trainer is one round. Afterwards `federation.method` holds the trained
    weights. `fedssl.Run` fits it too, and adds a run folder, measures and resuming.

    It also takes the options of `Federated`.

    Args:
        method: What each client minimises. It holds the global weights.
        data: The images; the training split is shared among the clients.
        partition: Who holds which images; `IID()` by default.
        compile: Whether to compile the loss. auto does where the run is long enough to repay it.
        one_batch: Whether a simulation takes the whole cohort's step at once, where that gives the
            same result to rounding. It then logs no drift. auto does on a GPU.
        parallel: What several devices share out: the round's clients, or each client's batches.
        seed: Fixes the first weights, the partition, the cohorts and the views.

    Example:
        >>> import fedssl
        >>> from lightning.pytorch import Trainer
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn", hidden_dim=64)
        >>> federation = fedssl.Federation(method, data, partition=fedssl.IID(clients=4))
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = Trainer(max_epochs=2, logger=False, enable_checkpointing=False, **quiet)
        >>> trainer.fit(federation)
        >>> int(trainer.callback_metrics["train/clients"])
        4
    """

    data: ImageData

    def __init__(
        self,
        method: Method,
        data: ImageData,
        *,
        partition: Partition | Assignment | None = None,
        compile: Annotated[Compile, CHANGEABLE, INCIDENTAL, NEVER_SENT] = "auto",
        one_batch: IfFederated[Changeable[OneBatchChoice]] = "auto",
        parallel: IfFederated[Annotated[Parallel, CHANGEABLE, INCIDENTAL]] = "clients",
        seed: Seed[int] = 0,
        **kwargs: Any,
    ) -> None:
        partition = partition or IID()
        assignment = partition if isinstance(partition, Assignment) else partition(data.train, seed)
        assignment = keep_subsets(data, assignment, seed)
        clients = [
            Client(index, rows) for index, rows in enumerate(assignment.members, assignment.first)
        ]
        super().__init__(method, data, clients, assignment.elsewhere, seed=seed, **kwargs)
        self.partition, self.assignment, self.has_real_sites = (
            partition,
            assignment,
            assignment.is_natural,
        )
        self.client_compile, self.one_batch, self.parallel = compile, one_batch, parallel
        self.visible_labels = data.visible_labels(assignment.members, seed, assignment.first)

    def identity(self) -> dict[str, int]:
        return {
            "data_fingerprint": self.data.fingerprint(),
            "assignment": self.assignment.checksum(),
        }

    def batch_sizes(self) -> list[list[int]]:
        rows = (self.method.training_rows(c.rows, self.visible_labels) for c in self.clients)
        return [self.plan.batch_sizes(len(each)) for each in rows]

    # For measuring. These see more than any real party could.

    def client_model(self, client: Client) -> Method:
        """Returns a copy of the model with the tensors that this client keeps."""
        return self.model_with(self.simulator.stored_state(client).model, client.id)

    def per_image(self, name: str) -> Tensor:
        """Returns one of the method's `per_image` buffers, with every client's rows filled in."""
        whole = self.method.get_buffer(name).clone()
        for client in self.clients:
            if own := self.simulator.stored_state(client).model:
                whole[to_device(client.rows, whole.device)] = own[name]
        return whole

    # The sites of this process.

    def prepare(self, ranks: Ranks, rounds: int) -> None:
        """Also makes the clients' trainers, and puts the images on the device."""
        super().prepare(ranks, rounds)
        alone = Ranks(device=ranks.device)
        self.sharing_clients = ranks if self.parallel == "clients" else alone
        self.sharing_batches = ranks if self.parallel == "batch" else alone
        for method in self.methods:
            method.see_images(self.data, ranks)
        self.client_trainers = [self._make_client_trainer(m, rounds) for m in self.methods]
        self.pixels = self.assignment.apply(self.data.train.pixels.to(ranks.device))

    def open_sites(self) -> None:
        """Also makes the simulator that runs the clients."""
        super().open_sites()
        for method, trainer in zip(self.methods, self.client_trainers, strict=True):
            copy_into(frozen_tensors(trainer.model), frozen_tensors(method))  # from a checkpoint
        device = self.ranks.device
        labels, self.public = self.visible_labels.to(device), self.data.public.pixels.to(device)
        data = TrainingData(
            self.pixels, labels, self.public, self.views, self.plan, self.seed, self.stragglers
        )
        model = self.client_trainers[0].model.train()
        is_compiled = isinstance(model.context.loss, Compiled)
        make = partial(OneBatch, self.weigh) if self._takes_one_batch() else Simulator
        self.transport = self.simulator = make(
            self.methods,
            self.client_trainers,
            data,
            self.states,
            keeps_weights=self.algorithm.keeps_weights,
            drops_nonfinite=self.drops_nonfinite,
            # A kept pass is checked against the weights, for which a GPU would make the host wait.
            reuses_passes=device.type == "cpu" and is_pure(model.encoder) and not is_compiled,
        )

    def _takes_one_batch(self) -> bool:
        """Returns whether to train each cohort as one batch. It says why if a request fails."""
        suits_device = self.ranks.device.type != "cpu" and self.client_compile is not True
        if not (suits_device if self.one_batch == "auto" else self.one_batch):
            return False
        steps = self.update_steps()
        obstacle = against_one_batch(self.algorithm, self.method, self.views, self.plan, steps)
        if self.states or self.drops_nonfinite or self.sharing_batches.size > 1:
            obstacle = "it allows no local state, fp16, --drop_nonfinite or --parallel batch"
        if obstacle and self.one_batch is True and self.ranks.rank == 0:
            print(f"The clients take turns in spite of --one_batch, as {obstacle}.", flush=True)
        return not obstacle

    def _make_client_trainer(self, method: Method, rounds: int) -> ClientTrainer:
        ranks = self.sharing_batches
        precision = precision_plugin(self.client_precision, ranks.device.type)
        trainer = ClientTrainer(method, ranks.device, precision, ranks)
        steps = self._expected_steps(rounds)
        loss = choose_step(trainer.model, ranks, self.client_compile, steps)
        trainer.cohort.is_noised = bool(self.privacy)
        # If the trial saw no call of `cohort_mean`, an empty `Averaged` refuses any that comes.
        trainer.model.use(Context(loss=loss, cohort=Cohort() if self.trial.values else Averaged()))
        return trainer

    def _expected_steps(self, rounds: int) -> Counter[int]:
        """Returns how many steps one process will take in the run, for each batch size."""
        visits = rounds * self.clients_per_round / self.sharing_clients.size
        sizes = Counter(size for each in self.batch_sizes() for size in each)
        return Counter(
            {size: round(steps * visits / len(self.clients)) for size, steps in sizes.items()}
        )
