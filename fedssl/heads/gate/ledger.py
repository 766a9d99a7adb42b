"""Stores a site's lasting record of which images and labels have joined its sums.

Images join in *intakes* (see `fedssl.heads.gate`). The record must outlive a run, or the server
could subtract one run's sums from the next. This module also keeps the site's secret key for the
*jitter*, the noise on the targets. A *group* is the images of one patient, slide or scene.
"""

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
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.models.sealed import load_sealed, save_sealed
from fedssl.runtime.files import read_safetensors_header

FORMAT_VERSION = 1
# The slot of an intake that has only this site's images, and so needs no real one.
OWN_SLOT = -1
_SECRET_BYTES = 32
_MASK_PREFIX = "mask/"


@dataclass
class Intake:
    """A set of images that joined the sums together. The ledger's file stores these fields by name.

    Attributes:
        slot: Its position in the vectors of counts that the sites add up, or `OWN_SLOT`.
        images: How many images it has at all sites together.
        variance: The variance of each group's jitter, for a value of size 1.
        fills: For each column of labels that it has, the value that stands for an empty cell.
        scales: For each such column, the size of each draw of jitter that is added in every query.
            There is one draw at first, and every correction adds another.
        is_released: Whether this site has sent any sum over it.
    """

    slot: int
    images: int
    variance: float
    fills: dict[str, float] = field(default_factory=dict)
    scales: dict[str, list[float]] = field(default_factory=dict)
    is_released: bool = False


class Ledger:
    """A table with a row for each admitted image, which it knows by a hash of the pixels.

    One ledger serves every encoder. With one for each, a server could subtract the sums of two
    encoders that are nearly the same, or average their jitter away.

    Args:
        path: Its file, which is read if it exists. Without one, the ledger is only in memory.
        is_written: Whether this process keeps the file up to date. Of several ranks, only one does.

    Attributes:
        keys: The hash of each image.
        intake_of: For each image, the index of its intake in `intakes`.
        group_keys: For each image, a hash that its group shares within that intake.
        cells: Images x columns: each label as it was admitted, or NaN where there is none. A class
            is stored as a hash of its name, and a mask as its code.
        columns: The names of those columns.
        intakes: The intakes, in the order in which they joined.
        revision: A counter that grows with every image and every cell that is admitted.
        masks: The admitted segmentation masks by their codes, which stay in use while a correction
            waits.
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
        """Returns a copy of the images x columns cells. Unknown columns are first added as NaN."""
        self._add_columns(columns)
        return self.cells[:, [self.columns.index(name) for name in columns]]

    def set_cells(self, columns: Sequence[str], cells: Tensor, is_changed: Tensor) -> None:
        """Overwrites these columns with the images x columns `cells`, where `is_changed`."""
        changed = cells.where(is_changed, self.cells_in(columns))
        self.cells[:, [self.columns.index(name) for name in columns]] = changed
        self.revision += int(is_changed.sum())

    def keep_masks(self, current: Mapping[int, bytes]) -> None:
        """Stores the segmentation masks whose codes are in the cells, and drops all others.

        `current` maps codes to the site's packed masks of today. A mask that is no longer among
        them keeps its stored copy.
        """
        codes = self.cells[~self.cells.isnan()].long().tolist()
        available = {**self.masks, **current}
        masks = {code: available[code] for code in codes if code in available}
        if masks != self.masks:
            self.masks = masks
            self.write()

    def add(self, intake: Intake, keys: Tensor, group_keys: Tensor) -> None:
        """Appends an intake of the images with these hashes, whose cells start empty."""
        self.intake_of = torch.cat([self.intake_of, torch.full_like(keys, len(self.intakes))])
        self.keys = torch.cat([self.keys, keys])
        self.group_keys = torch.cat([self.group_keys, group_keys])
        blank = self.cells.new_full((len(keys), len(self.columns)), math.nan)
        self.cells = torch.cat([self.cells, blank])
        self.intakes.append(intake)
        self.revision += len(keys)

    def forget(self, is_forgotten: Sequence[bool]) -> None:
        """Removes each intake for which `is_forgotten` is true. Its images then count as new."""
        stays = ~torch.tensor(is_forgotten, dtype=torch.bool)
        rows, new_index = stays[self.intake_of], stays.cumsum(0) - 1
        self.keys, self.group_keys = self.keys[rows], self.group_keys[rows]
        self.cells, self.intake_of = self.cells[rows], new_index[self.intake_of[rows]]
        self.intakes = [intake for intake, kept in zip(self.intakes, stays, strict=True) if kept]

    def write(self) -> None:
        """Saves the ledger, if it has a file that this process keeps up to date."""
        if not (self.path and self.is_written):
            return
        tensors = {n: getattr(self, n) for n in ("keys", "intake_of", "group_keys", "cells")}
        for code, content in self.masks.items():
            tensors[f"{_MASK_PREFIX}{code}"] = torch.frombuffer(
                bytearray(content), dtype=torch.uint8
            )
        about = {"columns": self.columns, "revision": self.revision}
        about["intakes"] = list(map(asdict, self.intakes))
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            save_sealed(tensors, self.path, {"ledger": json.dumps(about)}, FORMAT_VERSION)
        except OSError as error:
            raise UsageError(f"cannot write {self.path} ({error.strerror}): allow that") from error

    def _add_columns(self, columns: Sequence[str]) -> None:
        if new := [name for name in columns if name not in self.columns]:
            blank = self.cells.new_full((len(self.keys), len(new)), math.nan)
            self.columns, self.cells = [*self.columns, *new], torch.cat([self.cells, blank], dim=1)

    def _read(self, path: Path) -> None:
        metadata = read_safetensors_header(path, FORMAT_VERSION).metadata
        for name, tensor in load_sealed(path).items():
            if name.startswith(_MASK_PREFIX):
                self.masks[int(name.removeprefix(_MASK_PREFIX))] = tensor.numpy().tobytes()
            else:
                setattr(self, name, tensor)
        about = json.loads(metadata["ledger"])
        self.columns, self.revision = about["columns"], about["revision"]
        self.intakes = [Intake(**intake) for intake in about["intakes"]]


@dataclass
class Ledgers:
    """A folder of ledgers, with one file for each site and kind. It opens each file only once.

    Attributes:
        folder: The folder. Without one, the ledgers last only as long as this object.
        is_written: Whether this process keeps the files up to date.
    """

    folder: Path | None = None
    is_written: bool = True
    _open: dict[tuple[str, str], Ledger] = field(default_factory=dict)

    def of(self, site: str, kind: str) -> Ledger:
        """Returns the named site's ledger of one kind: `labels`, `unlabelled`, `val` or `test`."""
        if (site, kind) not in self._open:
            name = f"{quote(site, safe='', errors='surrogateescape')}.{kind}.safetensors"
            self._open[site, kind] = Ledger(self.folder and self.folder / name, self.is_written)
        return self._open[site, kind]


def load_or_create_secret(root: Path) -> bytes:
    """Returns the key from which the jitter is drawn, which is kept in `root/ledgers/secret`."""
    path = root.expanduser() / "ledgers" / "secret"
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            draft = path.with_name(f".{token_hex(8)}")
            draft.touch(0o600)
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
