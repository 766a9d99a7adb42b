"""Chooses the settings of a sweep's runs: a grid, random draws, or Bayesian optimisation.

A draw is a point for each parameter (see `parameters.py`). The run folders are all that a search
remembers, so it goes on from whatever it finds there. To claim a run is to write its planned
options into a folder, so that other workers know that the folder is taken.
"""

import difflib
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock
from optuna.trial import TrialState, create_trial

from fedssl.errors import UsageError
from fedssl.options.layers import read_arguments
from fedssl.run.metric_names import EXACT_NAMES, may_log
from fedssl.runtime.seeding import stream
from fedssl.runtime.text import printable
from fedssl.storage import RunFolder, RunRecord
from fedssl.storage.claims import Claim
from fedssl.sweeps.jobs import is_finished
from fedssl.sweeps.parameters import Choice
from fedssl.sweeps.planned_runs import (
    PlannedRun,
    SweepOrigin,
    assign_folders,
    options_in,
    runs_in,
    unused_folders,
)
from fedssl.sweeps.sweep_file import Settings, SweepFile

# A point for each parameter, by its flag.
Draw = dict[str, Any]

_RANDOM_STARTS = 5  # the runs of a Bayesian search that are drawn at random
_ATTEMPTS = 200  # the draws after which a search gives up finding new settings
_CHECKED_DRAWS = 20  # the draws among which each listed value must be able to run


