"""Between bhmopt and IDAES: PySMO's kriging in, and surrogates out. Nothing here imports IDAES."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo

from bhmopt.calibration.gaussian_process import GaussianProcess
from bhmopt.decisions.block import UncertainBlock
from bhmopt.decisions.source import require_predictor
from bhmopt.errors import DataError, ModelError, listing
from bhmopt.expressions.units import conversion, magnitude, pint_unit, units_of
from bhmopt.gp.given import GivenOutput
from bhmopt.gp.limits import check_rows
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.signature import Signature

__all__ = ["as_surrogate", "from_pysmo"]


def as_surrogate(predictor: Predictor, *, noise: bool = True) -> "Surrogate":
    """Any predictor as a surrogate for IDAES's `SurrogateBlock.build_model`.

    Its outputs are each output's mean under that output's name, followed by the standard deviations as
    `<name>_std`. Variables with units are converted to the predictor's. It reports no input bounds, since
    IDAES would narrow your own variables to them.

    Args:
        predictor: Any learned model.
        noise: Whether the standard deviation is that of the next observation, or of the underlying response.
    """
    require_predictor(predictor, "as_surrogate")
    columns = predictor.inputs + predictor.outputs
    if taken := [f"{name}_std" for name in predictor.outputs if f"{name}_std" in columns]:
        raise ModelError(f"The column {listing(taken)} has the name of a standard deviation. Rename it.")
    return Surrogate(predictor, noise)


@dataclass(frozen=True)
class Surrogate:
    """What IDAES asks of a surrogate. The block gets a `bo.UncertainBlock`, named `prediction`."""

    predictor: Predictor
    noise: bool

    def input_labels(self) -> list[str]:
        return list(self.predictor.inputs)

    def output_labels(self) -> list[str]:
        return [name + suffix for suffix in ("", "_std") for name in self.predictor.outputs]

    def n_inputs(self) -> int:
        return len(self.input_labels())

    def n_outputs(self) -> int:
        return len(self.output_labels())

    def input_bounds(self) -> None:
        return None

    def evaluate_surrogate(self, dataframe: Any) -> pd.DataFrame:
        prediction = self.predictor.predict(dataframe, noise=self.noise)
        return pd.concat([prediction.mean, prediction.std.add_suffix("_std")], axis=1)

    def populate_block(self, block: Any, additional_options: Any = None) -> None:
        signature, variables = self.predictor.signature, block.output_vars_as_dict()
        # Every unit is checked before anything is built.
        lines = {
            label: _conversion(variable, signature.units.get(name), label)
            for (label, variable), name in zip(variables.items(), 2 * signature.outputs, strict=True)
        }
        block.prediction = prediction = UncertainBlock(
            self.predictor, block.input_vars_as_dict(), noise=self.noise
        )
        block.output_equations = pyo.Constraint(list(variables))
        for name in signature.outputs:
            for label, measure in ((name, prediction.mean(name)), (f"{name}_std", prediction.std(name))):
                (risk,) = (risk for risk in prediction.risks.values() if risk.expression is measure)
                variable, (slope, offset) = variables[label], lines[label]
                # A standard deviation is a difference, so the offset between °C and K drops out.
                offset *= label == name
                block.output_equations[label] = (
                    magnitude(variable) == (measure / risk.factor - offset) / slope
                )
                if not variable.fixed and np.isfinite(value := risk.value()):
                    variable.set_value((value - offset) / slope, skip_validation=True)


def _conversion(variable: Any, unit: str | None, label: str) -> tuple[float, float]:
    """Slope and offset that take the variable's value to the predictor's `unit`."""
    own = units_of(variable)
    if own is None or unit is None:
        return 1.0, 0.0
    return conversion(pint_unit(own), unit, f"the output {label!r}")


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
    return GaussianProcess.of_given(Signature.of(x, list(models), units=units), processes)


def _process(model: Any, names: Sequence[str]) -> GivenOutput:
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
    return GivenOutput(
        "squared_exponential", x, np.ones(len(x)), y[None], lengths[None], variance, noise, mean
    )
