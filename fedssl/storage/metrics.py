"""`metrics.csv`: one row a round, blank where a metric was not measured."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

from fedssl.errors import UsageError
from fedssl.runtime.tables import write_table

Row = dict[str, float]

# Each cost of a run is the sum of these metrics over its rounds.
COSTS = {
    "images": ("train/images",),
    "bytes": ("comm/bytes_up", "comm/bytes_down"),
    "bytes_up": ("comm/bytes_up",),
    "bytes_down": ("comm/bytes_down",),
    "seconds": ("time/round_s",),
}


def add_costs(totals: Row, row: Mapping[str, float]) -> Row:
    """Returns the `total/...` of each cost, with one more round's row added to these totals."""
    return {
        f"total/{cost}": totals.get(f"total/{cost}", 0) + sum(row.get(m, 0) for m in metrics)
        for cost, metrics in COSTS.items()
    }


class MetricsTable:
    """A run's table of metrics, to which each round's row is appended as it comes.

    The attributes cover only the rows that `append` or `cut_back` has seen.

    Attributes:
        columns: The header: "round", and then the metrics by name.
        first: The first value of each metric.
        latest: The last value of each metric.
        latest_round: The round of each last value.
        totals: The sum of each cost over the rounds, as "total/images" and so on.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns = ["round"]
        self.first: Row = {}
        self.latest: Row = {}
        self.latest_round: dict[str, int] = {}
        self.totals: Row = {}

    def read(self) -> list[Row]:
        """Returns the file's rows, without their blank cells; none if there is no file."""
        if not self.path.exists():
            return []
        # What follows the last line break is a row that a crash cut short.
        text = self.path.read_text(encoding="utf-8-sig").rpartition("\n")[0]
        try:
            lines = csv.DictReader(io.StringIO(text))
            return [_parse_row(cells) for cells in lines if any(cells.values())]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"{self.path} is not as fedssl wrote it ({error}): restore it, or move it away"
            ) from error

    def cut_back(self, last_round: int) -> None:
        """Deletes the rows after `last_round`, and loads the rest into the attributes to resume."""
        rows = [row for row in self.read() if row["round"] <= last_round]
        for row in rows:
            self._remember(row)
        self._rewrite(rows)

    def forget(self, prefixes: tuple[str, ...]) -> None:
        """Drops the metrics with these prefixes from `latest`. They stay in the file."""
        self.latest = {name: v for name, v in self.latest.items() if not name.startswith(prefixes)}

    def append(self, row: Mapping[str, float]) -> None:
        """Adds a round's row. The file is rewritten if a new metric needs a column."""
        has_new_column = not row.keys() <= set(self.columns)
        self._remember(row)
        if has_new_column or not self.path.exists():
            self._rewrite([*self.read(), dict(row)])
        else:
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)

    def _remember(self, row: Mapping[str, float]) -> None:
        self.columns = ["round", *sorted({*self.columns, *row} - {"round"})]
        self.first = {**row, **self.first}
        self.latest.update(row)
        self.totals = add_costs(self.totals, row)
        self.latest_round.update(dict.fromkeys(row, int(row["round"])))

    def _rewrite(self, rows: list[Row]) -> None:
        cells = ([row.get(name, "") for name in self.columns] for row in rows)
        write_table(self.path, [self.columns, *cells])


def _parse_row(cells: Mapping[str, str]) -> Row:
    # A name that looks like a formula was written with a quote before it.
    row = {name.removeprefix("'"): float(cell) for name, cell in cells.items() if cell}
    return row | {"round": int(cells["round"])}
