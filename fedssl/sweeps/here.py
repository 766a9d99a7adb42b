"""Jobs on this machine.

submitit's local executor has a time limit, overwrites CUDA_VISIBLE_DEVICES, and on Ctrl-C kills a
run before it can save.
"""

import os
import subprocess
import time
from collections.abc import Sequence

import torch

from fedssl.sweeps.jobs import Job

_POLL_S = 0.1


class Here:
    """The jobs share out the CPU's threads and the GPUs.

    Args:
        devices: How many GPUs a run needs. With 0, each sees them all.
    """

    def __init__(self, at_once: int, devices: int = 1) -> None:
        self.at_once, self.shares = at_once, _shares(at_once, devices)
        self._running: dict[int, tuple[Job, subprocess.Popen | None]] = {}

    def room(self) -> int:
        """How many more it takes now."""
        return self.at_once - len(self._running)

    def start(self, jobs: Sequence[Job]) -> None:
        free = [slot for slot in range(self.at_once) if slot not in self._running]
        for job, slot in zip(jobs, free, strict=False):
            self._running[slot] = job, job.start(self.shares[slot])

    def ended(self) -> dict[Job, int | None]:
        """After a short wait, the exit status of those that have. None if one did not start."""
        ended = {}
        for slot, (job, process) in list(self._running.items()):
            if process is None or process.poll() is not None:
                ended[job] = process.returncode if process else None
                self._running.pop(slot)[0].release()
        time.sleep(0 if ended else _POLL_S)
        return ended

    def stop(self) -> None:
        """Have every run save and end."""
        started = [(job, process) for job, process in self._running.values() if process]
        for _, process in started:
            process.terminate()
        for job, process in started:
            process.wait()
            job.release()


def _shares(jobs: int, devices: int) -> list[dict[str, str]]:
    """Each slot's variables. With too few GPUs, the slots take them in turn."""
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // jobs, 1))}
    count = torch.cuda.device_count()
    if jobs == 1 or not 0 < devices <= count:
        return [threads] * jobs
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpus = visible if all(visible) else list(map(str, range(count)))
    sets = [",".join(gpus[k * devices : (k + 1) * devices]) for k in range(count // devices)]
    return [threads | {"CUDA_VISIBLE_DEVICES": sets[slot % len(sets)]} for slot in range(jobs)]
