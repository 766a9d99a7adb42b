"""Turns everything that a round logged into one row, for `metrics.csv` and W&B."""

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
    """Collects the current round's metrics. On the first rank, `experiment` is the W&B run."""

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
        """W&B has had the whole config since it started."""

    @property
    def save_dir(self) -> str:
        return self.folder


def logged_this_round(trainer: Trainer) -> dict[str, Any]:
    """Lightning hands `self.log` values to loggers only after the checkpoint, so ask for them."""
    assert isinstance(trainer.logger, RoundLogger)
    return {**trainer.logger.row, **trainer.logged_metrics}


def publish_media(trainer: Trainer, round: int, media: Mapping[str, Any]) -> None:
    """Give W&B's own kinds of value to the loggers that can take them."""
    for logger in trainer.loggers:
        if isinstance(logger, RoundLogger):
            logger.media.update(media)
        elif isinstance(logger, WandbLogger):
            logger.log_metrics({**media, "round": round}, step=trainer.global_step)


class Writer(Checkpoint):
    """Stores what was measured. It is a `Checkpoint` because Lightning runs those last."""

    def write(self, trainer: Trainer, round: int) -> None:
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path is None:
            self.write(trainer, 0)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.write(trainer, trainer.current_epoch + 1)


class Recorder(Writer):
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
        run = self.logger.experiment
        # W&B drops a row whose step goes back. Online it knows where a resumed run goes on;
        # offline it would count from 0 again. A user's own `wandb.log` moves the step on too.
        step = max(round, run.step) if run.offline else None
        # The last row stays open for the report's pictures.
        is_last = round == trainer.max_epochs or trainer.should_stop
        shown = {name: value for name, value in row.items() if not _EIGENVALUE.fullmatch(name)}
        shown |= {name: self.table.totals[name] for name in ("total/images", "total/bytes")}
        if is_last and not run.disabled:
            self.logger.media |= _spectrum_chart(self.table.latest)
        run.log(shown | self.logger.media, step=step, commit=not is_last)
        self.logger.is_row_open = is_last


def _spectrum_chart(metrics: Mapping[str, float]) -> dict[str, Any]:
    """One chart, where each eigenvalue would otherwise get its own."""
    import wandb

    lines: dict[str, dict[int, float]] = {}
    for name, value in sorted(metrics.items()):
        if (found := _EIGENVALUE.fullmatch(name)) and value > 0:
            lines.setdefault(found[1], {})[int(found[2])] = math.log10(value)
    if not lines:
        return {}
    places, values = [[*own] for own in lines.values()], [[*own.values()] for own in lines.values()]
    title = "log10 of the k-th eigenvalue"
    return {"spectrum": wandb.plot.line_series(places, values, [*lines], title, "k")}
