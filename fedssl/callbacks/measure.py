"""Defines `Measure`, the base class of the callbacks that evaluate the model between rounds."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from fedssl.callbacks.snapshot import Snapshot, scored_models
from fedssl.evaluation.features import evaluating
from fedssl.options.declaring import Configurable
from fedssl.options.limits import Count
from fedssl.runtime.metrics import Tally, publish
from fedssl.runtime.seeding import seeded


class Measure(Configurable, Callback):
    """Calls `measure` at round 0, every few rounds and at the last, and logs what it returns.

    A subclass overrides `measure`, which gets a `Snapshot`: the current model, the data, and the
    features of each split. During that call the model is in eval mode, and the random state is put
    back afterwards, so measuring never changes training. Where a run has several models, each is
    measured and the mean is logged.

    Args:
        every: Rounds between measurements. The default is `--eval_every` on the command line, and 1
            in Python.

    Example:
        >>> import fedssl
        >>> from lightning.pytorch import Trainer
        >>> class Width(fedssl.callbacks.Measure):
        ...     def measure(self, snapshot):
        ...         return {"features/width": snapshot.features("test").shape[1]}
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> method = fedssl.SimCLR(encoder="tiny_cnn", hidden_dim=64)
        >>> quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        >>> unsaved = {"logger": False, "enable_checkpointing": False}
        >>> trainer = Trainer(max_epochs=1, callbacks=[Width()], **quiet, **unsaved)
        >>> trainer.fit(method, fedssl.Pooled(data))
        >>> int(trainer.callback_metrics["features/width"])
        256
    """

    flag_prefix = "callbacks."
    other_flags: ClassVar = {"every": "eval_every", "labels": "probe.labels"}

    # These are class attributes, so that a subclass need not call `super().__init__`.
    every: int | None = None
    _snapshots: Sequence[Snapshot] = ()
    _restored_metrics: Mapping[str, float] = {}

    def __init__(self, *, every: Count[int | None] = None) -> None:
        self.every = every

    def measure(self, snapshot: Snapshot) -> Mapping[str, float]:
        """Returns the metrics of one model by name, such as `{"probe/accuracy": 0.8}`."""
        raise NotImplementedError(f"{type(self).__name__} must override measure")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for name, value in self._restored_metrics.items():
            trainer.callback_metrics.setdefault(name, torch.tensor(value))
        self._restored_metrics = {}
        if trainer.ckpt_path is None and trainer.current_epoch == 0:
            self.run(trainer, 0)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        round = trainer.current_epoch + 1
        is_last = round == trainer.max_epochs or trainer.global_step == trainer.max_steps
        if is_last or round % (self.every or 1) == 0:
            self.run(trainer, round)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.drop_snapshots()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.drop_snapshots()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Between evaluations, callbacks such as `EarlyStopping` read the last values.
        checkpoint["metrics"] = {name: float(v) for name, v in trainer.callback_metrics.items()}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._restored_metrics = checkpoint.get("metrics", {})

    def run(self, trainer: Trainer, round: int) -> None:
        """Measures each of the run's models now, and logs the means under this round."""
        # Measures share the round's snapshots, and so the features in them.
        self._snapshots = snapshots_at(trainer, round) or [
            Snapshot(trainer, round, method) for method in scored_models(trainer).values()
        ]
        tally = Tally()
        for snapshot in self._snapshots:
            with evaluating(snapshot.method), seeded(snapshot.experiment.seed, "measure"):
                tally.add(self.measure(snapshot), 1)
        publish(trainer, round, tally.means())

    def has_measured(self, round: int) -> bool:
        """Returns whether it has measured this round, and still holds its snapshots."""
        return any(snapshot.round == round for snapshot in self._snapshots)

    def drop_snapshots(self) -> None:
        """Forgets the latest measurement, which frees the memory of its features."""
        self._snapshots = ()


def measures_of(trainer: Trainer) -> list[Measure]:
    """Returns those of the trainer's callbacks that are a `Measure`."""
    return [c for c in trainer.callbacks if isinstance(c, Measure)]  # type: ignore[attr-defined]


def snapshots_at(trainer: Trainer, round: int) -> Sequence[Snapshot]:
    """Returns a snapshot of each model if this round has just been measured, and otherwise none."""
    for measure in measures_of(trainer):
        if measure.has_measured(round):
            return measure._snapshots
    return ()


def snapshot_at(trainer: Trainer, round: int) -> Snapshot | None:
    """Returns the snapshot of the run's first model, if this round has just been measured."""
    return next(iter(snapshots_at(trainer, round)), None)
