"""Lays out the table of a paper: a row for each condition, and a block of columns for each setting.

A *condition* is a set of runs that differ only by seed. `fedssl compare --columns FLAG` makes one
block for each value of that flag.
"""

from collections.abc import Mapping, Sequence

from fedssl.reporting.columns import Column, is_share
from fedssl.reporting.comparison import Comparison
from fedssl.reporting.tables import Heading
from fedssl.storage import RunRecord

# The comparison within each block, by the block's heading. Without --columns there is one block,
# whose heading is "".
Blocks = Mapping[str, Comparison]

_UNTRAINED, _ROUND_ZERO = "Untrained", "Round 0"


def row_names(blocks: Blocks) -> list[str]:
    """Returns the names of the conditions of all blocks, in order of appearance."""
    return list(dict.fromkeys(name for block in blocks.values() for name in block.conditions))


def brief_table(blocks: Blocks, also: Sequence[Column] = ()) -> list[list[str]]:
    """Returns a table of means ± standard deviations, without intervals or tests.

    After the header come the rows with the accuracies before training, and then a row for each
    condition. Each row is a list of cells.

    Args:
        blocks: The comparisons to put side by side, by their headings.
        also: Further metrics, each of which gets a column in every block after the main metric.
    """
    names, header = row_names(blocks), [""]
    trained: list[list[str]] = []
    before_training: dict[str, list[list[str]]] = {_UNTRAINED: [], _ROUND_ZERO: []}
    for block_heading, block in blocks.items():
        conditions = [block.conditions.get(name, ()) for name in names]
        for column in (block.column, *also):
            heading = column.heading(block.names, True)
            header.append(Heading(heading, block_heading, column.meaning))
            trained.append(column.cells(conditions))
            starts = [""] * len(names)
            if is_share(column.metric):
                starts = column.cells(conditions, at_start=True)
            titles = [_title_before_training(runs, column) for runs in conditions]
            for title, columns in before_training.items():
                columns.append(
                    [s if t == title else "" for s, t in zip(starts, titles, strict=True)]
                )
    start_rows = [
        row
        for title, columns in before_training.items()
        for row in _start_rows(title, names, columns)
    ]
    return [header, *start_rows, *map(list, zip(names, *trained, strict=True))]


def _title_before_training(runs: Sequence[RunRecord], column: Column) -> str:
    """Returns the title of the row with these runs' scores before training.

    It is "Round 0" if any run began with pretrained weights, and otherwise "Untrained".
    """
    starts_trained = any(
        run.config.get("pretrained")
        or run.config.get("encoder_weights")
        or str(run.config.get("encoder")).startswith("/")
        for run in runs
        if column.metric not in run.evaluated  # `fedssl evaluate` scores a random encoder itself
    )
    return _ROUND_ZERO if starts_trained else _UNTRAINED


def _start_rows(title: str, names: Sequence[str], columns: list[list[str]]) -> list[list[str]]:
    """Returns the rows of scores before training, merging the conditions whose cells agree.

    Args:
        title: What the rows are called. If there are several, each adds a condition's name.
        names: The names of the conditions.
        columns: For each column of the table, a cell for each condition.
    """

    def agree(first: list[str], second: list[str]) -> bool:
        return all(a == b or not (a and b) for a, b in zip(first, second, strict=True))

    rows: dict[str, list[str]] = {}
    for name, *cells in zip(names, *columns, strict=True):
        if any(cells):
            merged = next((other for other in rows if agree(cells, rows[other])), name)
            rows[merged] = [a or b for a, b in zip(cells, rows.get(merged, cells), strict=True)]
    return [[f"{title} ({name})" if len(rows) > 1 else title, *row] for name, row in rows.items()]
