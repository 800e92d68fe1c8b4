"""The root of bhmopt's errors, kept here because the solver imports nothing from the rest."""

from pyomo.contrib.solver.common.util import IncompatibleModelError, NoOptimalSolutionError, NoSolutionError


class BhmoptError(Exception):
    """Base of every error that bhmopt raises."""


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
