"""Stochastic programs on predictors."""

from bhmopt.decisions.block import UncertainBlock
from bhmopt.decisions.solution import Solution
from bhmopt.decisions.solve import solve

__all__ = ["Solution", "UncertainBlock", "solve"]
