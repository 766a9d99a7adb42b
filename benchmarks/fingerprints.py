"""Prints a hash of the weights and of the classifier that each shipped config gives.

A change that should alter no result must leave this output as it is. Run it in a checkout of each
of the two commits, on one machine, and compare: `python -m benchmarks.fingerprints > after.txt`.
"""

import contextlib
import hashlib
import io
import re
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from jsonargparse import auto_cli
from safetensors.torch import load_file
from torch import Tensor

# These lie over every config, so that a run takes about a second.
_TINY = (
    *("--data.source=demo", "--data.limit=160", "--data.image_size=16", "--rounds=3"),
    *("--partition.clients=4", "--clients_per_round=3", "--batch_size=8"),
    *("--accelerator=cpu", "--wandb.mode=disabled", "--report=false"),
)
# What some configs need beside those, by a pattern for their path.
_MORE = {
    "methods/|baselines/": ("--encoder=tiny_cnn", "--method.hidden_dim=16"),
    "mae": ("--encoder=tiny_vit",),
    "private": ("--privacy.seed=1",),
    "cbafed|semifed|supervised": ("--data.label_fraction=0.5",),
    "adapt|sites": ("--encoder=tiny_vit", "--partition=IID"),
}
# Parts and sweeps are no runs, and the other configs need masks, defects or a teacher.
_LEFT_OUT = "parts/|sweeps/|masks|defects|distil"


def digest(tensors: Mapping[str, Tensor]) -> str:
    """Returns a short hash of the tensors' names and bytes."""
    hashed = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hashed.update(name.encode() + tensor.contiguous().numpy().tobytes())
    return hashed.hexdigest()[:12]


def fingerprint(config: Path, out: Path) -> str:
    """Trains a tiny run of the config, and returns its hashes or the reason why it has none."""
    from fedssl.cli import main as fedssl

    more = [flag for key, own in _MORE.items() if re.search(key, str(config)) for flag in own]
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        status = fedssl(["train", f"--config={config}", *_TINY, *more, f"--out={out}"])
    if status:
        return err.getvalue().strip().splitlines()[-1]
    weights = digest(torch.load(out / "last.ckpt", weights_only=True)["state_dict"])
    classifier = out / "classifier.safetensors"
    return f"{weights} {digest(load_file(classifier)) if classifier.exists() else 'no classifier'}"


def main(only: str = "") -> None:
    """Print a line for each shipped config.

    Args:
        only: A pattern for the paths of the configs to run.
    """
    # The jitter of a masked run's labels is secret, and would differ from run to run.
    secrets.token_bytes = bytes  # type: ignore[assignment]
    torch.set_num_threads(1)
    for config in sorted(Path("configs").rglob("*.yaml")):
        if re.search(only, str(config)) and not re.search(_LEFT_OUT, str(config)):
            with tempfile.TemporaryDirectory() as folder:
                print(config, fingerprint(config, Path(folder) / "run"), flush=True)


if __name__ == "__main__":
    auto_cli(main)
