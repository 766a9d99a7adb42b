from pathlib import Path

import pytest
import torch
from helpers import write_classes

import fedssl
from fedssl.errors import UsageError

NAN = torch.nan


@pytest.fixture(autouse=True)
def images():
    write_classes(Path("made"), 1, 6).joinpath("class0").rename("images")


def read(*texts, **options):
    for number, text in enumerate(texts):
        Path(f"{number}.csv").write_text(text)
    tables = [f"{number}.csv" for number in range(len(texts))]
    data = fedssl.ImageData("images", labels=tables, val_fraction=0, test_fraction=0, **options)
    order = sorted(range(6), key=data.train.names.__getitem__)
    if data.targets:
        return [(t.name, t.is_number) for t in data.targets], data.train.values[order]
    return [[*data.classes, None][label] for label in data.train.labels[order]]


@pytest.mark.parametrize("name", ["{}", "{}.png", "images/{}.png", "images\\{}.PNG", "{}.0"])
def test_a_row_finds_its_image_however_it_is_named(name):
    text = f"id,label\n{name.format(1)},a\n{name.format(2)},b\n{name.format(3)},\n"
    assert read(text) == [None, "a", "b", None, None, None]


def test_a_later_table_corrects_an_earlier_one():
    assert read("file,label\n0,a\n1,a\n", "file,label\n0,\n1,b\n")[:3] == ["a", "b", None]


def test_columns_of_findings_and_numbers_with_gaps():
    text = "id;rust;Miner;size\n0;1;no;1,5\n1;0;;2\n2;;yes;-1\n"
    targets, values = read(text, targets="rust,miner,size")
    assert targets == [("rust", False), ("miner", False), ("size", True)]
    expected = torch.tensor([[1, 0, 1.5], [0, NAN, 2], [NAN, 1, -1], [NAN] * 3])
    torch.testing.assert_close(values[:4], expected, equal_nan=True)


@pytest.mark.parametrize("mark", "|;")
def test_findings_in_one_cell(mark):
    targets, values = read(f'file,label\n0,"a{mark}b"\n1,b\n2,none\n')
    assert targets == [("a", False), ("b", False)]
    expected = torch.tensor([[1, 1], [0, 1], [0, 0], [NAN, NAN]])
    torch.testing.assert_close(values[:4], expected, equal_nan=True)


@pytest.mark.parametrize(
    ("text", "targets", "message"),
    [
        ("file,label\n0,a\n9,b\n", None, "3 of 0.csv names '9', which is no image"),
        ("file,label\n0,a\n0.png,b\n", None, "3 of 0.csv says b where .*2 of 0.csv says a"),
        ("file,rust,miner\n0,1,0\n", None, "give --data.targets, from rust.*miner"),
        ("file,rust,miner\n0,1,0\n", "rust,minor", "minor is no column"),
        ("file,a,b\n0,1,0\n1,maybe,0\n", "a:finding,b", "3 of 0.csv has 'maybe' for a"),
    ],
)
def test_what_is_ambiguous_is_named(text, targets, message):
    with pytest.raises(UsageError, match=message):
        read(text, targets=targets)


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("list.csv", "\"{{'bytes': None, 'path': 'images/{0}.png'}}\",{0}"),
        ("list.jsonl", '{{"image": {{"bytes": null, "path": "images/{0}.png"}}, "size": {0}}}'),
    ],
)
def test_a_table_that_hugging_face_wrote_has_columns_to_predict(name, line):
    header = ["image,size"] if name.endswith(".csv") else []
    Path(name).write_text("\n".join([*header, *map(line.format, range(6))]))
    data = fedssl.ImageData(name, targets=["size:number"], val_fraction=0, test_fraction=0)
    assert data.train.values[:, 0].tolist() == [int(Path(n).stem) for n in data.train.names]


def test_json_lines_that_name_no_files_are_refused():
    Path("labels.jsonl").write_text('{"photo": "0.png", "label": "a"}')
    with pytest.raises(UsageError, match=r"line 1 of labels\.jsonl has no path"):
        fedssl.ImageData("images", labels=["labels.jsonl"])


def test_a_name_that_two_folders_have_is_refused():
    write_classes(Path("images/more"), 1, 1)
    with pytest.raises(UsageError, match="give its path"):
        read("id,label\n0,a\n")


@pytest.mark.parametrize("way", ["manifest", "table", "two sites"])
def test_patients_that_only_folders_or_several_sites_tell_stay_whole(way):
    files = sorted(write_classes(Path("scans"), 20, 4).glob("*/*"))
    rows = [f"{file},{'ab'[k // 4 % 2]}" for k, file in enumerate(files)]
    if way == "two sites":
        rows = [f"{row},s{k % 2},{k // 4}" for k, row in enumerate(rows)]
    header = "path,label" + ",site,patient" * (way == "two sites")
    Path("all.csv").write_text("\n".join([header, *rows]))
    source, more = ("scans", {"labels": ["all.csv"]}) if way == "table" else ("all.csv", {})
    data = fedssl.ImageData(source, **more)
    train, test = ({Path(name).parent for name in own.names} for own in (data.train, data.test))
    assert (data.classes, len(test), train & test) == (["a", "b"], 4, set())
