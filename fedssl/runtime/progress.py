"""Shows the progress of work that may take long, in a terminal or in a log file."""

import os

from tqdm import tqdm

_QUIET_SECONDS = 2
_SECONDS_IN_TERMINAL, _SECONDS_IN_LOG = 0.1, 15


def progress_bar(what: str, total: int | None, unit: str) -> tqdm:
    """Returns a bar on the error stream, which shows only once the step has taken a few seconds."""
    is_terminal = os.isatty(2)
    return tqdm(
        desc=what,
        total=total,
        unit=f" {unit}",
        delay=_QUIET_SECONDS,
        mininterval=_SECONDS_IN_TERMINAL if is_terminal else _SECONDS_IN_LOG,
        leave=not is_terminal,
    )
