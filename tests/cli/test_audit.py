import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import write_classes
from PIL import Image, ImageEnhance, ImageOps

from fedssl.cli import main
from fedssl.evaluation import cropped_copies, duplicates


@pytest.mark.parametrize("with_owners", [False, True])
def test_the_search_in_blocks_matches_the_whole_matrix(with_owners, monkeypatch):
    monkeypatch.setattr(duplicates, "_BLOCK", 7)
    bank, owners = F.normalize(torch.randn(30, 8)), torch.arange(30) % 3
    queries = bank if with_owners else F.normalize(torch.randn(20, 8))
    whole = queries @ bank.T
    if with_owners:
        whole[owners[:, None] == owners] = -2
    found = duplicates.nearest(queries, bank, owners if with_owners else None)
    torch.testing.assert_close(found, tuple(whole.max(dim=1)))


def pairs(kind):
    with Path("runs/audit/pairs.csv").open() as file:
        found = [row for row in csv.DictReader(file) if row["kind"] == kind]
    return {(Path(r["image"]).stem, Path(r["training_image"]).stem, r["exact"]) for r in found}


@pytest.mark.slow
def test_planted_copies_are_found_and_nothing_else(train, capsys):
    rng = np.random.default_rng(0)
    for split, count in [("train", 20), ("test", 4)]:
        for number in range(2 * count):
            (folder := Path("images", split, f"class{number % 2}")).mkdir(
                parents=True, exist_ok=True
            )
            blobs = Image.fromarray(rng.integers(0, 200, (8, 8, 3), dtype=np.uint8))
            blobs.resize((32, 32), Image.Resampling.BICUBIC).save(folder / f"{split}{number}.png")
    original = [Image.open(f"images/train/class0/train{2 * k}.png") for k in range(7)]
    original[0].save("images/test/class0/exact.png")
    original[1].save("images/test/class0/recompressed.jpg", quality=70)
    original[2].resize((24, 24)).save("images/test/class0/resized.png")
    ImageEnhance.Brightness(original[3]).enhance(1.2).save("images/test/class0/brighter.png")
    original[4].crop((5, 1, 31, 28)).save("images/test/class0/cropped.png")
    ImageOps.mirror(original[5]).save("images/test/class0/mirrored.png")
    ImageOps.mirror(original[6]).save("images/test/class0/wider.png")
    original[6].crop((1, 4, 27, 30)).save("images/train/class0/train12.png")
    run = train("--data.source=images", "--data.val_fraction=0")
    capsys.readouterr()
    assert main(["audit", str(run)]) == 0
    assert pairs("test") == {
        ("exact", "train0", "True"),
        ("recompressed", "train2", "False"),
        ("resized", "train4", "False"),
        ("brighter", "train6", "False"),
        ("cropped", "train8", "False"),
        ("mirrored", "train10", "False"),
        ("wider", "train12", "False"),
    }
    out = capsys.readouterr().out
    assert "7 of 15 test images (46.67%) have a copy in training; 1 are exact" in out
    assert "Probe accuracy on the rest" in out
    assert Path("runs/audit/pairs-test.png").exists()
    assert main(["audit", "--data.source=images", f"--embedder={run}", "--threshold=1"]) == 0
    assert pairs("test") == {("exact", "train0", "True")}


def test_only_copies_at_another_client_count_across_clients():
    for site in (0, 1):
        write_classes(Path(f"sites/{site}/train"), classes=1, per_class=5, size=32, seed=site)
        write_classes(Path(f"sites/{site}/test"), classes=1, per_class=1, size=32, seed=site + 2)
    shutil.copy("sites/0/train/class0/1.png", "sites/0/train/class0/same_site.png")
    shutil.copy("sites/0/train/class0/2.png", "sites/1/train/class0/other_site.png")
    assert main(["audit", "--data.source=sites", "--partition=Natural"]) == 0
    assert pairs("clients") == {("2", "other_site", "True"), ("other_site", "2", "True")}


def test_a_crop_and_its_whole_find_each_other_among_many_cells(monkeypatch):
    monkeypatch.setattr(cropped_copies, "_CLUSTER_SIZE", 4)
    images = F.interpolate(torch.rand(80, 5, 8, 8), size=32, mode="bicubic").clamp(0, 1)
    for part, whole in [(1, 0), (2, 4)]:  # of two clients, and of one
        images[part] = F.interpolate(images[None, whole, :, 3:29, :27], size=32, mode="bilinear")
    images[1], images[6:8] = images[1].flip(2), 0.5
    small = cropped_copies.thumbnails((255 * images).byte())
    scores, rows = cropped_copies.nearest_crops(small, small, torch.arange(80) % 2)
    assert (scores > cropped_copies.THRESHOLD).nonzero()[:, 0].tolist() == [0, 1]
    assert rows[:2].tolist() == [1, 0]
