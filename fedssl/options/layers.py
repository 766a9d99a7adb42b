"""Flags and YAML files as layers: flat maps from a flag's name to the text that it was given.

A command gets a list of layers, in which later ones override earlier ones. Values stay text until
their declared type is known, so `1e-5` and `007` mean the same in a file and on the command line.
This file imports no torch, so that `--help` is quick.
"""

import ast
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import yaml

from fedssl.errors import UsageError

Layer = dict[str, str]

NO_VALUE = "\0"  # a flag that stands alone; no real argument can hold this character

# The flags that choose a class.
CLASS_FLAGS = ("method", "adapter", "partition", "algorithm", "server", "compression", "task")
# All that stands before a dot in a flag. In a file, a map under one of these holds further flags.
PREFIXES = {*CLASS_FLAGS, "classifier", "data", "knn", "privacy", "probe", "rank", "views", "wandb"}
_MAX_BYTES = 2**20
_MAX_VALUES = 10_000
_MAX_DEPTH = 20
_MAX_FILES = 50


class Implied(Layer):
    """A layer that fedssl supplies itself, such as the demo's recipe, and that no user wrote."""


def read_arguments(arguments: Sequence[str]) -> list[Layer]:
    """Returns a layer for each `--config` file in order, and a last one of the typed flags."""
    files: list[Layer] = []
    flags: Layer = {}
    for name, text in _pairs(arguments):
        if name == "config":
            files += read_with_includes(find_config(text))
        elif name.startswith("callbacks"):
            flags[f"{name}#{len(flags)}"] = _as_json(text)  # these may repeat, and order matters
        elif name in PREFIXES and text.startswith("{"):  # a sweep's nested parameters
            flags.update(_flatten(name, _compose(_as_json(text), f"--{name}")))
        else:
            flags[name] = _as_json(text)
    return [*files, flags]


def merged(layers: Sequence[Layer], starts: tuple[str, ...] = ("",)) -> Layer:
    """Returns one layer with the last text of each flag whose name has one of these starts."""
    return {f: text for layer in layers for f, text in layer.items() if f.startswith(starts)}


def is_set(layer: Layer, flag: str) -> bool:
    """Returns whether the layer gives the flag a value, other than any spelling of null."""
    return layer.get(flag, "null").lower() not in ("null", "none")


def as_layer(values: Mapping[str, object]) -> Layer:
    """Returns typed values as the text that flags would give them."""
    return {
        flag: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for flag, value in values.items()
    }


