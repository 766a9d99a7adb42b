"""What once gave a wrong result without a word."""

import csv
import io
import json
import os
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import torch
from helpers import SMALL, federation, identical, saved_weights, summary, write_classes
from safetensors import SafetensorError

import fedssl
from fedssl.cli import main
from fedssl.models import Encoder, save_encoder
from fedssl.run.building import configure
from fedssl.runtime.tables import as_csv
from fedssl.storage import RunFolder, RunRecord
from fedssl.storage.evaluations import read_evaluations
from fedssl.storage.ledger import Spent
from fedssl.storage.scores import Scores


def predictions(run, source):
    assert main(["predict", str(run), f"--data.source={source}"]) == 0
    return list(csv.DictReader(Path("predictions.csv").read_text("utf-8").splitlines()))


@pytest.mark.parametrize("fate", ["changed", "deleted"])
def test_a_run_holds_what_it_started_from(train, fate):
    save_encoder(Encoder("tiny_cnn", image_size=16), start := Path("start.safetensors"))
    flags = [f"--encoder={start}", "--adapter=LoRA", "--classifier.alone=true", "--rounds=3"]
    whole, run = train(*flags, out="whole"), train(*flags, "--stop_after=1")
    start.unlink()
    if fate == "changed":
        save_encoder(Encoder("tiny_cnn", image_size=16), start)
    assert main(["train", "--resume=run"]) == 0
    assert identical(saved_weights(run), saved_weights(whole))
    assert (run / "sites.csv").read_text() == (whole / "sites.csv").read_text()
    assert RunRecord(run).config["encoder"] == str(start.absolute())


def test_a_script_whose_start_has_changed_goes_on_with_the_runs_own(data):
    def fit(out, **options):
        method = fedssl.SimCLR(**SMALL | {"encoder": "start.safetensors"}, adapter=fedssl.LoRA())
        quiet = {"measures": [], "wandb": fedssl.Tracking(mode="disabled"), "report": False}
        fedssl.Run(federation(data, method), rounds=3, out=out, **quiet, **options).fit()

    save_encoder(Encoder("tiny_cnn", image_size=16), "start.safetensors")
    fit("whole")
    fit("run", stop_after=1)
    save_encoder(Encoder("tiny_cnn", image_size=16), "start.safetensors")
    fit("run", resume=True)
    assert identical(saved_weights("run"), saved_weights("whole"))


def test_an_earlier_classifier_does_not_pass_for_the_last(train, refused_command):
    run = train("--stop_after=1")
    assert main(["train", "--resume=run", "--classifier.enabled=false"]) == 0
    assert not [name for name in summary(run) if name.startswith("classifier/")]
    assert "holds no classifier" in refused_command("predict", run, "--data.source=.")
    assert fedssl.load_classifier(run / "round-1").classes


def test_an_export_leaves_no_other_models_classifier_beside_its_encoder(monkeypatch):
    monkeypatch.setattr("fedssl.models.portable.write_onnx", lambda encoder, path: 0.0)
    save_encoder(Encoder("tiny_cnn", image_size=16), "encoder.safetensors")
    Path("export").mkdir()
    Path("export/classifier.onnx").touch()
    assert main(["export", "encoder.safetensors"]) == 0
    assert not Path("export/classifier.onnx").exists()


def test_evaluate_keeps_every_result_and_its_rank_is_that_of_training(train):
    run = train("--rounds=1")
    for labels in (30, 12, 30):
        flags = [f"--probe.labels={labels}", "--shots=1", "--out=found.json"]
        assert main(["evaluate", "run", *flags]) == 0
        rank = json.loads(Path("found.json").read_text())["rank/effective"]
        assert rank == pytest.approx(summary(run)["rank/effective"], rel=1e-4)
    stored = json.loads((run / "evaluations.json").read_text())
    assert [each["settings"]["labels"] for each in list(stored.values())[1:]] == [12, 30]


