"""The task of predicting one label for a whole group of images, such as a patient or a slide.

The regression and the attention are refined in turn, over a few *stages*. A *variant* is one pair
of a ridge penalty and a sharpness of attention, and all variants are fitted at once. A *left-out*
output is that of the head fitted without the group. `fedssl.heads.attention` has the site's side.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.data.images import Target
from fedssl.errors import UsageError
from fedssl.heads.attention import AttentionResult, attend, group_examples, output_stds
from fedssl.heads.class_losses import ABSENT_LOGIT
from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Fitted, Head
from fedssl.heads.gate.rules import MIN_GROUPS
from fedssl.heads.queries import query
from fedssl.heads.ridge import RIDGE_ARGUMENTS, Ridge
from fedssl.heads.settings import Outputs, Settings
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.task import Task
from fedssl.heads.tasks.classes import Classes, sensitivity_offset
from fedssl.heads.tasks.findings import Findings
from fedssl.heads.tasks.numbers import Calibration, Numbers
from fedssl.models.classifier import THRESHOLD_OFFSET, attention_pool
from fedssl.site.messages import nest
from fedssl.storage.scores import Scores

_PENALTIES = 0.3, 3.0, 30.0
# The attention is softmax(sharpness * output), with the outputs in standard deviations. So 0 takes
# the mean of a group's images, and a negative sharpness attends to the lowest output.
_SHARPNESSES = 0.0, 1.0, 3.0, -1.0, -3.0
_STAGES = 4


class Groups(Task):
    """Predicts one label for each group of images, by multiple-instance learning with attention.

    A linear head scores each image, and a group's output is the mean of those scores, weighted by
    their softmax. The head is a ridge regression in which each group's label goes to the images
    that the previous stage attended to. Each output takes the penalty and the sharpness of
    attention that best predict groups that are left out.
    """

    # I counts the stages so far and V the variants, and E is D + 1.
    arguments = RIDGE_ARGUMENTS | {
        "eigenvalues": "D",
        "sharpnesses": "V",
        "cross_products": "IVCE",
        "fill": "C",
        "chosen": "C",
        "slopes": "C",
        "offsets": "C",
        "sharpness": "C",
    }
    tallies_of_numbers = Numbers.tallies_of_numbers

    def check(self) -> None:
        """Sets `headline`, and makes the tasks that score and calibrate the groups' outputs."""
        targets = self.outputs.targets
        # Groups are scored by the task that would score images with these labels.
        scorer: Task = Classes()
        if targets:
            scorer = Numbers() if all(self.outputs.numbers) else Findings()
        self._scorer = scorer.bind(self.outputs, self.settings)
        # Each class is calibrated against all others, as a finding is.
        as_targets = Outputs(targets=targets or [Target(name) for name in self.outputs.classes])
        calibrator = Findings().bind(as_targets, self.settings if targets else Settings())
        assert isinstance(calibrator, Findings)
        self._calibrator = calibrator
        self.headline = "auroc" if targets else "accuracy"

    # At the server.

    def fit(self, ask: Ask) -> Fitted | None:
        """Returns the head that predicts one label for each group, or None with too few labels.

        Raises:
            UsageError: If the labels are classes, and a group has images of several.
        """
        counts, has_targets = ask("counts", {}), bool(self.outputs.targets)
        mixed = int(counts["mixed"].round())
        if mixed and not has_targets:
            raise UsageError(
                f"{mixed} groups have images of several classes: give each group one class, change "
                "--data.group, or use --task classes"
            )
        means = (counts["totals"] / counts["masses"]).nan_to_num()
        has_labels = counts["masses" if has_targets else "totals"] > 0.5
        if has_labels.sum() < (1 if has_targets else self.settings.min_classes):
            return None

        ridge = Ridge(ask("moments", {}))
        args = self._variants(ridge, counts) | {"fill": means}
        for _ in range(_STAGES if args["sharpnesses"].any() else 1):
            stage = ask("attended_sums", args)["cross_products"]
            args["cross_products"] = torch.cat([args["cross_products"], stage[None]])

        # Regressing the targets on a variant's left-out outputs explains this sum of squares.
        sums = ask("left_out", args)
        products, output_squares = sums["products"], sums["output_squares"]
        explained = (products.clamp(min=0).square() / output_squares).nan_to_num()
        if has_targets:  # a finding shows by being present, never by being absent
            explained[(args["sharpnesses"] < 0)[:, None] & self._calibrator.is_finding] = -1
        args["chosen"] = chosen = explained.argmax(dim=0)
        columns = torch.arange(len(chosen))
        slopes = (products / output_squares)[chosen, columns].nan_to_num().clamp(min=1e-3)

        fitted = self._finish(ask, args, slopes, has_labels)
        total_squares = counts["squares"] - counts["masses"] * means.square()
        unexplained = 1 - explained[chosen, columns] / total_squares
        varies = total_squares > 1e-8 * counts["squares"]
        fitted.loss, fitted.moments = float(unexplained[varies].mean()), ridge.moments
        return fitted

    def scores(self, sums: Sums, fitted: Fitted) -> Scores:
        """Returns the usual scores of classes or findings, counted by group and not by image."""
        scores = self._scorer.scores(sums, fitted)
        columns = {"groups" if name == "images" else name: v for name, v in scores.columns.items()}
        return scores._replace(columns=columns)

    def _variants(self, ridge: Ridge, counts: Sums) -> Sums:
        """Returns the arguments for `attend` before its first stage, with all variants to try.

        Behind a gate, attention needs ten groups with several images. With fewer, two sums at
        different sharpnesses would differ by only those groups.
        """
        needed = MIN_GROUPS if self.settings.is_gated else 1
        may_attend = counts["several_images"].round() >= needed
        sharpnesses = torch.tensor(_SHARPNESSES if may_attend else [0.0], dtype=torch.float64)
        sharpnesses = sharpnesses.repeat(len(_PENALTIES))
        no_stages = 0, len(sharpnesses), len(self.outputs.names), len(ridge.mean) + 1
        return ridge.left_out_args(*_PENALTIES) | {
            "eigenvalues": ridge.eigenvalues,
            "sharpnesses": sharpnesses,
            "cross_products": ridge.mean.new_zeros(no_stages),
        }

    def _finish(self, ask: Ask, args: Sums, slopes: Tensor, has_labels: Tensor) -> Fitted:
        """Calibrates each output's chosen variant, and returns them as one head with its tallies.

        Args:
            ask: Sends a query to all sites.
            args: The arguments for `attend` after all stages, with each output's `chosen` variant.
            slopes: The factor by which each output best fits its centred targets.
            has_labels: Whether each output has any label.
        """
        args = args | self._calibrate(ask, args, slopes, has_labels)
        tallies = ask("left_out_tallies", args)
        if self.settings.sensitivity and not self.outputs.targets:
            args[THRESHOLD_OFFSET] = sensitivity_offset(
                tallies["odds"], args["fill"], self.settings
            )
            tallies = ask("left_out_tallies", args)

        chosen, slopes = args["chosen"], args["slopes"]
        cross_products = args["cross_products"][-1, chosen, torch.arange(len(chosen))]
        variants_per_penalty = len(args["sharpnesses"]) // len(_PENALTIES)
        gains = args["gains"].repeat_interleave(variants_per_penalty, 0)[chosen]
        weight = cross_products[:, :-1] * gains @ args["eigenvectors"].T
        bias = cross_products[:, -1] / args["mass"] - weight @ args["mean"]
        head = Head(weight * slopes[:, None], bias * slopes + args["offsets"])
        # The stored sharpness multiplies the calibrated logits, not outputs in standard deviations.
        sharpness = args["sharpnesses"][chosen] / output_stds(cross_products, gains, args) / slopes
        extras = {name: args[name] for name in (THRESHOLD_OFFSET, "shift")} | {
            "sharpness": sharpness
        }
        return Fitted(head, extras=extras, tallies=nest("cv", tallies))

    def _calibrate(self, ask: Ask, args: Sums, slopes: Tensor, has_labels: Tensor) -> Sums:
        """Returns the `slopes` and `offsets` that turn the pooled outputs into logits or numbers.

        The dictionary also has the threshold offset and the prior `shift`. All four have length C.
        The arguments are those of `_finish`.
        """
        means, zeros = args["fill"], torch.zeros_like(args["fill"])
        histograms = ask("left_out_odds", args | {"slopes": slopes, "offsets": means})
        platt = self._calibrator.calibrate(histograms, Calibration(zeros + 1, zeros, zeros))
        slopes, offsets = slopes * platt.slopes, means * platt.slopes + platt.offsets
        threshold_offset, shift = platt.threshold_offset, zeros
        if self.outputs.targets:
            offsets = offsets + self._calibrator.outputs_without_labels() * ~has_labels
        else:
            # Each class's log-odds against all others become logits that favour no class. With two
            # classes, the factor of 1/2 makes the logits' difference equal to those log-odds.
            factor = 1 - 1 / has_labels.sum()
            slopes = slopes * factor
            offsets = (offsets + threshold_offset) * factor + ABSENT_LOGIT * ~has_labels
            threshold_offset, log_priors = zeros, means.clamp(min=1e-9).log() * has_labels
            if self.settings.balanced:
                shift = log_priors
            else:
                offsets = offsets + log_priors
        return {
            "slopes": slopes,
            "offsets": offsets,
            THRESHOLD_OFFSET: threshold_offset,
            "shift": shift,
        }

    # At a site.

    def tally(self, outputs: Tensor, truths: Tensor, args: Sums) -> Sums:
        return self._scorer.tally(outputs, truths, args)

    @query()
    def counts(self, examples: Examples, args: Sums) -> Sums:
        """Returns counts and sums over the groups.

        For each output, `masses` counts the assessed groups, and `totals` and `squares` sum their
        labels. `several_images` counts the groups with more than one image, and `mixed` those whose
        images differ in class.
        """
        groups, group_of_row = self._group_examples(examples, args)
        values = groups.truths.nan_to_num()
        differs = (examples.truths != groups.truths[group_of_row]).any(dim=1)
        mixed = 0 if self.outputs.targets else len(group_of_row[differs].unique())
        return {
            "masses": (~groups.truths.isnan()).double().sum(dim=0),
            "totals": values.sum(dim=0),
            "squares": values.square().sum(dim=0),
            "several_images": (group_of_row.bincount() > 1).double().sum(),
            "mixed": values.new_tensor(mixed),
        }

    @query()
    def attended_sums(self, examples: Examples, args: Sums) -> Sums:
        """Returns the next stage's variants x C x (D + 1) `cross_products`."""
        results = self._attend(examples, args)
        return {"cross_products": torch.stack([result.cross_products for result in results])}

    @query()
    def left_out(self, examples: Examples, args: Sums) -> Sums:
        """Returns the variants x C sums for regressing the targets on the left-out outputs.

        `products` sums each output times its centred target, and `output_squares` the squared
        outputs. The targets include the gate's noise. With true labels, each variant would give the
        server an exact equation for a finding's only patient.
        """
        groups, _ = self._group_examples(examples, args)
        outputs = torch.stack([result.outputs for result in self._attend(examples, args)])
        outputs = outputs * ~groups.truths.isnan()
        products = outputs * (groups.targets - args["fill"])
        return {"products": products.sum(dim=1), "output_squares": outputs.square().sum(dim=1)}

    @query()
    def left_out_odds(self, examples: Examples, args: Sums) -> Sums:
        """Returns the sums for calibrating the left-out outputs of each output's chosen variant.

        `odds` and `positive_groups` are as in `Findings.left_out_sums`.
        """
        groups, _ = self._group_examples(examples, args)
        sums = self._calibrator.left_out_sums(self._chosen_outputs(examples, args), groups, args)
        return {name: sums[name] for name in ("odds", "positive_groups")}

    @query()
    def left_out_tallies(self, examples: Examples, args: Sums) -> Sums:
        """Returns the tally of the training groups, each of them left out in turn."""
        groups, _ = self._group_examples(examples, args)
        return self.tally_examples(self._chosen_outputs(examples, args), groups, args)

    @query("val", "test")
    def held_out_tallies(self, examples: Examples, args: Sums) -> Sums:
        groups, group_of_row = self._group_examples(examples, args)
        logits = F.linear(examples.features, args["weight"], args["bias"])
        pooled, _ = attention_pool(logits, args["sharpness"], group_of_row)
        return self.tally_examples(pooled, groups, args)

    def _group_examples(self, examples: Examples, args: Sums) -> tuple[Examples, Tensor]:
        """Returns the examples with one row for each group, and each image's row among those."""
        takes_any = self._calibrator.is_finding & bool(self.outputs.targets)
        return group_examples(examples, takes_any, args.get("fill"))

    def _attend(self, examples: Examples, args: Sums) -> Iterator[AttentionResult]:
        groups, group_of_row = self._group_examples(examples, args)
        return attend(examples, groups.targets - args["fill"], group_of_row, args)

    def _chosen_outputs(self, examples: Examples, args: Sums) -> Tensor:
        """Returns groups x C left-out outputs, by each column's variant, slope and offset."""
        groups, _ = self._group_examples(examples, args)
        outputs = torch.zeros_like(groups.truths)
        for variant, result in enumerate(self._attend(examples, args)):
            outputs = result.outputs.where(args["chosen"] == variant, outputs)
        return outputs * args["slopes"] + args["offsets"]
