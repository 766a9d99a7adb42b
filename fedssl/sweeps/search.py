"""Which runs a sweep has, and which come next. Its run folders are all that it remembers."""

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
from fedssl.runtime.seeding import stream
from fedssl.runtime.text import printable
from fedssl.storage import RunRecord
from fedssl.storage.claims import Claim
from fedssl.sweeps.jobs import is_finished
from fedssl.sweeps.parameters import Choice
from fedssl.sweeps.planned_runs import PlannedRun, SweepOrigin, assign_folders, options_in, runs_in
from fedssl.sweeps.sweep_file import Settings, SweepFile

_RANDOM_STARTS, _ATTEMPTS, _CHECKED = 5, 200, 20


class Search:
    """Several may fill one folder at a time: each claims its runs there under a lock.

    Args:
        flags: For every run.
        count: The most runs. Those in the folder that a draw could have given count too.
        seed: Of the draws.
    """

    def __init__(
        self, file: SweepFile, flags: Sequence[str], root: Path, count: int | None, seed: int
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.file, self.root, self.seed, self.count = file, root, seed, file.count(count)
        self.flags = [*file.fixed, *flags]
        self.runs: dict[Path, PlannedRun] = {}
        self._space: dict[str, Any] = {name: each.space for name, each in file.parameters.items()}
        self._points: dict[Path, dict[str, Any]] = {}
        self._seen: set[Path] = set()
        self._taken: set[str] = set()
        self._layers, self._has_skipped = read_arguments(self.flags), False

    def checked(self) -> list[PlannedRun]:
        """A grid's runs, or else one with each listed value, so that a mistake shows at once."""
        if self.file.method == "grid":
            return list(map(self._plan, self.file.grid(self.count)))
        draws = list(map(self._settings, itertools.islice(self._draws(0, False), _CHECKED)))
        listed = [
            {name: value}
            for name, each in self.file.parameters.items()
            for value in (each.values if isinstance(each, Choice) else ())
        ]
        return [self._first_valid(draw | own for draw in draws) for own in listed or [{}]]

    def begin(self, checked: Sequence[PlannedRun]) -> None:
        """Claim the runs that depend on no result."""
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

    def grow(self) -> bool:
        """Claim one more run, if the sweep waits for results to choose it."""
        if self.file.method != "bayes" or len(self.runs) >= self.count:
            return False
        with self._locked():
            self._read_folders()
            return self._claim_next()

    def has_met_target(self) -> bool:
        """Whether a finished run is as good as the file's `metric.target`."""
        if self.file.target is None:
            return False
        summaries = (RunRecord(folder).summary for folder in self.runs if is_finished(folder))
        return any(map(self.file.meets_target, summaries))

    def _plan(self, settings: Settings) -> PlannedRun:
        own = [f"--{flag}={value}" for flag, value in settings.items()]
        plan = PlannedRun([*self.flags, *own, *self.file.stopping])
        if plan.config.given.keys() & {"out", "resume"}:
            raise UsageError(f"{self.file.path} sets out or resume: give fedssl sweep --out")
        plan.free -= self.file.parameters.keys()
        if not (plan.values["wandb.group"] or os.environ.get("WANDB_RUN_GROUP")):
            plan.flags.append(f"--wandb.group={self.root.resolve().name}")
        # Their texts, as a swept class would change what they come to.
        fixed = {f: p.grid() for f, p in self.file.parameters.items() if isinstance(p, Choice)}
        idle = plan.free - {"eval_every"}
        shared = [{f: t for f, t in own.items() if f not in idle} for own in self._layers]
        shared.append({flag: str(values) for flag, values in fixed.items() if len(values) == 1})
        sweep = hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()
        plan.origin = SweepOrigin(settings, sweep, self.seed)
        return plan

    def _first_valid(self, options: Iterable[Settings]) -> PlannedRun:
        refusals = []
        for settings in options:
            try:
                return self._plan(settings)
            except UsageError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _read_folders(self) -> None:
        """Take in the runs that other workers have claimed, now or earlier."""
        for folder in (each for each in runs_in(self.root) if each not in self._seen):
            self._seen.add(folder)
            claim, parameters = Claim.on(folder), self.file.parameters
            stored = options_in(folder) | claim.settings
            points = {name: each.point_of(stored.get(name)) for name, each in parameters.items()}
            if None in points.values() or claim.draws not in (None, self.seed):
                continue
            with suppress(UsageError):  # it is another sweep's
                plan = self._plan({name: stored.get(name) for name in parameters})
                if len(self.runs) < self.count and not any(plan.differences(folder)):
                    self._add(folder, plan, points)

    def _claim_next(self) -> bool:
        if len(self.runs) >= self.count:
            return False
        for points in self._draws(len(self.runs), self.file.method == "bayes"):
            try:
                plan = self._plan(self._settings(points))
            except UsageError as error:  # as when two values do not go together
                if not self._has_skipped:
                    print(
                        f"Draws that cannot run are left out. One is refused as {printable(error)}."
                    )
                self._has_skipped = True
                continue
            if plan.key not in self._taken:
                others = sorted(self._seen - self.runs.keys())
                same = (each for each in others if not any(plan.differences(each)))
                numbered = (self.root / f"{n:03}" for n in itertools.count(len(self._seen)))
                folder = next(same, None) or next(each for each in numbered if not each.exists())
                plan.claim(folder)
                self._add(folder, plan, points)
                return True
        print(f"{self.file.path} gives no other settings after {len(self.runs)} runs.")
        self.count = len(self.runs)
        return False

    def _add(self, folder: Path, plan: PlannedRun, points: dict[str, Any]) -> None:
        self.runs[folder], self._points[folder] = plan, points
        self._seen.add(folder)
        self._taken.add(plan.key)

    def _draws(self, number: int, has_model: bool) -> Iterator[dict[str, Any]]:
        """For that run: Optuna's best guess, and then points at random in case it is taken."""
        seed = int(stream(self.seed, "sweep", number).integers(2**32))
        if has_model:
            guide = optuna.samplers.GPSampler(n_startup_trials=_RANDOM_STARTS, seed=seed)
            study = optuna.create_study(
                sampler=guide, direction="maximize" if self.file.maximises else "minimize"
            )
            study.add_trials(self._history())
            yield study.ask(self._space).params
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        yield from (study.ask(self._space).params for _ in range(_ATTEMPTS))

    def _history(self) -> Iterable[optuna.trial.FrozenTrial]:
        """The search avoids the neighbours of a run that has no result, or none yet."""
        metric = self.file.metric
        for folder, points in self._points.items():
            results = RunRecord(folder).summary if is_finished(folder) else {metric: None}
            if metric not in results:
                raise UsageError(
                    f"{folder} has no {metric}: make the metric of {self.file.path} a column of "
                    "its metrics.csv"
                )
            state = TrialState.RUNNING if results[metric] is None else TrialState.COMPLETE
            yield create_trial(
                state=state, value=results[metric], params=points, distributions=self._space
            )

    def _settings(self, points: dict[str, Any]) -> Settings:
        return {name: each.at(points[name]) for name, each in self.file.parameters.items()}

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write to {self.root} ({error}): change --out") from error
        with FileLock(self.root / ".lock"):
            yield
