"""Moving horizon estimation: the likeliest recent trajectory that stays within the states' limits."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np
import pyomo.environ as pyo

from bhmopt.compile.pyomo_internals import read_values, write_values
from bhmopt.control.estimation.belief import Belief, WindowSample
from bhmopt.control.estimation.kalman import Estimator
from bhmopt.control.natural import BEYOND_DOUBT
from bhmopt.expressions import BlockAlgebra, objects
from bhmopt.solver.ipopt.bundled import SUCCESS
from bhmopt.solver.repeated.parametric import ParametricSolver

#: Samples in the window. The filter's covariance stands for earlier ones, so a longer window gains little.
WINDOW = 10
# Gauss–Newton ends when no state moves by this share of its standard deviation.
_TOLERANCE, _MOST_PASSES = 1e-2, 12
# Of its prediction's standard deviation, so that bounds cannot make the window infeasible.
_EXACT_SENSOR = 1e-4
_NO_LIMITS = np.array([-np.inf, np.inf])[:, None, None]


class WindowBlock:
    """The window linearised along a trajectory, in deviations from it over their standard deviations.

    min  Σₖ |noise[k]|² + |residual[k] − readout[k] · deviation[k]|²
    s.t. deviation[k] = defect[k] + transition[k] · deviation[k − 1] + root[k] · noise[k]
         lower[k] ≤ deviation[k] ≤ upper[k]
    """

    def __init__(self, size: int, sensors: int) -> None:
        self.model = m = pyo.ConcreteModel(name="moving horizon")
        self.shapes = {
            **dict.fromkeys(["defect", "lower", "upper"], (WINDOW, size)),
            **dict.fromkeys(["transition", "root"], (WINDOW, size, size)),
            "residual": (WINDOW, sensors),
            "readout": (WINDOW, sensors, size),
        }
        symbols, xp, entries = {}, BlockAlgebra(m), (range(WINDOW), range(size))
        for name, shape in self.shapes.items():
            xp.add(name, pyo.Param(*map(range, shape), initialize=0.0, mutable=True, within=pyo.Any))
            symbols[name] = objects(m.component(name).values()).reshape(shape)
        m.deviation = pyo.Var(
            *entries, initialize=0.0, bounds={key: (m.lower[key], m.upper[key]) for key in m.lower}
        )
        m.noise = pyo.Var(*entries, initialize=0.0)
        m.error = pyo.Var(range(WINDOW), range(sensors), initialize=0.0)
        m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
        deviation, noise, error = (
            objects(v.values()).reshape(WINDOW, -1) for v in (m.deviation, m.noise, m.error)
        )

        following = symbols["defect"] + xp.sum(symbols["root"] * noise[:, None])
        following[1:] += xp.sum(symbols["transition"][1:] * deviation[:-1, None])
        misfit = symbols["residual"] - xp.sum(symbols["readout"] * deviation[:, None])
        for name, residuals in (("dynamics", deviation - following), ("readings", error - misfit)):
            axes = list(map(range, residuals.shape))
            xp.add(name, pyo.Constraint(*axes, rule={key: residuals[key] == 0 for key in product(*axes)}))
        m.objective = pyo.Objective(expr=pyo.quicksum(v**2 for v in (*noise.flat, *error.flat)))
        self.solver = ParametricSolver(m)

    def solve(self, data: dict[str, np.ndarray]) -> np.ndarray | None:
        """The deviations (samples, size), given each parameter for the samples that there are."""
        count = len(data["defect"])
        for name, shape in self.shapes.items():
            padded = np.full(shape, {"lower": -np.inf, "upper": np.inf}.get(name, 0.0))
            padded[:count] = data[name]
            write_values(list(self.model.component(name).values()), padded)
        if self.solver.solve() != SUCCESS:
            return None
        return read_values(list(self.model.deviation.values())).reshape(WINDOW, -1)[:count]


@dataclass(eq=False)
class MovingHorizonEstimator(Estimator):
    """The filter screens the readings and keeps the covariance. The window then replaces its mean."""

    @cached_property
    def block(self) -> WindowBlock:
        return WindowBlock(self.size, len(self.sensor_variance))

    def refine(
        self, prior: Belief, after: Belief, readings: np.ndarray, values: np.ndarray, jumped: bool
    ) -> Belief:
        if not np.isfinite(after.mean.sum() + after.error_covariance.sum()):
            return after
        # No trajectory of the model spans a jump, so the window starts again from the filter's answer.
        source, used = (after, np.full(len(readings), np.nan)) if jumped else (prior, readings)
        sample = WindowSample(source.mean, source.error_covariance, prior.record, values, used, after.mean)
        window = (*(() if jumped else after.window[1 - WINDOW :]), sample)
        limits = np.stack([self._limits(each.values) for each in window], axis=1)
        natural = np.zeros(limits.shape, dtype=bool)
        natural[..., : after.states] = self.natural_limits(values, after.crossed)[:, None]
        physical = np.where(natural, limits, _NO_LIMITS)
        noise = self.step_noise(after)
        path = self._likeliest(window, physical, noise)
        beyond = np.sign(_NO_LIMITS) * (path - limits)
        # The controller must know of an operating limit that is really broken.
        std = np.sqrt(np.diagonal(after.error_covariance))
        broken = (beyond > BEYOND_DOUBT * std).any(axis=1, keepdims=True)
        limits = np.where(broken, physical, limits)
        if ((beyond > 0) & (limits != physical)).any():
            path = self._likeliest(window, limits, noise)
        mean = path[-1].clip(*limits[:, -1])
        window = tuple(replace(each, estimate=point) for each, point in zip(window, path, strict=True))
        return replace(after, mean=mean, window=window)

    def _limits(self, values: np.ndarray) -> np.ndarray:
        system, limits = self.system, np.tile(_NO_LIMITS[:, 0], self.size)
        limits[:, : len(self.matrix)] = system.bounds(system.states, values[system.input_columns.stop :])
        return limits

    def _likeliest(
        self, window: tuple[WindowSample, ...], limits: np.ndarray, noise: np.ndarray
    ) -> np.ndarray:
        """The trajectory (samples, size); or the last one found, if the model or the solver fails."""
        std = np.sqrt([np.diagonal(sample.covariance).clip(0) for sample in window])
        scales = np.where(std > 0, std, 1.0)
        # Start inside the limits: at zero a rate often has no slope, and would show no way back.
        margin = np.minimum(std / 2, np.ptp(limits, axis=0) / 4)
        path = np.clip([sample.estimate for sample in window], limits[0] + margin, limits[1] - margin)
        for _ in range(_MOST_PASSES):
            data = self._linearized(window, path, scales, noise)
            if not all(np.isfinite(part).all() for part in data.values()):
                break
            # An entry with no variance cannot move, whatever its limits.
            data["lower"], data["upper"] = np.where(std > 0, (limits - path) / scales, _NO_LIMITS)
            if (deviations := self.block.solve(data)) is None:
                break
            path = path + scales * deviations
            if np.abs(deviations).max() < _TOLERANCE:
                break
        return path

    def _linearized(
        self, window: tuple[WindowSample, ...], path: np.ndarray, scales: np.ndarray, noise: np.ndarray
    ) -> dict[str, np.ndarray]:
        """The block's parameters. The first sample's prediction stands for all that came before."""
        means = np.array([sample.mean for sample in window])
        priors = np.array([sample.covariance for sample in window])
        slopes, added = np.zeros(priors.shape), priors.copy()
        if len(window) > 1:
            after, following, _, learned = self.steps(path[:-1], [sample.record for sample in window[1:]])
            free = np.diagonal(priors[1:], axis1=1, axis2=2) > 0
            means[1:] = np.where(free, after, means[1:])
            slopes[1:] = free[..., None] * following * scales[:-1, None]
            added[1:] = (noise + learned) * free[..., None] * free[:, None]
        spread, axes = np.linalg.eigh(np.nan_to_num(added / scales[..., None] / scales[:, None]))
        lines = [self.readout(point, sample.values) for point, sample in zip(path, window, strict=True)]
        predicted, readout = map(np.array, zip(*lines, strict=True))
        errors = np.array([sample.readings for sample in window]) - predicted
        signal = ((readout @ priors) * readout).sum(axis=2)
        variance = np.where(self.sensor_variance > 0, self.sensor_variance, _EXACT_SENSOR**2 * signal)
        weights = np.where(np.isnan(errors) | (variance <= 0), 0.0, variance**-0.5)
        return {
            "defect": (means - path) / scales,
            "transition": slopes / scales[..., None],
            "root": (axes * np.sqrt(spread.clip(0))[:, None]) @ axes.mT,
            "residual": weights * np.nan_to_num(errors),
            "readout": weights[..., None] * readout * scales[:, None],
        }
