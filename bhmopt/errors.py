"""The errors that bhmopt raises. Each message says what happened, to what, and what to try."""

from collections.abc import Iterable
from typing import Any

from bhmopt.compile.errors import BhmoptError, SolveError, printable

__all__ = [
    "BhmoptError",
    "DataError",
    "FitError",
    "LimitError",
    "ModelError",
    "SolveError",
    "listing",
    "printable",
]


class DataError(BhmoptError, ValueError):
    """A table, a value or a file cannot be used as it is."""


class ModelError(BhmoptError, ValueError):
    """A function, a name or an option does not describe a usable model."""


class LimitError(BhmoptError, ValueError):
    """The problem is larger than a stated limit."""


class FitError(BhmoptError, RuntimeError):
    """Learning ended without a result that can be trusted."""


def listing(names: Iterable[Any]) -> str:
    """Names as they appear in error messages."""
    return ", ".join(repr(name) for name in names) or "none"
