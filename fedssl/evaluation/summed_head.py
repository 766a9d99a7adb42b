"""A linear head from sums alone, so that it is the one that pooling the features would give.

`Holding` is a site's half, and `fit_head` the server's. The ridge solution is that of Fed3R
(arXiv 2406.01116).
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from scipy.interpolate import CubicSpline
from torch import Tensor

from fedssl.evaluation.risk import Labelled
from fedssl.runtime.intervals import FEWEST_TO_VALIDATE

Sums = dict[str, Tensor]
# Puts the named question to every site, and adds up their answers.
Ask = Callable[[str, Sums], Sums]

STEPS = 30
# With fewer labels, ridge regression was the better on every set that was tried.
LABELS_A_FEATURE = 20
NEVER = -1e4  # the logit of a class without labels

_PENALTIES = torch.logspace(-1.5, 1.5, 7, dtype=torch.float64)  # times the features' mean variance
_LOG_SHARPNESSES = torch.linspace(0, 4.5, 10)
_L2 = 1e-3
_BINS = 10


class Head(NamedTuple):
    """Logits from features, which it first scales to unit length."""

    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features.to(self.weight)), self.weight, self.bias)

    def times(self, factor: float) -> "Head":
        return Head(self.weight * factor, self.bias * factor)


@dataclass
class Holding:
    """A site's labelled features, by split. Each method answers a question with sums over them."""

    splits: dict[str, Labelled]
    classes: int

    questions: ClassVar[tuple[str, ...]] = ("moments", "left_out", "slope", "validation", "scores")

    def __post_init__(self) -> None:
        self.splits = {
            name: (F.normalize(features.cpu().double()), labels.cpu())
            for name, (features, labels) in self.splits.items()
        }

    def answer(self, question: str, given: Sums) -> Sums:
        return {name: getattr(self, name) for name in self.questions}[question](**given)

    def moments(self) -> Sums:
        return moments_of(*self.splits["train"], self.classes)

    def left_out(
        self, mean: Tensor, axes: Tensor, gains: Tensor, aims: Tensor, counts: Tensor
    ) -> Sums:
        """The loss at each penalty and sharpness, of each image under the head fitted without it.

        Ridge regression gives that head's outputs in closed form, from the image's leverage.
        """
        features, labels = self.splits["train"]
        inputs, targets = (features - mean) @ axes, F.one_hot(labels, self.classes)
        losses = []
        for gain in gains:
            errors = targets - inputs @ (gain[:, None] * aims) - counts / counts.sum()
            leverages = inputs.square() @ gain + 1 / counts.sum()
            losses.append(losses_by_sharpness(targets - errors / (1 - leverages[:, None]), labels))
        return {"losses": torch.stack(losses)}

    def slope(self, weight: Tensor, bias: Tensor) -> Sums:
        """The cross-entropy and its gradient."""
        features, labels = self.splits["train"]
        logs = F.linear(features, weight, bias).log_softmax(dim=1)
        errors = logs.exp() - F.one_hot(labels, self.classes)
        loss = F.nll_loss(logs, labels, reduction="sum")
        return {"loss": loss, "weight": errors.T @ features, "bias": errors.sum(0)}

    def validation(self, weight: Tensor, bias: Tensor) -> Sums:
        features, labels = self.splits["val"]
        logits = F.linear(features, weight, bias)
        is_known = can_be_predicted(logits, labels)
        return {"losses": losses_by_sharpness(logits[is_known], labels[is_known])}

    def scores(self, weight: Tensor, bias: Tensor) -> Sums:
        """For each held-out split, in bins of confidence: the images, those right, and its sum."""
        sums = {}
        for split in ("val", "test"):
            features, labels = self.splits[split]
            confidence, guesses = F.linear(features, weight, bias).softmax(dim=1).max(dim=1)
            terms = torch.stack([torch.ones_like(confidence), guesses == labels, confidence])
            bins = (confidence * _BINS).long().clamp(0, _BINS - 1)
            sums[split] = terms.new_zeros(3, _BINS).index_add_(1, bins, terms)
        return sums


def moments_of(features: Tensor, labels: Tensor, classes: int) -> Sums:
    members = F.one_hot(labels, classes).double()
    return {"counts": members.sum(0), "sums": features.T @ members, "gram": features.T @ features}


def can_be_predicted(logits: Tensor, labels: Tensor) -> Tensor:
    """Not in a class without training labels, which would cost more than all others."""
    return logits.gather(1, labels[:, None])[:, 0] > NEVER / 100


def added(answers: Iterable[Sums]) -> Sums:
    total: Sums = {}
    for answer in answers:
        total = {name: total.get(name, 0) + tensor for name, tensor in answer.items()}
    return total


def asking(holdings: Sequence[Holding]) -> Ask:
    """For sites that are all in this process."""
    return lambda question, given: added(each.answer(question, given) for each in holdings)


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
    """The probe's objective, by L-BFGS in a whitened basis, where few steps come near its end."""
    std = covariance.diagonal().clamp(min=0).sqrt()
    std = std.masked_fill(std < 1e-6, 1.0)
    variances, axes = torch.linalg.eigh(covariance / std.outer(std))
    classes = float((counts > 0).sum())
    scales = (variances.clamp(min=0) / classes + _L2).rsqrt()
    basis, penalty = axes * scales / std[:, None], F.pad(_L2 * scales.square(), (0, 1))
    solution = mean.new_zeros(len(counts), len(mean) + 1)

    def head() -> Head:
        weight = solution[:, :-1] @ basis.T
        return Head(weight, bias + classes**0.5 * solution[:, -1] - weight @ mean)

    def objective() -> Tensor:
        sums = ask("slope", head()._asdict())
        slopes = (sums["weight"] - sums["bias"].outer(mean)) @ basis
        slopes = torch.cat([slopes, classes**0.5 * sums["bias"][:, None]], dim=1)
        solution.grad = slopes / counts.sum() + penalty * solution
        return sums["loss"] / counts.sum() + (penalty * solution.square()).sum() / 2

    torch.optim.LBFGS(
        [solution], max_iter=steps, max_eval=steps, history_size=20, line_search_fn="strong_wolfe"
    ).step(objective)
    return head()


def losses_by_sharpness(logits: Tensor, labels: Tensor) -> Tensor:
    """The summed cross-entropy at each of a few sharpnesses."""
    logits = logits.float()
    each = (F.cross_entropy(logits * s, labels, reduction="none") for s in _LOG_SHARPNESSES.exp())
    return torch.stack([losses.sum(dtype=torch.float64) for losses in each])


def least_loss(losses: Tensor) -> tuple[float, float]:
    """The lowest loss on a curve through those, and its sharpness."""
    places = torch.linspace(0, _LOG_SHARPNESSES[-1], 200)
    curve = CubicSpline(_LOG_SHARPNESSES, losses)(places)
    return float(curve.min()), float(places[curve.argmin()].exp())
