"""Defects, from good images alone."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.data.sources.pairing import GOOD_AND_DEFECT
from fedssl.errors import UsageError
from fedssl.evaluation.patches import Sampling
from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Fitted, Head
from fedssl.heads.gate.rules import MIN_GROUPS
from fedssl.heads.patch_moments import PatchMoments, covariance_of
from fedssl.heads.queries import BadQuery, check_arguments, query
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.tallies import auroc, binned, by_truth, edge_below
from fedssl.heads.task import Task
from fedssl.models import Encoder
from fedssl.models.detector import Detector, image_score, memberships, squared_distances, whitened
from fedssl.options.limits import Range
from fedssl.runtime.progress import progress_bar
from fedssl.storage.scores import Scores

# The edges of the bins for the logarithm of a score. The middle one is the threshold's.
_EDGES = torch.arange(-2000, 2001, dtype=torch.float64) / 400
_DAMPING = 0.03  # in mean variances of a feature
_FITTING_SHARPNESS = 4.0  # for each standard deviation along an axis
_MOST_SPLITS = 5
# A covariance keeps one direction for so many patches, and so never gives away their span.
_PATCHES_A_DIRECTION = 4
_FEWEST_DEFECTS = 5


class Defects(Task):
    """A mixture of Gaussians over the patches of good images, each with a covariance of its own.

    The components are the two sides of each of the tokens' main axes. That takes no rounds of
    reassigning patches, whose differences would give single patches away.

    Args:
        false_alarms: The share of good images that may be called defects.
        splits: The most axes, each of which doubles the components. With 0 it is one Gaussian.
        depths: Which of the encoder's blocks give the tokens, as shares of its depth.
    """

    reads, headline = "patches", "auroc"
    column_for_sites = "called_defect"
    data_options = {"good": "good", "classes": GOOD_AND_DEFECT, "masks": False}  # noqa: RUF012
    may_fit_val, groups_for_own_head = False, 20
    arguments = {"weight": "KW", "bias": "K", "lean": "K", "shift": "K", "masses": "M"}  # noqa: RUF012

    def __init__(
        self,
        false_alarms: Annotated[float, Range(above=0, below=1)] = 0.05,
        splits: Annotated[int, Range(at_least=0, at_most=_MOST_SPLITS)] = 3,
        depths: tuple[float, ...] = (0.75,),
    ) -> None:
        if not depths or not all(0 < depth <= 1 for depth in depths):
            raise UsageError(f"--task.depths takes shares up to 1, as in [0.5, 0.75], not {depths}")
        self.false_alarms, self.splits = false_alarms, splits
        # As the classifier's file will hold them.
        self.depths = tuple(torch.tensor(depths, dtype=torch.float32).tolist())

    def check(self) -> None:
        if not self.outputs.has_good_class:
            raise UsageError("--task defects needs the class of good images: give --data.good")

    # At the server.

    def fit(self, ask: Ask) -> Fitted | None:
        sizes, sums = ask("sizes", {}), ask("mixture_moments", {})
        if sums["mass"].sum() < 1.5:  # no group could be left out
            return None
        axes = self._axes(ask, sums)
        if len(axes.bias):
            sums = ask("mixture_moments", axes._asdict())
        parts = [*(_gaussian(sums, k) for k in range(len(sums["mass"]))), axes]
        head = Head(*map(torch.cat, zip(*parts, strict=True)))
        counts = ask("left_out", head._asdict() | {"masses": sums["mass"]})["bins"]
        threshold = -edge_below(counts.flip(0), -_EDGES.flip(0), 1 - self.false_alarms)
        if sizes["val/groups"]:
            defects = ask("validation", head._asdict())["scores"][0, 1]
            threshold = self._with_defects(threshold, defects)
        scale = torch.ones_like(head.bias)
        scale[: len(scale) - len(axes.bias)] = math.exp(-threshold)
        return Fitted(Head(head.weight * scale[:, None], head.bias * scale))

    def scores(self, sums: Sums, fitted: Fitted) -> Scores:
        (tally,) = sums["scores"].round()
        images = tally.sum(dim=1)
        called = (tally[:, len(_EDGES) // 2 :].sum(dim=1) / images).tolist()
        overall = {"auroc": auroc(tally), "false_alarm_rate": called[0], "recall": called[1]}
        columns = {"images": images.tolist(), "called_defect": called}
        return Scores(self.outputs.names, columns, overall)

    def module(self, encoder: Encoder, fitted: Fitted) -> Detector:
        tensors = fitted.decision_tensors | {"depths": torch.tensor(self.depths)}
        return Detector(encoder, tensors, self.outputs.names)

    def _axes(self, ask: Ask, sums: Sums) -> Head:
        """Returns as many main axes as leave every component the weight of ten groups or more."""
        mean, covariance = covariance_of({name: each[0] for name, each in sums.items()}, _DAMPING)
        variances, directions = torch.linalg.eigh(covariance)
        weight = (directions / variances.sqrt()).T.flip(0)[: min(self.splits, len(mean) - 1)]
        weight = weight * weight.gather(1, weight.abs().argmax(dim=1, keepdim=True)).sign()
        found = ask("occupancy", {"weight": weight, "bias": -weight @ mean}) if len(weight) else {}
        count = 0
        for splits in range(1, len(weight) + 1):
            groups = found[f"masses{splits}"].square() / found[f"squares{splits}"]
            count += bool(count == splits - 1 and (groups >= MIN_GROUPS).all())
        return Head(weight[:count], -weight[:count] @ mean)

    def _with_defects(self, threshold: float, defects: Tensor) -> float:
        """Lowers the threshold until the wanted share of the known defects is found. If all of them
        lie above it, it moves halfway to the weakest, which spares false alarms."""
        if self.settings.sensitivity and defects.sum() > 0.5:
            return min(threshold, edge_below(defects.round(), _EDGES, self.settings.sensitivity))
        if defects.sum().round() < _FEWEST_DEFECTS:
            return threshold
        return max(threshold, (threshold + edge_below(defects.round(), _EDGES, 1)) / 2)

    # At a site.

    def tally(self, outputs: Tensor, truths: Tensor, given: Sums) -> Sums:
        return {"scores": by_truth(outputs.log(), truths[:, 1:], edges=_EDGES)}

    @query()
    def mixture_moments(self, examples: Examples, given: Sums) -> Sums:
        """Returns each component's moments. Without axes, there is one."""
        width, axes = self._checked(examples, given, has_components=False)
        moments, patches = [PatchMoments(width) for _ in range(2 ** len(axes.bias))], 0
        for row, tokens in self._each(examples):
            shares = self._shares(examples, row, F.linear(tokens, *axes))
            for own, weights in zip(moments, shares.T, strict=True):
                own.add(tokens, weights)
            patches += len(tokens)
        sums = {name: torch.stack([own.sums[name] for own in moments]) for name in moments[0].sums}
        return sums | {"patches": torch.full_like(sums["mass"], patches)}

    @query()
    def occupancy(self, examples: Examples, given: Sums) -> Sums:
        """Returns, for each number of axes, the sums of the groups' weights in each component, and
        of their squares."""
        _, axes = self._checked(examples, given, has_components=False)
        members = examples.groups.unique(return_inverse=True)[1]
        masses = torch.zeros(len(members), 2 ** len(axes.bias), dtype=torch.float64)
        for row, tokens in self._each(examples):
            masses[members[row]] += self._shares(examples, row, F.linear(tokens, *axes)).sum(dim=0)
        sums: Sums = {}
        for splits in range(len(axes.bias), 0, -1):
            sums |= {f"masses{splits}": masses.sum(0), f"squares{splits}": masses.square().sum(0)}
            masses = masses.unflatten(1, (2, -1)).sum(dim=1)
        return sums

    @query()
    def left_out(self, examples: Examples, given: Sums) -> Sums:
        """Returns a histogram of the good images' scores, each under the Gaussians that lack its
        group. A group is gone through twice, so memory does not grow with its size."""
        width, head = self._checked(examples, given)
        scores, masses = torch.ones_like(examples.weights), given["masses"].float()
        rows = (row for row, _ in self._each(examples))
        for _, of_group in itertools.groupby(rows, lambda row: int(examples.groups[row])):
            own, rest = list(of_group), masses.clone()
            total, gram = torch.zeros(len(masses), width), masses[:, None, None] * torch.eye(width)
            for row in own:
                offsets, places = whitened(self._tokens(examples, row), *head)
                shares, offsets = self._shares(examples, row, places).T, offsets.transpose(0, 1)
                weighted = offsets * shares[..., None]
                rest, total = rest - shares.sum(dim=1), total - weighted.sum(dim=1)
                gram.baddbmm_(weighted.mT, offsets, alpha=-1)
            means = (total / rest[:, None])[:, None]
            roots = torch.linalg.cholesky(gram / rest[:, None, None] - means.mT @ means, upper=True)
            for row in own:
                offsets, places = whitened(self._tokens(examples, row), *head)
                offsets = offsets.transpose(0, 1) - means
                solved = torch.linalg.solve_triangular(roots, offsets, upper=True, left=False)
                scores[row] = image_score((solved.square().sum(2).T * memberships(places)).sum(1))
        scores, examples = _of_whole_images(scores, examples)
        weights = examples.weights * examples.truths[:, 0]
        return {"bins": binned(scores.log(), _EDGES).bincount(weights, len(_EDGES) - 1).double()}

    @query("val")
    def validation(self, examples: Examples, given: Sums) -> Sums:
        return self.held_out_tallies(examples, given)

    @query("val", "test")
    def held_out_tallies(self, examples: Examples, given: Sums) -> Sums:
        _, head = self._checked(examples, given)
        scores = torch.ones_like(examples.weights)
        for row, tokens in self._each(examples):
            scores[row] = image_score(squared_distances(tokens, *head))
        scores, examples = _of_whole_images(scores, examples)
        return self.tallied(scores[:, None], examples, given)

    def _checked(
        self, examples: Examples, given: Sums, has_components: bool = True
    ) -> tuple[int, Head]:
        """Returns the tokens' width and the given head in float32, or refuses its shape."""
        assert examples.patches
        width = examples.patches.count(self.depths)[1]
        head = Head(given.get("weight", torch.zeros(0, width)), given.get("bias", torch.zeros(0)))
        splits = len(head.bias) % width
        sizes = {"K": has_components * 2**splits * width + splits, "W": width, "M": 2**splits}
        if splits > self.splits:
            raise BadQuery("its task takes no such number of components")
        check_arguments(given, self.allowed_arguments(), sizes)
        return width, Head(head.weight.float(), head.bias.float())

    def _shares(self, examples: Examples, row: int, places: Tensor) -> Tensor:
        """Returns patches x components weights. An image that was corrected to a defect has 0."""
        weight = float(examples.weights[row] * examples.truths[row, 0]) / len(places)
        return memberships(places, _FITTING_SHARPNESS) * weight

    def _tokens(self, examples: Examples, row: int) -> Tensor:
        assert examples.patches
        return examples.patches.tokens(int(examples.images[row]), Sampling(self.depths))

    def _each(self, examples: Examples) -> Iterator[tuple[int, Tensor]]:
        with progress_bar("Reading patches", len(examples.images), "images") as bar:
            for row in range(len(examples.images)):
                yield row, self._tokens(examples, row)
                bar.update()


def _of_whole_images(scores: Tensor, examples: Examples) -> tuple[Tensor, Examples]:
    """Returns a row for each file, with its highest score, as most tiles of a defect are good."""
    assert examples.patches
    wholes = examples.patches.wholes(examples.images)
    highest = torch.zeros_like(scores).scatter_reduce(0, wholes, scores, "amax")[wholes]
    weights = torch.zeros_like(scores).index_add(0, wholes, examples.weights)[wholes]
    rows = torch.arange(len(wholes))
    is_first = rows == rows.scatter_reduce(0, wholes, rows, "amin", include_self=False)[wholes]
    return highest[is_first], examples._replace(weights=weights).where(is_first)


def _gaussian(sums: Sums, component: int) -> Head:
    """Returns the map that whitens tokens by one component's damped covariance."""
    own = {name: each[component] for name, each in sums.items()}
    mean, covariance = covariance_of(own, _DAMPING)
    variances, directions = torch.linalg.eigh(covariance)
    dropped = max(len(mean) - int(own["patches"].round()) // _PATCHES_A_DIRECTION - 1, 0)
    weight = directions * variances.clamp(min=variances[dropped]).rsqrt() @ directions.T
    return Head(weight, -weight @ mean)
