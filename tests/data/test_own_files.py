"""Images, manifests and site folders as users bring them."""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import fitted, summary, write_classes
from PIL import Image, ImageCms
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import fedssl
from fedssl.cli import main
from fedssl.data.decoding import Corrupt, decode, decoding
from fedssl.data.sources import open_source

UPRIGHT = np.kron([[40, 100], [160, 220]], np.ones((16, 16))).astype(np.uint8)


def quarters(path):
    with decoding():
        return decode(str(path), str(path), 32)[:, 8::16, 8::16].astype(int)


def sideways(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.fromarray(np.rot90(UPRIGHT)).convert("RGB")
    # The encoder is not registered with Pillow, so that it cannot stand in for the decoder.
    writer = pillow_heif.from_pillow(image) if name.endswith(".heic") else image
    writer.save(name, exif=exif.tobytes())


WRITERS = {
    "phone.jpg": sideways,
    "phone.heic": sideways,
    "phone.webp": sideways,
    "phone.tif": sideways,
    "web.avif": lambda n: Image.fromarray(UPRIGHT).convert("RGB").save(n),
    "print.jpg": lambda n: Image.fromarray(UPRIGHT).convert("CMYK").save(n),
    "misnamed.jpg": lambda n: Image.fromarray(UPRIGHT).save(n, "PNG"),
    "sixteen.png": lambda n: Image.fromarray(UPRIGHT.astype(np.uint16) * 257).save(n),
    "big_endian.tif": lambda n: Image.fromarray((UPRIGHT.astype(int) * 257).astype(">u2")).save(n),
    "float.tif": lambda n: Image.fromarray(UPRIGHT.astype(np.float32) / 255).save(n),
    "pages.tif": lambda n: Image.fromarray(UPRIGHT).save(
        n, save_all=True, append_images=[Image.new("L", (32, 32))]
    ),
    "clear.png": lambda n: Image.merge(
        "LA", [Image.new("L", (32, 32)), Image.fromarray(255 - UPRIGHT)]
    ).save(n),
    "wide.bmp": lambda n: Image.fromarray(np.pad(UPRIGHT, [(0, 0), (20, 20)])).save(n),
    "bad_profile.png": lambda n: Image.fromarray(UPRIGHT).save(n, icc_profile=b"junk"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_image_looks_as_in_a_viewer(name):
    WRITERS[name](name)
    assert np.abs(quarters(name) - [[40, 100], [160, 220]]).max() <= 3


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    Image.new("RGB", (32, 32), (255, 0, 0)).save("blue.png", icc_profile=swapped)
    assert np.abs(quarters("blue.png")[:, 0, 0] - [0, 0, 255]).max() <= 3


def test_an_image_over_the_limit_is_refused_from_its_header():
    Image.new("L", (1, 1)).save("huge.png")
    content = bytearray(Path("huge.png").read_bytes())
    content[16:24] = struct.pack(">II", 20_000, 20_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("huge.png").write_bytes(content)
    with pytest.raises(Corrupt, match=r"huge\.png.*limit of 250 million"):
        quarters("huge.png")


def test_a_corrupt_image_is_named_or_skipped_and_clutter_is_ignored(tiny, train, refused, capsys):
    root = write_classes(Path("images"), classes=2, per_class=10)
    (root / "class0/torn.png").write_bytes((root / "class0/0.png").read_bytes()[:200])
    for clutter in ("class0/._0.png", "class0/Thumbs.db", ".DS_Store", "__MACOSX/class0/1.png"):
        (root / clutter).parent.mkdir(parents=True, exist_ok=True)
        (root / clutter).write_bytes(b"junk")
    assert "torn.png" in refused(*tiny, "--data.source=images")
    train("--data.source=images", "--data.skip_corrupt")
    assert "1 corrupt images are skipped: images/class0/torn.png" in capsys.readouterr().out


CLEAN = "path,label,client,split\na/é.png,cat,1,train\na/b.png,,2,train\na/c.png,dog,1,test\n"
SAVED = {
    "excel": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "My images,,,\n,,,\n" + CLEAN.replace("train\n", "train\n,,,\n\n"),
    "other words": CLEAN.replace("path,label,client", "File Name, Class, Site").replace(
        "tra", "TRA"
    ),
    "windows paths": CLEAN.replace("a/b.png", "A\\B.PNG"),
    "full-width": CLEAN.replace("cat,1,train", "cat,\uff11,\uff54rain"),
    "mac accents": CLEAN.replace("é", "e\u0301"),
    "pandas": CLEAN.replace(",1,", ",1.0,").replace(",,", ",NaN,"),
}
FILES = {name: text.encode() for name, text in SAVED.items()} | {
    "clean": CLEAN.encode(),
    "windows": CLEAN.encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
}


@pytest.fixture
def listed_images():
    Path("a").mkdir()
    for name in "ébc":
        Image.new("RGB", (8, 8)).save(f"a/{name}.png")


@pytest.mark.usefixtures("listed_images")
@pytest.mark.parametrize("name", FILES)
def test_a_manifest_reads_the_same_however_it_was_saved(name):
    Path("list.csv").write_bytes(FILES[name])
    source = open_source("list.csv", Path(), download=False)
    found = {k: (s.items, s.labels.tolist(), s.sites.tolist()) for k, s in source.splits.items()}
    assert (source.classes, list(map(int, source.sites))) == (["cat", "dog"], [1, 2])
    assert found == {
        "train": (["a/b.png", "a/é.png"], [-1, 0], [1, 0]),
        "test": (["a/c.png"], [1], [0]),
    }


@pytest.mark.usefixtures("listed_images")
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a/b.png,cat\n", "no header"),
        (CLEAN + "a/x.png,cat,1,train\n", "line 5 of list.csv names 'a/x.png'"),
        (CLEAN + "a/b.png,cat,2,test\n", "again"),
        (CLEAN.replace("test", "holdout"), "the split 'holdout'"),
        (CLEAN.replace("dog", "dog, small"), "more cells"),
    ],
)
def test_an_ambiguous_manifest_names_the_cause(text, words, refused):
    Path("list.csv").write_text(text, "utf-8")
    assert words in refused("--data.source=list.csv")


@pytest.mark.usefixtures("listed_images")
@pytest.mark.parametrize("spelling", ["CAT", "cat.", "\uff43\uff41\uff54"])
def test_spellings_of_one_class_count_as_one_with_a_notice(spelling):
    Path("list.csv").write_text(CLEAN.replace("dog", spelling), "utf-8")
    source = open_source("list.csv", Path(), download=False)
    assert len(source.classes) == 1
    assert "several spellings" in source.notes[0]


@pytest.mark.slow
def test_folders_a_manifest_and_parquet_give_the_same_sites(train, capsys):
    for site, count in [("north", 10), ("south", 15)]:
        write_classes(Path("sites", site), classes=2, per_class=count, seed=count)
    files = sorted(Path("sites").rglob("*.png"))
    lines = [f"{file},{file.parts[2]},{file.parts[1]}" for file in files]
    Path("list.csv").write_text("\n".join(["path,label,client", *lines]))
    columns = {
        "image": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
        "label": [file.parts[2] for file in files],
        "client_id": [file.parts[1] for file in files],
    }
    pq.write_table(pa.table(columns), "all.parquet")
    read = [fedssl.ImageData(name, sites=True) for name in ("sites", "list.csv", "all.parquet")]
    assert len({data.fingerprint() for data in read}) == 1
    for site, rows in zip(["north", "south"], fedssl.Natural()(read[0].train).members, strict=True):
        assert {Path(read[0].train.names[row]).parts[1] for row in rows} == {site}
    assert summary(train("--data.source=list.csv", "--partition=Natural"))["train/images"] == 36
    assert main(["inspect", "--data.source=sites", "--partition=Natural"]) == 0
    assert ["south", "22", "22", "2"] in map(str.split, capsys.readouterr().out.splitlines())
    assert Path("runs/inspect/views.png").exists()


def test_natural_needs_sites_and_has_a_limit(image_folder, refused, monkeypatch):
    shutil.copytree(image_folder / "class0", "flat")
    assert "no site's folder" in refused("--data.source=flat", "--partition=Natural")
    monkeypatch.setattr("fedssl.data.splits.MAX_CLIENTS", 2)
    assert "limit of 2" in refused(f"--data.source={image_folder}", "--partition=Natural")


@pytest.mark.parametrize("transform", [None, ToTensor(), np.asarray])
def test_any_torch_dataset_gives_its_images(transform, image_folder, data):
    assert (
        fedssl.ImageData(ImageFolder(image_folder, transform)).fingerprint() == data.fingerprint()
    )


def test_a_dataset_without_labels_trains_and_a_normalised_one_is_refused():
    assert fitted(fedssl.ImageData(TensorDataset(torch.rand(30, 1, 16, 16)))).current_epoch == 2
    with pytest.raises(fedssl.UsageError, match="Normalize"):
        fedssl.ImageData(TensorDataset(torch.randn(30, 3, 16, 16)))


def test_a_held_out_site_is_the_whole_test_set():
    write_classes(Path("sites/a/train"), classes=2, per_class=10)
    write_classes(Path("all/test/b"), classes=2, per_class=3)
    lines = [f"{f},{f.parent.name},{f.parts[0]},{f}" for f in Path().rglob("*.png")]
    Path("list.csv").write_text("\n".join(["path,label,client,split", *lines]))
    data = fedssl.ImageData("list.csv", sites=True, val_fraction=0)
    assert (len(data.train), len(data.test)) == (20, 6)


def test_unlabelled_images_that_are_named_for_testing_get_a_notice():
    for split in ("train", "test"):
        write_classes(Path("set", split), classes=2, per_class=5)
    write_classes(Path("flat"), classes=1, per_class=3, seed=1)
    Path("flat/class0").rename("set/test_unlabelled")
    assert any("test_unlabelled are trained on" in note for note in fedssl.ImageData("set").notes)


def test_splits_inside_a_wrapper_are_found_and_stray_ones_are_noted():
    write_classes(Path("unzipped/set/train"), classes=2, per_class=5)
    write_classes(Path("unzipped/set/test"), classes=2, per_class=2)
    pq.write_table(pa.table({"features": [1]}), "unzipped/features.parquet")
    data = fedssl.ImageData("unzipped", val_fraction=0)
    assert (len(data.train), len(data.test), len(data.classes)) == (10, 4, 2)
    Path("unzipped/set/train/class1").rename("unzipped/set/train/test")
    assert "named test are trained on" in fedssl.ImageData("unzipped/set/train").notes[0]


@pytest.mark.usefixtures("listed_images")
def test_a_label_that_counts_as_none_is_noted():
    Path("list.csv").write_text(CLEAN.replace("dog", "NA"), "utf-8")
    assert "NA count as none" in open_source("list.csv", Path(), download=False).notes[0]
