"""Records what a release does, for `test_released.py`. Run it with that release importable.

python tests/released/record.py FOLDER
"""

import json
import sys
from contextlib import chdir
from pathlib import Path

import torch

from fedssl.cli import main

FLAGS = [
    *("--data.limit=48", "--data.image_size=16", "--encoder=tiny_cnn", "--method.hidden_dim=8"),
    *("--method.projection_dim=4", "--partition=LabelSkew", "--partition.clients=3"),
    *("--clients_per_round=2", "--batch_size=8", "--rounds=3", "--lr=0.01", "--server=FedAvg"),
    *("--accelerator=cpu", "--wandb.mode=disabled", "--report=false"),
]
CASES = {
    "simclr": ["--method.user_verification=1"],
    "byol": ["--method=BYOL"],
    "fedema": ["--config=configs/baselines/fedema.yaml"],
}


def digest(run):
    """A number for each tensor, which a change anywhere in it moves."""
    weights = torch.load(Path(run) / "last.ckpt", weights_only=True)["state_dict"]
    return {
        name: float(tensor.double().flatten() @ torch.arange(tensor.numel()).double().cos())
        for name, tensor in weights.items()
    }


if __name__ == "__main__":
    with chdir(sys.argv[1]):
        for case, flags in CASES.items():
            main(["train", *FLAGS, *flags, f"--out={case}"])
        Path("weights.json").write_text(json.dumps({c: digest(c) for c in CASES}, indent=0) + "\n")
        main(["train", *FLAGS, *CASES["byol"], "--stop_after=1", "--out=run"])
