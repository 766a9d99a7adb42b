"""What a sweep writes into a folder before the run starts there."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fedssl.errors import UsageError
from fedssl.runtime.files import check_format, replacing

# A run stores what these came to, and not whether they were left to the data.
SETTLED_LATER = ("data.image_size", "data.range", "data.alpha", "clients_per_round")
_FILE, _VERSION = ".left_open.json", 1


@dataclass(frozen=True)
class Claim:
    """Other workers of the sweep find a run by it, until the run has stored its options.

    Attributes:
        flags: Those of `SETTLED_LATER` that were left open. Without a claim, any may have been.
        options: Every option, as planned.
        settings: The sweep's parameters, as its file spells them.
        sweep: A hash of what all runs of the sweep share.
        draws: The seed from which the settings were drawn.
    """

    flags: list[str] = field(default_factory=lambda: [*SETTLED_LATER])
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    sweep: str | None = None
    draws: int | None = None

    @classmethod
    def on(cls, folder: Path) -> "Claim":
        if not (path := folder / _FILE).exists():
            return cls()
        try:
            record = json.loads(path.read_bytes())
            check_format(path, record.pop("format_version"), _VERSION)
            return cls(**record)
        except (UnicodeError, json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{path} is damaged ({error}): delete it") from error

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / _FILE) as file:
            file.write(
                json.dumps({"format_version": _VERSION, **asdict(self)}, default=str).encode()
            )
