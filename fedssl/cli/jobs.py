"""Many runs, each in a process of its own. Started again, they go on where they were."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from fedssl.cli.planned_runs import PlannedRun
from fedssl.errors import UsageError
from fedssl.runtime.text import listed, printable
from fedssl.storage import RunFolder, RunRecord

LOG = "train.log"


def run_all(runs: Mapping[Path, Sequence[str]], jobs: int = 1) -> list[Path]:
    """Train in each folder with its flags, `jobs` at a time. Returns the folders that failed."""
    plans = {folder: PlannedRun(flags) for folder, flags in runs.items()}
    for folder in filter(lambda folder: RunFolder(folder).summary.exists(), plans):
        for flag, stored, value in plans[folder].differences(folder):
            raise UsageError(
                f"{folder} holds a run with --{flag} {stored}, not {value}: choose another --out"
            )
    return run_planned(plans, jobs)


def run_planned(runs: Mapping[Path, PlannedRun], jobs: int) -> list[Path]:
    """SIGTERM and Ctrl-C are passed on, so that each run saves, and raise `KeyboardInterrupt`."""
    _say_what_differs(runs)
    waiting = {folder: plan for folder, plan in runs.items() if not is_finished(folder)}
    print(f"{len(runs) - len(waiting)} of {len(runs)} runs are already done.", flush=True)
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // jobs, 1))}
    started: list[subprocess.Popen] = []
    stopping, starting = threading.Event(), threading.Lock()

    def train(folder: Path) -> bool:
        place = "resume" if RunFolder(folder).config.exists() else "out"
        flags = [*waiting[folder].flags, f"--{place}={folder}"]
        command = [sys.executable, "-m", "fedssl", "train", *flags]
        with starting:
            if stopping.is_set():
                return False
            folder.mkdir(parents=True, exist_ok=True)
            if place == "out":
                waiting[folder].claim(folder)
            with (folder / LOG).open("ab") as log:
                process = subprocess.Popen(
                    command, env=os.environ | threads, stdout=log, stderr=log
                )
            started.append(process)
        if process.wait() == 0:
            print(f"{folder}: {'done' if is_finished(folder) else 'stopped early'}", flush=True)
        elif not stopping.is_set():
            last_words = (folder / LOG).read_text(errors="replace").splitlines()
            errors = [line for line in last_words if line.startswith("error:")] or last_words
            print(f"{folder}: failed:", *errors[-1:], flush=True)
        return process.returncode == 0

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(jobs) as pool:
            try:
                succeeded = list(pool.map(train, waiting))
            except KeyboardInterrupt:
                with starting:
                    stopping.set()
                for process in started:
                    process.terminate()
                raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    return [folder for folder, success in zip(waiting, succeeded, strict=True) if not success]


def _say_what_differs(runs: Mapping[Path, PlannedRun]) -> None:
    """The runs say some of this too, but only in their logs."""
    for line in dict.fromkeys(line for plan in runs.values() for line in plan.config.dropped()):
        print(printable(line))
    changes = {folder: plan.changed_code(folder) for folder, plan in runs.items()}
    if stale := [str(folder) for folder, files in changes.items() if files]:
        files = sorted({file for files in changes.values() for file in files})
        print(
            f"Warning: {listed(files)} changed since {len(stale)} of these runs were trained "
            f"({listed(stale)}). To train them again, move them away or choose another --out."
        )


def is_finished(folder: Path) -> bool:
    return RunFolder(folder).summary.exists() and RunRecord(folder).is_finished
