"""Which inputs matter to a predictor."""

import numpy as np
import pandas as pd
from scipy.stats import qmc

from bhmopt.predictors.base import Predictor


def total_effects(predictor: Predictor, x: np.ndarray) -> pd.DataFrame:
    """Sobol's total indices of the predicted mean, by Jansen's estimator: E(f(a) − f(a with bᵢ))² / 2 Var f.

    Each input varies by itself over the values that it has in the data `x`.
    """
    # These sizes give about two digits, and one where every value takes a solve.
    points, members = (32, 4) if predictor.needs_solve else (512, 16)
    inputs = x.shape[1]
    ranks = (qmc.Sobol(2 * inputs, rng=0).random(points) * len(x)).astype(int)
    a, b = np.split(np.take_along_axis(np.tile(np.sort(x, axis=0), 2), ranks, axis=0), 2, axis=1)
    chosen = predictor.some_members(members)

    def mean(rows: np.ndarray) -> np.ma.MaskedArray:
        values = np.ma.masked_invalid(predictor.gaussians(rows, chosen).mean).mean(axis=0)
        logarithmic = predictor.signature.logarithmic
        values[:, logarithmic] = np.ma.exp(values[:, logarithmic])
        return values

    base = mean(a)
    changes = [(base - mean(np.where(np.arange(inputs) == i, b, a))) ** 2 for i in range(inputs)]
    effects = np.ma.stack(changes).mean(axis=1) / (2 * base.var(axis=0))
    return pd.DataFrame(np.clip(effects.filled(0), 0, 1), list(predictor.inputs), list(predictor.outputs))
