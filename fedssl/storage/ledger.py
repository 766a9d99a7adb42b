"""`spent.json`: how much of its privacy budget a run has used.

It is written before anything can leave a site, so that a run which crashes and resumes cannot
spend the same budget twice.
"""

from pathlib import Path

from fedssl.runtime.files import read_json, write_json

_FORMAT_VERSION = 1


class Spent:
    """The budget that is used so far.

    Args:
        path: The file, which is read if it exists. Without one, nothing is stored.

    Attributes:
        rounds: The private rounds that have begun.
        has_classifier: Whether the private classifier's one fit has begun.
    """

    def __init__(self, path: Path | None) -> None:
        stored: dict = read_json(path, _FORMAT_VERSION, dict, "restore it") if path else {}
        self.path, self.rounds = path, stored.get("rounds", 0)
        self.has_classifier = stored.get("classifier", False)

    def write(self) -> None:
        entry = {"rounds": self.rounds, "classifier": self.has_classifier}
        if self.path:
            write_json(self.path, entry, _FORMAT_VERSION)
