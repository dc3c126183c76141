"""The time that a run has used, and the signals that ask it to stop."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType


class Clock:
    """Counts the seconds of the budget that are spent, over every command that has worked on the run."""

    def __init__(self) -> None:
        self._origin = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._origin

    def add(self, seconds: float) -> None:
        self._origin -= seconds


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run after it had saved its state."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_code = 128 + number


class StopRequest:
    """Notes Ctrl-C, SIGTERM or SIGHUP, so that the step can finish first. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal = 0

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()  # no other thread may set a handler
        numbers = [signal.SIGINT, signal.SIGTERM]
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, self._handle) for number in numbers if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
