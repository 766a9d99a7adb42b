"""A linear head from sums alone, so that it is the one that pooling the features would give.

This is the server's half. The ridge solution is that of Fed3R (arXiv 2406.01116).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.classifier.sums import NEVER, Ask, least_loss
from fedssl.evaluation.logistic import Whitened
from fedssl.runtime.intervals import FEWEST_TO_VALIDATE

STEPS = 30
# With fewer labels, ridge regression was the better on every set that was tried.
LABELS_A_FEATURE = 20

_PENALTIES = torch.logspace(-1.5, 1.5, 7, dtype=torch.float64)  # times the features' mean variance
_L2 = 1e-3


class Head(NamedTuple):
    """Logits from features, which it first scales to unit length."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features.to(self.weight)), self.weight, self.bias)

    def times(self, factor: float) -> "Head":
        return Head(self.weight * factor, self.bias * factor)


@torch.no_grad()
def fit_head(ask: Ask, steps: int = STEPS) -> Head | None:
    """Ridge regression, in two exchanges. With many labels, logistic regression gets `steps`
    more, and takes its place if it does better on validation.

    None if there is no label. A class without one is never predicted.
    """
    sums = ask("moments", {})
    counts = sums["counts"]
    if not (total := counts.sum()):
        return None
    is_known, mean = counts > 0, sums["sums"].sum(1) / total
    unknown = torch.where(is_known, 0, NEVER)
    if is_known.sum() == 1:
        return Head(torch.zeros_like(sums["sums"].T), unknown.double())
    scatter = sums["gram"] - total * mean.outer(mean)
    weight, bias = _ridge(ask, mean, scatter, sums["sums"] - mean.outer(counts), counts)
    ridge = Head(weight, bias + unknown)
    if not steps or total < LABELS_A_FEATURE * len(mean):
        return ridge
    to_beat = score_head(ridge, ask)
    if to_beat.get("val_images", 0) < FEWEST_TO_VALIDATE:
        return ridge
    blunt = _logistic(ask, mean, scatter / total, counts, unknown, steps).times(0.05)
    logistic = blunt.times(least_loss(ask("validation", blunt._asdict())["losses"])[1])
    is_better = score_head(logistic, ask)["val_accuracy"] > to_beat["val_accuracy"]
    return logistic if is_better else ridge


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


def _ridge(ask: Ask, mean: Tensor, scatter: Tensor, aims: Tensor, counts: Tensor) -> Head:
    """With the penalty and the sharpness that best predict each label from all the others."""
    spreads, axes = torch.linalg.eigh(scatter)
    variance = (spreads.sum() / counts.sum()).clamp(min=1e-9)
    gains, aims = 1 / (spreads.clamp(min=0) + variance * _PENALTIES[:, None]), axes.T @ aims
    given = {"mean": mean, "axes": axes, "gains": gains, "aims": aims, "counts": counts}
    found = list(map(least_loss, ask("left_out", given)["losses"]))
    best = found.index(min(found))
    weight = (axes @ (gains[best, :, None] * aims)).T
    return Head(weight, counts / counts.sum() - weight @ mean).times(found[best][1])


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
