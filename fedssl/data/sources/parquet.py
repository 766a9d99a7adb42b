"""Reads Parquet and Arrow files of images, as Hugging Face's `datasets` writes them.

Listing reads only the small columns. The images' bytes are read when they are decoded.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedssl.data.sources.cells import as_text
from fedssl.data.sources.columns import Header, Row, find_columns
from fedssl.data.sources.listing import Embedded, Hints, Item, Source, split_named_in
from fedssl.data.sources.table import Table
from fedssl.data.sources.walking import Tree
from fedssl.errors import UsageError
from fedssl.runtime.text import listed

_BATCH = 64


def read_tree(tree: Tree, hints: Hints) -> Source | None:
    """Returns the images in a folder's tables, or None if it has no table of images.

    A file's name, or its folder's, tells its split.
    """
    if not (files := _tables_of_images(tree, hints)):
        return None
    table, splits = Table(hints), {file: split_named_in(str(file)) for file in files}
    subsets = {file: _subset_of(file) for file in files}
    for file, split in splits.items():
        # As in client=north/, which is how pandas and Spark store a column of few values.
        constants = dict(unquote(part).split("=", 1) for part in file.parent.parts if "=" in part)
        if hints.sites and subsets[file]:
            constants.setdefault("client", Path(subsets[file]).parts[0])
        add_file(table, tree.root / file, split or "train", constants)
        tree.unread[file.suffix.lower()] -= 1
    unnamed = [str(file) for file, split in splits.items() if not split]
    if unnamed and len({re.sub(r"\d+", "", str(f)) for f in files}) > 1:
        table.notes.append(
            f"The names of {listed(unnamed, 10)} give no split, so they are trained on: if they "
            "are held out, put val or test in their names."
        )
    if len(distinct_subsets := sorted(set(subsets.values()) - {""})) > 1 and not hints.sites:
        table.notes.append(
            f"The folders {listed(distinct_subsets, 10)} are read as one set. If they are "
            "configurations, give one of them; if sites, add --partition Natural."
        )
    listed_files = {entry.item for entry in table.entries if isinstance(entry.item, str)}
    if loose := [
        f for names in tree.images if (f := str(tree.root.joinpath(*names))) not in listed_files
    ]:
        table.notes.append(f"{len(loose)} image files in no table are left out: {listed(loose)}.")
    table.notes += tree.notices()
    return table.source()


def read_file(path: Path, hints: Hints) -> Source:
    add_file(table := Table(hints), path)
    return table.source()


def add_file(
    table: Table, path: Path, split: str = "train", constants: dict[str, str] | None = None
) -> None:
    """Adds a file's rows to the table, without reading the images' bytes.

    Args:
        split: That of the rows which name none.
        constants: The value in all rows of each column that the file lacks, such as its client.
    """
    with _opened(path) as file:
        roles = find_columns(all_names := file.schema.names, file.kinds)
        if "image" not in roles:
            raise UsageError(f"{path} has columns {all_names}: name its images img or image")
        column_by_role = {role: all_names[at] for role, at in roles.items()}
        items = _items(file, image := column_by_role.pop("image"), table)
        if nested := [
            n for n in column_by_role.values() if pa.types.is_nested(file.schema.field(n).type)
        ]:
            raise UsageError(f"{path} has lists in {nested[0]}: give each image a single value")
        names = [f.name for f in file.schema if f.name != image and _is_plain(f.type)]
        columns = {name: file.read(name).to_pylist() for name in names}
    value_names = {
        role: file.features.get(name, {}).get("names", []) for role, name in column_by_role.items()
    }
    numbering = table.numbering(value_names.pop("label", []))
    for role, names_of_values in value_names.items():
        name_of = dict(enumerate(names_of_values))
        columns[column_by_role[role]] = [
            name_of.get(cell, cell) for cell in columns[column_by_role[role]]
        ]
    shared = {name: value for name, value in (constants or {}).items() if name not in all_names}
    header = Header([image, *columns, *shared], path, kinds=file.kinds)
    # Of two columns with one role, the file's own counts.
    header.roles |= {
        role: header.names.index(name.strip()) for role, name in column_by_role.items()
    }
    if numbering:
        header.class_columns.add(header.roles["label"])
    for row, item in enumerate(items):
        cells = ["", *(as_text(column[row]) for column in columns.values()), *shared.values()]
        table.add(item, Row(Embedded(str(path), "", row), header, cells), split, numbering)


def _is_plain(kind: pa.DataType) -> bool:
    """Whether a column holds a number, a word or a list of words for each row."""
    if pa.types.is_list(kind):
        return pa.types.is_string(kind.value_type)
    return not pa.types.is_nested(kind) and "binary" not in str(kind)


def contents(items: Sequence[Embedded]) -> Iterator[bytes | np.ndarray]:
    """Yields the content of these items of one file, whose rows must be in rising order.

    Only a few are in memory at a time.
    """
    column, rows = items[0].column, np.array([item.row for item in items])
    with _opened(Path(items[0].file)) as file:
        for start, batch in file.batches(column, rows):
            for row in rows[slice(*rows.searchsorted([start, start + len(batch)]))]:
                cell = batch[int(row - start)].as_py()
                content = cell.get("bytes") if isinstance(cell, dict) else cell
                if isinstance(content, list) and file.is_array(column):
                    yield np.array(content, file.features[column].get("dtype"))
                else:
                    yield content if isinstance(content, bytes) else b""


class _ArrowFile:
    """An Arrow file of a table. It is mapped, so what is not used is not read.

    Attributes:
        content: The table, or for Parquet the open file.
        rows: The number of rows.
        features: Hugging Face's description of each column, by its name.
        kinds: Hugging Face's type of each column, such as `Image` or `ClassLabel`.
    """

    def __init__(self, path: Path, content: Any, schema: pa.Schema, rows: int) -> None:
        self.path, self.content, self.schema, self.rows = path, content, schema, rows
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features") or {}
        self.features = {
            name: feature for name, feature in features.items() if isinstance(feature, dict)
        }
        self.kinds = {name: feature.get("_type", "") for name, feature in self.features.items()}

    def is_array(self, column: str) -> bool:
        """Whether a column holds arrays of a fixed shape, and no encoded images."""
        return "shape" in self.features.get(column, {})

    def read(self, column: str, part: str | None = None) -> pa.ChunkedArray:
        """Returns a column, or one field of a column of structs."""
        whole = self.content[column]
        return whole.flatten()[whole.type.get_field_index(part)] if part else whole

    def batches(self, column: str, rows: np.ndarray) -> Iterator[tuple[int, pa.Array]]:
        """Yields runs of the column that cover those rows, each with the row where it starts."""
        yield 0, self.content[column]

    def lacks_bytes(self, column: str) -> np.ndarray:
        """Returns for each row whether its image is only a path, with no bytes in the file."""
        return self.read(column, "bytes").is_null().to_numpy()


class _ParquetFile(_ArrowFile):
    """A Parquet file of a table, from which only the row groups that are needed are read."""

    def read(self, column: str, part: str | None = None) -> pa.ChunkedArray:
        whole = self.content.read([f"{column}.{part}" if part else column])
        return (whole.flatten() if part else whole)[0]

    def batches(self, column: str, rows: np.ndarray) -> Iterator[tuple[int, pa.Array]]:
        for number, (start, end) in enumerate(self._row_groups()):
            if np.diff(rows.searchsorted([start, end])):
                batches = self.content.iter_batches(_BATCH, [number], [column], use_threads=False)
                for batch in batches:
                    yield start, batch[0]
                    start += len(batch)

    def lacks_bytes(self, column: str) -> np.ndarray:
        """Returns for each row whether its image is only a path, with no bytes in the file.

        Row groups whose statistics show no null are not read.
        """
        lacks = np.ones(self.rows, dtype=bool)
        at = [leaf.path for leaf in self.content.schema].index(f"{column}.bytes")
        for number, (start, end) in enumerate(self._row_groups()):
            counts = self.content.metadata.row_group(number).column(at).statistics
            lacks[start:end] = not (counts and counts.null_count == 0)
        for start, batch in self.batches(column, np.flatnonzero(lacks)):
            lacks[start : start + len(batch)] = batch.field("bytes").is_null()
        return lacks

    def _row_groups(self) -> Iterator[tuple[int, int]]:
        """Yields the first row of each row group, and the row after its last."""
        end = 0
        for number in range(self.content.num_row_groups):
            start, end = end, end + self.content.metadata.row_group(number).num_rows
            yield start, end


@contextmanager
def _opened(path: Path) -> Iterator[_ArrowFile]:
    """Opens an Arrow or Parquet file for a block, and names it in any error of reading."""
    try:
        if path.suffix.lower() == ".arrow":
            with pa.memory_map(str(path)) as mapped:
                table = pa.ipc.open_stream(mapped).read_all()
                yield _ArrowFile(path, table, table.schema, len(table))
        else:
            with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                yield _ParquetFile(path, file, file.schema_arrow, file.metadata.num_rows)
    except (OSError, pa.ArrowException, json.JSONDecodeError) as error:
        raise UsageError(f"cannot read {path} ({error}): replace it with a whole copy") from error


def _tables_of_images(tree: Tree, hints: Hints) -> list[Path]:
    """Returns the folder's tables that have images, preferring Parquet to Arrow files.

    Tables deep in the folder count only if nothing else does, or if each site has its own.
    """

    def with_images(files: list[Path]) -> list[Path]:
        chosen = []
        for file in files:
            with _opened(tree.root / file) as opened:
                if "image" in find_columns(opened.schema.names, opened.kinds):
                    chosen.append(file)
        return [file for file in chosen if file.suffix.lower() == ".parquet"] or chosen

    files = [Path(*names) for names in sorted(tree.tables, key=len)]
    near_the_top = with_images([file for file in files if len(file.parts) <= 2])
    return (
        with_images(files)
        if not tree.images and (hints.sites or not near_the_top)
        else near_the_top
    )


def _subset_of(file: Path) -> str:
    """Returns a file's folder, without the parts that are splits, columns or the Hub's `data`."""
    parts = file.parent.parts
    return "/".join(p for p in parts if not (split_named_in(p) or "=" in p or p == "data"))


def _items(file: _ArrowFile, column: str, table: Table) -> list[Item]:
    """Returns an item for each row: the path of a file beside the table, or an `Embedded` one."""

    def located(name: str | None) -> str:
        folder = file.path.parent
        return table.locate(name or "", folder) or str(folder / (name or ""))

    kind = file.schema.field(column).type
    if pa.types.is_dictionary(kind) or "string" in str(kind).partition("<")[0]:
        return list(map(located, file.read(column).to_pylist()))
    if pa.types.is_nested(kind) and not pa.types.is_struct(kind) and not file.is_array(column):
        raise UsageError(f"{file.path} has lists in {column}: give each row a single image")
    parts = [field.name for field in kind] if pa.types.is_struct(kind) else []
    names = file.read(column, "path").to_pylist() if "path" in parts else [None] * file.rows
    is_outside = np.full(file.rows, True)
    if "bytes" in parts and any(names):
        is_outside = file.lacks_bytes(column)
    where = str(file.path)
    return [
        located(name) if name and is_outside[row] else Embedded(where, column, row, name)
        for row, name in enumerate(names)
    ]
