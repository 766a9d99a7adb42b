"""A site's answers to the questions about a head. Each is a sum over its images."""

from collections.abc import Callable, Iterator, Mapping

import torch
import torch.nn.functional as F
from scipy.interpolate import CubicSpline
from torch import Tensor

from fedssl.evaluation.risk import Labelled
from fedssl.runtime.seeding import stream

Sums = dict[str, Tensor]
# Puts the named question to every site, and adds up their answers.
Ask = Callable[[str, Sums], Sums]

# The first brings the encoder. The last three are those of self-training.
QUESTIONS = (
    *("census", "moments", "left_out", "slope", "validation", "scores"),
    *("unlabelled", "guesses", "blends"),
)
NEVER = -1e4  # the logit of a class without labels

_LOG_SHARPNESSES = torch.linspace(0, 4.5, 10)
_BINS = 10


class Answerer:
    """Has features and labels by split: `train`, `val`, `test`, and `unlabelled` to guess at."""

    def __init__(self, splits: Mapping[str, Labelled], classes: int) -> None:
        self.classes = classes
        self.splits = {
            name: (F.normalize(features.cpu().double()), labels.cpu())
            for name, (features, labels) in splits.items()
        }

    def answer(self, question: str, given: Sums) -> Sums:
        return {name: getattr(self, name) for name in ("counts", *QUESTIONS[1:])}[question](**given)

    def counts(self) -> Sums:
        """Of the labels in each class, and last of the images to guess at."""
        counts = self.splits["train"][1].bincount(minlength=self.classes + 1).double()
        counts[-1] = len(self.splits.get("unlabelled", [[]])[0])
        return {"counts": counts}

    def moments(self) -> Sums:
        features, labels = self.splits["train"]
        members = F.one_hot(labels, self.classes).double()
        return {"sums": members.T @ features, "gram": features.T @ features}

    def left_out(self, **ridge: Tensor) -> Sums:
        """The loss at each penalty and sharpness, of each label under the head that lacks it."""
        labels = self.splits["train"][1]
        losses = [losses_by_sharpness(outputs, labels) for outputs in self._left_out(**ridge)]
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

    def unlabelled(self) -> Sums:
        features = self.splits["unlabelled"][0]
        return {"gram": features.T @ features}

    def guesses(self, weight: Tensor, bias: Tensor, jitter: Tensor, step: Tensor) -> Sums:
        """For each class, the sum of the images' chances of it, and of their features by those."""
        features, is_known = self.splits["unlabelled"][0], bias > NEVER / 100
        shakes = _shakes(features, self.classes, int(step)) * is_known
        shakes -= shakes.sum(1, keepdim=True) / is_known.sum() * is_known
        chances = F.linear(features, weight, bias).softmax(dim=1) + jitter * shakes
        return {"counts": chances.sum(0), "sums": chances.T @ features}

    def blends(
        self,
        weight: Tensor,
        bias: Tensor,
        centres: Tensor,
        precision: Tensor,
        influence: Tensor,
        shares: Tensor,
        **ridge: Tensor,
    ) -> Sums:
        """The same as `left_out`, for ridge regression mixed with each share of a discriminant.

        A label's own logit loses what it gained from the label's pull on its class's centre.
        """
        features, labels = self.splits["train"]
        offsets = features - centres[labels]
        pulls = influence[labels] * (offsets @ precision * offsets).sum(1)
        guessed = F.linear(features, weight, bias) - pulls[:, None] * F.one_hot(
            labels, self.classes
        )
        (outputs,) = self._left_out(**ridge)
        losses = [losses_by_sharpness(outputs.lerp(guessed, share), labels) for share in shares]
        return {"losses": torch.stack(losses)}

    def _left_out(
        self, mean: Tensor, axes: Tensor, gains: Tensor, aims: Tensor, counts: Tensor
    ) -> Iterator[Tensor]:
        """Ridge regression gives those outputs in closed form, from each image's leverage."""
        features, labels = self.splits["train"]
        inputs, targets = (features - mean) @ axes, F.one_hot(labels, self.classes)
        for gain in gains:
            errors = targets - inputs @ (gain[:, None] * aims) - counts / counts.sum()
            leverages = inputs.square() @ gain + 1 / counts.sum()
            yield targets - errors / (1 - leverages[:, None]).clamp(min=1e-9)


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


def _shakes(features: Tensor, classes: int, step: int) -> Tensor:
    """Of variance 1, and as good as random to whoever lacks the features. They follow from those
    alone, so it does not matter which site has an image."""
    directions = stream(0, "jitter", step).standard_normal((features.shape[1], classes))
    return 2**0.5 * (features @ torch.from_numpy(directions) * 100).sin()
