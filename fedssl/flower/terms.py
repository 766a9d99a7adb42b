"""A run's terms: the flags, the code and the kinds of query that it asks a site to accept.

They come with every query, and the site checks them against its policy, `site.toml`. The code is a
bundle of the user's own Python modules.
"""

import hashlib
import importlib
import json
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath

from fedssl.errors import UsageError
from fedssl.options.layers import Layer
from fedssl.runtime.files import checked_entries

FORMAT_VERSION = 1
TRAINING, STATISTICS, CLASSIFIER = "training", "statistics", "classifier"
# What a site sends in answer to each kind of query, in the words of its review.
QUERIES = {
    TRAINING: "its change to the weights, with the means of its training metrics",
    STATISTICS: "means over its batch, such as its mean embedding",
    CLASSIFIER: "counts of its labels, sums over its features, and counts of right answers",
}

# The folder of the one bundle that is importable, by the bundle's hash.
_loaded: dict[str, tempfile.TemporaryDirectory[str]] = {}


@dataclass(frozen=True)
class Terms:
    """The options of a run as a site gets them, and what comes with those.

    Attributes:
        flags: The value of each flag that is for sites, as text.
        bundle: The source of the user's own modules, by path, with one character for each byte.
        queries: The kinds of query that the run will put.
        version: The version of the server's fedssl.
        sites_in_moments: If the run has user verification ask for each site's mean embedding, the
            fewest sites over which the server could unmask a sum of those. It is 1 without secure
            aggregation.
    """

    flags: Layer
    bundle: dict[str, str]
    queries: list[str]
    version: str
    sites_in_moments: int | None = None

    @property
    def bundle_hash(self) -> str:
        """The hash by which a site approves the bundle's code."""
        return hashlib.sha256(json.dumps(self.bundle, sort_keys=True).encode()).hexdigest()

    @property
    def settings_hash(self) -> str:
        """The hash by which a site approves the flags and the code, apart from `--stop_after`."""
        flags = {flag: text for flag, text in self.flags.items() if flag != "stop_after"}
        settings = json.dumps([flags, self.bundle_hash], sort_keys=True)
        return hashlib.sha256(settings.encode()).hexdigest()

    def unpack_bundle(self, folder: Path) -> None:
        """Writes the bundle's modules into the folder, and refuses a path that is no module's."""
        for name, text in self.bundle.items():
            parts = PurePosixPath(name.removesuffix(".py")).parts
            are_names = all(part.replace("-", "_").isidentifier() for part in parts)
            if not (name.endswith(".py") and are_names):
                raise UsageError("the run's bundle holds a file that is no Python module")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode("latin-1"))

    @classmethod
    def read(cls, path: Path) -> "Terms":
        stored = json.loads(path.read_bytes())
        return cls(**checked_entries(path, stored, FORMAT_VERSION))

    def as_file(self) -> bytes:
        """Returns the content of `terms.json`."""
        return json.dumps(asdict(self) | {"format_version": FORMAT_VERSION}, indent=2).encode()


def load_bundle(terms: Terms) -> None:
    """Makes the modules of an approved bundle importable, and forgets those of the one before."""
    if terms.bundle_hash in _loaded:
        return
    while _loaded:
        folder = _loaded.popitem()[1].name
        sys.path[:] = [entry for entry in sys.path if entry != folder]
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(folder):
                del sys.modules[name]
    if terms.bundle:
        new_folder = tempfile.TemporaryDirectory(prefix="fedssl-bundle-")
        terms.unpack_bundle(Path(new_folder.name))
        sys.path.insert(0, new_folder.name)
        importlib.invalidate_caches()
        _loaded[terms.bundle_hash] = new_folder
