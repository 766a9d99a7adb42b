import shutil
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, identical, saved_weights, summary, write_sweep

from fedssl.cli import main
from fedssl.errors import UsageError
from fedssl.storage import RunRecord
from fedssl.sweeps.search import Search
from fedssl.sweeps.sweep_file import SweepFile
from fedssl.sweeps.training import plan_in_folders


@pytest.fixture
def sweep(tiny, capsys, sweeps_in_process):
    """Trains in this process. Returns the names of the folders that it started a run in."""

    def run(*flags, **parameters):
        sweeps_in_process.clear()
        write_sweep("grid", **{name: {"values": values} for name, values in parameters.items()})
        capsys.readouterr()
        assert main(["sweep", "sweep.yaml", "--out=s", *tiny, "--rounds=1", *flags]) == 0
        return list(sweeps_in_process)

    return run


def test_a_sweep_skips_what_is_done_and_resumes_what_is_not(tiny, train, capsys, forks):
    write_sweep("grid", lr={"values": [0.1, 0.2]})
    done, paused = train(out="s/000"), train("--lr=0.2", "--stop_after=1", out="s/001")
    written = (done / "last.ckpt").stat().st_mtime_ns
    assert main(["sweep", "sweep.yaml", "--out=s", *tiny]) == 0
    assert (done / "last.ckpt").stat().st_mtime_ns == written
    assert identical(saved_weights(paused), saved_weights(train("--lr=0.2")))
    assert "The best run by probe/val_accuracy" in capsys.readouterr().out


@pytest.mark.slow
def test_a_sweep_that_grows_or_is_reordered_trains_only_what_is_new(sweep, image_folder, capsys):
    assert sweep(lr=[0.1, 0.2], seed=[0]) == ["000", "001"]
    assert sweep(seed=[1, 0], lr=[0.2, "1e-1"]) == ["002", "003"]
    settings = [
        [RunRecord(run).config[f] for f in ("lr", "seed")] for run in sorted(Path("s").glob("0*"))
    ]
    assert settings == [[0.1, 0], [0.2, 0], [0.2, 1], [0.1, 1]]
    assert sweep("--eval_every=7", lr=[0.2, 0.2]) == []
    assert "3 runs in s have other settings" in capsys.readouterr().out
    shutil.copytree(image_folder, "copy")
    assert sweep("--data.source=copy", lr=[0.1]) == ["004"]


@pytest.mark.slow
def test_swept_options_tell_runs_apart_even_if_a_resume_may_change_or_settle_them(sweep):
    assert sweep(clients_per_round=[3]) == ["000"]
    assert sweep(clients_per_round=[None, 3]) == ["001"]
    assert sweep(clients_per_round=[None, 3], precision=["auto"]) == []
    assert sweep(clients_per_round=[3], precision=[32, "bf16"]) == ["002"]


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "new"), [("sgd", []), ("lars", ["001"])])
def test_a_folder_of_the_first_format_counts_unless_it_behaved_otherwise(
    optimizer, new, sweep, train
):
    config = train("--rounds=1", f"--optimizer={optimizer}", out="s/000") / "config.yaml"
    stored = yaml.safe_load(config.read_text())
    del stored["method"]["user_vectors"], stored["method"]["lars_trust"], stored["format_version"]
    stored["method"]["whole_patches"] = False  # as after a resume
    config.write_text(yaml.safe_dump(stored))
    assert sweep(optimizer=[optimizer]) == new


def test_a_run_that_a_callback_stopped_is_finished(sweep, train):
    stop = ["--callbacks=EarlyStopping", "--callbacks.monitor=train/lr", "--callbacks.patience=1"]
    assert summary(train("--rounds=5", *stop, out="s/000"))["round"] < 5
    assert sweep("--rounds=5", *stop, seed=[0]) == []


def test_runs_in_given_folders_are_refused_if_those_hold_others(tiny, train):
    with pytest.raises(UsageError, match=r"holds a run with --data\.limit 20, not None"):
        plan_in_folders({train("--data.limit=20"): tiny})


@pytest.mark.parametrize(
    ("method", "parameters", "words"),
    [
        ("annealing", {"lr": {"value": 1}}, "use grid, random or bayes"),
        ("random", {"lr": {"min": 2.0, "max": 1.0}}, "has no values"),
        ("random", {"lr": {"value": 1}}, "--count"),
        ("grid", {"lr": {"min": 0.1, "max": 1.0}}, "continuous"),
        ("grid", {"lr": {"values": [1, -1]}}, "--lr"),
        ("grid", {"batch_size": {"values": [8, 1]}}, "--batch_size"),
        ("grid", {"data.val_fraction": {"values": [0.1, 2]}}, "--data.val_fraction"),
        ("grid", {"lrr": {"value": 1}}, "did you mean --lr"),
        ("grid", {"seed": {"min": 0, "max": 10**12}}, "10,000 runs"),
    ],
)
def test_a_bad_sweep_is_refused_before_its_first_run(method, parameters, words, refused_command):
    assert words in refused_command("sweep", write_sweep(method, **parameters))
    assert not Path("runs").exists()


def test_the_shipped_sweeps_expand():
    for path in ROOT.glob("configs/sweeps/*.yaml"):
        sweep = SweepFile(path)
        assert "val_" in sweep.metric
        for plan in Search(sweep, [], Path("s"), None, 0).plans_to_check():
            assert plan.values["data.val_fraction"] > 0


@pytest.mark.parametrize(
    "flags",
    [
        "--method.user_verification=1",
        "--centralized",
        "--image_budget=40 --participation=1",
        "--data.range=0,200",
        "--data.image_size=16x8",
        "--data.image_size=[8,8]",
    ],
)
def test_a_finished_run_is_found_whatever_it_settled_by_itself(sweep, flags):
    assert [sweep(*flags.split(), seed=[0]) for _ in range(2)] == [["000"], []]
