"""Stores on disk what each client keeps between its visits, so that memory stays flat."""

import mmap
import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from fedssl.errors import UsageError
from fedssl.runtime.checksums import UNSEALED, is_intact, seal
from fedssl.runtime.devices import all_to_device, start_host_copies, wait_for
from fedssl.runtime.ranks import Ranks
from fedssl.site.messages import size_in_bytes
from fedssl.site.weights import Weights

_MAX_UNWRITTEN_BYTES = 2**29


class ClientStates:
    """The tensors of all clients, as one file for each client and the round that wrote it.

    A visit always writes a new file. That becomes the client's state only once the server has
    accepted its update and calls `adopt`, so a visit that is lost or dropped leaves no trace.

    A checkpoint carries all the states itself, unless it is saved within `by_reference`. Then it
    only names their files, which stay until the next such checkpoint is written.

    Args:
        folder: Where the files are, which all ranks must see. With None, it is a temporary folder.
        ranks: The processes of the run.

    Attributes:
        rounds: For each client's index, the round that wrote its current file.
        checkpointed: The same, as of the last checkpoint that refers to the files.
    """

    def __init__(self, folder: Path | None, ranks: Ranks) -> None:
        self.ranks, self._by_reference = ranks, False
        if folder is None and ranks.rank == 0:
            folder = Path(tempfile.mkdtemp(prefix="fedssl-"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.folder = Path(ranks.gather(folder and folder.resolve())[0] or "")
        self._check_shared()
        self.rounds: dict[int, int] = {}
        self.checkpointed: dict[int, int] = {}
        # The client and round of each old file that is not yet deleted.
        self._superseded: set[tuple[int, int]] = set()
        self._unwritten: dict[Path, Weights] = {}

    def load(self, client_index: int) -> Weights | None:
        """Returns the client's tensors on the device, or None before its first visit."""
        if client_index not in self.rounds:
            return None
        # Copied, because the tensors map a file that a second visit in this round replaces.
        mapped = load_file(self._path(client_index, self.rounds[client_index]))
        return all_to_device(start_host_copies(mapped), self.ranks.device)

    def save(self, client_index: int, round: int, state: Weights) -> None:
        """Stores what a client has after this round.

        On a GPU the file may be written as late as the next `flush`, so that the host need not wait
        for the device after each client.
        """
        self._unwritten[self._path(client_index, round)] = start_host_copies(state)
        unwritten_bytes = size_in_bytes(*self._unwritten.values())
        if self.ranks.device.type != "cuda" or unwritten_bytes > _MAX_UNWRITTEN_BYTES:
            self.flush()

    def flush(self) -> None:
        """Writes the files of all saved states, each with a checksum."""
        if self._unwritten:
            wait_for(self.ranks.device)
        while self._unwritten:
            path, state = self._unwritten.popitem()
            save_file(state, path, UNSEALED)
            with path.open("rb+") as file, mmap.mmap(file.fileno(), 0) as content:
                seal(content)

    def adopt(self, round: int, client_indices: Iterable[int]) -> None:
        """Makes what these clients saved in this round their current state. All ranks call it."""
        self.flush()
        self.ranks.gather(None)  # all must have saved
        for client_index in client_indices:
            if self.rounds.get(client_index, round) != round:
                self._superseded.add((client_index, self.rounds[client_index]))
            self.rounds[client_index] = round
        self._delete_superseded()

    def begin(self, resuming: bool) -> None:
        """Deletes the files of rounds after the checkpoint, and refuses another run's folder."""
        if any(self.ranks.gather(bool(self._files()) and not resuming)):
            raise UsageError(
                f"{self.folder} holds another run's client states: choose a new folder"
            )
        self.keep_only(self.rounds.items())

    def keep_only(self, versions: Iterable[tuple[int, int]]) -> None:
        """Deletes every file but those of these pairs of a client's index and a round."""
        if self.ranks.rank == 0:
            for path in self._files() - {self._path(*version) for version in versions}:
                path.unlink()
        self.ranks.gather(None)  # no rank may save before they are gone

    @contextmanager
    def by_reference(self) -> Iterator[None]:
        """Within the block, `state_dict` names the files instead of holding their tensors.

        The checkpoint must be on disk by the end of it, when the last one's files are deleted.
        """
        self._by_reference = True
        try:
            yield
        finally:
            self._by_reference = False
        self.checkpointed = dict(self.rounds)
        self._delete_superseded()

    def state_dict(self) -> dict[str, Any]:
        """Returns each client's round and tensors, or within `by_reference` only the rounds."""
        if not self._by_reference:
            return {
                "rounds": dict(self.rounds),
                "states": {index: self.load(index) for index in self.rounds},
            }
        if self.ranks.rank == 0:
            for version in self.rounds.items() - self.checkpointed.items():
                with self._path(*version).open("rb+") as file:
                    os.fsync(file.fileno())
        return {"rounds": dict(self.rounds)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Writes the states that a checkpoint holds, or checks the files that it names."""
        self.rounds = dict(saved["rounds"])
        if "states" in saved:
            if self.ranks.rank == 0:
                for client_index, state in saved["states"].items():
                    self.save(client_index, self.rounds[client_index], state)
            self.flush()
            return
        self.checkpointed = dict(self.rounds)
        for path in (self._path(*version) for version in self.rounds.items()):
            if not _is_readable(path):
                raise UsageError(
                    f"{path} is missing or damaged: restore the run's folder of client states"
                )

    def _delete_superseded(self) -> None:
        """Deletes the old files that no checkpoint names."""
        unneeded = {old for old in self._superseded if self.checkpointed.get(old[0]) != old[1]}
        self._superseded -= unneeded
        if self.ranks.rank == 0:
            for client_index, round in unneeded:
                self._path(client_index, round).unlink(missing_ok=True)

    def _files(self) -> set[Path]:
        return set(self.folder.glob("client*-round*.safetensors"))

    def _path(self, client_index: int, round: int) -> Path:
        return self.folder / f"client{client_index}-round{round}.safetensors"

    def _check_shared(self) -> None:
        """Makes the folder, and refuses it unless all ranks can see what the first puts there."""
        token = self.folder / f".{secrets.token_hex(4)}"
        if self.ranks.rank == 0:
            self.folder.mkdir(parents=True, exist_ok=True)
            token.touch()
        token = self.ranks.gather(token)[0]
        seen_by_all = all(self.ranks.gather(token.exists()))
        if self.ranks.rank == 0:
            token.unlink()
        if not seen_by_all:
            raise UsageError(
                f"some machine cannot see {self.folder}, where clients keep their state: "
                "put --out on a file system that all share"
            )


def _is_readable(path: Path) -> bool:
    try:
        with safe_open(path, "pt"):
            return is_intact(path.read_bytes())
    except (OSError, SafetensorError):
        return False
