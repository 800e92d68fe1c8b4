"""Calibrating an emulator: quick calibrations show where the posterior lies, and runs are added there."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.integrate import cumulative_trapezoid

from bhmopt.calibration.emulation.design import next_runs, refitted, spread_over
from bhmopt.calibration.emulation.fit import MOST_RUNS
from bhmopt.calibration.emulation.simulator import first_failure, results_table
from bhmopt.calibration.hybrid import HybridModel
from bhmopt.deadline import seconds_left, time_limited
from bhmopt.display import at_most
from bhmopt.errors import ModelError
from bhmopt.inference.priors import Prior, read_prior
from bhmopt.physics.base import GlassBox
from bhmopt.physics.emulator import Emulator

# An error of this many noise standard deviations, in its worst pattern over the rows, moves the posterior by
# at most as many of its own. One of a tenth of a prediction's widens an interval by half a per cent.
_ON_DATA, _ELSEWHERE = 0.03, 0.1
_JUDGED_ROWS, _PROBES = 150, 50
# The budget is spent in this many rounds, since each narrows the posterior that the next aims at.
_ROUNDS = 6
# With no new runs, the error is averaged over the ranges, then over a wide posterior, and then it settles.
_SETTLING_ROUNDS = 3
_RESERVE = 4  # times a round's own work, kept back from a time limit for the last fit and calibration
_NOTABLE = 0.25  # share of a prediction's variance at which the report names the emulator


def refined(
    box: GlassBox, pilot: Callable[[GlassBox], HybridModel], x: pd.DataFrame, rng: np.random.Generator
) -> GlassBox:
    """`box` with more runs, if it can make them, and with the error that it has where the posterior lies.

    `pilot` calibrates an emulator roughly, on data whose inputs are `x`.
    """
    if not isinstance(box, Emulator):
        return box
    simulator = box.simulator
    parameters = list(box.parameters)
    budget = 0 if simulator is None else min(simulator.budget, MOST_RUNS - len(box.points))
    batch, points = math.ceil(budget / _ROUNDS), _judged_points(box, x, rng)
    settings, idle = points[:, [x.columns.get_loc(name) for name in box.inputs]], 0
    for _ in at_most(range(_ROUNDS + _SETTLING_ROUNDS), "Refining the emulator"):
        start = time.monotonic()
        hybrid = pilot(box)
        theta = hybrid.draws[parameters].to_numpy()
        used, box, tolerances = box, box.focused(theta), _tolerances(hybrid, points, len(x))
        if all(_is_negligible(emulator, settings, tolerances) for emulator in (box, used)):
            break
        done, spare = {}, seconds_left() - _RESERVE * (time.monotonic() - start)
        if budget > 0 and spare > 0:
            chosen = next_runs(box, settings, theta, tolerances, min(batch, budget), rng)
            with time_limited(None if math.isinf(spare) else spare, ""):
                done, budget = simulator.run(chosen), budget - len(chosen)
        if done:
            outcomes = list(done.values())
            box = replace(
                box,
                points=np.vstack([box.points, list(done)]),
                results=np.vstack([box.results, results_table(outcomes, box.returned)]),
                failure=box.failure or first_failure(outcomes, box.returned),
            )
            box, idle = refitted(box, theta), _SETTLING_ROUNDS
        elif (idle := idle + 1) >= _SETTLING_ROUNDS or spare <= 0:
            break
    return box


def _judged_points(box: Emulator, x: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
    """Rows of the data, then `_PROBES` from all over the emulator's ranges, where decisions may go."""
    probes = x.iloc[np.arange(_PROBES) % len(x)].copy()
    probes[list(box.inputs)] = spread_over(box.input_ranges, _PROBES, rng)
    return np.vstack([x.to_numpy()[rng.permutation(len(x))[:_JUDGED_ROWS]], probes.to_numpy()])


def _tolerances(hybrid: HybridModel, points: np.ndarray, rows: int) -> dict[str, np.ndarray]:
    """For each output, the error at each point that is negligible if all points share it."""
    moments = hybrid.moments(points)
    noise, model = (np.einsum("pii->ip", part) for part in (moments.noise, moments.model_covariance))
    variances = np.hstack([_ON_DATA**2 * noise[:, :-_PROBES] / rows, _ELSEWHERE**2 * model[:, -_PROBES:]])
    return dict(zip(hybrid.outputs, np.sqrt(np.fmax(variances, 1e-200)), strict=True))


