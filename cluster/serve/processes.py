"""Signals to the launcher, and the end of all that it has started."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress

import psutil


class StopSignals:
    """Turns each stop signal into a `KeyboardInterrupt` from `wait_until`. One raised inside Ray can crash it."""

    def __init__(self) -> None:
        self._pending = False

    def listen(self) -> None:
        _set_handler(self._note)

    def ignore(self) -> None:
        _set_handler(signal.SIG_IGN)

    def wait_until(self, condition: Callable[[], object], period: float = 0.1) -> None:
        while not self._pending:
            if condition():
                return
            time.sleep(period)
        self._pending = False
        raise KeyboardInterrupt

    def _note(self, *_: object) -> None:
        self._pending = True


def _set_handler(handler: Callable[..., None] | signal.Handlers) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under `nohup`.
        signal.signal(signal.SIGHUP, handler)


def kill_descendants() -> None:
    """Kill every process below this one, and wait until they are gone."""
    myself = psutil.Process()
    for child in myself.children():
        with suppress(psutil.NoSuchProcess):
            child.suspend()  # So that it starts nothing between the listing and the kill.
    processes = myself.children(recursive=True)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
