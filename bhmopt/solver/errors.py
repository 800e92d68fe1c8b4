"""The root of bhmopt's errors, kept here because the solver imports nothing from the rest."""


class BhmoptError(Exception):
    """Base of every error that bhmopt raises."""


class SolveError(BhmoptError, RuntimeError):
    """No acceptable solution was found."""
