"""The end of a run: publishing its report, and putting a failure into words."""

import io
import re

from lightning.pytorch import Trainer
from PIL import Image

from fedssl.callbacks.guards import check_monitors
from fedssl.callbacks.recorder import RoundLogger
from fedssl.errors import Diverged
from fedssl.runtime.shortage import shortage
from fedssl.storage import RunFolder, RunRecord

# The report's figures that show the user's data.
_DATA_FIGURES = ("holdings", "views", "map", "neighbours")
# What torch.distributed says when another rank fails, and what the user is told.
_RANK_FAILURES = {
    "Connection (closed|reset) by peer|Broken pipe|remote process exited": (
        "another process of this run died"
    ),
    "Timed out waiting|timed out after": "a process waited too long: raise --rank_timeout",
}


def publish_report(folder: RunFolder, logger: RoundLogger, shows_data: bool) -> None:
    """Writes `report.html`, and sends some of its figures to W&B.

    Args:
        folder: The run's folder.
        logger: Its logger, with the W&B run.
        shows_data: Whether W&B may also get the figures that show the data.
    """
    from fedssl.reporting.drawing import as_file, styled
    from fedssl.reporting.page import write_report

    figures = write_report(RunRecord(folder.path))
    if logger.is_row_open and not logger.experiment.disabled:
        import wandb

        sent = ["spectrum", *_DATA_FIGURES] if shows_data else ["spectrum"]
        with styled():
            files = {name: as_file(figures[name], "png") for name in sent if name in figures}
        images = {f"report/{n}": Image.open(io.BytesIO(file)) for n, file in files.items()}
        logger.experiment.log({name: wandb.Image(image) for name, image in images.items()})


def error_in_one_line(error: Exception, trainer: Trainer) -> str | None:
    """Returns the line for an error that ended training, or None if it needs its traceback."""
    if isinstance(error, Diverged):
        return str(error)
    if "Early stopping conditioned on metric" in str(error):
        check_monitors(trainer)
    if isinstance(error, RuntimeError) and trainer.world_size > 1:
        for pattern, line in _RANK_FAILURES.items():
            if re.search(pattern, str(error)):
                return line
    return shortage(error)
