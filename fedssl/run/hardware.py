"""Where a run trains: the devices, the machines, and whoever launched the processes."""

import ctypes
import os
import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from fedssl.errors import UsageError
from fedssl.options.limits import Count, Range, check_fields
from fedssl.options.marks import Changeable
from fedssl.run.options import parse_duration
from fedssl.runtime.quiet import quiet_lightning
from fedssl.site.precision import precision_plugin
from fedssl.site.trainers import OneProcessGroup, leave_signals_alone
from fedssl.storage.checkpoints import AtomicCheckpointIO

_MAX_DEVICES = 256
_MAX_TIMEOUT_S = 365 * 86_400
# The numbers of two parameters of glibc's mallopt.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _Launcher(NamedTuple):
    """Who started this process, and how many it started on each machine and in all."""

    environment: ClusterEnvironment
    per_node: int
    processes: int


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The devices and machines that a run trains on. A resumed run does not inherit them.

    Args:
        accelerator: Where to train. auto takes CUDA GPUs if there are any, then Apple's mps.
        devices: Processes on each machine: a count, auto for all GPUs, or GPU numbers such as
            [0,2]. By default 1, or what torchrun or srun started.
        num_nodes: Machines. By default 1, or what torchrun or srun started.
        rank_timeout: How long a process waits for the others, as for a slow client, before the
            run ends.
    """

    accelerator: Changeable[Literal["auto", "cpu", "cuda", "gpu", "mps"]] = "auto"
    devices: Changeable[int | list[int] | Literal["auto"] | None] = None
    num_nodes: Changeable[Count[int | None]] = None
    rank_timeout: Changeable[str] = "6h"

    def __post_init__(self) -> None:
        if isinstance(self.devices, int) and self.devices != -1:  # Lightning's other word for auto
            Range(at_least=1, at_most=_MAX_DEVICES).check("devices", self.devices)
        check_fields(self)
        timeout = parse_duration(self.rank_timeout, "rank_timeout")
        Range(at_least=1, at_most=_MAX_TIMEOUT_S).check("rank_timeout in seconds", timeout)
        if self.device_type == "cuda" and not torch.cuda.is_available():
            raise UsageError(f"--accelerator {self.accelerator} finds no CUDA GPU: use cpu or auto")
        if self.device_type == "mps" and not MPSAccelerator.is_available():
            raise UsageError("--accelerator mps finds no Apple GPU: use cpu or auto")
        if self.device_type == "mps" and self._wants_several():
            raise UsageError("--accelerator mps is one device: use cpu for several processes")

    @property
    def device_type(self) -> str:
        """What `accelerator` comes to on this machine: cpu, cuda or mps."""
        if self.accelerator not in ("auto", "gpu"):
            return self.accelerator
        if torch.cuda.is_available():
            return "cuda"
        if MPSAccelerator.is_available() and not self._wants_several():
            return "mps"
        return "cpu" if self.accelerator == "auto" else "cuda"

    def _wants_several(self) -> bool:
        """Returns whether the flags or the launcher ask for more than one process."""
        count = self.devices if isinstance(self.devices, int) else 1
        return max(count, self.num_nodes or 1, _find_launcher().processes) > 1

    def flags(self) -> list[str]:
        """Returns the flags that ask for this hardware again."""
        chosen = {name: v for name, v in asdict(self).items() if v != getattr(Hardware, name)}
        return [f"--{name}={value}" for name, value in chosen.items()]

    def is_first_rank(self) -> bool:
        """Returns whether this is the process of rank 0, and refuses hardware that is not there.

        It works before the process group is set up.
        """
        processes = _find_launcher().processes
        try:
            with quiet_lightning():
                trainer = self.make_trainer("32", logger=False)
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise UsageError(f"--devices {self.devices} cannot be used: {error}") from error
        if processes > 1 and trainer.num_devices * trainer.num_nodes != processes:
            raise UsageError(
                f"--devices {trainer.num_devices} on {trainer.num_nodes} machines does not match "
                f"the {processes} processes that were launched: drop --devices and --num_nodes"
            )
        if processes == 1 and trainer.num_nodes > 1 and "MASTER_ADDR" not in os.environ:
            raise UsageError(
                f"--num_nodes {trainer.num_nodes} needs a launcher: use torchrun or srun, "
                "or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each machine"
            )
        return trainer.is_global_zero

    def make_trainer(self, precision: str, **options: Any) -> Trainer:
        """Returns a Trainer on this hardware, with these further arguments of Lightning's."""
        keep_freed_memory()
        environment, per_node, processes = _find_launcher()
        devices = "auto" if self.devices == -1 else self.devices or per_node
        nodes = self.num_nodes or processes // per_node
        is_alone = (devices, nodes, processes) == (1, 1, 1) or self.device_type == "mps"
        timeout = timedelta(seconds=parse_duration(self.rank_timeout, "rank_timeout"))
        trainer = Trainer(
            accelerator=self.device_type,
            devices=devices,
            num_nodes=nodes,
            strategy="auto" if is_alone else OneProcessGroup(timeout=timeout),
            plugins=[
                precision_plugin(precision, self.device_type),
                AtomicCheckpointIO(),
                environment,
            ],
            benchmark=True,  # a run has few batch sizes, so cuDNN's search soon pays
            use_distributed_sampler=False,
            **options,
        )
        return leave_signals_alone(trainer)

    def rehearse(self, model: LightningModule, rounds: int, after_round: Callable) -> None:
        """Trains without output or files, and calls `after_round(trainer, model)` each round."""
        with quiet_lightning():
            self.make_trainer(
                "32",
                max_epochs=rounds,
                callbacks=[LambdaCallback(on_train_epoch_end=after_round)],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(model)


def device_of(hardware: Hardware) -> torch.device:
    """Returns the device that a Trainer with this hardware would give this process."""
    if hardware.device_type != "cuda":
        return torch.device(hardware.device_type)
    rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
    count = torch.cuda.device_count()
    numbers = hardware.devices if isinstance(hardware.devices, list) else list(range(count))
    if not numbers or not all(0 <= number < count for number in numbers):
        raise UsageError(f"--devices {hardware.devices} cannot be used: there are {count} GPUs")
    return torch.device("cuda", numbers[rank % len(numbers)])


def keep_freed_memory() -> None:
    """Has glibc keep freed memory for the next step, in place of handing it back to the kernel.

    The kernel would zero each step's activations anew, which takes about 7% of a small network's
    time on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)


def _find_launcher() -> _Launcher:
    """Returns what torchrun or srun started, or else this process alone."""
    variables = os.environ
    if TorchElasticEnvironment.detect():
        sizes = int(variables["LOCAL_WORLD_SIZE"]), int(variables["WORLD_SIZE"])
        return _Launcher(TorchElasticEnvironment(), *sizes)
    # Only srun sets a step. A batch script that runs Python itself has launched no other task.
    tasks = int(variables.get("SLURM_NTASKS", 1))
    if SLURMEnvironment.detect() and tasks > 1 and "SLURM_STEP_ID" in variables:
        nodes = int(variables.get("SLURM_NNODES", 1))
        return _Launcher(SLURMEnvironment(auto_requeue=False), max(tasks // nodes, 1), tasks)
    return _Launcher(LightningEnvironment(), 1, 1)
