"""Records what a release stores, for `test_migrations.py`. Run it with that release importable.

python tests/stored/record.py FOLDER first|second
"""

import json
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch
from PIL import Image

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


# Labels, a queue, and images of over 8 bits.
DEEP = [
    *("--data.source=deep", "--data.label_fraction=0.5", "--method=MoCo", "--method.queue_size=8"),
    *("--partition=IID", "--partition.clients=2", "--clients_per_round=1", "--optimizer=lars"),
]
WRONG = [f"--method.{name}=false" for name in ("label_norm", "label_share", "fresh_queue")]
WRONG += ["--method.lars_trust=null", "--data.legacy=true"]
PAUSED = {
    "first": {"byol": CASES["byol"], "deep": DEEP},
    "second": {
        "deep": [
            *DEEP,
            "--clients_per_round=2",
            "--method.user_verification=1",
            "--method.user_vectors=cohort",
        ],
        "wrong": [*DEEP, *WRONG],
    },
}


def write_deep_images():
    for number, noise in enumerate(np.random.default_rng(0).integers(0, 2000, (40, 16, 16))):
        Path(f"deep/class{number % 2}").mkdir(parents=True, exist_ok=True)
        noise[:4] += number % 2 * 1000
        Image.fromarray(noise.astype(np.uint16)).save(f"deep/class{number % 2}/{number}.png")


if __name__ == "__main__":
    folder, release = sys.argv[1:]
    with chdir(folder):
        write_deep_images()
        whole = CASES if release == "first" else {"deep": PAUSED["second"]["deep"]}
        for case, flags in whole.items():
            main(["train", *FLAGS, *flags, f"--out={case}-whole"])
        digests = {case: digest(f"{case}-whole") for case in whole}
        Path(f"{release}.json").write_text(json.dumps(digests, indent=0) + "\n")
        for case, flags in PAUSED[release].items():
            main(["train", *FLAGS, *flags, "--stop_after=1", f"--out={release}-{case}"])
