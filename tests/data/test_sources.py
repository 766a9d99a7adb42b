import hashlib
import io
import json
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import long, rows, write_classes
from PIL import Image
from torchvision import datasets

from fedssl import ImageData, UsageError
from fedssl.data.holding_out import hold_out
from fedssl.data.sources.demo import make_demo


def png(shade):
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8), (shade, 0, 0)).save(buffer, "PNG")
    return {"bytes": buffer.getvalue(), "path": None}


def write_parquet(path, shades, image="img", label="label", names=("a", "b", "c")):
    """The red level identifies each image, and modulo 3 gives its class."""
    table = pa.table({image: [png(s) for s in shades], label: [s % 3 for s in shades]})
    features = {"info": {"features": {label: {"names": list(names)}}}}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), path)


def shades(split):
    return split.pixels[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("folder", "image", "label"), [("set", "img", "label"), ("set/data", "image", "fine_label")]
)
def test_parquet_keeps_each_image_with_its_label_and_split(folder, image, label):
    write_parquet(f"{folder}/train-00000-of-00002.parquet", range(30), image, label)
    write_parquet(f"{folder}/train-00001-of-00002.parquet", range(30, 60), image, label)
    write_parquet(f"{folder}/test-00000-of-00001.parquet", range(60, 72), image, label)
    data = ImageData("set", val_fraction=0.2)
    assert data.classes == ["a", "b", "c"]
    assert sorted(shades(data.train) + shades(data.val)) == list(range(60))
    assert sorted(shades(data.test)) == list(range(60, 72))
    assert data.val.labels.bincount().tolist() == [4, 4, 4]
    for split in (data.train, data.val, data.test):
        assert split.labels.tolist() == [shade % 3 for shade in shades(split)]


def test_parquet_labels_may_be_text_sparse_or_missing():
    for labels, classes, expected in [
        (["dog", "cat", None], ["cat", "dog"], [1, 0, -1]),
        ([7, 1000, -1], ["7", "1000"], [0, 1, -1]),
    ]:
        pq.write_table(
            pa.table({"image": [png(s) for s in range(9)], "label": labels * 3}), "x.parquet"
        )
        data = ImageData("x.parquet")
        assert data.classes == classes
        assert data.train.labels.tolist() == [expected[shade % 3] for shade in shades(data.train)]


def test_held_out_splits_and_limits_follow_the_data_seed_and_keep_classes_even():
    write_parquet("train.parquet", range(240))
    first, again, other = (ImageData("train.parquet", limit=12, seed=s) for s in (0, 0, 1))
    assert first.fingerprint() == again.fingerprint() != other.fingerprint()
    assert len({*shades(first.train), *shades(first.val), *shades(first.test)}) == 36
    assert first.train.labels.bincount().tolist() == [4, 4, 4]
    assert shades(ImageData("train.parquet", limit=12, val_fraction=0).test) == shades(first.test)


def test_folders_with_their_own_splits_share_one_class_numbering(tmp_path):
    for split, count in [("Train", 5), ("valid", 2), ("TEST", 3)]:
        write_classes(tmp_path / "set" / split, classes=3, per_class=count)
    shutil.rmtree("set/TEST/class0")
    data = ImageData("set")
    assert (len(data.train), len(data.val)) == (15, 6)
    assert data.test.labels.bincount().tolist() == [0, 3, 3]


@pytest.mark.parametrize(
    ("folders", "classes", "train_labels", "test_labels"),
    [
        ("seg_train/a seg_train/b seg_test/b", "ab", {0, 1}, {1}),
        ("train/a train/b unlabeled", "ab", {-1, 0, 1}, {0, 1}),
        ("train/a train/b test/a Unlabelled/2024", "ab", {-1, 0, 1}, {0}),
        ("train/a/images train/b/images test/images", "ab", {0, 1}, {-1}),
        ("train test", "", {-1}, {-1}),
        (
            "bullet_train test_tube zebra",
            ["bullet_train", "test_tube", "zebra"],
            {0, 1, 2},
            {0, 1, 2},
        ),
    ],
)
def test_common_folder_layouts(folders, classes, train_labels, test_labels):
    for folder in folders.split():
        Path("set", folder).mkdir(parents=True)
        for number in range(10):
            Path("set", folder, f"{number}.png").write_bytes(png(number)["bytes"])
    pq.write_table(pa.table({"file_name": ["0.png"]}), "set/metadata.parquet")
    data = ImageData("set", val_fraction=0)
    assert data.classes == list(classes)
    assert (set(data.train.labels.tolist()), set(data.test.labels.tolist())) == (
        train_labels,
        test_labels,
    )
    assert len(data.train) + len(data.test) == 10 * len(folders.split())


