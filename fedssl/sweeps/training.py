"""Trains what is not done of many runs. Started again, they go on where they were."""

import itertools
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from fedssl.errors import UsageError
from fedssl.runtime.text import listed, printable
from fedssl.storage import RunFolder, RunRecord
from fedssl.sweeps.here import Here
from fedssl.sweeps.jobs import Job, is_finished
from fedssl.sweeps.planned_runs import PlannedRun
from fedssl.sweeps.slurm import Slurm

Launcher = Here | Slurm
SlurmOptions = Mapping[str, str | bool]


def launcher_for(
    plans: Iterable[PlannedRun], jobs: int, root: Path, slurm: SlurmOptions | None
) -> Launcher:
    if slurm is not None:
        return Slurm(jobs, root / ".slurm", slurm)
    wanted = [plan.values["devices"] or 1 for plan in plans]
    is_counted = all(isinstance(count, int) and count > 0 for count in wanted)
    return Here(jobs, max(wanted, default=1) if is_counted else 0)


def planned_in(runs: Mapping[Path, Sequence[str]]) -> dict[Path, PlannedRun]:
    """For folders that the caller has named, each with its flags."""
    plans = {folder: PlannedRun(flags) for folder, flags in runs.items()}
    for folder in filter(lambda folder: RunFolder(folder).config.exists(), plans):
        for flag, stored, value in plans[folder].differences(folder):
            raise UsageError(
                f"{folder} holds a run with --{flag} {stored}, not {value}: choose another --out"
            )
    for folder, plan in plans.items():
        plan.claim(folder)
    return plans


def train_all(
    runs: Mapping[Path, PlannedRun],
    launcher: Launcher,
    grow: Callable[[], bool] = bool,
    is_enough: Callable[[], bool] = bool,
) -> list[Path]:
    """Returns the folders that failed. SIGTERM and Ctrl-C have each run save, and are raised.

    Args:
        grow: Adds to `runs` when there is room for one more, and says whether it has.
        is_enough: Says whether to start no more runs. Those that have started still end.
    """
    _say_what_differs(runs)
    met = set(filter(is_finished, runs))
    if runs:
        print(f"{len(met)} of {len(runs)} runs are already done.", flush=True)
    waiting: list[Job] = []
    running, failed = 0, list[Path]()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while True:
            waiting += [Job(folder, runs[folder].flags) for folder in runs if folder not in met]
            met.update(runs)
            if has_enough := is_enough():
                waiting = []
            # What another worker has is waited for, and taken over if that one ends.
            ready = list(itertools.islice(filter(Job.is_free, waiting), launcher.room()))
            if done := {job for job in ready if is_finished(job.folder)}:
                waiting = [job for job in waiting if job not in done]
                continue
            is_full = has_enough or running + len(ready) >= launcher.at_once
            if is_full or not (grow() or len(runs) > len(met)):
                if not running and not waiting:
                    return failed
                if ready:
                    launcher.start(ready)
                    waiting, running = [j for j in waiting if j not in ready], running + len(ready)
                for job, status in launcher.ended().items():
                    running -= 1
                    if status is None:
                        waiting.append(job)
                    else:
                        print(f"{job.folder}: {_outcome(job, status)}", flush=True)
                        failed += [job.folder] * bool(status)
    except BaseException:
        launcher.stop()
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)


def _outcome(job: Job, status: int) -> str:
    if status:
        return f"failed: {printable(job.last_words())}"
    is_whole = is_finished(job.folder) and "stopped_by" not in RunRecord(job.folder).summary
    return "done" if is_whole else "stopped early"


def _say_what_differs(runs: Mapping[Path, PlannedRun]) -> None:
    """The runs say some of this too, but only in their logs."""
    for line in dict.fromkeys(line for plan in runs.values() for line in plan.remarks):
        print(printable(line))
    changes = {folder: plan.changed_code(folder) for folder, plan in runs.items()}
    if stale := [str(folder) for folder, files in changes.items() if files]:
        files = sorted({file for files in changes.values() for file in files})
        print(
            f"Warning: {listed(files)} changed since {len(stale)} of these runs were trained "
            f"({listed(stale)}). To train them again, move them away or choose another --out."
        )