def _is_negligible(box: Emulator, settings: np.ndarray, tolerances: dict[str, np.ndarray]) -> bool:
    for name, tolerance in tolerances.items():
        scaled = box.error_covariance(settings, name) / np.outer(tolerance, tolerance)
        on_data = scaled[:-_PROBES, :-_PROBES]
        if not (np.diag(scaled)[-_PROBES:].mean() < 1 and np.linalg.norm(on_data) < len(on_data)):
            return False
    return True


def within_ranges(box: GlassBox, priors: Sequence[Prior]) -> list[Prior]:
    """The priors, cut off where the emulator ends."""
    ranges = box.parameter_limits()
    if ranges is None:
        return list(priors)
    cut = []
    for name, prior, lower, upper in zip(ranges.names, priors, ranges.lower, ranges.upper, strict=True):
        low, high = max(prior.low, float(lower)), min(prior.high, float(upper))
        if not low < high:
            raise ModelError(
                f"The prior of {name!r} lies outside [{lower:.6g}, {upper:.6g}], the range over which the "
                "simulator was emulated. Change one of them."
            )
        if (low, high) != (prior.low, prior.high):
            prior = read_prior(name, (low, high) if prior.log_pdf is None else _Truncated(prior, low, high))
        cut.append(prior)
    return cut


@dataclass(frozen=True)
class _Truncated:
    """A prior between two bounds, with as much of a SciPy distribution's interface as `read_prior` uses."""

    prior: Prior
    low: float
    high: float

    def support(self) -> tuple[float, float]:
        return self.low, self.high

    def logpdf(self, value: np.ndarray) -> np.ndarray:
        return self.prior.log_pdf(value)  # type: ignore[misc]

    def ppf(self, levels: np.ndarray) -> np.ndarray:
        own = self.prior.value(self.prior.quantiles)[0]
        grid = np.union1d(
            np.linspace(self.low, self.high, 1001)[1:-1], own[(self.low < own) & (own < self.high)]
        )
        density = self.logpdf(grid)
        below = cumulative_trapezoid(np.exp(density - density.max()), grid, initial=0)
        return np.interp(levels * below[-1], below, grid)


def emulator_findings(hybrid: HybridModel, x: pd.DataFrame, priors: Sequence[Prior]) -> tuple[str, ...]:
    """What the user should do about the emulator. `priors` are as given, before `within_ranges`."""
    box, found = hybrid.glass_box, []
    if not isinstance(box, Emulator):
        return ()
    if np.isnan(box.results).any():
        found.append(f"{box.summary()} It is least sure where they did, and does not rule those points out.")
    ranges = box.parameter_ranges
    for name, prior, lower, upper in zip(ranges.names, priors, ranges.lower, ranges.upper, strict=True):
        draws = hybrid.draws[name]
        low, high = draws.quantile([0.01, 0.99]) + draws.std() * np.array([-0.3, 0.3])
        if max(low, prior.low) < lower or min(high, prior.high) > upper:
            found.append(
                f"The posterior of {name!r} is cut off by [{lower:.6g}, {upper:.6g}], the range over which "
                "the simulator was emulated. Widen that range, or narrow the prior."
            )
    rows = x.iloc[:: -(-len(x) // _PROBES)]
    variances = np.einsum("pii->ip", hybrid.moments(rows.to_numpy()).model_covariance)
    for name, variance in zip(hybrid.outputs, variances, strict=True):
        own = np.diag(box.error_covariance(rows[list(box.inputs)].to_numpy(), name))
        if own.mean() > _NOTABLE * variance.mean():
            advice = "Add runs near the posterior draws" if box.simulator is None else "Raise max_runs"
            found.append(
                f"The emulator's own error in {name!r}, about {np.sqrt(own.mean()):.2g}, makes the intervals "
                f"wider than the simulator's would be. {advice}."
            )
    return tuple(found)
