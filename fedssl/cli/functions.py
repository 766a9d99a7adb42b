"""Commands as functions for a notebook. Each prints and writes as its command does.

A keyword is a flag, and a dictionary stands for a prefix: `data={"source": "x"}` is
`--data.source x`. A mistake raises `UsageError`. `encoder` may also be a function or a module.
"""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from fedssl.cli import commands
from fedssl.errors import UsageError
from fedssl.models.own_encoder import ModuleSource, supplying
from fedssl.options.layers import read_arguments
from fedssl.runtime.text import from_spreadsheet

FilePath = str | PathLike[str]
Row = dict[str, Any]

# These columns hold names, even where a name looks like a number.
_NAME_COLUMNS = ("file", "label", "group", "column", "metric", "counted_most")
# These flags take a dictionary as their one value.
_MAP_FLAGS = ("names",)


def compare(*runs: FilePath, **flags: Any) -> list[Row]:
    """Runs `fedssl compare`, and returns a row of unscaled numbers for each condition.

    A condition is a set of runs that differ only by their seeds.

    Args:
        *runs: The folders of runs, or folders that hold runs.
        **flags: The command's flags, such as `metric="knn/accuracy"` or `plot=None`.
    """
    return _rows(_run("compare", runs, flags).result)


def evaluate(*runs: FilePath, encoder: ModuleSource | None = None, **flags: Any) -> Row:
    """Runs `fedssl evaluate`, and returns its figures by metric, or for several runs by run.

    Args:
        *runs: The folders of runs, or the files of encoders.
        encoder: For a run with an encoder of your own, the function that makes the module.
        **flags: The command's flags, such as `shots=[1, 10]` or `data={"source": "other"}`.
    """
    with supplying(encoder):
        return _run("evaluate", runs, flags).result


def sweep(file: FilePath, **flags: Any) -> list[Row]:
    """Runs `fedssl sweep`, and returns each run's summary, with its `folder` and swept `settings`.

    A run that failed has no row. The printed lines say why.

    Args:
        file: A sweep file in the format of Weights & Biases.
        **flags: The command's flags, such as `out="runs/sweep"`, and any flags of `train`.
    """
    return _run("sweep", [file], flags).result


def predict(
    run: FilePath, images: FilePath, encoder: ModuleSource | None = None, **flags: Any
) -> list[Row]:
    """Runs `fedssl predict`, and returns the rows of the table that it wrote.

    Args:
        run: The folder of a run, or its classifier's file.
        images: An image, a folder of images or a table of them.
        encoder: For a run with an encoder of your own, the function that makes the module.
        **flags: The command's flags, such as `out="new.csv"` or `probabilities=True`.
    """
    with supplying(encoder):
        command = _run("predict", [run], {**flags, "data.source": images})
    with Path(command.out).expanduser().open(newline="", encoding="utf-8") as file:
        return _rows([from_spreadsheet(cell) for cell in row] for row in csv.reader(file))


def _run(name: str, paths: Sequence[FilePath], flags: Mapping[str, Any]) -> Any:
    """Runs the command of that name, and returns it with its `result`."""
    if not all(isinstance(path, str | PathLike) for path in paths):
        raise UsageError(f"fedssl.{name} takes each path as an argument: put * before a list")
    texts, typed = [fspath(path) for path in paths], list(_as_flags(flags))
    command, layers = commands.command(name).from_layers(texts, typed, read_arguments(typed))
    command.execute(texts, layers)
    return command


def _as_flags(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yields keywords as the flags that a user would type."""
    for name, value in values.items():
        if isinstance(value, Mapping) and name not in _MAP_FLAGS:
            yield from _as_flags(value, f"{prefix}{name}.")
        elif name == "config" and isinstance(value, list | tuple):
            yield from (f"--config={fspath(file)}" for file in value)
        elif isinstance(value, str | PathLike):
            yield f"--{prefix}{name}={fspath(value)}"
        else:
            yield f"--{prefix}{name}={json.dumps(value, default=_plain)}"


def _plain(value: Any) -> object:
    """Returns NumPy's and torch's numbers as Python's, and a path or the like as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _rows(table: Iterable[Sequence[str]]) -> list[Row]:
    """Returns each row of a table of text as typed values under the names in its header."""
    header, *rows = table
    return [
        {name: _value(name, cell) for name, cell in zip(header, row, strict=True)} for row in rows
    ]


def _value(column: str, cell: str) -> Any:
    """Returns a cell as a number, a truth value or text, and None if it is empty."""
    if column in _NAME_COLUMNS:
        return cell
    try:
        return json.loads(cell or "null")
    except ValueError:
        return cell
