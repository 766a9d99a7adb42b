"""Run a named table of cells by seeds, and write it up: `python -m benchmarks.table --help`."""

import itertools
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import auto_cli

from fedssl.cli.jobs import run_all
from fedssl.errors import UsageError
from fedssl.options.layers import read_arguments
from fedssl.reporting.comparison import Comparison
from fedssl.reporting.drawing import styled
from fedssl.reporting.group_plots import compared
from fedssl.reporting.tables import render
from fedssl.run.config import Config
from fedssl.storage import RunRecord

TABLES = Path(__file__).with_name("tables")


def cells(table: dict[str, Any], budget: str) -> dict[str, dict[str, list[str]]]:
    """The flags of each row in each section. A section takes one entry from each of `settings`."""
    sections = {}
    for choices in itertools.product(*(axis.items() for axis in table.get("settings", []))):
        before = " ".join([table["budgets"][budget], *(flags for _, flags in choices)])
        sections[", ".join(name for name, _ in choices)] = {
            row: shlex.split(f"{before} {flags}") for row, flags in table["rows"].items()
        }
    return sections


def main(
    name: str,
    budget: str | None = None,
    only: str = "",
    seeds: int | None = None,
    data: str | None = None,
    flags: str = "",
    jobs: int = 1,
    out: str = "runs/tables",
) -> None:
    """Finished cells are skipped and interrupted ones resumed, so run it again to go on.

    Args:
        name: A table in benchmarks/tables, or the path of one.
        budget: One of the table's budgets; by default its first.
        only: A regular expression. Cells whose "section: row" it does not find are left out.
        seeds: How many seeds each cell has; by default as the table says.
        data: A folder with copies of the named sets, such as cifar10/, to use without a download.
        flags: More flags for every run, as one string: --flags="--devices 2".
        jobs: Runs at a time.
        out: Where the runs, table.md and the curves go, under NAME-BUDGET.
    """
    path = Path(name) if Path(name).is_file() else TABLES / f"{name}.yaml"
    if not path.is_file():
        raise UsageError(f"no table {name}: use {', '.join(p.stem for p in TABLES.iterdir())}")
    table = yaml.safe_load(path.read_bytes())
    budget = budget or next(iter(table["budgets"]))
    if budget not in table["budgets"]:
        raise UsageError(f"--budget must be one of {', '.join(table['budgets'])}")
    root = Path(out, f"{path.stem}-{budget}")
    folders: dict[str, dict[str, list[Path]]] = {}
    runs = {}
    # Seed by seed, so that a table that is cut short has every cell.
    for seed in range(seeds or table["seeds"]):
        for section, rows in cells(table, budget).items():
            for row, own in rows.items():
                if re.search(only, f"{section}: {row}"):
                    folder = root / _slug(f"{section} {row}") / f"seed{seed}"
                    own = [*own, *shlex.split(flags), f"--seed={seed}"]
                    runs[folder] = own + _local_source(own, data)
                    folders.setdefault(section, {}).setdefault(row, []).append(folder)
    if not runs:
        raise UsageError(f"--only {only} finds no cell: see the names in {path}")
    failed = run_all(runs, jobs)
    parts = []
    for section, rows_folders in folders.items():
        done = {r: [RunRecord(f) for f in fs if f not in failed] for r, fs in rows_folders.items()}
        if groups := {row: records for row, records in done.items() if records}:
            parts.append(_write_up(table, section, Comparison(groups, "probe/accuracy"), root))
    text = "\n\n".join([*parts, *(f"Failed: {folder}" for folder in failed)])
    (root / "table.md").write_text(f"{text}\n", encoding="utf-8")
    print(f"\n{text}\n\nWritten to {root}")
    sys.exit(bool(failed))


def _write_up(table: dict[str, Any], section: str, comparison: Comparison, root: Path) -> str:
    header, *rows = comparison.table(table.get("also", []))
    if published := table.get("published", {}).get(section):
        header.append("Published, at the paper's budget")
        rows = [[*row, str(published.get(row[0], ""))] for row in rows]
    with styled():
        compared(comparison).savefig(root / f"{_slug(section) or 'curves'}.png", dpi=110)
    heading = [f"## {section}"] if section else []
    return "\n\n".join([*heading, render([header, *rows], "markdown"), *comparison.notes()])


def _local_source(flags: list[str], data: str | None) -> list[str]:
    copy = data and Path(data, Config(read_arguments(flags))["data.source"])
    return [f"--data.source={copy}"] if copy and copy.exists() else []


def _slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9.]+", text.lower()))


if __name__ == "__main__":
    try:
        auto_cli(main)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to go on.")
