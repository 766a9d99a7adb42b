"""The clients and encoders of a finished run, from its folder."""

import copy
from collections.abc import Callable

from safetensors.torch import load_file
from torch import Tensor

from fedssl.data import Assignment, ImageData
from fedssl.errors import UsageError
from fedssl.models import Encoder, load_encoder
from fedssl.models.adapters.lora import merged
from fedssl.run.config import Config
from fedssl.runtime.seeding import seeded
from fedssl.storage import RunRecord


def untrained_like(encoder: Encoder, seed: int) -> Encoder:
    """The same architecture, with the weights that a new run of this seed starts from."""
    with seeded(seed, "weights"):
        return encoder.untrained().eval()


def clients_of(run: RunRecord, data: ImageData) -> tuple[Assignment, Callable[[int], Encoder]]:
    """Who held which images, and each client's last encoder. It imports the run's partition.

    That is the run's own encoder, with whatever tensors of it the client kept to itself.
    """
    folder, stored = run.folder, run.folder.read_flags()
    partition = Config([{f: text for f, text in stored.items() if f.startswith("partition")}])
    assignment = partition.make("partition")(data.train, run.config["seed"])
    checkpoint = folder.read_checkpoint() or {}
    is_whole = run.config["data.keep"] == 1 and not run.config["centralized"]
    if is_whole and checkpoint.get("assignment") != assignment.checksum():
        raise UsageError(
            f"--personalised cannot give the clients of {folder.path} the images that they held: "
            "restore its data and --partition"
        )
    rounds = (checkpoint.get("client_states") or {}).get("rounds", {})
    kinds = [load_encoder(path) for path in (folder.encoder, *folder.path.glob("encoders/*"))]
    # Where no model is shared, the run's encoder is a client's, and the checkpoint has the start.
    has_no_global = (folder.path / "encoders" / "client0.safetensors").exists()
    shared = _under("method.encoder.", checkpoint.get("state_dict", {}))
    start = shared if has_no_global else {}

    def encoder_of(client: int) -> Encoder:
        path = folder.clients / f"client{client}-round{rounds.get(client)}.safetensors"
        if client in rounds and not path.is_file():
            raise UsageError(f"{path} is missing: restore the run's folder of client states")
        own = _under("encoder.", load_file(path) if client in rounds else {}) or start
        if own and run.config.get("adapter", "Full") != "Full":  # it holds nothing frozen
            own = merged(shared | own)
        for kind in kinds:
            weights = kind.state_dict()
            if all(name in weights and weights[name].shape == t.shape for name, t in own.items()):
                encoder = copy.deepcopy(kind)
                encoder.load_state_dict(weights | own)
                return encoder
        raise UsageError(f"{path} fits no encoder that the run exported: drop --personalised")

    return assignment, encoder_of


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
