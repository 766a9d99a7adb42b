"""What a refit says of the earlier model, of small sites, and of labels picked at random."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import summary, table, write_classes
from in_memory import fit_on, site_of, task_for
from scipy.stats import chi2

import fedssl
from fedssl.cli import main
from fedssl.heads.changes import PairedResults, compare_results, describe_changes
from fedssl.heads.own_head import own_head
from fedssl.runtime import progress
from fedssl.storage.site_table import SiteRow, means_of, summed

NAN = torch.nan


def paired(before, after, groups=None, is_number=False):
    before, after = (torch.tensor(own).double()[:, None] for own in (before, after))
    groups = torch.arange(len(before)) if groups is None else torch.tensor(groups)
    return PairedResults(before, after, ["a"], [is_number], ["north"] * len(before), groups)


@pytest.mark.parametrize(("lost", "won"), [(3, 0), (4, 0), (9, 3), (10, 3), (2, 12), (5, 5)])
def test_a_change_is_clear_where_mcnemars_test_says_so(lost, won):
    change = compare_results(paired([1] * lost + [0] * won + [1], [0] * lost + [1] * won + [1]))[0]
    is_clear = chi2.sf((lost - won) ** 2 / (lost + won), 1) < 0.05
    direction = "same" if lost == won else "worse" if lost > won else "better"
    assert change.verdict == ("" if is_clear or lost == won else "maybe ") + direction


def test_one_patients_images_are_no_proof_and_a_larger_error_is_worse():
    assert compare_results(paired([1] * 9, [0] * 9, groups=[0] * 9))[0].verdict == "maybe worse"
    changes = compare_results(paired([1.0] * 9, [2.5] * 9, is_number=True))
    assert "Worse than before: a (1 to 2.5 on 9 images)" in next(describe_changes(changes))


@pytest.mark.parametrize(("error", "verdict"), [(0.410701, "same"), (0.411, "worse")])
def test_an_error_that_grows_only_by_rounding_is_the_same(error, verdict):
    changes = compare_results(paired([0.4107] * 9, [error] * 9, is_number=True))
    assert [change.verdict for change in changes] == [verdict] * 2


def test_a_new_class_does_not_hide_a_loss_on_the_old_ones():
    before = torch.tensor([[1, NAN]] * 8 + [[NAN, NAN]] * 50)
    after = torch.tensor([[0, NAN]] * 8 + [[NAN, 1]] * 50)
    both = PairedResults(
        before, after, ["old", "new"], [False] * 2, ["north"] * 58, torch.arange(58)
    )
    assert "north (100.0% to 0.0% on 8 images)" in list(describe_changes(compare_results(both)))[1]


def test_a_site_weighs_by_its_images():
    def row(score, images):
        both = {kind: [score, images] for kind in ("untouched", "federated")}
        return SiteRow("", 0, both | {"joining": [score - 1, 1 / images, 0]})

    means = means_of(summed([row(1 / 3, 3), row(0.9, 100), row(0.8, 5000)]))
    assert means["federated"] == pytest.approx((1 + 90 + 80) / 203)
    assert means["joining_high"] - means["joining"] == pytest.approx(
        1.96 * (3 + 100 + 2) ** 0.5 / 203
    )


def test_a_refit_names_who_lost_and_scores_a_small_site_on_its_labels_too(train, capsys):
    def rightness(run):
        return fedssl.load_classifier(run)(test.pixels / 255).argmax(1) == test.labels

    for seed, site in enumerate("ab"):
        write_classes(Path(f"sites/{site}/train"), classes=2, per_class=12, seed=seed)
        write_classes(Path(f"sites/{site}/test"), classes=2, per_class=20, seed=seed + 5)
    train("--data.source=sites", "--partition=Natural", "--rounds=1", "--data.val_fraction=0")
    # The new site has its labels the wrong way round, and two test images.
    for split, count in {"train": 40, "test": 1}.items():
        made = write_classes(Path("made"), classes=2, per_class=count, seed=count + 9)
        for label in (0, 1):
            shutil.move(made / f"class{label}", f"sites/new/{split}/class{1 - label}")
    capsys.readouterr()
    assert main(["refit", "run", "--out=new"]) == 0
    printed, test = capsys.readouterr().out, fedssl.ImageData("sites", sites=True).test
    changes = {(row["site"], row["target"]): row for row in table("new/changes.csv")}
    for target, rows in {"": test.sites == 0, "class1": (test.labels == 1).numpy()}.items():
        own, rows = changes["a", target], torch.from_numpy(rows & (test.sites == 0))
        expected = [float(rightness(run)[rows].double().mean()) for run in ("run", "new")]
        assert [float(own["before"]), float(own["after"])] == pytest.approx(expected)
    for text in (printed, Path("new/report.html").read_text()):
        assert "Worse than before: all together" in text
    small = table("new/sites.csv")[2]
    assert (small["test_images"], small["left_out_labels"]) == ("2", "80")
    assert "2 test + 80 left out" in printed
    doubted = sum("sites/new" in row["file"] for row in table("new/doubts.csv"))
    right = 80 - doubted + int(rightness("new")[test.sites == 2].sum())
    assert float(small["federated"]) == pytest.approx(right / 82, abs=1e-5)


def test_the_fair_estimate_is_the_left_out_accuracy_of_the_random_picks(train, capsys):
    Path("flat").mkdir()
    for file in write_classes(Path("made"), classes=2, per_class=30).glob("*/*"):
        file.rename(f"flat/{file.parent.name}-{file.name}")
    train("--data.source=flat", "--rounds=1", "--data.test_fraction=0", "--data.val_fraction=0")
    assert main(["suggest", "run", "--data.source=flat", "--count=40", "--out=a.csv"]) == 0
    rows = table("a.csv")
    at_random = {Path(row["file"]).name for row in rows if row["picked"] == "random"}
    assert (len({row["file"] for row in rows}), len(at_random)) == (40, 12)
    assert sum(row["picked"] == "random" for row in rows[:20]) == 6
    lines = [f"{row['file']},{Path(row['file']).name[:6]},{row['picked'].title()}" for row in rows]
    Path("a.csv").write_text("\n".join(["file,label,Picked", *lines]))
    assert main(["refit", "run", "--data.labels=a.csv", "--out=new", "--report=false"]) == 0
    wrong = at_random & {Path(row["file"]).name for row in table("new/doubts.csv")}
    assert summary("new")["classifier/fair_accuracy"] == pytest.approx(1 - len(wrong) / 12)
    assert "from the 12 labels that were picked at random" in capsys.readouterr().out


def test_long_steps_show_their_progress(train, monkeypatch, capsys):
    for name in ("_QUIET_SECONDS", "_SECONDS_IN_LOG"):
        monkeypatch.setattr(progress, name, 0)
    for seed, site in enumerate("ab"):
        write_classes(Path(f"sites/{site}"), classes=2, per_class=6, seed=seed)
    train("--data.source=sites", "--partition=Natural", "--rounds=1", "--adapter=Frozen")
    shown = capsys.readouterr().err
    for step in ("Computing features: 100%", "Fitting the head", "Scoring the sites: 100%"):
        assert step in shown


def test_left_out_labels_invent_no_gain_from_joining(train):
    for seed, site in enumerate("abc"):
        write_classes(Path(f"sites/{site}"), classes=3, per_class=1, seed=seed)
    flags = ["--data.source=sites", "--partition=Natural", "--adapter=Frozen", "--rounds=1"]
    run = train(*flags, "--data.test_fraction=0", "--data.val_fraction=0")
    for row in table(run / "sites.csv"):
        assert (row["left_out_labels"], row["joining"], row["untouched"]) == ("3", "", "")
        assert row["federated"]


def test_the_earlier_model_is_never_scored_on_labels_that_it_was_fitted_on(train, capsys):
    for split, count in {"train": 12, "test": 60}.items():
        write_classes(Path("set", split), classes=2, per_class=count, seed=count)
    train("--data.source=set", "--rounds=1", "--data.val_fraction=0")
    assert main(["refit", "run", "--out=first", "--report=false"]) == 0
    for number in range(5):
        Path(f"set/train/class0/{number}.png").rename(f"set/test/class0/moved{number}.png")
    assert main(["refit", "first", "--out=second", "--report=false"]) == 0
    assert table("second/changes.csv")[0]["images"] == "120"
    assert main(["refit", "run", "--out=third", "--report=false"]) == 0
    assert "is not compared" in capsys.readouterr().out


def test_a_masked_refit_after_a_label_is_deleted_is_compared_and_distilled(train):
    Path("flat").mkdir()
    for file in write_classes(Path("made"), classes=2, per_class=15).glob("*/*"):
        file.rename(f"flat/{file.parent.name}-{file.name}")
    flags = ["--data.source=flat", "--secure_aggregation=true", "--clients_per_round=4"]
    run = train(*flags, "--rounds=1", "--data.test_fraction=0", "--data.val_fraction=0")
    lines = [f"{file},{file.name[:6]}" for file in Path("flat").iterdir()]
    for old, new, count in [(run, "first", 30), ("first", "second", 29)]:
        Path("a.csv").write_text("\n".join(["file,label", *lines[:count]]))
        assert (
            main(["refit", str(old), "--data.labels=a.csv", f"--out={new}", "--report=false"]) == 0
        )
    assert table("second/changes.csv")[0]["images"] == "29"
    assert main(["distil", "second", "--rounds=1", "--report=false"]) == 0


def test_labels_that_the_shared_head_gets_right_give_a_site_no_head_of_its_own():
    task, labels = task_for(), torch.arange(40) % 4
    features = torch.eye(24)[labels] + 0.05 * torch.randn(40, 24)
    shared = fit_on(task, {"train": (features, labels)})
    rows = (labels < 2).nonzero()[:6, 0]
    site = site_of(task, {"train": (features[rows], labels[rows])})
    logits = shared.head(features[rows])
    assert not own_head(
        task, lambda: site.chunks("train", {}), logits, shared.head, shared.left_out_args
    )
