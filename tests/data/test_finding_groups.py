"""Patients are found however they were written down, and near-copies stay in one split."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from fedssl import ImageData, UsageError
from fedssl.cli import main
from fedssl.data import copies
from fedssl.data.stored_split import write_split


def write(layout, patients, each=3, are_alike=False):
    """Returns each file's patient. Unless the images are alike, only the layout can tell it."""
    rng, owners = np.random.default_rng(0), {}
    for patient in range(1, patients + 1):
        look = rng.integers(0, 240, (8, 8))
        for number in range(each):
            fields = {"p": patient, "n": number, "k": len(owners), "label": patient % 2}
            (path := Path("set", layout.format(**fields))).parent.mkdir(parents=True, exist_ok=True)
            look = look if are_alike else rng.integers(0, 240, look.shape)
            Image.fromarray((look + rng.integers(0, 9, look.shape)).astype("u1")).save(path)
            owners[str(path)] = patient
    return owners


def table(owners, name="list.csv", **columns):
    """Each column is a function of the patient and the row."""
    columns = {"label": lambda p, k: p % 2} | columns
    rows = [
        [path, *(str(cell(patient, row)) for cell in columns.values())]
        for row, (path, patient) in enumerate(owners.items())
    ]
    Path(name).write_text("\n".join(map(",".join, [["path", *columns], *rows])))
    return name


def is_whole(data, owners):
    train, val, test = ({owners[n] for n in s.names} for s in (data.train, data.val, data.test))
    return bool(test) and not (train & val or train & test or val & test)


@pytest.mark.parametrize("way", ["labels", "manifest", "metadata"])
@pytest.mark.parametrize(("folder", "patients"), [("{p:03d}", 12), ("{p}", 12), ("{p:03d}", 3)])
def test_patient_folders_whose_names_equal_a_label(folder, patients, way):
    owners = write(folder + "/{k}.png", patients)
    if way == "metadata":
        table({path.removeprefix("set/"): p for path, p in owners.items()}, "set/metadata.csv")
    labels = [table(owners)] if way == "labels" else None
    data = ImageData(table(owners) if way == "manifest" else "set", labels=labels)
    assert data.classes == ["0", "1"]
    assert is_whole(data, owners)


def test_two_patients_leave_no_test_set_and_say_so():
    data = ImageData("set", labels=[table(write("patient{p}/{k}.png", 2, each=10))])
    assert (len(data.test), "too few to hold out" in data.notes[0]) == (0, True)


def test_a_table_of_corrections_leaves_class_folders_as_they_are():
    owners = write("{p}/{k}.png", 6, each=5)
    wrong = dict(list(owners.items())[::5])
    data = ImageData("set", labels=[table(wrong, label=lambda p, k: p % 2 + 1)])
    assert (len(data.classes), len(data.test)) == (6, 6)


def test_batches_that_every_class_has_get_a_notice():
    write("{label}/batch{n}/{k}.png", 10)
    data = ImageData("set")
    assert (len(data.test), "add --data.group folder" in data.notes[0]) == (6, True)


@pytest.mark.parametrize("as_labels", [False, True])
@pytest.mark.parametrize(
    "column",
    [
        *("MRN", "pid", "person_id", "PatientNr", "donor", "id_patient", "Patient Study ID"),
        *("subject_idx", "anon_patient", "PatientID_hash"),
    ],
)
def test_a_patient_column_is_known_by_its_name(column, as_labels):
    owners = write("{n}/{k}.png", 6)
    name = table(owners, label=lambda p, k: k % 3, **{column: lambda p, k: p})
    assert is_whole(ImageData("set", labels=[name]) if as_labels else ImageData(name), owners)


