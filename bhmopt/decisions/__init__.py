"""Stochastic programs on predictors."""

from bhmopt.decisions.block import UncertainBlock
from bhmopt.decisions.solution import Solution
from bhmopt.decisions.solve import solve
from bhmopt.decisions.surface import objective_surface

__all__ = ["Solution", "UncertainBlock", "objective_surface", "solve"]
