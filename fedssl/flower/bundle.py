"""Makes the modules of one approved bundle importable, and forgets those of the one before."""

import importlib
import sys
import tempfile
from pathlib import Path

from fedssl.flower.terms import Terms

_loaded: dict[str, tempfile.TemporaryDirectory[str]] = {}


def load_bundle(terms: Terms) -> None:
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
