"""Starts a sweep's jobs on this machine.

submitit's local executor will not do: it has a time limit, overwrites CUDA_VISIBLE_DEVICES, and on
Ctrl-C kills a run before it can save.
"""

import os
import subprocess
import time
from collections.abc import Sequence

import torch

from fedssl.sweeps.jobs import Job

_POLL_S = 0.1


class LocalLauncher:
    """Runs each job as a process in one of several slots, which share out the threads and GPUs.

    Args:
        at_once: The number of slots.
        devices: How many GPUs a run needs. With 0, each sees them all.
    """

    def __init__(self, at_once: int, devices: int = 1) -> None:
        self.at_once, self.variables = at_once, _variables_of_slots(at_once, devices)
        # The job in each busy slot, and its process unless another worker had taken it.
        self._running: dict[int, tuple[Job, subprocess.Popen | None]] = {}

    def room(self) -> int:
        """Returns how many more jobs it takes now."""
        return self.at_once - len(self._running)

    def start(self, jobs: Sequence[Job]) -> None:
        free = [slot for slot in range(self.at_once) if slot not in self._running]
        for job, slot in zip(jobs, free, strict=False):
            self._running[slot] = job, job.start(self.variables[slot])

    def ended(self) -> dict[Job, int | None]:
        """Returns the exit status of each job that has ended, and waits a moment if none has.

        The status is None for a job that did not start, because another worker had it.
        """
        ended = {}
        for slot, (job, process) in list(self._running.items()):
            if process is None or process.poll() is not None:
                ended[job] = process.returncode if process else None
                self._running.pop(slot)[0].release()
        time.sleep(0 if ended else _POLL_S)
        return ended

    def stop(self) -> None:
        """Has every run save and end, and waits for that."""
        started = [(job, process) for job, process in self._running.values() if process]
        for _, process in started:
            process.terminate()
        for job, process in started:
            process.wait()
            job.release()


def _variables_of_slots(jobs: int, devices: int) -> list[dict[str, str]]:
    """Returns each slot's environment variables. With too few GPUs, slots take them in turn."""
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // jobs, 1))}
    count = torch.cuda.device_count()
    if jobs == 1 or not 0 < devices <= count:
        return [threads] * jobs
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpus = visible if all(visible) else list(map(str, range(count)))
    sets = [",".join(gpus[k * devices : (k + 1) * devices]) for k in range(count // devices)]
    return [threads | {"CUDA_VISIBLE_DEVICES": sets[slot % len(sets)]} for slot in range(jobs)]
