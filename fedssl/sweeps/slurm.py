"""Starts a sweep's jobs on a Slurm cluster, through submitit."""

import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from fedssl.errors import UsageError
from fedssl.sweeps.jobs import LOG, Job, is_finished

_LONGEST_ARRAY = 1000  # unless a cluster allows more
_LONGEST_POLL_S = 30
_SAVING_S = 120  # how long before its time limit a job is told to save
_MOST_REQUEUES = 1000
# The file in a run's folder that has the id of its last Slurm job.
_JOB_ID = ".slurm_job"
# The options of sbatch that the launcher must choose itself.
_RESERVED_OPTIONS = {"array", "nodes", "ntasks", "ntasks_per_node", "output", "error", "no_requeue"}


class SlurmLauncher:
    """Submits job arrays, with one run in each job. It has the methods of `LocalLauncher`.

    Args:
        at_once: How many runs may train at a time.
        folder: Where the scripts and Slurm's own logs go.
        options: The options of sbatch, by their long names.
    """

    def __init__(self, at_once: int, folder: Path, options: Mapping[str, str | bool]) -> None:
        if not shutil.which("sbatch") or not shutil.which("srun"):
            raise UsageError("--cluster slurm finds no sbatch here: run it on a login node")
        for name, value in options.items():
            if (
                name in _RESERVED_OPTIONS
                or not re.fullmatch(r"\w+", name)
                or not str(value).isprintable()
            ):
                raise UsageError(f"--slurm.{name} cannot be given so: drop it")
        # The path goes into the job's script as it is, and Slurm expands patterns in it.
        if not (path := str(folder.resolve())).isprintable() or {"%", "\\"} & set(path):
            raise UsageError(
                "Slurm cannot work in a folder whose path has a line break, % or \\: change --out"
            )
        self.at_once, self._poll_s = at_once, 1.0
        self._queued: dict[Job, submitit.Job] = {}
        self._executor = submitit.SlurmExecutor(folder, max_num_timeout=_MOST_REQUEUES)
        self._executor.update_parameters(
            job_name="fedssl",
            time=60,  # a run that needs longer is requeued
            wckey=None,
            signal_delay_s=_SAVING_S,
            stderr_to_stdout=True,
            array_parallelism=at_once,
            additional_parameters={"requeue": True, **options},
        )

    def room(self) -> int:
        """Returns how many more jobs may be submitted now.

        With nothing queued that is a whole array, as Slurm itself runs only `at_once` of it at a
        time.
        """
        return max(self.at_once - len(self._queued), 0) if self._queued else _LONGEST_ARRAY

    def start(self, jobs: Sequence[Job]) -> None:
        """Submits the jobs. One that an earlier command left in the queue is only waited for."""
        alive, self._poll_s = self._queued_ids() or (), 1.0
        for job in jobs:
            if (file := job.folder / _JOB_ID).exists() and (id := file.read_text()) in alive:
                self._queued[job] = submitit.SlurmJob(self._executor.folder, id)
        if not (jobs := [job for job in jobs if job not in self._queued]):
            return
        try:
            with self._executor.batch():
                new = {job: self._executor.submit(OnNode(), job) for job in jobs}
        except FailedJobError as error:
            raise UsageError(f"sbatch refused the jobs ({error}): check --slurm.*") from error
        self._queued |= new
        for job, queued in new.items():
            (job.folder / _JOB_ID).write_text(queued.job_id)
        print(f"Submitted {len(jobs)} as Slurm's job {_array_of(new[jobs[0]])}.", flush=True)

    def ended(self) -> dict[Job, int | None]:
        """Waits a while, and returns the exit status of each job that has left the queue."""
        time.sleep(self._poll_s)
        self._poll_s = min(self._poll_s * 1.1, _LONGEST_POLL_S)
        if (alive := self._queued_ids()) is None:
            print("squeue does not answer. The sweep waits for it.", flush=True)
            self._poll_s = _LONGEST_POLL_S
            return {}
        gone = [job for job, queued in self._queued.items() if queued.job_id not in alive]
        return {job: _exit_status(job, self._queued.pop(job)) for job in gone}

    def _queued_ids(self) -> list[str] | None:
        """Returns the ids of the user's jobs in the queue, or None if Slurm does not answer."""
        # submitit would ask sacct, which needs accounting and is slow to hear of a killed job.
        return _squeue("--me", "--array", "--format=%i")

    def stop(self) -> None:
        """Cancels the jobs, on which each run saves and ends."""
        if self._queued:
            subprocess.run(["scancel", *set(map(_array_of, self._queued.values()))], check=False)


class OnNode(submitit.helpers.Checkpointable):
    """What a Slurm job does on its node: it trains the run, and returns the exit status.

    At the time limit or on preemption the run saves, and the job goes back into the queue.
    """

    def __call__(self, job: Job) -> int | None:
        """Returns the run's exit status, or None if another worker has it or has finished it."""
        # Slurm signals every process of a job, so the run must inherit that it ignores this one.
        requeue = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        cores = os.environ.get("SLURM_CPUS_PER_TASK", os.environ.get("SLURM_CPUS_ON_NODE", "1"))
        if not (run := job.start({"OMP_NUM_THREADS": cores})):
            return None
        for number in (signal.SIGUSR2, signal.SIGTERM):
            signal.signal(number, lambda *_: run.terminate())
        status = run.wait()
        job.release()
        # One that was cancelled, or that Slurm has requeued by itself, is no longer running.
        if status in (128 + signal.SIGTERM, -signal.SIGTERM) and _is_running():
            signal.signal(signal.SIGUSR2, requeue)
            signal.raise_signal(signal.SIGUSR2)
        return status


def _is_running() -> bool:
    """Returns whether Slurm still counts this process's job as running."""
    job = submitit.JobEnvironment().job_id
    return _squeue(f"--jobs={job}", "--format=%T") == ["RUNNING"]


def _exit_status(job: Job, queued: submitit.Job) -> int | None:
    """Returns an ended job's exit status. If Slurm ended it, the run's log says so."""
    if queued.paths.result_pickle.exists() and not queued.exception():
        status = queued.result()
        if status is None or status in range(3):
            return status
    if is_finished(job.folder):  # a shared disk may show the result late
        return 0
    with (job.folder / LOG).open("a") as log:
        print(f"error: Slurm's job {queued.job_id} was ended: see {queued.paths.stdout}", file=log)
    return 1


def _squeue(*options: str) -> list[str] | None:
    """Returns the words that squeue prints, or None if the controller does not answer."""
    command = ["squeue", "--noheader", "--all", *options]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return None if answer.returncode else answer.stdout.split()


def _array_of(queued: submitit.Job) -> str:
    """Returns the id of the array that a job belongs to."""
    return queued.job_id.partition("_")[0]
