"""Between bhmopt and IDAES. IDAES is imported only inside these functions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.errors import DataError, ModelError
from bhmopt.predictors.base import Signature
from bhmopt.predictors.gp import GaussianProcess
from bhmopt.predictors.process import Process, check_rows
from bhmopt.tables import listing

__all__ = ["from_pysmo"]


def from_pysmo(
    kriging: Any,
    *,
    inputs: Sequence[str] | None = None,
    output: str = "y",
    units: Mapping[str, Any] | None = None,
) -> GaussianProcess:
    """A PySMO kriging model as a `bo.GaussianProcess`: the same mean, and the variance that PySMO lacks.

    That variance is σ²(1 + λ − rᵀR⁻¹r), of which σ²λ counts as noise. PySMO fits by maximum likelihood,
    which is over-confident with few rows; `bo.fit_gp` is not.

    Args:
        kriging: A trained `KrigingModel`, a `PysmoSurrogate`, or what `PysmoKrigingTrainer` returns.
        inputs: The inputs' names in PySMO's order, needed if it was trained on an array.
        output: The name of a `KrigingModel`'s output, which it does not keep. The other two have labels.
        units: Pyomo units of the columns, by name.
    """
    # A PysmoSurrogate has no public way to the models it wraps.
    trained = getattr(kriging, "_trained", kriging)
    if hasattr(trained, "get_result"):
        models = {name: trained.get_result(name).model for name in trained.output_labels}
    else:
        models = {output: trained}
    for model in models.values():
        if not hasattr(model, "optimal_y_mu"):
            raise ModelError(f"from_pysmo takes PySMO's kriging models, not {type(model).__name__}.")
        if model.optimal_y_mu is None:
            raise ModelError("This kriging model is not trained. Call its training() first.")
    names = [str(name).strip() for name in inputs or model.x_data_columns]
    if len(names) != len(model.x_data_columns) or (
        not inputs and not isinstance(model.x_data_columns[0], str)
    ):
        raise ModelError(f"Name the kriging model's {len(model.x_data_columns)} inputs with inputs=[...].")
    if both := [name for name in models if name in names]:
        raise ModelError(f"{listing(both)} is an input. Give the output another name with output=.")
    processes = [_process(model, names) for model in models.values()]
    x = pd.DataFrame(np.vstack([process.x for process in processes]), columns=names)
    return GaussianProcess.of(Signature.of(x, list(models), units=units), processes)


def _process(model: Any, names: Sequence[str]) -> Process:
    """PySMO's correlation is exp(−Σ θ Δz²) on min-max scaled inputs z, so a length scale is range / √(2θ)."""
    x, spans = np.asarray(model.x_data, dtype=float), np.ravel(model.x_data_max - model.x_data_min)
    check_rows(len(x))
    if unusable := [name for name, span in zip(names, spans, strict=True) if not span > 0]:
        raise DataError(f"PySMO was trained with a constant or NaN in {listing(unusable)}, and predicts NaN.")
    mean, variance = np.ravel(model.optimal_mean).item(), np.ravel(model.optimal_variance)
    # A model read back from JSON has lost its y_data.
    y = np.ravel(model.optimal_y_mu) + mean
    if not (np.isfinite(y).all() and variance > 0):
        raise DataError("PySMO was trained on an output that is constant or has a NaN.")
    lengths = spans / np.sqrt(2 * np.ravel(model.optimal_weights))
    noise = variance * model.regularization_parameter
    return Process("squared_exponential", x, np.ones(len(x)), y[None], lengths[None], variance, noise, mean)
