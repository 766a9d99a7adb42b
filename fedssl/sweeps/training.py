"""Trains the unfinished runs of a sweep. If it is started again, each run resumes where it was.

A worker is any process that trains runs in the same folder. Several may do so at a time.
"""

import itertools
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from fedssl.errors import UsageError
from fedssl.runtime.text import listed, printable
from fedssl.storage import RunFolder, RunRecord
from fedssl.sweeps.jobs import Job, is_finished
from fedssl.sweeps.local import LocalLauncher
from fedssl.sweeps.planned_runs import PlannedRun
from fedssl.sweeps.slurm import SlurmLauncher

Launcher = LocalLauncher | SlurmLauncher
# The options of sbatch, by their long names.
SlurmOptions = Mapping[str, str | bool]


def launcher_for(
    plans: Iterable[PlannedRun], jobs: int, root: Path, slurm: SlurmOptions | None
) -> Launcher:
    """Returns what starts the runs.

    Args:
        plans: The runs, whose `--devices` tell how to share out this machine's GPUs.
        jobs: How many may train at a time.
        root: The folder that holds the runs.
        slurm: The options for a Slurm cluster, or None to train on this machine.
    """
    if slurm is not None:
        return SlurmLauncher(jobs, root / ".slurm", slurm)
    devices = [plan.values["devices"] or 1 for plan in plans]
    are_counts = all(isinstance(count, int) and count > 0 for count in devices)
    return LocalLauncher(jobs, max(devices, default=1) if are_counts else 0)


def plan_in_folders(runs: Mapping[Path, Sequence[str]]) -> dict[Path, PlannedRun]:
    """Returns the plan for each folder's flags, and claims the folders.

    It refuses a folder that holds a run with other settings.
    """
    plans = {folder: PlannedRun(flags) for folder, flags in runs.items()}
    for folder, plan in plans.items():
        if RunFolder(folder).config.exists():
            for flag, stored, value in plan.differences(folder):
                raise UsageError(
                    f"{folder} holds a run with --{flag} {stored}, not {value}: "
                    "choose another --out"
                )
    for folder, plan in plans.items():
        plan.claim(folder)
    return plans


def train_all(
    runs: Mapping[Path, PlannedRun],
    launcher: Launcher,
    add_run: Callable[[], bool] = lambda: False,
    is_enough: Callable[[], bool] = lambda: False,
) -> list[Path]:
    """Trains every run that is not finished, and returns the folders of those that failed.

    On SIGTERM or Ctrl-C each run saves and ends, and `KeyboardInterrupt` is raised.

    Args:
        runs: The plan for each folder.
        launcher: What starts the runs.
        add_run: Is called when there is room for one more run. It may add one to `runs`, and
            returns whether it has.
        is_enough: Returns whether to start no more runs. Those that have started still end.
    """
    _print_remarks(runs)
    queue = _Queue(runs, launcher)
    if runs:
        print(f"{len(queue.known)} of {len(runs)} runs are already done.", flush=True)
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while True:
            queue.take_new_runs()
            if has_enough := is_enough():
                queue.waiting = []
            ready = queue.ready_jobs()
            if queue.drop_finished(ready):
                continue
            has_room = not has_enough and queue.running + len(ready) < launcher.at_once
            if has_room and (add_run() or queue.has_new_runs):
                continue
            if not queue.running and not queue.waiting:
                return queue.failed
            queue.start(ready)
            queue.collect_ended()
    except BaseException:
        launcher.stop()
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


class _Queue:
    """The jobs that this process has yet to see finished.

    Attributes:
        known: The folders that are finished, or that have been given a job.
        waiting: The jobs that have not started here. Another worker may be training some.
        running: The number of jobs that the launcher has.
        failed: The folders of the runs that failed.
    """

    def __init__(self, runs: Mapping[Path, PlannedRun], launcher: Launcher) -> None:
        self.runs, self.launcher = runs, launcher
        self.known = set(filter(is_finished, runs))
        self.waiting: list[Job] = []
        self.running = 0
        self.failed: list[Path] = []

    @property
    def has_new_runs(self) -> bool:
        return len(self.runs) > len(self.known)

    def take_new_runs(self) -> None:
        new = [folder for folder in self.runs if folder not in self.known]
        self.waiting += [Job(folder, self.runs[folder].flags) for folder in new]
        self.known.update(new)

    def ready_jobs(self) -> list[Job]:
        """Returns as many waiting jobs as the launcher takes now.

        A job that another worker has keeps waiting, and is taken over if that worker ends.
        """
        return list(itertools.islice(filter(Job.is_free, self.waiting), self.launcher.room()))

    def drop_finished(self, jobs: list[Job]) -> bool:
        """Drops those of these jobs that another worker has finished. Returns whether any was."""
        finished = {job for job in jobs if is_finished(job.folder)}
        self.waiting = [job for job in self.waiting if job not in finished]
        return bool(finished)

    def start(self, jobs: list[Job]) -> None:
        if jobs:
            self.launcher.start(jobs)
            self.waiting = [job for job in self.waiting if job not in jobs]
            self.running += len(jobs)

    def collect_ended(self) -> None:
        """Waits a moment, and prints the outcome of each job that has ended."""
        for job, status in self.launcher.ended().items():
            self.running -= 1
            if status is None:  # another worker took it first
                self.waiting.append(job)
                continue
            print(f"{job.folder}: {_outcome(job, status)}", flush=True)
            if status:
                self.failed.append(job.folder)


def _outcome(job: Job, status: int) -> str:
    if status:
        return f"failed: {printable(job.error_line())}"
    is_whole = is_finished(job.folder) and "stopped_by" not in RunRecord(job.folder).summary
    return "done" if is_whole else "stopped early"


def _print_remarks(runs: Mapping[Path, PlannedRun]) -> None:
    """Prints the runs' notes on ignored flags, and warns if the user's code has since changed."""
    for line in dict.fromkeys(line for plan in runs.values() for line in plan.remarks):
        print(printable(line))
    changes = {folder: plan.changed_code(folder) for folder, plan in runs.items()}
    if stale := [str(folder) for folder, files in changes.items() if files]:
        files = sorted({file for files in changes.values() for file in files})
        print(
            f"Warning: {listed(files)} changed since {len(stale)} of these runs were trained "
            f"({listed(stale)}). To train them again, move them away or choose another --out."
        )
