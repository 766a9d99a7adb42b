import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import long, rows, summary, write_sweep
from scipy import stats

from fedssl.cli import main
from fedssl.errors import UsageError
from fedssl.storage import RunFolder, RunRecord
from fedssl.sweeps import search
from fedssl.sweeps.jobs import Job, is_finished
from fedssl.sweeps.parameters import Choice, Number
from fedssl.sweeps.planned_runs import PlannedRun
from fedssl.sweeps.sweep_file import SweepFile
from fedssl.sweeps.training import launcher_for

OPEN = ["data.image_size", "data.range", "data.alpha"]
RATE = {"distribution": "log_uniform_values", "min": "1e-4", "max": 1}


def begun(file, count, root="s", seed=0, flags=()):
    found = search.Search(SweepFile(file), flags, Path(root), count, seed)
    found.begin(found.plans_to_check())
    return found


def rates(found):
    return [plan.values["lr"] for plan in found.runs.values()]


def test_a_grid_is_the_product_of_its_axes():
    server = {"parameters": {"lr": {"values": [1, 2]}}}
    file = write_sweep("grid", server=server, seed={"min": 0, "max": 1}, lr={"value": 3})
    expected = [{"server.lr": lr, "seed": seed, "lr": 3} for lr in (1, 2) for seed in (0, 1)]
    assert SweepFile(file).grid(100) == expected
    assert Number({"distribution": "q_uniform", "min": 0.1, "max": 0.3, "q": 0.1}).grid() == [
        0.1,
        0.2,
        0.3,
    ]


@pytest.mark.parametrize(
    ("spec", "draw"),
    [
        ({"min": 1.0, "max": 3.0}, lambda rng: rng.uniform(1, 3)),
        ({"min": 1, "max": 3}, lambda rng: rng.integers(1, 4)),
        (RATE, lambda rng: 10 ** rng.uniform(-4, 0)),
        ({"distribution": "log_uniform", "min": -2, "max": 0}, lambda r: np.exp(r.uniform(-2, 0))),
        (
            {"distribution": "inv_log_uniform", "min": 1, "max": 2},
            lambda r: np.exp(-r.uniform(1, 2)),
        ),
        ({"distribution": "normal", "mu": 2, "sigma": 3}, lambda rng: rng.normal(2, 3)),
        (
            {"distribution": "q_log_normal", "mu": 2, "q": 4},
            lambda r: 4 * round(r.lognormal(2) / 4),
        ),
        ({"values": [1, 5], "probabilities": [0.9, 0.1]}, lambda r: r.choice([1, 5], p=[0.9, 0.1])),
    ],
)
def test_a_parameter_follows_its_distribution_and_finds_its_values_again(spec, draw):
    parameter, rng = (Choice if "values" in spec else Number)(spec), np.random.default_rng(0)
    values = [parameter.value_at(point) for point in rng.random(500)]
    assert stats.ks_2samp(values, [draw(rng) for _ in range(500)]).pvalue > 0.01
    again = [parameter.value_at(parameter.point_of(value)) for value in values[:20]]
    assert again == pytest.approx(values[:20])
    assert parameter.point_of("other") is None


def test_random_draws_are_the_same_whatever_the_count_and_do_not_repeat(capsys):
    file = write_sweep("random", lr=RATE)
    first, whole = rates(begun(file, 3)), rates(begun(file, 40, "whole"))
    assert stats.kstest(np.log10(whole), stats.uniform(-4, 4).cdf).pvalue > 0.01
    assert first == whole[:3] != rates(begun(file, 3, seed=1))
    assert rates(begun(file, 5)) == whole[:5]
    assert sorted(rates(begun(write_sweep("random", lr={"values": [1, 2]}), 5, "t"))) == [1, 2]
    assert "no other settings after 2 runs" in capsys.readouterr().out


def test_bayes_comes_nearer_to_the_best_than_random_draws(monkeypatch):
    def miss(rate):
        return abs(math.log10(rate) + 3)

    def record(folder):
        return type(
            "Run", (), {"summary": {"probe/val_accuracy": -miss(found.runs[folder].values["lr"])}}
        )

    monkeypatch.setattr(search, "is_finished", lambda folder: True)
    monkeypatch.setattr(search, "RunRecord", record)
    found = begun(write_sweep("bayes", lr=RATE), 30)
    assert not found.runs
    while found.add_run():
        pass
    assert len(found.runs) == 30
    assert np.median(list(map(miss, rates(found)[15:]))) < 0.4  # at random it is 1


