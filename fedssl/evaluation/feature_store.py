"""A trained encoder's features on the disk, by the images' pixels, for a refit in seconds."""

import hashlib
import secrets
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from fedssl.data.pixels import Pixels
from fedssl.errors import UsageError
from fedssl.models.adapters.lora import merged
from fedssl.models.export import describe
from fedssl.models.sealed import load_sealed, save_sealed


class FeatureStore:
    """Each batch is a file of its own, so any number of processes can add to it."""

    def __init__(self, root: Path, encoder: nn.Module) -> None:
        described = {key: text for key, text in describe(encoder).items() if key != "reading"}
        digest = hashlib.blake2b(ascii(described).encode(), digest_size=12)
        for _, tensor in sorted(merged(encoder.state_dict()).items()):
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        self.folder, self.known = root / "features" / digest.hexdigest(), dict[int, Tensor]()
        for file in self.folder.glob("*.safetensors"):
            with suppress(UsageError):  # a damaged one is computed again
                stored = load_sealed(file)
                self.known |= zip(stored["keys"].tolist(), stored["features"], strict=True)

    def add(self, keys: list[int], features: Tensor) -> None:
        self.known |= zip(keys, features.cpu(), strict=True)
        with suppress(OSError):  # it is only a cache
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            tensors = {"keys": torch.tensor(keys), "features": features.cpu()}
            save_sealed(tensors, self.folder / f"{secrets.token_hex(8)}.safetensors")


def keys_of(pixels: Pixels, rows: Tensor) -> list[int]:
    images = (image for part in rows.split(256) for image in pixels[part].cpu().numpy())
    digests = (hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in images)
    return [int.from_bytes(digest, signed=True) for digest in digests]
