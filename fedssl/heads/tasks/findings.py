"""Several findings for each image, each of which it has or lacks."""

import math

import torch
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.heads.examples import Examples
from fedssl.heads.fitted import Fitted
from fedssl.heads.leaving_out import shares_of_group
from fedssl.heads.sums import Sums
from fedssl.heads.tallies import (
    ODDS,
    auroc,
    by_truth,
    calibration_error,
    edge_below,
    finite_mean,
    platt_scaling,
)
from fedssl.heads.tasks.numbers import Calibration, Numbers
from fedssl.storage.scores import Scores

_SPAN = 12  # which spreads outputs from 0 to 1 over the bins of log-odds


class Findings(Numbers):
    """Regresses each finding as a number, and calibrates that. Numbers may stand beside them."""

    def check(self) -> None:
        if not self.outputs.targets:
            raise UsageError(
                "--task findings needs columns of 1 and 0, or findings in a cell: drop it, or name "
                "them in --data.targets as NAME:finding or NAME:findings"
            )

    @property
    def is_finding(self) -> Tensor:
        return ~torch.tensor(self.outputs.numbers)

    # At the server.

    def blank_outputs(self) -> Tensor:
        return ODDS[0] * self.is_finding

    def calibrated(self, left_out: Sums, calibration: Calibration) -> Calibration:
        """Calling a finding from its prevalence up weighs both kinds of mistake alike."""
        slopes, offsets, lean = (each.clone() for each in calibration)
        for column in self.is_finding.nonzero()[:, 0].tolist():
            if not (tally := left_out["odds"][column]).any():
                continue
            slope, offset = platt_scaling(tally)
            threshold = math.log((tally[1].sum() + 0.5) / (tally[0].sum() + 0.5))
            if (share := self.settings.sensitivity) and tally[1].any():
                edge = edge_below(left_out["positive_groups"][column], ODDS, share)
                threshold = slope * edge + offset
            elif not tally.any(1).all():
                threshold = 0
            slopes[column], offsets[column] = slope * _SPAN, offset - slope * _SPAN / 2
            lean[column] = -threshold
        return Calibration(slopes, offsets, lean)

    def scores(self, sums: Sums, fitted: Fitted) -> Scores:
        numbers, odds = super().scores(sums, fitted), sums["odds"].round()
        specificity, recall = (sums["right"] / odds.sum(2)).T
        figures = {
            "auroc": odds.new_tensor(list(map(auroc, odds))),
            "positives": odds[:, 1].sum(1),
            "threshold": (-fitted.threshold_offset).sigmoid(),
            "specificity": specificity,
            "recall": recall,
            "calibration_error": odds.new_tensor(list(map(calibration_error, odds))),
        }
        own = {
            name: each.where(self.is_finding, math.nan).tolist() for name, each in figures.items()
        }
        overall = {name: finite_mean(own[name]) for name in ("auroc", "calibration_error")}
        overall["balanced_accuracy"] = finite_mean(own["recall"] + own["specificity"])
        columns = {"images": numbers.columns.pop("images")} | own | numbers.columns
        return Scores(numbers.names, columns, overall | numbers.overall)

    # At a site.

    def left_out_sums(self, outputs: Tensor, examples: Examples, given: Sums) -> Sums:
        findings, odds = examples.truths.where(self.is_finding, math.nan), _SPAN * (outputs - 0.5)
        once_a_group = shares_of_group((findings == 1).double(), examples.groups)
        return super().left_out_sums(outputs, examples, given) | {
            "odds": by_truth(odds, findings, examples.weights[:, None].expand_as(odds)),
            "positive_groups": by_truth(odds, findings, once_a_group)[:, 1],
        }

    def tally(self, outputs: Tensor, truths: Tensor, given: Sums) -> Sums:
        findings = truths.where(self.is_finding, math.nan)
        is_right = (outputs + given["lean"] > 0) == findings
        right = torch.stack([(is_right & (findings == k)).sum(0) for k in (0, 1)], dim=1)
        sums = {"odds": by_truth(outputs, findings), "right": right.double()}
        return super().tally(outputs, truths, given) | sums
