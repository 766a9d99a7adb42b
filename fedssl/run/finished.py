"""Rebuilds the clients and encoders of a finished run from its folder, for `fedssl evaluate`."""

import copy
from collections.abc import Callable

from safetensors.torch import load_file
from torch import Tensor

from fedssl.data import Assignment, ImageData
from fedssl.errors import UsageError
from fedssl.models import Encoder, load_encoder
from fedssl.models.adapters.lora import merged
from fedssl.options.layers import merged as merged_layers
from fedssl.run.parsing import parse
from fedssl.runtime.seeding import seeded
from fedssl.storage import RunRecord


def untrained_like(encoder: Encoder, seed: int) -> Encoder:
    """Returns the same architecture, with the weights that a new run of this seed starts from."""
    with seeded(seed, "weights"):
        return encoder.untrained().eval()


def clients_of(run: RunRecord, data: ImageData) -> tuple[Assignment, Callable[[int], Encoder]]:
    """Returns which client held which images, and a function from a client's index to its encoder.

    A client's encoder is the run's own, with whatever tensors of it the client kept to itself.
    The run's partition is made again, so a class of the user's is imported.
    """
    folder = run.folder
    partition = parse([merged_layers([folder.read_flags()], ("partition",))]).make("partition")
    assignment = partition(data.train, run.config["seed"])
    checkpoint = folder.read_checkpoint() or {}
    has_checksum_of_all = run.config["data.keep"] == 1 and not run.config["centralized"]
    if has_checksum_of_all and checkpoint.get("assignment") != assignment.checksum():
        raise UsageError(
            f"--personalised cannot give the clients of {folder.path} the images that they held: "
            "restore its data and --partition"
        )
    last_visits = (checkpoint.get("client_states") or {}).get("rounds", {})
    exported = [load_encoder(path) for path in (folder.encoder, *folder.path.glob("encoders/*"))]
    # If clients share no model, the run's encoder is one client's. A client that never trained then
    # gets the first weights, which the checkpoint holds.
    has_no_global = (folder.path / "encoders" / "client0.safetensors").exists()
    shared = _under("method.encoder.", checkpoint.get("state_dict", {}))
    start = shared if has_no_global else {}

    def encoder_of(client_index: int) -> Encoder:
        path = (
            folder.clients
            / f"client{client_index}-round{last_visits.get(client_index)}.safetensors"
        )
        if client_index in last_visits and not path.is_file():
            raise UsageError(f"{path} is missing: restore the run's folder of client states")
        own = _under("encoder.", load_file(path) if client_index in last_visits else {}) or start
        if own and run.config.get("adapter", "Full") != "Full":  # its file lacks frozen tensors
            own = merged(shared | own)
        for template in exported:
            weights = template.state_dict()
            if all(name in weights and weights[name].shape == t.shape for name, t in own.items()):
                encoder = copy.deepcopy(template)
                encoder.load_state_dict(weights | own)
                return encoder
        raise UsageError(f"{path} fits no encoder that the run exported: drop --personalised")

    return assignment, encoder_of


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors whose names start with the prefix, by the rest of their names."""
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