class Search:
    """The runs of one sweep: call `plans_to_check`, then `begin`, then `add_run` as runs end.

    Several searches may fill one folder at a time, as each claims its runs there under a lock.

    Args:
        file: The sweep's definition.
        flags: More flags for every run.
        root: The folder that holds the runs.
        count: The most runs. Runs already in `root` count too, if this sweep could have drawn them.
        seed: The seed of the draws.

    Attributes:
        runs: The plan of each run so far, by its folder.
    """

    def __init__(
        self, file: SweepFile, flags: Sequence[str], root: Path, count: int | None, seed: int
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.file, self.root, self.seed, self.count = file, root, seed, file.count(count)
        self.flags = [*file.fixed, *flags]
        self.runs: dict[Path, PlannedRun] = {}
        self._space: dict[str, Any] = {name: each.space for name, each in file.parameters.items()}
        self._layers = read_arguments(self.flags)
        self._draw_of: dict[Path, Draw] = {}
        self._seen_folders: set[Path] = set()
        self._taken_keys: set[str] = set()
        self._has_skipped = False
        self._has_met_target = False
        # Which version of each summary was last held against the target.
        self._summaries_read: dict[Path, tuple[int, int]] = {}

    def plans_to_check(self) -> list[PlannedRun]:
        """Returns the plans of all runs of a grid, or else one plan for each value that is listed.

        Nothing is written. Planning a run checks its flags, so a mistake in the file shows before
        any run starts.
        """
        if self.file.method == "grid":
            return list(map(self._plan, self.file.grid(self.count)))
        draws = itertools.islice(self._draws(0, is_guided=False), _CHECKED_DRAWS)
        drawn = [self._settings(draw) for draw in draws]
        listed = [
            {name: value}
            for name, each in self.file.parameters.items()
            for value in (each.values if isinstance(each, Choice) else ())
        ]
        return [self._first_valid(settings | own for settings in drawn) for own in listed or [{}]]

    def begin(self, checked: Sequence[PlannedRun]) -> None:
        """Claims all runs of a grid or a random search, given what `plans_to_check` returned.

        A Bayesian search only takes in the runs that are already there.
        """
        with self._locked():
            if self.file.method == "grid":
                self.runs = assign_folders(checked, self.root, self.file.parameters)
                for folder, plan in self.runs.items():
                    plan.claim(folder)
                if repeats := len(checked) - len(self.runs):
                    print(f"{repeats} runs repeat another's settings, and are left out.")
                return
            self._read_folders()
            while self.file.method == "random" and self._claim_next():
                pass

    def add_run(self) -> bool:
        """Claims one more run of a Bayesian search, and returns whether there was one to claim."""
        if self.file.method != "bayes" or len(self.runs) >= self.count:
            return False
        with self._locked():
            self._read_folders()
            return self._claim_next()

    def has_met_target(self) -> bool:
        """Returns whether a finished run is as good as the file's `metric.target`.

        It is asked many times a second, so it reads a summary only when that has been written anew.
        """
        if self.file.target is not None and not self._has_met_target:
            self._has_met_target = any(
                run.is_finished and self.file.meets_target(run.summary)
                for run in self._runs_with_new_summary()
            )
        return self._has_met_target

    def _runs_with_new_summary(self) -> Iterator[RunRecord]:
        for folder in self.runs:
            if (summary := RunFolder(folder).summary).exists():
                status = summary.stat()
                version = status.st_ino, status.st_mtime_ns
                if self._summaries_read.get(folder) != version:
                    self._summaries_read[folder] = version
                    yield RunRecord(folder)

    def _plan(self, settings: Settings) -> PlannedRun:
        """Returns the run with these values for the parameters, or refuses them."""
        own = [f"--{flag}={value}" for flag, value in settings.items()]
        plan = PlannedRun([*self.flags, *own, *self.file.stopping])
        if plan.config.given.keys() & {"out", "resume"}:
            raise UsageError(f"{self.file.path} sets out or resume: give fedssl sweep --out")
        needs_metric = self.file.method == "bayes" or self.file.target is not None
        if needs_metric and not may_log(plan.config, self.file.metric):
            close = difflib.get_close_matches(self.file.metric, EXACT_NAMES, n=1)
            remedy = f"did you mean {close[0]}?" if close else "name a column of metrics.csv"
            raise UsageError(
                f"{self.file.path} has metric {self.file.metric}, which no run logs; {remedy}"
            )
        plan.free -= self.file.parameters.keys()
        if not (plan.values["wandb.group"] or os.environ.get("WANDB_RUN_GROUP")):
            plan.flags.append(f"--wandb.group={self.root.resolve().name}")
        plan.origin = SweepOrigin(settings, self._hash_of_shared_flags(plan.free), self.seed)
        return plan

    def _hash_of_shared_flags(self, free: set[str]) -> str:
        """Returns a hash of the flags that all the sweep's runs share.

        The `Halving` callback compares a run only with its peers, which have the same hash. The
        flags are hashed as text, since sweeping a class would change their typed values.

        Args:
            free: The flags in which runs may differ. Peers must still be evaluated equally often.
        """
        ignored = free - {"eval_every"}
        shared = [{f: t for f, t in own.items() if f not in ignored} for own in self._layers]
        lists = {f: p.values for f, p in self.file.parameters.items() if isinstance(p, Choice)}
        shared.append({flag: str(values) for flag, values in lists.items() if len(values) == 1})
        return hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()

    def _first_valid(self, options: Iterable[Settings]) -> PlannedRun:
        """Returns the plan of the first settings that can run, or raises the first refusal."""
        refusals = []
        for settings in options:
            try:
                return self._plan(settings)
            except UsageError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _read_folders(self) -> None:
        """Takes in this sweep's runs that other workers have claimed, now or earlier."""
        for folder in (each for each in runs_in(self.root) if each not in self._seen_folders):
            self._seen_folders.add(folder)
            claim, parameters = Claim.on(folder), self.file.parameters
            stored = options_in(folder) | claim.settings
            draw = {name: each.point_of(stored.get(name)) for name, each in parameters.items()}
            if None in draw.values() or claim.draws not in (None, self.seed):
                continue
            with suppress(UsageError):  # it is another sweep's
                plan = self._plan({name: stored.get(name) for name in parameters})
                if len(self.runs) < self.count and not any(plan.differences(folder)):
                    self._add(folder, plan, draw)

    def _claim_next(self) -> bool:
        """Claims a folder for the next draw that is new and can run. Returns whether it did."""
        if len(self.runs) >= self.count:
            return False
        for draw in self._draws(len(self.runs), self.file.method == "bayes"):
            try:
                plan = self._plan(self._settings(draw))
            except UsageError as error:  # as when two values do not go together
                if not self._has_skipped:
                    print(
                        f"Draws that cannot run are left out. One is refused as {printable(error)}."
                    )
                self._has_skipped = True
                continue
            if plan.key not in self._taken_keys:
                others = sorted(self._seen_folders - self.runs.keys())
                same = (each for each in others if not any(plan.differences(each)))
                folder = next(same, None) or next(
                    unused_folders(self.root, len(self._seen_folders))
                )
                plan.claim(folder)
                self._add(folder, plan, draw)
                return True
        print(f"{self.file.path} gives no other settings after {len(self.runs)} runs.")
        self.count = len(self.runs)
        return False

    def _add(self, folder: Path, plan: PlannedRun, draw: Draw) -> None:
        self.runs[folder], self._draw_of[folder] = plan, draw
        self._seen_folders.add(folder)
        self._taken_keys.add(plan.key)

    def _draws(self, number: int, is_guided: bool) -> Iterator[Draw]:
        """Yields draws for the run of this number, in case the first ones are taken or cannot run.

        If guided, the first is the best guess of Optuna's Gaussian process. The rest are random.
        """
        seed = int(stream(self.seed, "sweep", number).integers(2**32))
        if is_guided:
            guide = optuna.samplers.GPSampler(n_startup_trials=_RANDOM_STARTS, seed=seed)
            study = optuna.create_study(
                sampler=guide, direction="maximize" if self.file.maximises else "minimize"
            )
            study.add_trials(self._history())
            yield study.ask(self._space).params
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        yield from (study.ask(self._space).params for _ in range(_ATTEMPTS))

    def _history(self) -> Iterable[optuna.trial.FrozenTrial]:
        """Yields a trial for each run. One without a result counts as running, and is avoided."""
        metric = self.file.metric
        for folder, draw in self._draw_of.items():
            results = RunRecord(folder).summary if is_finished(folder) else {metric: None}
            if metric not in results:
                raise UsageError(
                    f"{folder} has no {metric}: make the metric of {self.file.path} a column of "
                    "its metrics.csv"
                )
            state = TrialState.RUNNING if results[metric] is None else TrialState.COMPLETE
            yield create_trial(
                state=state, value=results[metric], params=draw, distributions=self._space
            )

    def _settings(self, draw: Draw) -> Settings:
        return {name: each.value_at(draw[name]) for name, each in self.file.parameters.items()}

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Makes the folder of runs, and within the block keeps other workers from claiming any."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write to {self.root} ({error}): change --out") from error
        with FileLock(self.root / ".lock"):
            yield
