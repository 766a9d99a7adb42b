"""`fedssl compare`."""

import sys
from dataclasses import dataclass
from pathlib import Path

from fedssl.cli.commands.base import Command, output
from fedssl.errors import UsageError, check_choice
from fedssl.options.layers import Layer
from fedssl.reporting.comparison import Comparison, group_by_options
from fedssl.reporting.curves import compared
from fedssl.reporting.drawing import as_file, styled
from fedssl.reporting.tables import Format, render
from fedssl.storage import RunRecord
from fedssl.text import printable


@dataclass
class Compare(Command):
    """Group runs that differ only by seed, and test each group against the first.

    Args:
        metric: What is compared, at its last measured value.
        also: More metrics to show, as a list.
        rank_by: Sorts the groups by this metric, highest first. rank/effective needs no labels.
        format: Of the table. With any but text, the notes go to standard error.
        plot: Where the picture goes, as .png, .svg or .pdf; null for none.
    """

    paths = "RUN..."

    metric: str = "probe/accuracy"
    also: list[str] | None = None
    rank_by: str | None = None
    format: Format = "text"
    plot: str | None = "compare.png"

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        plot = Path(self.plot).expanduser() if self.plot else None
        check_choice("plot", plot.suffix.lower() if plot else None, [".png", ".svg", ".pdf"])
        folders = {folder.resolve(): folder for path in paths for folder in _runs_under(path)}
        if not folders:
            raise UsageError(f"{paths[0]} is a file: give the folders of runs")
        groups = group_by_options(list(map(RunRecord, folders.values())))
        comparison, also = Comparison(groups, self.metric, self.rank_by), self.also or ()
        for metric in also:
            if not any(metric in run.summary for run in comparison.runs):
                raise UsageError(f"no run has {metric}: set --also to columns of metrics.csv")
        table = comparison.numbers(also) if self.format == "csv" else comparison.table(also)
        print(render(table, self.format))
        aside = sys.stdout if self.format == "text" else sys.stderr
        print("", *map(printable, comparison.notes()), sep="\n", file=aside)
        if plot:
            with styled(), output(plot) as file:
                file.write(as_file(compared(comparison), plot.suffix[1:].lower()))
            print(f"Plot: {plot}", file=aside)


def _runs_under(path: str) -> list[Path]:
    """A folder of runs, such as a sweep's, stands for all of them."""
    folder = Path(path).expanduser()
    if folder.is_file():  # as a shell's * may bring
        return []
    if found := sorted(folder.rglob("summary.json")):
        return [summary.parent for summary in found]
    raise UsageError(f"{path} holds no run: give folders that have a summary.json")
