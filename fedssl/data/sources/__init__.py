"""Sources: where images come from. A source lists its images, and leaves decoding for later.

`open_source` chooses the reader for a name, a folder, a table, Parquet files, arrays or a torch
`Dataset`. Each gives a `Source`, which `listing.py` defines.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedssl.data import slides, volumes
from fedssl.data.sources import array_files, folders, manifest, sheets
from fedssl.data.sources.datasets import read_datasets
from fedssl.data.sources.demo import make_demo
from fedssl.data.sources.listing import Hints, Listing, Source, split_named_in
from fedssl.data.sources.named import NAMED, TINY_ANNOTATIONS, read_named, read_tiny_imagenet
from fedssl.data.sources.walking import TABLE_SUFFIXES, walk
from fedssl.errors import UsageError

__all__ = ["BUILT_IN", "Hints", "Listing", "Source", "open_source"]

BUILT_IN = ("demo", *NAMED)


def open_source(
    source: Any, root: Path, download: bool, hints: Hints | None = None, flag: str = "source"
) -> Source:
    """Returns the built-in set of that name, the data at that path, or that Python data set.

    Args:
        source: What the user gave as `--data.source`.
        root: Where the named sets are kept.
        download: Whether to download a named set that is not there.
        hints: What the user said about how to read it.
        flag: The flag that messages name, without `data.`.
    """
    hints = hints or Hints()
    if not isinstance(source, str | Path):
        by_split = source if isinstance(source, Mapping) else {"": source}
        return read_datasets({name: _as_dataset(part) for name, part in by_split.items()}, hints)
    name = str(source)
    if name == "demo":
        return make_demo()
    if name in NAMED:
        return replace(read_named(name, root, download), root=str(root))
    path = Path(name).expanduser()
    if not name or not path.exists():
        raise UsageError(
            f"--data.{flag} {name} does not exist: give {', '.join(BUILT_IN)}, "
            "or the path of an image folder, a CSV manifest or Parquet files"
        )
    return replace(_read_path(path, hints, flag), root=str(path if path.is_dir() else path.parent))


def _as_dataset(source: Any) -> Any:
    return array_files.rows_of_tuple(source) if array_files.is_tuple_of_arrays(source) else source


def _read_path(path: Path, hints: Hints, flag: str) -> Source:
    """Reads a folder or a file, by the reader for its kind."""
    if (path / TINY_ANNOTATIONS).is_file():
        return read_tiny_imagenet(path)
    if path.is_dir():
        return _read_folder(path, hints)
    if path.suffix.lower() in TABLE_SUFFIXES:
        from fedssl.data.sources import parquet  # pyarrow is slow to import

        source = parquet.read_file(path, hints)
    elif path.suffix.lower() in (*sheets.SUFFIXES, *sheets.OTHER_SPREADSHEETS):
        source = manifest.read_manifest(path, hints)
    elif path.suffix.lower() in array_files.SUFFIXES:
        source = read_datasets(array_files.rows_of_file(path), hints)
    else:
        raise UsageError(
            f"--data.{flag} {path} is no folder, .csv, .xlsx, .parquet or .npz file: give one of "
            "those, and unpack an archive first"
        )
    if split_named_in(path.name) in ("val", "test") and list(source.splits) == ["train"]:
        source.notes.append(f"{path} is the only file, so its images count as training images.")
    return source


def _read_folder(path: Path, hints: Hints) -> Source:
    """Reads a folder as Parquet tables of images if it has any, and else as folders of images."""
    tree = walk(path, hints.sites)
    if not hints.rules.reads_volumes:
        suffixes = (*volumes.SUFFIXES, *slides.SUFFIXES)
        tree.images = [names for names in tree.images if not names[-1].lower().endswith(suffixes)]
    if tree.tables:
        from fedssl.data.sources import parquet

        if source := parquet.read_tree(tree, hints):
            return source
    if tree.images:  # these get their notice once it is known which of them are used
        tree.unread.subtract(Path(names[-1]).suffix.lower() for names in tree.sheets)
    source = folders.read_tree(tree, hints)
    return replace(source, tables=[path.joinpath(*names) for names in sorted(tree.sheets)])
