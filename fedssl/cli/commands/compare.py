"""`fedssl compare`: puts runs in a table and a plot, without loading torch.

Runs that differ only by seed make one condition, which is a row of the table. The flags and
messages call it a group. With `--columns` there is a block of conditions for each column.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from fedssl.cli.commands.base import Command, write_output
from fedssl.errors import UsageError
from fedssl.options.layers import Layer, read_file
from fedssl.options.limits import check_choice
from fedssl.reporting.columns import Axis, Column, Cost, is_share
from fedssl.reporting.comparison import Comparison
from fedssl.reporting.comparison_plots import MAX_CONDITIONS, compared, curve_rows, for_paper
from fedssl.reporting.drawing import as_file, styled
from fedssl.reporting.grouping import Conditions, Grouping, Names
from fedssl.reporting.pivot import Blocks, brief_table, row_names
from fedssl.reporting.tables import Format, render
from fedssl.runtime.text import listed, printable
from fedssl.storage import RunRecord
from fedssl.storage.record import runs_under

_FORMATS: dict[str, Format] = {".tex": "latex", ".md": "markdown", ".csv": "csv", ".txt": "text"}


@dataclass
class Compare(Command):
    """Group runs that differ only by seed, and test each group against the first.

    Args:
        metric: What is compared, at its last measured value.
        also: More metrics to show, as a list.
        rank_by: Sorts the groups by this metric, highest first. rank/effective needs no labels.
        group_by: The options that make a group; by default all that differ. A path given as
            NAME=RUN goes into the group NAME.
        ignore: Options that do not tell groups apart. A * stands for any letters.
        columns: Options whose values become the table's columns and the figure's panels.
        brief: Whether to give a paper's table and figure, with the tests as notes. --columns
            implies it.
        names: Your words for metrics, flags, values and groups: a YAML map, or a file with one.
        lower_is_better: Metrics of your own of which the lowest is the best.
        x: The figure's x axis, and what --target counts.
        target: A score, such as 0.6 or 60%. Adds a column of what it cost to reach it.
        format: Of the table. With any but text, the notes go to standard error.
        out: A file for the table too: .tex, .md, .csv or .txt.
        plot: Where the picture goes, as .png, .svg or .pdf; null for none.
        curves: A CSV file for every point of the curves.
    """

    paths = "RUN..."

    metric: str = "probe/accuracy"
    also: list[str] | None = None
    rank_by: str | None = None
    format: Format = "text"
    plot: str | None = "compare.png"
    group_by: list[str] | None = None
    ignore: list[str] | None = None
    columns: list[str] | None = None
    brief: bool = False
    names: str | dict | None = None
    lower_is_better: list[str] | None = None
    x: Axis = "rounds"
    target: str | None = None
    out: str | None = None
    curves: str | None = None

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        plot, out, curves = (f and Path(f).expanduser() for f in (self.plot, self.out, self.curves))
        check_choice("plot", plot.suffix.lower() if plot else None, [".png", ".svg", ".pdf"])
        check_choice("out", out.suffix.lower() if out else None, _FORMATS)
        blocks, notes = self._blocks(_named_runs(paths))
        target = self._target()
        also = self._also(blocks, target)
        self.result = _table(blocks, also, "csv", is_brief=False)
        is_brief = self.brief or bool(self.columns)
        print(render(_table(blocks, also, self.format, is_brief), self.format))
        notes += _notes_on_table(blocks, also, is_brief)
        notes += self._notes_on_figures(blocks, target)
        notes_file = sys.stdout if self.format == "text" else sys.stderr
        print("", *map(printable, dict.fromkeys(notes)), sep="\n", file=notes_file)
        if out:
            format = _FORMATS[out.suffix.lower()]
            write_output(
                out, f"{render(_table(blocks, also, format, is_brief), format)}\n".encode()
            )
            print(f"Table: {out}", file=notes_file)
        if curves:
            write_output(curves, f"{render(curve_rows(blocks), 'csv')}\n".encode())
            print(f"Curves: {curves}", file=notes_file)
        if plot:
            with styled():
                shown = self.x, target
                figure = for_paper(blocks, *shown) if is_brief else compared(blocks[""], *shown)
                write_output(plot, as_file(figure, plot.suffix[1:].lower()))
            print(f"Plot: {plot}", file=notes_file)

    def _blocks(self, named: dict[RunRecord, str]) -> tuple[Blocks, list[str]]:
        """Sorts the runs into the table's columns and rows.

        Args:
            named: Each run, with the name that the user gave its condition, or "".

        Returns:
            A `Comparison` under each column's heading, which is "" without `--columns`. Then notes
                on the options in which runs differ although the names of the rows do not show it.
        """
        names = _read_names(self.names)
        grouping = Grouping(list(named), self.ignore or (), names)
        column_flags = grouping.flags(self.columns or (), "columns")
        parts = grouping.by(column_flags, named) if column_flags else {"": list(named)}
        # An option that differs only from column to column does not tell rows apart.
        differing = list(dict.fromkeys(f for rs in parts.values() for f in grouping.differing(rs)))
        row_flags = grouping.flags(self.group_by, "group_by") if self.group_by else differing
        main, blocks = Column.usual(self.metric, self.lower_is_better or (), last=True), {}
        for heading, runs in parts.items():
            conditions: dict[str, list[RunRecord]] = {}
            for run in runs:
                (name,) = [names(named[run])] if named[run] else grouping.by(row_flags, [run])
                conditions.setdefault(name, []).append(run)
            blocks[heading] = Comparison(conditions, main, self.rank_by, names)
        grouping.by(row_flags, [run for run in named if not named[run]])  # refuses one name for two
        shown = [] if any(named.values()) else row_flags
        notes = [
            n
            for block in blocks.values()
            for n in _unshown_differences(block.conditions, grouping, shown)
        ]
        return blocks, notes

    def _target(self) -> float | None:
        """Returns `--target` as a number. For an accuracy, 60 and 60% both mean 0.6."""
        if self.target is None:
            return None
        try:
            score = float(self.target.removesuffix("%"))
        except ValueError:
            score = float("nan")
        if self.target.endswith("%") or (is_share(self.metric) and score > 1):
            score = round(score / 100, 12)
        if not abs(score) < float("inf"):
            raise UsageError(f"--target cannot be {self.target!r}: give a score, as 0.6 or 60%")
        return score

    def _also(self, blocks: Blocks, target: float | None) -> list[Column]:
        """Returns the further columns: those of `--also`, and the cost of reaching the target."""
        runs = [run for block in blocks.values() for run in block.runs]
        for metric in self.also or ():
            if not any(metric in run.results for run in runs):
                raise UsageError(
                    f"no run has {metric}: set --also to columns of metrics.csv, or to what "
                    "fedssl evaluate has stored"
                )
        also = [Column.usual(metric, self.lower_is_better or ()) for metric in self.also or ()]
        needs_curves = target is not None or self.curves
        if needs_curves and not all(len(run.curve(self.metric)[0]) for run in runs):
            raise UsageError(
                f"--target and --curves need a curve, and {self.metric} has none: set --metric to "
                "a column of metrics.csv"
            )
        main = next(iter(blocks.values())).column
        return also if target is None else [*also, Cost.to_reach(target, main, self.x)]

    def _notes_on_figures(self, blocks: Blocks, target: float | None) -> Iterator[str]:
        """Yields notes on the costs and the plot."""
        if target is not None:
            yield "A cost is that at the first evaluation to reach the target."
        metric, unit = f"total/{self.x}", str(self.x)
        if self.x == "simulated":
            metric, unit = "time/simulated_s", "simulated time"
        if self.x != "rounds":
            for block in blocks.values():
                for name, runs in block.conditions.items():
                    if not any(run.results.get(metric) for run in runs):
                        yield f"Warning: {name} logged no {unit}, so all of it is at 0."
        if self.plot and len(row_names(blocks)) > MAX_CONDITIONS:
            yield f"The figure shows the first {MAX_CONDITIONS} groups."


def _notes_on_table(blocks: Blocks, also: list[Column], is_brief: bool) -> Iterator[str]:
    """Yields the notes that are printed below the table, whose further columns are `also`.

    A brief table has no room for the statistical tests or for long headings, so its notes also give
    the tests and spell out the short headings.
    """
    if is_brief:
        for heading, block in blocks.items():
            yield from (f"{heading}: {test}" if heading else test for test in block.tests())
    by_block = {heading: list(block.notes(also)) for heading, block in blocks.items()}
    for heading, notes in by_block.items():
        for note in notes:
            is_common = all(note in others for others in by_block.values())
            yield note if is_common else f"{heading}: {note}"
    first = next(iter(blocks.values()))
    shortened = [c for c in (first.column, *also) if c.heading(first.names, True) == c.short]
    meanings = [f"{c.short} is {c.meaning}" for c in shortened if c.short != c.meaning]
    if is_brief and meanings:
        yield f"{'; '.join(meanings)}."


def _named_runs(arguments: list[str]) -> dict[RunRecord, str]:
    """Returns each run once, with the name that NAME=PATH gave it, if any."""
    by_path: dict[Path, tuple[Path, str]] = {}
    for argument in arguments:
        # A name may hold an equals sign too, and so may a path.
        cuts = [index for index, letter in enumerate(argument) if letter == "="]
        splits = [("", argument), *((argument[:cut], argument[cut + 1 :]) for cut in cuts)]
        real = (pair for pair in splits if pair[1] and Path(pair[1]).expanduser().exists())
        name, path = next(real, splits[0])
        for folder in runs_under(path):
            if name or folder.resolve() not in by_path:
                by_path[folder.resolve()] = folder, name
    if not by_path:
        raise UsageError(f"{arguments[0]} is a file: give the folders of runs")
    return {RunRecord(folder): name for folder, name in by_path.values()}


def _read_names(given: str | dict | None) -> Names:
    """Returns the user's words from `--names`, which is a map or the path of a file with one."""
    words = given or {}
    if isinstance(words, str):
        read_file(path := Path(words).expanduser())  # refuses what is too large or no YAML map
        words = yaml.load(path.read_bytes(), yaml.BaseLoader)
    if not isinstance(words, dict) or any(isinstance(v, dict | list) for v in words.values()):
        raise UsageError("--names takes one name for each key, as in '{Average: FedAvg}'")
    return Names({str(key): "" if word is None else str(word) for key, word in words.items()})


