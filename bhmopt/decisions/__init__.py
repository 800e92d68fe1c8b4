"""Stochastic programs on predictors."""

from bhmopt.decisions.block import UncertainBlock
from bhmopt.decisions.search.hedging import ProgressiveHedging
from bhmopt.decisions.search.solution import Solution
from bhmopt.decisions.search.solve import solve
from bhmopt.decisions.search.stochastic_value import StochasticValue, value_of_stochastic_solution
from bhmopt.decisions.search.surface import objective_surface

__all__ = [
    "ProgressiveHedging",
    "Solution",
    "StochasticValue",
    "UncertainBlock",
    "objective_surface",
    "solve",
    "value_of_stochastic_solution",
]
