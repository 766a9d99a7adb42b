"""Training runs of about a second each, for the contract test and for `fedssl check`.

As a script under torchrun, this file trains a list of such runs on several ranks.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch import Callback
from safetensors.torch import load_file
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from fedssl.federation import Weights, nest
from fedssl.options.layers import read_arguments
from fedssl.run.building import configure, make_run
from fedssl.storage import RunFolder

# Gentle steps and no Adam, which would magnify a difference in rounding.
_RECIPE = """
encoder: small_cnn
rounds: 4
clients_per_round: 3
batch_size: 8
lr: 0.003
server: FedAvgM
accelerator: cpu
wandb.mode: disabled
report: false
method: {hidden_dim: 16, projection_dim: 8}
data: {limit: 54, image_size: 16}
partition: {clients: 4}
"""


def write_recipe(folder: Path) -> str:
    """Writes the tiny recipe into the folder, and returns the `--config` flag that names it."""
    (folder / "tiny.yaml").write_text(_RECIPE)
    return f"--config={folder / 'tiny.yaml'}"


def train(flags: Sequence[str], measures: Sequence[Callback] | None = ()) -> None:
    """Trains a run from these flags, with SiLU in place of each ReLU.

    `measures` are the callbacks that evaluate the encoder. By default there are none, and None
    gives those of `fedssl train`.
    """
    with register_module_module_registration_hook(_smooth):
        make_run(configure(read_arguments(flags)), measures).fit()


def _smooth(parent: nn.Module, name: str, layer: nn.Module) -> Any:
    """Replaces ReLU by SiLU, as one input that rounds across zero changes a ReLU's gradient."""
    return nn.SiLU() if isinstance(layer, nn.ReLU) else layer


def final_state(run: Path) -> tuple[Weights, Weights]:
    """Returns a run's last weights, and the state that its algorithm and its clients keep."""
    folder = RunFolder(run)
    checkpoint = folder.read_checkpoint()
    assert checkpoint is not None
    state = nest("server", checkpoint.get("server_state", {}))
    for path in folder.clients.glob("*.safetensors"):
        state |= nest(path.stem, load_file(path))
    return checkpoint["state_dict"], state


def on_two_ranks(runs: list[list[str]], root: Path) -> str:
    """Trains each list of flags on two processes, and returns what they wrote to standard error."""
    (root / "runs.json").write_text(json.dumps(runs))
    meeting = ["--master-addr=127.0.0.1", f"--master-port={find_free_network_port()}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    variables = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "NVIDIA_TF32_OVERRIDE": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    return subprocess.run(
        [*torchrun, __file__, root / "runs.json"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120 + 30 * len(runs),
    ).stderr


if __name__ == "__main__":
    for flags in json.loads(Path(sys.argv[1]).read_text()):
        train(flags)