@pytest.mark.parametrize("null", ["null", "None", "none"])
def test_no_spelling_of_null_asks_for_a_private_classifier(null):
    assert configure([{"classifier.epsilon": null}]).values() == configure([{}]).values()


def test_a_cell_with_a_carriage_return_stays_one_cell():
    text = as_csv([["a\r=1", "=1", -0.5]]).decode()
    assert list(csv.reader(io.StringIO(text, newline=""))) == [["a\r=1", "'=1", "-0.5"]]


@pytest.mark.parametrize("content", [b"[]", b"3", b"{", b"\xff"])
def test_a_damaged_json_file_of_a_run_is_named(content):
    folder = RunFolder(".")
    readers = {
        folder.choice: lambda _: folder.read_choice(),
        folder.ledger: Spent,
        folder.scores: Scores.read,
        folder.evaluations: read_evaluations,
    }
    folder.best.mkdir()
    for path, read in readers.items():
        path.write_bytes(content)
        with pytest.raises(fedssl.UsageError, match=f"{path.name} is damaged"):
            read(path)


def test_a_sweep_may_vary_a_flag_and_its_switch_and_is_told(train, capsys):
    train("--rounds=1", "--faulty=0", "--fault=noisy")
    assert "--fault does nothing with --faulty 0" in capsys.readouterr().out
    train("--rounds=1", "--centralized=true", "--compression=TopK", "--server.lr=1", out="pooled")
    assert "--compression does nothing with --centralized true." in capsys.readouterr().out


@pytest.mark.parametrize(("cohort", "state", "resets"), [(1, "reset", True), (2, "local", False)])
def test_clients_that_return_rarely_start_afresh(data, cohort, state, resets):
    made = federation(
        data, fedssl.BYOL(**SMALL), algorithm=fedssl.baselines.FedEMA(), clients_per_round=cohort
    )
    assert (made.method.target_state, made.algorithm.reset_absent) == (state, resets)
    own = fedssl.BYOL(**SMALL, target_state=None)
    assert federation(data, own, clients_per_round=cohort).method.target_state == "local"


def test_a_full_disk_under_a_clients_state_is_one_line(train, monkeypatch, capsys):
    def full(*arguments):
        raise SafetensorError("Error while serializing: I/O error: No space left (os error 28)")

    monkeypatch.setattr("fedssl.site.client_states.save_file", full)
    train("--method=BYOL", status=1)
    (line,) = capsys.readouterr().err.splitlines()
    assert "make room on the disk" in line


def test_foreign_names_survive_any_console_and_stay_apart_in_a_table(train, monkeypatch):
    source = write_classes(Path("set"), classes=2, per_class=10)
    (source / "class0").rename(source / "肿瘤")
    for number, name in enumerate([b"caf\xe9.png", b"caf\xe8.png"]):
        (source / f"class1/{number}.png").rename(source / "class1" / os.fsdecode(name))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    run = train("--data.source=set", "--rounds=1")
    assert len({row["file"] for row in predictions(run, "set")}) == 20


def test_an_encoder_without_a_range_reads_deep_files_as_training_would(train):
    run, values = train("--rounds=1"), np.random.default_rng(0).integers(0, 256, (16, 16))
    values[0, :2] = 0, 255
    for folder, pixels in {"flat": values.astype("u1"), "deep": (16 * values).astype("u2")}.items():
        Path(folder).mkdir()
        Path(folder, "a.png").write_bytes(imagecodecs.png_encode(pixels))
    flat, deep = (float(predictions(run, folder)[0]["confidence"]) for folder in ("flat", "deep"))
    assert deep == pytest.approx(flat, abs=2e-3)
    dark = fedssl.load_classifier(run)(
        torch.from_numpy(values / 16 / 255).float().expand(1, 3, -1, -1)
    )
    assert abs(dark.softmax(1).max() - flat) > 5e-3
