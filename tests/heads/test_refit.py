import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import summary, table, write_classes
from lightning.pytorch import Trainer

import fedssl
from fedssl.cli import main
from fedssl.cli.commands.refit import Refit
from fedssl.run import refitting
from fedssl.storage import RunFolder

WHOLE = ["--data.test_fraction=0", "--data.val_fraction=0", "--report=false"]


@pytest.fixture
def run(train):
    return train("--rounds=1")


def test_it_takes_a_new_class_and_doubts_a_wrong_label_without_a_trainer(run, monkeypatch):
    for cls in (fedssl.Method, fedssl.Federation, Trainer):
        monkeypatch.setattr(cls, "__init__", None)
    source = write_classes(Path("more"), classes=4, per_class=40)
    (source / "class0/0.png").rename(source / "class3/wrong.png")
    assert main(["refit", "run/best", "--data.source=more", "--out=new", *WHOLE]) == 0
    assert summary("new")["classifier/val_images"] == 160 - 18  # the run's test images stay out
    assert any(row["file"].endswith("wrong.png") for row in table("new/doubts.csv")[:5])
    assert (
        main(["compare", "run", "new", "--metric=classifier/accuracy"])
        == main(["report", "new"])
        == 0
    )
    assert "Did it learn?" not in Path("new/report.html").read_text()


def test_a_new_class_is_appended_and_a_lost_one_keeps_its_number(run):
    source = write_classes(Path("more"), classes=4, per_class=30)
    (source / "class3").rename(source / "a_new_one")
    assert main(["refit", "run", "--data.source=more", "--out=new", *WHOLE]) == 0
    shutil.rmtree(source / "class0")
    assert main(["refit", "new", "--out=newer", *WHOLE]) == 0
    images = fedssl.ImageData("more", classes=["a_new_one"]).train
    for model in map(fedssl.load_classifier, ("new", "newer")):
        assert model.classes == ["class0", "class1", "class2", "a_new_one"]
        assert model(images.pixels[images.labels == 0] / 255).argmax(1).mode().values == 3


def test_a_new_finding_in_a_cell_is_appended(run, image_folder):
    files = sorted(image_folder.glob("*/*"))
    for earlier, out, cells in [("run", "new", "m|z,m,z"), ("new", "newer", "m|z,a|m,z")]:
        rows = [f"{file},{cells.split(',')[row // 30]}" for row, file in enumerate(files)]
        Path("labels.csv").write_text("\n".join(["file,signs", *rows]))
        flags = ["--data.labels=labels.csv", "--data.targets=signs", f"--out={out}", *WHOLE]
        assert main(["refit", earlier, *flags]) == 0
    assert fedssl.load_classifier("newer").classes == ["m", "z", "a"]


def test_a_resumed_refit_is_still_a_refit(run, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    assert main(["refit", "run", "--out=whole", *WHOLE]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(refitting, "fit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            Refit.main(["run", "--out=new", *WHOLE])
    shutil.rmtree("run/best")
    assert main(["train", "--resume=new"]) == 0
    assert table("new/doubts.csv") == table("whole/doubts.csv")
    assert "probe/accuracy" not in summary("new")
    torch.testing.assert_close(*(fedssl.load_classifier(r).weight for r in ("new", "whole")))
    assert main(["train", "--resume=new"]) == 0
    assert "is done" in capsys.readouterr().out


def test_a_refused_refit_leaves_the_one_that_runs_alone(run, refused_command):
    with (other := RunFolder("new")).claimed():
        other.start.write_bytes(b"the other's")
        assert "another process" in refused_command("refit", "run", "--out=new")
    assert other.start.read_bytes() == b"the other's"


def test_a_refit_without_labels_leaves_its_folder_free(run, refused_command):
    write_classes(Path("bare"), classes=1, per_class=9)
    assert "give --data.labels" in refused_command(
        "refit", "run", "--data.source=bare", "--out=new"
    )
    assert main(["refit", "run", "--out=new", *WHOLE]) == 0
    assert json.loads(Path("new/scores.json").read_text())["overall"]["images"] == 18


def test_a_deleted_image_refuses_a_masked_refit_with_a_remedy_that_works(train, refused_command):
    for site in range(3):
        write_classes(Path(f"sites/s{site}"), classes=2, per_class=6, seed=site)
    flags = ["--data.source=sites", "--partition=Natural", "--secure_aggregation=true"]
    run = train(*flags, "--clients_per_round=3", "--rounds=1", *WHOLE)
    earlier = (run / "classifier.safetensors").read_bytes()
    Path("sites/s1/class0/0.png").unlink()
    assert f"move {(run / 'ledgers').resolve()} away" in refused_command("refit", run, "--out=new")
    assert (run / "classifier.safetensors").read_bytes() == earlier
    assert main(["refit", "run", "--out=plain", "--secure_aggregation=false", *WHOLE]) == 0
    (run / "ledgers").rename("old_ledgers")
    assert main(["refit", "run", "--out=new", *WHOLE]) == 0
    assert summary("new")["classifier/val_images"] == 35


def test_too_few_labels_for_the_gate_are_named_and_oust_no_classifier(
    train, refused_command, capsys, monkeypatch
):
    masked = ["--secure_aggregation=true", "--clients_per_round=4", "--keep_best=auto"]
    run = train(*masked, "--rounds=1")
    files = [run / "classifier.safetensors", run / "best/classifier.safetensors"]
    earlier = [file.read_bytes() for file in files]
    shutil.rmtree(run / "ledgers")
    for half in ("admission", "register"):
        monkeypatch.setattr(f"fedssl.heads.gate.{half}.MIN_GROUPS", 1000)
    assert main(["train", "--resume=run", "--rounds=2"]) == 0
    assert "round 2 has no classifier, because 72 labels are waiting" in capsys.readouterr().out
    assert [file.read_bytes() for file in files] == earlier
    assert "label images of at least" in refused_command("refit", run, "--out=new")
