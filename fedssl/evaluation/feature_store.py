"""Keeps an encoder's features on the disk, so that a later run need not compute them again."""

import hashlib
import secrets
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from fedssl.errors import UsageError
from fedssl.models.adapters.lora import merged
from fedssl.models.export import describe
from fedssl.models.sealed import load_sealed, save_sealed


def digest_of(encoder: nn.Module) -> str:
    """Returns a name that only encoders with the same architecture and weights share."""
    described = {key: text for key, text in describe(encoder).items() if key != "reading"}
    digest = hashlib.blake2b(ascii(described).encode(), digest_size=12)
    for _, tensor in sorted(merged(encoder.state_dict()).items()):
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


class FeatureStore:
    """One encoder's features on the disk. An image's key is a hash of its pixels.

    Each call of `add` writes a file of its own, so any number of processes can add to a store.

    Args:
        root: The data's cache folder.
        encoder: The encoder, whose digest names the store's folder.
        kind: A suffix for the folder's name, for other than the plain features, such as `-bf16`.

    Attributes:
        known: The features of each image in the store, by its key.
    """

    def __init__(self, root: Path, encoder: nn.Module, kind: str = "") -> None:
        self.folder = root / "features" / (digest_of(encoder) + kind)
        self.known: dict[int, Tensor] = {}
        for file in self.folder.glob("*.safetensors"):
            with suppress(UsageError):  # a damaged one is computed again
                stored = load_sealed(file)
                self.known |= zip(stored["keys"].tolist(), stored["features"], strict=True)

    def add(self, keys: list[int], features: Tensor) -> None:
        """Stores one row of features for each key."""
        self.known |= zip(keys, features.cpu(), strict=True)
        with suppress(OSError):  # it is only a cache
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            tensors = {"keys": torch.tensor(keys), "features": features.cpu()}
            save_sealed(tensors, self.folder / f"{secrets.token_hex(8)}.safetensors")