def split_paths(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the arguments that belong to no flag, which are paths, and then all the others."""
    paths: list[str] = []
    flags: list[str] = []
    for before, argument in itertools.pairwise(["", *arguments]):
        is_value = before.startswith("--") and "=" not in before
        is_flag = argument.startswith("--") or argument == "-h"
        (flags if is_flag or is_value else paths).append(argument)
    return paths, flags


def without(names: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """Returns every flag among the arguments but those in `names`, each as `--flag=value`."""
    kept = [(name, text) for name, text in _pairs(arguments) if name not in names]
    return [f"--{name}" if text == NO_VALUE else f"--{name}={text}" for name, text in kept]


def find_config(name: str) -> Path:
    """Returns the path of a config file. A missing `configs/...` means fedssl's own copy of it."""
    path = Path(name).expanduser()
    is_shipped = path.parts[:1] == ("configs",) and shipped_config(name).exists()
    return shipped_config(name) if is_shipped and not path.exists() else path


def shipped_config(name: str) -> Path:
    """Returns the path of a file that comes with fedssl, such as "configs/demo.yaml"."""
    package = Path(__file__).parents[1]
    # `configs/` lies inside an installed package, and beside it in a checkout.
    return (package if (package / "configs").is_dir() else package.parent) / name


def read_with_includes(path: Path) -> list[Layer]:
    """Returns the layers of the files that a file includes under `config`, and then its own."""
    layers: list[Layer] = []
    waiting = [path]
    while waiting:
        if len(layers) == _MAX_FILES:
            raise UsageError(
                f"{path} includes itself, or over {_MAX_FILES} files: check its `config` keys"
            )
        file = waiting.pop()
        layers.append(read_file(file))
        for name in _read_names(layers[-1].pop("config", ""), file):
            beside = file.parent / name
            is_shipped = name.startswith("configs/") and not beside.exists()
            waiting.append(find_config(name) if is_shipped else beside)
    return layers[::-1]


def _read_names(text: str, origin: Path) -> list[str]:
    """Returns the names of the files in the value of a `config` key: none, one or a list."""
    node = _compose(text, origin)
    if not isinstance(node, yaml.SequenceNode):
        return [] if text in ("", "null") else [text]
    return [str(entry.value) for entry in node.value]


def read_file(path: Path) -> Layer:
    """Returns the flags of one YAML file, without following its includes."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror}): check the path") from error
    if len(content) > _MAX_BYTES:
        raise UsageError(f"{path} is over 1 MiB, so it is no config: check --config")
    root = _compose(content, path)
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} is empty or not a config: write lines such as `rounds: 100`")
    layer: Layer = {}
    for name, text in _flatten("", root):
        if layer.setdefault(name, text) != text:
            raise UsageError(f"{path} gives {name} two values: remove one")
    return layer


def read_callbacks(text: str, origin: str) -> list[Layer]:
    """Returns a layer for each callback in the value of `--callbacks`.

    The value is one callback or a list. Each is a class's name, or a map with `class_path` and the
    arguments. Its layer has the class under "callbacks", and the arguments under "callbacks.NAME".
    """
    node = _compose(text, origin)
    if node is None or node.tag.endswith(":null") or text == "None":
        return []
    entries = node.value if isinstance(node, yaml.SequenceNode) else [node]
    return [dict(_flatten("callbacks", entry, holds_flags=True)) for entry in entries]


def _pairs(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields the name and the text of each flag, from `--name=text` or `--name text`."""
    waiting = list(reversed(arguments))
    while waiting:
        flag = waiting.pop()
        if flag != "-h" and (not flag.startswith("--") or flag == "--"):
            raise UsageError(f"unexpected argument {flag!r}: write --flag value, or see --help")
        name, equals, text = flag.lstrip("-").partition("=")
        if not equals and waiting and not waiting[-1].startswith("--"):
            text = waiting.pop()
        elif not equals:
            if name == "config":
                raise UsageError("--config needs a value: the path of a YAML file")
            text = NO_VALUE
        yield _normalise(name), text


def _normalise(name: str) -> str:
    """Returns a flag's name with underscores, and without `init_args` or `class_path`."""
    name = name.strip().replace("-", "_")
    return name.replace(".init_args.", ".").removesuffix(".class_path").removesuffix(".init_args")


def _as_json(text: str) -> str:
    """Returns a list or map in Python's notation as JSON, and any other text as it is.

    A sweep agent writes them in that notation, whose None is not YAML.
    """
    if not text.startswith(("[", "{", "(")):
        return text
    try:
        return json.dumps(ast.literal_eval(text))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


def _compose(content: str | bytes, origin: object) -> yaml.Node | None:
    """Returns the tree of some YAML, with its scalars still as text. Errors name the `origin`."""
    try:
        root = yaml.compose(content, yaml.SafeLoader)
    except yaml.YAMLError as error:
        problem = getattr(error, "problem", None) or "save it as UTF-8"
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}: " if mark else ""
        raise UsageError(
            f"{origin} is not valid YAML ({place}{problem}): check its brackets, and that indents "
            "and the gap after each colon are plain spaces"
        ) from error
    except RecursionError:
        raise UsageError(f"{origin} nests over {_MAX_DEPTH} deep: flatten it") from None
    # Aliases can make a small file unfold without bound.
    waiting, seen = [(root, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        seen += 1
        if seen > _MAX_VALUES or depth > _MAX_DEPTH:
            raise UsageError(
                f"{origin} has over {_MAX_VALUES} values or nests over {_MAX_DEPTH} deep: trim it"
            )
        if isinstance(node, yaml.MappingNode):
            waiting += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            waiting += [(child, depth + 1) for child in node.value]
    return root


def _flatten(
    name: str, node: yaml.Node | None, holds_flags: bool = False
) -> Iterator[tuple[str, str]]:
    """Yields each flag's dotted name and text from a tree of YAML.

    Args:
        name: The dotted name of the node; "" for the root.
        node: The tree. A list, or a map under a name that is no prefix, is one flag's value.
        holds_flags: Whether a map here holds further flags, although `name` is no prefix.
    """
    holds_flags = holds_flags or name in PREFIXES or not name
    if isinstance(node, yaml.MappingNode) and holds_flags:
        for key, child in node.value:
            inner = _normalise(f"{name}.{key.value}".removeprefix("."))
            yield from _flatten(inner, child, holds_flags=inner == name)
    elif isinstance(node, yaml.ScalarNode):
        if not node.tag.endswith(":null"):
            yield name, node.value
        elif not holds_flags:  # a heading with nothing under it sets nothing
            yield name, "null"
    elif node is not None:
        yield name, yaml.serialize(node)
