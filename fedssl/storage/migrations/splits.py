"""Reads and splits an older run's data as that run did, so that the run can go on.

Today's readers refuse ambiguous tables and layouts that older ones took silently, and know kinds
of file that older ones passed over. A run that has begun cannot change its flags, so its data is
read by its own `ReadingRules`.

| `split.safetensors` | What it tells of the run |
|---|---|
| absent | It stored no split, so its split must be drawn again in the same way. |
| format 1 | It began before the stricter reading. |
| format 2, with the entry "older_run" | So did it, and it has been resumed since. |
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedssl.errors import UsageError
from fedssl.runtime.files import SPLIT_FILE, read_safetensors_header

if TYPE_CHECKING:
    from fedssl.data.holding_out import Splitter
    from fedssl.data.sources.cells import Cell
    from fedssl.data.sources.listing import Listing, Source

SPLIT_VERSION = 2

_OLDER_RUN = "older_run"
# With more distinct values than this, older runs took a column for a number and not for grades.
_MOST_GRADES = 20


@dataclass(frozen=True)
class ReadingRules:
    """How a source is read. The defaults are those of every new run.

    Attributes:
        is_strict: Whether doubtful data is refused. If not, each complaint is only noted.
        reads_volumes: Whether a folder's volumes and slides count as images.
        finds_masks: Whether a folder of masks is told from a folder of a class.
    """

    is_strict: bool = True
    reads_volumes: bool = True
    finds_masks: bool = True

    def keeps_as_classes(self, cells: Sequence["Cell"], is_label: bool) -> bool:
        """Returns whether a column must be read as classes although it looks like something else.

        Args:
            cells: The column's cells, which look like numbers or like lists of findings
                (multi-label).
            is_label: Whether it is the table's plain label column, and not a named target.
        """
        return False

    def warnings(self, complaints: Sequence[str]) -> list[str]:
        """Returns a line for the user on each complaint that these rules let pass."""
        return []

    def split_entries(self, complaints: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns what a run must add to its split's file to be read by these rules again."""
        return {}


@dataclass(frozen=True)
class _OlderRules(ReadingRules):
    is_strict: bool = False
    reads_volumes: bool = False
    finds_masks: bool = False

    def keeps_as_classes(self, cells: Sequence["Cell"], is_label: bool) -> bool:
        """Applies the older rules for telling classes from findings and numbers.

        A column held findings only if a cell had `|` or `;`. It held numbers only if it had over 20
        distinct values, and over 90% of them were plain numbers without a unit. In the label
        column, only values with decimals counted towards the 20.
        """
        from fedssl.data.sources.kinds import distinct_values
        from fedssl.data.sources.numbers import parse_number

        texts = distinct_values(cells)
        if any(re.search("[|;]", text) for text in texts):
            return False
        plain = [t for t in texts if re.fullmatch(r"[-+]?\d*([.,]\d*)?([eE][-+]?\d+)?", t)]
        decimals = [t for t in plain if (number := parse_number(t)) and number.smallest % 1]
        has_few_values = len(decimals if is_label else texts) <= _MOST_GRADES
        return has_few_values or len(plain) <= 0.9 * len(texts)

    def warnings(self, complaints: Sequence[str]) -> list[str]:
        return [
            f"Warning: the data is read as the run's older fedssl did. For a new run, {each}."
            for each in dict.fromkeys(complaints)
        ]

    def split_entries(self, complaints: Sequence[str]) -> dict[str, np.ndarray]:
        return {_OLDER_RUN: np.zeros(0, int)} if complaints else {}


def reading_rules_of(run: str | None) -> ReadingRules:
    """Returns the rules by which a run's data was read, given its folder; today's for None."""
    if not run or not (folder := Path(run).expanduser()).is_dir():
        return ReadingRules()
    if not (folder / SPLIT_FILE).exists():
        return _OlderRules()
    header = read_safetensors_header(folder / SPLIT_FILE, SPLIT_VERSION)
    is_older = header.metadata["format_version"] == "1" or _OLDER_RUN in header.tensor_names
    return _OlderRules() if is_older else ReadingRules()


def upgrade_split(entries: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the entries of `split.safetensors` without the "older_run" marker."""
    return {name: keys for name, keys in entries.items() if name != _OLDER_RUN}


def inputs_of_unstored_split(
    source: "Source", given: Mapping[str, "Listing"], splitter: "Splitter", has_labels: bool
) -> tuple[dict[str, "Listing"], "Splitter"]:
    """Returns the images and the splitter with which a run that stored no split drew its own.

    Such a run took each image for a group of its own, except in the demo. Of a file with several
    frames it read only the first.

    Args:
        source: The opened data source.
        given: The images of each split that the source comes with, by the split's name.
        splitter: What would draw the held-out splits of a new run.
        has_labels: Whether the data has labels.
    """
    from fedssl.data.sources.listing import Frame

    known = {}
    for name, listing in given.items():
        if source.splits[name].sites is not None:  # a source of files or rows
            listing = replace(listing, groups=np.arange(len(listing)))
        is_first = [not isinstance(item, Frame) or not item.row for item in listing.items]
        known[name] = listing.take(np.flatnonzero(is_first))
    return known, replace(splitter, scores_unlabelled=not has_labels)


def check_script_split(folder: Path, split_argument: str | None) -> None:
    """Raises an error that tells a script how to get the split of a run that stored none.

    It is called once a resumed run's images are known to differ. It does nothing if the run stored
    its split or the script named one, as the cause then lies elsewhere.

    Args:
        folder: The run's folder.
        split_argument: The `split` that the script gave to `ImageData`.
    """
    if not split_argument and not (folder / SPLIT_FILE).exists():
        raise UsageError(
            f"{folder} began with another split: give ImageData split={str(folder)!r}, or point "
            "it at the original images"
        )


def site_must_redraw_split(stored_checksums: Sequence[int], client_index: int) -> bool:
    """Returns whether a site joined its deployment before sites stored their splits.

    Servers of that time stored a checksum of each site's images in `sites.json`. The list has been
    empty since, and stays because it is part of a deployed run's fingerprint.
    """
    return client_index < len(stored_checksums)
