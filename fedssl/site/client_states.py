"""What each client keeps between its visits, on disk so that memory ignores their number."""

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

_MOST_UNWRITTEN_BYTES = 2**29


class ClientStates:
    """One file for each client and the round that wrote it, in a folder that all ranks see.

    A checkpoint carries all the states itself, unless it is saved `by_reference`. Then it names
    their files, which stay until the next such checkpoint is written: a visit writes a new file.
    With no folder given, the files are temporary.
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
        self._superseded: set[tuple[int, int]] = set()
        self._unwritten: dict[Path, Weights] = {}

    def load(self, client: int) -> Weights | None:
        """None before the client's first visit."""
        if client not in self.rounds:
            return None
        # Copied, because the tensors map a file that a second visit in this round replaces.
        mapped = load_file(self._path(client, self.rounds[client]))
        return all_to_device(start_host_copies(mapped), self.ranks.device)

    def save(self, client: int, round: int, state: Weights) -> None:
        """The file is there after `flush`. Until then a GPU need not finish this client."""
        self._unwritten[self._path(client, round)] = start_host_copies(state)
        held = size_in_bytes(*self._unwritten.values())
        if self.ranks.device.type != "cuda" or held > _MOST_UNWRITTEN_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._unwritten:
            wait_for(self.ranks.device)
        while self._unwritten:
            path, state = self._unwritten.popitem()
            save_file(state, path, UNSEALED)
            with path.open("rb+") as file, mmap.mmap(file.fileno(), 0) as content:
                seal(content)

    def adopt(self, round: int, clients: Iterable[int]) -> None:
        """Go on from what these clients saved. Every rank calls this."""
        self.flush()
        self.ranks.gather(None)  # all must have saved
        for client in clients:
            if self.rounds.get(client, round) != round:
                self._superseded.add((client, self.rounds[client]))
            self.rounds[client] = round
        self._tidy()

    def begin(self, resuming: bool) -> None:
        """Remove what rounds after the checkpoint left behind."""
        if any(self.ranks.gather(bool(self._files()) and not resuming)):
            raise UsageError(
                f"{self.folder} holds another run's client states: choose a new folder"
            )
        self.keep_only(self.rounds.items())

    def keep_only(self, versions: Iterable[tuple[int, int]]) -> None:
        """Delete every file but those of these clients and rounds."""
        if self.ranks.rank == 0:
            for path in self._files() - {self._path(*version) for version in versions}:
                path.unlink()
        self.ranks.gather(None)  # no rank may save before they are gone

    @contextmanager
    def by_reference(self) -> Iterator[None]:
        self._by_reference = True
        try:
            yield
        finally:
            self._by_reference = False
        self.checkpointed = dict(self.rounds)
        self._tidy()

    def state_dict(self) -> dict[str, Any]:
        if not self._by_reference:
            return {"rounds": dict(self.rounds), "states": {c: self.load(c) for c in self.rounds}}
        if self.ranks.rank == 0:
            for version in self.rounds.items() - self.checkpointed.items():
                with self._path(*version).open("rb+") as file:
                    os.fsync(file.fileno())
        return {"rounds": dict(self.rounds)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.rounds = dict(saved["rounds"])
        if "states" in saved:
            for client, state in saved["states"].items() if self.ranks.rank == 0 else ():
                self.save(client, self.rounds[client], state)
            self.flush()
            return
        self.checkpointed = dict(self.rounds)
        for path in (self._path(*version) for version in self.rounds.items()):
            if not _is_whole(path):
                raise UsageError(
                    f"{path} is missing or damaged: restore the run's folder of client states"
                )

    def _tidy(self) -> None:
        """Delete the old files that no checkpoint names."""
        unneeded = {old for old in self._superseded if self.checkpointed.get(old[0]) != old[1]}
        self._superseded -= unneeded
        if self.ranks.rank == 0:
            for client, round in unneeded:
                self._path(client, round).unlink(missing_ok=True)

    def _files(self) -> set[Path]:
        return set(self.folder.glob("client*-round*.safetensors"))

    def _path(self, client: int, round: int) -> Path:
        return self.folder / f"client{client}-round{round}.safetensors"

    def _check_shared(self) -> None:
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


def _is_whole(path: Path) -> bool:
    try:
        with safe_open(path, "pt"):
            return is_intact(path.read_bytes())
    except (OSError, SafetensorError):
        return False
