"""Formulas written once that run on numbers and on Pyomo expressions."""

from bhmopt.expressions.algebra import NUMBERS, Algebra, BlockAlgebra, maximum, minimum, objects
from bhmopt.expressions.formula import Formula

__all__ = ["NUMBERS", "Algebra", "BlockAlgebra", "Formula", "maximum", "minimum", "objects"]