def test_a_folder_of_images_beside_the_splits_is_not_dropped_silently(tmp_path):
    for folder in ("train", "extra"):
        write_classes(tmp_path / "set" / folder, classes=2, per_class=3)
    with pytest.raises(UsageError, match="extra"):
        ImageData("set")


def test_a_class_may_be_called_train(tmp_path):
    write_classes(tmp_path / "vehicles", classes=2, per_class=5)
    Path("vehicles/class1").rename("vehicles/train")
    assert ImageData("vehicles").classes == ["class0", "train"]


def test_all_modes_sizes_and_letter_cases_arrive_as_they_look(tmp_path):
    folder = tmp_path / "set" / "only"
    folder.mkdir(parents=True)
    grey = Image.new("RGB", (40, 24), (102, 102, 102))
    for mode, name in [
        ("RGB", "a.JPG"),
        ("L", "b.JPEG"),
        ("CMYK", "c.jpg"),
        ("RGBA", "d.PNG"),
        ("P", "e.gif"),
    ]:
        grey.convert(mode).save(folder / name)
    Image.new("I;16", (9, 90), 102 * 257).save(folder / "f.png")
    Image.new("RGBA", (12, 12), (0, 0, 0, 153)).save(folder / "g.png")
    for junk in ("._a.JPG", "Thumbs.db", "notes.txt"):
        (folder / junk).write_text("not an image")
    (folder / "loop").symlink_to(folder.parent)
    data = ImageData("set", image_size=16)
    pixels = torch.cat([data.train.pixels, data.val.pixels, data.test.pixels])
    torch.testing.assert_close(pixels, torch.full((7, 3, 16, 16), 102).byte(), atol=2, rtol=0)


def test_a_flat_folder_trains_without_the_probe(image_folder, train, capsys):
    last = rows(train("--data.source", image_folder / "class0"))[-1]
    assert "rank/effective" in last
    assert "probe/accuracy" not in last
    assert "probe and kNN are off" in capsys.readouterr().out


def test_bad_data_is_named_in_one_line(tmp_path, refused):
    Path("empty").mkdir()
    write_classes(tmp_path / "broken", classes=2, per_class=5)
    cut = Path("broken/class1/3.png")
    cut.write_bytes(cut.read_bytes()[:200])
    write_parquet("cut/train.parquet", range(9))
    Path("cut/train.parquet").write_bytes(Path("cut/train.parquet").read_bytes()[:-20])
    pq.write_table(pa.table({"text": ["a"]}), "text.parquet")
    pq.write_table(pa.table({"img": [png(0)] * 8 + [{"bytes": b"?", "path": None}]}), "row.parquet")
    pq.write_table(pa.table({"img": pa.array([], pa.binary())}), "none.parquet")
    for source, words in [
        ("nowhere", "nowhere does not exist"),
        ("empty", "empty holds no images"),
        ("broken", str(cut)),
        ("cut", "train.parquet"),
        ("text.parquet", "['text']"),
        ("row.parquet", "row 8 of row.parquet"),
        ("none.parquet", "no training images"),
    ]:
        assert words in refused("--data.source", source)
    assert not Path("runs").exists()


def test_data_too_large_for_the_disk_is_refused_before_decoding(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**30))
    with pytest.raises(UsageError, match=r"GiB.*--data.image_size"):
        ImageData([np.zeros((8, 8), np.uint8)] * 600, image_size=1024, cache=True)


