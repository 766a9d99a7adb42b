"""Writes files so that a crash leaves the old version or the new, and checks format versions."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from safetensors import SafetensorError, safe_open

from fedssl.errors import UsageError

_Result = TypeVar("_Result")

CLASSIFIER_FILE = "classifier.safetensors"
ENCODER_FILE = "encoder.safetensors"
SPLIT_FILE = "split.safetensors"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file for writing, which takes the place of `path` once it is complete and on disk."""
    # Beside the target, because a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except Exception as error:
        # A failed write does not say to which file, and torch.save raises another error over it.
        for cause in (error, error.__context__):
            if isinstance(cause, OSError) and cause.errno:
                cause.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


class Header(NamedTuple):
    """What a safetensors file says before its tensors."""

    metadata: dict[str, str]
    tensor_names: list[str]


def read_safetensors_header(
    path: Path, supported: int, failure: str = "{path} is damaged ({error}): restore it"
) -> Header:
    """Returns the header of a safetensors file of fedssl's, or refuses one that it cannot read.

    Args:
        path: The file.
        supported: The newest format version that the caller can read.
        failure: The error for a file that is missing or damaged, with its `path` and the `error`.
    """
    try:
        with safe_open(path, "np") as file:
            header = Header(file.metadata() or {}, file.offset_keys())
    except (OSError, SafetensorError) as error:
        raise UsageError(failure.format(path=path, error=error)) from error
    check_format(path, header.metadata, supported)
    return header


def has_format_version(entries: Mapping[str, Any]) -> bool:
    """Returns whether these are the entries of a file that fedssl wrote."""
    return "format_version" in entries


def check_format(file: object, entries: Mapping[str, Any], supported: int) -> None:
    """Refuses a file whose entries have no `format_version`, or a newer one than `supported`."""
    version = entries.get("format_version")
    if not str(version).isdigit():
        raise UsageError(f"{file} has no format version: give a file that fedssl wrote")
    if int(str(version)) > supported:
        raise UsageError(f"{file} has format {version}, newer than {supported}: upgrade fedssl")


def checked_entries(file: object, entries: Mapping[str, Any], supported: int) -> dict[str, Any]:
    """Returns a file's entries without their `format_version`, which it checks first."""
    check_format(file, entries, supported)
    return {name: value for name, value in entries.items() if name != "format_version"}


def write_json(path: Path, entries: Mapping[str, Any], version: int, **style: Any) -> None:
    """Writes the entries and their `format_version` atomically. `style` goes to `json.dumps`."""
    with replacing(path) as file:
        file.write(json.dumps({"format_version": version, **entries}, **style).encode() + b"\n")


def read_json(path: Path, supported: int, make: Callable[..., _Result], remedy: str) -> _Result:
    """Reads a file that `write_json` wrote, and returns `make(**entries)`.

    Args:
        path: The file. If it does not exist, the result is `make()`.
        supported: The newest format version that the caller can read.
        make: Builds the result from the file's entries, as a dataclass does.
        remedy: What the error tells the user to do if the file is damaged.
    """
    if not path.exists():
        return make()
    try:
        entries = json.loads(path.read_bytes())
        return make(**checked_entries(path, entries, supported))
    except (OSError, UnicodeError, json.JSONDecodeError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error}): {remedy}") from error
