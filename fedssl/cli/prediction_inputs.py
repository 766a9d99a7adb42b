"""Finds the images for `fedssl predict` in its `--data.source`.

Each thing to predict is an item: an image file, a slice of a volume, or a tile of a large image.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fedssl.cli.commands.inputs import open_whole_source
from fedssl.data.sources import BUILT_IN, Source
from fedssl.data.sources.folders import read_any_layout
from fedssl.data.sources.grouping import group_names
from fedssl.data.sources.label_tables import with_tables
from fedssl.data.sources.listing import Entry, Hints, Item
from fedssl.data.sources.tabulating import tabulate
from fedssl.data.sources.walking import Tree, each_frame, each_image, is_image, walk
from fedssl.data.tiling import each_tile
from fedssl.run.config import Config
from fedssl.runtime.seeding import stream

_SAMPLE_SIZE = 2000


class Items(NamedTuple):
    """What there is to predict.

    Attributes:
        items: The items. Those of `stream_items` can be gone through only once.
        total: Their number.
        notes: Lines for the user on what was assumed or left out.
        groups: The name of each item's group, if that was asked for.
    """

    items: Iterable[Item]
    total: int
    notes: list[str]
    groups: Mapping[Item, str] = {}


def stream_items(config: Config) -> Items:
    """Returns the items one by one. A folder is walked twice, so that its listing is never held."""
    name, tile = config["data.source"], config["data.tile"]
    path = Path(name).expanduser()
    if name not in BUILT_IN and path.is_dir():
        tree = Tree(path)
        on_empty = partial(_note_empty_slide, tree.notes)
        if total := sum(1 for _ in each_tile(each_frame(each_image(tree)), tile, on_empty)):
            return Items(each_tile(each_frame(each_image(Tree(path))), tile), total, tree.notices())
    return list_items(config, with_groups=False)


def list_items(
    config: Config, with_groups: bool, classes: Sequence[str] = (), maps: str | None = None
) -> Items:
    """Returns all the items as a list, without any masks among them.

    Args:
        config: The flags of the data.
        with_groups: Whether to find each item's group: its patient, volume or slide.
        classes: The model's classes. A folder that is named after one is not taken for a group.
        maps: The folder that the predicted masks or heat maps will be written to. If it lies in the
            source, its images are left out.
    """
    hints = Hints(group=config["data.group"])
    source = _open_source(config, hints, maps)
    notes, entries = source.notes, source.all_entries()
    names, told_by = [""] * len(entries), ""
    if with_groups:
        if hints.group_column:
            source = with_tables(source, [], [hints.group_column], hints)[0]
        names, told_by = group_names(source, hints, classes)
    tiles = [
        (tile, group)
        for entry, group in zip(entries, names, strict=True)
        for tile in each_tile([entry.item], config["data.tile"], partial(_note_empty_slide, notes))
    ]
    if with_groups:
        notes.append(f"The groups are told by {told_by}. --data.group changes that.")
    return Items([tile for tile, _ in tiles], len(tiles), notes, dict(tiles) if told_by else {})


def sample_items(config: Config) -> list[Item]:
    """Returns up to 2000 items from all over the source, in a fixed random order.

    They serve to estimate the range of raw pixel values, where no flag or model gives it.
    """
    every = stream_items(config)
    chosen = list(itertools.islice(every.items, 0, None, 1 + every.total // _SAMPLE_SIZE))
    return [chosen[index] for index in stream(0, "sample").permutation(len(chosen))]


def _open_source(config: Config, hints: Hints, maps: str | None) -> Source:
    """Opens one image, a folder in any layout, or else any source that training takes."""
    name = config["data.source"]
    path = Path(name).expanduser()
    if name not in BUILT_IN and path.is_file() and is_image(path):
        return tabulate([Entry(str(path))])
    if name in BUILT_IN or not path.is_dir() or not (tree := walk(path)).images:
        return open_whole_source(config)
    if maps and path.resolve() in (maps_folder := Path(maps).expanduser().resolve()).parents:
        start = maps_folder.relative_to(path.resolve()).parts
        outside_maps = [parts for parts in tree.images if parts[: len(start)] != start]
        tree.images = outside_maps or tree.images
    return read_any_layout(tree, hints)


def _note_empty_slide(notes: list[str], slide: Item) -> None:
    notes.append(f"{slide} shows no stained tissue, and has no row.")
