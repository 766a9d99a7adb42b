"""A site's lasting record of which images and labels have joined the sums."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from secrets import token_bytes, token_hex
from urllib.parse import quote

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.models.sealed import load_sealed, save_sealed
from fedssl.runtime.files import check_format

FORMAT_VERSION = 1
OWN = -1  # in place of a slot, for an intake that has only this site's images
_SECRET_BYTES = 32
_MASK = "mask/"


@dataclass
class Intake:
    """Images that joined the sums together.

    Attributes:
        slot: Where the sites count its images.
        images: How many it has at all sites together.
        variance: That of each group's jitter, for a value of size 1.
        fills: For each column that it has, what stands for an empty cell.
        scales: For each such column, the size of each draw of jitter. A correction adds one.
        is_released: Whether this site has sent a sum over it.
    """

    slot: int
    images: int
    variance: float
    fills: dict[str, float] = field(default_factory=dict)
    scales: dict[str, list[float]] = field(default_factory=dict)
    is_released: bool = False


class Ledger:
    """It has a row for each image, which it knows by a hash of its pixels.

    It serves every encoder. With one for each, a server could subtract the sums of two that are
    nearly the same, or average their jitter away.

    Args:
        path: Its file. Without one, it is only in memory.
        is_written: Whether this process keeps the file up to date.

    Attributes:
        keys: The hash of each image.
        intake_of: The place of each image's intake.
        group_keys: A hash that the images of one group share within an intake.
        cells: For each of `columns`, each image's value as the sums have it; NaN if it has none.
        revision: How many images and cells it has taken in.
        masks: The masks whose codes are among the cells, so that a correction can wait.
    """

    def __init__(self, path: Path | None = None, is_written: bool = True) -> None:
        self.path, self.is_written = path, is_written
        self.keys = self.intake_of = self.group_keys = torch.zeros(0, dtype=torch.int64)
        self.cells = torch.zeros(0, 0, dtype=torch.float64)
        self.intakes: list[Intake] = []
        self.columns: list[str] = []
        self.revision = 0
        self.masks: dict[int, bytes] = {}
        if path and path.exists():
            self._read(path)

    def cells_in(self, columns: Sequence[str]) -> Tensor:
        """Returns these columns, of which any that it has not seen is empty."""
        return self._widened(columns)[:, [self.columns.index(name) for name in columns]]

    def set_cells(self, columns: Sequence[str], cells: Tensor, is_changed: Tensor) -> None:
        changed = cells.where(is_changed, self.cells_in(columns))
        self.cells[:, [self.columns.index(name) for name in columns]] = changed
        self.revision += int(is_changed.sum())

    def keep_masks(self, packed: Mapping[int, bytes]) -> None:
        """Keeps a copy of each mask that has joined, and drops those that have been replaced."""
        codes, known = self.cells[~self.cells.isnan()].long().tolist(), {**self.masks, **packed}
        if (masks := {code: known[code] for code in codes if code in known}) != self.masks:
            self.masks = masks
            self.write()

    def add(self, intake: Intake, keys: Tensor, group_keys: Tensor) -> None:
        """Adds images whose cells are empty so far."""
        self.intake_of = torch.cat([self.intake_of, torch.full_like(keys, len(self.intakes))])
        self.keys = torch.cat([self.keys, keys])
        self.group_keys = torch.cat([self.group_keys, group_keys])
        blank = self.cells.new_full((len(keys), len(self.columns)), math.nan)
        self.cells = torch.cat([self.cells, blank])
        self.intakes.append(intake)
        self.revision += len(keys)

    def forget(self, is_forgotten: Sequence[bool]) -> None:
        """Takes out these intakes, whose images then count as new."""
        stays = ~torch.tensor(is_forgotten, dtype=torch.bool)
        rows, places = stays[self.intake_of], stays.cumsum(0) - 1
        self.keys, self.group_keys = self.keys[rows], self.group_keys[rows]
        self.cells, self.intake_of = self.cells[rows], places[self.intake_of[rows]]
        self.intakes = [each for each, kept in zip(self.intakes, stays, strict=True) if kept]

    def write(self) -> None:
        if not (self.path and self.is_written):
            return
        tensors = {n: getattr(self, n) for n in ("keys", "intake_of", "group_keys", "cells")}
        for code, content in self.masks.items():
            tensors[f"{_MASK}{code}"] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        about = {"columns": self.columns, "revision": self.revision}
        about["intakes"] = list(map(asdict, self.intakes))
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            save_sealed(tensors, self.path, {"ledger": json.dumps(about)}, FORMAT_VERSION)
        except OSError as error:
            raise UsageError(f"cannot write {self.path} ({error.strerror}): allow that") from error

    def _widened(self, columns: Sequence[str]) -> Tensor:
        if new := [name for name in columns if name not in self.columns]:
            blank = self.cells.new_full((len(self.keys), len(new)), math.nan)
            self.columns, self.cells = [*self.columns, *new], torch.cat([self.cells, blank], dim=1)
        return self.cells

    def _read(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
        except (OSError, SafetensorError) as error:
            raise UsageError(f"{path} is damaged ({error}): restore it") from error
        check_format(path, metadata.get("format_version"), FORMAT_VERSION)
        for name, tensor in load_sealed(path).items():
            if name.startswith(_MASK):
                self.masks[int(name.removeprefix(_MASK))] = tensor.numpy().tobytes()
            else:
                setattr(self, name, tensor)
        about = json.loads(metadata["ledger"])
        self.columns, self.revision = about["columns"], about["revision"]
        self.intakes = [Intake(**intake) for intake in about["intakes"]]


@dataclass
class Ledgers:
    """Where sites keep their ledgers.

    Attributes:
        folder: Without one, they last only as long as this object.
        is_written: Whether this process keeps the files up to date.
    """

    folder: Path | None = None
    is_written: bool = True
    _open: dict[tuple[str, str], Ledger] = field(default_factory=dict)

    def of(self, site: str, kind: str) -> Ledger:
        if (site, kind) not in self._open:
            name = f"{quote(site, safe='', errors='surrogateescape')}.{kind}.safetensors"
            self._open[site, kind] = Ledger(self.folder and self.folder / name, self.is_written)
        return self._open[site, kind]


def load_or_create_secret(root: Path) -> bytes:
    """Returns the key from which the jitter is drawn, and makes it if this root has none."""
    path = root.expanduser() / "ledgers" / "secret"
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            (draft := path.with_name(f".{token_hex(8)}")).touch(0o600)
            draft.write_bytes(token_bytes(_SECRET_BYTES))
            with suppress(FileExistsError):  # of several processes, the first one's counts
                os.link(draft, path)
            draft.unlink()
        secret = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot keep {path} ({error.strerror}): change --data.root") from error
    if len(secret) != _SECRET_BYTES:
        raise UsageError(f"{path} is damaged: restore it")
    return secret
