"""The time limit of the call in progress, which work at any depth can ask about."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from bhmopt.checks import real_number
from bhmopt.errors import LimitError

_DEADLINE: ContextVar[tuple[float, str]] = ContextVar("deadline", default=(math.inf, ""))


@contextmanager
def time_limited(seconds: float | None, message: str) -> Iterator[None]:
    """Within this, `check_time` raises a `LimitError` with `message` once `seconds` have passed."""
    end = math.inf if seconds is None else time.monotonic() + real_number(seconds, "time_limit", least=0)
    token = _DEADLINE.set(min(_DEADLINE.get(), (end, message)))
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def seconds_left() -> float:
    return _DEADLINE.get()[0] - time.monotonic()


def check_time() -> None:
    if seconds_left() <= 0:
        raise LimitError(_DEADLINE.get()[1])
