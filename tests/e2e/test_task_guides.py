"""docs/guides/masks.md, docs/guides/defects.md and docs/guides/patients.md, command by command."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, blocks, long, summary, table
from shapes import (
    write_defect_sites,
    write_mask_sites,
    write_parts,
    write_patient_sites,
    write_volume,
)

import fedssl
from fedssl.cli import main

SMALL = (
    "encoder: tiny_vit\nencoder_blocks: null\ndata.image_size: 32\nwandb.mode: disabled\n"
    "method.hidden_dim: 16\nmethod.projection_dim: 8\nreport: {report}\n"
)


def run_guide(name, is_whole):
    """Only the whole guide exports, and draws a report."""
    Path("configs").mkdir()
    for config in ("masks", "defects", "adapt"):
        more = SMALL.format(report=is_whole) + "adapter: Frozen\nrounds: 1\n" * (config == "adapt")
        Path(f"configs/{config}.yaml").write_text(f"config: {ROOT}/configs/{config}.yaml\n{more}")
    for line in "".join(blocks(ROOT / f"docs/guides/{name}.md", "bash")).splitlines():
        arguments = shlex.split(line.replace("image_size 112", "image_size 32"))[1:]
        if is_whole or arguments[0] not in ("export", "inspect"):
            assert main(arguments + ["--report=false"] * (arguments[0] == "refit")) == 0


def assert_onnx_agrees(run):
    import onnxruntime

    session = onnxruntime.InferenceSession(f"{run}/export/classifier.onnx")
    images = torch.rand(3, 3, 32, 32)
    expected = fedssl.load_classifier(run).outputs(images)
    for name, found in zip(
        expected, session.run(list(expected), {"images": images.numpy()}), strict=True
    ):
        assert np.isclose(found, expected[name].detach(), atol=1e-3).mean() > 0.999


@pytest.mark.slow
def test_the_guide_to_masks():
    write_mask_sites(test=2)
    run_guide("masks", is_whole=True)
    assert summary("runs/more")["classifier/iou"] > 0.75
    assert len(list(Path("outlines").iterdir())) == 2
    suggested = [Path(row["file"].replace("images", "masks")) for row in table("next.csv")]
    assert [mask.exists() for mask in suggested] == [False] * 6
    assert 'id="outlines"' in Path("runs/masks/report.html").read_text()
    assert_onnx_agrees("runs/more")


@pytest.mark.slow
@pytest.mark.parametrize("is_whole", [False, *long(True)])
def test_the_guide_to_defects(is_whole):
    write_defect_sites(good=4, test=2)
    write_parts("sites/site0/train/good", 16, seed=5)
    run_guide("defects", is_whole)
    for file in ("predictions.csv", "own.csv"):
        assert [row["defect"] for row in table(file) if "stain" in row["file"]] == ["true"] * 2
    assert table("predictions.csv") != table("own.csv")
    shared, keener = (fedssl.load_classifier(f"runs/{n}").weight for n in ("defects", "keener"))
    assert keener.norm() > shared.norm()
    if is_whole:
        assert 'id="heat"' in Path("runs/defects/report.html").read_text()
        assert_onnx_agrees("runs/keener")


@pytest.mark.slow
@pytest.mark.parametrize("is_whole", [False, *long(True)])
def test_the_guide_to_patients(is_whole):
    write_patient_sites(train=6, test=2)
    for seed in range(4):
        write_volume("volumes", f"v{seed}", seed)
    run_guide("patients", is_whole)
    assert [row["label"] for row in table("predictions.csv")] == ["ill", "well"]
    assert summary("runs/volumes")["classifier/iou"] > 0.7
    assert len(table("volumes.csv")) == len(list(Path("outlines").glob("*.nii.gz"))) == 4
