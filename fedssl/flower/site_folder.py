"""What a site keeps of one run, so that it can stop and start between any two messages."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from fedssl.data import ImageData
from fedssl.errors import UsageError
from fedssl.evaluation.features import Features
from fedssl.federation import Weights, nest, unnest
from fedssl.flower.records import from_bytes, to_bytes
from fedssl.flower.wire import Payload
from fedssl.models.sealed import load_sealed, save_sealed


@dataclass(frozen=True)
class SiteFolder:
    """A site's folder for one run, in which each set of tensors is a safetensors file."""

    path: Path

    def store_or_load(self, name: str, tensors: Weights) -> Weights:
        """Stores and returns the tensors that came with a message, or if none did, loads them."""
        if not tensors:
            return self._load(name)
        self._store(name, tensors)
        return tensors

    def check_images(self, data: ImageData) -> None:
        """Refuses images that differ from those that the run began with.

        Their checksum stays here, as it would let the server confirm a guess at the images.
        """
        current = {"checksum": torch.tensor(data.fingerprint())}
        if not self._has("images"):
            self._store("images", current)
        elif self._load("images") != current:
            raise UsageError(
                "the images are not the ones that this run began with: restore them, or start a "
                "new run"
            )

    def weights_of_round(self, done: int, weights: Weights) -> Weights:
        """Stores and returns the global weights after `done` rounds, or loads them if none came.

        The file is named by the round, so an earlier round's weights never stand in for them.
        """
        if weights:
            self._delete("held-*")
        return self.store_or_load(f"held-{done:d}", weights)

    def stored_answer(self, exchange: str) -> Payload | None:
        """Returns the site's last answer, before masking, if it was for `exchange`, or None."""
        if not self._has(name := _name_of_answer(exchange)):
            return None
        return Payload.unpack(from_bytes(self._load(name)["answer"].numpy().tobytes()))

    def store_answer(self, exchange: str, answer: Payload) -> None:
        """Stores an answer in place of the one before."""
        self._delete("answer-*")
        content = torch.frombuffer(bytearray(to_bytes(answer.pack())), dtype=torch.uint8)
        self._store(_name_of_answer(exchange), {"answer": content})

    def count_query(self, name: str) -> int:
        """Notes that the query of this name has come once more, and returns how often it has."""
        counts = self._load("asked") if self._has("asked") else {}
        counts[name] = counts.get(name, torch.tensor(0)) + 1
        self._store("asked", counts)
        return int(counts[name])

    def forget_features(self) -> None:
        self._file("features").unlink(missing_ok=True)

    @contextmanager
    def keeping_features(self, features: Features) -> Iterator[None]:
        """Fills the cache with the stored features, and after the block stores any that it gained.

        So each image is encoded once for all the queries of an evaluation.
        """
        stored = self._load("features") if self._has("features") else {}
        device = next(features.encoder.parameters()).device
        for split, rows in unnest("rows", stored).items():
            features.fill(split, rows, stored[split].to(device))
        yield
        known = {split: filled.nonzero()[:, 0] for split, (filled, _) in features.known.items()}
        if any(split not in stored or len(known[split]) > len(stored[split]) for split in known):
            values = {split: features.of(split, rows).cpu() for split, rows in known.items()}
            self._store("features", nest("rows", known) | values)

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def _has(self, name: str) -> bool:
        return self._file(name).exists()

    def _load(self, name: str) -> Weights:
        return load_sealed(self._file(name))

    def _store(self, name: str, tensors: Weights) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        save_sealed(tensors, self._file(name))

    def _delete(self, pattern: str) -> None:
        for file in self.path.glob(f"{pattern}.safetensors"):
            file.unlink()


def _name_of_answer(exchange: str) -> str:
    """Returns a name from a hash, since the server's text must not become part of a path."""
    return f"answer-{hashlib.sha256(exchange.encode()).hexdigest()[:32]}"
