"""Compares conditions on one metric, with intervals and paired tests over their seeds.

A *condition* is a set of runs that differ only by seed. The output calls it a group.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scipy import stats

from fedssl.errors import UsageError
from fedssl.reporting.columns import Column, by_seed, is_share
from fedssl.reporting.confounds import confounds
from fedssl.reporting.grouping import Conditions, Names
from fedssl.runtime.intervals import mean_interval, paired_p_value

# Further metrics to show beside the one that is compared.
ExtraMetrics = Sequence[str | Column]


class ConditionResults(NamedTuple):
    """One condition's results on the compared metric. The fields name the columns of the CSV.

    A value is NaN if the runs cannot tell it. All intervals are at 95%.

    Attributes:
        runs: The number of runs.
        round_0: The mean without training.
        mean: The mean over the seeds.
        sd: Their standard deviation.
        low: The lower end of the mean's interval. With one seed, it is that of the run's own
            interval over the test images.
        high: The upper end.
        gap: The difference from the first condition. If the two share at least two seeds, it is the
            mean of those paired differences. Otherwise it is the difference of the means.
        gap_low: The lower end of that difference's interval.
        gap_high: The upper end.
        p: The p-value of the paired t-test against the first condition.
    """

    runs: int
    round_0: float
    mean: float
    sd: float
    low: float
    high: float
    gap: float
    gap_low: float
    gap_high: float
    p: float


class Comparison:
    """Compares each condition with the first, by default on the last value of a metric.

    Args:
        conditions: The runs of each condition, by its name.
        metric: The metric to compare, which every run must have.
        rank_by: A metric to sort the conditions by, the highest first.
        names: The user's words for the metrics.

    Attributes:
        column: The compared metric.
        runs: The runs of all conditions.
    """

    def __init__(
        self,
        conditions: Conditions,
        metric: str | Column,
        rank_by: str | None = None,
        names: Names | None = None,
    ) -> None:
        self.column = Column.usual(metric, last=True) if isinstance(metric, str) else metric
        self.conditions, self.metric, self.rank_by = dict(conditions), self.column.metric, rank_by
        self.runs = [run for runs in conditions.values() for run in runs]
        self.names = names or Names()
        if rank_by:
            self._require("rank_by", rank_by)
        self._require("metric", self.metric)
        if rank_by:
            order = sorted(conditions, key=lambda name: -self.mean(name, rank_by))
            self.conditions = {name: conditions[name] for name in order}

    def mean(self, condition: str, metric: str) -> float:
        """Returns the condition's mean of any metric over its seeds, or NaN if it has none."""
        return Column.usual(metric).mean(self.conditions[condition])

    def results(self, condition: str) -> ConditionResults:
        """Returns the named condition's results on the compared metric."""
        runs, first = self.conditions[condition], next(iter(self.conditions))
        sample, baseline = self._by_seed(condition), self._by_seed(first)
        values = list(sample.values())
        mean = statistics.fmean(values)
        if len(values) > 1:
            low, high = mean_interval(values)
        else:
            low, high = (
                runs[0].results.get(f"{self.metric}_{e}", math.nan) for e in ("low", "high")
            )

        gap = gap_low = gap_high = p = math.nan
        if condition != first:
            gap = mean - statistics.fmean(baseline.values())
            paired_gaps = [sample[seeds] - baseline[seeds] for seeds in sample if seeds in baseline]
            if len(paired_gaps) > 1:
                gap, p = statistics.fmean(paired_gaps), paired_p_value(paired_gaps)
                gap_low, gap_high = mean_interval(paired_gaps)
        at_start = statistics.fmean(by_seed(runs, self.column.at_start).values())
        sd = _standard_deviation(values)
        return ConditionResults(len(runs), at_start, mean, sd, low, high, gap, gap_low, gap_high, p)

    def table(self, also: ExtraMetrics = ()) -> list[list[str]]:
        """Returns the table for people to read, with its header and without any empty column.

        `also` names further metrics, each of which gets a column.
        """
        main, conditions = self.column, list(self.conditions.values())
        results = [self.results(name) for name in self.conditions]
        start_heading = "Untrained" if self._is_evaluated(main) else "Round 0"
        columns = [
            ["Group", *self.conditions],
            ["Runs", *(str(len(runs)) for runs in conditions)],
            [start_heading, *main.cells(conditions, at_start=True)],
            [main.heading(self.names), *main.cells(conditions)],
            ["95% interval", *(self._interval_text(r.low, r.high) for r in results)],
            ["Against first", *map(self._gap_text, results)],
            ["p", *("" if math.isnan(r.p) else f"{r.p:.2g}" for r in results)],
        ]
        for column in self._extra_columns(also):
            if self._is_evaluated(column):
                columns.append(["Untrained", *column.cells(conditions, at_start=True)])
            columns.append([column.heading(self.names), *column.cells(conditions)])
        filled = [column for column in columns if any(column[1:])]
        return [list(row) for row in zip(*filled, strict=True)]

    def numbers(self, also: ExtraMetrics = ()) -> list[list[str]]:
        """Returns the rows for a CSV file: a header, and each condition's unscaled numbers.

        The columns are the fields of `ConditionResults`, and further ones for each metric in
        `also`.
        """
        extra, rows = self._extra_columns(also), []
        for name, runs in self.conditions.items():
            row: dict[str, str | float] = {"group": name, "metric": self.metric}
            row |= self.results(name)._asdict()
            row |= {column.metric: column.mean(runs) for column in extra}
            row["statistic"] = self.column.statistic
            for column in extra:
                values = [v for v in by_seed(runs, column.of).values() if not math.isnan(v)]
                starts = by_seed(runs, column.at_start).values()
                row |= {
                    f"{column.metric} sd": _standard_deviation(values),
                    f"{column.metric} seeds": len(values),
                    f"{column.metric} round_0": statistics.fmean(starts),
                    f"{column.metric} statistic": column.statistic,
                }
            rows.append(row)
        return [list(rows[0]), *([_csv_cell(value) for value in row.values()] for row in rows)]

    def tests(self) -> Iterator[str]:
        """Yields a sentence on each paired test, for a table that has no room for them."""
        first, heading = next(iter(self.conditions)), self.column.heading(self.names)
        for name in self.conditions:
            result = self.results(name)
            if not math.isnan(result.p):
                gap = self._gap_text(result)
                yield f"{name} against {first}, in {heading}: {gap}, p = {result.p:.2g}."

    def notes(self, also: ExtraMetrics = ()) -> Iterator[str]:
        """Yields the warnings and remarks that a reader needs to interpret the table."""
        columns = [self.column, *self._extra_columns(also)]
        metrics = [column.metric for column in columns]
        yield from (f"Warning: {warning}." for warning in confounds(self.conditions, metrics))
        # The best of such a column is still set in bold, which would look like a success.
        for column in filter(self._is_worse_than_untrained, columns):
            yield f"Warning: in {column.metric}, every group is below its score without training."

        first, *others = (set(self._by_seed(name)) for name in self.conditions)
        if any(len(seeds) == 1 for seeds in (first, *others)):
            yield (
                "With one seed, seed variance is unknown: such a group's interval, if any, covers "
                "only the choice of test images."
            )
        if any(len(seeds) > 1 and len(seeds & first) < 2 for seeds in others):
            yield "A paired test needs two seeds in common with the first group."
        if sum(len(seeds & first) > 1 for seeds in others) > 1:
            yield "The p-values are not corrected for making several comparisons."
        if self.rank_by:
            yield self._describe_ranking(self.rank_by)

    def _require(self, flag: str, metric: str) -> None:
        """Raises a `UsageError` if any run lacks the metric that the user gave to this flag."""
        if lacking := next((run for run in self.runs if metric not in run.results), None):
            usual = ("probe/accuracy", "rank/effective")
            example = next((name for name in usual if name in lacking.results), "train/loss")
            raise UsageError(
                f"{lacking.folder.path} has no {metric}: set --{flag} to a column of its "
                f"metrics.csv, such as {example}, or run fedssl evaluate"
            )

    def _by_seed(self, condition: str) -> dict[str, float]:
        return by_seed(self.conditions[condition], self.column.of)

    def _extra_columns(self, also: ExtraMetrics) -> list[Column]:
        """Returns the columns of the ranking metric and the extra ones, each of them once."""
        columns = (Column.usual(c) if isinstance(c, str) else c for c in (self.rank_by, *also) if c)
        return list({column.metric: column for column in columns}.values())

    def _interval_text(self, low: float, high: float) -> str:
        return "" if math.isnan(low) else f"{self.column.shown(low)} to {self.column.shown(high)}"

    def _gap_text(self, result: ConditionResults) -> str:
        gap, interval = (
            self.column.shown(result.gap, "+"),
            self._interval_text(result.gap_low, result.gap_high),
        )
        return f"{gap} ({interval})" if interval else gap

    def _is_worse_than_untrained(self, column: Column) -> bool:
        """Returns whether the column is an accuracy that training lowered in all conditions."""
        return is_share(column.metric) and all(
            column.mean(runs) < statistics.fmean(by_seed(runs, column.at_start).values())
            for runs in self.conditions.values()
        )

    def _is_evaluated(self, column: Column) -> bool:
        """Returns whether the metric comes from `fedssl evaluate`, and not from training."""
        return any(column.metric in run.evaluated for run in self.runs)

    def _describe_ranking(self, rank_by: str) -> str:
        """Returns which condition ranks first, and how well that ranking predicts the metric."""
        ranks = [self.mean(name, rank_by) for name in self.conditions]
        scores = [self.mean(name, self.metric) for name in self.conditions]
        text = f"By {rank_by}, the choice is {next(iter(self.conditions))}."
        if rank_by == self.metric or min(len(set(ranks)), len(set(scores))) < 2:
            return text
        return (
            f"{text} Its {self.metric} is {self.column.shown(max(scores) - scores[0])} below the "
            f"highest; Spearman's correlation is {stats.spearmanr(ranks, scores).statistic:.2f}."
        )


def _standard_deviation(values: Sequence[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else math.nan


def _csv_cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return "" if math.isnan(value) else f"{value:.7g}"
