"""The table of a paper: a row for each group, and a block of columns for each setting."""

from collections.abc import Mapping, Sequence

from fedssl.reporting.columns import Column, is_share
from fedssl.reporting.comparison import Comparison
from fedssl.reporting.tables import Heading
from fedssl.storage import RunRecord

# Each block's heading, and its groups. A table with no blocks has one, without a heading.
Blocks = Mapping[str, Comparison]


def row_names(blocks: Blocks) -> list[str]:
    return list(dict.fromkeys(name for block in blocks.values() for name in block.groups))


def brief_table(blocks: Blocks, also: Sequence[Column] = ()) -> list[list[str]]:
    """Means ± standard deviations alone, under the scores that no training gives."""
    rows, header = row_names(blocks), [""]
    trained: list[list[str]] = []
    starts: dict[str, list[list[str]]] = {}
    for above, block in blocks.items():
        groups = [block.groups.get(name, ()) for name in rows]
        for column in (block.column, *also):
            header.append(Heading(column.heading(block.names, True), above, column.meaning))
            trained.append(column.cells(groups))
            cells = column.cells(groups, True) if is_share(column.metric) else [""] * len(rows)
            kinds = [_kind_of_start(runs, column) for runs in groups]
            for kind in ("Untrained", "Round 0"):
                own = [cell if k == kind else "" for cell, k in zip(cells, kinds, strict=True)]
                starts.setdefault(kind, []).append(own)
    above_all = [row for kind, cells in starts.items() for row in _merged(kind, rows, cells)]
    return [header, *above_all, *map(list, zip(rows, *trained, strict=True))]


def _kind_of_start(runs: Sequence[RunRecord], column: Column) -> str:
    """Round 0 of a run that starts from trained weights is not untrained."""
    has_weights = (
        any(map(run.config.get, ("pretrained", "encoder_weights")))
        or str(run.config.get("encoder")).startswith("/")
        for run in runs
        if column.metric not in run.evaluated
    )
    return "Round 0" if any(has_weights) else "Untrained"


def _merged(kind: str, names: Sequence[str], columns: list[list[str]]) -> list[list[str]]:
    """Groups that start from the same encoders share a row."""
    rows: dict[str, list[str]] = {}
    for name, *cells in zip(names, *columns, strict=True):
        fitting = (
            other
            for other, theirs in rows.items()
            if all(a == b or not (a and b) for a, b in zip(cells, theirs, strict=True))
        )
        if any(cells):
            name = next(fitting, name)
            rows[name] = [a or b for a, b in zip(cells, rows.get(name, cells), strict=True)]
    return [[f"{kind} ({name})" if len(rows) > 1 else kind, *row] for name, row in rows.items()]
