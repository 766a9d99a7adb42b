"""`exhibits.safetensors`: the few images and arrays from which a report's pictures are drawn."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from fedssl.errors import UsageError
from fedssl.runtime.checksums import UNSEALED, is_intact, seal
from fedssl.runtime.files import read_safetensors_header, replacing

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ReportData:
    """What a run saves for its report, so that the report can be drawn from the folder alone.

    Attributes:
        arrays: Sample images and small results, by names such as "map/features".
        classes: The names of the classes, which the arrays refer to by index.
        clients: The names of the clients likewise.
    """

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    clients: list[str] = field(default_factory=list)

    def write(self, path: Path) -> None:
        names = json.dumps({"classes": self.classes, "clients": self.clients})
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        metadata = UNSEALED | {"names": names, "format_version": str(FORMAT_VERSION)}
        seal(content := bytearray(save(arrays, metadata)))
        with replacing(path) as file:
            file.write(content)

    @classmethod
    def read(cls, path: Path) -> "ReportData":
        """Returns what the file holds, or no data if there is no file."""
        if not path.exists():
            return cls()
        failure = "{path} is damaged ({error}): restore or remove it"
        metadata = read_safetensors_header(path, FORMAT_VERSION, failure).metadata
        if not is_intact(content := path.read_bytes()):
            raise UsageError(f"{path} is damaged, as its checksum shows: restore or remove it")
        return cls(load(content), **json.loads(metadata["names"]))
