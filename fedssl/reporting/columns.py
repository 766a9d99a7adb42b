"""Reduces a metric to one number for each run, and formats a table's column of those numbers.

A cell of the column is the mean over the runs of one *condition*: runs that differ only by seed.
"""

import math
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from fedssl.reporting.grouping import Names, seeds_of
from fedssl.reporting.tables import Best
from fedssl.storage import RunRecord

# What a curve can be drawn against. `simulated` is the seconds on the simulated clock.
Axis = Literal["rounds", "images", "bytes", "seconds", "simulated"]
# How a metric's values over the rounds become one number. A `total` is already summed in the run.
Statistic = Literal["last", "mean", "median", "total"]

MEGABYTE = 1e6
_LOWER_IS_BETTER = re.compile(
    "loss|error|objective|epsilon|alignment|uniformity|(^|/)(comm|time|total|risk|drift)/"
)
_IS_SHARE = re.compile(
    "accuracy|iou$|dice$|alarm_rate$|recall$|(^|/)(probe_clients|shots|sites|personalised)/"
)
_STATISTIC_BY_PREFIX: dict[str, Statistic] = {"comm": "mean", "time": "median", "total": "total"}
# What a short heading has for each part of a metric's name.
_SHORT_WORDS = {
    "knn": "kNN",
    "finetune": "tuned",
    "personalised": "personal",
    "val_accuracy": "val",
    "round_s": "seconds a round",
    **dict.fromkeys(("accuracy", "effective", "total", "comm", "time"), ""),
}


class Unit(NamedTuple):
    """The unit that a metric is shown in: its symbol, and how much of the metric one unit is."""

    symbol: str
    size: float


def is_share(metric: str) -> bool:
    """Returns whether the metric is a share from 0 to 1, to be shown in percent."""
    return bool(_IS_SHARE.search(metric))


def spent(run: RunRecord, x: Axis, rounds: np.ndarray) -> np.ndarray:
    """Returns how much of `x`, such as images or bytes, the run had used by each given round."""
    if x == "rounds":
        return rounds
    if x == "simulated":
        clock = {row["round"]: row.get("time/simulated_s", 0) for row in run.rows}
        return np.array([clock[round] for round in rounds])
    by_round = {row["round"]: cost for row, cost in zip(run.rows, run.costs, strict=True)}
    return np.array([by_round[round][f"total/{x}"] for round in rounds])


def by_seed(runs: Sequence[RunRecord], value: Callable[[RunRecord], float]) -> dict[str, float]:
    """Returns `value(run)` for the runs, keyed by a text that stands for each run's seeds.

    Runs with the same seeds are not independent, so they give one entry: the mean of their values.

    Private runs without `--privacy.seed` keep an entry each, since their noise differs.
    """
    repeats: dict[str, list[float]] = {}
    for run in runs:
        key = seeds_of(run)
        has_secret_noise = "privacy/epsilon" in run.summary and run.config["privacy.seed"] is None
        if has_secret_noise and key in repeats:  # it is an independent draw all the same
            key = f"{key}{run.folder.path}"
        repeats.setdefault(key, []).append(value(run))
    return {seeds: statistics.fmean(values) for seeds, values in repeats.items()}


