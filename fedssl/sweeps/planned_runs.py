"""Finds the folder of each run that a sweep asks for.

A run is known by its settings and not by its folder's name, so a sweep finds again whatever it has
already trained, even after its file has been edited.

Before a run starts, the sweep writes a claim into its folder: a small file with the planned
options, by which other workers know whose folder it is.
"""

import functools
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fedssl.data import ImageData
from fedssl.options.layers import read_arguments
from fedssl.options.marks import AUTOMATIC, CHANGEABLE, DEFINING
from fedssl.run.building import check_flags, configure
from fedssl.run.idle import idle_flags, remarks_on_flags
from fedssl.run.parts import make_parts
from fedssl.run.resolving import absolute_paths, resolve
from fedssl.site.precision import resolve_precision
from fedssl.storage import RunFolder, RunRecord, code
from fedssl.storage.claims import Claim
from fedssl.storage.migrations.comparing import differences_of_age
from fedssl.storage.record import read_options


class SweepOrigin(NamedTuple):
    """Which sweep asks for a run, as the claim in the run's folder records it.

    Attributes:
        settings: The run's values of the sweep's parameters, as the sweep's file spells them.
        sweep: A hash of what all runs of the sweep share.
        draws: The seed from which the settings were drawn.
    """

    settings: dict[str, Any] = {}  # noqa: RUF012
    sweep: str | None = None
    draws: int | None = None


class PlannedRun:
    """The run that some flags ask for. Making one checks the flags as training would.

    Attributes:
        flags: The flags for `fedssl train`.
        config: The settings, with those automatic options filled in that need no data.
        values: Every option by its flag, as the run's folder would store it.
        remarks: Lines on the flags that were dropped or do nothing.
        key: A text that is the same for two plans with the same values.
        free: The flags in which a stored run may differ, and still be this one.
        left_open: The automatic flags that are unset, and will be filled in from the data.
        origin: The sweep that asks for it.
    """

    def __init__(self, flags: Sequence[str]) -> None:
        self.flags, config = list(flags), configure(read_arguments(flags))
        config.make("run")
        check_flags(config)
        parts = make_parts(config)
        self.remarks = remarks_on_flags(config.completed_by(parts))
        self.config = config = resolve(config, None, parts)
        self.values = config.values()
        if self.values["precision"] != "auto":
            self.values["precision"] = resolve_precision(self.values["precision"], "cpu")
        self.key = json.dumps(self.values, sort_keys=True)
        defining = config.flags_marked(DEFINING) | absolute_paths(config).keys()
        self.free = config.flags_marked(CHANGEABLE) - defining
        if self.values["candidates"]:  # the run stores only the candidate that it chose
            self.free.update(["candidates"], *self.values["candidates"])
        automatic = sorted(config.flags_marked(AUTOMATIC))
        self.left_open = [flag for flag in automatic if self.values[flag] is None]
        self.origin = SweepOrigin()
        self._defaults = config.defaults()
        # The labels may choose a candidate under which an idle flag has an effect.
        idle = {} if self.values["candidates"] else idle_flags(config)
        self._compared = [flag for flag in self.values if flag not in idle]

    def differences(self, folder: Path) -> Iterator[tuple[str, Any, Any]]:
        """Yields each flag in which the folder's run differs, with its value there and here."""
        # `open_there` is the stored run's `left_open`, or None if that is unknown.
        stored, open_there = self._defaults | options_in(folder), Claim.on(folder).flags
        for flag in self._compared:
            value = self.values[flag]
            if flag in self.free or stored.get(flag, value) == value:
                continue
            if flag == "precision" and value == "auto":
                value = resolve_precision(value, self.config.make("hardware").device_type)
            is_open_in_both = flag in self.left_open and (open_there is None or flag in open_there)
            if stored[flag] != value and not is_open_in_both:
                yield flag, stored[flag], value
        yield from differences_of_age(stored, lambda: self._has_other_images(folder))

    def changed_code(self, folder: Path) -> list[str]:
        """Returns the user's files that are not as they were for the folder's run."""
        if not RunFolder(folder).summary.exists():
            return []
        sources = code.sources_of(self.config.chosen_code())
        return code.changed_since(RunRecord(folder).summary, sources)

    def claim(self, folder: Path) -> None:
        """Marks the folder as this run's, unless a run has begun there."""
        if not RunFolder(folder).config.exists():
            Claim(self.left_open, self.values, **self.origin._asdict()).write(folder)

    def _has_other_images(self, folder: Path) -> bool:
        """Returns whether this plan's data has another fingerprint than the folder's run stored."""
        if not RunFolder(folder).summary.exists():
            return False
        fingerprint = _data_fingerprint(json.dumps(self.config.arguments("data")))
        return fingerprint != RunRecord(folder).summary["data_fingerprint"]


def assign_folders(
    plans: Sequence[PlannedRun], root: Path, swept: Collection[str]
) -> dict[Path, PlannedRun]:
    """Returns each plan under its folder: the one that holds its run, or the next free number.

    Plans with the same settings are one. An option that may change on resume, such as the
    precision, tells runs apart only if it is swept.

    Args:
        plans: The runs of a sweep.
        root: The sweep's folder.
        swept: The flags of the sweep's parameters.
    """
    first = plans[0].values
    varied = {
        f for plan in plans for f, value in plan.values.items() if first.get(f, value) != value
    }
    distinct = {plan.key: plan for plan in plans}
    unassigned, existing = runs_in(root), {}
    # A plan that leaves an option open also fits a stored run that set it, so it chooses last.
    for plan in sorted(distinct.values(), key=lambda plan: len(plan.left_open)):
        plan.free -= {*varied, *swept}
        if same := next((f for f in unassigned if not any(plan.differences(f))), None):
            existing[plan.key] = same
            unassigned.remove(same)
    new_folders = unused_folders(root)
    return {existing.get(key) or next(new_folders): plan for key, plan in distinct.items()}


def unused_folders(root: Path, first: int = 0) -> Iterator[Path]:
    """Yields the numbered folders under the root that do not exist yet, from this number on."""
    numbered = (root / f"{number:03}" for number in itertools.count(first))
    return (folder for folder in numbered if not folder.exists())


def runs_in(root: Path) -> list[Path]:
    """Returns the folders under the root in which a run has begun or is claimed, by number."""
    folders = sorted(root.glob("*/"), key=lambda folder: (len(folder.name), folder))
    return [f for f in folders if RunFolder(f).config.exists() or Claim.on(f).options]


def options_in(folder: Path) -> dict[str, Any]:
    """Returns the options of the folder's run, or of its claim if it has not begun."""
    config = RunFolder(folder).config
    if not config.exists():
        return Claim.on(folder).options
    return _read_options_once(config, config.stat().st_mtime_ns)


@functools.lru_cache(maxsize=10_000)
def _read_options_once(config: Path, modified_ns: int) -> dict[str, Any]:
    return read_options(config)


@functools.lru_cache(maxsize=16)
def _data_fingerprint(arguments_as_json: str) -> object:
    return ImageData(**json.loads(arguments_as_json)).fingerprint()
