"""SIGTERM and Ctrl-C as requests to stop between rounds."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType


class Interrupted(BaseException):
    """Unwinds the Trainers in the middle of a round."""


class StopSignals:
    """Notes a signal. It interrupts only while `may_interrupt` is set, or on a second Ctrl-C."""

    def __init__(self) -> None:
        self.number = 0
        self.may_interrupt = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()  # no other gets signals
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        previous = {number: signal.signal(number, self._note) for number in numbers}
        try:
            with suppress(Interrupted):
                yield
                self.may_interrupt = False
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        insists = self.number == number == signal.SIGINT
        self.number = number
        if self.may_interrupt or insists:
            self.may_interrupt = False
            raise Interrupted
