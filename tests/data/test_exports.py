"""Workbooks, the exports of labelling tools, and folders that hold more than classes."""

import csv
import json
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from helpers import write_classes
from PIL import Image

from fedssl import ImageData, UsageError

NAMES = ["a leaf (1).png", "b.png", "c.png"]


def save(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".png", ".jpg"):
            Image.new("RGB", (8, 8)).save(path)
        else:
            path.write_text("0 0.5 0.5 0.1 0.1")


def read(source, **options):
    """What is known of each training image, in the order of their names."""
    data = ImageData(source, test_fraction=0, val_fraction=0, **options)
    order = np.argsort([Path(name).name for name in data.train.names])
    if not data.targets:
        return [[*data.classes, None][label] for label in data.train.labels[order]]
    columns = data.train.values[order].T.tolist()
    return {target.name: own for target, own in zip(data.targets, columns, strict=True)}


@pytest.fixture
def images():
    save(*(f"images/{name}" for name in NAMES))


@pytest.fixture
def book(images):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Leaves")
    for row in [["Survey"], [], ["File Name", "label", "cover"]]:
        sheet.append(row)
    for name, label, cover in zip(NAMES, [1, 2, None], [0.125, 0.07, 1], strict=True):
        sheet.append([name, label, cover])
        sheet.cell(sheet.max_row, 3).number_format = "0.0%"
    return book


def test_a_workbook_serves_as_manifest_as_labels_and_in_a_folder(book):
    book.save("images/survey.xlsx")
    assert read("images/survey.xlsx") == ["1", "2", None]
    assert read("images", labels=["images/survey.xlsx"]) == ["1", "2", None]
    assert read("images", targets=["cover"]) == {"cover": [12.5, 7, 100]}


def test_formulas_that_were_never_worked_out_are_refused(book):
    book["Leaves"]["C5"] = "=B5*2"
    book.save("images/survey.xlsx")
    with pytest.raises(UsageError, match=r"row 5 .* formula '=B5\*2' without its value"):
        read("images/survey.xlsx")


def test_two_sheets_of_images_are_refused(book):
    book.copy_worksheet(book["Leaves"])
    book.save("survey.xlsx")
    with pytest.raises(UsageError, match="sheets 'Leaves' and 'Leaves Copy'"):
        read("survey.xlsx")


