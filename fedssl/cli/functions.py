"""Commands as functions for a notebook. Each prints and writes as its command does.

A keyword is a flag, and a dictionary stands for a group: `data={"source": "x"}` is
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
from fedssl.runtime.text import from_spreadsheet

Place = str | PathLike[str]
Row = dict[str, Any]

# These columns hold names, even where a name looks like a number.
_NAMES = ("file", "label", "group", "column", "metric", "counted_most")
# These flags take a dictionary as their one value.
_MAPS = ("names",)


def compare(*runs: Place, **flags: Any) -> list[Row]:
    """Runs `fedssl compare`, and returns a row of unscaled numbers for each group of runs."""
    return _rows(_run("compare", runs, flags).result)


def evaluate(*runs: Place, encoder: ModuleSource | None = None, **flags: Any) -> Row:
    """Runs `fedssl evaluate`, and returns the figures. For several runs, they are by run."""
    with supplying(encoder):
        return _run("evaluate", runs, flags).result


def sweep(file: Place, **flags: Any) -> list[Row]:
    """Runs `fedssl sweep`, and returns each run's summary, with its `folder` and swept `settings`.

    A run that failed has no row. The printed lines say why.
    """
    return _run("sweep", [file], flags).result


def predict(
    run: Place, images: Place, encoder: ModuleSource | None = None, **flags: Any
) -> list[Row]:
    """Runs `fedssl predict` on a source of images, and returns the rows of the table it wrote."""
    with supplying(encoder):
        command = _run("predict", [run], {**flags, "data.source": images})
    with Path(command.out).expanduser().open(newline="", encoding="utf-8") as file:
        return _rows([from_spreadsheet(cell) for cell in row] for row in csv.reader(file))


def _run(name: str, paths: Sequence[Place], flags: Mapping[str, Any]) -> Any:
    """Returns the command, after it has run."""
    if not all(isinstance(path, str | PathLike) for path in paths):
        raise UsageError(f"fedssl.{name} takes each path as an argument: put * before a list")
    places = [fspath(path) for path in paths]
    command, layers = commands.command(name).from_flags(places, list(_as_flags(flags)))
    command.execute(places, layers)
    return command


def _as_flags(values: Mapping[str, Any], group: str = "") -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, Mapping) and name not in _MAPS:
            yield from _as_flags(value, f"{group}{name}.")
        elif name == "config" and isinstance(value, list | tuple):
            yield from (f"--config={fspath(file)}" for file in value)
        elif isinstance(value, str | PathLike):
            yield f"--{group}{name}={fspath(value)}"
        else:
            yield f"--{group}{name}={json.dumps(value, default=_plain)}"


def _plain(value: Any) -> object:
    """Returns NumPy's and torch's numbers as Python's, and a path or the like as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _rows(table: Iterable[Sequence[str]]) -> list[Row]:
    header, *rows = table
    return [
        {name: _value(name, cell) for name, cell in zip(header, row, strict=True)} for row in rows
    ]


def _value(column: str, cell: str) -> Any:
    """Returns a cell as a number, a truth value or text, and None if it is empty."""
    if column in _NAMES:
        return cell
    try:
        return json.loads(cell or "null")
    except ValueError:
        return cell