@pytest.mark.parametrize(
    ("name", "cls"), [("cifar10", datasets.CIFAR10), ("cifar100", datasets.CIFAR100)]
)
def test_cifar_is_read_through_torchvision(name, cls, tmp_path, monkeypatch):
    def store(file, content):
        path = tmp_path / cls.base_folder / file
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(pickle.dumps(content))
        return [file, hashlib.md5(path.read_bytes()).hexdigest()]

    planes = np.random.default_rng(0).integers(0, 256, (6, 3072), dtype=np.uint8)
    batch = {"data": planes, "labels" if name == "cifar10" else "fine_labels": list(range(6))}
    monkeypatch.setattr(cls, "train_list", [store("train", batch)])
    monkeypatch.setattr(cls, "test_list", [store("test", batch)])
    _, checksum = store(cls.meta["filename"], {cls.meta["key"]: list("abcdef")})
    monkeypatch.setattr(cls, "meta", cls.meta | {"md5": checksum})
    data = ImageData(name, root=str(tmp_path), val_fraction=0)
    assert data.classes == list("abcdef")
    assert np.array_equal(data.train.pixels.flatten(1), planes[data.train.labels])


@pytest.mark.parametrize("by_name", [False, True])
def test_tiny_imagenet_is_scored_on_its_annotated_validation_images(by_name):
    root, lines = Path("tiny-imagenet-200"), []
    for folder in ("train/n02/images", "train/n01/images", "val/images", "test/images"):
        (root / folder).mkdir(parents=True)
        for number in range(4):
            shade = {"train/n01": 10, "train/n02": 20}.get(folder[:9], 20 - 10 * (number % 2))
            (root / folder / f"x_{number}.JPEG").write_bytes(png(shade)["bytes"])
    lines = [f"x_{number}.JPEG\tn0{2 - number % 2}\t0\t0\t9\t9" for number in range(4)]
    (root / "val/val_annotations.txt").write_text("\r\n".join([*lines, ""]))
    (root / "train/n01/n01_boxes.txt").write_text("x_0.JPEG 0 0 9 9")
    data = ImageData("tiny_imagenet" if by_name else str(root), val_fraction=0, root=".")
    assert (data.classes, len(data.train), len(data.test)) == (["n01", "n02"], 8, 4)
    for split in (data.train, data.test):
        assert split.pixels[:, 0, 0, 0].tolist() == (10 + 10 * split.labels).tolist()


def test_stl10_trains_on_its_unlabelled_split_too(monkeypatch):
    monkeypatch.setattr(datasets.STL10, "_check_integrity", lambda self: True)
    (folder := Path("stl10_binary")).mkdir()
    image = np.random.default_rng(0).integers(0, 256, (3, 96, 96), dtype=np.uint8)
    for split, count in [("train", 10), ("test", 4), ("unlabeled", 30)]:
        np.stack([image.transpose(0, 2, 1)] * count).tofile(folder / f"{split}_X.bin")  # by column
        (np.arange(count, dtype=np.uint8) % 2 + 1).tofile(folder / f"{split}_y.bin")
    (folder / "class_names.txt").write_text("airplane\nbird\n")
    data = ImageData("stl10", root=".", val_fraction=0.2)
    assert sorted(data.train.labels.tolist()) == [-1] * 30 + [0] * 4 + [1] * 4
    assert sorted(data.val.labels.tolist()) == [0, 1]
    assert np.array_equal(data.test.pixels[0], image)


def test_cifar_is_downloaded_only_on_request_and_failure_is_one_line(monkeypatch, refused):
    attempts = []

    def fail(self):
        attempts.append(self)
        raise URLError("no route")

    monkeypatch.setattr(datasets.CIFAR10, "download", fail)
    assert "--data.download true" in refused("--data.source=cifar10", "--data.root=here")
    assert not attempts
    assert "no route" in refused("--data.source=cifar10", "--data.root=here", "--data.download")


def test_no_handwritten_digit_of_the_demo_lies_in_two_splits():
    splits = make_demo().splits
    parts = [*hold_out(splits["train"], 0.1, True, np.random.default_rng(0)), splits["test"]]
    originals = [set(part.groups) for part in parts]
    assert sum(map(len, originals)) == len(set.union(*originals)) == 1797


@pytest.mark.parametrize(("name", "classes"), [("cifar100", 100), *long(("cifar10", 10))])
def test_real_cifar_parquet(real_data, name, classes):
    data = ImageData(str(real_data / name), limit=1000)
    assert len(data.classes) == classes
    assert data.train.pixels.shape == (1000, 3, 32, 32)
    assert data.test.labels.bincount().tolist() == [1000 // classes] * classes
