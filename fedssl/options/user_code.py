"""Imports what a flag names in the user's own code, as in `--method my_module.Mine`."""

import importlib
import sys
from pathlib import Path
from typing import Any

from fedssl.errors import UsageError


def is_import_path(text: str) -> bool:
    """Returns whether the text has the form `module.name`."""
    return "." in text and all(part.isidentifier() for part in text.split("."))


def is_shipped(cls: type) -> bool:
    """Returns whether a class is one of fedssl's own, and not the user's or a library's."""
    return cls.__module__.startswith("fedssl.")


def import_named(flag: str, path: str, form: str = "module.Class") -> Any:
    """Returns the object at `module.name`, whose module may lie in the working folder.

    Args:
        flag: The flag that named it, for the error message.
        path: The module and the name, joined by a dot.
        form: What the error message asks for.
    """
    module, _, name = path.rpartition(".")
    # A flag's function is called without arguments, and Python's own have nothing to offer.
    if module.partition(".")[0] in sys.stdlib_module_names:
        raise UsageError(f"--{flag} {path} is in Python's own library: give your module's name")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:
        raise UsageError(
            f"--{flag} {path} cannot be imported ({type(error).__name__}: {error}): "
            f"give {form}, with the module in the working folder"
        ) from error


def import_path_of(thing: object) -> str | None:
    """Returns the `module.name` by which another process could import a function or a class.

    A lambda, an instance and anything that a script or a notebook defines have none.
    """
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", "")
    if module in (None, "__main__") or getattr(sys.modules.get(module), name, None) is not thing:
        return None
    return f"{module}.{name}"
