"""Ends a run with a clear message on non-finite weights, or on an unknown monitored metric."""

import difflib
from collections.abc import Collection, Iterable, Iterator

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from fedssl.callbacks.halving import Halving
from fedssl.callbacks.measure import Measure
from fedssl.errors import Diverged, UsageError
from fedssl.site.weights import norm, weights_of

# Any metric that the run will ever log under these prefixes is there at round 0.
_MEASURED = ("probe/", "knn/", "head/", "classifier/", "rank/")


class FiniteWeights(Callback):
    """Raises `Diverged` after a round that left weights which are not finite.

    It must come before the callbacks that evaluate or save. A federation checks its clients'
    updates itself, so this covers the server's step and pooled training.
    """

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not norm(weights_of(pl_module)).isfinite():
            raise Diverged(
                f"round {trainer.current_epoch + 1}: the weights became non-finite; "
                "try a lower --lr or --server.lr, or --precision 32"
            )


class KnownMonitors(Callback):
    """Refuses at round 0 a callback such as `EarlyStopping` that monitors a misspelt metric.

    It must come after the measures, and checks only their metrics, since those of training first
    come in round 1. It checks nothing if a callback of the user's might log the metric later.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        ours = ("fedssl.", "lightning.")
        if trainer.ckpt_path is None and all(
            isinstance(c, Measure) or type(c).__module__.startswith(ours) for c in callbacks
        ):
            check_monitors(trainer, _MEASURED)


def check_monitors(trainer: Trainer, prefixes: tuple[str, ...] = ("",)) -> None:
    """Raises a `UsageError` if a callback monitors a metric that has not been logged.

    Only metrics whose names start with one of the `prefixes` are checked.
    """
    for name in monitored_metrics(trainer.callbacks):  # type: ignore[attr-defined]
        if name.startswith(prefixes):
            check_metric("callbacks.monitor", name, trainer.callback_metrics)


def monitored_metrics(callbacks: Iterable[Callback]) -> Iterator[str]:
    """Yields the name of each metric that a callback monitors, unless it is optional there."""
    for callback in callbacks:
        if isinstance(callback, EarlyStopping | ModelCheckpoint | Halving):
            is_optional = isinstance(callback, EarlyStopping) and not callback.strict
            if callback.monitor and not is_optional:
                yield callback.monitor


def check_metric(flag: str, name: str, logged: Collection[str]) -> None:
    """Raises a `UsageError` with the flag and a likely remedy, if `name` is not logged."""
    if name not in logged:
        close = difflib.get_close_matches(name, logged, n=1)
        remedy = f"did you mean {close[0]}?" if close else "name a column of metrics.csv"
        raise UsageError(f"--{flag} {name} is no metric of this run; {remedy}")
