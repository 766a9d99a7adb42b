"""A site's answers to the questions about a head. Each is a sum over its images."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from scipy.interpolate import CubicSpline
from torch import Tensor

from fedssl.evaluation.risk import Labelled

Sums = dict[str, Tensor]
# Puts the named question to every site, and adds up their answers.
Ask = Callable[[str, Sums], Sums]

# The first brings the encoder. The last three are those of self-training.
QUESTIONS = ("moments", "left_out", "slope", "validation", "scores", "folds", "guesses", "held_out")
NEVER = -1e4  # the logit of a class without labels

_LOG_SHARPNESSES = torch.linspace(0, 4.5, 10)
_BINS, _FOLDS = 10, 5


class Answerer:
    """Has features and labels by split: `train`, `val`, `test`, and `unlabelled` to guess at."""

    def __init__(self, splits: Mapping[str, Labelled], classes: int) -> None:
        self.classes = classes
        self.splits = {
            name: (F.normalize(features.cpu().double()), labels.cpu())
            for name, (features, labels) in splits.items()
        }

    def answer(self, question: str, given: Sums) -> Sums:
        return {name: getattr(self, name) for name in QUESTIONS}[question](**given)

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

    def folds(self) -> Sums:
        """The moments of each fold of the labels, and those of the unlabelled images."""
        features, labels = self.splits["train"]
        inside = F.one_hot(_fold_of(features), _FOLDS).T.bool()
        others = self.splits["unlabelled"][0]
        each = [moments_of(features[rows], labels[rows], self.classes) for rows in inside]
        return {
            "counts": torch.stack([fold["counts"] for fold in each]),
            "sums": torch.stack([fold["sums"].T for fold in each]),
            "gram": torch.stack([fold["gram"] for fold in each]),
            "unlabelled": others.new_tensor([len(others)]),
            "unlabelled_gram": others.T @ others,
        }

    def guesses(self, weight: Tensor, bias: Tensor) -> Sums:
        """For each head, the number and the sum of the unlabelled images in each class."""
        features = self.splits["unlabelled"][0]
        guessed = [
            F.linear(features, *head).argmax(dim=1) for head in zip(weight, bias, strict=True)
        ]
        blank = torch.zeros_like(weight[0])
        return {
            "counts": torch.stack([g.bincount(minlength=self.classes).double() for g in guessed]),
            "sums": torch.stack([blank.index_add(0, g, features) for g in guessed]),
        }

    def held_out(self, weight: Tensor, bias: Tensor) -> Sums:
        """By kind of head and sharpness, the loss of each label under the head that lacks it."""
        features, labels = self.splits["train"]
        logits, folds = features.new_empty(len(bias), len(labels), self.classes), _fold_of(features)
        for fold in range(_FOLDS):
            logits[:, folds == fold] = (
                features[folds == fold] @ weight[:, fold].mT + bias[:, [fold]]
            )
        is_known = can_be_predicted(logits[0], labels)
        losses = [losses_by_sharpness(each[is_known], labels[is_known]) for each in logits]
        return {"losses": torch.stack(losses)}


def moments_of(features: Tensor, labels: Tensor, classes: int) -> Sums:
    members = F.one_hot(labels, classes).double()
    return {"counts": members.sum(0), "sums": features.T @ members, "gram": features.T @ features}


def can_be_predicted(logits: Tensor, labels: Tensor) -> Tensor:
    """Not in a class without training labels, which would cost more than all others."""
    return logits.gather(1, labels[:, None])[:, 0] > NEVER / 100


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


def _fold_of(features: Tensor) -> Tensor:
    """By a late digit of a projection, so that it does not matter which site has the image."""
    direction = torch.arange(features.shape[1], dtype=features.dtype).square().sin()
    return (features @ direction * 1000).floor().long() % _FOLDS
