"""`fedssl check`: tries a machine with tiny trainings, and advises the flags to use on it."""

import json
import platform
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import lightning
import torch

from fedssl.checking.paired_runs import CheckResult, MachineCheck, PairedRuns
from fedssl.checking.timing import RoundTime, time_round
from fedssl.cli.commands.base import Command
from fedssl.options.layers import Layer
from fedssl.options.limits import check_choice
from fedssl.run.hardware import Hardware
from fedssl.site.precision import PrecisionName
from fedssl.version import __version__

# The precision that each of these checks tries.
_PRECISIONS: dict[str, PrecisionName] = {"device": "32", "bf16": "bf16", "fp16": "16"}
# A lower precision must save this share of the time to be advised.
_WORTHWHILE = 0.1


@dataclass
class Check(Command):
    """Try this machine with tiny trainings, and say which flags to use on it.

    Args:
        accelerator: The device to try. auto takes the one that training would.
        only: The checks to run, with commas between: device, bf16, fp16, resume, clients, batch,
            compile, graphs and speed. By default all.
        json: Print one JSON object in place of the table, to paste into a bug report.
    """

    paths = ""

    accelerator: Literal["auto", "cpu", "cuda", "gpu", "mps"] = "auto"
    only: str | None = None
    json: bool = False

    def run(self, paths: list[str], layers: list[Layer]) -> int:
        self._hardware = Hardware(accelerator=self.accelerator)
        self._results: dict[str, dict[str, str]] = {}
        self._times: dict[PrecisionName, RoundTime] = {}
        machine = _describe_machine(self._hardware.device_type)
        with tempfile.TemporaryDirectory(prefix="fedssl-check-") as folder:
            pairs = PairedRuns(self._hardware.device_type, Path(folder))
            checks = pairs.by_name()
            checks["speed"] = MachineCheck("a round against its bare steps", self._time_rounds)
            chosen = [name.strip() for name in self.only.split(",")] if self.only else checks
            for name in chosen:
                check_choice("only", name, checks)
            self._say(", ".join(f"{name} {value}" for name, value in machine.items()) + "\n")
            for name, check in checks.items():
                if name in chosen:
                    outcome = _attempt(check)
                    self._results[name] = {"compares": check.title, **asdict(outcome)}
                    self._say(f"{name:<9}{outcome.result:<8}{check.title}: {outcome.detail}")
        failed, flags = self._checks_with("failed"), self._advised_flags(pairs.gpus)
        verdict = f"Failed: {', '.join(failed)}." if failed else "Nothing failed."
        self._say(f"\n{verdict} Use: {' '.join(flags)}")
        if self.json:
            seconds = {precision: time._asdict() for precision, time in self._times.items()}
            report = {"ok": not failed, "machine": machine, "checks": self._results}
            print(json.dumps(report | {"seconds": seconds, "flags": flags}, indent=2))
        return int(bool(failed))

    def _time_rounds(self) -> CheckResult:
        """Times a round in float32, and at each lower precision that has passed its check."""
        working = [_PRECISIONS[name] for name in self._checks_with("ok") if name in _PRECISIONS]
        for precision in dict.fromkeys([_PRECISIONS["device"], *working]):
            if (precision, self._hardware.device_type) != ("16", "cpu"):  # it is emulated, slowly
                self._times[precision] = time_round(self._hardware, precision)
        parts = [
            f"{time.round_s:.3f} s at precision {name} ({time.round_s / time.bare_steps_s:.2f}x)"
            for name, time in self._times.items()
        ]
        return CheckResult("ok", ", ".join(parts))

    def _advised_flags(self, gpus: int) -> list[str]:
        """Returns the flags that avoid what failed, and take what is clearly quicker."""
        failed, working = self._checks_with("failed"), self._checks_with("ok")
        if "device" in failed:
            return ["--accelerator", "cpu"]
        flags, best = ["--accelerator", self._hardware.device_type], _PRECISIONS["device"]
        for precision, time in self._times.items():
            if time.round_s < (1 - _WORTHWHILE) * self._times[best].round_s:
                best = precision
        if self._times or "bf16" in failed:  # or auto might choose bf16
            flags += ["--precision", best]
        if "compile" in failed:
            flags += ["--compile", "false"]
        if gpus > 1 and "clients" in working:
            flags += ["--devices", str(gpus)]
        return flags

    def _checks_with(self, result: str) -> list[str]:
        """Returns the names of the checks so far with this result: "ok", "failed" or "absent"."""
        return [name for name, row in self._results.items() if row["result"] == result]

    def _say(self, text: str) -> None:
        if not self.json:
            print(text, flush=True)


def _attempt(check: MachineCheck) -> CheckResult:
    try:
        return check.run()
    except Exception as error:  # whatever goes wrong is the result
        return CheckResult("failed", f"{type(error).__name__}: {error}".splitlines()[0])


def _describe_machine(device_type: str) -> dict[str, Any]:
    """Returns the versions and the hardware, for a bug report."""
    facts = {
        "fedssl": __version__,
        "torch": str(torch.__version__),
        "lightning": lightning.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "processor": f"{platform.machine()} ({torch.backends.cpu.get_cpu_capability()})",
        "threads": torch.get_num_threads(),
    }
    if device_type != "cuda":
        return facts
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return facts | {"cuda": torch.version.cuda, "gpus": gpus}
