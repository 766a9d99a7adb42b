"""docs/guides/adapt.md, command by command, and with the hub also what pretraining gives."""

import csv
from pathlib import Path

import pytest
import timm
from helpers import ROOT, blocks, rows, run_example, summary
from safetensors.torch import save_file

from fedssl.cli import main

PAGE = ROOT / "docs/guides/adapt.md"
MAKE, THREE_COMMANDS, MORE, *_ = blocks(PAGE, "bash")


def run(block):
    for line in block.splitlines():
        assert main(line.split()[1:]) == 0


def shorten_the_config(more):
    Path("configs").mkdir()
    Path("configs/adapt.yaml").write_text(f"config: {ROOT}/configs/adapt.yaml\n{more}")


@pytest.mark.slow
def test_the_guide_goes_from_site_folders_to_predictions():
    save_file(timm.create_model("test_vit").state_dict(), "small.safetensors")
    shorten_the_config(
        "encoder: timm/test_vit\nencoder_weights: small.safetensors\n"
        "encoder_blocks: [2, 3]\ndata.image_size: 32\nwandb.mode: disabled\n"
    )
    assert MAKE.split()[1] == "examples/few_label_sites.py"
    run_example("few_label_sites", source="demo", images=200, labels=5)
    run(THREE_COMMANDS + MORE)
    exec(*blocks(PAGE, "python"), scope := {})
    predicted = list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))
    assert len(predicted) == len(list(Path("sites/site1/unlabelled").iterdir()))
    assert {*scope["labels"], *(row["label"] for row in predicted)} <= set("0123456789")
    assert summary("runs/adapted").keys() >= {"sites/untouched", "sites/frozen", "sites/own"}
    assert "classifier/spectral" in summary("runs/adapted")
    assert Path("runs/adapted/export/classifier.onnx").exists()


@pytest.mark.parametrize(
    ("encoder", "size", "least"),
    [("facebook/dinov2-small", 56, 0.45), ("timm/resnet18.a1_in1k", 64, 0.35)],
)
@pytest.mark.long
def test_default_rounds_keep_what_a_hub_model_knows(hub, real_data, encoder, size, least):
    from fedssl.options.layers import read_arguments
    from fedssl.run.building import configure, make_run

    flags = (
        f"--encoder={encoder} --data.source={real_data}/cifar10 --data.image_size={size} "
        "--data.limit=200 --data.val_fraction=0 --partition.clients=2 --batch_size=16 "
        "--local_steps=2 --rounds=2 --out=run --report=false --wandb.mode=disabled"
    )
    config = configure(read_arguments(flags.split()))
    make_run(config, measures=[config.make("classifier")]).fit()
    first, last = (rows("run")[round]["classifier/accuracy"] for round in (0, 2))
    assert first > least
    assert last > first - 0.03
