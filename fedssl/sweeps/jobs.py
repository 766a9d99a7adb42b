"""A job trains one of a sweep's runs in a process of its own. This module imports no torch."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from fedssl.storage import RunFolder, RunRecord

LOG = "train.log"


class Job:
    """Starts or resumes the run in a folder, unless another worker has taken it.

    A worker is any `fedssl sweep` process that fills the same folder of runs.

    Args:
        folder: The run's folder, which must exist.
        flags: Those for `fedssl train`, without `--out` or `--resume`.
    """

    def __init__(self, folder: Path, flags: Sequence[str]) -> None:
        self.folder, self.flags = folder, list(flags)
        self._lock: FileLock | None = None

    def take(self) -> bool:
        """Locks the run until `release` or this process's end, and returns whether it could."""
        lock = FileLock(self.folder / ".worker", timeout=0)
        try:
            lock.acquire()
            with FileLock(RunFolder(self.folder).lock, timeout=0):  # a run may outlive its worker
                pass
        except Timeout:
            lock.release()
            return False
        self._lock = lock
        return True

    def release(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = None

    def is_free(self) -> bool:
        """Returns whether no worker has the run at this moment."""
        was_free = self.take()
        self.release()
        return was_free

    def start(self, variables: Mapping[str, str]) -> subprocess.Popen | None:
        """Takes the run and starts its process, with these further environment variables.

        It returns None if another worker has the run, or has finished it.
        """
        if not self.take() or is_finished(self.folder):
            self.release()
            return None
        where = "resume" if RunFolder(self.folder).config.exists() else "out"
        command = [sys.executable, "-m", "fedssl", "train", *self.flags, f"--{where}={self.folder}"]
        with (self.folder / LOG).open("ab") as log:
            environment = {**os.environ, **variables}
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def error_line(self) -> str:
        """Returns the last error in the run's log, or else the log's last line."""
        log = self.folder / LOG
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        errors = [line for line in lines if line.startswith("error:")]
        return (errors or lines or [""])[-1]


def is_finished(folder: Path) -> bool:
    return RunFolder(folder).summary.exists() and RunRecord(folder).is_finished
