"""Keeps Lightning from announcing each of the many fits of a run."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# Once, at import: changing the filters around each fit would make every warning show again.
warnings.filterwarnings("ignore", message=r"`isinstance\(treespec, LeafSpec\)` is deprecated")
# BatchNorm layers whose statistics are frozen stay in eval mode on purpose.
warnings.filterwarnings("ignore", message=r"Found \d+ module\(s\) in eval mode")
# Lightning gives this warning wherever Slurm is installed.
warnings.filterwarnings("ignore", message="The `srun` command is available")


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Within the block, hides Lightning's notes and tips. Warnings and errors still show."""
    logs = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = {log: log.level for log in logs if log.isEnabledFor(logging.INFO)}
    for log in levels:
        log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)