def _unshown_differences(
    conditions: Conditions, grouping: Grouping, shown: list[str]
) -> Iterator[str]:
    """Yields notes on differences between runs that the table would hide.

    These are the flags that differ within a condition, and those that differ between conditions but
    are not among the flags `shown` in the names of the rows.
    """
    within = {name: grouping.differing(runs) for name, runs in conditions.items()}
    for name, flags in within.items():
        if flags:
            yield f"Warning: {name} pools runs that differ in {listed(flags, 8)}."
    between = grouping.differing(run for runs in conditions.values() for run in runs)
    mentioned = {*shown, *(flag for flags in within.values() for flag in flags)}
    if more := [flag for flag in between if flag not in mentioned]:
        yield f"The groups {'also ' * bool(shown)}differ in {listed(more, 8)}."


def _table(blocks: Blocks, also: list[Column], format: Format, is_brief: bool) -> list[list[str]]:
    """Returns the table's cells. For CSV they are plain numbers, one block below another."""
    if format != "csv":
        return brief_table(blocks, also) if is_brief else blocks[""].table(also)
    tables = {heading: block.numbers(also) for heading, block in blocks.items()}
    rows = [[heading, *row] for heading, table in tables.items() for row in table[1:]]
    rows.insert(0, ["column", *next(iter(tables.values()))[0]])
    return rows if any(blocks) else [row[1:] for row in rows]
