"""`fedssl report`: writes a run's report again, without loading torch."""

from dataclasses import dataclass
from typing import Literal

from fedssl.cli.commands.base import Command, write_output
from fedssl.errors import UsageError
from fedssl.options.layers import Layer
from fedssl.reporting.drawing import as_file, styled
from fedssl.reporting.page import write_report
from fedssl.storage import RunRecord


@dataclass
class Report(Command):
    """Write report.html again, from the run folder alone.

    Args:
        figures: Also write each figure as a file of this format, in the run's figures/.
        images: With false, it writes report-without-images.html, to pass on.
    """

    paths = "RUN..."

    figures: Literal["pdf", "png", "svg"] | None = None
    images: bool = True

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        for run in map(RunRecord, paths):
            page = run.folder.report if self.images else run.folder.bare_report
            try:
                figures = write_report(run, self.images)
            except OSError as error:
                raise UsageError(f"cannot write {page} ({error.strerror})") from error
            print(f"Report: {page}")
            if self.figures:
                folder = run.folder.path / "figures"
                for name, figure in figures.items():
                    with styled():
                        write_output(
                            folder / f"{name}.{self.figures}", as_file(figure, self.figures)
                        )
                print(f"Figures: {folder}")
