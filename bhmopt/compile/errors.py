"""The root of bhmopt's errors, kept here because the solver imports nothing from the rest."""

import sys

from pyomo.contrib.solver.common.util import IncompatibleModelError, NoOptimalSolutionError, NoSolutionError

_PLAIN = {"→": "->", "×": "x", "±": "+/-", "R̂": "R-hat", "≤": "<=", "≥": ">=", "…": "...", "−": "-", "–": "-"}


def printable(text: str) -> str:
    """`text` with bhmopt's symbols in ASCII, and escapes for what `print` cannot write of users' names."""
    for symbol, plain in _PLAIN.items():
        text = text.replace(symbol, plain)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class BhmoptError(Exception):
    """Base of every error that bhmopt raises."""

    def __str__(self) -> str:
        return printable(super().__str__())


class SolveError(BhmoptError, RuntimeError):
    """No acceptable solution was found."""


class NotOptimalError(SolveError, NoOptimalSolutionError):
    """The solver was asked to raise unless it found an optimum, and it found none."""


class NoPointError(SolveError, NoSolutionError):
    """The solver was asked to load its point, and it has none."""


class UnsupportedModelError(BhmoptError, IncompatibleModelError, ValueError):
    """The model holds something that Ipopt cannot honour, such as an integer variable."""


class SolverOptionError(BhmoptError, ValueError):
    """An option of the solver is unknown, or its value is not allowed."""
