"""The end of a run: its report, and the words for a failure."""

import io
import re

from lightning.pytorch import Trainer
from PIL import Image

from fedssl.callbacks.guards import check_monitors
from fedssl.callbacks.recorder import RoundLogger
from fedssl.errors import Diverged
from fedssl.runtime.shortage import shortage
from fedssl.storage import RunFolder, RunRecord

_OF_THE_DATA = ("holdings", "views", "map", "neighbours")
_PEER_FAULTS = {
    "Connection (closed|reset) by peer|Broken pipe|remote process exited": (
        "another process of this run died"
    ),
    "Timed out waiting|timed out after": "a process waited too long: raise --rank_timeout",
}


def publish_report(folder: RunFolder, logger: RoundLogger, shows_data: bool) -> None:
    from fedssl.reporting.drawing import as_file, styled
    from fedssl.reporting.page import write_report

    figures = write_report(RunRecord(folder.path))
    if logger.is_row_open and not logger.experiment.disabled:
        import wandb

        sent = ["spectrum", *_OF_THE_DATA * shows_data]
        with styled():
            files = {name: as_file(figures[name], "png") for name in sent if name in figures}
        images = {f"report/{n}": Image.open(io.BytesIO(file)) for n, file in files.items()}
        logger.experiment.log({name: wandb.Image(image) for name, image in images.items()})


def in_one_line(error: Exception, trainer: Trainer) -> str | None:
    """None for an error that needs its traceback."""
    if isinstance(error, Diverged):
        return str(error)
    if "Early stopping conditioned on metric" in str(error):
        check_monitors(trainer)
    if isinstance(error, RuntimeError) and trainer.world_size > 1:
        for sign, line in _PEER_FAULTS.items():
            if re.search(sign, str(error)):
                return line
    return shortage(error)
