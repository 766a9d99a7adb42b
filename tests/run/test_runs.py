"""Whole runs from the command line, and what they leave in the run folder."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import METHODS, ROOT, identical, long, rows, saved_weights, summary
from safetensors.torch import load_file

import fedssl
from fedssl.cli import main
from fedssl.storage import MetricsTable, RunFolder

MINE = """
import fedssl, torch
from lightning.pytorch import Callback

class Mine(fedssl.SimCLR):
    def __init__(self, margin: float = 0.1, power=2, **kwargs):
        super().__init__(**kwargs)
        self.margin, self.power = margin, power
        self.offset = torch.nn.Parameter(torch.randn(()))

    def objective(self, z1, z2):
        self.log("mine/margin", self.margin)
        gap = (z1 - z2 + self.offset).pow(self.power).mean()
        return super().objective(z1, z2) + self.margin * gap

class Closed(fedssl.SimCLR):
    def __init__(self):
        super().__init__()

class Colder(fedssl.SimCLR):
    def __init__(self, cap: float = float("inf"), **kwargs):
        kwargs.setdefault("temperature", 0.07)
        super().__init__(**kwargs)

class OwnEncoder(fedssl.SimCLR):
    def __init__(self):
        super().__init__(encoder="small_cnn", hidden_dim=8)

    def build(self, spec):
        super().build(spec)
        self.encoder = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 512))

    def objective(self, z1, z2):
        self.track("mine/constant", 0.5)
        return super().objective(z1, z2)

class Unsafe(Callback):
    def state_dict(self):
        return {"best": __import__("numpy").float64(1)}

class Poisoned(fedssl.SimCLR):
    def loss(self, batch):
        return super().loss(batch) * (float("nan") if self.progress.done == 2 else 1)

