"""The task of predicting several findings for each image, each of which is present or absent.

This is multi-label classification. It extends the ridge regression of `numbers.py`, which explains
the terms that both files use. In shapes, N counts images and C columns of labels.
"""

import math

import torch
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Fitted
from fedssl.heads.leaving_out import shares_within_group
from fedssl.heads.sums import Sums
from fedssl.heads.tallies import (
    LOG_ODDS_EDGES,
    auroc,
    calibration_error,
    conformal_threshold,
    finite_mean,
    histogram_by_truth,
    platt_scaling,
)
from fedssl.heads.tasks.numbers import Calibration, Numbers
from fedssl.models.classifier import THRESHOLD_OFFSET
from fedssl.storage.scores import Scores

# A regression's outputs lie around 0 to 1. Before they are calibrated, `this * (output - 0.5)`
# spreads them over the bins that are meant for log-odds.
_RAW_SCALE = 12


class Findings(Numbers):
    """Predicts several yes-or-no findings for each image, and any numbers beside them.

    Each finding is fitted by ridge regression on its 0s and 1s. Platt scaling on the left-out
    outputs then turns that into log-odds.
    """

    def check(self) -> None:
        if not self.outputs.targets:
            raise UsageError(
                "--task findings needs columns of 1 and 0, or findings in a cell: drop it, or name "
                "them in --data.targets as NAME:finding or NAME:findings"
            )

    @property
    def is_finding(self) -> Tensor:
        """Whether each of the C outputs is a finding rather than a number."""
        return ~torch.tensor(self.outputs.numbers)

    # At the server.

    def outputs_without_labels(self) -> Tensor:
        """Returns very low log-odds for each finding, and 0 for each number."""
        return LOG_ODDS_EDGES[0] * self.is_finding

    def calibrate(self, left_out: Sums, calibration: Calibration) -> Calibration:
        """Returns the calibration with Platt scaling and a threshold for each finding.

        By default a finding is predicted as present where its probability is above its prevalence,
        which maximises the balanced accuracy. A fixed sensitivity sets the threshold instead.
        """
        slopes, offsets, threshold_offset = (tensor.clone() for tensor in calibration)
        sensitivity = self.settings.sensitivity
        for column in self.is_finding.nonzero()[:, 0].tolist():
            histogram = left_out["odds"][column]
            if not histogram.any():
                continue
            negatives, positives = histogram
            slope, offset = platt_scaling(histogram)
            if sensitivity and positives.any():
                by_group = left_out["positive_groups"][column]
                threshold = (
                    slope * conformal_threshold(by_group, LOG_ODDS_EDGES, sensitivity) + offset
                )
            elif negatives.any() and positives.any():
                threshold = math.log((positives.sum() + 0.5) / (negatives.sum() + 0.5))
            else:
                threshold = 0
            slopes[column], offsets[column] = slope * _RAW_SCALE, offset - slope * _RAW_SCALE / 2
            threshold_offset[column] = -threshold
        return Calibration(slopes, offsets, threshold_offset)

    def scores(self, sums: Sums, fitted: Fitted) -> Scores:
        """Returns each finding's AUROC and other scores, and each number's mean absolute error.

        `sums` is the sites' summed `tally`. A score that does not apply to a column is NaN.
        """
        of_numbers, odds = super().scores(sums, fitted), sums["odds"].round()
        specificity, recall = (sums["right"] / odds.sum(2)).T
        figures = {
            "auroc": odds.new_tensor([auroc(histogram) for histogram in odds]),
            "positives": odds[:, 1].sum(1),
            "threshold": (-fitted.threshold_offset).sigmoid(),
            "specificity": specificity,
            "recall": recall,
            "calibration_error": odds.new_tensor([calibration_error(h) for h in odds]),
        }
        columns = {name: t.where(self.is_finding, math.nan).tolist() for name, t in figures.items()}
        overall = {name: finite_mean(columns[name]) for name in ("auroc", "calibration_error")}
        overall["balanced_accuracy"] = finite_mean(columns["recall"] + columns["specificity"])
        columns = {"images": of_numbers.columns.pop("images")} | columns | of_numbers.columns
        return Scores(of_numbers.names, columns, overall | of_numbers.overall)

    # At a site.

    def left_out_sums(self, outputs: Tensor, examples: Examples, args: Sums) -> Sums:
        """Returns the sums for numbers, and two histograms of each finding's raw outputs.

        `odds` is C x 2 x bins, for negatives and positives. `positive_groups` is C x bins, and
        counts each group that has the finding once.
        """
        findings = examples.truths.where(self.is_finding, math.nan)
        raw = _RAW_SCALE * (outputs - 0.5)
        once_per_group = shares_within_group((findings == 1).double(), examples.groups)
        return super().left_out_sums(outputs, examples, args) | {
            "odds": histogram_by_truth(raw, findings, examples.weights[:, None].expand_as(raw)),
            "positive_groups": histogram_by_truth(raw, findings, once_per_group)[:, 1],
        }

    def tally(self, outputs: Tensor, truths: Tensor, args: Sums) -> Sums:
        """Returns the counts from which `scores` are computed, for N x C outputs and labels.

        To those of `Numbers.tally` it adds two, each split into a finding's negatives and its
        positives. `odds` is the C x 2 x bins histograms of the log-odds, and `right` is the C x 2
        counts of correct predictions.
        """
        findings = truths.where(self.is_finding, math.nan)
        is_right = (outputs + args[THRESHOLD_OFFSET] > 0) == findings
        right = torch.stack([(is_right & (findings == truth)).sum(0) for truth in (0, 1)], dim=1)
        sums = {"odds": histogram_by_truth(outputs, findings), "right": right.double()}
        return super().tally(outputs, truths, args) | sums
