"""Where a run happens: its folder, its hardware and its W&B run."""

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
    """The folder, hardware and W&B settings of a run, checked before any data is read.

    Attributes:
        is_first: Whether this process is the first rank, which alone writes files and logs.
        wandb_mode: online, offline or disabled. Only the first rank has it.
    """

    def __init__(self, config: Config) -> None:
        options: RunOptions = config.make("run")
        self.hardware: Hardware = config.make("hardware")
        self.tracking: Tracking = config.make("wandb")
        self.folder = RunFolder(options.resume or options.out)
        self.is_resuming = bool(options.resume)
        if options.out and RunFolder(options.out).path.resolve() != self.folder.path.resolve():
            raise UsageError("--resume goes on in the run's own folder: drop --out")
        self.is_first = self.hardware.is_first_rank()
        if self.is_first:
            self.check_unused()
            self.wandb_mode = self.tracking.choose_mode()

    def check_unused(self) -> None:
        """Refuses to start a new run in a folder that holds one."""
        if not self.is_resuming:
            self.folder.check_unused()

    def resume_command(self, is_script: bool) -> str:
        """Returns what the user must run to go on, from a script or from the command line."""
        if is_script:
            return f"fedssl.Run(..., out={str(self.folder.path)!r}, resume=True).fit()"
        program = "python train.py" if Path(sys.argv[0]).name == "train.py" else "fedssl train"
        flags = ["--resume", str(self.folder.path), *self.hardware.flags()]
        return f"{program} {shlex.join(flags)}"
