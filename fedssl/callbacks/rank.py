"""A check for collapse that needs no labels."""

from typing import Annotated, Any

import torch
from lightning.pytorch import LightningModule, Trainer

from fedssl.callbacks.measure import Measure
from fedssl.callbacks.snapshot import Snapshot
from fedssl.evaluation import effective_rank
from fedssl.options.limits import Range
from fedssl.reporting.symptoms import COLLAPSE


class EffectiveRank(Measure):
    """Logs RankMe of the features as `rank/effective`, and of projections as `rank/projection`.

    `rank/collapsed` is 1, with a warning, if either is under 2, or if the features use under a
    hundredth of their dimensions.

    Args:
        images: How many training images it is measured on.
    """

    flag_prefix = "rank."

    def __init__(self, images: Annotated[int, Range(at_least=2)] = 25_600, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.images = images
        self._has_warned = False

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        features = snapshot.features("train", self.images)
        projections = torch.cat([snapshot.method.projector(part) for part in features.split(2048)])
        ranks = effective_rank(features), effective_rank(projections)
        least = max(min(features.shape) / 100, 2), min(projections.shape[1] / 2, 2)
        collapsed = snapshot.round > 0 and (ranks[0] < least[0] or ranks[1] < least[1])
        return {
            "rank/effective": ranks[0],
            "rank/projection": ranks[1],
            "rank/collapsed": float(collapsed),
        }

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        collapsed = bool(trainer.callback_metrics.get("rank/collapsed", 0))
        if collapsed and not self._has_warned:
            pl_module.print(f"Warning, round {trainer.current_epoch + 1}: {COLLAPSE}.")
        self._has_warned = collapsed
