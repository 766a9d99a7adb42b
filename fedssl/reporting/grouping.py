"""Sorts runs into conditions, and names each by the options that set it apart.

A *condition* is the set of runs that have the same options and differ only in their seeds. It is
one row of `fedssl compare`, whose output calls it a group.
"""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from fedssl.errors import UsageError
from fedssl.runtime.files import ENCODER_FILE
from fedssl.storage import RunFolder, RunRecord
from fedssl.storage.migrations.comparing import comparable_options

# The runs of each condition, by the condition's name.
Conditions = Mapping[str, Sequence[RunRecord]]
# The value of each flag, as text.
Options = dict[str, str]

_SEED_FLAGS = ("seed", "partition.seed", "data.seed", "privacy.seed")
# It stands before the flags of the run whose encoder a run started from.
_PARENT_PREFIX = "encoder."


@dataclass(frozen=True)
class Names:
    """The user's own words for things in a table or figure, from `--names`.

    Attributes:
        words: The word for a metric, a flag, a value, a pair `flag=value`, or a condition's whole
            name.
    """

    words: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, text: str) -> str:
        """Returns the user's word for this text, or else the text itself."""
        return self.words.get(text, text)

    def of(self, options: Options) -> str:
        """Returns the name of the condition with these options, as in `method=BYOL, lr=0.1`."""
        parts = (
            self.words.get(f"{flag}={value}", self.words.get(value, f"{self(flag)}={value}"))
            for flag, value in options.items()
        )
        return self(", ".join(filter(None, parts)) or "all runs")


class Grouping:
    """Finds the options in which some runs differ, and sorts the runs by them.

    Args:
        runs: All the runs that will be sorted.
        ignore: Flags that should not tell conditions apart. A * stands for any letters.
        names: The user's words for the conditions.

    Attributes:
        options: Each run's options, without its seeds, the ignored flags, and those that change no
            result.
    """

    def __init__(
        self, runs: Sequence[RunRecord], ignore: Sequence[str] = (), names: Names | None = None
    ) -> None:
        self.names = names or Names()
        self.options = dict(zip(runs, _options(runs), strict=True))
        self._all_flags = sorted({f for run in runs for f in (*run.config, *self.options[run])})
        ignored = self.flags(ignore, "ignore")
        for options in self.options.values():
            for flag in options.keys() & ignored:
                del options[flag]

    def flags(self, patterns: Sequence[str], option: str) -> list[str]:
        """Returns the runs' flags that match these patterns, in which * stands for any letters.

        Args:
            patterns: The user's patterns.
            option: The option that they were given to, such as `ignore`, for the error message.

        Raises:
            UsageError: If a pattern matches none.
        """
        flags = []
        for pattern in patterns:
            matches = [flag for flag in self._all_flags if fnmatchcase(flag, pattern)]
            if not matches:
                close = difflib.get_close_matches(pattern, self._all_flags, n=1)
                remedy = f"did you mean {close[0]}?" if close else "name one in their config.yaml"
                raise UsageError(f"--{option} {pattern} is no option of these runs; {remedy}")
            flags += matches
        return flags

    def differing(self, runs: Iterable[RunRecord]) -> list[str]:
        """Returns the flags that have more than one value among the runs that have them."""
        values: dict[str, set[str]] = {}
        for run in runs:
            for flag, value in self.options[run].items():
                values.setdefault(flag, set()).add(value)
        return [flag for flag in values if len(values[flag]) > 1]

    def by(self, flags: Sequence[str], runs: Iterable[RunRecord]) -> Conditions:
        """Returns a condition for each combination of these flags' values, in order of appearance.

        Raises:
            UsageError: If the user's words give two of them the same name.
        """
        conditions: dict[str, list[RunRecord]] = {}
        options_by_name: dict[str, Options] = {}
        for run in runs:
            # The user may also sort by a flag that `self.options` leaves out, such as the seed.
            values = {flag: _text(value) for flag, value in run.config.items()} | self.options[run]
            options = {flag: values[flag] for flag in flags if flag in values}
            name = self.names.of(options)
            if options_by_name.setdefault(name, options) != options:
                both = f"{Names().of(options_by_name[name])} and {Names().of(options)}"
                raise UsageError(f"--names calls both {both} {name!r}: give each its own name")
            conditions.setdefault(name, []).append(run)
        return conditions


def group_by_options(runs: Sequence[RunRecord]) -> Conditions:
    """Returns the runs' conditions, each named by the options in which it differs from another."""
    grouping = Grouping(runs)
    return grouping.by(grouping.differing(runs), runs)


def seeds_of(run: RunRecord) -> str:
    """Returns a key that two runs share if they have the same seeds, and so can be paired.

    If the run started from another run's encoder, the key includes that run's seeds too.
    """
    seeds = [[each.summary["seeds"], each.config.get("privacy.seed")] for each in _lineage(run)]
    return str(list(dict.fromkeys(map(str, seeds))))


def _lineage(run: RunRecord) -> list[RunRecord]:
    """Returns the run, the run whose encoder it started from, and so on, while they exist."""
    runs = [run]
    while (parent := Path(str(runs[-1].config.get("encoder")))).is_absolute():
        if parent.name == ENCODER_FILE:
            parent = parent.parent
        if parent == RunFolder(parent.parent).best:
            parent = parent.parent
        if not (parent / "summary.json").is_file() or parent in [r.folder.path for r in runs]:
            break
        runs.append(RunRecord(parent))
    return runs


def _options(runs: Sequence[RunRecord]) -> list[Options]:
    """Returns each run's options that can change a result, without its seeds.

    A run that started from another run's encoder gets that run's options as `encoder.FLAG`, in
    place of the path. Paths would differ even between runs of one condition.
    """
    lineages = [_lineage(run) for run in runs]
    all_runs = [run for lineage in lineages for run in lineage]
    values_by_run = dict(zip(all_runs, comparable_options(all_runs), strict=True))
    all_options = []
    for lineage in lineages:
        options: Options = {}
        for depth, run in enumerate(lineage):
            values = values_by_run[run]
            if run is not lineage[-1]:
                values = values | {"encoder": "from a run"}
            prefix = _PARENT_PREFIX * depth
            options |= {prefix + f: _text(v) for f, v in values.items() if f not in _SEED_FLAGS}
        all_options.append(options)
    return all_options


def _text(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
