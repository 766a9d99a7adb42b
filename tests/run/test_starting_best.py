"""The labels choose among the candidates, and between the frozen and the adapted encoder."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from helpers import identical, rows, state, summary, write_classes
from lightning.pytorch import Callback, Trainer

import fedssl
from fedssl.cli import main
from fedssl.options.layers import read_arguments
from fedssl.run import building, candidates, frozen, refitting
from fedssl.run.building import configure
from fedssl.run.hardware import device_of
from fedssl.storage import RunRecord


@pytest.fixture
def start(train):
    return train("--rounds=1", out="start") / "encoder.safetensors"


def test_the_candidate_with_the_least_left_out_loss_is_taken(train, start, capsys):
    flags = [f"--encoder={start}", "--adapter=Frozen", "--data.val_fraction=0"]
    losses = {
        size: summary(train(*flags, f"--data.image_size={size}", out=f"{size}"))[
            "classifier/cv_loss"
        ]
        for size in (8, 16, 24)
    }
    capsys.readouterr()
    run = train(
        *flags, "--candidates=" + json.dumps([{"data.image_size": size} for size in losses])
    )
    printed, ranking = capsys.readouterr().out.splitlines()[5:8], sorted(losses, key=losses.get)
    assert [line.split()[1:] for line in printed] == [[f"{s}", f"{losses[s]:.3f}"] for s in ranking]
    assert fedssl.load_encoder(run).image_size == ranking[0]


class Wrecking(Callback):
    def on_train_epoch_start(self, trainer, federation):
        next(federation.method.encoder.parameters()).detach().zero_()


def test_an_encoder_that_training_made_worse_is_not_shipped(train, start, capsys):
    flags = [f"--encoder={start}", "--data.val_fraction=0", "--lr=0", "--stop_after=1"]
    run = train(*flags, "--callbacks+=test_starting_best.Wrecking")
    assert main(["train", "--resume=run"]) == 0
    first, last = rows(run)[0], summary(run)
    assert last["classifier/cv_loss"] > first["classifier/cv_loss"]
    assert identical(state(fedssl.load_classifier(run).encoder), state(fedssl.load_encoder(start)))
    assert last["classifier/accuracy"] == pytest.approx(first["classifier/accuracy"])
    assert "the classifier has the frozen encoder" in capsys.readouterr().out


def test_a_kit_keeps_typed_flags_over_its_candidates(refused_command):
    two = "[{rounds: 4, norm: group}, {rounds: 1, norm: batch}]"
    Path("two.yaml").write_text(f"encoder: tiny_cnn\ncandidates: {two}")
    flags = ["deploy", "--kit=kit", "--config=two.yaml", "--rounds=7"]
    flags += ["--data.image_size=16", "--data.source=sites", "--partition=Natural"]
    for site, classes in enumerate([2, 2, 3]):
        write_classes(Path(f"sites/{site}"), classes, 3)
    assert "may be patients'" in refused_command(*flags)
    assert main([*flags, "--data.classes=class0,class1"]) == 0
    stored = yaml.safe_load(Path("kit/server/config.yaml").read_text())
    assert (stored["rounds"], stored["candidates"]) == (7, [{"norm": "group"}, {"norm": "batch"}])


def test_candidates_are_tried_on_the_chosen_device_without_a_method(start, tiny, monkeypatch):
    def noting(hardware):
        asked.append(hardware.devices)
        return torch.device("cpu")

    for cls in (fedssl.Method, fedssl.Federation, Trainer):
        monkeypatch.setattr(cls, "__init__", None)
    asked, two = [], "--candidates=[{data.image_size: 8}, {data.image_size: 16}]"
    monkeypatch.setattr(frozen, "device_of", noting)
    config = configure(read_arguments([*tiny, f"--encoder={start}", two, "--devices=2"]))
    assert not candidates.choose_candidate(config, configure, candidates.simulated_loss, True)[
        "candidates"
    ]
    assert asked == [2, 2]


@pytest.mark.parametrize(("devices", "rank", "number"), [([2], 0, 2), ([1, 3], 1, 3), (4, 2, 2)])
def test_a_process_takes_its_own_gpu_of_those_that_were_named(monkeypatch, devices, rank, number):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    assert device_of(SimpleNamespace(device_type="cuda", devices=devices)).index == number


def test_a_candidate_that_adapts_gets_no_discount(train, start, monkeypatch):
    losses = iter([1, 1.01])
    monkeypatch.setattr(building, "simulated_loss", lambda _: next(losses))
    run = train(f"--encoder={start}", "--candidates=[{adapter: Frozen}, {adapter: Full}]")
    assert RunRecord(run).config["adapter"] == "Frozen"


def test_every_refit_chooses_afresh_between_the_frozen_and_the_adapted(
    train, start, monkeypatch, capsys
):
    def refitted(run, out, wanted):
        def loss(config, _):
            is_wanted = identical(state(fedssl.load_encoder(config["encoder"])), wanted)
            tried.append(is_wanted)
            return 1 - is_wanted / 2

        tried = []
        monkeypatch.setattr(refitting, "simulated_loss", loss)
        assert main(["refit", str(run), f"--out={out}", "--report=false"]) == 0
        assert sorted(tried) == [False, True]
        assert identical(state(fedssl.load_classifier(out).encoder), wanted)
        assert summary(out)["classifier/is_adapted"] == (wanted is adapted)
        table = capsys.readouterr().out.partition("left-out loss\n")[2]
        assert table.split()[:3:2] == ["frozen", "adapted"][:: -1 if wanted is adapted else 1]
        shutil.rmtree(run)
        return out

    run = train(f"--encoder={start}", "--method.head_warmup=0")
    untouched, adapted = (state(fedssl.load_encoder(path)) for path in (start, run))
    for number, wanted in enumerate([adapted, untouched, adapted]):
        run = refitted(run, f"refit{number}", wanted)


def test_without_labels_suggest_uses_the_frozen_encoder(train, start, image_folder):
    source = f"--data.source={image_folder / 'class0'}"
    flags = [f"--encoder={start}", source, "--callbacks+=test_starting_best.Wrecking"]
    for run in (train(*flags, "--rounds=1"), start):
        assert main(["suggest", str(run), source, "--count=6", f"--out={run.name}.csv"]) == 0
    assert Path("run.csv").read_text() == Path(f"{start.name}.csv").read_text()
