"""`spent.json`: what of a privacy budget is paid for. It is written before anything can leave."""

from pathlib import Path

from fedssl.runtime.files import read_json, write_json

_FORMAT_VERSION = 1


class Spent:
    """Without a path, it is only in memory."""

    def __init__(self, path: Path | None) -> None:
        stored: dict = read_json(path, _FORMAT_VERSION, dict, "restore it") if path else {}
        self.path, self.rounds = path, stored.get("rounds", 0)
        self.has_classifier = stored.get("classifier", False)

    def write(self) -> None:
        entry = {"rounds": self.rounds, "classifier": self.has_classifier}
        if self.path:
            write_json(self.path, entry, _FORMAT_VERSION)
