"""Tells a file that `fedssl predict` wrote from one that somebody has edited since.

People correct a table of predictions, or a predicted mask, and use it as labels. So `predict`
overwrites only a file for which it holds a receipt: an empty file under `--data.root` whose name is
the hash of what it wrote.
"""

import hashlib
from contextlib import suppress
from pathlib import Path


class Receipts:
    """The receipts under a data root."""

    def __init__(self, root: str) -> None:
        self.folder = Path(root).expanduser() / "predictions"

    def may_be_edited(self, path: Path) -> bool:
        """Returns whether there is a file with contents that `predict` did not write."""
        return path.is_file() and path.stat().st_size > 0 and not self._receipt(path).exists()

    def add(self, path: Path) -> None:
        """Notes that `predict` has just written the file, if the root can be written to."""
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._receipt(path).touch()

    def _receipt(self, path: Path) -> Path:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        # A predicted mask that was copied elsewhere is the user's, so its receipt covers its path.
        if path.suffix.lower() != ".csv":
            digest = hashlib.sha256(digest.encode() + bytes(path.resolve())).hexdigest()
        return self.folder / digest
