"""Federated self-supervised learning on PyTorch Lightning.

The names in `fedssl.public` load on first use, so that `--help` need not wait for torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from fedssl.version import __version__ as __version__

if TYPE_CHECKING:
    from fedssl.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if find_spec(f"fedssl.{name}"):
            return import_module(f"fedssl.{name}")
        # jsonargparse looks here for each command's class, and those two must not load torch.
        if name == "__all__" or not (name.startswith("_") or name in ("Compare", "Report")):
            public = vars(import_module("fedssl.public"))
            if name == "__all__":
                return ["__version__", *(own for own in public if not own.startswith("_"))]
            if name in public:
                return public[name]
        raise AttributeError(f"module 'fedssl' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