@dataclass(frozen=True)
class Column:
    """One metric in a table of runs: how to read it from a run, and how to show it.

    Attributes:
        metric: Its name in `metrics.csv`, or among the results of `fedssl evaluate`.
        statistic: How a run's values over the rounds become one.
        lower_is_better: Whether the lowest value is the best.
        missing_text: What a cell says if its runs have no value.
    """

    metric: str
    statistic: Statistic = "last"
    lower_is_better: bool = False

    missing_text = ""

    @classmethod
    def usual(cls, metric: str, lower: Sequence[str] = (), last: bool = False) -> "Column":
        """Returns the column that suits the metric's name.

        `comm/` metrics take their mean over the rounds, and `time/` metrics their median. Others
        take their last value.

        Args:
            metric: The metric's name.
            lower: More metrics of which the lowest is the best, beside losses, errors and costs.
            last: Whether to take the last value even of bytes and seconds.
        """
        statistic = _STATISTIC_BY_PREFIX.get(metric.partition("/")[0], "last")
        is_running_total = metric == "time/simulated_s"
        if (last or is_running_total) and statistic != "total":
            statistic = "last"
        return cls(metric, statistic, metric in lower or bool(_LOWER_IS_BETTER.search(metric)))

    def of(self, run: RunRecord) -> float:
        """Returns the run's value, or NaN if it has none."""
        if self.metric not in run.results or self.statistic in ("last", "total"):
            return run.results.get(self.metric, math.nan)
        over_rounds = statistics.fmean if self.statistic == "mean" else statistics.median
        _, values = run.curve(self.metric)
        return float(over_rounds(values)) if len(values) else math.nan

    def at_start(self, run: RunRecord) -> float:
        """Returns the value without training, or NaN if that is not known.

        It is that of round 0, or for a result of `fedssl evaluate` that of the untrained encoder.
        """
        if self.metric in run.evaluated:
            return run.evaluated[self.metric].untrained.get(self.metric, math.nan)
        has_round_zero = run.rows and run.rows[0]["round"] == 0
        return run.rows[0].get(self.metric, math.nan) if has_round_zero else math.nan

    def mean(self, runs: Sequence[RunRecord]) -> float:
        """Returns the mean over the seeds that have a value, or NaN if none has."""
        return _mean(by_seed(runs, self.of))

    @property
    def unit(self) -> Unit:
        if is_share(self.metric):
            return Unit("%", 0.01)
        return Unit("MB", MEGABYTE) if self.metric.startswith("total/bytes") else Unit("", 1)

    @property
    def meaning(self) -> str:
        """The full heading, such as `probe/accuracy (last, %)`."""
        is_over_rounds = self.statistic in ("mean", "median")
        statistic = f"{self.statistic} a round" if is_over_rounds else self.statistic
        return f"{self.metric} ({', '.join(filter(None, [statistic, self.unit.symbol]))})"

    @property
    def short(self) -> str:
        """A paper's heading, such as `1% tuned val` for `1%/finetune/val_accuracy`."""
        if self.metric.startswith("total/bytes"):
            return " ".join(["MB", *self.metric.split("_")[1:]])
        parts = [_SHORT_WORDS.get(part, part.replace("_", " ")) for part in self.metric.split("/")]
        text = " ".join(filter(None, parts)) or self.metric
        return text if text.startswith("kNN") else text[0].upper() + text[1:]

    def heading(self, names: Names, is_short: bool = False) -> str:
        """Returns the user's word for the metric, or else the short or the full heading."""
        return names.words.get(self.metric, self.short if is_short else self.meaning)

    def shown(self, value: float, sign: str = "") -> str:
        """Formats the value in the column's unit, or as "" if NaN. `sign="+"` forces a sign."""
        if math.isnan(value):
            return ""
        return f"{value / self.unit.size:{sign},.{self._decimals([value])}f}"

    def cells(self, conditions: Sequence[Sequence[RunRecord]], at_start: bool = False) -> list[str]:
        """Returns a cell for each condition: the mean ± standard deviation over its seeds.

        The best cell is a `Best`, which LaTeX sets in bold.

        Args:
            conditions: The runs of each row of the table.
            at_start: Whether to give the values without training, of which none is marked the best.
        """
        samples = [by_seed(runs, self.at_start if at_start else self.of) for runs in conditions]
        means = [_mean(sample) for sample in samples]
        decimals, scale = self._decimals(means), self.unit.size
        # A mean over only the seeds that have a value may flatter its condition, so only complete
        # ones compete. They are compared as they are shown, so that equal cells are marked alike.
        complete = {
            row: round(mean / scale, decimals)
            for row, (mean, sample) in enumerate(zip(means, samples, strict=True))
            if sample and len(_known(sample)) == len(sample)
        }
        best = (min if self.lower_is_better else max)(complete.values(), default=None)
        marks_best = not at_start and len(conditions) > 1 and set(means) != {means[0]}

        cells = []
        for row, (mean, sample) in enumerate(zip(means, samples, strict=True)):
            known = _known(sample)
            if not known:
                cells.append(self.missing_text if sample and not at_start else "")
                continue
            text = f"{mean / scale:,.{decimals}f}"
            if len(known) > 1:
                text += f" ± {statistics.stdev(known) / scale:,.{decimals}f}"
            if row not in complete:
                text += f" ({len(known)} of {len(sample)})"
            is_best = marks_best and row in complete and complete[row] == best
            cells.append(Best(text) if is_best else text)
        return cells

    def _decimals(self, values: Sequence[float]) -> int:
        """Returns how many decimals to show.

        Percentages get 1 and whole numbers 0. Otherwise the smallest value gets three digits.
        """
        if self.unit.symbol == "%":
            return 1
        sizes = [abs(value) / self.unit.size for value in values if value and math.isfinite(value)]
        if all(float(size).is_integer() for size in sizes):
            return 0
        return max(2 - math.floor(math.log10(min(sizes))), 0)


@dataclass(frozen=True, kw_only=True)
class Cost(Column):
    """A column of the rounds, images, bytes or seconds that a run took to reach a target score.

    Attributes:
        score: The metric that must reach the target.
        target: The value to reach.
        x: What is counted, up to the first evaluation that reached the target.
    """

    score: Column
    target: float
    x: Axis

    missing_text = "not reached"

    @classmethod
    def to_reach(cls, target: float, score: Column, x: Axis) -> "Cost":
        return cls("target", "total", lower_is_better=True, score=score, target=target, x=x)

    def of(self, run: RunRecord) -> float:
        rounds, values = run.curve(self.score.metric)
        reached = values <= self.target if self.score.lower_is_better else values >= self.target
        return float(spent(run, self.x, rounds[reached][:1])[0]) if reached.any() else math.nan

    @property
    def unit(self) -> Unit:
        return Unit("MB", MEGABYTE) if self.x == "bytes" else Unit(self.x.title(), 1)

    @property
    def meaning(self) -> str:
        symbol, size = self.score.unit
        return f"{self.unit.symbol} to {self.target / size:g}{symbol}"

    @property
    def short(self) -> str:
        return self.meaning


def _known(sample: dict[str, float]) -> list[float]:
    return [value for value in sample.values() if not math.isnan(value)]


def _mean(sample: dict[str, float]) -> float:
    known = _known(sample)
    return statistics.fmean(known) if known else math.nan
