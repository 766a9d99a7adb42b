"""Records which sites were in each masked sum that the server began to unmask, or "open".

A site answers the same query in the same way. So if a sum were unmasked again over other sites,
after a fault or a resume, the difference of the two would be a single site's answer.
"""

from collections.abc import Collection
from pathlib import Path

from fedssl.runtime.files import read_json, write_json

FORMAT_VERSION = 1
_MAX_SUMS = 1000  # more than a run makes between two checkpoints


class Opened:
    """The sites of each sum that one run has begun to unmask.

    Args:
        path: The file that keeps them, or None for a run that cannot be resumed.
        run: The run's number, from its roster.

    Attributes:
        members: The names of the sites in each sum, by the sum's `name_of`.
    """

    def __init__(self, path: Path | None, run: int) -> None:
        self.path, self.run = path, run
        stored: dict = read_json(path, FORMAT_VERSION, dict, "restore it") if path else {}
        self.members: dict[str, list[str]] = stored.get("members", {})

    def name_of(self, round: int, query: str) -> str:
        """Returns the name of the sum that answers this query in this round."""
        return f"{self.run:x} {round} {query}"

    def has_round(self, round: int) -> bool:
        """Returns whether the server has begun to unmask any sum of this round."""
        return any(name.startswith(self.name_of(round, "")) for name in self.members)

    def note(self, name: str, members: Collection[str]) -> None:
        """Writes down the sites of a new sum. Call it before any site is asked to unmask."""
        if name not in self.members:
            latest = dict(list(self.members.items())[-_MAX_SUMS:])
            self.members = latest | {name: sorted(members)}
            self.write()

    def write(self) -> None:
        if self.path:
            write_json(self.path, {"members": self.members}, FORMAT_VERSION)