def test_two_workers_share_the_count_and_never_a_folder():
    file = write_sweep("bayes", lr=RATE)
    one, other = begun(file, 3), begun(file, 3, flags=["--eval_every=7"])
    assert [each.add_run() for each in (one, other, one, other)] == [True, True, True, False]
    assert [*one.runs] == [*other.runs] == [Path("s", name) for name in ("000", "001", "002")]
    assert len(set(rates(one))) == 3
    assert rates(one) == rates(other)


@pytest.mark.parametrize("method", ["random", "bayes"])
def test_stored_runs_count_if_a_draw_could_have_given_them(method, train, tiny, sweeps_in_process):
    for name, flags in enumerate(["--lr=0.0123", "--lr=2", "--lr=0.01 --batch_size=4"]):
        run = train("--rounds=1", *flags.split(), out=f"s/00{name}")
        (run / ".left_open.json").write_text(json.dumps({"format_version": 1, "flags": OPEN}))
    file = write_sweep(
        method,
        lr=RATE,
        optimizer={"values": ["SGD", "adam"]},
        algorithm={"values": ["average", "FedProx"]},
    )
    assert main(["sweep", str(file), "--out=s", "--count=2", *tiny, "--rounds=1"]) == 0
    assert sweeps_in_process == ["003"]


def test_two_processes_fill_one_sweep_and_train_each_run_once(tiny, forks):
    file = write_sweep("grid", seed={"values": [0, 1, 2]})
    command = [sys.executable, "-m", "fedssl", "sweep", file, "--out=s", *tiny]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    said = [worker.communicate(timeout=200)[0] for worker in workers]
    assert all("3 of 3 runs are in s" in words for words in said)
    assert "".join(said).count(": done") == 3
    assert [RunRecord(run).config["seed"] for run in sorted(Path("s").glob("0*"))] == [0, 1, 2]


@pytest.mark.parametrize(
    ("rule", "last"),
    [
        ({"min_iter": 2}, [5, 5, 2, 5]),
        *long(({"max_iter": 8, "s": 1}, [5, 5, 4, 5]), ({"min_iter": 5}, [5] * 4)),
    ],
)
def test_early_termination_stops_the_runs_that_are_behind(
    rule, last, tiny, sweeps_in_process, capsys
):
    Path("scored.py").write_text(
        "from fedssl.callbacks import Measure\n"
        "class Score(Measure):\n"
        "    def measure(self, snapshot):\n"
        "        return {'score': snapshot.round * snapshot.method.lr}\n"
    )
    more = {"metric": {"name": "score", "goal": "maximize"}}
    more["early_terminate"] = {"type": "hyperband", "eta": 2, **rule}
    file = write_sweep("grid", more, lr={"values": [0.02, 0.03, 0.01, 0.04]})
    flags = [*tiny, "--rounds=5", "--callbacks=scored.Score", "--callbacks.every=1"]
    for _ in range(2):
        assert main(["sweep", str(file), "--out=s", *flags]) == 0
    assert sweeps_in_process == ["000", "001", "002", "003"]
    assert [summary(f"s/{name}")["round"] for name in sweeps_in_process] == last
    assert ("fell behind" in summary("s/002").get("stopped_by", "")) == (last[2] < 5)
    assert "probe/accuracy" in rows("s/002")[-1]
    table = capsys.readouterr().out.partition("Stopped early  ")[2]
    assert bool(re.search(rf"--lr 0.01 +{last[2]} +0.0{last[2]}", table)) == (last[2] < 5)
    assert RunFolder("s/002").encoder.exists()


@pytest.mark.parametrize(
    ("visible", "flag", "jobs", "expected"),
    [
        ("", "--seed=0", 3, ["0", "1", "2"]),
        ("7,5,GPU-a,2", "--devices=2", 3, ["7,5", "GPU-a,2", "7,5"]),
        ("", "--devices=auto", 2, [None, None]),
    ],
)
def test_each_job_has_its_own_gpus(visible, flag, jobs, expected, monkeypatch):
    plans = [PlannedRun([flag])]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    shares = launcher_for(plans, jobs, Path("s"), None).variables
    assert [share.get("CUDA_VISIBLE_DEVICES") for share in shares] == expected


def test_other_draws_take_over_a_run_with_the_same_settings():
    file = write_sweep("random", lr={"values": [0.1, 0.2]})
    assert begun(file, 2).runs.keys() == begun(file, 2, seed=1).runs.keys()


def test_a_value_that_never_works_is_refused_whatever_the_count(refused_command):
    names = {"values": ["Average", "Median", "FedProx", "TrimmedMean", "FedProks"]}
    assert "FedProks" in refused_command(
        "sweep", write_sweep("random", algorithm=names), "--count=1"
    )


def test_draws_that_cannot_run_are_left_out(capsys):
    found = begun(write_sweep("random", lr={"min": -1.0, "max": 1.0}, seed={"min": 1, "max": 1}), 6)
    assert (len(found.runs), min(rates(found)) > 0) == (6, True)
    assert capsys.readouterr().out.count("--lr must be") == 1


