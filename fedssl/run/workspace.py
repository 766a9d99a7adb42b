"""Where a run happens. Checking it needs no data, so a mistake here shows at once."""

import shlex
import sys
from pathlib import Path

from fedssl.errors import UsageError
from fedssl.run.config import Config
from fedssl.run.hardware import Hardware
from fedssl.run.options import RunOptions
from fedssl.run.tracking import Tracking
from fedssl.storage import RunFolder


class Workspace:
    """The folder, the hardware and W&B. Only the first rank keeps the folder and W&B."""

    def __init__(self, config: Config) -> None:
        self.options: RunOptions = config.make("run")
        self.hardware: Hardware = config.make("hardware")
        self.tracking: Tracking = config.make("wandb")
        resume, out = self.options.resume, self.options.out
        self.folder = RunFolder(resume or out)
        if resume and out and RunFolder(out).path.resolve() != self.folder.path.resolve():
            raise UsageError("--resume goes on in the run's own folder: drop --out")
        self.is_first = self.hardware.is_first_rank()
        if self.is_first:
            self.check_unused()
            self.wandb_mode = self.tracking.choose_mode()

    def check_unused(self) -> None:
        if not self.options.resume:
            self.folder.check_unused()

    def how_to_resume(self) -> str:
        program = "python train.py" if Path(sys.argv[0]).name == "train.py" else "fedssl train"
        flags = ["--resume", str(self.folder.path), *self.hardware.flags()]
        return f"{program} {shlex.join(flags)}"
