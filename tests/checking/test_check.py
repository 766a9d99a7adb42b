import json

import pytest
import torch

import fedssl
from fedssl.checking import timing
from fedssl.cli import main
from fedssl.site.client_states import ClientStates

pytestmark = pytest.mark.slow


def check(capsys, only):
    status = main(["check", "--accelerator=cpu", f"--only={only}", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] == (status == 0)
    return status, {name: row["result"] for name, row in report["checks"].items()}, report


def test_the_cpu_passes(capsys, forks, monkeypatch):
    monkeypatch.setattr(timing, "_STEPS", 1)  # bf16 is emulated here, and slow
    monkeypatch.setattr(timing, "_ROUNDS", 2)
    working = ["device", "bf16", "resume", "clients", "batch", "speed"]
    status, results, report = check(capsys, ",".join([*working, "graphs"]))
    assert (status, results) == (0, dict.fromkeys(working, "ok") | {"graphs": "absent"})
    assert report["flags"][:3] == ["--accelerator", "cpu", "--precision"]
    assert report["machine"]["torch"] == torch.__version__
    assert list(report["seconds"]) == ["32", "bf16"]


def test_a_resume_that_forgets_the_clients_fails(capsys, monkeypatch):
    monkeypatch.setattr(ClientStates, "load_state_dict", lambda *_: None)
    assert check(capsys, "resume")[:2] == (1, {"resume": "failed"})


def test_a_precision_that_computes_wrongly_fails(capsys, monkeypatch):
    loss = fedssl.BYOL.loss
    wrong = lambda self, batch: loss(self, batch) * (1 + torch.is_autocast_enabled("cpu") / 4)  # noqa: E731
    monkeypatch.setattr(fedssl.BYOL, "loss", wrong)
    status, results, report = check(capsys, "bf16")
    assert (status, results, report["flags"][2:]) == (1, {"bf16": "failed"}, ["--precision", "32"])


def test_a_broken_compiler_is_named_in_the_table_with_the_flag_to_use(capsys, monkeypatch):
    def fail(batch):
        raise OSError("the compiler is broken")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: fail)
    monkeypatch.setattr("shutil.which", lambda name: name)
    assert main(["check", "--accelerator=cpu", "--only=compile"]) == 1
    table = capsys.readouterr().out
    assert "compile  failed  compiled against eager: OSError: the compiler is broken" in table
    assert table.endswith("Failed: compile. Use: --accelerator cpu --compile false\n")


def test_an_unknown_check_is_refused(refused_command):
    assert "--only must be one of device, bf16" in refused_command("check", "--only=devise")
