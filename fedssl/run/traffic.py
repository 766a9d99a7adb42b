"""How many bytes a round will move, found by rehearsing rounds in which clients hardly train."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from fedssl.data import ImageData
from fedssl.run.building import make_parts
from fedssl.run.config import Config
from fedssl.runtime.quiet import quiet_lightning
from fedssl.runtime.seeding import seeded

_MOST_CLIENTS = 10
_NAMES = ("comm/bytes_down", "comm/bytes_up", "train/clients")
# Some algorithms have nothing of their own to send before the second round.
_ROUNDS = 2
_REHEARSAL = {
    **{"batch_size": 4, "local_steps": 1, "precision": "32", "compile": False},
    **{"dropout": 0.0, "stragglers": 0.0, "faulty": 0.0, "participation": None},
}


class _LastRound(Callback):
    """Of those in which any client trained, as privacy samples them by chance."""

    def __init__(self) -> None:
        self.values = [0.0] * len(_NAMES)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.callback_metrics[_NAMES[-1]]:
            self.values = [float(trainer.callback_metrics[name]) for name in _NAMES]


def bytes_a_client(config: Config, data: ImageData, clients: int) -> tuple[float, float]:
    """Down and up, in one round that it takes part in."""
    with seeded(config["seed"], "constructors"):
        parts: dict[str, Any] = make_parts(config) | {"data": data}
        parts["partition"].clients = clients
        cohort = min(config["clients_per_round"] or _MOST_CLIENTS, _MOST_CLIENTS, clients)
        federation = config.make("federation", **parts, **_REHEARSAL, clients_per_round=cohort)
    with quiet_lightning():
        Trainer(
            accelerator="cpu",
            max_epochs=_ROUNDS,
            callbacks=[last := _LastRound()],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(federation)
    down, up, trained = last.values
    return down / (trained or 1), up / (trained or 1)