class Even(Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch % 2:
            module.log("=even", float(trainer.current_epoch + 1))
"""


@pytest.fixture
def mine(monkeypatch):
    Path("mine.py").write_text(MINE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "mine", raising=False)


def test_the_run_folder_keeps_its_contract(train, data, capsys):
    run = train("--rounds=3", "--eval_every=2", "--seed=5")
    table, facts = rows(run), summary(run)
    assert [row["round"] for row in table] == [0, 1, 2, 3]
    for name in [
        "probe/accuracy",
        "probe/val_accuracy",
        "knn/accuracy",
        "rank/effective",
        "rank/projection",
    ]:
        assert [name in row for row in table] == [True, False, True, True]
    for name in ["train/loss", "time/round_s"]:
        assert [name in row for row in table] == [False, True, True, True]
    assert facts.items() >= table[-1].items()
    assert facts["seeds"] == {"run": 5, "partition": 5, "data": 0}
    assert facts["format_version"] == 5
    assert facts["versions"]["fedssl"] == fedssl.__version__

    weights = saved_weights(run)
    for name, tensor in fedssl.load_encoder(run).state_dict().items():
        assert torch.equal(tensor, weights[f"method.encoder.{name}"])
    printed = capsys.readouterr()
    assert "round 1/3" in printed.out
    assert re.findall(r"round (\d): ", printed.out) == ["0", "2", "3"]
    assert printed.out.endswith("Run folder: run\n")
    assert printed.err == ""


def test_the_stored_config_repeats_the_run(train):
    first = train(
        "--method=KernelInfoNCE", "--partition=JointShift", "--server=FedYogi", "--lr=1e-2"
    )
    assert not {"out", "resume"} & yaml.safe_load((first / "config.yaml").read_text()).keys()
    assert main(["train", "--config=run/config.yaml"]) == 0
    (second,) = Path("runs").iterdir()
    assert identical(saved_weights(second), saved_weights(first))
    assert rows(second, timed=False) == rows(first, timed=False)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [*METHODS[:2], *long(*METHODS[2:])])
def test_centralized_runs_start_alike_and_see_as_many_images(train, cls, capsys):
    flags = [f"--method={cls.__name__}", "--method.user_verification=1", "--local_steps=3"]
    flags += ["--method.user_vectors=learned"]
    federated, pooled = rows(train(*flags)), rows(train(*flags, "--centralized", out="pooled"))
    assert "nothing with --centralized true" in capsys.readouterr().out
    assert pooled[0]["rank/effective"] == federated[0]["rank/effective"]
    assert [row["train/images"] for row in pooled[1:]] == [48, 48]
    assert [row["train/images"] for row in federated[1:]] == [48, 48]
    assert pooled[2]["train/loss"] == pooled[2]["train/objective"]
    assert federated[2]["train/loss"] > federated[2]["train/objective"]
    assert pooled[2]["time/round_s"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--partition.clients=100",
        "--clients_per_round=50",
        "--partition=Shards --partition.clients=1000",
        "--partition=CovariateShift --partition.clients=1000",
        "--algorithm=FedU",
    ],
)
def test_no_setting_of_the_clients_stops_a_centralized_run(train, flags):
    run = train("--centralized", "--stop_after=1", *flags.split())
    assert main(["train", "--resume=run"]) == 0
    assert summary(run)["round"] == 2


@pytest.mark.parametrize(
    ("monitor", "meant"), [("probe/val_acc", "probe/val_accuracy"), ("train/los", "train/loss")]
)
def test_a_misspelt_monitor_gets_one_line(tiny, capsys, monitor, meant):
    flags = ["--callbacks+=EarlyStopping", f"--callbacks.monitor={monitor}"]
    assert main(["train", *tiny, *flags]) == 2
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert f"did you mean {meant}?" in line
    assert "round" not in printed.out


def test_the_top_level_callbacks_are_all_of_the_packages():
    offered = runpy.run_path(ROOT / "callbacks/__init__.py")
    assert len(fedssl.callbacks.__all__) >= 10
    assert set(fedssl.callbacks.__all__) <= offered.keys()


def test_the_demo_recipe_applies_to_the_demo_alone(train):
    def temperature(run):
        return rows(run)[0]["temperature/mean"]

    assert temperature(train("--data.source=demo", "--data.limit=40", out="demo")) == 0.2
    assert temperature(train()) == 0.5


def test_a_users_subclass_needs_no_registration(train, mine):
    flags = [
        "--method=mine.Mine",
        "--method.margin=0.25",
        "--method.power=4",
        "--method.temperature=0.3",
    ]
    run = train(*flags)
    assert (summary(run)["mine/margin"], summary(run)["temperature/mean"]) == (0.25, 0.3)
    assert main(["train", "--config=run/config.yaml", "--out=again"]) == 0
    assert identical(saved_weights("again"), saved_weights(run))


def test_a_subclass_that_hides_the_shared_arguments_is_told_so(mine, refused):
    assert "**kwargs" in refused("--method=mine.Closed")


def test_what_a_subclass_passes_up_is_stored_and_resumed(train, mine):
    run = train("--method=mine.Colder", "--stop_after=1")
    assert yaml.safe_load((run / "config.yaml").read_text())["method"]["temperature"] == 0.07
    assert main(["train", "--resume=run"]) == 0
    assert [row["temperature/mean"] for row in rows(run)] == [0.07] * 3


@pytest.mark.slow
def test_a_method_may_bring_its_own_encoder(image_folder, mine):
    flags = ["--method=mine.OwnEncoder", f"--data.source={image_folder}", "--partition.clients=2"]
    assert main(["train", *flags, "--rounds=1", "--wandb.mode=disabled", "--out=run"]) == 0
    assert summary("run")["mine/constant"] == 0.5
    assert "with its own encoder" in Path("run/report.html").read_text("utf-8")
    assert load_file("run/encoder.safetensors").keys() == {"1.weight", "1.bias"}
    with pytest.raises(fedssl.UsageError, match="give --encoder my_module"):
        fedssl.load_encoder("run")
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 512))
    figures = fedssl.evaluate("run", encoder=module, shots=[])
    assert figures["probe/accuracy"] == pytest.approx(summary("run")["probe/accuracy"])


def test_state_that_could_not_be_resumed_is_refused_before_training(tiny, mine, refused):
    assert "numpy" in refused(*tiny, "--callbacks+=mine.Unsafe", "--out=run")
    assert not Path("run/metrics.csv").exists()


def test_an_early_stop_is_evaluated_and_a_pause_says_that_it_was_not(train, capsys):
    stopper = ["--callbacks+=EarlyStopping", "--callbacks.monitor=round", "--callbacks.patience=2"]
    last = rows(train("--rounds=9", *stopper, "--callbacks+=TQDMProgressBar"))[-1]
    assert (last["round"], "probe/accuracy" in last) == (3, True)
    assert "last evaluation" not in capsys.readouterr().out
    train("--stop_after=1", out="paused")
    assert "last evaluation was at round 0" in capsys.readouterr().out


def test_the_first_command_can_be_repeated_with_resume(train):
    flags = ["--callbacks+=ModelCheckpoint", "--callbacks.save_top_k=-1"]
    train(*flags, "--stop_after=1")
    assert summary(train(*flags, "--resume=run"))["round"] == 2


@pytest.mark.slow
def test_users_and_stock_callbacks_join_in(train, mine, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    run = train(
        "--rounds=9",
        "--eval_every=2",
        *("--callbacks+", "mine.Even", "--callbacks+=callbacks.sparsity.Sparsity"),
        *(
            "--callbacks+",
            "EarlyStopping",
            "--callbacks.monitor",
            "round",
            "--callbacks.patience=3",
        ),
        "--callbacks+={'class_path': 'ModelCheckpoint', 'init_args': {'monitor': None}}",
    )
    assert [row.get("'=even") for row in rows(run)] == [None, None, 2, None, 4]
    assert ["features/sparsity" in row for row in rows(run)] == [True, False, True, False, True]
    assert list(run.glob("checkpoints/*.ckpt"))
    assert main(["train", "--config=run/config.yaml", "--out=again"]) == 0
    assert rows("again", timed=False) == rows(run, timed=False)


def test_a_finished_run_is_never_overwritten(train, tiny, refused):
    run = train()
    before = {path: path.read_bytes() for path in run.iterdir() if path.is_file()}
    assert "--resume run" in refused(*tiny, "--out=run")
    assert main(["train", "--resume=run"]) == 0
    assert {path: path.read_bytes() for path in before} == before


def test_two_processes_cannot_train_in_one_folder(train, refused):
    with RunFolder(train("--stop_after=1")).claimed():
        assert "another process" in refused("--resume=run")


def test_an_unwritable_folder_is_refused(tiny, refused):
    Path("file").touch()
    assert "--out" in refused(*tiny, "--out=file/run")


@pytest.mark.parametrize(
    ("flags", "words"), [([], "round 3: client"), (["--centralized"], "round 3")]
)
def test_divergence_is_named_and_the_last_good_state_is_kept(train, mine, capsys, flags, words):
    run = train("--method=mine.Poisoned", "--rounds=5", *flags, status=1)
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert all(tensor.isfinite().all() for tensor in saved_weights(run).values())
    assert [row["round"] for row in rows(run)] == [0, 1, 2]


def test_the_metrics_table_survives_new_columns_and_a_torn_row(tmp_path):
    table = MetricsTable(tmp_path / "metrics.csv")
    written = [{"round": 0, "b": 1.0}, {"round": 1, "=a,b": 2.0}, {"round": 2, "b": 3.0}]
    for row in written:
        table.append(row)
    with table.path.open("a") as file:
        file.write("3,0.1")
    reopened = MetricsTable(table.path)
    assert reopened.read() == written
    reopened.cut_back(1)
    assert (reopened.read(), reopened.latest) == (written[:2], {"round": 1, "b": 1, "=a,b": 2})
