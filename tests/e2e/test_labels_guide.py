"""docs/guides/labels.md, command by command."""

import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, blocks, summary, table, write_classes

from fedssl.cli import main
from fedssl.evaluation import features

FIRST, SECOND, LAST, *_ = blocks(ROOT / "docs/guides/labels.md", "bash")


def run(block):
    for line in block.replace("--count 50", "--count 15").splitlines():
        assert main(shlex.split(line)[1:]) == 0


def truth(file):
    return Path(file).stem.partition("-")[0]


def fill_in(path, label=truth):
    """As a German spreadsheet saves it."""
    rows = [
        f"{row['file']};{row['guess']};{label(row['file'])};{row['picked']}" for row in table(path)
    ]
    Path(path).write_text(
        "\r\n".join(["File;Guess;Label;Picked", *rows, ";;;"]), encoding="utf-8-sig"
    )
    return {row.partition(";")[0] for row in rows}


@pytest.mark.slow
def test_two_batches_of_suggestions_lead_to_a_classifier(train, monkeypatch, refused_command):
    for site in (1, 2):
        Path(f"sites/{site}").mkdir(parents=True)
        for file in write_classes(Path("made"), 3, 25, seed=site).glob("*/*"):
            file.rename(f"sites/{site}/{file.parent.name}-{file.name}")
        shutil.rmtree("made")
    Path("configs").mkdir()
    Path("configs/adapt.yaml").write_text(
        f"config: {ROOT}/configs/adapt.yaml\nencoder: tiny_cnn\nencoder_blocks: null\n"
        "pretrained: false\ndata.image_size: 16\nwandb.mode: disabled\nreport: false\n"
    )
    run(FIRST)
    assert {(row["guess"], row["label"]) for row in table("first.csv")} == {("", "")}
    assert Path("first.html").read_text().count("<img") == 15
    first = fill_in("first.csv")
    run(SECOND)
    assert all(row["guess"] for row in table("second.csv"))
    wrong = table("second.csv")[0]["file"]
    second = fill_in("second.csv", lambda f: truth(f) if f != wrong else "new")
    assert len(first | second) == 30

    def noting(encoder, pixels, rows=None, *more, usual=features.embed):
        embedded.append(len(pixels if rows is None else rows))
        return usual(encoder, pixels, rows, *more)

    embedded, (refit, predict) = [], LAST.splitlines()
    with monkeypatch.context() as patch:
        patch.setattr(features, "embed", noting)
        run(refit)
    run(predict)
    assert not sum(embedded)
    assert summary("runs/second")["classifier/val_images"] == 30
    assert Path("runs/second/doubts.csv").exists()
    assert summary("runs/second")["classifier/fair_images"] == 8
    assert int(table("runs/second/changes.csv")[0]["images"]) == 29  # one is of a new class
    right = [row["label"] == truth(row["file"]) for row in table("predictions.csv")]
    assert len(right) == 150
    assert sum(right) > 75

    before = Path("first.csv").read_bytes()
    for command in ("suggest", "predict"):
        refused_command(command, "runs/second", "--data.source=sites", "--out=first.csv")
    assert Path("first.csv").read_bytes() == before
    Path("predictions.csv").write_bytes(Path("predictions.csv").read_bytes() + b"a.png,mine\n")
    assert "filled in" in refused_command("predict", "runs/second", "--data.source=sites")


def test_a_resume_on_other_labels_names_refit(train, refused):
    source = write_classes(Path("own"), 3, 12)
    run = train("--data.source=own", "--stop_after=1")
    (source / "class0/0.png").rename(source / "class1/moved.png")
    assert "fedssl refit" in refused(f"--resume={run}")