@pytest.mark.parametrize(
    ("label", "value"),
    [
        (lambda p, k: p % 2, lambda p, k: "abcdefghijklm"[p]),
        (lambda p, k: k % 2, lambda p, k: f"KX-{p}"),
        (lambda p, k: k % 2, lambda p, k: f"{p * 2654435761 % 2**32:08x}"),
    ],
    ids=["one label each", "codes", "hashes"],
)
def test_a_patient_column_is_known_by_how_its_values_repeat(label, value):
    owners = write("{k}.png", 12)
    data = ImageData(table(owners, label=label, Tier=value))
    assert is_whole(data, owners)
    assert "12 groups by the column Tier" in data.notes[0]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("group", lambda p, k: ["control", "treated"][k // 18]),
        ("group", lambda p, k: k % 3),
        ("scene", lambda p, k: ["indoors", "outdoors"][k // 18]),
        ("exposure", lambda p, k: k % 11),
        ("age", lambda p, k: 20 + p),
        ("camera", lambda p, k: f"D{700 + k % 11}"),
        ("acquired", lambda p, k: 20240101 + k % 11),
        ("taken", lambda p, k: f"2024-01-{p:02d}"),
        ("subclass", lambda p, k: "abcdefghijklm"[p]),
        ("pT", lambda p, k: f"T{k % 3}"),
        ("person", lambda p, k: ["yes", "no"][k // 18]),
        ("donor", lambda p, k: k // 18),
        ("patient_sex_code", lambda p, k: 1 + k // 18),
    ],
)
def test_other_columns_that_repeat_leave_the_split_as_it_was(column, value):
    owners = write("{k}.png", 12)
    plain = ImageData(table(owners))
    assert ImageData(table(owners, **{column: value})).test.names == plain.test.names


def test_a_numbered_column_makes_groups_though_few_of_its_values_repeat():
    name = table(
        write("{k}.png", 30, each=1), label=lambda p, k: k % 2, chart_no=lambda p, k: p % 27
    )
    assert "27 groups by the column chart_no" in ImageData(name).notes[0]


@pytest.mark.parametrize(
    ("layout", "columns"), [("patient{p}/{k}.png", {}), ("{k}.png", {"chart_no": lambda p, k: p})]
)
def test_lesions_give_way_to_the_patients_that_have_them(layout, columns):
    owners = write(layout, 12)
    name = table(owners, lesion_id=lambda p, k: k, **columns)
    assert is_whole(ImageData(name), owners)


def test_a_guessed_column_that_given_splits_share_gets_only_a_warning():
    columns = {"batch_id": lambda p, k: k % 11, "split": lambda p, k: ["train", "test"][p > 9]}
    data = ImageData(table(write("{k}.png", 12), **columns))
    assert len(data.test) == 9
    assert "the given splits share values of batch_id" in " ".join(data.notes)


def test_a_patient_who_is_named_only_in_the_first_row_stops_the_run():
    name = table(write("{k}.png", 6), patient=lambda p, k: "" if k % 3 else p)
    with pytest.raises(UsageError, match=r"line \d+ of list\.csv has no patient.*merged cells"):
        ImageData(name)


def test_a_named_column_is_found_in_a_table_among_the_images():
    owners = write("{label}/{k}.png", 6)
    table(
        {path.removeprefix("set/"): p for path, p in owners.items()},
        "set/a.csv",
        pen=lambda p, k: p,
    )
    assert is_whole(ImageData("set", group="pen"), owners)


@pytest.mark.parametrize(
    "name",
    [
        "clip{p}.mp4_frame{n}.png",
        "walk_{p}_frame_{n:04d}.png",
        "Patient{p}_slice{n}.png",
        "scan_patient{p}_{n}.png",
        "P{p:03d}_{n}.png",
        "video{p}_{n:04d}.png",
        "leaf{p}_jpg.rf.{k:032x}.png",
    ],
)
def test_file_names_tell_a_video_a_patient_or_an_original(name):
    owners = write("{label}/" + name, 10)
    assert is_whole(ImageData("set"), owners)


@pytest.mark.parametrize("name", ["IMG_{k:04d}", "cat_{k}", "P101{k:04d}", "person_{k}", "P_{k}_1"])
def test_ordinary_file_names_make_no_groups(name):
    write("{label}/" + name + ".png", 10)
    assert not ImageData("set").notes


def test_one_video_for_each_class_gets_a_warning():
    write("{label}/clip{p}_frame{n}.png", 2, each=5)
    assert "each class is one video" in ImageData("set").notes[0]


def test_a_class_that_is_all_one_picture_is_still_scored_and_gets_a_warning():
    write("{label}/{k}.png", 2, each=10, are_alike=True)
    data = ImageData("set")
    assert (len(data.test), "nearly one picture" in data.notes[0]) == (4, True)


@pytest.mark.parametrize("group", [None, "patient"])
def test_a_patient_at_two_sites_is_on_one_side_at_both(group):
    owners = write("{k}.png", 10, each=4)
    name = table(owners, site=lambda p, k: "AB"[k % 2], patient=lambda p, k: p)
    data = ImageData(name, sites=True, group=group)
    assert is_whole(data, owners)
    assert np.bincount(data.test.sites).tolist() == [4, 4]
    assert len(set(data.test.groups)) == 4


def test_a_chosen_column_is_not_joined_by_patient_folders():
    name = table(write("{p:03d}/{k}.png", 6), visit=lambda p, k: k)
    train = ImageData("set", labels=[name], group="visit").train
    assert len(set(train.groups)) == len(train)


def test_a_chosen_folder_depends_on_no_other_image():
    owners = write("{label}/images/{p}/series{n}/{k}.png", 3)
    data = ImageData("set", group="folder", test_fraction=0, val_fraction=0)
    pairs = set(zip(map(owners.get, data.train.names), data.train.groups, strict=True))
    assert len(pairs) == len(set(data.train.groups)) == 3


def test_a_chosen_folder_that_holds_everything_names_the_next_level():
    owners = write("{p}/{k}.png", 6)
    with pytest.raises(UsageError, match="give folder:2"):
        ImageData(table(owners), group="folder")
    assert is_whole(ImageData(table(owners), group="folder:2"), owners)


@pytest.mark.parametrize("limit", [None, 40])
def test_near_copies_that_nothing_else_tells_are_kept_together(limit):
    owners = write("{label}/{k}.png", 20, each=4, are_alike=True)
    data = ImageData("set", limit=limit)
    assert is_whole(data, owners)
    assert "near-copies" in data.notes[0]


def test_a_few_exact_and_mirrored_copies_are_kept_together():
    owners = write("{label}/{k}.png", 40, each=1)
    first, second, *_ = owners
    shutil.copy(first, "set/1/copy.png")
    ImageOps.mirror(Image.open(second)).save("set/0/mirrored.png")
    owners |= {"set/1/copy.png": 1, "set/0/mirrored.png": 2}
    assert all(is_whole(ImageData("set", seed=seed), owners) for seed in range(8))


def test_a_chosen_column_is_not_joined_by_copies_but_gets_a_warning():
    owners = write("{k}.png", 10, each=4, are_alike=True)
    data = ImageData(table(owners, visit=lambda p, k: k), group="visit")
    assert len(set(data.train.groups)) == len(data.train)
    assert "8 of the 8 test images have a near-copy" in " ".join(data.notes)


def test_a_stored_split_keeps_its_groups_of_copies_and_a_leaky_one_is_not_drawn_again():
    write("{label}/{k}.png", 10, each=4, are_alike=True)
    for group in (None, "none"):
        write_split((first := ImageData("set", group=group)).split_keys, Path())
        again = ImageData("set", split=".")
        assert again.fingerprint() == first.fingerprint()
        assert np.array_equal(again.train.groups, first.train.groups)
        assert any("scores are too high" in note for note in again.notes) == (group == "none")


def test_a_chosen_group_ignores_the_copies_of_a_stored_split():
    write("{label}/{k}.png", 10, are_alike=True)
    write_split(ImageData("set").split_keys, Path())
    train = ImageData("set", split=".", group="none").train
    assert len(set(train.groups)) == len(train)


def test_a_given_test_set_of_copies_stops_a_run_but_not_an_audit(capsys):
    write("train/{label}/{k}.png", 30, each=1)
    shutil.copytree("set/train", "set/test")
    with pytest.raises(UsageError, match="27 of the 30 test images have a near-copy"):
        ImageData("set")
    assert main(["audit", "--data.source=set", "--crops=false"]) == 0
    assert "30 of 30 test images" in capsys.readouterr().out


def test_a_given_test_set_of_the_same_shapes_in_other_colours_gets_only_a_warning():
    for path in write("train/{label}/{k}.png", 30, each=1):
        (other := Path(path.replace("train", "test"))).parent.mkdir(parents=True, exist_ok=True)
        ImageOps.colorize(Image.open(path), "black", "red").save(other)
    assert "27 of the 30 test images have a near-copy" in " ".join(ImageData("set").notes)


def test_identical_images_are_compared_only_once(monkeypatch):
    pixels = (255 * torch.rand(11, 1, 16, 16)).byte()[[0] * 3000 + [*range(1, 11)]]
    cosines, pairs = copies._cosines, []
    monkeypatch.setattr(
        copies, "_cosines", lambda a, b: pairs.append(len(a) * len(b)) or cosines(a, b)
    )
    (found,) = copies.sets_of_copies(copies.edge_descriptors([pixels]))
    assert (found.tolist(), sum(pairs)) == ([*range(3000)], 11 * 11)


def test_look_alikes_form_no_small_sets_of_copies_and_blank_images_none():
    looks = 15 * torch.rand(4, 1, 1, 16, 16) + 100 * torch.rand(1, 1, 16, 16)
    alike = (looks + 10 * torch.rand(4, 30, 1, 16, 16)).flatten(0, 1)
    pixels = torch.cat([alike, 255 * torch.rand(120, 1, 16, 16), torch.zeros(5, 1, 16, 16)]).byte()
    found = copies.sets_of_copies(copies.edge_descriptors([pixels]))
    # All 120 together stand apart from the noise, but none of the four looks does from the others.
    assert [rows.tolist() for rows in found] == [list(range(120))]


@settings(max_examples=5)
@given(st.lists(st.integers(1, 20), min_size=2, max_size=8))
def test_planted_sets_are_found_among_many_cells(sizes):
    torch.manual_seed(0)
    owners = torch.arange(2100 + len(sizes)).repeat_interleave(torch.tensor(sizes + [1] * 2100))
    originals = F.interpolate(torch.rand(len(owners), 1, 8, 8), size=16, mode="bilinear")
    pixels = (240 * originals[owners] + 8 * torch.rand(len(owners), 1, 16, 16)).byte()
    found = {tuple(rows) for rows in copies.sets_of_copies(copies.edge_descriptors([pixels]))}
    planted = [np.flatnonzero(owners == k) for k, size in enumerate(sizes) if size > 1]
    assert found == set(map(tuple, planted))


@pytest.mark.parametrize(
    ("layout", "column", "patients"),
    [
        *(("{k}.png", "patient", 8), ("{k}.png", "visitor_no", 30), ("w{p}/{k}.png", None, 30)),
        *(("{k}.png", "visitor_no", 12), ("w{p}/{k}.png", None, 8), ("clip{p}_{n}.png", None, 8)),
    ],
)
def test_patients_stay_whole_when_each_has_a_number_of_their_own(layout, column, patients):
    owners = write(layout, patients)
    named = {column: lambda p, k: f"K{p}"} if column else {}
    manifest = table(owners, age=lambda p, k: 20.5 + p, **named)
    data = ImageData(manifest, targets="age", val_fraction=0)
    assert is_whole(data, owners)


@pytest.mark.parametrize(("name", "groups"), [("P17", 1), ("unknown", 12)])
def test_a_sites_only_patient_is_one_group(name, groups):
    manifest = table(write("{k}.png", 4), patient=lambda p, k: name)
    data = ImageData(manifest, val_fraction=0, test_fraction=0)
    assert len(np.unique(data.train.groups)) == groups
