"""Saves a run between rounds, and stops it cleanly on Ctrl-C, on SIGTERM or at a given round."""

import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from fedssl.callbacks.snapshot import scored_models
from fedssl.federation import Federated
from fedssl.runtime.ranks import Ranks
from fedssl.storage import FORMAT_VERSION, RunFolder

# After a save, the run trains for 50 times as long as the save took, but for no longer than the
# longest gap. It also saves after every long round.
_WORK_PER_SAVE = 50
_LONGEST_GAP_S = 120
_LONG_ROUND_S = 10


class Interrupted(BaseException):
    """Raised by a signal to leave a round at once. It passes through any `except Exception`."""


class StopSignals:
    """Catches Ctrl-C and SIGTERM, so that a run can stop where nothing is lost.

    A signal raises `Interrupted` only while `may_interrupt` is set, or if it is a second Ctrl-C.

    Attributes:
        number: The number of the last signal, or 0 if none has come.
        may_interrupt: Whether stopping now would lose nothing but the work that is under way.
    """

    def __init__(self) -> None:
        self.number = 0
        self.may_interrupt = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Handles the signals within a `with` block. `Interrupted` ends the block quietly."""
        is_main = threading.current_thread() is threading.main_thread()  # no other gets signals
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            with suppress(Interrupted):
                yield
                self.may_interrupt = False
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = self.number == number == signal.SIGINT
        self.number = number
        if self.may_interrupt or is_second_ctrl_c:
            self.may_interrupt = False
            raise Interrupted


@dataclass(eq=False)
class Saver(Checkpoint):
    """Writes the checkpoint, the encoder and the summary.

    After a signal, a run in a single process stops at once if its previous round is saved.
    Otherwise it finishes and saves the current round. That is soon, since only short rounds go
    unsaved, and it lets several processes agree on where to stop.

    Args:
        folder: Where to write.
        signals: The handler that records SIGTERM and Ctrl-C.
        facts: Further entries for the summary.
        identity: Further entries for the checkpoint, which a resumed run checks itself against.
        stop_round: The run stops once this round is done.
        stop_time: The run stops after the round in which `time.monotonic` passes this.
        loses_no_round: Whether to finish and save every round, for a run that cannot repeat one.

    Attributes:
        saved_round: The round that the checkpoint holds, once training has begun.
        stopped_by: Why a callback stopped the run early, if one did.
    """

    folder: RunFolder
    signals: StopSignals
    facts: Mapping[str, Any]
    identity: Mapping[str, Any]
    stop_round: float
    stop_time: float
    loses_no_round: bool = False

    def __post_init__(self) -> None:
        self.saved_round: int | None = None
        self.stopped_by: str | None = None
        self._round = 0
        self._next_save = 0.0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._allow_interruption(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._round = trainer.current_epoch
        if trainer.ckpt_path is None:
            self._save(trainer)
        self.saved_round = self._round
        self.signals.may_interrupt &= not self.loses_no_round

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._round_started = time.monotonic()
        if self.saved_round == self._round and not self.loses_no_round:
            self._allow_interruption(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.is_last_batch:
            self.signals.may_interrupt = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._round, now = trainer.current_epoch + 1, time.monotonic()
        if trainer.should_stop and self._round != trainer.max_epochs:
            self.stopped_by = _reason_for_stopping(trainer)
        stops = trainer.should_stop or self._round >= self.stop_round or now >= self.stop_time
        was_long = now - self._round_started > _LONG_ROUND_S
        is_due = now >= self._next_save or was_long or self.loses_no_round
        # Signals and clocks differ between ranks, and all must decide alike.
        number, any_stops, any_due = Ranks.of(trainer).maximum(self.signals.number, stops, is_due)
        self.signals.number = self.signals.number or number
        trainer.should_stop = bool(number or any_stops)
        if trainer.should_stop or any_due or self._round == trainer.max_epochs:
            self._save(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.update(self.identity, round=self._round, format_version=FORMAT_VERSION)

    def _allow_interruption(self, trainer: Trainer) -> None:
        """In a run of one process, lets signals interrupt, and raises if one has already come."""
        if trainer.world_size == 1:
            if self.signals.number:
                raise Interrupted
            self.signals.may_interrupt = True

    def _save(self, trainer: Trainer) -> None:
        self.signals.may_interrupt = False
        started = time.monotonic()
        # The checkpoint comes last, so that a finished one implies finished results.
        if trainer.is_global_zero:
            self.folder.write_encoders({k: m.encoder for k, m in scored_models(trainer).items()})
            ending = {"stopped_by": self.stopped_by} if self.stopped_by else {}
            self.folder.write_summary({**self.facts, **ending})
        module = trainer.lightning_module
        states = module.states if isinstance(module, Federated) else None
        with states.by_reference() if states else nullcontext():
            trainer.save_checkpoint(self.folder.checkpoint, weights_only=False)
        self.saved_round, now = self._round, time.monotonic()
        self._next_save = now + min(_WORK_PER_SAVE * (now - started), _LONGEST_GAP_S)


def _reason_for_stopping(trainer: Trainer) -> str:
    """Returns the reason that a callback such as `EarlyStopping` has given, as a sentence."""
    for stopper in trainer.callbacks:  # type: ignore[attr-defined]
        if reason := getattr(stopper, "stopping_reason_message", None):
            return f"{type(stopper).__name__}: {reason.removesuffix(' Signaling Trainer to stop.')}"
    return "A callback asked for it."
