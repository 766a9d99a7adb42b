"""Several numbers for each image. A cell that nobody assessed is NaN.

All columns share one Gram matrix, and an empty cell stands for its column's mean. Without a gate,
columns that were assessed in a few different sets of images get a regression for each set.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Fitted, Head
from fedssl.heads.queries import query
from fedssl.heads.ridge import PENALTIES, RIDGE_ARGUMENTS, Ridge, left_out_outputs
from fedssl.heads.sums import Ask, Sums, add_up
from fedssl.heads.tallies import SIZES, finite_mean
from fedssl.heads.task import Task
from fedssl.site.messages import nest
from fedssl.storage.scores import Scores

_MOST_REGRESSIONS = 4
# Behind a gate, the left-out outputs at each penalty get this share of a draw of jitter.
_BLUR = 0.25


class Calibration(NamedTuple):
    """How each column's regression becomes its output, and what joins that to decide."""

    slopes: Tensor
    offsets: Tensor
    lean: Tensor


class Numbers(Task):
    """Ridge regression, with a penalty for each column."""

    arguments = RIDGE_ARGUMENTS | dict.fromkeys(("fill", "penalties", "slopes", "offsets"), "C")
    ungated_arguments = {"columns": "C", "overlaps": ""}  # noqa: RUF012
    tallies_of_numbers = ("errors",)

    def check(self) -> None:
        if not (self.outputs.targets and all(self.outputs.numbers)):
            raise UsageError(
                "--task numbers needs a number in every column: drop it, or name each of "
                "--data.targets as NAME:number"
            )

    # At the server.

    def fit(self, ask: Ask) -> Fitted | None:
        """A column without any label predicts 0."""
        counts = ask("counts", {} if self.settings.is_gated else {"overlaps": torch.tensor(1)})
        if not (is_assessed := counts["masses"] > 0).any():
            return None
        fill = (counts["totals"] / counts["masses"]).where(is_assessed, 0)
        parts = [
            self._regression(ask, chosen | {"fill": fill}, counts)
            for chosen in _sets_of_columns(counts)
        ]
        # Each has zeros in the others' columns, and the first has the most images.
        tensors = add_up(
            part.decision_tensors | {"losses": part.extras["losses"]} for part in parts
        )
        tallies = add_up(part.tallies for part in parts) | {k: parts[0].tallies[k] for k in SIZES}
        variances = (counts["squares"] / counts["masses"] - fill.square()).where(is_assessed, 0)
        varies = variances > 1e-8 * fill.square()
        losses = (tensors["losses"] / counts["masses"] / variances)[varies]
        head = Head(tensors["weight"], tensors["bias"] + self.blank_outputs() * ~is_assessed)
        more, moments = {"lean": tensors["lean"]}, parts[0].moments
        return Fitted(head, float(losses.mean()), {}, more, nest("cv", tallies), moments)

    def scores(self, sums: Sums, fitted: Fitted) -> Scores:
        images = sums["assessed"].round()
        errors = (sums["errors"] / images).where(torch.tensor(self.outputs.numbers), math.nan)
        columns = {"images": images.tolist(), "mean_error": errors.tolist()}
        return Scores(self.outputs.names, columns, {"mean_error": finite_mean(errors.tolist())})

    def blank_outputs(self) -> Tensor:
        """Returns what each column predicts if it has no label."""
        return torch.zeros(len(self.outputs.targets), dtype=torch.float64)

    def calibrated(self, left_out: Sums, calibration: Calibration) -> Calibration:
        """Returns the calibration that is shipped, from each column's sums at its best penalty."""
        return calibration

    def _regression(self, ask: Ask, arguments: Sums, counts: Sums) -> Fitted:
        ridge = Ridge(ask("moments", arguments), arguments)
        found = ask("left_out", given := ridge.for_sites(*PENALTIES))
        # Filled cells shrink a column's outputs towards its mean, by their share at most.
        most = (ridge.mass / counts["masses"]).clamp(1, 1e6)
        slopes = (found["products"] / found["powers"]).nan_to_num(1).clamp(min=1).minimum(most)
        found["squares"] += (slopes**2 - 1) * found["powers"] - 2 * (slopes - 1) * found["products"]
        best, columns = found["squares"].argmin(dim=0), torch.arange(len(most))
        found = {name: sums[best, columns] for name, sums in found.items()}
        slopes = slopes[best, columns]
        plain = Calibration(slopes, (1 - slopes) * arguments["fill"], torch.zeros_like(slopes))
        is_own = arguments.get("columns", counts["masses"] > 0)
        slopes, offsets, lean = (each * is_own for each in self.calibrated(found, plain))
        weight, bias = torch.zeros_like(ridge.sums), torch.zeros_like(slopes)
        for place in best.unique().tolist():
            head, is_best = ridge.at(PENALTIES[place]), best == place
            weight[is_best], bias[is_best] = head.weight[is_best], head.bias[is_best]
        chosen = {"penalties": best, "slopes": slopes, "offsets": offsets, "lean": lean}
        return Fitted(
            Head(slopes[:, None] * weight, slopes * bias + offsets),
            extras={"lean": lean, "losses": found["squares"] * is_own},
            tallies=ask("left_out_tallies", given | chosen),
            moments=ridge.moments,
        )

    # At a site.

    def regressed(self, examples: Examples, given: Sums) -> Examples:
        if "columns" in given:
            truths = examples.truths.where(given["columns"], math.nan)
            examples = examples._replace(truths=truths).where(~truths.isnan().all(dim=1))
        targets = examples.targets
        return examples._replace(targets=targets.where(~targets.isnan(), given["fill"]))

    def tally(self, outputs: Tensor, truths: Tensor, given: Sums) -> Sums:
        errors = (outputs - truths).abs().nansum(0) * torch.tensor(self.outputs.numbers)
        return {"errors": errors, "assessed": (~truths.isnan()).sum(0).double()}

    def left_out_sums(self, outputs: Tensor, examples: Examples, given: Sums) -> Sums:
        """Returns sums for each column, from which its penalty and calibration are chosen."""
        weights, truths = examples.weights, examples.truths - given["fill"]
        outputs = (outputs - given["fill"]).where(~truths.isnan(), 0)
        truths = truths.nan_to_num()
        return {
            "squares": weights @ (outputs - truths).square(),
            "products": weights @ (outputs * truths),
            "powers": weights @ outputs.square(),
        }

    @query()
    def counts(self, examples: Examples, given: Sums) -> Sums:
        """With `overlaps`, it also tells how many images were assessed in each pair of columns."""
        assessed, values = (~examples.truths.isnan()).double(), examples.truths.nan_to_num()
        terms = {"masses": assessed, "totals": values, "squares": values.square()}
        sums = {name: examples.weights @ term for name, term in terms.items()}
        return sums | ({"overlaps": assessed.T @ assessed} if "overlaps" in given else {})

    @query()
    def left_out(self, examples: Examples, given: Sums) -> Sums:
        """Returns `left_out_sums`, with a first axis for the penalties.

        Those single out the only patient with a finding. Behind a gate the outputs are therefore
        blurred, or each penalty of each refit would give an equation for that patient's features.
        """
        examples, each = self.regressed(examples, given), []
        for place, outputs in enumerate(left_out_outputs(examples, given)):
            if examples.more_jitter:
                outputs += _BLUR * examples.more_jitter((place, round(float(given["mass"]))))
            each.append(self.left_out_sums(outputs, examples, given))
        return {name: torch.stack([sums[name] for sums in each]) for name in each[0]}

    @query()
    def left_out_tallies(self, examples: Examples, given: Sums) -> Sums:
        examples = self.regressed(examples, given)
        chosen = torch.zeros_like(examples.targets)
        for place, outputs in enumerate(left_out_outputs(examples, given)):
            chosen = outputs.where(given["penalties"] == place, chosen)
        return self.tallied(chosen * given["slopes"] + given["offsets"], examples, given)


def _sets_of_columns(counts: Sums) -> list[Sums]:
    """Returns the arguments of each regression. The one with the most images comes first."""
    if "overlaps" not in counts:
        return [{}]
    both = counts["overlaps"].round()
    images = both.diagonal()
    sets = ((both == images) & (both == images[:, None]))[images > 0].unique(dim=0)
    if len(sets) > _MOST_REGRESSIONS:
        return [{}]
    return [{"columns": own} for own in sorted(sets, key=lambda own: -float(images[own][0]))]
