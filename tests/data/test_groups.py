"""No patient is on both sides of a split, and a run keeps the split that it began with."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import summary, write_classes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binomtest

from fedssl import ImageData, UsageError
from fedssl.cli import main
from fedssl.data.holding_out import hold_out
from fedssl.data.sources import Listing
from fedssl.runtime.intervals import wilson_interval


def write_patients(layout, count=60, each=8, are_alike=True):
    """A patient's images are near-copies unless that is switched off. The label is a coin's."""
    rng, lines = np.random.default_rng(0), []
    for patient in range(count):
        look, label = rng.integers(0, 240, (16, 16, 3)), rng.choice(["ill", "well"])
        for number in range(each):
            path = Path("set", layout.format(label=label, patient=patient, number=number))
            path.parent.mkdir(parents=True, exist_ok=True)
            look = look if are_alike else rng.integers(0, 240, look.shape)
            Image.fromarray((look + rng.integers(0, 9, look.shape)).astype("u1")).save(path)
            lines.append(f"{path},{label},site{patient % 2},P{patient}")
    return lines


def manifest(column="patient_id", **options):
    lines = write_patients("ofP{patient}-{number}.png", **options)
    Path("list.csv").write_text("\n".join([f"path,label,site,{column}", *lines]))
    return "list.csv"


def patients(data):
    splits = data.train, data.val, data.test
    return [{name.split("P")[-1].split("-")[0] for name in split.names} for split in splits]


def is_whole(data):
    train, val, test = patients(data)
    return bool(test) and not (train & val or train & test or val & test)


def test_a_coin_toss_for_each_patient_cannot_be_learned(train):
    run = train(f"--data.source={manifest()}", "--partition=Natural", "--rounds=1")
    scores = summary(run)
    assert max(scores["probe/accuracy"], scores["classifier/accuracy"]) < 0.8
    expected = wilson_interval(scores["probe/accuracy"], 12)
    assert (scores["probe/accuracy_low"], scores["probe/accuracy_high"]) == pytest.approx(expected)
    leaky = train("--data.source=list.csv", "--data.group=none", "--rounds=1", out="leaky")
    assert summary(leaky)["probe/accuracy"] > 0.95


@pytest.mark.parametrize("column", ["Patient ID", "subject", "CASE_ID", "slide", "scene", "group"])
def test_a_column_with_a_usual_name_is_found(column):
    data = ImageData(manifest(column, count=12, each=3, are_alike=False))
    assert is_whole(data)
    assert "12 groups" in data.notes[0]


def test_any_column_can_be_named_and_a_missing_one_is_refused():
    source = manifest("Pen", count=6, each=6, are_alike=False)
    assert not is_whole(ImageData(source))
    assert is_whole(ImageData(source, group="pen"))
    for options in ({}, {"targets": ["label"]}, {"labels": [source]}):
        with pytest.raises(UsageError, match="cage is no column with values: give Pen"):
            ImageData(source, group="cage", **options)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("{label}/{patient}/ofP{patient}-{number}.png", {}),
        ("{label}/images/{patient}/series{number}/ofP{patient}-0.png", {}),
        ("site/{label}/{patient}/ofP{patient}-{number}.png", {"sites": True}),
    ],
)
def test_folders_below_a_class_are_groups(layout, options):
    write_patients(layout, count=12, each=3, are_alike=False)
    assert is_whole(ImageData("set", **options))


def test_one_folder_below_each_class_is_no_group():
    write_patients("{label}/images/ofP{patient}-{number}.png", count=10, each=3, are_alike=False)
    assert len(ImageData("set").test) == 6


@pytest.mark.parametrize("way", ["folders", "manifest"])
def test_a_few_folders_that_each_have_one_label_are_kept_whole(way):
    layout = "{label}/" * (way == "folders") + "{patient}/ofP{patient}-{number}.png"
    lines = write_patients(layout, count=4, are_alike=False)
    Path("list.csv").write_text("\n".join(["path,label,site,pen", *lines]))
    for group in (None, "none", "folder:2" if way == "manifest" else "folder"):
        data = ImageData("list.csv" if way == "manifest" else "set", group=group)
        assert is_whole(data) == (group != "none")


@pytest.mark.parametrize("column", ["patient", "group"])
def test_a_site_with_only_two_patients_keeps_each_whole(column):
    write_classes(Path("set"), classes=2, per_class=40)
    patients = {f"class{k % 2}/{k // 2}.png": k // 4 if k < 40 else k // 20 + 10 for k in range(80)}
    lines = [f"{path},{path[:6]},{'AB'[own > 9]},P{own}" for path, own in patients.items()]
    Path("set/list.csv").write_text("\n".join([f"path,label,site,{column}", *lines]))
    data = ImageData("set/list.csv", sites=True)
    train, test = (
        {patients["/".join(Path(name).parts[-2:])] for name in split.names}
        for split in (data.train, data.test)
    )
    assert test
    assert not train & test


def test_given_splits_that_share_a_patient_stop_the_run():
    write_patients("train/{label}/{patient}/{number}.png", count=8, each=2)
    shutil.copytree(folder := next(Path("set/train/ill").iterdir()), f"set/test/ill/{folder.name}")
    with pytest.raises(UsageError, match="are of one group"):
        ImageData("set")
    assert len(ImageData("set", group="none").test) == 2


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(-1, 2)), min_size=2, max_size=40))
def test_no_group_is_parted_and_none_without_a_label_is_held_out(rows):
    groups, labels = np.array(rows).T
    kept, held = hold_out(Listing.of(None, labels, groups), 0.3, True, np.random.default_rng(0))
    assert not set(kept.groups) & set(held.groups)
    assert len(kept) + len(held) == len(rows)
    assert set(held.groups) == set(held.groups[held.labels >= 0])


@pytest.mark.parametrize(("right", "count"), [(0, 5), (3, 7), (90, 100), (4, 4)])
def test_the_interval_is_wilsons(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right / count, count) == pytest.approx(tuple(expected))


def test_a_run_keeps_its_split_whatever_the_splitter_has_become(train, monkeypatch):
    run = train(f"--data.source={manifest(count=12, each=3)}", "--stop_after=1")
    first = ImageData("list.csv").fingerprint()
    monkeypatch.setattr("fedssl.data.holding_out.stream", lambda *_: np.random.default_rng(5))
    assert ImageData("list.csv").fingerprint() != first
    assert main(["train", "--resume=run"]) == 0
    assert summary(run)["data_fingerprint"] == first
    stored = (run / "split.safetensors").read_bytes()
    assert not re.search(rb"ofP\d|\.png", stored)
    assert len(stored) < 1000 + 3 * 8 * 36  # a key for each image, and a pair for each copy


def test_a_run_from_before_groups_keeps_its_split_and_says_that_they_straddle(train, capsys):
    run = train(
        f"--data.source={manifest(count=12, each=3)}", "--data.group=none", "--stop_after=1"
    )
    first = summary(run)["data_fingerprint"]
    (run / "split.safetensors").unlink()
    data = ImageData("list.csv", split=run)
    assert data.fingerprint() == first
    assert "groups straddle" in " ".join(data.notes)


def test_new_images_of_a_known_patient_follow_the_stored_split(train):
    run = train(f"--data.source={manifest(count=12, each=2)}", "--rounds=1")
    before = patients(ImageData("list.csv"))
    after = ImageData(manifest(count=16, each=4), split=run)
    assert is_whole(after)
    assert all(old <= new for old, new in zip(before, patients(after), strict=True))
    assert len(after.train) + len(after.val) + len(after.test) == 64


def test_all_loose_files_train():
    data = ImageData(write_classes(Path("set"), classes=1, per_class=100) / "class0")
    assert (len(data.train), len(data.val), len(data.test)) == (100, 0, 0)


def test_two_sites_whose_test_folders_are_one_are_both_scored_on_it():
    shared = write_classes(Path("shared").absolute(), classes=2, per_class=3)
    for site in ("a", "b"):
        write_classes(Path("sites", site, "train"), classes=2, per_class=5)
        Path("sites", site, "test").symlink_to(shared)
    data = ImageData("sites", sites=True, val_fraction=0)
    assert (np.bincount(data.train.sites).tolist(), np.bincount(data.test.sites).tolist()) == (
        [10, 10],
        [6, 6],
    )


def labelled(*labels):
    write_classes(Path("set"), classes=1, per_class=len(labels))
    lines = (f'set/class0/{row}.png,"{label}"' for row, label in enumerate(labels))
    Path("list.csv").write_text("\n".join(["path,label", *lines]))
    return ImageData("list.csv")


def test_a_number_is_one_class_however_it_is_spelled():
    assert labelled("01", "1", "1E+00", "1.0", "2", "002", "2,00E+00", "1E5").classes == [
        *("1", "1E5", "2")
    ]


def test_what_programs_write_for_a_gap_is_no_class_but_none_may_be():
    data = labelled("<NA>", "#DIV/0!", "#NAME?", "#N/A", "None", "None", "rust", "rust")
    assert data.classes == ["None", "rust"]
    assert any("None counts as a class" in note for note in data.notes)
