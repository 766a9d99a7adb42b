"""What a run asks of a site. It comes with every message, so a site checks it every time."""

import hashlib
import importlib
import json
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath

from fedssl.errors import UsageError
from fedssl.options.layers import Layer
from fedssl.runtime.files import check_format

FORMAT_VERSION = 1
TRAINING, STATISTICS, CLASSIFIER = "training", "statistics", "classifier"
QUERIES = {
    TRAINING: "its change to the weights, with the means of its training metrics",
    STATISTICS: "means over its batch, such as its mean embedding",
    CLASSIFIER: "counts of its labels, sums over its features, and counts of right answers",
}

_loaded: dict[str, tempfile.TemporaryDirectory[str]] = {}


@dataclass(frozen=True)
class Terms:
    """The options of a run as a site gets them, and what comes with those.

    Attributes:
        bundle: The user's own modules, each under its path, with a letter for each byte.
        queries: The kinds of query that the run will put.
        version: That of the server's fedssl.
        sites_in_moments: The fewest sites over which the server could open a sum of the vectors
            of user verification, if the run asks for those. It is 1 without masks.
    """

    flags: Layer
    bundle: dict[str, str]
    queries: list[str]
    version: str
    sites_in_moments: int | None = None

    @property
    def bundle_hash(self) -> str:
        return hashlib.sha256(json.dumps(self.bundle, sort_keys=True).encode()).hexdigest()

    @property
    def settings_hash(self) -> str:
        """Returns a hash of the flags and the code. Where the run pauses is no part of it."""
        flags = {flag: text for flag, text in self.flags.items() if flag != "stop_after"}
        settings = json.dumps([flags, self.bundle_hash], sort_keys=True)
        return hashlib.sha256(settings.encode()).hexdigest()

    def unpack_bundle(self, folder: Path) -> None:
        for name, text in self.bundle.items():
            parts = PurePosixPath(name.removesuffix(".py")).parts
            if not name.endswith(".py") or not all(
                p.replace("-", "_").isidentifier() for p in parts
            ):
                raise UsageError("the run's bundle holds a file that is no Python module")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode("latin-1"))

    @classmethod
    def read(cls, path: Path) -> "Terms":
        stored = json.loads(path.read_bytes())
        check_format(path, stored.pop("format_version", None), FORMAT_VERSION)
        return cls(**stored)

    def as_file(self) -> bytes:
        return json.dumps(asdict(self) | {"format_version": FORMAT_VERSION}, indent=2).encode()


def load_bundle(terms: Terms) -> None:
    """Make the modules of an approved bundle importable, and forget those of the one before."""
    if terms.bundle_hash in _loaded:
        return
    while _loaded:
        folder = _loaded.popitem()[1].name
        sys.path[:] = [entry for entry in sys.path if entry != folder]
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(folder):
                del sys.modules[name]
    if terms.bundle:
        kept = tempfile.TemporaryDirectory(prefix="fedssl-bundle-")
        terms.unpack_bundle(Path(kept.name))
        sys.path.insert(0, kept.name)
        importlib.invalidate_caches()
        _loaded[terms.bundle_hash] = kept
