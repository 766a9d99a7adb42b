"""Every kind of source, against one table of cases."""

import csv
import io
import json
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

from fedssl import ImageData, UsageError
from fedssl.data.holding_out import hold_out, stratified_order
from fedssl.data.sources import Listing, named, open_source


class Row(NamedTuple):
    """The red level identifies the image."""

    shade: int
    split: str
    label: str | None
    site: str | None

    @property
    def png(self):
        Image.new("RGB", (8, 8), (self.shade, 0, 0)).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def save(self, *folders):
        path = Path("set", *filter(None, folders), f"{self.shade}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.png)
        return path


def rows_of(text):
    """From `[site/]split:label,label`, with two images a label; `_` is no label."""
    rows = []
    for group in text.split():
        place, labels = group.split(":")
        site, _, split = place.rpartition("/")
        for label in labels.split(",") * 2:
            rows.append(Row(len(rows), split, label.strip("_") or None, site or None))
    return rows


def by_split(rows):
    splits = defaultdict(list)
    for row in rows:
        splits[row.split].append(row)
    return splits.items()


def cells(row, **more):
    return more | {"label": row.label} | ({"client": row.site} if row.site else {})


def write_rows(path, records):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        if path.endswith(".csv"):
            (writer := csv.DictWriter(file, records[0])).writeheader()
            writer.writerows(records)
        elif path.endswith(".jsonl"):
            file.writelines(json.dumps(record) + "\n" for record in records)
        else:
            pq.write_table(pa.Table.from_pylist(records), path)
    return path


def folders(rows):
    for row in rows:
        row.save(row.site, row.split, row.label)
    return "set"


def manifest(suffix, cell=str):
    return lambda rows: write_rows(
        f"list.{suffix}", [cells(r, image=cell(str(r.save())), split=r.split) for r in rows]
    )


def unloaded(path):
    return {"bytes": None, "path": path}


def metadata(suffix):
    def write(rows):
        for split, own in by_split(rows):
            records = [cells(row, file_name=row.save(split).name) for row in own]
            write_rows(f"set/{split}/metadata.{suffix}", records)
        return "set"

    return write


def hugging_face(pattern, image="image", label="label", form="bytes"):
    """With the schema that `datasets` 5.2 writes. Each split numbers only its own classes."""

    def stored(row):
        if form == "array":
            return np.asarray(Image.open(io.BytesIO(row.png))).tolist()
        return (
            unloaded(str(row.save().resolve()))
            if form == "path"
            else {"bytes": row.png, "path": None}
        )

    def write(rows):
        for split, own in by_split(rows):
            names = sorted({row.label for row in own} - {None}, reverse=split != "train")
            columns = {
                image: list(map(stored, own)),
                label: [names.index(row.label) if row.label else -1 for row in own],
            } | ({"client": [row.site for row in own]} if own[0].site else {})
            array = {"shape": [8, 8, 3], "dtype": "uint8", "_type": "Array3D"}
            features = {
                image: array if form == "array" else {"_type": "Image"},
                label: {"names": names, "_type": "ClassLabel"},
            }
            described = {"huggingface": json.dumps({"info": {"features": features}})}
            table = pa.table(columns, metadata=described)
            (path := Path("tables", pattern.format(split))).parent.mkdir(
                parents=True, exist_ok=True
            )
            if path.suffix == ".parquet":
                pq.write_table(table, path, row_group_size=3)
                continue
            for file in (path, path.with_name("cache-0a1b.arrow")):
                with pa.ipc.new_stream(str(file), table.schema) as stream:
                    stream.write_table(table)
        return "tables"

    return write


def one_parquet(rows):
    return write_rows("all.parquet", [cells(r, img=r.png, split=r.split) for r in rows])


class Numbered(list):
    """Gives (image, label, client), and names its classes as torchvision's sets do."""

    def __init__(self, rows):
        self.classes = sorted({row.label for row in rows} - {None})
        for row in rows:
            label = self.classes.index(row.label) if row.label else -1
            self.append((Image.open(io.BytesIO(row.png)), label, row.site))


def joined(rows):
    parts = [Numbered(rows[:1]), Numbered(rows[1:])]
    return Subset(ConcatDataset(parts), range(len(rows))[::-1])


SOURCES = {
    "folders": folders,
    "csv": manifest("csv"),
    "jsonl": manifest("jsonl"),
    "Dataset.to_csv": manifest("csv", lambda path: repr(unloaded(path))),
    "Dataset.to_json": manifest("jsonl", unloaded),
    **{f"metadata.{suffix}": metadata(suffix) for suffix in ("csv", "jsonl", "parquet")},
    "hub": hugging_face("data/{}-00000-of-00001.parquet"),
    "hub, converted": hugging_face("default/{}/0000.parquet"),
    "hub, any column names": hugging_face("{}.parquet", "photo", "species"),
    "hub, paths": hugging_face("{}.parquet", form="path"),
    "hub, arrays": hugging_face("{}.parquet", form="array"),
    "save_to_disk": hugging_face("{}/data-00000-of-00001.arrow"),
    "one parquet": one_parquet,
    "datasets": lambda rows: {split: Numbered(own) for split, own in by_split(rows)},
    "joined datasets": lambda rows: {split: joined(own) for split, own in by_split(rows)},
    "dictionaries": lambda rows: [cells(r, image=r.png, split=r.split) for r in rows],
}
# The rows, and the words of the one notice that they deserve.
CASES = {
    "plain": ("train:a,b val:a,b test:a,b", None),
    "test lacks a class": ("train:a,b,c test:b,c", None),
    "a class only in test": ("train:a,b test:b,z", "only in the test or validation set"),
    "dev and eval": ("train:a,b dev:a,b eval:a,b", None),
    "long names": ("Training:a,b validation:a,b TESTING:b", None),
    "some without labels": ("train:a,b,_ test:a,b", "?"),
    "an unlabelled split": ("train:a,b unlabeled:_ test:a,b", "?"),
    "not ASCII": ("train:猫,狗,≥50 test:猫,≥50", None),
    "sites": ("north/train:a,b south/train:b,c north/test:a south/test:c", None),
}
MEANS = {"dev": "val", "validation": "val", "eval": "test", "TESTING": "test"}
MEANS |= {"Training": "train", "unlabeled": "train"}


def read_back(data):
    return {
        Row(shade, name, [*data.classes, None][label], site)
        for name, split in {"train": data.train, "val": data.val, "test": data.test}.items()
        for shade, label, site in zip(
            split.pixels[:, 0, 0, 0].tolist(),
            split.labels.tolist(),
            [None] * len(split) if split.sites is None else np.array(data.site_names)[split.sites],
            strict=True,
        )
    }


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("case", CASES)
def test_each_image_arrives_with_its_split_class_and_site(case, source):
    text, notice = CASES[case]
    rows = rows_of(text)
    data = ImageData(SOURCES[source](rows), val_fraction=0, sites=case == "sites")
    assert read_back(data) == {row._replace(split=MEANS.get(row.split, row.split)) for row in rows}
    notes = [note for note in data.notes if notice != "?" or "-1 count as none" not in note]
    assert [notice in note for note in notes] == [True] * (notice not in (None, "?"))


@pytest.mark.parametrize("source", SOURCES)
def test_an_unknown_split_is_refused_or_announced(source):
    try:
        said = ImageData(SOURCES[source](rows_of("train:a,b holdout:a,b test:a"))).notes
    except UsageError as error:
        said = [str(error)]
    assert any("holdout" in line for line in said)


@pytest.mark.parametrize("source", SOURCES)
def test_spellings_of_a_class_count_as_one(source):
    data = ImageData(SOURCES[source](rows_of("train:cat,dog test:Cat,dog")), val_fraction=0)
    assert [name.lower() for name in data.classes] == ["cat", "dog"]
    assert data.test.labels.bincount().tolist() == [2, 2]


def test_image_folders_that_number_their_classes_apart_are_matched_by_name():
    folders(rows := rows_of("train:a,b,c test:b,c"))
    splits = {split: ImageFolder(f"set/{split}") for split in ("train", "test")}
    assert read_back(ImageData(splits, val_fraction=0)) == set(rows)


def test_bare_numbers_that_may_count_apart_get_a_notice():
    data = ImageData(one_parquet(rows_of("train:0,1,2 test:0,1")))
    assert ["matched by number" in note for note in data.notes] == [True]


@pytest.mark.parametrize(("real", "link"), [("val", "test"), ("test", "val")])
def test_a_split_that_is_a_link_to_another_leaves_both(real, link):
    folders(rows_of(f"train:a,b {real}:a,b"))
    Path("set", link).symlink_to(real)
    data = ImageData("set")
    assert (len(data.train), len(data.val), len(data.test)) == (4, 4, 4)
    assert data.notes == ["These are one folder, whose images are read twice: val and test."]


def test_no_visible_folder_is_skipped_without_a_notice():
    folders(rows_of("train:a,b test:a"))
    Path("set/train/empty").mkdir()
    Path("set/train/gone").symlink_to("nowhere")
    Path("set/train/b/again").symlink_to("../a")
    Path("set/train/b/loop").symlink_to("..")
    notes = " ".join(ImageData("set").notes)
    assert all(f"train/{name}" in notes for name in ("empty", "gone", "b/again", "b/loop"))


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.floats(0, 0.9), st.integers(0, 99))
def test_holding_out_leaves_each_class_an_image_and_changes_nothing_else(sizes, share, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    listing = Listing(list(range(len(labels))), labels)
    kept, held = hold_out(listing, share, True, np.random.default_rng(seed))
    assert set(kept.labels) == set(labels)
    wanted = round(share * len(labels))
    assert len(held) == min(wanted, len(labels) - len(sizes))
    plain = stratified_order(labels, np.random.default_rng(seed))
    if set(labels[plain[wanted:]]) == set(labels):
        assert held.items == sorted(plain[:wanted])


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.integers(0, 99))
def test_every_prefix_of_a_split_has_each_class_in_proportion(sizes, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    order = stratified_order(labels, np.random.default_rng(seed))
    assert sorted(order) == list(range(len(labels)))
    counts = (labels[order, None] == np.arange(len(sizes))).cumsum(axis=0)
    # Some share t of the way through, every class has given within one image of t x its size.
    assert (((counts - 1) / sizes).max(axis=1) <= ((counts + 1) / sizes).min(axis=1)).all()


def test_rare_classes_are_trained_on():
    examples = [(np.zeros((8, 8), np.uint8), label) for label in [0] * 60 + [1, 2, 2]]
    assert set(ImageData(examples).train.labels.tolist()) == {0, 1, 2}


def manifest_in(encoding, labels):
    lines = [f"{row.save()},{row.label}" for row in rows_of(f"train:{labels}")]
    Path("list.csv").write_bytes("\n".join(["path,label", *lines]).encode(encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("labels", ["猫,狗", "≥50,<50", "é,Ã©", "한,글", "😀,À"])
def test_unicode_is_never_doubted(encoding, labels):
    manifest_in(encoding, labels)
    source = open_source("list.csv", Path(), download=False)
    assert (set(source.classes), source.notes) == (set(labels.split(",")), [])


@pytest.mark.parametrize(
    ("encoding", "labels"), [("shift_jis", "猫,犬"), ("cp1251", "кот,пёс"), ("cp1252", "é,€")]
)
def test_another_encoding_gets_a_notice_and_can_be_named(encoding, labels):
    manifest_in(encoding, labels)
    assert ["--data.encoding" in note for note in ImageData("list.csv").notes] == [True]
    data = ImageData("list.csv", encoding=encoding)
    assert (set(data.classes), data.notes) == (set(labels.split(",")), [])


@pytest.mark.parametrize("name", ["klingon", "utf-8", "hex", "undefined"])
def test_a_wrong_encoding_is_one_line(name, refused):
    manifest_in("cp1251", "кот,пёс")
    assert "--data.encoding" in refused("--data.source=list.csv", f"--data.encoding={name}")


@pytest.mark.parametrize("source", ["csv", "one parquet", "dictionaries"])
def test_a_gap_in_the_client_column_is_no_site(source):
    with pytest.raises(UsageError, match="gives no client"):
        ImageData(SOURCES[source](rows_of("NA/train:a,b NaN/train:a,b")), sites=True)


def test_processes_that_share_a_root_download_once(monkeypatch):
    downloads = []

    def fetch(root, download):
        if not (root / "archive").exists():
            downloads.append(download)
            time.sleep(0.05)
            (root / "archive").touch()

    monkeypatch.setitem(named.NAMED, "cifar10", fetch)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: named.read_named("cifar10", Path("root"), True), range(3)))
    assert downloads == [True]
