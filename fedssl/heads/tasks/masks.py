"""A class for each pixel, from a few outlined images."""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.evaluation.patches import MIRRORED, WHOLE, ZOOMED, Sampling
from fedssl.heads.class_losses import NEVER
from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Fitted, Head
from fedssl.heads.leaving_out import left_out_errors
from fedssl.heads.mask_rows import MaskJitter, Rows, rows_of
from fedssl.heads.overlaps import overlap_scores, overlap_sums
from fedssl.heads.patch_moments import PatchMoments, check_width, whitening_of
from fedssl.heads.queries import BadQuery, query
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.tallies import binned, group_sizes
from fedssl.heads.task import Task
from fedssl.models import Encoder
from fedssl.models.segmenter import CELLS, Segmenter, pixel_probabilities
from fedssl.options.limits import Range, Share
from fedssl.runtime.progress import progress_bar
from fedssl.storage.scores import Scores

DEPTHS = 0.25, 0.5, 0.75, 1.0

# The edges of the bins for the binary logarithm of a class's share of an image.
_SHARES = torch.arange(-20, 0.5, 0.5, dtype=torch.float64)
# With more patches than this in all, each image gives a sample of its own.
_MOST_ROWS, _FEWEST_AN_IMAGE = 2**17, 16
_ROWS_A_GROUP = 256  # for the covariance, and for leaving a group out
# These were chosen on validation images. The damping is in mean variances of a feature, and a
# step changes the logits by about the rate.
_DAMPING, _RATE, _MOMENTUM = 3.0, 2.0, 0.7
_RATE_WITH_JITTER = 0.8  # longer steps would fit the gate's noise
_OWN_PART_OF_CELL = 0.3  # the rest of a cell's gradient is the mean of its patch's cells
_SHARPENING = 8.0  # of a teacher's logits; a hard choice would flip with rounding
# A class is one-sided if it lies on the same side in that share of so many groups.
_ONE_SIDED, _FEWEST_SIDED = 0.9, 3


