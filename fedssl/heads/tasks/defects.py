"""The task of finding defects, from good images alone.

`fedssl.models.detector` describes the model, and how its Gaussians are laid out in one linear head.
A *token* is the encoder's W features of one patch. The *axes* are the tokens' leading principal
directions. Each of the M *components* is a Gaussian for the patches on one side of every axis. A
*group* is the images of one patient, slide or scene, and counts with a weight of 1.
"""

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
from fedssl.heads.patch_moments import PatchMoments, damped_covariance
from fedssl.heads.queries import BadQuery, check_arguments, query
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.tallies import auroc, bin_indices, conformal_threshold, histogram_by_truth
from fedssl.heads.task import Task
from fedssl.models import Encoder
from fedssl.models.classifier import THRESHOLD_OFFSET
from fedssl.models.detector import Detector, image_score, memberships, squared_distances, whiten
from fedssl.options.limits import Range
from fedssl.runtime.progress import progress_bar
from fedssl.storage.scores import Scores

# The edges of the bins for the logarithm of an image's score. The middle one, 0, is the threshold
# of a fitted head.
_LOG_SCORE_EDGES = torch.arange(-2000, 2001, dtype=torch.float64) / 400
# This multiple of the mean variance is added to the diagonal of each covariance.
_DAMPING = 0.03
# While fitting, a patch is shared softly between components. This is the slope of that sigmoid,
# for each standard deviation along an axis.
_FITTING_SHARPNESS = 4.0
_MAX_SPLITS = 5
# A covariance keeps one direction for every so many patches, and so never gives away their span.
_PATCHES_PER_DIRECTION = 4
# Fewer labelled defects than this do not raise the threshold.
_MIN_DEFECTS = 5


