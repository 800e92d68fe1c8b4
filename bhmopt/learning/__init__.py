"""From tables to predictors."""

from bhmopt.learning.network import fit_affine, fit_bnn

__all__ = [
    "fit_affine",
    "fit_bnn",
]