class Masks(Task):
    """Logistic regression on the tokens of several blocks, with 4 x 4 outputs for each patch.

    Args:
        balance: How far the threshold moves in favour of small objects. A class's pixels weigh its
            share to the power of minus this, so with 1 all classes weigh the same.
        steps: How many sums of gradients the sites send.
        mirror: Whether the second view of each image is mirrored. By default it is, unless a class
            keeps to one side, as a left lung does.
    """

    reads, headline = "patches", "iou"
    data_options = {"masks": True}  # noqa: RUF012
    arguments = {  # noqa: RUF012
        **{"weight": "KW", "bias": "K", "lean": "K", "shift": "K", "extents": "C"},
        **{"class_weights": "C", "view": "", "patches": "", "mean": "W", "whitening": "WW"},
        **{"teacher_weight": "KW", "teacher_bias": "K"},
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
        sizes, counts = ask("sizes", {}), ask("coverage", {})
        present, areas = counts["shares"], 2 ** ((_SHARES[1:] + _SHARES[:-1]) / 2)
        shares = present @ areas / sizes["train/groups"]
        if (shares > 0).sum() < self.settings.min_classes:
            return None
        # The background of a small object gives that object away, and is as large as its hole.
        extents = torch.minimum(present @ areas / present.sum(dim=1), 1 - shares / shares.sum())
        given = {
            "extents": extents.nan_to_num(0),
            "patches": _patches_of_each(sizes["train/images"]),
            "view": torch.tensor(MIRRORED if self._may_mirror(counts["sides"]) else ZOOMED),
        }
        sums = ask("patch_moments", given)
        mean, whitening = whitening_of(sums, _DAMPING)
        head = self._descended(ask, given, mean, whitening, shares)
        if self.settings.self_training and sizes["unlabelled/images"]:
            taught = _with_guesses(ask, head, sizes)
            head = self._descended(taught, given, mean, whitening, shares)
        ridge = (
            (sums["sums"] - sums["targets"].outer(mean)) / sums["mass"] @ whitening @ whitening.T
        )
        given |= {"weight": ridge, "bias": sums["targets"] / sums["mass"], "mass": sums["mass"]}
        found = ask("left_out", given | {"mean": mean, "whitening": whitening})
        losses = found["errors"] / (found["pixels"] * (1 - found["pixels"] / sums["mass"]))
        loss = float(losses[(shares > 0) & (found["pixels"] > 0)].mean())
        return Fitted(head, loss, extras={"is_background": (2 * shares > shares.sum()).double()})

    def scores(self, sums: Sums, fitted: Fitted) -> Scores:
        return overlap_scores(sums, self.outputs.names, fitted.extras["is_background"])

    def module(self, encoder: Encoder, fitted: Fitted) -> Segmenter:
        tensors = fitted.decision_tensors | {"depths": torch.tensor(DEPTHS)}
        return Segmenter(encoder, tensors, self.outputs.names)

    def _may_mirror(self, sides: Tensor) -> bool:
        groups = sides.round().sum(dim=1)
        is_one_sided = (groups >= _FEWEST_SIDED) & (
            sides.round()[:, :2].amax(1) >= _ONE_SIDED * groups
        )
        return not is_one_sided.any() if self.mirror is None else self.mirror

    def _descended(
        self, ask: Ask, given: Sums, mean: Tensor, whitening: Tensor, shares: Tensor
    ) -> Head:
        """Takes steps of a falling length with Nesterov's momentum, in the whitened space.

        Each class's gradient is scaled to unit length, so a rare class learns as fast as any. No
        step depends on a search along a line, which the gate's jitter would mislead.
        """
        is_known = shares > 0
        weights = shares.pow(-self.balance).where(is_known, 0)
        weights /= weights @ shares
        given = given | {"class_weights": weights}
        solution = mean.new_zeros(len(shares), CELLS**2, len(mean) + 1)
        solution[..., -1] = (weights * shares).log().where(is_known, NEVER)[:, None]
        velocity = torch.zeros_like(solution)
        rate = _RATE_WITH_JITTER if self.settings.is_gated else _RATE

        def head() -> Head:
            weight = solution[..., :-1].flatten(0, 1) @ whitening.T
            return Head(weight, solution[..., -1].flatten() - weight @ mean)

        for step in range(self.steps):
            sums = ask("gradient", given | head()._asdict() | {"step": torch.tensor(step)})
            of_weight = (sums["weight"] - sums["bias"].outer(mean)) @ whitening
            gradient = torch.cat([of_weight, sums["bias"][:, None]], dim=1).view_as(solution)
            gradient = gradient.mean(dim=1, keepdim=True).lerp(gradient, _OWN_PART_OF_CELL)
            lengths = gradient.square().sum(dim=2).mean(dim=1).sqrt().clamp(min=1e-9)
            gradient *= (is_known / lengths)[:, None, None]
            velocity = gradient.lerp(velocity, _MOMENTUM)
            solution -= gradient.lerp(velocity, _MOMENTUM) * rate * (1 - step / self.steps)
        return head()

    # At a site.

    @query()
    def coverage(self, examples: Examples, given: Sums) -> Sums:
        """Returns, for each class, a histogram of its share of the images, and in how many groups
        it lies on the left, on the right, or in the middle."""
        assert examples.masks
        classes, members = len(self.outputs.names), examples.groups.unique(return_inverse=True)[1]
        shares = torch.zeros(classes, len(_SHARES) - 1, dtype=torch.float64)
        halves = torch.zeros(len(members), classes, 2, dtype=torch.float64)
        for row, place in enumerate(examples.images.tolist()):
            mask = examples.masks.at(place) + 1
            each = (half.flatten().bincount(minlength=classes + 1) for half in mask.chunk(2, dim=1))
            own = torch.stack(list(each), dim=1)[1:].double() / mask.numel()
            halves[members[row]] += own
            bins = binned(own.sum(dim=1).log2(), _SHARES)
            shares[range(classes), bins] += examples.weights[row] * (own.sum(dim=1) > 0)
        on_one_side = (halves > 3 * halves.flip(2)).sum(dim=0)
        in_middle = (halves.sum(dim=2) > 0).sum(dim=0) - on_one_side.sum(dim=1)
        return {"shares": shares, "sides": torch.cat([on_one_side, in_middle[:, None]], 1).double()}

    @query()
    def patch_moments(self, examples: Examples, given: Sums) -> Sums:
        """Returns all that a ridge regression on a sample of each group's patches needs."""
        assert examples.patches
        moments = PatchMoments(examples.patches.count(DEPTHS)[1], len(self.outputs.names))
        for tokens, targets, _, weights in self._samples(examples, given):
            moments.add(tokens, weights, targets)
        return moments.sums

    @query()
    def left_out(self, examples: Examples, given: Sums) -> Sums:
        """Returns each class's squared error over the pixels, under the ridge regression that lacks
        their group. The logistic head has no such closed form, so this one judges an encoder."""
        check_width(examples, DEPTHS, given, len(self.outputs.names))
        errors, pixels = torch.zeros(2, len(self.outputs.names), dtype=torch.float64)
        mean, whitening, weight = (given[k].float() for k in ("mean", "whitening", "weight"))
        for tokens, targets, truths, weights in self._samples(examples, given):
            factors = F.pad((tokens - mean) @ whitening, (0, 1), value=1) / given["mass"].sqrt()
            residuals = targets - F.linear(tokens - mean, weight, given["bias"].float())
            together = torch.zeros(len(tokens), dtype=torch.int64)
            outputs = targets - left_out_errors(residuals, factors, weights, together)
            errors += weights @ ((outputs - truths).square() + truths * (1 - truths))
            pixels += weights @ truths
        return {"errors": errors, "pixels": pixels}

    @query()
    def gradient(self, examples: Examples, given: Sums) -> Sums:
        """Returns a site's part of the gradient of the weighted cross-entropy."""
        each = rows_of(examples, self._samplings(examples, given), len(self.outputs.names))
        return self._gradient(examples, given, each)

    @query("unlabelled")
    def guessed_gradient(self, examples: Examples, given: Sums) -> Sums:
        """The same on images without a mask, whose targets are a teacher's sharpened chances."""
        teacher = {name: given[f"teacher_{name}"].float() for name in ("weight", "bias")}
        check_width(examples, DEPTHS, teacher, len(self.outputs.names) * CELLS**2)

        def guessed(rows: Rows) -> Rows:
            logits = F.linear(rows.tokens, **teacher).view_as(rows.targets)
            return rows._replace(targets=(_SHARPENING * logits).softmax(dim=1))

        each = rows_of(examples, self._samplings(examples, given)[:1], len(self.outputs.names))
        return self._gradient(examples, given, map(guessed, each))

    def _gradient(self, examples: Examples, given: Sums, each: Iterator[Rows]) -> Sums:
        classes = len(self.outputs.names)
        check_width(examples, DEPTHS, given, classes * CELLS**2)
        weight, bias, class_weights = (
            given[k].float() for k in ("weight", "bias", "class_weights")
        )
        of_weight, of_bias = (torch.zeros_like(given[k]).double() for k in ("weight", "bias"))
        jitter = MaskJitter(examples, given["extents"], int(given["step"]))
        for rows in each:
            logits = F.linear(rows.tokens, weight, bias).view_as(rows.targets)
            targets = jitter.added(rows, class_weights, logits)
            errors = (logits.softmax(dim=1) * targets.sum(dim=1, keepdim=True) - targets).flatten(1)
            of_weight.add_(errors.T @ rows.tokens, alpha=rows.weight)
            of_bias.add_(errors.sum(dim=0), alpha=rows.weight)
        return {"weight": of_weight, "bias": of_bias}

    @query("val", "test")
    def held_out_tallies(self, examples: Examples, given: Sums) -> Sums:
        assert examples.patches
        assert examples.masks
        classes = len(self.outputs.names)
        check_width(examples, DEPTHS, given, classes * CELLS**2)
        weight, bias = given["weight"].float(), given["bias"].float()
        pairs = torch.zeros(len(examples.images), classes, classes, dtype=torch.float64)
        with progress_bar("Scoring masks", len(pairs), "images") as bar:
            for row, place in enumerate(examples.images.tolist()):
                logits = F.linear(examples.patches.tokens(place, Sampling(DEPTHS)), weight, bias)
                chances = pixel_probabilities(logits[None], examples.patches.image(place)[None])[0]
                truth = examples.masks.at(place)
                places = (truth * classes + chances.max(dim=0).indices)[truth >= 0]
                pairs[row] = places.bincount(minlength=classes**2).view(classes, -1) / truth.numel()
                bar.update()
        return overlap_sums(pairs, examples.groups) | group_sizes(examples.groups)

    def _samplings(self, examples: Examples, given: Sums) -> list[Sampling]:
        """An image gets a second view only if all patches of both fit."""
        assert examples.patches
        most, view = int(given["patches"]), int(given["view"])
        if most < _FEWEST_AN_IMAGE or view not in (ZOOMED, MIRRORED):
            raise BadQuery("its task takes no such sample of the patches")
        if most < (patches := examples.patches.count(DEPTHS)[0]):
            return [Sampling(DEPTHS, most=most)]
        return [Sampling(DEPTHS, each) for each in (WHOLE, view)[: most // patches]]

    def _samples(self, examples: Examples, given: Sums) -> Iterator[tuple[Tensor, ...]]:
        """Yields a few hundred of each group's patches: tokens, targets, truths and weights."""
        jitter, classes = MaskJitter(examples, given["extents"]), len(self.outputs.names)
        each = rows_of(examples, self._samplings(examples, given)[:1], classes)
        for _, of_group in itertools.groupby(each, lambda rows: int(examples.groups[rows.image])):
            parts = []
            for rows in of_group:
                # An odd stride visits every column of the grid.
                kept = slice(None, None, int(1 / rows.weight / _ROWS_A_GROUP + 0.5) | 1)
                tokens, targets = rows.tokens[kept].clone(), jitter.added(rows)[kept].mean(dim=2)
                weights = torch.full([len(tokens)], rows.weight * len(rows.tokens) / len(tokens))
                parts.append((tokens, targets, rows.targets[kept].mean(dim=2), weights))
            yield tuple(map(torch.cat, zip(*parts, strict=True)))


def _patches_of_each(images: Tensor) -> Tensor:
    """Returns a power of two, so that a few more images seldom outdate the stored samples."""
    return torch.tensor(max(2 ** math.floor(math.log2(_MOST_ROWS / images)), _FEWEST_AN_IMAGE))


def _with_guesses(ask: Ask, teacher: Head, sizes: Sums) -> Ask:
    """Returns a way to ask for gradients in which the teacher's guesses weigh as all masks do."""
    more = {"teacher_weight": teacher.weight, "teacher_bias": teacher.bias}
    more["patches"] = _patches_of_each(sizes["unlabelled/images"])
    share = sizes["train/groups"] / sizes["unlabelled/groups"]

    def taught(name: str, given: Sums) -> Sums:
        guessed = ask("guessed_gradient", given | more)
        return {key: own + share * guessed[key] for key, own in ask(name, given).items()}

    return taught
