"""Stops the runs of a sweep that fall behind, which a sweep file asks for by `early_terminate`."""

import math
from pathlib import Path
from typing import Annotated, Literal

from lightning.pytorch import Callback, LightningModule, Trainer

from fedssl.callbacks.recorder import RoundLogger, logged_this_round
from fedssl.options.declaring import Configurable
from fedssl.options.limits import Count, Range
from fedssl.storage import RunFolder
from fedssl.storage.claims import Claim


class Halving(Configurable, Callback):
    """Stops a run of a sweep that is not among the best of those that have come as far.

    It follows asynchronous successive halving (Li et al., arXiv:1810.05934). A run compares itself
    with the others by reading their `metrics.csv`, so no process has to watch over them. Outside a
    sweep it does nothing.

    Args:
        monitor: The metric to compare. Its logged values are numbered from 0.
        mode: Whether the metric is best at its max or its min.
        first: The number of the first value at which runs are compared.
        eta: The best 1 / eta of the runs go on, and each comparison comes eta times later.
        brackets: How many comparisons there are; by default until the run ends.
        strict: Whether a run is judged by its latest value, and not by its best so far.

    Example:
        >>> halving = Halving("knn/val_accuracy", first=2, eta=2, brackets=3)
        >>> sorted(halving.steps)  # the numbers of the values at which runs are compared
        [2, 4, 8]
    """

    flag_prefix = "callbacks."

    def __init__(
        self,
        monitor: str = "probe/val_accuracy",
        mode: Literal["max", "min"] = "max",
        first: Count[int] = 1,
        eta: Annotated[float, Range(at_least=1.1, at_most=1000)] = 3.0,
        brackets: Annotated[int | None, Range(at_least=1, at_most=100)] = None,
        strict: bool = False,
    ) -> None:
        self.monitor, self.mode, self.eta, self.strict = monitor, mode, eta, strict
        self.steps = {int(first * eta**k) for k in range(brackets or 100)}
        self.stopping_reason_message: str | None = None
        self._values: list[float] | None = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logger, is_behind = trainer.logger, False
        if isinstance(logger, RoundLogger) and trainer.is_global_zero:
            logged = logged_this_round(trainer)
            if self.monitor in logged and trainer.current_epoch + 1 != trainer.max_epochs:
                is_behind = self._is_behind(Path(logger.folder), float(logged[self.monitor]))
        if trainer.strategy.broadcast(is_behind):
            trainer.should_stop = True
            self.stopping_reason_message = f"its {self.monitor} fell behind the sweep's other runs."

    def _is_behind(self, folder: Path, value: float) -> bool:
        """Notes the run's newest value, and returns whether the run must stop for it."""
        earlier = self._values or self._read_curve(folder)
        self._values = [*earlier, float(f"{value:.7g}")]  # as many digits as metrics.csv has
        step = len(self._values) - 1
        if step not in self.steps or (sweep := Claim.on(folder).sweep) is None:
            return False
        peers = (other for other in folder.parent.glob("*/") if other != folder)
        curves = [self._read_curve(peer) for peer in peers if Claim.on(peer).sweep == sweep]
        best = max if self.mode == "max" else min
        own = self._values[-1] if self.strict else best(self._values)
        return self._should_prune(own, [curve[step] for curve in curves if len(curve) > step], step)

    def _should_prune(self, own: float, others: list[float], step: int) -> bool:
        """Returns whether `own` misses the best `1 / eta` of the others' values at this step."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        pruner = optuna.pruners.PercentilePruner(100 / self.eta, math.ceil(self.eta) - 1)
        study = optuna.create_study(
            direction="maximize" if self.mode == "max" else "minimize", pruner=pruner
        )
        for value in others:
            study.add_trial(optuna.trial.create_trial(value=0, intermediate_values={step: value}))
        trial = study.ask()
        trial.report(own, step)
        return trial.should_prune()

    def _read_curve(self, folder: Path) -> list[float]:
        """Returns the values of the metric that the run in this folder has logged."""
        rows = RunFolder(folder).metrics.read()
        return [row[self.monitor] for row in rows if self.monitor in row]
