"""`metrics.csv`: one row a round, blank where a metric was not measured."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

from fedssl.errors import UsageError
from fedssl.runtime.tables import write_table

Row = dict[str, float]

# What a run costs, and the metrics whose sum over the rounds that is.
COSTS = {
    "images": ("train/images",),
    "bytes": ("comm/bytes_up", "comm/bytes_down"),
    "bytes_up": ("comm/bytes_up",),
    "bytes_down": ("comm/bytes_down",),
    "seconds": ("time/round_s",),
}


def add_costs(totals: Row, row: Mapping[str, float]) -> Row:
    return {
        f"total/{cost}": totals.get(f"total/{cost}", 0) + sum(row.get(m, 0) for m in metrics)
        for cost, metrics in COSTS.items()
    }


class MetricsTable:
    """Appends each row as it comes. Only the latest values stay in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns = ["round"]
        self.first: Row = {}
        self.latest: Row = {}
        self.latest_round: dict[str, int] = {}
        self.totals: Row = {}

    def read(self) -> list[Row]:
        if not self.path.exists():
            return []
        # What follows the last line break is a row that a crash cut short.
        text = self.path.read_text(encoding="utf-8-sig").rpartition("\n")[0]
        try:
            return [
                {name.removeprefix("'"): float(cell) for name, cell in row.items() if cell}
                | {"round": int(row["round"])}
                for row in csv.DictReader(io.StringIO(text))
                if any(row.values())
            ]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"{self.path} is not as fedssl wrote it ({error}): restore it, or move it away"
            ) from error

    def cut_back(self, last_round: int) -> None:
        """Keep the rows up to a checkpoint's round, and go on from them."""
        rows = [row for row in self.read() if row["round"] <= last_round]
        for row in rows:
            self._remember(row)
        self._rewrite(rows)

    def forget(self, groups: tuple[str, ...]) -> None:
        """They stay in the table, but no longer count as the latest."""
        self.latest = {name: v for name, v in self.latest.items() if not name.startswith(groups)}

    def append(self, row: Mapping[str, float]) -> None:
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
