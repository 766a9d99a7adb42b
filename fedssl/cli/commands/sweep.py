"""`fedssl sweep`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from fedssl.cli.commands.base import Command
from fedssl.errors import UsageError
from fedssl.options.layers import NO_VALUE, Layer, find_config, without
from fedssl.options.limits import Count, Range, Seed
from fedssl.reporting.comparison import Comparison
from fedssl.reporting.grouping import group_by_options
from fedssl.reporting.tables import render
from fedssl.runtime.text import listed, printable
from fedssl.storage import RunFolder, RunRecord
from fedssl.sweeps.planned_runs import runs_in
from fedssl.sweeps.search import Search
from fedssl.sweeps.sweep_file import SweepFile
from fedssl.sweeps.training import launcher_for, train_all

_SLURM = "slurm."
# A search learns from a run only once that has ended.
_ON_A_CLUSTER = {"grid": 256, "random": 256, "bayes": 4}


@dataclass
class Sweep(Command):
    """Run a W&B sweep file here or on Slurm. Run again, it trains only what is new.

    Args:
        out: The folder of the runs. By default runs/sweep-NAME.
        count: The most runs; by default the file's run_cap.
        jobs: Runs at a time: by default 1, and on Slurm 256, or 4 for bayes.
        draws: The seed of the draws of a random or Bayesian sweep.
        cluster: With slurm, each run is a job, and --slurm.NAME gives it sbatch's option NAME.
    """

    paths = "FILE"
    shares = ("",)

    out: str | None = None
    count: Count[int | None] = None
    jobs: Annotated[int | None, Range(at_least=1, at_most=256)] = None
    draws: Seed[int] = 0
    cluster: Literal["local", "slurm"] = "local"

    def run(self, paths: list[str], layers: list[Layer]) -> int:
        file = SweepFile(find_config(paths[0]))
        root = Path(self.out or f"runs/sweep-{file.path.stem}").expanduser()
        given = {flag: text for flag, text in layers[-1].items() if flag.startswith(_SLURM)}
        if given and self.cluster != "slurm":
            raise UsageError(f"--{min(given)} does nothing without --cluster slurm: add that")
        slurm = {f.removeprefix(_SLURM): text == NO_VALUE or text for f, text in given.items()}
        search = Search(file, without([*given], self.shared_flags), root, self.count, self.draws)
        jobs = self.jobs or (_ON_A_CLUSTER[file.method] if self.cluster == "slurm" else 1)
        plans = search.checked()
        launcher = launcher_for(plans, jobs, root, slurm if self.cluster == "slurm" else None)
        search.begin(plans)
        others = [
            f.name for f in runs_in(root) if f not in search.runs and RunFolder(f).config.exists()
        ]
        if others:
            print(f"{len(others)} runs in {root} have other settings, and stay: {listed(others)}")
        failed = train_all(search.runs, launcher, search.grow)
        records = {RunRecord(f): plan for f, plan in search.runs.items() if f not in failed}
        if best := _ranked(list(records), file):
            settings = (f"--{k} {v}" for k, v in records[best].origin["settings"].items())
            print(
                f"The best run by {file.metric}: {best.folder.path}, with",
                *map(printable, settings),
            )
        print(
            f"{len(records)} of {len(search.runs)} runs are in {root}; fedssl compare tells more."
        )
        return int(bool(failed))


def _ranked(runs: list[RunRecord], file: SweepFile) -> RunRecord | None:
    """Prints the table of the runs that were not cut short, and returns the best."""
    scored = [run for run in runs if run.summary.get(file.metric) is not None]
    if file.metric and runs and not scored:
        print(f"Warning: no run has {printable(file.metric)}: name a column of metrics.csv.")
    scored = [r for r in scored if "Halving" not in r.summary.get("stopped_by", "")] or scored
    if not scored:
        return None
    scored.sort(key=lambda run: run.summary[file.metric], reverse=file.maximises)
    comparison = Comparison(group_by_options(scored), file.metric)
    print(f"\n{render(comparison.table())}\n", *comparison.notes(), sep="\n")
    return scored[0]
