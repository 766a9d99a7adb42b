"""One answer for each group of images, such as a patient, a volume or a slide."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.data.images import Target
from fedssl.errors import UsageError
from fedssl.heads.attention import Attending, group_examples, spreads_of
from fedssl.heads.class_losses import NEVER
from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Fitted, Head
from fedssl.heads.gate.rules import MIN_GROUPS
from fedssl.heads.queries import query
from fedssl.heads.ridge import RIDGE_ARGUMENTS, Ridge
from fedssl.heads.settings import Outputs, Settings
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.task import Task
from fedssl.heads.tasks.classes import Classes, lean_for
from fedssl.heads.tasks.findings import Findings
from fedssl.heads.tasks.numbers import Calibration, Numbers
from fedssl.models.classifier import attention_pool
from fedssl.site.messages import nest
from fedssl.storage.scores import Scores

_PENALTIES = 0.3, 3.0, 30.0
# In standard deviations of the images' outputs. 0 is the mean, and a negative one seeks the lowest.
_SHARPNESSES = 0.0, 1.0, 3.0, -1.0, -3.0
_STAGES = 4


class Groups(Task):
    """A linear head on each image, whose outputs are pooled by attention to the most telling.

    It is ridge regression on the images, in which each group's label goes to the images that the
    head of the stage before attends to. Each output takes the penalty and the sharpness of
    attention with which it best predicts groups that are left out.
    """

    arguments = RIDGE_ARGUMENTS | {
        **{"crosses": "IVCE", "sharpnesses": "V", "eigenvalues": "D", "fill": "C", "chosen": "C"},
        **{"slopes": "C", "offsets": "C", "sharpness": "C"},
    }
    tallies_of_numbers = Numbers.tallies_of_numbers

    def check(self) -> None:
        # Groups are scored as images would be, and each class is calibrated as a finding is.
        targets = self.outputs.targets
        kind = Classes if not targets else Numbers if all(self.outputs.numbers) else Findings
        self._scorer: Task = kind().bind(self.outputs, self.settings)
        columns = Outputs(targets=targets or list(map(Target, self.outputs.classes)))
        self._columns = Findings().bind(columns, self.settings if targets else Settings())
        self.headline = "accuracy" if not targets else "auroc"

    # At the server.

    def fit(self, ask: Ask) -> Fitted | None:
        counts = ask("counts", {})
        if (mixed := int(counts["mixed"].round())) and not self.outputs.targets:
            raise UsageError(
                f"{mixed} groups have images of several classes: give each group one class, change "
                "--data.group, or use --task classes"
            )
        fill = (counts["totals"] / counts["masses"]).nan_to_num()
        is_known = counts["masses" if self.outputs.targets else "totals"] > 0.5
        if is_known.sum() < (1 if self.outputs.targets else self.settings.min_classes):
            return None
        ridge = Ridge(ask("moments", {}))
        given = self._variants(ridge, counts) | {"fill": fill}
        for _ in range(_STAGES if given["sharpnesses"].any() else 1):
            crosses = ask("attended_sums", given)["crosses"]
            given["crosses"] = torch.cat([given["crosses"], crosses[None]])
        found = ask("left_out", given)
        explained = (found["products"].clamp(min=0).square() / found["powers"]).nan_to_num()
        if self.outputs.targets:  # a finding shows by being present, never by being absent
            explained[(given["sharpnesses"] < 0)[:, None] & self._is_finding] = -1
        given["chosen"] = chosen = explained.argmax(dim=0)
        columns = torch.arange(len(chosen))
        slopes = (found["products"] / found["powers"])[chosen, columns].nan_to_num().clamp(min=1e-3)
        fitted = self._calibrated(ask, given, slopes, is_known)
        variances = counts["squares"] - counts["masses"] * fill.square()
        losses = (1 - explained[chosen, columns] / variances)[variances > 1e-8 * counts["squares"]]
        fitted.loss, fitted.moments = float(losses.mean()), ridge.moments
        return fitted

    def scores(self, sums: Sums, fitted: Fitted) -> Scores:
        scores = self._scorer.scores(sums, fitted)
        columns = {"groups" if k == "images" else k: own for k, own in scores.columns.items()}
        return scores._replace(columns=columns)

    @property
    def _is_finding(self) -> Tensor:
        return ~torch.tensor(self._columns.outputs.numbers)

    def _variants(self, ridge: Ridge, counts: Sums) -> Sums:
        """Returns each pair of a penalty and a sharpness, with no stage behind it yet.

        With few groups of several images, two sums at other sharpnesses would differ by only those.
        """
        may_attend = counts["several"].round() >= (MIN_GROUPS if self.settings.is_gated else 1)
        sharpnesses = torch.tensor(_SHARPNESSES if may_attend else [0.0], dtype=torch.float64)
        given = ridge.for_sites(*_PENALTIES) | {"eigenvalues": ridge.eigenvalues}
        given["sharpnesses"] = sharpnesses.repeat(len(_PENALTIES))
        shape = 0, len(given["sharpnesses"]), len(self.outputs.names), len(ridge.mean) + 1
        return given | {"crosses": ridge.mean.new_zeros(shape)}

    def _calibrated(self, ask: Ask, given: Sums, slopes: Tensor, is_known: Tensor) -> Fitted:
        """Returns the chosen variants as one head, with the scores of the groups left out."""
        fill, zeros = given["fill"], torch.zeros_like(given["fill"])
        found = ask("left_out_odds", given | {"slopes": slopes, "offsets": fill})
        assert isinstance(self._columns, Findings)
        scales, offsets, lean = self._columns.calibrated(
            found, Calibration(zeros + 1, zeros, zeros)
        )
        slopes, offsets, shift = slopes * scales, fill * scales + offsets, zeros
        if self.outputs.targets:
            offsets = offsets + self._columns.blank_outputs() * ~is_known
        else:  # from each class's odds against all others to logits that favour no class
            share, priors = 1 - 1 / is_known.sum(), fill.clamp(min=1e-9).log() * is_known
            slopes, offsets = slopes * share, (offsets + lean) * share + NEVER * ~is_known
            offsets, shift = (
                (offsets, priors) if self.settings.balanced else (offsets + priors, zeros)
            )
            lean = zeros
        given = given | {"slopes": slopes, "offsets": offsets, "lean": lean, "shift": shift}
        tallies = ask("left_out_tallies", given)
        if self.settings.sensitivity and not self.outputs.targets:
            given["lean"] = lean_for(tallies["odds"], fill, self.settings)
            tallies = ask("left_out_tallies", given)
        chosen, columns = given["chosen"], torch.arange(len(fill))
        crosses = given["crosses"][-1, chosen, columns]
        gains = given["gains"].repeat_interleave(len(given["sharpnesses"]) // len(_PENALTIES), 0)
        weight = crosses[:, :-1] * gains[chosen] @ given["eigenvectors"].T
        bias = crosses[:, -1] / given["mass"] - weight @ given["mean"]
        sharpness = (
            given["sharpnesses"][chosen] / spreads_of(crosses, gains[chosen], given) / slopes
        )
        more = {"lean": given["lean"], "shift": shift, "sharpness": sharpness}
        head = Head(weight * slopes[:, None], bias * slopes + offsets)
        return Fitted(head, extras=more, tallies=nest("cv", tallies))

    # At a site.

    def tally(self, outputs: Tensor, truths: Tensor, given: Sums) -> Sums:
        return self._scorer.tally(outputs, truths, given)

    @query()
    def counts(self, examples: Examples, given: Sums) -> Sums:
        groups, members = self._groups(examples, given)
        assessed, values = ~groups.truths.isnan(), groups.truths.nan_to_num()
        differs = (examples.truths != groups.truths[members]).any(dim=1)
        terms = {"masses": assessed, "totals": values, "squares": values.square()}
        terms["several"] = members.bincount(minlength=len(values)) > 1
        terms["mixed"] = members[differs & (not self.outputs.targets)].unique() >= 0
        return {name: term.double().sum(dim=0) for name, term in terms.items()}

    @query()
    def attended_sums(self, examples: Examples, given: Sums) -> Sums:
        """Returns, for each variant and output, the sum of each group's target times the features
        that it is attended to by."""
        return {"crosses": torch.stack([own.crosses for own in self._attending(examples, given)])}

    @query()
    def left_out(self, examples: Examples, given: Sums) -> Sums:
        """Returns the sums for regressing the targets on each variant's left-out outputs.

        By the true labels, a finding's only patient would give an equation for each variant.
        """
        groups, _ = self._groups(examples, given)
        outputs = torch.stack([own.outputs for own in self._attending(examples, given)])
        outputs = outputs * ~groups.truths.isnan()
        products = outputs * (groups.targets - given["fill"])
        return {"products": products.sum(dim=1), "powers": outputs.square().sum(dim=1)}

    @query()
    def left_out_odds(self, examples: Examples, given: Sums) -> Sums:
        assert isinstance(self._columns, Findings)
        groups, _ = self._groups(examples, given)
        sums = self._columns.left_out_sums(self._left_out_outputs(examples, given), groups, given)
        return {name: sums[name] for name in ("odds", "positive_groups")}

    @query()
    def left_out_tallies(self, examples: Examples, given: Sums) -> Sums:
        groups, _ = self._groups(examples, given)
        return self.tallied(self._left_out_outputs(examples, given), groups, given)

    @query("val", "test")
    def held_out_tallies(self, examples: Examples, given: Sums) -> Sums:
        groups, members = self._groups(examples, given)
        logits = F.linear(examples.features, given["weight"], given["bias"])
        return self.tallied(attention_pool(logits, given["sharpness"], members)[0], groups, given)

    def _groups(self, examples: Examples, given: Sums) -> tuple[Examples, Tensor]:
        is_any = self._is_finding & bool(self.outputs.targets)
        return group_examples(examples, is_any, given.get("fill"))

    def _attending(self, examples: Examples, given: Sums) -> Iterator[Attending]:
        groups, members = self._groups(examples, given)
        return Attending.each(examples, groups.targets - given["fill"], members, given)

    def _left_out_outputs(self, examples: Examples, given: Sums) -> Tensor:
        chosen = torch.zeros_like(self._groups(examples, given)[0].truths)
        for place, own in enumerate(self._attending(examples, given)):
            chosen = own.outputs.where(given["chosen"] == place, chosen)
        return chosen * given["slopes"] + given["offsets"]
