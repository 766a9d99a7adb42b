"""A head that is private for each image, or each group: DP-FC of arXiv 2211.13403.

The features' covariance is opened once, and then shapes a few steps of gradient descent. One
group changes each sum by a length of 1 at most. Gaussian sums compose into a single Gaussian
mechanism, whose 1 / sigma^2 they share out.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.exchange.privacy.account import secret_stream
from fedssl.exchange.privacy.gaussian import exact_gaussian_sigma
from fedssl.heads.examples import Examples
from fedssl.heads.familiarity import farthest
from fedssl.heads.fitted import Fitted, Head
from fedssl.heads.queries import BadQuery, check_arguments
from fedssl.heads.settings import Settings
from fedssl.heads.site import HeadSite
from fedssl.heads.sums import Ask, Sums, add_up
from fedssl.heads.tallies import binned, by_truth, class_odds, edge_below, one_hot, platt_scaling
from fedssl.heads.tasks.classes import lean_for

_STEPS = 10
# Each question's share of the budget, every time that it is put.
SHARES = {"centre": 0.05, "covariance": 0.24, "gradient": 0.65 / _STEPS, "fit": 0.06}
# How often each may be put.
REPEATS = dict.fromkeys(SHARES, 1) | {"gradient": _STEPS}
_ARGUMENTS = {"centre": "D", "whitening": "DD", "solution": "EC", "weight": "CD", "bias": "C"}
_LARGEST_ARGUMENT = 1e20
_RATE, _MOMENTUM, _DAMPING, _LEAST_CLIPPED, _CONSTANT = 130, 0.5, 0.5, 0.4, 0.15
_LOGIT_SCALES = torch.logspace(-0.7, 1.4, 8, dtype=torch.float64)
_ODDS = torch.linspace(-8, 8, 33, dtype=torch.float64)
_DISTANCES = torch.linspace(-3, 3, 41, dtype=torch.float64)


def noise_std(question: str, settings: Settings) -> float:
    """Returns the standard deviation of the noise on each value of the question's sum."""
    assert settings.epsilon
    return exact_gaussian_sigma(settings.epsilon, settings.delta) / SHARES[question] ** 0.5


@torch.no_grad()
def fit_privately(ask: Ask, settings: Settings, has_findings: bool) -> Fitted:
    first = ask("centre", {})
    images = first["images"].clamp(min=1)
    centre = first["total"] / images
    centre *= 0.999 / centre.norm().clamp(min=0.999)
    gram = ask("covariance", {"centre": centre})["gram"]
    basis = _basis(gram, images, noise_std("covariance", settings)) / (1 - centre @ centre).sqrt()
    space = {"centre": centre, "whitening": basis}
    solution = velocity = centre.new_zeros(len(centre) + 1, first["marks"].shape[-1])
    for _ in range(_STEPS):
        gradient = ask("gradient", space | {"solution": solution})["gradient"]
        velocity = _MOMENTUM * velocity + gradient / images
        solution = solution - _RATE * velocity
    weight = (basis @ solution[:-1]).T
    head = Head(weight, _CONSTANT * solution[-1] - weight @ centre)
    last, marks = ask("fit", space | head._asdict()), first["marks"].clamp(min=1)
    more = space | {"farthest": farthest(last["distances"], _DISTANCES)}
    finish = _findings if has_findings else _classes
    head, deciding = finish(head, last, marks, settings)
    return Fitted(head, extras=more | deciding)


def _basis(gram: Tensor, images: Tensor, noise: float) -> Tensor:
    """It evens out the directions that stand above the noise, and gives a mean square of 1."""
    seen, axes = torch.linalg.eigh((gram + gram.T) / 2)
    # Noise alone reaches this far, and lifts a true eigenvalue v to v + edge^2 / 4 v.
    edge = noise * (2 * len(seen)) ** 0.5
    spreads = (seen + (seen**2 - edge**2).clamp(min=0).sqrt()) / 2 * (seen > edge)
    rest = (images - spreads.sum()).clamp(min=0) / (seen <= edge).sum().clamp(min=1)
    spreads = spreads.where(seen > edge, rest)
    damped = spreads + _DAMPING * edge
    return axes / (damped * (spreads / damped).sum() / images).sqrt()


def _classes(head: Head, last: Sums, labels: Tensor, settings: Settings) -> tuple[Head, Sums]:
    """Returns the head at the scale at which it is as often right as it is sure."""
    gaps = last["gaps"].cummax(0).values
    above = int((gaps < 0).sum().clamp(1, len(gaps) - 1))
    between = (-gaps[above - 1] / (gaps[above] - gaps[above - 1]).clamp(min=1e-9)).clamp(0, 1)
    scale = float(_LOGIT_SCALES[above - 1].log().lerp(_LOGIT_SCALES[above].log(), between).exp())
    even = (labels.mean() / labels).log() * settings.balanced
    lean = even
    if settings.sensitivity:
        lean = scale * lean_for(last["odds"], labels, settings, _ODDS)
    head = Head(scale * head.weight, scale * head.bias + even)
    return head, {"lean": lean - even, "shift": -even}


