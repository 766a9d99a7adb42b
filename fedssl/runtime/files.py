"""Writing files so that a crash leaves the old version or the new, never a part."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from fedssl.errors import UsageError

_Made = TypeVar("_Made")

CLASSIFIER_FILE = "classifier.safetensors"
ENCODER_FILE = "encoder.safetensors"
SPLIT_FILE = "split.safetensors"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete and on the disk."""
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


def check_format(what: object, found: object, supported: int) -> None:
    """Refuse a stored file that this release did not write and cannot migrate."""
    if not str(found).isdigit():
        raise UsageError(f"{what} has no format version: give a file that fedssl wrote")
    if int(str(found)) > supported:
        raise UsageError(f"{what} has format {found}, newer than {supported}: upgrade fedssl")


def write_json(path: Path, entries: Mapping[str, Any], version: int, **style: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps({"format_version": version, **entries}, **style).encode() + b"\n")


def read_json(path: Path, supported: int, make: Callable[..., _Made], remedy: str) -> _Made:
    """What `make` gives with the file's entries as keywords, or with none if there is no file."""
    if not path.exists():
        return make()
    try:
        entries = json.loads(path.read_bytes())
        check_format(path, entries.pop("format_version", None), supported)
        return make(**entries)
    except (OSError, UnicodeError, json.JSONDecodeError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error}): {remedy}") from error