class Defects(Task):
    """Finds defects by how far an image's patches lie from those of good images.

    The good patches are modelled by a mixture of Gaussians, each with a covariance of its own. The
    patches are divided among the components by their side of each leading principal axis. Unlike
    EM, that needs no repeated sums, whose differences would give single patches away.

    Args:
        false_alarms: The share of good images that may be called defects.
        splits: The largest number of axes, each of which doubles the components. With 0 there is
            one Gaussian.
        depths: Which of the encoder's blocks give the tokens, as shares of its depth.
    """

    reads = "patches"
    headline = "auroc"
    column_for_sites = "called_defect"
    data_options = {"good": "good", "classes": GOOD_AND_DEFECT, "masks": False}  # noqa: RUF012
    may_fit_val = False
    groups_for_own_head = 20
    # K counts the rows of the head, and M the components.
    arguments = {"weight": "KW", "bias": "K", THRESHOLD_OFFSET: "K", "shift": "K", "masses": "M"}  # noqa: RUF012

    def __init__(
        self,
        false_alarms: Annotated[float, Range(above=0, below=1)] = 0.05,
        splits: Annotated[int, Range(at_least=0, at_most=_MAX_SPLITS)] = 3,
        depths: tuple[float, ...] = (0.75,),
    ) -> None:
        if not depths or not all(0 < depth <= 1 for depth in depths):
            raise UsageError(f"--task.depths takes shares up to 1, as in [0.5, 0.75], not {depths}")
        self.false_alarms, self.splits = false_alarms, splits
        # The classifier's file holds them in float32, and must name the same cached tokens.
        self.depths = tuple(torch.tensor(depths, dtype=torch.float32).tolist())

    def check(self) -> None:
        if not self.outputs.has_good_class:
            raise UsageError("--task defects needs the class of good images: give --data.good")

    # At the server.

    def fit(self, ask: Ask) -> Fitted | None:
        """Returns the detector's head, or None if there are too few groups to leave one out.

        The head whitens the patch tokens, and is scaled so that the threshold is at a score of 1.
        """
        sizes, sums = ask("sizes", {}), ask("mixture_moments", {})
        if sums["mass"].sum() < 1.5:  # no group could be left out
            return None
        axes = self._choose_axes(ask, sums)
        if len(axes.bias):
            sums = ask("mixture_moments", axes._asdict())
        parts = [_whitening(sums, component) for component in range(len(sums["mass"]))] + [axes]
        head = Head(torch.cat([p.weight for p in parts]), torch.cat([p.bias for p in parts]))

        good = ask("left_out", head._asdict() | {"masses": sums["mass"]})["bins"]
        # Negating the scores turns a lower threshold into an upper one.
        passed = 1 - self.false_alarms
        log_threshold = -conformal_threshold(good.flip(0), -_LOG_SCORE_EDGES.flip(0), passed)
        if sizes["val/groups"]:
            _, defects = ask("validation", head._asdict())["scores"][0]
            log_threshold = self._adjust_threshold(log_threshold, defects)

        # Dividing the whitening rows by the threshold puts the threshold at a score of 1.
        scale = torch.ones_like(head.bias)
        scale[: len(scale) - len(axes.bias)] = math.exp(-log_threshold)
        return Fitted(Head(head.weight * scale[:, None], head.bias * scale))

    def scores(self, sums: Sums, fitted: Fitted) -> Scores:
        """Returns the AUROC, false alarm rate and recall, from the sites' histograms of scores."""
        (histogram,) = sums["scores"].round()
        images = histogram.sum(dim=1)
        above_threshold = histogram[:, len(_LOG_SCORE_EDGES) // 2 :].sum(dim=1)
        false_alarm_rate, recall = (above_threshold / images).tolist()
        overall = {
            "auroc": auroc(histogram),
            "false_alarm_rate": false_alarm_rate,
            "recall": recall,
        }
        columns = {"images": images.tolist(), "called_defect": [false_alarm_rate, recall]}
        return Scores(self.outputs.names, columns, overall)

    def module(self, encoder: Encoder, fitted: Fitted) -> Detector:
        tensors = fitted.decision_tensors | {"depths": torch.tensor(self.depths)}
        return Detector(encoder, tensors, self.outputs.names)

    def _choose_axes(self, ask: Ask, sums: Sums) -> Head:
        """Returns the map from a token to its position along each axis, in standard deviations.

        It takes as many leading principal axes as leave every component the weight of ten groups.

        Args:
            ask: Sends a query to all sites.
            sums: The answer to `mixture_moments` without axes, so for a single Gaussian.
        """
        mean, covariance = damped_covariance({name: t[0] for name, t in sums.items()}, _DAMPING)
        variances, directions = torch.linalg.eigh(covariance)
        weight = (directions / variances.sqrt()).T.flip(0)[: min(self.splits, len(mean) - 1)]
        # An eigenvector's sign is arbitrary, so its largest entry is made positive.
        weight = weight * weight.gather(1, weight.abs().argmax(dim=1, keepdim=True)).sign()
        count = 0
        if len(weight):
            occupancy = ask("occupancy", {"weight": weight, "bias": -weight @ mean})
            for splits in range(1, len(weight) + 1):
                effective_groups = (
                    occupancy[f"masses{splits}"].square() / occupancy[f"squares{splits}"]
                )
                if not (effective_groups >= MIN_GROUPS).all():
                    break
                count = splits
        return Head(weight[:count], -weight[:count] @ mean)

    def _adjust_threshold(self, log_threshold: float, defects: Tensor) -> float:
        """Returns the log threshold, adjusted to `defects`, a histogram of defects' log scores.

        With a fixed sensitivity, it is lowered until that share of the defects is found. Otherwise,
        if all of them lie above it, it moves halfway to the weakest, which spares false alarms.
        """
        sensitivity, counts = self.settings.sensitivity, defects.round()
        if sensitivity and defects.sum() > 0.5:
            return min(log_threshold, conformal_threshold(counts, _LOG_SCORE_EDGES, sensitivity))
        if defects.sum().round() < _MIN_DEFECTS:
            return log_threshold
        weakest = conformal_threshold(counts, _LOG_SCORE_EDGES, 1)
        return max(log_threshold, (log_threshold + weakest) / 2)

    # At a site.

    def tally(self, outputs: Tensor, truths: Tensor, args: Sums) -> Sums:
        """Returns the 1 x 2 x bins histogram of N x 1 scores, for good images and for defects."""
        is_defect = truths[:, 1:]
        return {"scores": histogram_by_truth(outputs.log(), is_defect, edges=_LOG_SCORE_EDGES)}

    @query()
    def mixture_moments(self, examples: Examples, args: Sums) -> Sums:
        """Returns the `PatchMoments` of each component, stacked, and the number of `patches`.

        The `weight` and `bias` in `args` are those of the axes. Without them, there is one
        component.
        """
        width, axes = self._checked_head(examples, args, has_gaussians=False)
        components, patches = [PatchMoments(width) for _ in range(2 ** len(axes.bias))], 0
        for row, tokens in self._tokens_by_row(examples):
            weights = self._patch_weights(examples, row, F.linear(tokens, *axes))
            for moments, component_weights in zip(components, weights.T, strict=True):
                moments.add(tokens, component_weights)
            patches += len(tokens)
        sums = {
            name: torch.stack([c.sums[name] for c in components]) for name in components[0].sums
        }
        return sums | {"patches": torch.full_like(sums["mass"], patches)}

    @query()
    def occupancy(self, examples: Examples, args: Sums) -> Sums:
        """Returns the sums from which each component's effective number of groups follows.

        For the first k of the given axes, `masses{k}` sums the groups' weights in each of the 2^k
        components, and `squares{k}` sums their squares.
        """
        _, axes = self._checked_head(examples, args, has_gaussians=False)
        group_of_row = examples.groups.unique(return_inverse=True)[1]
        masses = torch.zeros(len(group_of_row), 2 ** len(axes.bias), dtype=torch.float64)
        for row, tokens in self._tokens_by_row(examples):
            weights = self._patch_weights(examples, row, F.linear(tokens, *axes))
            masses[group_of_row[row]] += weights.sum(dim=0)
        sums: Sums = {}
        for splits in range(len(axes.bias), 0, -1):
            sums |= {f"masses{splits}": masses.sum(0), f"squares{splits}": masses.square().sum(0)}
            masses = masses.unflatten(1, (2, -1)).sum(dim=1)  # merges the last axis's two sides
        return sums

    @query()
    def left_out(self, examples: Examples, args: Sums) -> Sums:
        """Returns, as `bins`, a histogram of the good images' log anomaly scores.

        Each image is scored by the Gaussians without its own group. `args` has the head's `weight`
        and `bias`, and each component's total weight in `masses`.
        """
        _, head = self._checked_head(examples, args)
        scores, masses = torch.ones_like(examples.weights), args["masses"].float()
        rows = (row for row, _ in self._tokens_by_row(examples))
        for _, of_group in itertools.groupby(rows, lambda row: int(examples.groups[row])):
            group_rows = list(of_group)
            means, roots = self._gaussians_without(examples, group_rows, head, masses)
            # The tokens are read a second time, so that memory does not grow with the group.
            for row in group_rows:
                whitened, positions = whiten(self._tokens(examples, row), *head)
                centred = whitened.transpose(0, 1) - means
                solved = torch.linalg.solve_triangular(roots, centred, upper=True, left=False)
                squares = (solved.square().sum(2).T * memberships(positions)).sum(1)
                scores[row] = image_score(squares)
        scores, examples = _merge_tiles(scores, examples)
        weights = examples.weights * examples.truths[:, 0]
        bins = bin_indices(scores.log(), _LOG_SCORE_EDGES)
        return {"bins": bins.bincount(weights, len(_LOG_SCORE_EDGES) - 1).double()}

    @query("val")
    def validation(self, examples: Examples, args: Sums) -> Sums:
        """Returns the tally of the validation images alone, to adjust the threshold by."""
        return self.held_out_tallies(examples, args)

    @query("val", "test")
    def held_out_tallies(self, examples: Examples, args: Sums) -> Sums:
        _, head = self._checked_head(examples, args)
        scores = torch.ones_like(examples.weights)
        for row, tokens in self._tokens_by_row(examples):
            scores[row] = image_score(squared_distances(tokens, *head))
        scores, examples = _merge_tiles(scores, examples)
        return self.tally_examples(scores[:, None], examples, args)

    def _gaussians_without(
        self, examples: Examples, rows: list[int], head: Head, masses: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns each component's mean and upper Cholesky factor, without these rows.

        They are M x 1 x W and M x W x W, in the space that the head whitens. There each component
        has mean 0 and covariance I, so the rows' part can simply be subtracted.
        """
        width, remaining = head.weight.shape[1], masses.clone()
        total, gram = torch.zeros(len(masses), width), masses[:, None, None] * torch.eye(width)
        for row in rows:
            whitened, positions = whiten(self._tokens(examples, row), *head)
            weights = self._patch_weights(examples, row, positions).T
            whitened = whitened.transpose(0, 1)  # components x patches x W
            weighted = whitened * weights[..., None]
            remaining, total = remaining - weights.sum(dim=1), total - weighted.sum(dim=1)
            gram.baddbmm_(weighted.mT, whitened, alpha=-1)
        means = (total / remaining[:, None])[:, None]
        covariances = gram / remaining[:, None, None] - means.mT @ means
        return means, torch.linalg.cholesky(covariances, upper=True)

    def _checked_head(
        self, examples: Examples, args: Sums, has_gaussians: bool = True
    ) -> tuple[int, Head]:
        """Returns W and the server's head in float32, or raises `BadQuery` if its shape is wrong.

        Args:
            examples: The chunk, whose tokens set W.
            args: The query's arguments.
            has_gaussians: Whether the head has the components' rows, and not only the axes.
        """
        assert examples.patches
        width = examples.patches.shape(self.depths)[1]
        head = Head(args.get("weight", torch.zeros(0, width)), args.get("bias", torch.zeros(0)))
        splits = len(head.bias) % width
        if splits > self.splits:
            raise BadQuery("its task takes no such number of components")
        rows = 2**splits * width + splits if has_gaussians else splits
        check_arguments(args, self.allowed_arguments(), {"K": rows, "W": width, "M": 2**splits})
        return width, Head(head.weight.float(), head.bias.float())

    def _patch_weights(self, examples: Examples, row: int, positions: Tensor) -> Tensor:
        """Returns patches x components: how much each of one image's patches counts in each.

        `positions` is patches x axes, in standard deviations. An image whose label was corrected to
        a defect gets weights of 0.
        """
        is_good = examples.truths[row, 0]
        weight = float(examples.weights[row] * is_good) / len(positions)
        return memberships(positions, _FITTING_SHARPNESS) * weight

    def _tokens(self, examples: Examples, row: int) -> Tensor:
        assert examples.patches
        return examples.patches.tokens(int(examples.indices[row]), Sampling(self.depths))

    def _tokens_by_row(self, examples: Examples) -> Iterator[tuple[int, Tensor]]:
        """Yields each row's number and its patches x W tokens, with a progress bar."""
        with progress_bar("Reading patches", len(examples.indices), "images") as bar:
            for row in range(len(examples.indices)):
                yield row, self._tokens(examples, row)
                bar.update()


def _merge_tiles(scores: Tensor, examples: Examples) -> tuple[Tensor, Examples]:
    """Returns one score and one row for each file, where files were cut into tiles or slices.

    A file gets its highest score, since most tiles of a defective image are good.
    """
    assert examples.patches
    files = examples.patches.source_files(examples.indices)
    highest = torch.zeros_like(scores).scatter_reduce(0, files, scores, "amax")[files]
    weights = torch.zeros_like(scores).index_add(0, files, examples.weights)[files]
    rows = torch.arange(len(files))
    is_first = rows == rows.scatter_reduce(0, files, rows, "amin", include_self=False)[files]
    return highest[is_first], examples._replace(weights=weights).where(is_first)


def _whitening(sums: Sums, component: int) -> Head:
    """Returns the W rows of the head that centre and whiten tokens by one component's Gaussian."""
    component_sums = {name: stacked[component] for name, stacked in sums.items()}
    mean, covariance = damped_covariance(component_sums, _DAMPING)
    variances, directions = torch.linalg.eigh(covariance)  # in ascending order
    kept = int(component_sums["patches"].round()) // _PATCHES_PER_DIRECTION
    floor = variances[max(len(mean) - kept - 1, 0)]
    weight = directions * variances.clamp(min=floor).rsqrt() @ directions.T
    return Head(weight, -weight @ mean)