def test_a_workbook_that_unpacks_to_too_much_is_refused(book, monkeypatch):
    monkeypatch.setattr("fedssl.data.sources.workbooks._MAX_UNPACKED_MIB", 1)
    book.save("survey.xlsx")
    with zipfile.ZipFile("survey.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", b" " * 2**21)
    with pytest.raises(UsageError, match="unpacks to over the limit"):
        read("survey.xlsx")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xlsx", "file,label", "save it again as .xlsx"),
        ("a.xls", "", "save it as .xlsx"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"a":' * 100_000, "nested too deeply"),
        ("a.json", '{"images": [], "annotations": []}', "COCO"),
        ("a.json", '[{"data": {}, "annotations": [1]}]', "no task of Label Studio"),
        ("a.json", '[{"image": "b.png", "label": [{"x": 1}]}]', "boxes"),
        ("a.xml", "<a>" * 100_000, "nested over"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "cannot read"),
        ("a.xml", '<annotations><image name="b.png"><box/></image></annotations>', "boxes"),
    ],
    ids=range(10),
)
@pytest.mark.usefixtures("images")
def test_a_table_that_cannot_be_used_names_the_cause(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(UsageError, match=message):
        read("images", labels=[name])


ADDRESSES = {
    "upload": ["/data/upload/3/0a1b2c3d-a_leaf_1.png", "/data/upload/3/12345678-{}"],
    "local": ["/data/local-files/?d=old/a%20leaf%20%281%29.png", "/data/local-files/?d=old/{}"],
    "bucket": ["s3://bucket/images/a leaf (1).png", "https://example.org/images/{}?token=1"],
}


def write_label_studio(form, addresses, choices):
    files = [addresses[0], *map(addresses[1].format, NAMES[1:])]
    tasks, records = [], []
    for number, (file, own) in enumerate(zip(files, choices, strict=True)):
        result = [{"from_name": "disease", "type": "choices", "value": {"choices": own}}]
        skipped = {"id": 9, "was_cancelled": True, "result": []}
        annotations = [{"id": number, "result": result}, skipped]
        tasks.append({"id": number, "data": {"image": file}, "annotations": annotations})
        value = own[0] if len(own) == 1 else {"choices": own}
        value = json.dumps(value) if form == "csv" and len(own) > 1 else value
        kept = {"annotation_id": number, "annotator": 1, "id": number, "lead_time": 1.5}
        records.append(kept | {"disease": value, "image": file})
    path = Path("export.csv" if form == "csv" else "export.json")
    with path.open("w", newline="") as file:
        if form == "csv":
            writer = csv.DictWriter(file, records[0], quoting=csv.QUOTE_NONNUMERIC)
            writer.writeheader()
            writer.writerows(records)
        else:
            json.dump(tasks if form == "json" else records, file)
    return path


@pytest.mark.usefixtures("images")
@pytest.mark.parametrize("addresses", ADDRESSES)
@pytest.mark.parametrize("form", ["csv", "json", "json-min"])
def test_label_studios_exports(form, addresses):
    table = write_label_studio(form, ADDRESSES[addresses], [["rust"], ["miner"], ["rust"]])
    assert read("images", labels=[table]) == read(table) == ["rust", "miner", "rust"]
    table = write_label_studio(form, ADDRESSES[addresses], [["a", "b"], ["c"], ["c"]])
    expected = {"a": [1, 0, 0], "b": [1, 0, 0], "c": [0, 1, 1]}
    assert read("images", labels=[table]) == read(table) == expected


def test_cvats_folder_without_a_label_is_no_class():
    save("set/cat/a.png", "set/dog/b.png", "set/no_label/c.png")
    assert read("set") == ["cat", "dog", None]


def test_cvats_tags_label_the_images_beside_them():
    save("set/images/x/a.png", "set/images/y/a.png", "set/images/y/c.png")
    Path("set/annotations.xml").write_text(
        """<annotations><version>1.1</version><meta><task><name>pets</name></task></meta>
        <image id="0" name="x/a.png"><tag label="cat"><attribute name="age">1.5</attribute></tag>
        </image><image id="1" name="y/a.png"><tag label="dog"/></image>
        <image id="2" name="y/c.png"/></annotations>"""
    )
    data = ImageData("set", test_fraction=0, val_fraction=0)
    labels = [[*data.classes, None][k] for k in data.train.labels[np.argsort(data.train.names)]]
    assert labels == ["cat", "dog", None]
    assert np.nansum(read("set", targets=["age"])["age"]) == 1.5


@pytest.mark.parametrize(
    ("second", "expected"),
    [("0, 1", ["Dry Skin", "Site", None]), ("1, 1", {"Dry Skin": [1, 1, np.nan]})],
)
def test_roboflows_table_of_classes(second, expected):
    names = [f"{name}_jpg.rf.{'0a' * 16}.jpg" for name in "abc"]
    save(*(f"set/train/{name}" for name in names))
    lines = map("{}, {}".format, names, ["1, 0, 0", f"{second}, 0", "0, 0, 1"])
    Path("set/train/_classes.csv").write_text(
        "\n".join(["filename, Dry Skin, Site, Unlabeled", *lines])
    )
    if isinstance(expected, dict):
        expected = expected | {"Site": [0, 1, np.nan]}
    np.testing.assert_equal(read("set"), expected)


def test_every_kind_of_file_that_is_left_out_is_counted():
    others = "a.nrrd b.NRRD c.mp4 d.tar.gz e.xyz f.xyz README Thumbs.db"
    save("set/a.png", "set/b.png", *(f"set/{name}" for name in others.split()))
    assert [note.partition(" left out")[0] for note in ImageData("set").notes] == [
        "1 .mp4 files are",
        "2 .nrrd files are",
        "1 .tar.gz files are",
        "3 files are no images, and are",
    ]


def test_a_folder_of_only_videos_says_what_to_do():
    save("set/a.mp4", "set/b.mp4", "set/a.txt")
    with pytest.raises(UsageError, match=r"only \.mp4 files: save their frames"):
        ImageData("set")


@pytest.mark.parametrize(
    ("image", "other", "message"),
    [
        ("images/train/{}.jpg", "labels/train/{}.txt", "detection"),
        ("train/images/{}.jpg", "train/labels/{}.txt", "detection"),
        ("obj_train_data/{}.jpg", "obj_train_data/{}.txt", "detection"),
    ],
)
def test_a_layout_for_boxes_is_refused_with_a_remedy_that_works(image, other, message):
    save(*(f"set/{pattern.format(k)}" for pattern in (image, other) for k in range(3)))
    with pytest.raises(UsageError, match=f"{message} is not supported") as refusal:
        ImageData("set")
    assert read(str(refusal.value).partition("give ")[2].split()[0]) == [None] * 3


@pytest.mark.parametrize(
    ("image", "mask"), [("{}/a.png", "{}/a_mask.png"), ("{}/images/a.png", "{}/masks/a.png")]
)
def test_masks_within_classes_are_left_out(image, mask):
    save(*(f"set/{pattern.format(name)}" for pattern in (image, mask) for name in ("ill", "well")))
    assert sorted(read("set")) == ["ill", "well"]
    assert "2 masks are left out" in " ".join(ImageData("set").notes)


def test_faces_with_and_without_a_mask_are_two_classes():
    save(*(f"set/{name}/{k}.png" for name in ("mask", "no_mask") for k in range(2)))
    assert sorted(read("set")) == ["mask", "mask", "no_mask", "no_mask"]


def test_captions_beside_their_images_are_no_boxes():
    for image in write_classes(Path("set"), 1, 4).rglob("*.png"):
        image.with_suffix(".txt").write_text("a photo of a leaf")
    assert ImageData("set").classes == ["class0"]


def test_a_small_workbook_that_swells_is_refused_before_it_is_parsed():
    with zipfile.ZipFile("labels.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/styles.xml", "<xf/>" * 1_000_000)
    with pytest.raises(UsageError, match="over 100 times its size"):
        ImageData("labels.xlsx")
