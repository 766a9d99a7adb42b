"""One run of many, in a process of its own. This module loads no torch."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from fedssl.storage import RunFolder, RunRecord

LOG = "train.log"


class Job:
    """Trains in a folder, or goes on there, unless another worker has taken it."""

    def __init__(self, folder: Path, flags: Sequence[str]) -> None:
        self.folder, self.flags = folder, list(flags)
        self._lock: FileLock | None = None

    def take(self) -> bool:
        """Until `release`, or the end of this process."""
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
        was_free = self.take()
        self.release()
        return was_free

    def start(self, variables: Mapping[str, str]) -> subprocess.Popen | None:
        """None if another worker has the run, or has finished it."""
        if not self.take() or is_finished(self.folder):
            self.release()
            return None
        place = "resume" if RunFolder(self.folder).config.exists() else "out"
        command = [sys.executable, "-m", "fedssl", "train", *self.flags, f"--{place}={self.folder}"]
        with (self.folder / LOG).open("ab") as log:
            environment = {**os.environ, **variables}
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def last_words(self) -> str:
        log = self.folder / LOG
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        return "".join(([line for line in lines if line.startswith("error:")] or lines)[-1:])


def is_finished(folder: Path) -> bool:
    return RunFolder(folder).summary.exists() and RunRecord(folder).is_finished
