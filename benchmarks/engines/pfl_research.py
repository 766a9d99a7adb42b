"""A pfl-research simulation."""

from collections.abc import Iterable
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch import Tensor

from benchmarks.workload import LR, PeerModel, Stopwatch, Workload


def run(workload: Workload) -> None:
    watch = Stopwatch(workload)

    class Model(PeerModel):
        def metrics(self, *batch: Tensor, **options: Any) -> dict:
            return {}

    class ClientViews(Dataset):
        def __init__(self, client: int) -> None:
            super().__init__((torch.empty(workload.client_size),))
            self.client = client

        def iter(self, batch_size: int | None) -> Iterable[tuple[Tensor, Tensor]]:
            return workload.batches(self.client)

    class Tick(TrainingProcessCallback):
        def after_central_iteration(self, *args: Any, **kwargs: Any) -> tuple[bool, Metrics]:
            watch.round_ended()
            return False, Metrics()

    network = Model(workload)
    model = PyTorchModel(
        network,
        torch.optim.SGD,
        torch.optim.SGD(network.parameters(), 1.0),
        amp_dtype=torch.bfloat16 if workload.bf16 else None,
    )
    sampler = get_user_sampler("minimize_reuse", list(range(workload.clients)))
    clients = FederatedDataset(ClientViews, sampler)
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=workload.rounds,
            evaluation_frequency=workload.rounds + 1,
            train_cohort_size=workload.clients,
            val_cohort_size=0,
        ),
        SimulatedBackend(clients, clients),
        model,
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=LR, local_batch_size=workload.batch_size
        ),
        NNEvalHyperParams(local_batch_size=workload.batch_size),
        callbacks=[Tick()],
        send_metrics_to_platform=False,
    )
    watch.report()


if __name__ == "__main__":
    run(Workload.from_command_line())
