"""Keeps a copy and a hash of the user's own modules in a run's folder.

They record what the run was trained with, and show when the code has changed since. The copies are
never run.
"""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedssl.options.user_code import import_named
from fedssl.runtime.text import listed
from fedssl.storage.folder import RunFolder
from fedssl.storage.record import RunRecord

# The contents of each file, by its path from the folder that it is imported from.
Sources = dict[str, bytes]


def sources_of(code: Iterable[type | str]) -> Sources:
    """Returns the user's files that define this code, and the files beside them that those import.

    Each is under its path from the folder that it is imported from.

    Args:
        code: Classes, whose ancestors count too, and the import paths of functions.
    """
    modules = {sys.modules.get(name) for each in code for name in _module_names(each)}
    waiting = []
    for module in modules:
        file = Path(getattr(module, "__file__", None) or "")
        if module and file.suffix == ".py" and file.is_file() and not _is_installed(file):
            depth = module.__name__.count(".") + (file.name == "__init__.py")
            waiting.append((file.absolute().parents[depth], file.absolute()))
    sources: Sources = {}
    while waiting:
        root, file = waiting.pop()
        name = file.relative_to(root).as_posix()
        if name not in sources and not name.startswith("fedssl/"):
            sources[name] = file.read_bytes()
            waiting += [(root, other) for other in _imported_files(sources[name], file, root)]
    return dict(sorted(sources.items()))


def _module_names(code: type | str) -> list[str]:
    """Returns the modules of a class and its ancestors, or imports and returns a function's."""
    if isinstance(code, type):
        return [base.__module__ for base in inspect.getmro(code)]
    import_named("encoder", code, "module.function")
    return [code.rpartition(".")[0]]


def _hashes(sources: Sources) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in sources.items()}


def changed_since(summary: Mapping[str, Any], sources: Sources) -> list[str]:
    """Returns the files among the sources that had other contents when the summary was written."""
    before, now = summary.get("code", {}), _hashes(sources)
    return [name for name in before if now.get(name, before[name]) != before[name]]


def keep_code(folder: RunFolder, sources: Sources, done: int) -> dict[str, Any]:
    """Copies the files into a run's folder, and returns the entries for its summary.

    Code that changed while the run was paused goes beside the first copy, not over it.

    Args:
        folder: The run's folder.
        sources: The user's files.
        done: The round that the run goes on from; 0 for a new run.
    """
    summary = RunRecord(folder.path).summary if done and folder.summary.exists() else {}
    changed_after = summary.get("code_changed_after", [])
    if files := changed_since(summary, sources):
        print(f"Warning: {listed(files)} changed since this run's round {done}.", flush=True)
        changed_after = sorted({*changed_after, done})
    copies = folder.path / (f"code-after-round-{changed_after[-1]}" if changed_after else "code")
    for name, content in sources.items():
        (copies / name).parent.mkdir(parents=True, exist_ok=True)
        (copies / name).write_bytes(content)
    return {"code": _hashes(sources)} | (
        {"code_changed_after": changed_after} if changed_after else {}
    )


def _is_installed(file: Path) -> bool:
    """Returns whether a file belongs to an installed package or to Python, and not to the user."""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return in_packages or file.is_relative_to(sysconfig.get_path("stdlib"))


def _imported_files(source: bytes, file: Path, root: Path) -> Iterator[Path]:
    """Yields the files under `root` that a file's import statements name, without running any."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # a file that is named in an import that never runs
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            start, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.relative_to(root).parts):
            start = file.parents[node.level - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for name in names:
            path = start
            for part in name.split("."):
                path = path / part
                yield from filter(Path.is_file, [path.with_suffix(".py"), path / "__init__.py"])
