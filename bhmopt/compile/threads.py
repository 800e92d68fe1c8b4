"""What a process has only one of, shared between threads: Ipopt, `sys.stdout`, loggers, the collector."""

import gc
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

#: Held during every solve. Neither MUMPS nor Pyomo's own solver interfaces can run in two threads at once.
SOLVER_LOCK = threading.RLock()
if sys.platform != "win32":
    # A child that was forked during a solve would wait for ever on a thread that it does not have.
    os.register_at_fork(
        before=SOLVER_LOCK.acquire, after_in_parent=SOLVER_LOCK.release, after_in_child=SOLVER_LOCK.release
    )


@contextmanager
def paused_gc() -> Iterator[None]:
    """Pause garbage collection. Pyomo's `PauseGC` raises if two threads leave it out of order."""
    with ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        yield


class _ThreadStream:
    """Sends one thread's text to `streams`, and that of all others to `usual`."""

    def __init__(self, streams: tuple[Any, ...], usual: Any) -> None:
        self.streams, self.usual = {threading.get_ident(): streams}, usual

    def write(self, text: str) -> int:
        for stream in self.streams.get(threading.get_ident(), [self.usual]):
            stream.write(text)
        return len(text)

    def flush(self) -> None:
        for stream in self.streams.get(threading.get_ident(), [self.usual]):
            stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.usual, name)


@contextmanager
def stdout_to(*streams: Any) -> Iterator[None]:
    """Redirect what this thread prints."""
    with SOLVER_LOCK:
        sys.stdout = switch = _ThreadStream(streams, sys.stdout)
        try:
            yield
        finally:
            # Another thread may have redirected it meanwhile, and will then put `switch` back.
            switch.streams.clear()
            if sys.stdout is switch:
                sys.stdout = switch.usual


@contextmanager
def muted(*names: str) -> Iterator[None]:
    """Drop what this thread logs to the loggers of these names, but not to their children."""
    thread = threading.get_ident()

    def elsewhere(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    with SOLVER_LOCK, ExitStack() as undo:
        for logger in map(logging.getLogger, names):
            undo.callback(logger.removeFilter, elsewhere)
            logger.addFilter(elsewhere)
        yield
