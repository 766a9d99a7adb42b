"""Checkpoints that a crash cannot leave half written, and whose loading runs no code."""

import pickle
import zipfile
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from fedssl.errors import UsageError
from fedssl.runtime.files import replacing
from fedssl.storage.migrations.resuming import upgrade_checkpoint

# What reading a damaged checkpoint, or one that would run code, can raise.
_DAMAGE = (
    *(OSError, RuntimeError, EOFError, LookupError, ValueError),
    *(pickle.UnpicklingError, zipfile.BadZipFile),
)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's plugin for checkpoints, made to replace the file in one step and to load safely.

    Lightning's own writes through the temporary folder, which may be on another file system, and a
    move from there is not atomic.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | PathLike[str], storage_options: Any = None
    ) -> None:
        """Writes the checkpoint, and refuses one that could only be loaded by running code."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)
            file.flush()
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                raise UsageError(
                    f"{path} could not be resumed, as it would hold {', '.join(sorted(unsafe))}: "
                    "keep only tensors and plain values in state_dict and save_hyperparameters"
                )

    def load_checkpoint(
        self, path: str | PathLike[str], map_location: Any = None, weights_only: Any = True
    ) -> dict[str, Any]:
        """Returns the checkpoint on the CPU and in today's format, whatever the arguments say."""
        try:
            # torch writes a checksum for each record, but never looks at it.
            with zipfile.ZipFile(path) as archive:
                if damaged_record := archive.testzip():
                    raise zipfile.BadZipFile(damaged_record)
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        except _DAMAGE:
            raise UsageError(
                f"{path} is damaged, or holds more than tensors and plain values: restore it "
                "from a copy, or start again with --config on the run's config.yaml"
            ) from None
        if isinstance(checkpoint, dict):
            upgrade_checkpoint(checkpoint, Path(path))
        return checkpoint
