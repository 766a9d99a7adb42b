"""Shows a run's progress: one bar over the rounds, and a line for each evaluation."""

import math
import sys
import time
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from fedssl.callbacks.recorder import RoundLogger

# The metrics that are shown, in this order, each with its label.
_LABELS = {
    "train/loss": "loss",
    "classifier/accuracy": "classifier",
    "classifier/balanced_accuracy": "balanced",
    "classifier/iou": "IoU",
    "classifier/auroc": "AUROC",
    "classifier/mean_error": "mean error",
    "probe/accuracy": "probe",
    "head/accuracy": "head",
    "knn/accuracy": "kNN",
    "rank/effective": "rank",
    "privacy/epsilon": "epsilon",
}
_FORMAT = "round {n}/{total} |{bar}| {elapsed}, {remaining} left{postfix}"
_SECONDS_PER_LOG_LINE = 30


def headline(metrics: Mapping[str, Any]) -> dict[str, str]:
    """Returns the few metrics to show, as text by their labels, such as `{"probe": "81.5%"}`.

    If there are no scores of a probe or a classifier on test images, validation scores stand in.
    """
    if not metrics.keys() & {"probe/accuracy", "classifier/images"}:
        metrics = {name.replace("/val_", "/"): value for name, value in metrics.items()}
    shown = {}
    for name, label in _LABELS.items():
        if name in metrics:
            style = ".1%" if name.endswith(("accuracy", "iou")) else ".4g"
            # Rounding first gives a float32 the same text as its copy in metrics.csv.
            shown[label] = format(round(float(metrics[name]), 6), style)
    return shown


class RoundBar(ProgressBar):
    """A progress bar over the rounds. Outside a terminal, it prints at most a line every 30 s."""

    is_enabled = True  # `LightningModule.print` prints through a bar only if this is set

    def __init__(self, logger: RoundLogger) -> None:
        super().__init__()
        self.logger = logger
        self.bar: tqdm | None = None
        self._in_terminal = sys.stdout.isatty()
        self._next_line = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print_evaluation(0)
        self.bar = tqdm(
            total=trainer.max_epochs,
            initial=trainer.current_epoch,
            file=sys.stdout,
            bar_format=_FORMAT,
            dynamic_ncols=True,
            smoothing=0,  # the mean over all rounds includes the time of evaluations
            miniters=1,
            delay=0 if self._in_terminal else math.inf,
        )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self.bar is not None
        shown = headline(trainer.callback_metrics)
        shown |= {name: f"{value:.4g}" for name, value in trainer.progress_bar_metrics.items()}
        self.bar.set_postfix_str(_listed(shown), refresh=False)
        self.bar.update()
        if not self._in_terminal and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_PER_LOG_LINE
            self.print(self.bar)
        self._print_evaluation(trainer.current_epoch + 1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.bar is not None:
            self.bar.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.on_train_end(trainer, pl_module)

    def print(self, *args: Any, **kwargs: Any) -> None:
        with tqdm.external_write_mode() if self._in_terminal else nullcontext():
            print(*args, **kwargs)
            sys.stdout.flush()

    def _print_evaluation(self, round: int) -> None:
        """Prints the round's `headline` metrics, unless they are only the loss and epsilon."""
        measured = headline(self.logger.row)
        if measured.keys() - {"loss", "epsilon"}:
            self.print(f"round {round}: {_listed(measured)}")


def _listed(values: Mapping[str, str]) -> str:
    return ", ".join(f"{label} {value}" for label, value in values.items())
