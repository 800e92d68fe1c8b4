"""Stochastic programs on predictors."""

from bhmopt.decisions.block import UncertainBlock
from bhmopt.decisions.recourse_value import StochasticValue, value_of_stochastic_solution
from bhmopt.decisions.scale_out import ProgressiveHedging
from bhmopt.decisions.solution import Solution
from bhmopt.decisions.solve import solve
from bhmopt.decisions.surface import objective_surface

__all__ = [
    "ProgressiveHedging",
    "Solution",
    "StochasticValue",
    "UncertainBlock",
    "objective_surface",
    "solve",
    "value_of_stochastic_solution",
]
