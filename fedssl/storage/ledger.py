"""`spent.json`: what of a privacy budget is paid for. It is written before anything can leave."""

import json
from pathlib import Path

from fedssl.errors import UsageError
from fedssl.runtime.files import check_format, replacing

_FORMAT_VERSION = 1


class Spent:
    """Without a path, it is only in memory."""

    def __init__(self, path: Path | None) -> None:
        try:
            stored = json.loads(path.read_bytes()) if path and path.exists() else {}
        except ValueError as error:
            raise UsageError(f"{path} is damaged ({error}): restore it") from error
        check_format(path, stored.get("format_version", 1), _FORMAT_VERSION)
        self.path, self.rounds = path, stored.get("rounds", 0)
        self.has_classifier = stored.get("classifier", False)

    def write(self) -> None:
        entry = {"rounds": self.rounds, "classifier": self.has_classifier}
        if self.path:
            with replacing(self.path) as file:
                file.write(json.dumps(entry | {"format_version": _FORMAT_VERSION}).encode() + b"\n")