def test_runs_are_peers_only_while_their_shared_config_is_the_same():
    def sweep(text, *flags):
        Path("base.yaml").write_text(text)
        file = SweepFile(write_sweep("grid", method={"values": ["SimCLR", "BYOL"]}))
        plans = search.Search(
            file, ["--config=base.yaml", *flags], Path("s"), None, 0
        ).plans_to_check()
        (shared,) = {plan.origin.sweep for plan in plans}
        return shared

    assert sweep("lr: 1") == sweep("lr: 1", "--accelerator=cpu")
    assert len({sweep("lr: 1"), sweep("lr: 2"), sweep("lr: 1", "--eval_every=3")}) == 3


@pytest.mark.parametrize("more", [{}, {"early_terminate": {"type": "hyperband", "min_iter": 1}}])
def test_a_misspelt_metric_is_refused_before_any_run(more, tiny, refused_command):
    file = write_sweep("bayes", more | {"metric": {"name": "probe/val_acuracy"}}, lr=RATE)
    assert "mean probe/val_accuracy?" in refused_command(
        "sweep", file, "--out=s", "--count=2", *tiny
    )
    assert not Path("s").exists()


def test_a_metric_that_the_runs_lack_costs_one_run_at_most(
    tiny, sweeps_in_process, refused_command
):
    file = write_sweep("bayes", {"metric": {"name": "classifier/val_iou"}}, lr=RATE)
    line = refused_command("sweep", file, "--out=s", "--count=2", *tiny, "--rounds=1")
    assert "has no classifier/val_iou" in line
    assert sum(map(is_finished, Path("s").glob("0*"))) == 1


def test_a_run_that_outlived_its_worker_is_not_taken():
    with RunFolder("s/000").claimed():
        assert not Job(Path("s/000"), []).is_free()
    assert Job(Path("s/000"), []).is_free()


@pytest.mark.parametrize(
    "program",
    [["${env}", "${program}", "${args}"], ["env", "A=1", "python", "-m", "fedssl"], ["./run.sh"]],
)
def test_a_commands_words_become_flags_with_its_variables_expanded(program, monkeypatch):
    words = ["batch_size=8", "--data.source", "${envvar:DATA}/x", "--wandb.name", "a=b", "${args}"]
    file = write_sweep("grid", {"command": program + words}, lr={"value": 1})
    monkeypatch.delenv("DATA", raising=False)
    with pytest.raises(UsageError, match="export DATA"):
        SweepFile(file)
    monkeypatch.setenv("DATA", "/d")
    assert SweepFile(file).fixed == ["--batch_size=8", "--data.source", "/d/x", *words[3:5]]


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [("log_uniform", "1e-5", "1e-2"), ("log_uniform", 0.001, 10), ("q_log_uniform", 16, 256)],
)
def test_values_in_place_of_exponents_are_refused(kind, low, high, refused_command):
    file = write_sweep("random", lr={"distribution": kind, "min": low, "max": high})
    assert f"use {kind}_values" in refused_command("sweep", file, "--count=1")


@pytest.mark.parametrize("method", ["grid", *long("bayes")])
def test_a_sweep_starts_no_run_once_one_has_met_its_target(method, tiny, sweeps_in_process, capsys):
    goal = {"metric": {"name": "server/lr", "goal": "maximize", "target": 0.015}}
    file = write_sweep(method, goal, **{"server.lr": {"values": [0.01, 0.02, 0.03]}})
    for _ in range(2):
        assert main(["sweep", str(file), "--out=s", "--count=3", *tiny, "--rounds=1"]) == 0
    *before, last = (summary(f"s/{name}")["server/lr"] for name in sweeps_in_process)
    assert all(rate < 0.015 < last for rate in [0, *before])
    assert "met the target" in capsys.readouterr().out


def test_the_target_is_held_against_each_summary_only_once(train, tiny, monkeypatch):
    goal = {"metric": {"name": "server/lr", "goal": "maximize", "target": 0.015}}
    file = write_sweep("grid", goal, **{"server.lr": {"values": [0.01, 0.02]}})
    found, read = begun(file, 2, flags=tiny), []
    monkeypatch.setattr(search, "RunRecord", lambda run: read.append(run.name) or RunRecord(run))
    train("--server.lr=0.01", out="s/000")
    train("--server.lr=0.02", "--stop_after=1", out="s/001")
    assert [found.has_met_target() for _ in range(5)] == [False] * 5
    assert main(["train", "--resume=s/001"]) == 0
    assert [found.has_met_target() for _ in range(5)] == [True] * 5
    assert read == ["000", "001", "001"]
