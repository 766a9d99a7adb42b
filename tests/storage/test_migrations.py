"""What release 0.1 offered still works. `released/record.py` made the files with that release."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from helpers import ROOT, summary
from released.record import CASES, FLAGS, digest
from safetensors.torch import load_file

import fedssl
from fedssl.cli import main

RELEASED = ROOT / "tests/released"
WEIGHTS = json.loads((RELEASED / "weights.json").read_text())


def same_weights(case):
    # Processors round differently, which three rounds grow to this much.
    return pytest.approx(WEIGHTS[case], abs=1e-4)


@pytest.fixture
def old_run():
    return shutil.copytree(RELEASED / "run", Path("old"))


def test_every_name_that_the_docs_showed_is_where_it_was():
    documented = {
        "callbacks": ["LinearProbe", "Measure", "Snapshot"],
        "evaluation": ["embed"],
        "federation.privacy": ["classical_gaussian_sigma", "exact_gaussian_sigma"],
        "federation.update_steps": ["UpdateStep"],
        "losses": ["nt_xent", "kernel_infonce", "spectral"],
        "losses.numerics": ["unit"],
        "testing": ["contract_test"],
        **{f"flower.{name}": ["app"] for name in ("node", "relay", "server")},
    }
    for module, names in documented.items():
        assert set(names) <= set(dir(import_module(f"fedssl.{module}")))


@pytest.mark.parametrize("case", CASES)
def test_the_same_seed_gives_the_same_weights(case):
    assert main(["train", *FLAGS, *CASES[case], "--method.user_vectors=learned", "--out=run"]) == 0
    assert digest("run") == same_weights(case)


def test_a_paused_run_resumes_to_the_weights_that_it_would_have_reached(old_run):
    assert digest(old_run) != same_weights("byol")
    assert main(["train", f"--resume={old_run}"]) == 0
    assert summary(old_run)["round"] == 3
    assert digest(old_run) == same_weights("byol")


def test_its_encoder_loads_whole(old_run):
    stored = load_file(old_run / "encoder.safetensors")
    torch.testing.assert_close(dict(fedssl.load_encoder(old_run).state_dict()), stored)


@pytest.mark.slow
def test_the_commands_open_its_folder(old_run, capsys):
    accuracy = summary(old_run)["probe/accuracy"]
    for command in ("compare", "evaluate"):
        assert main([command, str(old_run)]) == 0
        assert f"{100 * accuracy:.1f}" in capsys.readouterr().out
    assert main(["report", str(old_run)]) == 0
    assert "data:image/svg" in (old_run / "report.html").read_text("utf-8")
