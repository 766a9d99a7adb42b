"""Turns all that a round logged into one row, for `metrics.csv` and Weights & Biases (W&B)."""

import math
import re
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger

from fedssl.storage import MetricsTable

_EIGENVALUE = re.compile(r"spectrum_(\w+)/(\d+)")


class RoundLogger(Logger):
    """A Lightning logger that only collects the current round's metrics, for `Recorder` to write.

    Attributes:
        folder: The run folder.
        experiment: The W&B run on the first rank, and elsewhere a stand-in that does nothing.
        row: The round's metrics so far.
        media: The round's histograms and charts, which only W&B gets.
        is_row_open: Whether W&B's last row is still open, for the report's pictures to join it.
    """

    name = version = ""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.experiment: Any = DummyLogger().experiment
        self.row: dict[str, float] = {}
        self.media: dict[str, Any] = {}
        self.is_row_open = False

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.row.update(metrics)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Does nothing, because W&B is given the whole config when it starts."""

    @property
    def save_dir(self) -> str:
        return self.folder


def logged_this_round(trainer: Trainer) -> dict[str, Any]:
    """Returns all metrics that the current round has logged so far."""
    assert isinstance(trainer.logger, RoundLogger)
    # Lightning hands the values of `self.log` to its loggers only after the checkpoint.
    return {**trainer.logger.row, **trainer.logged_metrics}


def publish_media(trainer: Trainer, round: int, media: Mapping[str, Any]) -> None:
    """Gives W&B's own kinds of value, such as histograms, to the loggers that can take them."""
    for logger in trainer.loggers:
        if isinstance(logger, RoundLogger):
            logger.media.update(media)
        elif isinstance(logger, WandbLogger):
            logger.log_metrics({**media, "round": round}, step=trainer.global_step)


class Writer(Checkpoint):
    """The base of callbacks that store what was measured, at round 0 and after every round.

    It is a `Checkpoint`, because Lightning runs those after all other callbacks.
    """

    def write(self, trainer: Trainer, round: int) -> None:
        """Stores the results of this round. Every rank calls it."""
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is None:
            self.write(trainer, 0)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.write(trainer, trainer.current_epoch + 1)


class Recorder(Writer):
    """Appends each round's row to `metrics.csv`, and sends it to W&B."""

    def __init__(self, logger: RoundLogger, table: MetricsTable) -> None:
        self.logger, self.table = logger, table

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.logger.row.clear()
        self.logger.media.clear()
        trainer.logged_metrics.clear()

    def write(self, trainer: Trainer, round: int) -> None:
        logged = logged_this_round(trainer)
        logged.pop("epoch", None)
        # Seven digits is all that float32 holds.
        row = {name: float(f"{float(value):.7g}") for name, value in logged.items()}
        row["round"] = round
        self.table.append(row)
        self._send_to_wandb(row, round, is_last=round == trainer.max_epochs or trainer.should_stop)

    def _send_to_wandb(self, row: Mapping[str, float], round: int, is_last: bool) -> None:
        run = self.logger.experiment
        # W&B drops a row whose step goes back. Online it knows where a resumed run goes on;
        # offline it would count from 0 again. A user's own `wandb.log` moves the step on too.
        step = max(round, run.step) if run.offline else None
        shown = {name: value for name, value in row.items() if not _EIGENVALUE.fullmatch(name)}
        shown |= {name: self.table.totals[name] for name in ("total/images", "total/bytes")}
        if is_last and not run.disabled:
            self.logger.media |= _spectrum_chart(self.table.latest)
        # The last row stays open for the report's pictures.
        run.log(shown | self.logger.media, step=step, commit=not is_last)
        self.logger.is_row_open = is_last


def _spectrum_chart(metrics: Mapping[str, float]) -> dict[str, Any]:
    """Returns one W&B chart of all logged eigenvalues under `spectrum`, or {} without any."""
    import wandb

    spectra: dict[str, dict[int, float]] = {}
    for name, value in sorted(metrics.items()):
        if (match := _EIGENVALUE.fullmatch(name)) and value > 0:
            matrix, k = match.groups()
            spectra.setdefault(matrix, {})[int(k)] = math.log10(value)
    if not spectra:
        return {}
    xs = [list(spectrum) for spectrum in spectra.values()]
    ys = [list(spectrum.values()) for spectrum in spectra.values()]
    title = "log10 of the k-th eigenvalue"
    return {"spectrum": wandb.plot.line_series(xs, ys, list(spectra), title, "k")}
