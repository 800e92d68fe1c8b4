"""A hybrid system as a plain System and its noise, which is what an estimator and a controller take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bhmopt.dynamics.noise import NoiseModel
from bhmopt.dynamics.system import System
from bhmopt.expressions import Formula
from bhmopt.expressions.rewriting import Writer, selected, substituted
from bhmopt.filtering.equations import Coefficients, HybridEquations, RateErrors

#: Features are at most 1 in size, so terms below these shares of an error's largest are left out of its mean,
#: and of each direction of its uncertainty.
_NEGLIGIBLE_MEAN, _NEGLIGIBLE_SPREAD = 1e-4, 0.03


def estimated_names(equations: HybridEquations, directions: int) -> tuple[str, ...]:
    noisy = equations.errors.targets[: equations.errors.disturbed]
    names = [f"{kind}[{name}]" for kind in ("disturbance", "offset") for name in noisy]
    return (*names, *(f"posterior[{j}]" for j in range(directions)))


def running_system(equations: HybridEquations, coefficients: Coefficients, directions: np.ndarray) -> System:
    """The learned model, with parameters for disturbances, offsets and the posterior's `directions`."""
    errors, count = equations.errors, len(equations.learned)
    physics = with_added_errors(equations.physics, errors)
    estimated = estimated_names(equations, directions.shape[1])
    weights = np.vstack([coefficients.weights, directions[count : count + len(coefficients.weights)].T])
    matrices = errors.matrix(weights)
    least = np.where(np.arange(len(matrices)) == 0, _NEGLIGIBLE_MEAN, _NEGLIGIBLE_SPREAD)[:, None, None]
    matrices[np.abs(matrices) < least * np.abs(matrices).max(axis=2, keepdims=True, initial=0)] = 0

    def held(**values: Any) -> dict[str, Any]:
        normals = [1.0, *(values[name] for name in estimated[2 * errors.disturbed :])]
        features = [values[f"\0{name}"] for name in errors.features.results]
        results = {}
        for name, mode, slopes in zip(equations.learned, coefficients.parameters, directions, strict=False):
            # In the logarithm where that keeps the sign that the posterior is sure of.
            change = _combination(slopes, normals[1:])
            sure = np.linalg.norm(slopes) < 2 * abs(mode)
            results[name] = values[name] * pyo.exp(change / mode) if sure else values[name] + change
        for i, name in enumerate(error_names(physics, errors)):
            error = sum(
                z * _combination(matrix[i], features) for z, matrix in zip(normals, matrices, strict=True)
            )
            if i < errors.disturbed:
                error += values[estimated[i]] + values[estimated[errors.disturbed + i]]
            value = results.get(name, values[name])
            results[name] = value * pyo.exp(error) if errors.relative[i] else value + error
        return results

    # A name that starts with a null character cannot be one of the user's.
    features = selected(errors.features, {f"\0{name}": name for name in errors.features.results})
    formula = substituted(Formula.trace(held, [*physics.names, *estimated, *features.results]), features)
    defaults = dict(zip(equations.learned, coefficients.parameters.tolist(), strict=True))
    defaults |= dict.fromkeys(estimated, 0.0)
    return physics.with_formula(physics.formula, defaults, held=formula)


def _combination(coefficients: np.ndarray, terms: Sequence[Any]) -> Any:
    return sum(c * term for c, term in zip(coefficients.tolist(), terms, strict=True) if c)


def error_names(system: System, errors: RateErrors) -> list[str]:
    """The parameter of `with_added_errors` that each error changes."""
    return [f"error[{name}]" if name in system.states else name for name in errors.targets]


def with_added_errors(physics: System, errors: RateErrors) -> System:
    """`physics` with a parameter added to each rate that has an error."""
    add = Writer()
    rates = add.copy(physics.formula)
    gates = add.copy(errors.gates)
    defaults = {}
    for state, name in zip(errors.targets, error_names(physics, errors), strict=True):
        if state in physics.states:
            error = add("argument", name)
            rates[state] = add(
                "add", rates[state], add("multiply", error, gates[state]) if state in gates else error
            )
            defaults[name] = 0.0
    return physics.with_formula(add.formula(rates), defaults)


def running_noise(
    equations: HybridEquations, coefficients: Coefficients, directions: np.ndarray, period: float
) -> NoiseModel:
    """`period` is the interval of the log that the noise was learned from."""
    leading = directions.shape[1]
    dt, n, times = equations.physics.dt, len(equations.physics.states), coefficients.disturbance_time
    # A disturbance that was seen to change within dt acts through its average over dt.
    lags = np.arange(max(round(dt / period), 1))
    correlation = np.exp(-period * np.abs(lags - lags[:, None])[..., None] / times).mean(axis=(0, 1))
    variance, persistence = coefficients.disturbance_sd**2 * correlation, np.exp(-dt / times)
    constant = np.ones(len(times) + leading)
    offsets = (
        coefficients.offset_sd if coefficients.running_offset_sd is None else coefficients.running_offset_sd
    )
    own = np.concatenate([coefficients.initial.sd**2, variance, offsets**2, np.zeros(leading)])
    shared = np.zeros((len(own), leading))
    shared[:n], shared[len(own) - leading :] = directions[-n:], np.eye(leading)
    return NoiseModel(
        coefficients.sensor_sd,
        np.zeros((n, n)),
        estimated_names(equations, leading),
        np.append(persistence, constant),
        np.append(variance * (1 - persistence**2), 0 * constant),
        coefficients.initial.mean,
        np.diag(own) + shared @ shared.T,
        partial=estimated_names(equations, leading)[2 * len(times) :],
    )
