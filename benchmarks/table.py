"""Run a named table of cells by seeds, and write it up: `python -m benchmarks.table --help`."""

import itertools
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import auto_cli

from benchmarks.write_up import Folders, slug, write_up
from fedssl.errors import UsageError
from fedssl.options.layers import read_arguments
from fedssl.run.parsing import parse
from fedssl.storage import RunRecord
from fedssl.sweeps.training import launcher_for, plan_in_folders, train_all

TABLES = Path(__file__).with_name("tables")
TUNED_BY = "probe/val_accuracy"

Runs = dict[Path, list[str]]


def cells(table: dict[str, Any], budget: str) -> dict[str, dict[str, list[str]]]:
    """The flags of each row in each section. A section takes one entry from each of `settings`."""
    sections, drawn = {}, table.get("figure", {})
    for choices in itertools.product(*(axis.items() for axis in table.get("settings", []))):
        section, before = ", ".join(name for name, _ in choices), [flags for _, flags in choices]
        more = {
            row: drawn["flags"] for row in drawn.get("rows", ()) if section in drawn["sections"]
        }
        sections[section] = {
            row: shlex.split(
                " ".join([table["budgets"][budget], more.get(row, ""), *before, flags])
            )
            for row, flags in table["rows"].items()
            if re.search(table.get("only", {}).get(section, ""), row)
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
    slurm: dict[str, str] | None = None,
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
        slurm: Makes each run a job of Slurm, with these options of sbatch: "{gpus: '1'}".
        out: Where the runs, table.md and the curves go, under NAME-BUDGET.
    """
    path = Path(name) if Path(name).is_file() else TABLES / f"{name}.yaml"
    if not path.is_file():
        raise UsageError(f"no table {name}: use {', '.join(p.stem for p in TABLES.iterdir())}")
    table = yaml.safe_load(path.read_bytes())
    budget = budget or next(iter(table["budgets"]))
    if budget not in table["budgets"]:
        raise UsageError(f"--budget must be one of {', '.join(table['budgets'])}")
    root, sections = Path(out, f"{path.stem}-{budget}"), cells(table, budget)
    wanted = [(s, row) for s in sections for row in sections[s] if re.search(only, f"{s}: {row}")]
    if not wanted:
        raise UsageError(f"--only {only} finds no cell: see the names in {path}")

    def flags_of(section: str, row: str, trial: str, seed: int) -> list[str]:
        own = [*sections[section][row], *shlex.split(f"{trial} {flags}"), f"--seed={seed}"]
        return own + _local_source(own, data)

    def train(runs: Runs) -> list[Path]:
        plans = plan_in_folders(runs)
        return train_all(plans, launcher_for(plans.values(), jobs, root, slurm))

    first = next(iter(sections))
    trials = {row: table["trials"][row] for _, row in wanted if "trials" in table}
    best = _tuned(trials, lambda row, trial: flags_of(first, row, trial, 0), train, root)
    folders: Folders = {}
    runs = {}
    # Seed by seed, so that a table that is cut short has every cell.
    for seed, (section, row) in itertools.product(range(seeds or table["seeds"]), wanted):
        tried, trial = best.get(row, (None, ""))
        folder = root / slug(f"{section} {row}") / f"seed{seed}"
        folder = tried if tried and (section, seed) == (first, 0) else folder
        runs[folder] = flags_of(section, row, trial, seed)
        folders.setdefault(section, {}).setdefault(row, []).append(folder)
    failed = train(runs)
    text = write_up(table, folders, failed, {row: trial for row, (_, trial) in best.items()}, root)
    (root / "table.md").write_text(f"{text}\n", encoding="utf-8")
    print(f"\n{text}\n\nWritten to {root}")
    sys.exit(bool(failed))


def _tuned(
    trials: dict[str, list[str]],
    flags_of: Callable[[str, str], list[str]],
    train: Callable[[Runs], list[Path]],
    root: Path,
) -> dict[str, tuple[Path, str]]:
    """Each row's best trial and its folder. One that diverges has lost."""
    if len(set(map(len, trials.values()))) > 1:
        raise UsageError("the rows have different numbers of trials: give each as many")
    tried = {
        row: {root / "trials" / slug(row) / slug(trial): trial for trial in own}
        for row, own in trials.items()
    }
    runs = {folder: flags_of(row, t) for row, own in tried.items() for folder, t in own.items()}
    failed = train(runs)
    scores = {
        folder: 0 if folder in failed else RunRecord(folder).summary[TUNED_BY] for folder in runs
    }
    return {row: max(own.items(), key=lambda pair: scores[pair[0]]) for row, own in tried.items()}


def _local_source(flags: list[str], data: str | None) -> list[str]:
    copy = data and Path(data, parse(read_arguments(flags))["data.source"])
    return [f"--data.source={copy}"] if copy and copy.exists() else []


if __name__ == "__main__":
    try:
        auto_cli(main)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command to go on.")
