"""`fedssl check`."""

import json
import platform
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import lightning
import torch

from fedssl.checking.paired_runs import Finding, PairedRuns
from fedssl.checking.timing import time_round
from fedssl.cli.commands.base import Command
from fedssl.options.layers import Layer
from fedssl.options.limits import check_choice
from fedssl.run.hardware import Hardware
from fedssl.site.precision import PrecisionName
from fedssl.version import __version__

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
        self._seconds: dict[PrecisionName, dict[str, float]] = {}
        machine = _machine(self._hardware.device_type)
        with tempfile.TemporaryDirectory(prefix="fedssl-check-") as folder:
            pairs = PairedRuns(self._hardware.device_type, Path(folder))
            checks = pairs.by_name() | {"speed": ("a round against its bare steps", self._speed)}
            chosen = [name.strip() for name in self.only.split(",")] if self.only else checks
            for name in chosen:
                check_choice("only", name, checks)
            self._say(", ".join(f"{name} {value}" for name, value in machine.items()) + "\n")
            for name, (title, check) in checks.items():
                if name in chosen:
                    finding = _attempt(check)
                    self._results[name] = {"compares": title, **asdict(finding)}
                    self._say(f"{name:<9}{finding.result:<8}{title}: {finding.detail}")
        failed, flags = self._with_result("failed"), self._flags(pairs.gpus)
        verdict = f"Failed: {', '.join(failed)}." if failed else "Nothing failed."
        self._say(f"\n{verdict} Use: {' '.join(flags)}")
        if self.json:
            report = {"ok": not failed, "machine": machine, "checks": self._results}
            print(json.dumps(report | {"seconds": self._seconds, "flags": flags}, indent=2))
        return int(bool(failed))

    def _speed(self) -> Finding:
        working = [_PRECISIONS[name] for name in self._with_result("ok") if name in _PRECISIONS]
        for precision in dict.fromkeys([_PRECISIONS["device"], *working]):
            if (precision, self._hardware.device_type) != ("16", "cpu"):  # it is emulated, slowly
                self._seconds[precision] = time_round(self._hardware, precision)
        parts = [
            f"{s['round_s']:.3f} s at precision {name} ({s['round_s'] / s['bare_steps_s']:.2f}x)"
            for name, s in self._seconds.items()
        ]
        return Finding("ok", ", ".join(parts))

    def _flags(self, gpus: int) -> list[str]:
        failed, working = self._with_result("failed"), self._with_result("ok")
        if "device" in failed:
            return ["--accelerator", "cpu"]
        flags, best = ["--accelerator", self._hardware.device_type], _PRECISIONS["device"]
        for name, seconds in self._seconds.items():
            if seconds["round_s"] < (1 - _WORTHWHILE) * self._seconds[best]["round_s"]:
                best = name
        flags += ["--precision", best] * bool(self._seconds or "bf16" in failed)
        flags += ["--compile", "false"] * ("compile" in failed)
        return flags + ["--devices", str(gpus)] * (gpus > 1 and "clients" in working)

    def _with_result(self, result: str) -> list[str]:
        return [name for name, row in self._results.items() if row["result"] == result]

    def _say(self, text: str) -> None:
        if not self.json:
            print(text, flush=True)


def _attempt(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except Exception as error:  # whatever goes wrong is the finding
        return Finding("failed", f"{type(error).__name__}: {error}".splitlines()[0])


def _machine(device_type: str) -> dict[str, Any]:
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
