"""A run is known by its settings, so a sweep finds again whatever it has already trained."""

import functools
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from fedssl.data import ImageData
from fedssl.options.effect import CHANGEABLE_WITH_EFFECT, with_effect
from fedssl.options.layers import read_arguments
from fedssl.run.building import configure, make_parts
from fedssl.run.settings import absolute_paths
from fedssl.site.precision import resolve_precision
from fedssl.storage import RunFolder, RunRecord, code
from fedssl.storage.claims import SETTLED_LATER, Claim
from fedssl.storage.migrations import FAULTS, OLD_READING
from fedssl.storage.record import read_options


class PlannedRun:
    """The run that some flags ask for. Making one checks them.

    Attributes:
        free: The flags in which a stored run may differ, and still be this one.
        origin: What its claim says of its sweep.
    """

    def __init__(self, flags: Sequence[str]) -> None:
        self.flags, self.config = list(flags), configure(read_arguments(flags))
        config = self.config
        config.make("run")
        method = make_parts(config)["method"]  # a user's class may fill in its parents' arguments
        paths = absolute_paths(config)
        self.values = config.values() | paths
        if "method.user_temperature" in self.values:
            self.values["method.user_temperature"] = method.user_temperature
        if self.values["precision"] != "auto":
            self.values["precision"] = resolve_precision(self.values["precision"], "cpu")
        self.free = config.changeable() - {*CHANGEABLE_WITH_EFFECT, "data.source", *paths}
        if self.values["candidates"]:  # the run stores what the labels chose
            self.free.update(["candidates"], *self.values["candidates"])
        self.left_open = [flag for flag in SETTLED_LATER if self.values[flag] is None]
        self._defaults, self.key = config.defaults(), json.dumps(self.values, sort_keys=True)
        self.origin: dict[str, Any] = {}

    def differences(self, folder: Path) -> Iterator[tuple[str, Any, Any]]:
        """Each flag in which the folder's run differs, with its value there and here."""
        stored = self._defaults | options_in(folder)
        theirs, was_open = with_effect(stored), Claim.on(folder).flags
        for flag, value in with_effect(self.values).items():
            if flag in self.free or theirs.get(flag, value) == value:
                continue
            if flag == "precision" and value == "auto":
                value = resolve_precision(value, self.config.make("hardware").device_type)
            if theirs[flag] != value and not (flag in self.left_open and flag in was_open):
                yield flag, theirs[flag], value
        if FAULTS in stored:
            yield FAULTS, stored[FAULTS], "no fault"
        if OLD_READING in stored and RunFolder(folder).summary.exists():
            fingerprint = _fingerprint(json.dumps(self.config.arguments("data")))
            if fingerprint != RunRecord(folder).summary["data_fingerprint"]:
                yield OLD_READING, True, False

    def changed_code(self, folder: Path) -> list[str]:
        """The user's files that are not as they were for the folder's run."""
        if not RunFolder(folder).summary.exists():
            return []
        sources = code.sources_of(self.config.chosen_code())
        return code.changed_since(RunRecord(folder).summary, sources)

    def claim(self, folder: Path) -> None:
        """Before a new run starts there."""
        if not RunFolder(folder).config.exists():
            Claim(self.left_open, self.values, **self.origin).write(folder)


def place(
    plans: Sequence[PlannedRun], root: Path, swept: Collection[str]
) -> dict[Path, PlannedRun]:
    """Each plan's folder: the one that holds its run, or else the next free number.

    Runs with the same settings are one. An option that may change on resume, such as the
    precision, tells runs apart only if it is swept.
    """
    varied = {f for t in plans for f, v in t.values.items() if plans[0].values.get(f, v) != v}
    unclaimed = runs_in(root)
    numbered = (root / f"{number:03}" for number in itertools.count())
    free = (folder for folder in numbered if not folder.exists())
    distinct = {plan.key: plan for plan in plans}
    found = {}
    # One that leaves an option open also fits an old run that set it, so it chooses last.
    for key, plan in sorted(distinct.items(), key=lambda pair: len(pair[1].left_open)):
        plan.free -= {*varied, *swept}
        if same := next((f for f in unclaimed if not any(plan.differences(f))), None):
            found[key], unclaimed = same, [folder for folder in unclaimed if folder != same]
    return {found.get(key) or next(free): plan for key, plan in distinct.items()}


def runs_in(root: Path) -> list[Path]:
    """Those that have only been claimed too."""
    folders = sorted(root.glob("*/"), key=lambda folder: (len(folder.name), folder))
    return [each for each in folders if RunFolder(each).config.exists() or Claim.on(each).options]


def options_in(folder: Path) -> dict[str, Any]:
    config = RunFolder(folder).config
    if not config.exists():
        return Claim.on(folder).options
    return _stored(config, config.stat().st_mtime_ns)


@functools.lru_cache(maxsize=10_000)
def _stored(config: Path, written: int) -> dict[str, Any]:
    return read_options(config)


@functools.lru_cache(maxsize=16)
def _fingerprint(arguments: str) -> object:
    return ImageData(**json.loads(arguments)).fingerprint()
