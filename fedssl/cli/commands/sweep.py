"""`fedssl sweep`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fedssl.cli.commands.base import Command
from fedssl.cli.jobs import run_planned
from fedssl.cli.planned_runs import PlannedRun, place, runs_in
from fedssl.cli.sweeps import SweepFile
from fedssl.errors import UsageError
from fedssl.options.layers import Layer, find_config
from fedssl.options.limits import Count, Range, Seed
from fedssl.reporting.comparison import Comparison, group_by_options
from fedssl.reporting.tables import render
from fedssl.runtime.text import listed
from fedssl.storage import RunRecord


@dataclass
class Sweep(Command):
    """Run a W&B grid or random sweep file here. Run again, it trains only what is new.

    Args:
        out: The folder of the runs. By default runs/sweep-NAME.
        count: The most runs; by default the file's run_cap.
        jobs: Runs at a time.
        draws: The seed of a random sweep's draws.
    """

    paths = "FILE"
    shares = ("",)

    out: str | None = None
    count: Count[int | None] = None
    jobs: Annotated[int, Range(at_least=1, at_most=256)] = 1
    draws: Seed[int] = 0

    def run(self, paths: list[str], layers: list[Layer]) -> int:
        sweep = SweepFile(find_config(paths[0]))
        root = Path(self.out or f"runs/sweep-{sweep.path.stem}").expanduser()
        common = [*sweep.fixed, *self.shared_flags]
        # A mistake shows before the first run, not hours later.
        plans = [
            PlannedRun([*common, *(f"--{flag}={value}" for flag, value in values.items())])
            for values in sweep.settings(self.count, self.draws)
        ]
        if any(plan.config.given.keys() & {"out", "resume"} for plan in plans):
            raise UsageError(f"{sweep.path} sets out or resume: give fedssl sweep --out instead")
        runs = place(plans, root, sweep.parameters)
        if len(runs) < len(plans):
            print(f"{len(plans) - len(runs)} runs repeat another's settings, and are left out.")
        if others := [folder.name for folder in runs_in(root) if folder not in runs]:
            print(f"{len(others)} runs in {root} have other settings, and stay: {listed(others)}")
        failed = run_planned(runs, self.jobs)
        records = [RunRecord(folder) for folder in runs if folder not in failed]
        scored = [run for run in records if run.summary.get(sweep.metric) is not None]
        if scored:
            scored.sort(key=lambda run: run.summary[sweep.metric], reverse=sweep.maximises)
            comparison = Comparison(group_by_options(scored), sweep.metric)
            print(f"\n{render(comparison.table())}\n", *comparison.notes(), sep="\n")
            print(f"The best run by {sweep.metric}: {scored[0].folder.path}")
        print(f"{len(records)} of {len(runs)} runs are in {root}; fedssl compare tells more.")
        return int(bool(failed))
