"""Runs in groups that differ only by seed, and what can be said of their differences."""

import math
import statistics
from collections.abc import Iterator, Sequence

from scipy import stats

from fedssl.errors import UsageError
from fedssl.reporting.columns import Column, by_seed, is_share
from fedssl.reporting.confounds import confounds
from fedssl.reporting.grouping import Groups, Names
from fedssl.runtime.intervals import mean_interval, paired_p_value

Also = Sequence[str | Column]


class Comparison:
    """Each group against the first, on the last measured value of a metric."""

    def __init__(
        self,
        groups: Groups,
        metric: str | Column,
        rank_by: str | None = None,
        names: Names | None = None,
    ) -> None:
        self.column = Column.usual(metric, last=True) if isinstance(metric, str) else metric
        self.groups, self.metric, self.rank_by = dict(groups), self.column.metric, rank_by
        self.runs, self.names = [run for runs in groups.values() for run in runs], names or Names()
        for flag, name in [("rank_by", rank_by), ("metric", self.metric)]:
            if name and (lacking := [run for run in self.runs if name not in run.results]):
                usual = ("probe/accuracy", "rank/effective")
                usable = next((n for n in usual if n in lacking[0].results), "train/loss")
                raise UsageError(
                    f"{lacking[0].folder.path} has no {name}: set --{flag} to a column of its "
                    f"metrics.csv, such as {usable}, or run fedssl evaluate"
                )
        if rank_by:
            order = sorted(groups, key=lambda name: -self.mean(name, rank_by))
            self.groups = {name: groups[name] for name in order}

    def mean(self, group: str, metric: str) -> float:
        """NaN where no run has it. A round's bytes are its mean, and its seconds the median."""
        return Column.usual(metric).mean(self.groups[group])

    def table(self, also: Also = ()) -> list[list[str]]:
        """For reading: accuracies in percent, and a spread beside each mean."""
        main, groups = self.column, list(self.groups.values())
        figures = list(map(self.figures, self.groups))
        columns = [
            ["Group", *self.groups],
            ["Runs", *(str(len(runs)) for runs in groups)],
            ["Untrained" if self._is_evaluated(main) else "Round 0", *main.cells(groups, True)],
            [main.heading(self.names), *main.cells(groups)],
            ["95% interval", *(self._span(f["low"], f["high"]) for f in figures)],
            ["Against first", *map(self._gap, figures)],
            ["p", *("" if math.isnan(f["p"]) else f"{f['p']:.2g}" for f in figures)],
        ]
        for column in self._more(also):
            if self._is_evaluated(column):
                columns.append(["Untrained", *column.cells(groups, at_start=True)])
            columns.append([column.heading(self.names), *column.cells(groups)])
        return [list(row) for row in zip(*(c for c in columns if any(c[1:])), strict=True)]

    def numbers(self, also: Also = ()) -> list[list[str]]:
        """For a spreadsheet: one unscaled number a cell."""
        more, rows = self._more(also), []
        for name, runs in self.groups.items():
            row: dict[str, str | float] = {"group": name, "metric": self.metric}
            row |= self.figures(name) | {column.metric: column.mean(runs) for column in more}
            row["statistic"] = self.column.statistic
            for column in more:
                values = [v for v in by_seed(runs, column.of).values() if not math.isnan(v)]
                starts = by_seed(runs, column.at_start).values()
                row |= {
                    f"{column.metric} sd": _deviation(values),
                    f"{column.metric} seeds": len(values),
                    f"{column.metric} round_0": statistics.fmean(starts),
                    f"{column.metric} statistic": column.statistic,
                }
            rows.append(row)
        return [list(rows[0]), *(list(map(_plainly, row.values())) for row in rows)]

    def figures(self, group: str) -> dict[str, float]:
        """NaN stands for what these runs cannot tell."""
        runs, first, unknown = self.groups[group], next(iter(self.groups)), (math.nan, math.nan)
        own, theirs = self._by_seed(group), self._by_seed(first)
        values = list(own.values())
        wilson = (runs[0].results.get(f"{self.metric}_{end}", math.nan) for end in ("low", "high"))
        low, high = mean_interval(values) if len(values) > 1 else wilson
        gaps = [own[seed] - theirs[seed] for seed in own if seed in theirs and group != first]
        is_paired, mean = len(gaps) > 1, statistics.fmean(values)
        gap = statistics.fmean(gaps) if is_paired else mean - statistics.fmean(theirs.values())
        gap_low, gap_high = mean_interval(gaps) if is_paired else unknown
        return {
            "runs": len(runs),
            "round_0": statistics.fmean(by_seed(runs, self.column.at_start).values()),
            "mean": mean,
            "sd": _deviation(values),
            "low": low,
            "high": high,
            "gap": math.nan if group == first else gap,
            "gap_low": gap_low,
            "gap_high": gap_high,
            "p": paired_p_value(gaps) if is_paired else math.nan,
        }

    def tests(self) -> Iterator[str]:
        """The paired tests in words, for a table that has no room for them."""
        first, heading = next(iter(self.groups)), self.column.heading(self.names)
        for name in self.groups:
            if not math.isnan((figures := self.figures(name))["p"]):
                gap, p = self._gap(figures), figures["p"]
                yield f"{name} against {first}, in {heading}: {gap}, p = {p:.2g}."

    def notes(self, also: Also = ()) -> Iterator[str]:
        columns = [self.column, *self._more(also)]
        metrics = [column.metric for column in columns]
        yield from (f"Warning: {warning}." for warning in confounds(self.groups, metrics))
        for column in filter(self._has_only_fallen, columns):
            yield f"Warning: in {column.metric}, every group is below its score without training."
        seeds = [set(self._by_seed(name)) for name in self.groups]
        if any(len(own) == 1 for own in seeds):
            yield (
                "With one seed, seed variance is unknown: such a group's interval, if any, covers "
                "only the choice of test images."
            )
        if any(len(own) > 1 and len(own & seeds[0]) < 2 for own in seeds[1:]):
            yield "A paired test needs two seeds in common with the first group."
        if sum(len(own & seeds[0]) > 1 for own in seeds[1:]) > 1:
            yield "The p-values are not corrected for making several comparisons."
        if self.rank_by:
            yield self._choice(self.rank_by)

    def _more(self, also: Also) -> list[Column]:
        named = (Column.usual(c) if isinstance(c, str) else c for c in (self.rank_by, *also) if c)
        return list({column.metric: column for column in named}.values())

    def _span(self, low: float, high: float) -> str:
        return "" if math.isnan(low) else f"{self.column.shown(low)} to {self.column.shown(high)}"

    def _gap(self, figures: dict[str, float]) -> str:
        within = self._span(figures["gap_low"], figures["gap_high"])
        return self.column.shown(figures["gap"], "+") + (within and f" ({within})")

    def _has_only_fallen(self, column: Column) -> bool:
        """The best of such groups is still set in bold."""
        return is_share(column.metric) and all(
            column.mean(runs) < statistics.fmean(by_seed(runs, column.at_start).values())
            for runs in self.groups.values()
        )

    def _is_evaluated(self, column: Column) -> bool:
        return any(column.metric in run.evaluated for run in self.runs)

    def _choice(self, rank_by: str) -> str:
        means = [[self.mean(name, m) for name in self.groups] for m in (rank_by, self.metric)]
        text = f"By {rank_by}, the choice is {next(iter(self.groups))}."
        if rank_by == self.metric or min(len(set(column)) for column in means) < 2:
            return text
        return (
            f"{text} Its {self.metric} is {self.column.shown(max(means[1]) - means[1][0])} below "
            f"the highest; Spearman's correlation is {stats.spearmanr(*means).statistic:.2f}."
        )

    def _by_seed(self, group: str) -> dict[str, float]:
        return by_seed(self.groups[group], self.column.of)


def _deviation(values: Sequence[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else math.nan


def _plainly(value: str | float) -> str:
    return value if isinstance(value, str) else "" if math.isnan(value) else f"{value:.7g}"
