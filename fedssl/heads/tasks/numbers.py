"""The task of predicting several numbers for each image.

The server fits the head from sums over each site's images. `ask(name, args)` runs the `@query`
method of that name at every site, and returns the sum of the results. A *group* is the images of
one patient, slide or scene, and a *left-out* output comes from the head fitted without the image's
group. A *gate* is a site's privacy filter, which adds noise (*jitter*) to the labels:
`examples.targets` has that noise, and `examples.truths` does not. In shapes, N counts images and C
columns of labels.

A label that nobody assessed is NaN. Such an empty cell is filled with its column's mean, so that
all columns can share one Gram matrix. Without a gate, columns that were assessed on a few different
sets of images get an exact regression for each set instead.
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
from fedssl.heads.tallies import GROUP_SIZE_KEYS, finite_mean
from fedssl.heads.task import Task
from fedssl.models.classifier import THRESHOLD_OFFSET
from fedssl.site.messages import nest
from fedssl.storage.scores import Scores

_MAX_REGRESSIONS = 4
# Behind a gate, the left-out outputs at each penalty get this share of a draw of jitter.
_OUTPUT_JITTER = 0.25


class Calibration(NamedTuple):
    """The affine map from each of the C regression outputs to its prediction.

    Attributes:
        slopes: The output is `slope * regression + offset`.
        offsets: The offsets in that formula.
        threshold_offset: A yes-or-no label is predicted as present where `output + threshold_offset
            > 0`.
    """

    slopes: Tensor
    offsets: Tensor
    threshold_offset: Tensor


class Numbers(Task):
    """Predicts several numbers for each image, by ridge regression.

    Each column gets the penalty that does best when each group of images is left out in turn.
    """

    # The tensors that the server may send to the queries, with a letter for each axis.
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
        """Returns the ridge head for all columns, or None if no column has a label.

        Its loss is the left-out squared error as a fraction of the variance, averaged over the
        columns that vary.
        """
        counts = ask("counts", {} if self.settings.is_gated else {"overlaps": torch.tensor(1)})
        masses = counts["masses"]
        has_labels = masses > 0
        if not has_labels.any():
            return None
        means = (counts["totals"] / masses).where(has_labels, 0)
        parts = [
            self._fit_columns(ask, columns | {"fill": means}, masses)
            for columns in _sets_of_columns(counts)
        ]

        # Each part has zeros in the other parts' columns, and the first has the most images.
        tensors = add_up(part.head._asdict() | part.extras for part in parts)
        tallies = add_up(part.tallies for part in parts)
        tallies |= {key: parts[0].tallies[key] for key in GROUP_SIZE_KEYS}
        variances = (counts["squares"] / masses - means.square()).where(has_labels, 0)
        varies = variances > 1e-8 * means.square()
        unexplained = tensors["squared_errors"] / masses / variances
        return Fitted(
            Head(tensors["weight"], tensors["bias"] + self.outputs_without_labels() * ~has_labels),
            loss=float(unexplained[varies].mean()),
            extras={THRESHOLD_OFFSET: tensors[THRESHOLD_OFFSET]},
            tallies=nest("cv", tallies),
            moments=parts[0].moments,
        )

    def scores(self, sums: Sums, fitted: Fitted) -> Scores:
        """Returns each column's count and mean absolute error, from the sites' summed `tally`."""
        images = sums["assessed"].round()
        errors = (sums["errors"] / images).where(torch.tensor(self.outputs.numbers), math.nan)
        columns = {"images": images.tolist(), "mean_error": errors.tolist()}
        return Scores(self.outputs.names, columns, {"mean_error": finite_mean(errors.tolist())})

    def outputs_without_labels(self) -> Tensor:
        """Returns what each of the C columns predicts if it has no label at all."""
        return torch.zeros(len(self.outputs.targets), dtype=torch.float64)

    def calibrate(self, left_out: Sums, calibration: Calibration) -> Calibration:
        """Returns the final calibration. Numbers keep the given one, and `Findings` refits it.

        Args:
            left_out: Each column's `left_out_sums`, at its best penalty.
            calibration: The initial calibration. Filling empty cells with the mean shrinks a
                column's outputs, and this stretches them back.
        """
        return calibration

    def _fit_columns(self, ask: Ask, args: Sums, masses: Tensor) -> Fitted:
        """Fits one ridge regression, and returns a head that is 0 for all other columns.

        The result's `extras` hold the threshold offset, and each column's left-out
        `squared_errors`.

        Args:
            ask: Sends a query to all sites.
            args: The `fill` for empty cells, and the `columns` to fit unless that is all of them.
            masses: For each column, the sum of the weights of its assessed images.
        """
        ridge = Ridge(ask("moments", args), args)
        left_out_args = ridge.left_out_args(*PENALTIES)
        sums = ask("left_out", left_out_args)

        # Filled cells shrink a column's outputs towards its mean, by their share at most. So the
        # outputs are stretched again by their least-squares slope, within that limit.
        products, output_squares = sums["products"], sums["output_squares"]
        max_slopes = (ridge.mass / masses).clamp(1, 1e6)
        slopes = (products / output_squares).nan_to_num(1).clamp(min=1).minimum(max_slopes)
        sums["squared_errors"] += (slopes**2 - 1) * output_squares - 2 * (slopes - 1) * products

        best, columns = sums["squared_errors"].argmin(dim=0), torch.arange(len(masses))
        sums = {name: by_penalty[best, columns] for name, by_penalty in sums.items()}
        slopes = slopes[best, columns]
        stretch = Calibration(slopes, (1 - slopes) * args["fill"], torch.zeros_like(slopes))
        is_fitted = args.get("columns", masses > 0)
        slopes, offsets, threshold_offset = (t * is_fitted for t in self.calibrate(sums, stretch))

        weight, bias = torch.zeros_like(ridge.class_sums), torch.zeros_like(slopes)
        for index in best.unique().tolist():
            head, is_best = ridge.head(PENALTIES[index]), best == index
            weight[is_best], bias[is_best] = head.weight[is_best], head.bias[is_best]
        choices = {
            "penalties": best,
            "slopes": slopes,
            "offsets": offsets,
            THRESHOLD_OFFSET: threshold_offset,
        }
        squared_errors = sums["squared_errors"] * is_fitted
        return Fitted(
            Head(slopes[:, None] * weight, slopes * bias + offsets),
            extras={THRESHOLD_OFFSET: threshold_offset, "squared_errors": squared_errors},
            tallies=ask("left_out_tallies", left_out_args | choices),
            moments=ridge.moments,
        )

    # At a site.

    def regression_examples(self, examples: Examples, args: Sums) -> Examples:
        """Returns the examples with each NaN target replaced by its column's `args["fill"]`.

        If `args` has `columns`, a mask over the C columns, only the images with a label in one of
        those columns remain.
        """
        if "columns" in args:
            truths = examples.truths.where(args["columns"], math.nan)
            examples = examples._replace(truths=truths).where(~truths.isnan().all(dim=1))
        targets = examples.targets
        return examples._replace(targets=targets.where(~targets.isnan(), args["fill"]))

    def tally(self, outputs: Tensor, truths: Tensor, args: Sums) -> Sums:
        """Returns each number's summed absolute `errors`, and each column's `assessed` count."""
        errors = (outputs - truths).abs().nansum(0) * torch.tensor(self.outputs.numbers)
        return {"errors": errors, "assessed": (~truths.isnan()).sum(0).double()}

    def left_out_sums(self, outputs: Tensor, examples: Examples, args: Sums) -> Sums:
        """Returns the sums by which each column's penalty and calibration are chosen.

        They are over the assessed cells, with the N x C `outputs` and the labels both centred: the
        `squared_errors`, the `products` of outputs and labels, and the `output_squares`.
        """
        weights, truths = examples.weights, examples.truths - args["fill"]
        outputs = (outputs - args["fill"]).where(~truths.isnan(), 0)
        truths = truths.nan_to_num()
        return {
            "squared_errors": weights @ (outputs - truths).square(),
            "products": weights @ (outputs * truths),
            "output_squares": weights @ outputs.square(),
        }

    @query()
    def counts(self, examples: Examples, args: Sums) -> Sums:
        """Returns weighted sums over each column's labelled images.

        `masses` sums the images' weights, `totals` their labels, and `squares` their squared
        labels. If `args` has `overlaps`, the result has it too: the C x C counts of the images that
        are labelled in both of two columns.
        """
        assessed, values = (~examples.truths.isnan()).double(), examples.truths.nan_to_num()
        sums = {
            "masses": examples.weights @ assessed,
            "totals": examples.weights @ values,
            "squares": examples.weights @ values.square(),
        }
        if "overlaps" in args:
            sums["overlaps"] = assessed.T @ assessed
        return sums

    @query()
    def left_out(self, examples: Examples, args: Sums) -> Sums:
        """Returns the `left_out_sums`, stacked along a first axis for the penalties.

        If only one patient has a yes-or-no label, these sums reveal that patient's outputs. Each
        penalty of each refit would then give the server an equation for the patient's features. So
        behind a gate, the outputs get noise.
        """
        examples, by_penalty = self.regression_examples(examples, args), []
        for index, outputs in enumerate(left_out_outputs(examples, args)):
            if examples.more_jitter:
                outputs += _OUTPUT_JITTER * examples.more_jitter(
                    (index, round(float(args["mass"])))
                )
            by_penalty.append(self.left_out_sums(outputs, examples, args))
        return {name: torch.stack([sums[name] for sums in by_penalty]) for name in by_penalty[0]}

    @query()
    def left_out_tallies(self, examples: Examples, args: Sums) -> Sums:
        """Returns the error counts (`tally`) of the left-out predictions for training images.

        Each column takes the penalty whose index is in `penalties`, and then its slope and offset.
        """
        examples = self.regression_examples(examples, args)
        chosen = torch.zeros_like(examples.targets)
        for index, outputs in enumerate(left_out_outputs(examples, args)):
            chosen = outputs.where(args["penalties"] == index, chosen)
        return self.tally_examples(chosen * args["slopes"] + args["offsets"], examples, args)


def _sets_of_columns(counts: Sums) -> list[Sums]:
    """Returns the arguments for each regression to fit, starting with that on the most images.

    Columns that were assessed on exactly the same images share a regression, whose arguments are
    `{"columns": mask}`. Without `overlaps` in the counts, or with too many such sets, there is one
    regression for all columns, whose arguments are empty.
    """
    if "overlaps" not in counts:
        return [{}]
    overlaps = counts["overlaps"].round()
    images = overlaps.diagonal()
    has_same_images = (overlaps == images) & (overlaps == images[:, None])
    sets = has_same_images[images > 0].unique(dim=0)
    if len(sets) > _MAX_REGRESSIONS:
        return [{}]
    return [{"columns": columns} for columns in sorted(sets, key=lambda s: -float(images[s][0]))]
