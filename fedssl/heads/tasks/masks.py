"""The task of semantic segmentation: predicting a class for each pixel, from a few masks.

The head is linear in each patch's token, of W features. It has a logit for each class in each of
the patch's `CELLS` x `CELLS` cells. `fedssl.heads.mask_rows` makes the rows that it is fitted on.

A *group* is the images of one patient, slide or scene. *Jitter* is the secret noise that a site's
gate (see `fedssl.heads.gate`) adds to the targets.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.evaluation.patches import MIRRORED, WHOLE, ZOOMED, Sampling
from fedssl.heads.class_losses import ABSENT_LOGIT
from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Fitted, Head
from fedssl.heads.leaving_out import left_out_errors
from fedssl.heads.mask_rows import MaskJitter, PatchRows, patch_rows
from fedssl.heads.overlaps import overlap_scores, overlap_sums
from fedssl.heads.patch_moments import PatchMoments, check_token_width, damped_whitening
from fedssl.heads.queries import BadQuery, query
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.tallies import bin_centres, bin_indices, group_sizes
from fedssl.heads.task import Task
from fedssl.models import Encoder
from fedssl.models.classifier import THRESHOLD_OFFSET
from fedssl.models.segmenter import CELLS, Segmenter, pixel_probabilities
from fedssl.options.limits import Range, Share
from fedssl.runtime.progress import progress_bar
from fedssl.storage.scores import Scores

# The blocks whose tokens are concatenated, as shares of the encoder's depth.
DEPTHS = 0.25, 0.5, 0.75, 1.0

# The edges of the bins for the binary logarithm of the share of an image that a class covers.
_LOG_AREA_EDGES = torch.arange(-20, 0.5, 0.5, dtype=torch.float64)
# With more patches than this over all images, each image gives only a sample of its patches.
_MAX_ROWS = 2**17
_MIN_PATCHES_PER_IMAGE = 16
# The covariance and the left-out loss take about this many patches of each group.
_ROWS_PER_GROUP = 256

# These three were chosen on validation images. The damping is a multiple of the tokens' mean
# variance, and one step changes the logits by about the learning rate.
_DAMPING, _LEARNING_RATE, _MOMENTUM = 3.0, 2.0, 0.7
# Behind a gate, longer steps would fit its noise.
_LEARNING_RATE_WITH_JITTER = 0.8
# The weight of a cell's own gradient, in a blend with the mean gradient of its patch's cells.
_OWN_CELL_SHARE = 0.3
# A teacher's logits are multiplied by this. A hard pseudo-label would flip with rounding.
_TEACHER_SHARPNESS = 8.0
# A class keeps to one side if it is on that side in this share of at least this many groups.
_ONE_SIDED_SHARE, _ONE_SIDED_MIN_GROUPS = 0.9, 3


class _GroupSample(NamedTuple):
    """P patches of one group, with one target for each class over the whole patch.

    Attributes:
        tokens: The P x W tokens.
        targets: The P x C shares of each patch's pixels that have each class, with any jitter.
        truths: The same without jitter.
        weights: How much each patch counts.
    """

    tokens: Tensor
    targets: Tensor
    truths: Tensor
    weights: Tensor


class Masks(Task):
    """Predicts a class for each pixel, by logistic regression on the encoder's patch tokens.

    It reads the tokens of several blocks, and has 4 x 4 outputs for each class in each patch. Each
    image is seen whole, and zoomed in a second view.

    Args:
        balance: How far the threshold moves in favour of small objects. A class's pixels are
            weighted by its share of all pixels to the power of minus this, so with 1 all classes
            weigh the same.
        steps: How many sums of gradients the sites send.
        mirror: Whether the second view of each image is mirrored. By default it is, unless a class
            keeps to one side, as a left lung does.
    """

    reads = "patches"
    headline = "iou"
    data_options = {"masks": True}  # noqa: RUF012
    # K counts the rows of a head.
    arguments = {  # noqa: RUF012
        "weight": "KW",
        "bias": "K",
        THRESHOLD_OFFSET: "K",
        "shift": "K",
        "teacher_weight": "KW",
        "teacher_bias": "K",
        "extents": "C",
        "class_weights": "C",
        "view": "",
        "patches": "",
        "mean": "W",
        "whitening": "WW",
    }

    def __init__(
        self,
        balance: Share[float] = 0.6,
        steps: Annotated[int, Range(at_least=1, at_most=1000)] = 20,
        mirror: bool | None = None,
    ) -> None:
        self.balance, self.steps, self.mirror = balance, steps, mirror

    def check(self) -> None:
        if not self.outputs.has_masks:
            raise UsageError("--task masks needs masks: drop it, or --data.masks false")

    # At the server.

    def fit(self, ask: Ask) -> Fitted | None:
        """Returns the segmentation head, or None if too few classes have labelled pixels."""
        sizes, coverage = ask("sizes", {}), ask("coverage", {})
        total_areas = coverage["areas"] @ 2 ** bin_centres(_LOG_AREA_EDGES)
        shares = total_areas / sizes["train/groups"]  # each class's share of all pixels
        if (shares > 0).sum() < self.settings.min_classes:
            return None

        # The jitter's blocks are as large as a class is where it is present. The background of a
        # small object gives that object away, so its blocks are only as large as its hole.
        mean_areas = total_areas / coverage["areas"].sum(dim=1)
        extents = torch.minimum(mean_areas, 1 - shares / shares.sum())
        args = {
            "extents": extents.nan_to_num(0),
            "patches": _patches_per_image(sizes["train/images"]),
            "view": torch.tensor(MIRRORED if self._may_mirror(coverage["sides"]) else ZOOMED),
        }
        sums = ask("patch_moments", args)
        mean, whitening = damped_whitening(sums, _DAMPING)
        head = self._descend(ask, args, mean, whitening, shares)
        if self.settings.self_training and sizes["unlabelled/images"]:
            head = self._descend(
                _with_pseudo_labels(ask, head, sizes), args, mean, whitening, shares
            )

        loss = _left_out_loss(ask, args, sums, mean, whitening, has_labels=shares > 0)
        is_background = shares > shares.sum() / 2
        return Fitted(head, loss, extras={"is_background": is_background.double()})

    def scores(self, sums: Sums, fitted: Fitted) -> Scores:
        """Returns the overlap of predicted and true masks (IoU, Dice), from the sites' sums."""
        return overlap_scores(sums, self.outputs.names, fitted.extras["is_background"])

    def module(self, encoder: Encoder, fitted: Fitted) -> Segmenter:
        tensors = fitted.decision_tensors | {"depths": torch.tensor(DEPTHS)}
        return Segmenter(encoder, tensors, self.outputs.names)

    def _may_mirror(self, sides: Tensor) -> bool:
        """Returns whether to mirror the second view, given the C x 3 `sides` of `coverage`."""
        if self.mirror is not None:
            return self.mirror
        sides = sides.round()
        groups, on_usual_side = sides.sum(dim=1), sides[:, :2].amax(dim=1)
        is_one_sided = (groups >= _ONE_SIDED_MIN_GROUPS) & (
            on_usual_side >= _ONE_SIDED_SHARE * groups
        )
        return not is_one_sided.any()

    def _descend(
        self, ask: Ask, args: Sums, mean: Tensor, whitening: Tensor, shares: Tensor
    ) -> Head:
        """Fits the head on whitened tokens, by Nesterov's momentum with a linearly falling rate.

        Each class's gradient is scaled to unit length, so a rare class learns as fast as any. There
        is no line search, which the gate's jitter would mislead.

        Args:
            ask: Sends a query to all sites.
            args: The arguments that say which patches the sites read.
            mean: The tokens' mean, of length W.
            whitening: The W x W matrix that whitens the centred tokens.
            shares: Each class's share of all pixels.
        """
        has_labels = shares > 0
        class_weights = shares.pow(-self.balance).where(has_labels, 0)
        class_weights /= class_weights @ shares
        args = args | {"class_weights": class_weights}
        # It is classes x cells x (W + 1). The last entry is the bias, which starts at the prior.
        solution = mean.new_zeros(len(shares), CELLS**2, len(mean) + 1)
        solution[..., -1] = (class_weights * shares).log().where(has_labels, ABSENT_LOGIT)[:, None]
        velocity = torch.zeros_like(solution)
        rate = _LEARNING_RATE_WITH_JITTER if self.settings.is_gated else _LEARNING_RATE

        def current_head() -> Head:
            weight = solution[..., :-1].flatten(0, 1) @ whitening.T
            return Head(weight, solution[..., -1].flatten() - weight @ mean)

        for step in range(self.steps):
            sums = ask("gradient", args | current_head()._asdict() | {"step": torch.tensor(step)})
            weight_gradient = (sums["weight"] - sums["bias"].outer(mean)) @ whitening
            gradient = torch.cat([weight_gradient, sums["bias"][:, None]], dim=1).view_as(solution)
            gradient = gradient.mean(dim=1, keepdim=True).lerp(gradient, _OWN_CELL_SHARE)
            norms = gradient.square().sum(dim=2).mean(dim=1).sqrt().clamp(min=1e-9)
            gradient *= (has_labels / norms)[:, None, None]
            velocity = gradient.lerp(velocity, _MOMENTUM)
            solution -= gradient.lerp(velocity, _MOMENTUM) * rate * (1 - step / self.steps)
        return current_head()

    # At a site.

    @query()
    def coverage(self, examples: Examples, args: Sums) -> Sums:
        """Returns how large each class is in the images that have it, and where it lies.

        `areas` is C x bins: for each class, a histogram of log2 of the share of an image that it
        covers. `sides` is C x 3: the numbers of groups in which the class lies on the left, on the
        right, or in the middle.
        """
        assert examples.masks
        classes = len(self.outputs.names)
        group_of_row = examples.groups.unique(return_inverse=True)[1]
        histogram = torch.zeros(classes, len(_LOG_AREA_EDGES) - 1, dtype=torch.float64)
        halves_by_group = torch.zeros(len(group_of_row), classes, 2, dtype=torch.float64)
        for row, index in enumerate(examples.indices.tolist()):
            mask = examples.masks.classes(index) + 1  # so that unlabelled pixels are 0
            counts = [
                half.flatten().bincount(minlength=classes + 1) for half in mask.chunk(2, dim=1)
            ]
            halves = torch.stack(counts, dim=1)[1:].double() / mask.numel()
            halves_by_group[group_of_row[row]] += halves
            areas = halves.sum(dim=1)
            bins = bin_indices(areas.log2(), _LOG_AREA_EDGES)
            histogram[range(classes), bins] += examples.weights[row] * (areas > 0)
        on_one_side = (halves_by_group > 3 * halves_by_group.flip(2)).sum(dim=0)
        in_middle = (halves_by_group.sum(dim=2) > 0).sum(dim=0) - on_one_side.sum(dim=1)
        sides = torch.cat([on_one_side, in_middle[:, None]], dim=1)
        return {"areas": histogram, "sides": sides.double()}

    @query()
    def patch_moments(self, examples: Examples, args: Sums) -> Sums:
        """Returns the sums for a ridge regression on a sample of each group's patches."""
        assert examples.patches
        moments = PatchMoments(examples.patches.shape(DEPTHS)[1], len(self.outputs.names))
        for sample in self._group_samples(examples, args):
            moments.add(sample.tokens, sample.weights, sample.targets)
        return moments.sums

    @query()
    def left_out(self, examples: Examples, args: Sums) -> Sums:
        """Returns each class's left-out squared `errors`, and its share of `pixels`.

        The errors are those of the ridge regression that `_left_out_loss` sends, with each group
        left out in turn. Both are weighted sums over the patches.
        """
        check_token_width(examples, DEPTHS, args, len(self.outputs.names))
        errors, pixels = torch.zeros(2, len(self.outputs.names), dtype=torch.float64)
        mean, whitening, weight = (args[name].float() for name in ("mean", "whitening", "weight"))
        for tokens, targets, truths, weights in self._group_samples(examples, args):
            factors = F.pad((tokens - mean) @ whitening, (0, 1), value=1) / args["mass"].sqrt()
            residuals = targets - F.linear(tokens - mean, weight, args["bias"].float())
            one_group = torch.zeros(len(tokens), dtype=torch.int64)
            outputs = targets - left_out_errors(residuals, factors, weights, one_group)
            # The second term is the variance among a patch's pixels, which makes this their error.
            errors += weights @ ((outputs - truths).square() + truths * (1 - truths))
            pixels += weights @ truths
        return {"errors": errors, "pixels": pixels}

    @query()
    def gradient(self, examples: Examples, args: Sums) -> Sums:
        """Returns the gradient of the class-weighted cross-entropy, as `weight` and `bias`."""
        rows = patch_rows(examples, self._samplings(examples, args), len(self.outputs.names))
        return self._gradient(examples, args, rows)

    @query("unlabelled")
    def guessed_gradient(self, examples: Examples, args: Sums) -> Sums:
        """Returns the same sums as `gradient` for images without a mask, from pseudo-labels.

        Those are the sharpened probabilities of the head in `teacher_weight` and `teacher_bias`.
        """
        teacher = {name: args[f"teacher_{name}"].float() for name in ("weight", "bias")}
        check_token_width(examples, DEPTHS, teacher, len(self.outputs.names) * CELLS**2)

        def pseudo_label(rows: PatchRows) -> PatchRows:
            logits = F.linear(rows.tokens, **teacher).view_as(rows.targets)
            return rows._replace(targets=(_TEACHER_SHARPNESS * logits).softmax(dim=1))

        rows = patch_rows(examples, self._samplings(examples, args)[:1], len(self.outputs.names))
        return self._gradient(examples, args, map(pseudo_label, rows))

    @query("val", "test")
    def held_out_tallies(self, examples: Examples, args: Sums) -> Sums:
        """Returns the `overlap_sums` of the predicted masks with the true ones, over all pixels."""
        assert examples.patches
        assert examples.masks
        classes = len(self.outputs.names)
        check_token_width(examples, DEPTHS, args, classes * CELLS**2)
        weight, bias = args["weight"].float(), args["bias"].float()
        confusions = torch.zeros(len(examples.indices), classes, classes, dtype=torch.float64)
        with progress_bar("Scoring masks", len(confusions), "images") as bar:
            for row, index in enumerate(examples.indices.tolist()):
                logits = F.linear(examples.patches.tokens(index, Sampling(DEPTHS)), weight, bias)
                image, truth = examples.patches.image(index), examples.masks.classes(index)
                predicted = pixel_probabilities(logits[None], image[None])[0].max(dim=0).indices
                counts = (truth * classes + predicted)[truth >= 0].bincount(minlength=classes**2)
                confusions[row] = counts.view(classes, classes) / truth.numel()
                bar.update()
        return overlap_sums(confusions, examples.groups) | group_sizes(examples.groups)

    def _gradient(self, examples: Examples, args: Sums, all_rows: Iterator[PatchRows]) -> Sums:
        check_token_width(examples, DEPTHS, args, len(self.outputs.names) * CELLS**2)
        weight, bias = args["weight"].float(), args["bias"].float()
        class_weights = args["class_weights"].float()
        weight_gradient = torch.zeros_like(weight, dtype=torch.float64)
        bias_gradient = torch.zeros_like(bias, dtype=torch.float64)
        jitter = MaskJitter(examples, args["extents"], int(args["step"]))
        for rows in all_rows:
            logits = F.linear(rows.tokens, weight, bias).view_as(rows.targets)
            targets = jitter.jittered_targets(rows, class_weights, logits)
            errors = (logits.softmax(dim=1) * targets.sum(dim=1, keepdim=True) - targets).flatten(1)
            weight_gradient.add_(errors.T @ rows.tokens, alpha=rows.weight)
            bias_gradient.add_(errors.sum(dim=0), alpha=rows.weight)
        return {"weight": weight_gradient, "bias": bias_gradient}

    def _samplings(self, examples: Examples, args: Sums) -> list[Sampling]:
        """Returns which views of each image to read, within a budget of `args["patches"]`.

        An image gets its second view only if the budget covers all patches of both.
        """
        assert examples.patches
        budget, second_view = int(args["patches"]), int(args["view"])
        if budget < _MIN_PATCHES_PER_IMAGE or second_view not in (ZOOMED, MIRRORED):
            raise BadQuery("its task takes no such sample of the patches")
        patches, _ = examples.patches.shape(DEPTHS)
        if budget < patches:
            return [Sampling(DEPTHS, max_patches=budget)]
        return [Sampling(DEPTHS, view) for view in (WHOLE, second_view)[: budget // patches]]

    def _group_samples(self, examples: Examples, args: Sums) -> Iterator[_GroupSample]:
        """Yields about `_ROWS_PER_GROUP` patches of each group, from the first view."""
        jitter = MaskJitter(examples, args["extents"])
        all_rows = patch_rows(
            examples, self._samplings(examples, args)[:1], len(self.outputs.names)
        )
        for _, of_group in itertools.groupby(all_rows, lambda r: int(examples.groups[r.image])):
            parts = []
            for rows in of_group:
                # A group has 1 / weight patches. An odd stride visits every column of the grid.
                stride = int(1 / rows.weight / _ROWS_PER_GROUP + 0.5) | 1
                tokens = rows.tokens[::stride].clone()
                part = _GroupSample(
                    tokens,
                    targets=jitter.jittered_targets(rows)[::stride].mean(dim=2),
                    truths=rows.targets[::stride].mean(dim=2),
                    weights=torch.full([len(tokens)], rows.weight * len(rows.tokens) / len(tokens)),
                )
                parts.append(part)
            yield _GroupSample(*map(torch.cat, zip(*parts, strict=True)))


def _left_out_loss(
    ask: Ask, args: Sums, sums: Sums, mean: Tensor, whitening: Tensor, has_labels: Tensor
) -> float:
    """Returns the classes' mean share of variance that a ridge regression leaves unexplained.

    Each group is left out in turn. The logistic head has no closed form for that, so this loss
    stands in for it when encoders are compared.

    Args:
        ask: Sends a query to all sites.
        args: The arguments that `sums` were asked with.
        sums: The answer to `patch_moments`.
        mean: The tokens' mean.
        whitening: The matrix that whitens them, whose damping is the ridge penalty.
        has_labels: Whether each class has any pixel.
    """
    mass = sums["mass"]
    weight = (sums["sums"] - sums["targets"].outer(mean)) / mass @ whitening @ whitening.T
    ridge = {"weight": weight, "bias": sums["targets"] / mass, "mass": mass}
    left_out = ask("left_out", args | ridge | {"mean": mean, "whitening": whitening})
    pixels = left_out["pixels"]
    losses = left_out["errors"] / (pixels * (1 - pixels / mass))
    return float(losses[has_labels & (pixels > 0)].mean())


def _patches_per_image(images: Tensor) -> Tensor:
    """Returns how many patches to read from each image, given the number of images.

    It is a power of two, so that a few more images seldom outdate the cached samples.
    """
    return torch.tensor(max(2 ** math.floor(math.log2(_MAX_ROWS / images)), _MIN_PATCHES_PER_IMAGE))


def _with_pseudo_labels(ask: Ask, teacher: Head, sizes: Sums) -> Ask:
    """Returns an `ask` for gradients that adds the gradient on the teacher's pseudo-labels.

    All unlabelled images together weigh as much as all labelled ones.
    """
    teacher_args = {
        "teacher_weight": teacher.weight,
        "teacher_bias": teacher.bias,
        "patches": _patches_per_image(sizes["unlabelled/images"]),
    }
    weight = sizes["train/groups"] / sizes["unlabelled/groups"]

    def ask_both(name: str, args: Sums) -> Sums:
        unlabelled = ask("guessed_gradient", args | teacher_args)
        return {
            key: labelled + weight * unlabelled[key] for key, labelled in ask(name, args).items()
        }

    return ask_both
