"""A linear head from sums alone, so that it is the one that pooling the features would give.

This is the server's half. The ridge solution is that of Fed3R (arXiv 2406.01116).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.classifier.sums import NEVER, Ask, Sums, least_loss
from fedssl.evaluation.logistic import Whitened
from fedssl.runtime.intervals import FEWEST_TO_VALIDATE

STEPS = 30
# With fewer labels, ridge regression was the better on every set that was tried.
LABELS_A_FEATURE = 20

_PENALTIES = torch.logspace(-1.5, 1.5, 7).tolist()  # times the features' mean variance
_L2 = 1e-3


class Head(NamedTuple):
    """Logits from features, which it first scales to unit length."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features.to(self.weight)), self.weight, self.bias)

    def times(self, factor: float) -> "Head":
        return Head(self.weight * factor, self.bias * factor)


class Ridge:
    """Ridge regression from the labels' moments, at any penalty.

    Attributes:
        head: With the penalty and the sharpness that best predict each label from all the others.
        loss: The sum of those predictions' losses.
        unknown: The logit that keeps a class without labels from being predicted.
    """

    def __init__(self, ask: Ask, counts: Tensor) -> None:
        sums, self.counts, self.unlabelled = ask("moments", {}), counts[:-1], counts[-1]
        self.sums, self.gram, total = sums["sums"], sums["gram"], self.counts.sum()
        self.mean, self.unknown = self.sums.sum(0) / total, torch.where(self.counts > 0, 0, NEVER)
        self.scatter = self.gram - total * self.mean.outer(self.mean)
        spreads, self.axes = torch.linalg.eigh(self.scatter)
        self.spreads, self.variance = spreads.clamp(min=0), (spreads.sum() / total).clamp(min=1e-9)
        self.aims = ((self.sums - self.counts.outer(self.mean)) @ self.axes).T
        found = list(map(least_loss, ask("left_out", self.given(*_PENALTIES))["losses"]))
        (self.loss, sharpness), penalty = min(zip(found, _PENALTIES, strict=True))
        self.head = self.at(penalty).times(sharpness)

    def at(self, penalty: float) -> Head:
        weight = (self.axes @ (self._gain(penalty)[:, None] * self.aims)).T
        return Head(weight, self.counts / self.counts.sum() - weight @ self.mean + self.unknown)

    def given(self, *penalties: float) -> Sums:
        """What a site needs to leave out each of its labels."""
        gains = torch.stack(list(map(self._gain, penalties)))
        shared = {name: getattr(self, name) for name in ("mean", "axes", "aims", "counts")}
        return shared | {"gains": gains}

    def _gain(self, penalty: float) -> Tensor:
        return 1 / (self.spreads + self.variance * penalty)


def with_many_labels(ridge: Ridge, ask: Ask, steps: int) -> Head | None:
    """Logistic regression in `steps` exchanges, if it does better than ridge on validation."""
    total = ridge.counts.sum()
    if not steps or total < LABELS_A_FEATURE * len(ridge.mean):
        return None
    to_beat = score_head(ridge.head, ask)
    if to_beat.get("val_images", 0) < FEWEST_TO_VALIDATE:
        return None
    moments = ridge.mean, ridge.scatter / total, ridge.counts
    blunt = _logistic(ask, *moments, ridge.unknown, steps).times(0.05)
    logistic = blunt.times(least_loss(ask("validation", blunt._asdict())["losses"])[1])
    is_better = score_head(logistic, ask)["val_accuracy"] > to_beat["val_accuracy"]
    return logistic if is_better else None


def score_head(head: Head, ask: Ask) -> dict[str, float]:
    """Accuracy and expected calibration error, with `val_` before those of validation."""
    sums, scores = ask("scores", head._asdict()), {}
    for split, prefix in {"test": "", "val": "val_"}.items():
        images, right, confidence = sums[split]
        if count := float(images.sum()):
            scores[f"{prefix}images"] = count
            scores[f"{prefix}accuracy"] = float(right.sum()) / count
            scores[f"{prefix}calibration_error"] = float((right - confidence).abs().sum()) / count
    return scores


def _logistic(
    ask: Ask, mean: Tensor, covariance: Tensor, counts: Tensor, bias: Tensor, steps: int
) -> Head:
    """The probe's objective, of which few steps come near the end."""
    std = covariance.diagonal().clamp(min=0).sqrt()
    std = std.masked_fill(std < 1e-6, 1.0)
    space = Whitened(covariance / std.outer(std), int((counts > 0).sum()), _L2)
    basis = space.basis / std[:, None]

    def head(solution: Tensor) -> Head:
        weight = (basis @ solution[:-1]).T
        return Head(weight, bias + space.constant * solution[-1] - weight @ mean)

    def slope(solution: Tensor) -> tuple[Tensor, Tensor]:
        sums = ask("slope", head(solution)._asdict())
        of_weight = (sums["weight"] - sums["bias"].outer(mean)) @ basis
        gradient = torch.cat([of_weight.T, space.constant * sums["bias"][None]])
        return sums["loss"] / counts.sum(), gradient / counts.sum()

    return head(space.minimise(slope, len(counts), max_iter=steps, max_eval=steps))
