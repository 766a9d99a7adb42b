"""A head that is private for each image, or each group: DP-FC of arXiv 2211.13403.

The features' covariance is opened once, and then shapes a few steps of gradient descent. One
group changes each sum by a length of 1 at most. Gaussian sums compose into a single Gaussian
mechanism, whose 1 / sigma^2 they share out.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.classifier.familiarity import farthest
from fedssl.classifier.fitted import Choices, Fitted
from fedssl.classifier.head import lean_for
from fedssl.classifier.ridge import Ask, Head, Sums
from fedssl.classifier.tallies import binned, calibrated, class_odds, edge_below, one_hot
from fedssl.exchange.privacy.account import secret_stream
from fedssl.exchange.steps.noise import normal
from fedssl.federation.privacy import exact_gaussian_sigma

_STEPS = 10
# Each question's share of the budget, every time that it is put.
SHARES = {"centre": 0.05, "covariance": 0.24, "gradient": 0.65 / _STEPS, "fit": 0.06}
_RATE, _MOMENTUM, _DAMPING, _LEAST_CLIPPED, _CONSTANT = 130, 0.5, 0.5, 0.4, 0.15
_SHARPNESSES = torch.logspace(-0.7, 1.4, 8, dtype=torch.float64)
_ODDS = torch.linspace(-8, 8, 33, dtype=torch.float64)
_DISTANCES = torch.linspace(-3, 3, 41, dtype=torch.float64)


def deviation(question: str, choices: Choices) -> float:
    """Of the noise on each value of the question's sum."""
    assert choices.epsilon
    return exact_gaussian_sigma(choices.epsilon, choices.delta) / SHARES[question] ** 0.5


@torch.no_grad()
def fit_privately(ask: Ask, choices: Choices, has_findings: bool) -> Fitted:
    first = ask("centre", {})
    images = first["images"].clamp(min=1)
    centre = first["total"] / images
    centre *= 0.999 / centre.norm().clamp(min=0.999)
    gram = ask("covariance", {"centre": centre})["gram"]
    basis = _basis(gram, images, deviation("covariance", choices)) / (1 - centre @ centre).sqrt()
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
    head, more["lean"] = finish(head, last, marks, choices)
    return Fitted(head, more=more)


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


def _classes(head: Head, last: Sums, labels: Tensor, choices: Choices) -> tuple[Head, Tensor]:
    """With the sharpness at which it is as often right as it is sure."""
    gaps = last["gaps"].cummax(0).values
    above = int((gaps < 0).sum().clamp(1, len(gaps) - 1))
    between = (-gaps[above - 1] / (gaps[above] - gaps[above - 1]).clamp(min=1e-9)).clamp(0, 1)
    sharpness = float(_SHARPNESSES[above - 1].log().lerp(_SHARPNESSES[above].log(), between).exp())
    even = (labels.mean() / labels).log() * choices.balanced
    lean = even
    if choices.sensitivity:
        lean = sharpness * lean_for(last["odds"], labels, choices, _ODDS)
    return Head(sharpness * head.weight, sharpness * head.bias + even), lean - even


def _findings(head: Head, last: Sums, marks: Tensor, choices: Choices) -> tuple[Head, Tensor]:
    slopes, offsets = head.bias.new_tensor([calibrated(each, _ODDS) for each in last["odds"]]).T
    thresholds = (marks[1] / marks[0]).log()
    if share := choices.sensitivity:
        edges = [edge_below(each[1], _ODDS, share) for each in last["odds"]]
        thresholds = slopes * slopes.new_tensor(edges) + offsets
    return Head(slopes[:, None] * head.weight, slopes * head.bias + offsets), -thresholds


class PrivateAnswerer:
    """A site's half. No answer leaves it without its share of the noise.

    Args:
        truths: A label for each image, or a row of findings.
    """

    def __init__(
        self, features: Tensor, truths: Tensor, groups: Tensor, columns: int, choices: Choices
    ) -> None:
        self.features, self.choices = F.normalize(features.cpu().double()), choices
        self.has_findings, truths = truths.ndim == 2, truths.cpu()
        self.truths = truths.double() if self.has_findings else one_hot(truths, columns)
        _, members, sizes = groups.unique(return_inverse=True, return_counts=True)
        self.weights = 1 / sizes[members].double()

    def answer(self, question: str, given: Sums) -> Sums:
        """`given["sharers"]` is how many such answers the sum has at least."""
        noise, secret = deviation(question, self.choices) / given["sharers"].sqrt(), secret_stream()
        exact, longest = self.exact(question, given)
        return {
            name: total + longest * noise * torch.as_tensor(normal(secret, tuple(total.shape)))
            for name, total in exact.items()
        }

    def exact(self, question: str, given: Sums) -> tuple[Sums, float]:
        """The sums, and the most that one group adds to them as one vector."""
        return {name: getattr(self, f"_{name}") for name in SHARES}[question](given)

    def _centre(self, given: Sums) -> tuple[Sums, float]:
        marks = self.truths
        if self.has_findings:
            marks = torch.stack([marks == 0, marks == 1], dim=1).double() / marks.shape[1] ** 0.5
        sums = {"images": self.weights.sum(), "total": self.weights @ self.features}
        return sums | {"marks": torch.tensordot(self.weights, marks, dims=1)}, 3**0.5

    def _covariance(self, given: Sums) -> tuple[Sums, float]:
        directions = F.normalize(self.features - given["centre"])
        return {"gram": directions.T @ (directions * self.weights[:, None])}, 1

    def _gradient(self, given: Sums) -> tuple[Sums, float]:
        inputs = F.pad(self._whitened(given), (0, 1), value=_CONSTANT)
        logits = inputs @ given["solution"]
        chances = logits.sigmoid() if self.has_findings else logits.softmax(1)
        errors = (chances - self.truths).nan_to_num()
        lengths = (errors.norm(dim=1) * inputs.norm(dim=1)).clamp(min=_LEAST_CLIPPED)
        return {"gradient": inputs.T @ (errors * (self.weights / lengths)[:, None])}, 1

    def _fit(self, given: Sums) -> tuple[Sums, float]:
        """How far the images lie out, and how sure and how right the head is."""
        logits, sums = F.linear(self.features, given["weight"], given["bias"]), {}
        distances = binned(self._whitened(given).square().sum(1).log(), _DISTANCES)
        sums["distances"] = self.weights @ one_hot(distances, len(_DISTANCES) - 1)
        if not self.has_findings:
            is_right = self.truths.gather(1, logits.argmax(1, keepdim=True))[:, 0]
            gaps = (logits * _SHARPNESSES[:, None, None]).softmax(2).amax(2) - is_right
            sums["gaps"] = gaps @ self.weights / len(_SHARPNESSES) ** 0.5
        if self.has_findings or self.choices.sensitivity:
            bins = one_hot(binned(logits if self.has_findings else class_odds(logits), _ODDS), 32)
            marks = torch.stack([self.truths == 0, self.truths == 1], dim=2)
            kinds = marks * self.weights[:, None, None]
            sums["odds"] = torch.einsum("nck,ncb->ckb", kinds, bins) / logits.shape[1] ** 0.5
        return sums, len(sums) ** 0.5

    def _whitened(self, given: Sums) -> Tensor:
        return (self.features - given["centre"]) @ given["whitening"]
