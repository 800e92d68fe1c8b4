"""PyMC, PyTensor and ArviZ, imported quietly. They take seconds to load, so import this only when needed."""

import warnings

with warnings.catch_warnings():
    # ArviZ 0.23 announces its successor, which bhmopt also supports.
    warnings.simplefilter("ignore", FutureWarning)
    import arviz
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt

__all__ = ["INTERPRETED", "arviz", "pm", "pt", "pytensor"]

#: PyTensor's flags for running with no compiler.
INTERPRETED = {"mode": "FAST_COMPILE", "cxx": ""}
