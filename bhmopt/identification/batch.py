"""A run of a hybrid system as a predictor, from its input profile to its path."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import numpy as np
import pyomo.environ as pyo

from bhmopt.dynamics.collocation import radau_residuals
from bhmopt.dynamics.delays import interpolated
from bhmopt.dynamics.model import columns_of
from bhmopt.dynamics.system import System
from bhmopt.errors import FitError
from bhmopt.expressions import NUMBERS, Algebra, objects
from bhmopt.expressions.algebra import assign
from bhmopt.filtering.equations import Coefficients, HybridEquations, RateErrors, Uncertainty
from bhmopt.identification.running import error_names, with_added_errors
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.gaussians import Gaussians
from bhmopt.predictors.signature import Signature
from bhmopt.storage import stored

#: Each direction of uncertainty is followed by a path this many standard deviations from the mean path.
_NUDGE = 1e-2
#: Directions are added until, at nine outputs in ten, they leave out less than this share of the variance.
_LEFT_OUT, _MOST_DIRECTIONS = 0.04, 40
#: They are chosen on this many input profiles, among this many of the posterior's and of each disturbance's.
_PROFILES, _POSTERIOR_CANDIDATES, _DISTURBANCE_CANDIDATES = 20, 150, 30
#: A share of each variance is kept independent, since joint probabilities need a covariance of full rank.
_INDEPENDENT = 1e-3


@stored("Paths", "parameters weights start errors")
@dataclass(frozen=True, eq=False)
class Paths:
    """What differs between the mean path, which comes first, and its neighbours."""

    #: (paths, parameters), (paths, weights), (paths, states) and (paths, steps + 1, errors).
    parameters: np.ndarray
    weights: np.ndarray
    start: np.ndarray
    errors: np.ndarray

    def combined(self, directions: np.ndarray) -> Self:
        """The neighbours along combinations (neighbours, directions) of these."""

        def combine(part: np.ndarray) -> np.ndarray:
            return np.concatenate([part[:1], part[:1] + np.tensordot(directions.T, part[1:] - part[0], 1)])

        return type(self)(*map(combine, (self.parameters, self.weights, self.start, self.errors)))


@stored("Batch", "signature system errors paths start_inputs spread wanted gains noise")
@dataclass(frozen=True, repr=False, eq=False)
class Batch(Predictor):
    """One Gaussian over a run's path, linearised about its mean. `HybridSystem.batch` makes one."""

    signature: Signature
    #: The physics, with a parameter for the error in each rate.
    system: System
    errors: RateErrors
    paths: Paths
    #: For each state, the input that is its start, or "".
    start_inputs: tuple[str, ...]
    spread: np.ndarray
    #: The name and the step of each output.
    wanted: tuple[tuple[str, int], ...]
    #: Factors on the outputs' standard deviations, for the directions that are left out.
    gains: np.ndarray
    noise: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        return np.ones(1)

    @property
    def needs_solve(self) -> bool:
        return True

    def chunks(self, points: int) -> Iterator[slice]:
        size = max(1, 2000 // len(self.paths.start))
        return (slice(start, start + size) for start in range(0, points, size))

    def gaussians(self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS) -> Gaussians:
        advance = _Collocation(self, x, xp) if xp.symbolic else _Integration(self.system)
        outputs = self.simulate(x, advance, xp)
        mean = xp.named("path", outputs[:, 0])
        slopes = xp.named("path_slopes", (outputs[:, 1:] - mean[:, None]) * (self.gains / _NUDGE))
        shrunk = 1 - _INDEPENDENT * (1 - np.eye(len(self.gains)))
        covariance = xp.matmul(slopes.mT, slopes) * shrunk
        return Gaussians(mean[None], covariance[None], np.diag(self.noise)[None, None])

    def simulate(self, x: np.ndarray, advance: Any, xp: Algebra = NUMBERS) -> np.ndarray:
        """The outputs (points, paths, outputs). `advance` takes values (points, paths, names) a step on."""
        system, paths = self.system, self.paths
        given, steps = columns_of(x[:, None], self.inputs), paths.errors.shape[1] - 1
        values = np.empty((len(x), len(paths.start), len(system.names)), dtype=x.dtype)
        values[..., : len(system.states)] = paths.start
        values[..., system.input_columns.stop :] = paths.parameters
        for i, name in enumerate(self.start_inputs):
            values[..., i] += given[name] if name else 0

        def earlier(name: str, step: int) -> np.ndarray:
            """The step, in each path, whose value of an input, a path or a measurement counts at `step`."""
            lag = system.delays.get(name, 0)
            if isinstance(lag, str):
                return step - paths.parameters[:, list(system.parameters).index(lag)].clip(0)
            return np.array(step - lag)

        def act(step: int) -> None:
            for name, (source, _) in system.arrivals.items():
                profile = [given[f"{source}[{k}]"] for k in range(step + 1)]
                values[..., system.names.index(name)] = interpolated(profile.__getitem__, earlier(name, step))

        visited: list[np.ndarray] = []

        @cache
        def readings(step: int) -> dict[str, np.ndarray]:
            return system.evaluate(system.measurement_formula, self._held(visited[step], step, xp), xp)

        def output(name: str, step: int) -> np.ndarray:
            if name in system.states:
                return visited[step][..., system.names.index(name)]
            return interpolated(lambda sample: readings(sample)[name], earlier(name, step))

        act(0)
        for step in range(steps):
            visited.append(values.copy())
            act(step)
            values[..., : len(system.states)] = advance(self._held(values, step, xp))
        visited.append(values)
        return np.stack([output(*key) for key in self.wanted], axis=-1)

    def _held(self, values: np.ndarray, step: int, xp: Algebra) -> np.ndarray:
        """`values` with the errors in the parameters that they belong to."""
        errors, held = self.paths.errors[:, step], values.copy()
        if len(self.paths.weights[0]):
            features = xp.named("features", self.system.stacked(self.errors.features, values, xp))
            repeatable = xp.matmul(self.errors.matrix(self.paths.weights), features[..., None])[..., 0]
            errors = xp.named("errors", errors + repeatable)
        for i, name in enumerate(error_names(self.system, self.errors)):
            column = self.system.names.index(name)
            own = held[..., column]
            held[..., column] = (
                own * xp.exp(errors[..., i]) if self.errors.relative[i] else own + errors[..., i]
            )
        return xp.named("held", held)


class _Integration:
    """Steps on numbers, which it remembers."""

    def __init__(self, system: System) -> None:
        self.system = system
        self.values: list[np.ndarray] = []

    def __call__(self, values: np.ndarray) -> np.ndarray:
        self.values.append(values.reshape(-1, values.shape[-1]))
        return self.system.advance(self.values[-1]).reshape(*values.shape[:-1], -1)


class _Collocation:
    """Steps in a block. A neighbour's variables are its slopes, so that the equations are well scaled."""

    def __init__(self, batch: Batch, x: np.ndarray, xp: Algebra) -> None:
        self.batch, self.x, self.xp = batch, x, xp
        self.variables: list[np.ndarray] = []
        xp.initializers.append(_Start(batch, x, self.variables))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        system, xp, spread = self.batch.system, self.xp, self.batch.spread
        inside = (system.elements, system.collocation_points) if system.continuous else (1, 1)
        shape = (*values.shape[:2], *inside, len(spread))
        variables = xp.add("states", pyo.Var(range(np.prod(shape)), initialize=0.0))
        scaled = objects(variables.values()).reshape(shape)
        self.variables.append(scaled)
        inner = scaled * spread
        inner[:, 1:] = xp.named("neighbours", inner[:, :1] + _NUDGE * inner[:, 1:])

        rates = partial(system.stacked, system.formula, xp=xp)
        if system.continuous:
            residuals = radau_residuals(rates, values, inner, system.dt, xp)
        else:
            residuals = inner - rates(values[:, :, None, None])
        residuals = residuals * (1 / spread)
        residuals[:, :1] = xp.named("residuals", residuals[:, :1])
        residuals[:, 1:] = (residuals[:, 1:] - residuals[:, :1]) * (1 / _NUDGE)
        equations = {position: residual == 0 for position, residual in enumerate(residuals.flat)}
        xp.add("balances", pyo.Constraint(range(len(equations)), rule=equations))
        return inner[:, :, -1, -1]


@dataclass(frozen=True, eq=False)
class _Start:
    """Sets a block's states to the simulation at the present inputs."""

    batch: Batch
    x: np.ndarray
    variables: list[np.ndarray]

    def __call__(self) -> None:
        x = np.reshape([pyo.value(each, exception=False) for each in self.x.flat], self.x.shape).astype(float)
        middle = np.mean([self.batch.signature.data_bounds[name] for name in self.batch.inputs], axis=1)
        system, steps = self.batch.system, _Integration(self.batch.system)
        self.batch.simulate(np.where(np.isnan(x), middle, x), steps)
        for variables, values in zip(self.variables, steps.values, strict=True):
            inner = (system.inner_states if system.continuous else system.advance)(values)
            scaled = inner.reshape(variables.shape) / self.batch.spread
            scaled[:, 1:] = (scaled[:, 1:] - scaled[:, :1]) / _NUDGE
            assign(variables[np.isfinite(scaled)], scaled[np.isfinite(scaled)])


def build_batch(
    equations: HybridEquations,
    coefficients: Coefficients,
    uncertainty: Uncertainty,
    input_ranges: np.ndarray,
    wanted: Sequence[tuple[str, int]],
    steps: int,
) -> Batch:
    physics, initial = equations.physics, coefficients.initial
    factor = np.hstack([part[:, :_POSTERIOR_CANDIDATES] for part in (uncertainty.seen, uncertainty.unseen)])
    system = with_added_errors(physics, equations.errors)
    paths = _every_path(system, equations, coefficients, factor, steps)
    bounds = {
        f"{name}[{k}]": tuple(own)
        for name, own in zip(physics.inputs, input_ranges.tolist(), strict=True)
        for k in range(steps)
    }
    start_inputs = [""] * len(physics.states)
    for i in initial.of_kind("column"):
        if (name := initial.sources[i]) in physics.parameters:
            paths.start[:, i] += physics.parameters[name] - initial.mean[i]
        else:
            centre, start_inputs[i] = float(initial.mean[i]), name
            bounds[name] = centre - float(coefficients.spread[i]), centre + float(coefficients.spread[i])
            paths.start[:, i] -= centre
    sensors = dict(zip(physics.measurements, coefficients.sensor_sd**2, strict=True))
    noise = np.array([0.0 if name in physics.states else sensors[name] for name, _ in wanted])
    signature = Signature(tuple(bounds), tuple(f"{name}[{step}]" for name, step in wanted), bounds)
    parts = (tuple(start_inputs), coefficients.spread, tuple(wanted), np.ones(len(wanted)), noise)
    return _reduced(Batch(signature, system, equations.errors, paths, *parts), steps)


def _every_path(
    system: System, equations: HybridEquations, found: Coefficients, factor: np.ndarray, steps: int
) -> Paths:
    """A neighbour along each source of uncertainty: the posterior, starts, offsets and disturbances."""
    count = len(equations.learned)
    learned = [list(system.parameters).index(name) for name in equations.learned]
    n, errors = len(system.states), len(equations.errors.targets)
    lasting = [np.zeros((0, steps + 1, errors))]
    for i, time in enumerate(found.disturbance_time):
        lags = np.arange(steps + 1) * system.dt
        variances, shapes = np.linalg.eigh(np.exp(-np.abs(lags - lags[:, None]) / time))
        shapes = (shapes * np.sqrt(np.maximum(variances, 0))).T[-_DISTURBANCE_CANDIDATES:]
        shapes = np.vstack([found.disturbance_sd[i] * shapes, np.full(steps + 1, found.offset_sd[i])])
        lasting.append(shapes[..., None] * (np.arange(errors) == i))
    posterior, own = factor.T, np.concatenate(lasting)
    size, first = 1 + len(posterior) + n + len(own), slice(1, 1 + len(posterior))
    paths = Paths(
        np.tile(system.defaults, (size, 1)),
        np.tile(found.weights, (size, 1)),
        np.tile(found.initial.mean, (size, 1)),
        np.zeros((size, steps + 1, errors)),
    )
    paths.parameters[:, learned] = found.parameters
    paths.parameters[first, learned] += _NUDGE * posterior[:, :count]
    paths.weights[first] += _NUDGE * posterior[:, count:-n]
    paths.start[1 : first.stop + n] += _NUDGE * np.vstack([posterior[:, -n:], np.diag(found.initial.sd)])
    paths.errors[first.stop + n :] = _NUDGE * own
    return paths


@np.errstate(all="ignore")
def _reduced(batch: Batch, steps: int) -> Batch:
    """The same with accurate elements, and with only the directions that matter to its outputs."""
    low, high = np.reshape(list(batch.signature.data_bounds.values()), (-1, 2)).T
    rng, position = np.random.default_rng(0), np.arange(len(low))
    # From one to five levels of each input, as steps of equal length.
    levels = np.array(
        [rng.uniform(size=5 * len(low))[position * (1 + k % 5) // steps] for k in range(_PROFILES)]
    )
    levels[:3] = [[0.05], [0.5], [0.95]]
    x, mean = low + (high - low) * levels, _Integration(batch.system)
    replace(batch, paths=batch.paths.combined(np.zeros((len(batch.paths.start) - 1, 0)))).simulate(x, mean)
    visited = np.vstack(mean.values)
    batch = replace(
        batch, system=batch.system.refined(visited[np.isfinite(visited).all(axis=1)], batch.spread)
    )

    outputs = batch.simulate(x, _Integration(batch.system))
    slopes = np.swapaxes(outputs[:, 1:] - outputs[:, :1], 1, 2)
    slopes = slopes[np.isfinite(slopes).all(axis=(1, 2))]
    if not len(slopes):
        raise FitError(
            "The model has no finite path within the inputs' limits. Check initial=, or take fewer steps."
        )
    slopes = np.nan_to_num(slopes / np.linalg.norm(slopes, axis=2, keepdims=True))
    directions = np.linalg.svd(np.vstack(slopes), full_matrices=False).Vh[:_MOST_DIRECTIONS].T
    kept = np.cumsum((slopes @ directions) ** 2, axis=2) + ~slopes.any(axis=2, keepdims=True)
    rank = min(np.sum(np.quantile(kept, 0.1, axis=(0, 1)) < 1 - _LEFT_OUT) + 1, directions.shape[1])
    gains = np.minimum(kept[..., rank - 1].mean(axis=0), 1) ** -0.5
    return replace(batch, paths=batch.paths.combined(directions[:, :rank]), gains=gains)
