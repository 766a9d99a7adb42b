"""Pairs of tiny trainings that differ in how they run, and must agree in what they learn.

The runs are named by their folders. "plain" is the reference: float32, one process, no compiling.
"untrained" gives the first weights, against which the size of a difference is judged.
"""

import io
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fedssl.runtime.products import without_tf32
from fedssl.storage import RunFolder
from fedssl.testing.tiny_runs import final_state, on_two_ranks, train, write_recipe

# BYOL has a state at each client. With labels and verification, it has every kind of loss term.
_FLAGS = [
    *("--method=BYOL", "--method.head_norm=group", "--method.user_verification=1"),
    *("--data.label_fraction=0.5", "--local_steps=2", "--precision=32", "--compile=false"),
]
# How far a run's change to the weights may lie from the other's, as a share of its length.
_TOLERANCES = {"32": 0.005, "bf16": 0.1, "16": 0.02}


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check, which is "absent" if the machine lacks what it tries."""

    result: Literal["ok", "failed", "absent"]
    detail: str


class MachineCheck(NamedTuple):
    """One line of `fedssl check`: what it compares, in words, and the function that does so."""

    title: str
    run: Callable[[], CheckResult]


class PairedRuns:
    """The checks that compare two trainings. A run that several of them need is trained once.

    Args:
        device: The type of device to try: cpu, cuda or mps.
        folder: An empty folder for the runs.
    """

    def __init__(self, device: str, folder: Path) -> None:
        self.device, self.folder, self._recipe = device, folder, write_recipe(folder)
        self.gpus = torch.cuda.device_count() if device == "cuda" else 0

    def by_name(self) -> dict[str, MachineCheck]:
        """Returns each check under its name in `--only`."""
        ranks = f"two {'GPUs' if self.gpus > 1 else 'CPU processes'} against one, sharing"
        checks: dict[str, tuple[str, Callable[[], CheckResult]]] = {
            "device": (f"a measured run on {self.device} against the CPU's", self.against_cpu),
            "bf16": ("bf16 against 32 bits", partial(self.precision, "bf16")),
            "fp16": ("fp16 against 32 bits", partial(self.precision, "16")),
            "resume": ("stopped and resumed against uninterrupted", self.resume),
            "clients": (f"{ranks} the clients", partial(self.two_ranks, "clients")),
            "batch": (f"{ranks} each batch", partial(self.two_ranks, "batch")),
            "compile": ("compiled against eager", lambda: self._compiled),
            "graphs": ("the compiled loss runs as CUDA graphs", self.graphs),
        }
        return {name: MachineCheck(*check) for name, check in checks.items()}

    def against_cpu(self) -> CheckResult:
        """Compares a run on the device with one on the CPU.

        Only the first has the evaluation callbacks, such as the probe, which must change nothing.
        """
        self._train("cpu", "--accelerator=cpu")
        self._train("measured", measured=True)
        return self._compare("measured", "cpu")

    def precision(self, name: str) -> CheckResult:
        """Compares a run at `--precision name`, which is "bf16" or "16", with the float32 run."""
        if name == "bf16" and not _has_bf16(self.device):
            return CheckResult("absent", "this GPU or system has no bf16")
        self._train(name, f"--precision={name}")
        return self._compare(name, "plain", _TOLERANCES[name])

    def resume(self) -> CheckResult:
        self._train("resumed", "--stop_after=2")
        with _quiet():
            train([f"--resume={self.folder / 'resumed'}", f"--accelerator={self.device}"])
        return self._compare("resumed", "plain", 0 if self.device == "cpu" else _TOLERANCES["32"])

    def two_ranks(self, mode: str) -> CheckResult:
        """Compares two processes, which share out what `--parallel mode` says, with one."""
        errors, run = self._errors_of_ranks, RunFolder(self.folder / mode)
        if not run.checkpoint.exists():
            causes = [line for line in errors.splitlines() if "error" in line.lower()]
            return CheckResult("failed", (causes or ["the processes saved nothing"])[0].strip())
        return self._compare(mode, "plain")

    def graphs(self) -> CheckResult:
        from torch._dynamo.utils import counters
        from torch._inductor.cudagraph_trees import get_manager

        if self.device != "cuda" or self._compiled.result != "ok":
            return CheckResult("absent", "they need a CUDA GPU on which compiling works")
        manager = get_manager(torch.cuda.current_device(), create_if_none_exists=False)
        if counters["inductor"]["cudagraph_skips"] or manager is None:
            return CheckResult("failed", "torch skipped them; TORCH_LOGS=cudagraphs says why")
        return CheckResult("ok", "none was skipped")

    @cached_property
    def _compiled(self) -> CheckResult:
        """The result of comparing a compiled run with the plain one."""
        from torch.utils._triton import has_triton

        if not any(map(shutil.which, ("g++", "clang++", "cl"))):
            return CheckResult("absent", "it needs a C++ compiler")
        if self.device == "cuda" and not has_triton():
            return CheckResult("absent", "it needs Triton, and a GPU that Triton supports")
        reason = self._train("compiled", "--compile=true").partition("without compiling: ")[2]
        if reason:
            return CheckResult("failed", reason.splitlines()[0])
        return self._compare("compiled", "plain")

    @cached_property
    def _errors_of_ranks(self) -> str:
        """Trains both runs of two processes in one launch, and gives their standard error."""
        where = [] if self.gpus > 1 else ["--accelerator=cpu"]
        runs = [self._flags(mode, f"--parallel={mode}", *where) for mode in ("clients", "batch")]
        return on_two_ranks(runs, self.folder)

    def _compare(
        self, run: str, reference: str, tolerance: float = _TOLERANCES["32"]
    ) -> CheckResult:
        """Checks that the last weights of two runs, which are named by their folders, are close.

        Their distance may be at most `tolerance` times the distance that training has moved the
        reference. The first weights come from a run in which every client drops out of every round.
        """
        expected, start = self._weights(reference), self._weights("untrained", "--dropout=1")
        gap = float((self._weights(run) - expected).norm() / (expected - start).norm())
        detail = f"they differ by {gap:.1e}, of {tolerance:g} allowed"
        return CheckResult("ok" if gap <= tolerance else "failed", detail)

    def _weights(self, run: str, *flags: str) -> Tensor:
        """Returns a run's last weights as one vector. It trains the run first if need be."""
        if not RunFolder(self.folder / run).checkpoint.exists():
            self._train(run, *flags)
        return torch.cat([t.cpu().flatten() for t in final_state(self.folder / run)[0].values()])

    def _train(self, run: str, *flags: str, measured: bool = False) -> str:
        """Trains a run in the folder of that name, and returns what it printed.

        If `measured`, it has the evaluation callbacks of `fedssl train`, such as the probe.
        """
        with _quiet() as output:
            train(self._flags(run, *flags), None if measured else ())
        return output.getvalue()

    def _flags(self, run: str, *flags: str) -> list[str]:
        own = f"--accelerator={self.device}", f"--out={self.folder / run}"
        return [self._recipe, *_FLAGS, *own, *flags]


def _has_bf16(device: str) -> bool:
    if device == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return device == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)


@contextmanager
def _quiet() -> Iterator[io.StringIO]:
    """Captures the block's output, and turns off TF32, whose rounding would hide a small fault."""
    with without_tf32(), redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        yield output
