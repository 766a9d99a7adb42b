"""`fedssl report`."""

from dataclasses import dataclass

from fedssl.cli.commands.base import Command
from fedssl.errors import UsageError
from fedssl.options.layers import Layer
from fedssl.reporting.page import write_report
from fedssl.storage import RunRecord


@dataclass
class Report(Command):
    """Write report.html again, from the run folder alone."""

    paths = "RUN..."

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        for run in map(RunRecord, paths):
            try:
                write_report(run)
            except OSError as error:
                raise UsageError(f"cannot write {run.folder.report} ({error.strerror})") from error
            print(f"Report: {run.folder.report}")
