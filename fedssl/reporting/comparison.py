"""Runs in groups that differ only by seed, and what can be said of their differences."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from fedssl.errors import UsageError
from fedssl.intervals import Interval, mean_interval, paired_p_value
from fedssl.storage import RunRecord

Groups = Mapping[str, Sequence[RunRecord]]

_SEEDS = ("seed", "partition.seed", "data.seed", "privacy.seed")
_WITHOUT_EFFECT = (
    *("accelerator", "devices", "num_nodes", "parallel", "compile", "eval_every", "stop_after"),
    *("report", "data.root", "data.download", "data.cache"),
)
_IMAGES_TOLERANCE = 0.02


def group_by_options(runs: Sequence[RunRecord]) -> Groups:
    """Each group is named by the options in which it differs from another."""
    options = [_options(run) for run in runs]
    values: dict[str, set[str]] = defaultdict(set)
    for own in options:
        for flag, value in own.items():
            values[flag].add(value)
    groups: dict[str, list[RunRecord]] = defaultdict(list)
    for run, own in zip(runs, options, strict=True):
        differing = [f"{flag}={value}" for flag, value in own.items() if len(values[flag]) > 1]
        groups[", ".join(differing) or "all runs"].append(run)
    return groups


def _options(run: RunRecord) -> dict[str, str]:
    return {
        flag: f"{value:.6g}" if isinstance(value, float) else str(value)
        for flag, value in run.config.items()
        if flag not in (*_SEEDS, *_WITHOUT_EFFECT) and not flag.startswith("wandb.")
    }


class Comparison:
    """Each group against the first, on the last measured value of a metric."""

    def __init__(self, groups: Groups, metric: str, rank_by: str | None = None) -> None:
        self.groups, self.metric, self.rank_by = dict(groups), metric, rank_by
        self.runs = [run for runs in groups.values() for run in runs]
        for flag, name in [("rank_by", rank_by), ("metric", metric)]:
            if name and (lacking := [run for run in self.runs if not _has(run, name)]):
                usable = [n for n in ("probe/accuracy", "rank/effective") if _has(lacking[0], n)]
                raise UsageError(
                    f"{lacking[0].folder.path} has no {name}: set --{flag} to a column of its "
                    f"metrics.csv, such as {(usable or ['train/loss'])[0]}"
                )
        if rank_by:
            order = sorted(groups, key=lambda name: -self.mean(name, rank_by))
            self.groups = {name: groups[name] for name in order}

    def mean(self, group: str, metric: str) -> float:
        """NaN where no run has it. A round's bytes are its mean, and its seconds the median."""
        runs = [run for run in self.groups[group] if _has(run, metric)]
        over_rounds: Any = {"comm": np.mean, "time": np.median}.get(metric.partition("/")[0])
        values = [
            over_rounds(r.curve(metric)[1]) if over_rounds else r.summary[metric] for r in runs
        ]
        return statistics.fmean(values) if values else math.nan

    def table(self, also: Sequence[str] = ()) -> list[list[str]]:
        """For reading: accuracies in percent, and a spread beside its mean."""
        more = list(dict.fromkeys([*filter(None, [self.rank_by]), *also]))
        rows = [
            ["Group", "Runs", "Round 0", self.metric, "95% interval", "Against first", "p", *more]
        ]
        for name in self.groups:
            f = self.figures(name)
            shown = {key: _shown(self.metric, value) for key, value in f.items()}
            spread = shown["sd"] and f" ± {shown['sd']}"
            gap = shown["gap"] and _shown(self.metric, f["gap"], "+")
            gap_range = shown["gap_low"] and f" ({shown['gap_low']} to {shown['gap_high']})"
            rows.append(
                [
                    *(name, str(f["runs"]), shown["round_0"], shown["mean"] + spread),
                    *(shown["low"] and f"{shown['low']} to {shown['high']}", gap + gap_range),
                    "" if math.isnan(f["p"]) else f"{f['p']:.2g}",
                    *(_shown(metric, self.mean(name, metric)) for metric in more),
                ]
            )
        used = [index for index in range(len(rows[0])) if any(row[index] for row in rows[1:])]
        return [[row[index] for index in used] for row in rows]

    def numbers(self, also: Sequence[str] = ()) -> list[list[str]]:
        """For a spreadsheet: one unscaled number a cell."""
        more = list(dict.fromkeys([*filter(None, [self.rank_by]), *also]))
        rows = {n: self.figures(n) | {m: self.mean(n, m) for m in more} for n in self.groups}
        return [
            ["group", "metric", *next(iter(rows.values()))],
            *(
                [name, self.metric, *("" if math.isnan(v) else f"{v:.7g}" for v in row.values())]
                for name, row in rows.items()
            ),
        ]

    def figures(self, group: str) -> dict[str, float]:
        """NaN stands for what these runs cannot tell."""
        runs, first, unknown = self.groups[group], next(iter(self.groups)), (math.nan, math.nan)
        own, theirs = self._by_seed(group), self._by_seed(first)
        values = list(own.values())
        starts = [run.rows[0].get(self.metric, math.nan) for run in runs if run.rows]
        low, high = mean_interval(values) if len(values) > 1 else self._wilson(runs[0])
        gaps = [own[seed] - theirs[seed] for seed in own if seed in theirs and group != first]
        is_paired = len(gaps) > 1
        gap = statistics.fmean(gaps) if is_paired else np.mean(values) - np.mean([*theirs.values()])
        gap_low, gap_high = mean_interval(gaps) if is_paired else unknown
        return {
            "runs": len(runs),
            "round_0": statistics.fmean(starts) if starts else math.nan,
            "mean": statistics.fmean(values),
            "sd": statistics.stdev(values) if len(values) > 1 else math.nan,
            "low": low,
            "high": high,
            "gap": math.nan if group == first else float(gap),
            "gap_low": gap_low,
            "gap_high": gap_high,
            "p": paired_p_value(gaps) if is_paired else math.nan,
        }

    def notes(self) -> Iterator[str]:
        yield from (f"Warning: {warning}." for warning in self._warnings())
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

    def _warnings(self) -> Iterator[str]:
        images = [run.curve("train/images")[1].sum() for run in self.runs]
        if max(images) > (1 + _IMAGES_TOLERANCE) * min(images):
            yield (
                f"the runs saw different numbers of images, from {min(images):,.0f} to "
                f"{max(images):,.0f}"
            )
        if len({run.summary.get("data_fingerprint") for run in self.runs}) > 1:
            yield "the runs used different splits or different images"
        if len({run.summary.get("probe/labels") for run in self.runs}) > 1:
            yield "the probes were fitted on different numbers of labels"
        for name, runs in self.groups.items():
            if len(self._by_seed(name)) < len(runs):
                yield f"some runs of {name} share their seeds, and count as one"
        for run in self.runs:
            rounds = run.curve(self.metric)[0]
            if len(rounds) and rounds[-1] < run.config["rounds"]:
                yield (
                    f"{run.folder.path} was last measured at round {rounds[-1]} of "
                    f"{run.config['rounds']}"
                )

    def _choice(self, rank_by: str) -> str:
        means = [[self.mean(name, m) for name in self.groups] for m in (rank_by, self.metric)]
        text = f"By {rank_by}, the choice is {next(iter(self.groups))}."
        if rank_by == self.metric or min(len(set(column)) for column in means) < 2:
            return text
        return (
            f"{text} Its {self.metric} is {_shown(self.metric, max(means[1]) - means[1][0])} below "
            f"the highest; Spearman's correlation is {stats.spearmanr(*means).statistic:.2f}."
        )

    def _by_seed(self, group: str) -> dict[str, float]:
        repeats = defaultdict(list)
        for run in self.groups[group]:
            # Privacy's secret noise makes each run a draw of its own.
            is_secret = "privacy/epsilon" in run.summary and run.config["privacy.seed"] is None
            seeds = str([run.summary["seeds"], run.config.get("privacy.seed")])
            key = f"{seeds}{run.folder.path}" if is_secret and seeds in repeats else seeds
            repeats[key].append(run.summary[self.metric])
        return {seeds: statistics.fmean(values) for seeds, values in repeats.items()}

    def _wilson(self, run: RunRecord) -> Interval:
        low, high = (run.summary.get(f"{self.metric}_{end}", math.nan) for end in ("low", "high"))
        return low, high


def _has(run: RunRecord, metric: str) -> bool:
    return isinstance(run.summary.get(metric), int | float)


def is_share(metric: str) -> bool:
    return "accuracy" in metric or metric.startswith("probe_clients/")


def _shown(metric: str, value: float, sign: str = "") -> str:
    if math.isnan(value):
        return ""
    if is_share(metric):
        return f"{100 * value:{sign}.1f}"
    return f"{value:{sign},.0f}" if abs(value) >= 1000 else f"{value:{sign}.3g}"
