"""Refuses a `monitor` that names no metric."""

import difflib

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from fedssl.callbacks.halving import Halving
from fedssl.callbacks.measure import Measure
from fedssl.errors import UsageError

# Whatever these groups will ever hold is there at round 0.
_MEASURED = ("probe/", "knn/", "head/", "classifier/", "rank/")


class KnownMonitors(Callback):
    """It goes after the measures. A metric of training itself cannot be missed before round 1."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        ours = ("fedssl.", "lightning.")
        if trainer.ckpt_path is None and all(
            isinstance(c, Measure) or type(c).__module__.startswith(ours) for c in callbacks
        ):
            check_monitors(trainer, _MEASURED)


def check_monitors(trainer: Trainer, groups: tuple[str, ...] = ("",)) -> None:
    logged = list(trainer.callback_metrics)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if not isinstance(callback, EarlyStopping | ModelCheckpoint | Halving):
            continue
        is_lax = isinstance(callback, EarlyStopping) and not callback.strict
        name = None if is_lax else callback.monitor
        if name and name.startswith(groups) and name not in logged:
            close = difflib.get_close_matches(name, logged, n=1)
            remedy = f"did you mean {close[0]}?" if close else "name a column of metrics.csv"
            raise UsageError(f"--callbacks.monitor {name} is no metric of this run; {remedy}")
