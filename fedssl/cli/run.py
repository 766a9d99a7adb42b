"""One process's part in a run. The first rank also keeps the folder, W&B and the screen."""

import io
import re
import shlex
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import wandb
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ProgressBar
from PIL import Image

from fedssl.callbacks.progress import RoundBar, headline
from fedssl.callbacks.recorder import Recorder, RoundLogger
from fedssl.callbacks.saver import Saver
from fedssl.callbacks.signals import StopSignals
from fedssl.cli.describe import describe
from fedssl.cli.experiment import Experiment
from fedssl.config.flags import Config
from fedssl.errors import Diverged, UsageError
from fedssl.reporting.drawing import as_file, styled
from fedssl.reporting.page import write_report
from fedssl.run.hardware import Hardware
from fedssl.run.options import RunOptions
from fedssl.run.resume import check_resumable
from fedssl.run.tracking import Tracking
from fedssl.storage import RunFolder, RunRecord

_FOR_WANDB = ("holdings", "views", "spectrum", "map", "neighbours")
_LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")


class Run:
    def __init__(self, config: Config, started: float) -> None:
        """Makes the checks that need no data."""
        self.config, self.started = config, started
        self.options: RunOptions = config.make("run")
        self.hardware: Hardware = config.make("hardware")
        self.tracking: Tracking = config.make("wandb")
        resume, out = self.options.resume, self.options.out
        self.folder = RunFolder(resume or out)
        if resume and out and RunFolder(out).path.resolve() != self.folder.path.resolve():
            raise UsageError("--resume goes on in the run's own folder: drop --out")
        self.is_first = self.hardware.is_first_rank()
        if self.is_first:
            self._check_unused()
            self.tracking.choose_mode()

    def train(self, experiment: Experiment) -> int:
        options, folder = self.options, self.folder
        identity = experiment.identity()
        with ExitStack() as stack:
            if self.is_first:
                stack.enter_context(folder.claimed())
                self._check_unused()  # another process may have come while the data loaded
            done, identity["wandb_id"] = self._find_start(identity, experiment.needs_horizon)
            if done == options.rounds:
                self._say(f"All {done} rounds of {folder.path} are done. Raise --rounds to go on.")
                return 0
            logger = RoundLogger(str(folder.path))
            callbacks: list[Callback] = list(experiment.callbacks)
            if self.is_first:
                started = self.tracking.started(
                    folder.path, identity["config"], identity["wandb_id"]
                )
                logger.experiment = stack.enter_context(started)
                identity["wandb_id"] = logger.experiment.id
                self._say(describe(experiment))
                folder.write_config(self.config.nested())
                folder.metrics.cut_back(-1 if done is None else done)
                callbacks += [] if _has_bar(callbacks) else [RoundBar(logger)]
                callbacks.append(Recorder(logger, folder.metrics))
            stop_time = self.started + options.stop_seconds
            facts = {"seeds": experiment.seeds(), "data_fingerprint": identity["data_fingerprint"]}
            saver = Saver(folder, StopSignals(), facts, identity, options.stop_round, stop_time)
            status = self._fit(experiment, callbacks, saver, logger, resuming=done is not None)
            if self.is_first:
                # After a signal there may be only seconds left.
                if options.report and status <= 1 and saver.saved_round is not None:
                    self._report(logger)
                logger.experiment.finish(exit_code=status)
        self._say_ending(done if saver.saved_round is None else saver.saved_round, status)
        # A launcher kills all ranks when one fails, so only the first, which ends last, may.
        return status if self.is_first else 0

    def how_to_resume(self) -> str:
        program = "python train.py" if Path(sys.argv[0]).name == "train.py" else "fedssl train"
        flags = ["--resume", str(self.folder.path), *self.hardware.flags()]
        return f"{program} {shlex.join(flags)}"

    def _check_unused(self) -> None:
        if not self.options.resume:
            self.folder.check_unused()

    def _find_start(
        self, identity: dict[str, Any], needs_horizon: bool
    ) -> tuple[int | None, str | None]:
        """The round and the W&B run to go on from, if any."""
        checkpoint = self.folder.read_checkpoint() if self.options.resume else None
        if checkpoint is None:
            return None, None
        check_resumable(checkpoint, identity, self.options.stop_round, needs_horizon)
        return checkpoint["round"], checkpoint["wandb_id"]

    def _fit(
        self,
        experiment: Experiment,
        callbacks: list[Callback],
        saver: Saver,
        logger: RoundLogger,
        resuming: bool,
    ) -> int:
        trainer = self.hardware.make_trainer(
            self.config["precision"] if self.options.centralized else "32-true",
            max_epochs=self.options.rounds,
            callbacks=[*callbacks, saver],
            logger=logger,
            log_every_n_steps=1,
            default_root_dir=self.folder.path,
            enable_model_summary=False,
            enable_progress_bar=_has_bar(callbacks),
        )
        checkpoint = self.folder.checkpoint if resuming else None
        try:
            with saver.signals.handled():
                trainer.fit(experiment.module, datamodule=experiment.pooled, ckpt_path=checkpoint)
        except Diverged as error:
            self._say(f"error: {error}", file=sys.stderr)
            return 1
        except RuntimeError as error:
            if trainer.world_size == 1 or not _LOST_PEER.search(str(error)):
                raise
            self._say("error: another process of this run died", file=sys.stderr)
            return 1
        return 128 + saver.signals.number if saver.signals.number else 0

    def _report(self, logger: RoundLogger) -> None:
        figures = write_report(RunRecord(self.folder.path))
        if logger.is_row_open and not logger.experiment.disabled:
            with styled():
                files = {n: as_file(figures[n], "png") for n in _FOR_WANDB if n in figures}
            images = {f"report/{n}": Image.open(io.BytesIO(file)) for n, file in files.items()}
            logger.experiment.log({name: wandb.Image(image) for name, image in images.items()})

    def _say_ending(self, saved: int | None, status: int) -> None:
        folder, rounds = self.folder, self.options.rounds
        if status == 0:
            seconds = time.monotonic() - self.started
            self._say(f"\n{saved} of {rounds} rounds done in {seconds:.0f} s.")
            first = headline(folder.metrics.first)
            for label, latest in headline(folder.metrics.latest).items():
                self._say(f"  {label:<8}{first[label]:>7} -> {latest}")
            if (evaluated := folder.metrics.latest_round.get("rank/effective", saved)) != saved:
                self._say(f"  The last evaluation was at round {evaluated}.")
        self._say(f"Run folder: {folder.path}")
        if self.options.report and folder.report.exists():
            self._say(f"Report: {folder.report}")
        if status == 1:
            self._say("No round was saved." if saved is None else f"Round {saved} is saved.")
        elif status or saved != rounds:
            state = "Stopped before round 1" if saved is None else f"Round {saved} is saved"
            self._say(f"{state}. To go on: {self.how_to_resume()}")

    def _say(self, text: str, **options: Any) -> None:
        if self.is_first:
            print(text, flush=True, **options)


def _has_bar(callbacks: list[Callback]) -> bool:
    return any(isinstance(callback, ProgressBar) for callback in callbacks)
