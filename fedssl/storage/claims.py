"""`.left_open.json`: what a sweep writes into a folder before it starts a run there."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fedssl.runtime.files import read_json, write_json

_FILE, _VERSION = ".left_open.json", 1


@dataclass(frozen=True)
class Claim:
    """Says which run a folder is meant for.

    Other workers of the sweep find the run by it, until the run has stored its own options.

    Attributes:
        flags: The unset flags that the run will fill in from the data. The run itself stores only
            their values, so without a claim it is unknown which they were, and this is None.
        options: Every option, as planned.
        settings: The sweep's parameters, as its file spells them.
        sweep: A hash of what all runs of the sweep share.
        draws: The seed from which the settings were drawn.
    """

    flags: list[str] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    sweep: str | None = None
    draws: int | None = None

    @classmethod
    def on(cls, folder: Path) -> "Claim":
        """Returns the claim on a folder, or an empty one if it has none."""
        return read_json(folder / _FILE, _VERSION, cls, "delete it")

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / _FILE, asdict(self), _VERSION, default=str)
