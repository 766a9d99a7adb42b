"""Fits a head with differential privacy for each group, by DP-FC (arXiv 2211.13403).

The features' covariance is released once, and then preconditions a few steps of gradient descent. A
group, such as a patient, changes each sum by a vector of length 1 at most. Gaussian mechanisms
compose exactly into one, so each query gets a share of that one's 1 / sigma^2.

`fit_privately` runs at the server, and `PrivateSite` at each site. There are four queries:

- `centre` sums the features, and counts the groups and labels.
- `covariance` sums the outer products of the centred features, each scaled to unit length.
- `gradient` sums the clipped gradients, once for each step.
- `fit` gives the histograms for calibration, thresholds and the test for unfamiliar images.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.exchange.privacy.account import secret_stream
from fedssl.exchange.privacy.gaussian import exact_gaussian_sigma
from fedssl.heads.examples import Examples
from fedssl.heads.familiarity import distance_threshold
from fedssl.heads.fitted import Fitted, Head
from fedssl.heads.queries import BadQuery, check_arguments
from fedssl.heads.settings import Settings
from fedssl.heads.site import HeadSite
from fedssl.heads.sums import Ask, Sums, add_up
from fedssl.heads.tallies import (
    bin_indices,
    class_log_odds,
    conformal_threshold,
    histogram_by_truth,
    one_hot,
    platt_scaling,
)
from fedssl.heads.tasks.classes import sensitivity_offset
from fedssl.models.classifier import THRESHOLD_OFFSET

_STEPS = 10
# The share of the privacy budget that each query spends, each time that it is asked.
SHARES = {"centre": 0.05, "covariance": 0.24, "gradient": 0.65 / _STEPS, "fit": 0.06}
# How often each query may be asked.
REPEATS = dict.fromkeys(SHARES, 1) | {"gradient": _STEPS}

# The shape of each tensor that a site accepts. D counts features and C outputs, and E is D + 1.
_ARGUMENTS = {"centre": "D", "whitening": "DD", "solution": "EC", "weight": "CD", "bias": "C"}
_LARGEST_ARGUMENT = 1e20

_LEARNING_RATE, _MOMENTUM = 130, 0.5
# This share of the noise's largest eigenvalue is added to each eigenvalue before whitening.
_DAMPING = 0.5
# An image's gradient is clipped to this length, and then divided by it.
_CLIP_NORM = 0.4
# The constant feature that the bias multiplies. A small one leaves more length for the weights.
_BIAS_INPUT = 0.15

# The grids are coarse, because every bin gets noise.
_LOGIT_SCALES = torch.logspace(-0.7, 1.4, 8, dtype=torch.float64)
_LOG_ODDS_EDGES = torch.linspace(-8, 8, 33, dtype=torch.float64)
_LOG_DISTANCE_EDGES = torch.linspace(-3, 3, 41, dtype=torch.float64)


def noise_std(query: str, settings: Settings) -> float:
    """Returns the standard deviation of the noise on each value of a sum with sensitivity 1."""
    assert settings.epsilon
    return exact_gaussian_sigma(settings.epsilon, settings.delta) / SHARES[query] ** 0.5


@torch.no_grad()
def fit_privately(ask: Ask, settings: Settings, has_findings: bool) -> Fitted:
    """Returns a logistic head from the sites' noised sums. One call spends the whole budget.

    Args:
        ask: Sends a query to every site's `PrivateSite`.
        settings: The budget, and the choices for the thresholds.
        has_findings: Whether the outputs are independent findings rather than classes.
    """
    counts = ask("centre", {})
    mass = counts["mass"].clamp(min=1)
    centre = counts["total"] / mass
    centre *= 0.999 / centre.norm().clamp(min=0.999)  # a mean of unit vectors is shorter than 1

    gram = ask("covariance", {"centre": centre})["gram"]
    whitening = _whitening(gram, mass, noise_std("covariance", settings))
    # The covariance was of unit directions, and this is the centred features' typical length.
    whitening = whitening / (1 - centre @ centre).sqrt()
    space = {"centre": centre, "whitening": whitening}

    outputs = counts["label_counts"].shape[-1]
    solution = velocity = centre.new_zeros(len(centre) + 1, outputs)
    for _ in range(_STEPS):
        gradient = ask("gradient", space | {"solution": solution})["gradient"]
        velocity = _MOMENTUM * velocity + gradient / mass
        solution = solution - _LEARNING_RATE * velocity
    weight = (whitening @ solution[:-1]).T
    head = Head(weight, _BIAS_INPUT * solution[-1] - weight @ centre)

    histograms = ask("fit", space | head._asdict())
    extras = space | {"farthest": distance_threshold(histograms["distances"], _LOG_DISTANCE_EDGES)}
    calibrate = _calibrate_findings if has_findings else _calibrate_classes
    head, offsets = calibrate(head, histograms, counts["label_counts"].clamp(min=1), settings)
    return Fitted(head, extras=extras | offsets)


def _whitening(gram: Tensor, mass: Tensor, noise: float) -> Tensor:
    """Returns a D x D whitening matrix from a noised Gram matrix of unit vectors.

    Only eigenvalues that stand out from the noise are estimated one by one. The matrix is scaled so
    that the whitened vectors have a mean squared length of 1.

    Args:
        gram: The noised D x D sum of outer products.
        mass: The sum of the vectors' weights, which is also the trace without noise.
        noise: The standard deviation of the noise on each entry.
    """
    observed, eigenvectors = torch.linalg.eigh((gram + gram.T) / 2)
    # Noise alone gives eigenvalues up to this edge, and lifts a true one v to v + edge^2 / (4 v).
    edge = noise * (2 * len(observed)) ** 0.5
    stands_out = observed > edge
    eigenvalues = (observed + (observed**2 - edge**2).clamp(min=0).sqrt()) / 2 * stands_out
    mean_of_others = (mass - eigenvalues.sum()).clamp(min=0) / (~stands_out).sum().clamp(min=1)
    eigenvalues = eigenvalues.where(stands_out, mean_of_others)
    damped = eigenvalues + _DAMPING * edge
    return eigenvectors / (damped * (eigenvalues / damped).sum() / mass).sqrt()


def _calibrate_classes(
    head: Head, histograms: Sums, label_counts: Tensor, settings: Settings
) -> tuple[Head, Sums]:
    """Scales the head until its mean confidence equals its accuracy, and balances it if asked.

    It returns that head, and the threshold offset and prior shift for `Fitted.extras`. `histograms`
    is the sum of the sites' `PrivateSite._histograms`, and `label_counts` has each class's count.
    """
    # Overconfidence grows with the scale. Interpolate to where it crosses 0.
    gaps = histograms["overconfidence"].cummax(0).values
    above = int((gaps < 0).sum().clamp(1, len(gaps) - 1))
    fraction = (-gaps[above - 1] / (gaps[above] - gaps[above - 1]).clamp(min=1e-9)).clamp(0, 1)
    scale = float(_LOGIT_SCALES[above - 1].log().lerp(_LOGIT_SCALES[above].log(), fraction).exp())

    balancing = (label_counts.mean() / label_counts).log() * settings.balanced
    total_offset = balancing
    if settings.sensitivity:
        odds = histograms["odds"]
        total_offset = scale * sensitivity_offset(odds, label_counts, settings, _LOG_ODDS_EDGES)
    head = Head(scale * head.weight, scale * head.bias + balancing)
    return head, {THRESHOLD_OFFSET: total_offset - balancing, "shift": -balancing}


def _calibrate_findings(
    head: Head, histograms: Sums, label_counts: Tensor, settings: Settings
) -> tuple[Head, Sums]:
    """Applies Platt scaling to each finding, and returns that head and its threshold offset.

    A finding is a yes-or-no label. It is predicted where its probability reaches its prevalence. If
    the settings fix a sensitivity (recall), the threshold that gives it applies instead.

    `label_counts` is 2 x C, for the images without and with each finding.
    """
    scalings = [platt_scaling(histogram, _LOG_ODDS_EDGES) for histogram in histograms["odds"]]
    slopes, offsets = head.bias.new_tensor(scalings).T
    thresholds = (label_counts[1] / label_counts[0]).log()
    if settings.sensitivity:
        raw_thresholds = [
            conformal_threshold(positives, _LOG_ODDS_EDGES, settings.sensitivity)
            for _, positives in histograms["odds"]
        ]
        thresholds = slopes * slopes.new_tensor(raw_thresholds) + offsets
    head = Head(slopes[:, None] * head.weight, slopes * head.bias + offsets)
    return head, {THRESHOLD_OFFSET: -thresholds}


@dataclass
class PrivateSite:
    """Answers the queries of a private head at a site, and adds its share of the noise to each.

    Attributes:
        site: The site whose labelled images are summed.
        min_sites: The smallest number of sites whose sum the server can see. Secure aggregation
            enforces it, and without that it is 1.
        clients: How many clients this object answers for at once, as in a simulation.
    """

    site: HeadSite
    min_sites: int = 1
    clients: int = 1

    def answer(self, query: str, args: Sums) -> Sums:
        """Returns the site's sums for this query, with noise."""
        sums, sensitivity = self.exact(query, args)
        # Another site in the sum knows its own noise, so that of the rest must be enough.
        variance_share = self.clients / max(self.min_sites - 1, 1)
        std = sensitivity * noise_std(query, self.site.task.settings) * math.sqrt(variance_share)
        return {name: add_noise(total, std) for name, total in sums.items()}

    def exact(self, query: str, args: Sums) -> tuple[Sums, float]:
        """Returns the sums without noise, and their L2 sensitivity to one group.

        A group moves each tensor by a length of 1 at most, so the sensitivity is the square root of
        the number of tensors.
        """
        if query not in SHARES:
            raise BadQuery(f"a private classifier has no query {query!a}")
        width, outputs = self.site.width, len(self.site.task.outputs.names)
        args = {name: value.double() for name, value in args.items()}
        check_arguments(args, _ARGUMENTS, {"C": outputs, "D": width, "E": width + 1})
        # An overflow at one image would show through any noise.
        if any(value.abs().max() > _LARGEST_ARGUMENT for value in args.values()):
            raise BadQuery("an argument is too large")
        compute = {
            "centre": self._centre,
            "covariance": self._covariance,
            "gradient": self._gradient,
            "fit": self._histograms,
        }[query]
        sums = add_up(compute(examples, args) for examples in self.site.chunks("train", {}))
        return sums, len(sums) ** 0.5

    @property
    def _has_findings(self) -> bool:
        return bool(self.site.task.outputs.targets)

    def _centre(self, examples: Examples, args: Sums) -> Sums:
        """Returns the total weight `mass`, the features' weighted `total`, and `label_counts`."""
        labels, weights = examples.truths, examples.weights
        if self._has_findings:  # N x 2 x C for absent and present, scaled to unit length
            labels = (
                torch.stack([labels == 0, labels == 1], dim=1).double() / labels.shape[1] ** 0.5
            )
        return {
            "mass": weights.sum(),
            "total": weights @ examples.features,
            "label_counts": torch.tensordot(weights, labels, dims=1),
        }

    def _covariance(self, examples: Examples, args: Sums) -> Sums:
        """Returns the D x D `gram` matrix of the centred features, each scaled to unit length."""
        directions = F.normalize(examples.features - args["centre"])
        return {"gram": directions.T @ (directions * examples.weights[:, None])}

    def _gradient(self, examples: Examples, args: Sums) -> Sums:
        """Returns the (D + 1) x C sum of the images' clipped gradients of the cross-entropy."""
        inputs = F.pad(_whiten(examples, args), (0, 1), value=_BIAS_INPUT)
        logits = inputs @ args["solution"]
        probabilities = logits.sigmoid() if self._has_findings else logits.softmax(1)
        errors = (probabilities - examples.truths).nan_to_num()
        norms = (errors.norm(dim=1) * inputs.norm(dim=1)).clamp(min=_CLIP_NORM)
        return {"gradient": inputs.T @ (errors * (examples.weights / norms)[:, None])}

    def _histograms(self, examples: Examples, args: Sums) -> Sums:
        """Returns the sums from which the server calibrates the head and sets its thresholds.

        `distances` is a histogram of the log squared distances from the centre. For classes,
        `overconfidence` sums the confidence less the accuracy at each of `_LOGIT_SCALES`. For
        findings or a fixed sensitivity, `odds` has the histograms of the log-odds.
        """
        truths, weights = examples.truths, examples.weights
        logits = F.linear(examples.features, args["weight"], args["bias"])
        bins = bin_indices(_whiten(examples, args).square().sum(1).log(), _LOG_DISTANCE_EDGES)
        sums = {"distances": weights @ one_hot(bins, len(_LOG_DISTANCE_EDGES) - 1)}
        if not self._has_findings:
            is_right = truths.gather(1, logits.argmax(1, keepdim=True))[:, 0]
            confidences = (logits * _LOGIT_SCALES[:, None, None]).softmax(2).amax(2)
            sums["overconfidence"] = (confidences - is_right) @ weights / len(_LOGIT_SCALES) ** 0.5
        if self._has_findings or self.site.task.settings.sensitivity:
            log_odds = logits if self._has_findings else class_log_odds(logits)
            cell_weights = weights[:, None].expand_as(log_odds) / logits.shape[1] ** 0.5
            sums["odds"] = histogram_by_truth(log_odds, truths, cell_weights, _LOG_ODDS_EDGES)
        return sums


def add_noise(exact: Tensor, std: float) -> Tensor:
    """Returns the values with Gaussian noise, rounded so that their last bits reveal nothing.

    Floating-point noise can take only some values, so the last bits of a noised sum can tell which
    exact value was beneath (Mironov, 2012). Rounding to about a thousandth of `std` removes those
    bits, and as post-processing it costs no privacy.
    """
    draws = secret_stream().standard_normal((4, *exact.shape)).sum(axis=0) / 2
    step = 2.0 ** math.floor(math.log2(std) - 10)
    return ((exact + std * torch.as_tensor(draws)) / step).round() * step


def _whiten(examples: Examples, args: Sums) -> Tensor:
    return (examples.features - args["centre"]) @ args["whitening"]
