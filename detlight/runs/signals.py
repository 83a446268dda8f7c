"""Stopping on request. While a run trains, a signal only sets a flag; the ranks act on it together, between steps."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
UNFINISHED = os.EX_TEMPFAIL  # 75, "try again later"
CANCELLED = 130  # saved too, but not to be requeued


class Stopped(Exception):
    """Every rank has left training at the same step, and that step is saved."""

    def __init__(self, message: str, status: int = UNFINISHED, signal: int | None = None) -> None:
        super().__init__(message)
        self.status, self.signal = status, signal


class StopRequest:
    """Remembers a signal, a cancellation, or that the time is up."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self.cancelled = False
        self.deadline = math.inf  # on the monotonic clock

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() >= self.deadline

    def cancel(self) -> None:
        self.cancelled = True

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            sys.exit(UNFINISHED)  # a second Ctrl-C does not wait
        self.signal = number

    def listening(self) -> AbstractContextManager[None]:
        return handled(self)


@contextmanager
def handled(handler: Callable[[int, FrameType | None], None] = lambda *_: sys.exit(UNFINISHED)) -> Iterator[None]:
    """Send the stop signals to `handler`. The default suits times when there is nothing to save."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def shield_worker(worker: int) -> None:
    """Keep a loader's worker alive through a signal to the whole job, so that the step can finish and be saved."""
    if sys.platform != "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGUSR1, signal.SIGINT))
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_only_the_parent, daemon=True).start()
