"""Safetensors files that are written atomically, and carry a checksum that shows any damage."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.runtime.checksums import UNSEALED, is_intact, seal
from fedssl.runtime.files import replacing

FORMAT_VERSION = 1


def save_sealed(
    tensors: Mapping[str, Tensor],
    path: Path,
    metadata: Mapping[str, str] | None = None,
    version: int = FORMAT_VERSION,
) -> None:
    """Writes the tensors, with the metadata, the format version and a checksum in the header."""
    own = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    described = {**UNSEALED, **(metadata or {}), "format_version": str(version)}
    seal(content := bytearray(save(own, described)))
    with replacing(path) as file:
        file.write(content)


def load_sealed(path: Path) -> dict[str, Tensor]:
    """Returns the tensors in a file, or refuses one that does not match its checksum."""
    if not is_intact(content := path.read_bytes()):
        raise UsageError(f"{path} is damaged, as its checksum shows: copy it again, or restore it")
    return load(content)
