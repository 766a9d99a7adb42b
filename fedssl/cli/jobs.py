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

from fedssl.errors import UsageError
from fedssl.options.layers import read_arguments
from fedssl.run.building import configure, make_parts
from fedssl.run.settings import absolute_paths
from fedssl.storage import RunFolder, RunRecord

LOG = "train.log"


def run_all(runs: Mapping[Path, Sequence[str]], jobs: int = 1) -> list[Path]:
    """Train in each folder with its flags, `jobs` at a time. Returns the folders that failed.

    SIGTERM and Ctrl-C are passed on, so that each run saves, and then raise `KeyboardInterrupt`.
    """
    for folder, flags in runs.items():
        _check_same_run(folder, flags)
    waiting = {folder: flags for folder, flags in runs.items() if not is_finished(folder)}
    print(f"{len(runs) - len(waiting)} of {len(runs)} runs are already done.", flush=True)
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // jobs, 1))}
    started: list[subprocess.Popen] = []
    stopping, starting = threading.Event(), threading.Lock()

    def train(folder: Path) -> bool:
        place = "resume" if RunFolder(folder).config.exists() else "out"
        command = [sys.executable, "-m", "fedssl", "train", *waiting[folder], f"--{place}={folder}"]
        with starting:
            if stopping.is_set():
                return False
            folder.mkdir(parents=True, exist_ok=True)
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


def _check_same_run(folder: Path, flags: Sequence[str]) -> None:
    """A finished run of other settings must not pass for this one."""
    if not RunFolder(folder).summary.exists():
        return
    stored, config = RunRecord(folder).config, configure(read_arguments(flags))
    make_parts(config)  # a user's class may fill in its parents' arguments
    paths = absolute_paths(config)
    for flag, value in (config.values() | paths).items():
        is_free = config.may_change(flag) and flag not in ("rounds", "data.source", *paths)
        is_settled_later = value is None and flag in ("data.image_size", "clients_per_round")
        if not is_free and not is_settled_later and stored.get(flag, value) != value:
            raise UsageError(
                f"{folder} holds a run with --{flag} {stored[flag]}, not {value}: "
                "choose another --out"
            )


def is_finished(folder: Path) -> bool:
    return RunFolder(folder).summary.exists() and RunRecord(folder).is_finished
