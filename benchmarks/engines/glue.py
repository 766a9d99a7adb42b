"""The textbook glue: a copy of the model and a new Trainer for each client."""

import copy

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from benchmarks.workload import LR, PeerModel, Stopwatch, Workload


class Client(LightningModule):
    def __init__(self, model: PeerModel) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.model.loss(*batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), LR)


def run(workload: Workload) -> None:
    watch, model = Stopwatch(workload), PeerModel(workload)
    for _ in range(workload.rounds):
        states = []
        for client in range(workload.clients):
            local = copy.deepcopy(model)
            Trainer(
                max_epochs=1,
                accelerator=workload.device,
                devices=1,
                precision="bf16-mixed" if workload.bf16 else "32-true",
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(Client(local), workload.batches(client))
            states.append(local.state_dict())
        model.load_state_dict({k: torch.stack([s[k] for s in states]).mean(0) for k in states[0]})
        watch.round_ended()
    watch.report()


if __name__ == "__main__":
    run(Workload.from_command_line())
