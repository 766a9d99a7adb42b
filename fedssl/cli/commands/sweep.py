"""`fedssl sweep`: trains the runs of a sweep file, and ranks them by its metric."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from fedssl.cli.commands.base import Command
from fedssl.errors import UsageError
from fedssl.options.layers import NO_VALUE, Layer, find_config, without
from fedssl.options.limits import Count, Range, Seed
from fedssl.reporting.columns import Column
from fedssl.reporting.comparison import Comparison
from fedssl.reporting.grouping import Names, group_by_options
from fedssl.reporting.tables import render
from fedssl.runtime.text import listed, printable
from fedssl.storage import RunFolder, RunRecord
from fedssl.sweeps.planned_runs import PlannedRun, runs_in
from fedssl.sweeps.search import Search
from fedssl.sweeps.sweep_file import SweepFile
from fedssl.sweeps.training import launcher_for, train_all

_SLURM = "slurm."
# Runs at a time on Slurm. A Bayesian search learns from a run only once that has ended.
_JOBS_ON_SLURM = {"grid": 256, "random": 256, "bayes": 4}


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
        slurm: dict[str, str | bool] = {
            flag.removeprefix(_SLURM): True if text == NO_VALUE else text
            for flag, text in given.items()
        }
        search = Search(file, without([*given], self.shared_flags), root, self.count, self.draws)
        jobs = self.jobs or (_JOBS_ON_SLURM[file.method] if self.cluster == "slurm" else 1)
        plans = search.plans_to_check()
        launcher = launcher_for(plans, jobs, root, slurm if self.cluster == "slurm" else None)
        search.begin(plans)
        others = [
            f.name for f in runs_in(root) if f not in search.runs and RunFolder(f).config.exists()
        ]
        if others:
            print(f"{len(others)} runs in {root} have other settings, and stay: {listed(others)}")
        failed = train_all(search.runs, launcher, search.add_run, search.has_met_target)
        started = {f: plan for f, plan in search.runs.items() if RunFolder(f).summary.exists()}
        records = {RunRecord(f): plan for f, plan in started.items() if f not in failed}
        self.result = [
            {"folder": run.folder.path, "settings": plan.origin.settings, **run.summary}
            for run, plan in records.items()
        ]
        if search.has_met_target():
            print(f"A run has met the target of {file.target:g}, so no more were started.")
        if best := _print_ranking(records, file):
            settings = _settings_of(records[best])
            print(f"The best run by {file.metric}: {best.folder.path}, with {settings}")
        print(
            f"{len(records)} of {len(search.runs)} runs are in {root}; fedssl compare tells more."
        )
        return int(bool(failed))


def _print_ranking(runs: Mapping[RunRecord, PlannedRun], file: SweepFile) -> RunRecord | None:
    """Prints a table of the full runs and one of those that `Halving` stopped early.

    It returns the best full run, or else the best stopped one, or None if no run has the metric.
    """
    scored = [run for run in runs if run.summary.get(file.metric) is not None]
    if file.metric and runs and not scored:
        print(f"Warning: no run has {printable(file.metric)}: name a column of metrics.csv.")
    if not scored:
        return None
    scored.sort(key=lambda run: run.summary[file.metric], reverse=file.maximises)
    stopped = [run for run in scored if "Halving" in run.summary.get("stopped_by", "")]
    if whole := [run for run in scored if run not in stopped]:
        comparison = Comparison(group_by_options(whole), file.metric)
        print(f"\n{render(comparison.table())}\n", *comparison.notes(), sep="\n")
    if stopped:
        print(f"\n{render(_stopped_table(stopped, runs, file))}\n")
    return (whole or stopped)[0]


def _stopped_table(
    stopped: list[RunRecord], plans: Mapping[RunRecord, PlannedRun], file: SweepFile
) -> list[list[str]]:
    """Returns a table of the runs that were stopped early, whose scores are of earlier rounds."""
    column = Column.usual(file.metric, last=True)
    rows = [["Stopped early", "At round", column.heading(Names())]]
    for run in stopped:
        score = column.shown(run.summary[file.metric])
        rows.append([_settings_of(plans[run]), str(run.summary["round"]), score])
    return rows


def _settings_of(plan: PlannedRun) -> str:
    """Returns the swept settings of a run as flags."""
    return printable(" ".join(f"--{flag} {value}" for flag, value in plan.origin.settings.items()))
