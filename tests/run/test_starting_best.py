"""The labels choose among the candidates, and between the frozen and the adapted encoder."""

import json

import pytest
from helpers import identical, rows, state, summary
from lightning.pytorch import Callback

import fedssl
from fedssl.cli import main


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
    printed, ranking = capsys.readouterr().out.splitlines()[2:5], sorted(losses, key=losses.get)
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