def _findings(head: Head, last: Sums, marks: Tensor, settings: Settings) -> tuple[Head, Sums]:
    slopes, offsets = head.bias.new_tensor([platt_scaling(each, _ODDS) for each in last["odds"]]).T
    thresholds = (marks[1] / marks[0]).log()
    if share := settings.sensitivity:
        edges = [edge_below(each[1], _ODDS, share) for each in last["odds"]]
        thresholds = slopes * slopes.new_tensor(edges) + offsets
    return Head(slopes[:, None] * head.weight, slopes * head.bias + offsets), {"lean": -thresholds}


@dataclass
class PrivateSite:
    """A site's half. No answer leaves it without its share of the noise.

    Attributes:
        company: The fewest sites whose sum the server can see, as the masks enforce it.
        members: How many sites it answers for at once.
    """

    site: HeadSite
    company: int = 1
    members: int = 1

    def answer(self, question: str, given: Sums) -> Sums:
        exact, longest = self.exact(question, given)
        # Another site knows its own share of the noise, so the others' shares must be enough.
        share = self.members / max(self.company - 1, 1)
        std = longest * noise_std(question, self.site.task.settings) * math.sqrt(share)
        return {name: noised(total, std) for name, total in exact.items()}

    def exact(self, question: str, given: Sums) -> tuple[Sums, float]:
        """Returns the sums, and the most that one group adds to them as one vector."""
        if question not in SHARES:
            raise BadQuery(f"a private classifier has no question {question!a}")
        width, outputs = self.site.width, len(self.site.task.outputs.names)
        given = {name: value.double() for name, value in given.items()}
        check_arguments(given, _ARGUMENTS, {"C": outputs, "D": width, "E": width + 1})
        # An overflow at one image would show through any noise.
        if any(value.abs().max() > _LARGEST_ARGUMENT for value in given.values()):
            raise BadQuery("an argument is too large")
        answer = getattr(self, f"_{question}")
        sums = add_up(answer(examples, given) for examples in self.site.chunks("train", {}))
        return sums, len(sums) ** 0.5

    @property
    def _has_findings(self) -> bool:
        return bool(self.site.task.outputs.targets)

    def _centre(self, examples: Examples, given: Sums) -> Sums:
        marks, weights = examples.truths, examples.weights
        if self._has_findings:
            marks = torch.stack([marks == 0, marks == 1], dim=1).double() / marks.shape[1] ** 0.5
        sums = {"images": weights.sum(), "total": weights @ examples.features}
        return sums | {"marks": torch.tensordot(weights, marks, dims=1)}

    def _covariance(self, examples: Examples, given: Sums) -> Sums:
        directions = F.normalize(examples.features - given["centre"])
        return {"gram": directions.T @ (directions * examples.weights[:, None])}

    def _gradient(self, examples: Examples, given: Sums) -> Sums:
        inputs = F.pad(_whitened(examples, given), (0, 1), value=_CONSTANT)
        logits = inputs @ given["solution"]
        chances = logits.sigmoid() if self._has_findings else logits.softmax(1)
        errors = (chances - examples.truths).nan_to_num()
        lengths = (errors.norm(dim=1) * inputs.norm(dim=1)).clamp(min=_LEAST_CLIPPED)
        return {"gradient": inputs.T @ (errors * (examples.weights / lengths)[:, None])}

    def _fit(self, examples: Examples, given: Sums) -> Sums:
        """Tells how far the images lie out, and how sure and how right the head is."""
        truths, weights = examples.truths, examples.weights
        logits = F.linear(examples.features, given["weight"], given["bias"])
        distances = binned(_whitened(examples, given).square().sum(1).log(), _DISTANCES)
        sums = {"distances": weights @ one_hot(distances, len(_DISTANCES) - 1)}
        if not self._has_findings:
            is_right = truths.gather(1, logits.argmax(1, keepdim=True))[:, 0]
            gaps = (logits * _LOGIT_SCALES[:, None, None]).softmax(2).amax(2) - is_right
            sums["gaps"] = gaps @ weights / len(_LOGIT_SCALES) ** 0.5
        if self._has_findings or self.site.task.settings.sensitivity:
            odds = logits if self._has_findings else class_odds(logits)
            cells = weights[:, None].expand_as(odds) / logits.shape[1] ** 0.5
            sums["odds"] = by_truth(odds, truths, cells, _ODDS)
        return sums


def noised(exact: Tensor, std: float) -> Tensor:
    """Returns the values with Gaussian noise, on a grid that keeps none of their own last bits.

    Noise in floating point takes only some of the values that the sum could, so the last bits of
    their sum can tell which exact value was beneath (Mironov, 2012). Rounding to a thousandth of
    the noise removes those, and is no more than post-processing.
    """
    draws = secret_stream().standard_normal((4, *exact.shape)).sum(axis=0) / 2
    step = 2.0 ** math.floor(math.log2(std) - 10)
    return ((exact + std * torch.as_tensor(draws)) / step).round() * step


def _whitened(examples: Examples, given: Sums) -> Tensor:
    return (examples.features - given["centre"]) @ given["whitening"]
