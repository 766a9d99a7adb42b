"""The metadata files of a Hugging Face image folder, which give labels in place of subfolders."""

from typing import Any

from fedssl.data.sources.listing import Hints
from fedssl.data.sources.manifest import add_manifest
from fedssl.data.sources.table import Table
from fedssl.data.sources.walking import Tree
from fedssl.errors import UsageError
from fedssl.runtime.text import listed

_FIELDS = {"label": "label", "client": "site", "split": "split", "group": "group"}


def read_metadata(tree: Tree, hints: Hints, notes: list[str]) -> dict[str, dict[str, Any]]:
    """For each image below such a file, the fields of its `Entry` that the file has columns for."""
    described: dict[str, dict[str, Any]] = {}
    for names in sorted(tree.metadata, key=len):
        path, table = tree.root.joinpath(*names), Table(hints)
        try:
            if path.suffix == ".parquet":
                from fedssl.data.sources.parquet import add_file

                add_file(table, path)
            else:
                add_manifest(table, path)
        except UsageError as error:  # the name is common, and the images do without it
            notes.append(f"{path} is not used: {error}.")
            continue
        entries, classes = table.matched()
        notes += table.notices(path)
        if not (fields := [field for role, field in _FIELDS.items() if role in table.roles]):
            continue
        for entry in entries:
            label = classes[int(entry.label)] if classes and entry.label else entry.label
            facts = entry._replace(label=label)._asdict()
            described[str(entry.item)] = {field: facts[field] for field in fields}
        below = (n for n in tree.images if n[: len(names) - 1] == names[:-1])
        others = [file for n in below if (file := str(tree.root.joinpath(*n))) not in described]
        if others and "label" in fields:
            described |= {file: {"label": None} for file in others}
            notes.append(f"{path} gives no label to {len(others)} images: {listed(others)}.")
    return described
