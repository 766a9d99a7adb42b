"""Which runs repeat one experiment, and what to call it."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from fedssl.errors import UsageError
from fedssl.runtime.files import ENCODER_FILE
from fedssl.storage import RunFolder, RunRecord
from fedssl.storage.migrations.comparing import comparable_options

Groups = Mapping[str, Sequence[RunRecord]]
Options = dict[str, str]

_SEEDS = ("seed", "partition.seed", "data.seed", "privacy.seed")
_START = "encoder."


@dataclass(frozen=True)
class Names:
    """The user's words for a metric, a flag, a value, `flag=value` or a whole group."""

    words: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, text: str) -> str:
        return self.words.get(text, text)

    def of(self, options: Options) -> str:
        parts = (
            self.words.get(f"{flag}={value}", self.words.get(value, f"{self(flag)}={value}"))
            for flag, value in options.items()
        )
        return self(", ".join(filter(None, parts)) or "all runs")


class Grouping:
    """The options of some runs, as text, without seeds and whatever changes no result.

    Args:
        runs: All the runs that will be grouped.
        ignore: More flags to leave out. A * stands for any letters.
        names: Words for the groups.
    """

    def __init__(
        self, runs: Sequence[RunRecord], ignore: Sequence[str] = (), names: Names | None = None
    ) -> None:
        self.names, self.options = names or Names(), dict(zip(runs, _options(runs), strict=True))
        self._known = sorted({f for run in runs for f in (*run.config, *self.options[run])})
        ignored = self.flags(ignore, "ignore")
        for own in self.options.values():
            for flag in own.keys() & ignored:
                del own[flag]

    def flags(self, patterns: Sequence[str], option: str) -> list[str]:
        flags = []
        for pattern in patterns:
            if not (found := [flag for flag in self._known if fnmatchcase(flag, pattern)]):
                close = difflib.get_close_matches(pattern, self._known, n=1)
                remedy = f"did you mean {close[0]}?" if close else "name one in their config.yaml"
                raise UsageError(f"--{option} {pattern} is no option of these runs; {remedy}")
            flags += found
        return flags

    def differing(self, runs: Iterable[RunRecord]) -> list[str]:
        """The flags that have more than one value among the runs that have them."""
        values: dict[str, set[str]] = {}
        for run in runs:
            for flag, value in self.options[run].items():
                values.setdefault(flag, set()).add(value)
        return [flag for flag in values if len(values[flag]) > 1]

    def by(self, flags: Sequence[str], runs: Iterable[RunRecord]) -> Groups:
        """In the order in which they first appear."""
        groups: dict[str, list[RunRecord]] = {}
        meanings: dict[str, Options] = {}
        for run in runs:
            known = {flag: _text(value) for flag, value in run.config.items()} | self.options[run]
            own = {flag: known[flag] for flag in flags if flag in known}
            if meanings.setdefault(name := self.names.of(own), own) != own:
                both = " and ".join(Names().of(options) for options in (meanings[name], own))
                raise UsageError(f"--names calls both {both} {name!r}: give each its own name")
            groups.setdefault(name, []).append(run)
        return groups


def group_by_options(runs: Sequence[RunRecord]) -> Groups:
    """Each group is named by the options in which it differs from another."""
    grouping = Grouping(runs)
    return grouping.by(grouping.differing(runs), runs)


def seeds_of(run: RunRecord) -> str:
    """The same for two runs that can be paired. A start of the same seeds adds nothing."""
    seeds = [[each.summary["seeds"], each.config.get("privacy.seed")] for each in _lineage(run)]
    return str(list(dict.fromkeys(map(str, seeds))))


def _lineage(run: RunRecord) -> list[RunRecord]:
    """The run, the run whose encoder it started from, and so on, as far as they are still there."""
    runs = [run]
    while (start := Path(str(runs[-1].config.get("encoder")))).is_absolute():
        start = start.parent if start.name == ENCODER_FILE else start
        start = start.parent if start == RunFolder(start.parent).best else start
        if not (start / "summary.json").is_file() or start in [r.folder.path for r in runs]:
            break
        runs.append(RunRecord(start))
    return runs


def _options(runs: Sequence[RunRecord]) -> list[Options]:
    """A run that starts from another has that one's options, as `encoder.FLAG`, for its path."""
    lineages = list(map(_lineage, runs))
    everyone = [run for lineage in lineages for run in lineage]
    values = dict(zip(everyone, comparable_options(everyone), strict=True))
    options: list[Options] = []
    for lineage in lineages:
        options.append({})
        for depth, run in enumerate(lineage):
            own = values[run] | ({"encoder": "from a run"} if run is not lineage[-1] else {})
            options[-1] |= {
                _START * depth + flag: _text(value)
                for flag, value in own.items()
                if flag not in _SEEDS
            }
    return options


def _text(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
