"""Real offline W&B runs, read back from their files. Each needs a process of its own."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from helpers import ROOT, long, rows, wandb_items, wandb_records

from fedssl.cli import main
from fedssl.options.layers import read_arguments
from fedssl.run.parsing import parse
from fedssl.run.tracking import Tracking
from fedssl.storage import RunRecord

SWEEPS = sorted(ROOT.glob("configs/sweeps/*.yaml"))


def run_script(*flags, **environment):
    done = subprocess.run(
        [sys.executable, ROOT / "train.py", *flags],
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def read_back(file):
    found = SimpleNamespace(history=[], steps=[], config={}, axes={})
    for record in wandb_records(file):
        if record.HasField("history"):
            row = wandb_items(record.history.item)
            found.steps.append(row["_step"])
            found.history.append({k: v for k, v in row.items() if not k.startswith("_")})
        elif record.HasField("run"):
            found.run = record.run
            found.config |= wandb_items(record.run.config.update)
        elif record.HasField("config"):
            found.config |= wandb_items(record.config.update)
        elif record.HasField("metric"):
            found.axes[record.metric.glob_name or record.metric.name] = record.metric.step_metric
    return found


def agent_arguments(values):
    """What W&B's own agent makes of a run's parameters."""
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    return create_sweep_command_args({"args": {k: {"value": v} for k, v in values.items()}})["args"]


def test_without_a_login_one_offline_run_holds_every_round_across_a_resume(tiny, forks):
    flags = [flag for flag in tiny if "wandb" not in flag]
    assert "W&B is offline" in run_script(*flags, "--rounds=3", "--stop_after=1", "--out=run")
    run_script("--resume=run")
    first, second = map(read_back, sorted(Path("run/wandb").glob("offline-run-*/*.wandb")))
    history = first.history + second.history
    totals = [(row.pop("total/images"), row.pop("total/bytes")) for row in history]
    assert totals == [(c["total/images"], c["total/bytes"]) for c in RunRecord("run").costs]
    assert any(key.startswith("spectrum_table") for key in history[-1])
    assert [
        {k: v for k, v in row.items() if not re.search("histogram|spectrum_table", k)}
        for row in history
    ] == [{k: v for k, v in row.items() if not k.startswith("spectrum_")} for row in rows("run")]
    assert first.steps + second.steps == [0, 1, 2, 3]
    assert first.run.run_id == second.run.run_id
    assert (first.run.project, first.axes["*"]) == ("fedssl", "round")
    assert (
        second.config.items()
        >= parse(read_arguments(["--config=run/config.yaml"])).values().items()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "shown"),
    [("--seed=0", {"spectrum"}), ("--wandb.images=true", {"spectrum", "views", "holdings"})],
)
def test_pictures_of_the_users_own_data_go_only_on_request(train, monkeypatch, flag, shown):
    logged = {}

    @contextmanager
    def started(*arguments):
        run = {"id": "a", "step": 0, "offline": False, "disabled": False}
        yield SimpleNamespace(log=lambda row, **_: logged.update(row), finish=dict, **run)

    monkeypatch.setattr(Tracking, "started", started)
    monkeypatch.setattr("fedssl.reporting.pictures.embedding_map", lambda *_: None)
    monkeypatch.setattr("fedssl.reporting.curves.curves", lambda run, panels: None)
    run = train("--rounds=1", "--report=true", flag)
    sent = {name.removeprefix("report/") for name in logged if name.startswith("report/")}
    assert sent - {"neighbours"} == shown
    assert ("neighbours" in sent) == ("views" in shown)
    assert main(["report", "run", "--images=false"]) == 0
    whole, bare = (file.read_text() for file in (run / "report.html", *run.glob("*-images.html")))
    for section in ('id="views"', 'id="neighbours"'):
        assert (section in whole, section in bare) == (True, False)


def test_online_no_row_is_lost_where_the_server_is_ahead_of_a_resumed_run(train, monkeypatch):
    """As W&B behaves: a resumed run reports step 0, and drops what names a step behind its own."""
    history = []

    def log(row, step=None, commit=True):
        if step is None or step >= len(history):
            history.append(row["round"])

    @contextmanager
    def started(*arguments):
        run = {"id": "a", "step": 0, "offline": False, "disabled": False}
        yield SimpleNamespace(log=log, finish=lambda exit_code: None, **run)

    monkeypatch.setattr(Tracking, "started", started)
    train("--rounds=3", "--stop_after=1")
    history.append(2)  # from a process that was killed before it could save
    assert main(["train", "--resume=run"]) == 0
    assert history == [0, 1, 2, 2, 3]


def test_individual_temperatures_reach_wandb_as_a_histogram(tiny, forks):
    run_script(*tiny, "--wandb.mode=offline", "--method=ISogCLR", "--out=run")
    last = read_back(next(Path("run/wandb").glob("offline-run-*/*.wandb"))).history[-1]
    assert (last["round"], sum(last["temperature/histogram.values"])) == (2, 65)


def test_tags_axes_the_encoder_and_an_evaluation_reach_wandb(tiny, forks):
    more = ["--wandb.tags=a,b", "--wandb.x=bytes", "--wandb.artifact", "--wandb.group=g"]
    run_script(*tiny, "--wandb.mode=offline", *more, "--out=run")
    (file,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    found = read_back(file)
    assert (list(found.run.tags), found.run.job_type, found.axes["*"]) == (
        ["a", "b"],
        "train",
        "total/bytes",
    )
    (model,) = [r.artifact for r in wandb_records(file) if r.artifact.type == "model"]
    assert [entry.path for entry in model.manifest.contents] == ["encoder.safetensors"]
    command = [sys.executable, "-m", "fedssl", "evaluate", "run", "--labels=50%", "--shots=1"]
    logged_in = {
        "WANDB_MODE": "online",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "WANDB_API_KEY": "0" * 40,
    }
    subprocess.run(command, env=os.environ | logged_in, check=True, timeout=100)
    (other,) = map(read_back, set(Path("run/wandb").glob("offline-run-*/*.wandb")) - {file})
    assert (other.run.job_type, other.run.run_group, other.config["rounds"]) == ("evaluate", "g", 2)
    assert other.history[0]["50%/probe/accuracy"] == RunRecord("run").results["50%/probe/accuracy"]


def test_a_run_as_a_sweep_agent_starts_it(tiny, forks):
    values = {
        "method": "KernelInfoNCE",
        "method.gamma": 0.5,
        "lr": 1e-05,
        "centralized": False,
        "local_steps": None,
        "server.lr": 0.002,
    }
    Path("sweep.yaml").write_text(yaml.safe_dump({k: {"value": v} for k, v in values.items()}))
    run_script(
        "--config=configs/cifar10/quick.yaml",
        *(flag for flag in tiny if "wandb" not in flag),
        *agent_arguments(values),
        WANDB_MODE="offline",
        WANDB_RUN_ID="trial7",
        WANDB_SWEEP_ID="sweep1",
        WANDB_PROJECT="theirs",
        WANDB_SWEEP_PARAM_PATH="sweep.yaml",
    )
    (file,) = Path("runs").glob("*/wandb/offline-run-*/*.wandb")
    found = read_back(file)
    assert (found.run.run_id, found.run.sweep_id, found.run.project) == (
        "trial7",
        "sweep1",
        "theirs",
    )
    assert found.config.items() >= (values | {"partition": "LabelSkew"}).items()
    assert found.history[-1]["train/lr"] == pytest.approx(1e-5)
    assert "probe/val_accuracy" in found.history[-1]


@pytest.mark.slow
@pytest.mark.parametrize("path", [SWEEPS[0], *long(*SWEEPS[1:])], ids=lambda path: path.name)
def test_shipped_sweeps_run_at_both_ends_of_their_ranges_and_tune_on_validation(path, train):
    sweep = yaml.safe_load(path.read_text())
    fixed = [part for part in sweep["command"] if not part.startswith("$")]
    assert sweep["metric"]["name"] == "probe/val_accuracy"
    for end in (min, max):
        ranges = {
            k: v.get("values") or [v["min"], v["max"]] for k, v in sweep["parameters"].items()
        }
        run = train(
            *fixed, *agent_arguments({k: end(v) for k, v in ranges.items()}), out=end.__name__
        )
        assert sweep["metric"]["name"] in rows(run)[-1]


@pytest.mark.parametrize(
    ("flag", "variable", "logged_in", "expected"),
    [
        (None, "", True, "online"),
        (None, "", False, "offline"),
        (None, "disabled", True, "disabled"),
        ("offline", "online", True, "offline"),
    ],
)
def test_the_mode_comes_from_the_flag_the_variable_or_the_login(
    flag, variable, logged_in, expected, monkeypatch
):
    monkeypatch.setenv("WANDB_MODE", variable)
    monkeypatch.setattr("wandb.login", lambda prompt, verify: logged_in)
    assert Tracking(mode=flag).choose_mode() == expected
