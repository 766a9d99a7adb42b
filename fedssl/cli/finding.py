"""The runs that a path on the command line stands for."""

from pathlib import Path

from fedssl.errors import UsageError


def runs_under(path: str) -> list[Path]:
    """A folder of runs, such as a sweep's, stands for all of them."""
    folder = Path(path).expanduser()
    if folder.is_file():  # as a shell's * may bring
        return []
    found = [summary.parent for summary in sorted(folder.rglob("summary.json"))]
    # A run may keep its best round in a folder of its own.
    if runs := [run for run in found if run == folder or run.parent not in found]:
        return runs
    raise UsageError(f"{path} holds no run: give folders that have a summary.json")
