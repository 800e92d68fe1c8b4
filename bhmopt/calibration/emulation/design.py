"""Where to run the simulator: all over its ranges, then where runs most reduce the error that matters."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from bhmopt.calibration.emulation.fit import LEAST_WARP, fit_output
from bhmopt.deadline import check_time
from bhmopt.physics.emulator import Emulator
from bhmopt.physics.emulator_process import warped
from bhmopt.physics.ranges import InputRanges

# The error is judged at this many pairs of a setting and a draw, and as many more are candidates for runs.
_TARGETS = 500
_HYPERCUBES = 30  # to choose from; more gain little
_WIDENING = 1.7  # of the candidates about the posterior's centre, since runs at the rim pin down a slope best


def joined(first: InputRanges, second: InputRanges) -> InputRanges:
    return InputRanges(
        first.names + second.names, np.r_[first.lower, second.lower], np.r_[first.upper, second.upper]
    )


def usual_warps(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """An even scale for a range of up to a decade, and nearly a logarithmic one for many."""
    return np.log(np.where(lower > 0, upper / np.where(lower > 0, 10 * lower, 1), 1)).clip(LEAST_WARP, 20)


def spread_over(ranges: InputRanges, count: int, rng: np.random.Generator) -> np.ndarray:
    """A Latin hypercube whose nearest points are far apart. A lattice can hide an error from every run."""
    levels = np.tile(np.linspace(0, 1, count)[:, None], (_HYPERCUBES, 1, len(ranges.names)))
    cube = max(rng.permuted(levels, axis=1), key=lambda own: KDTree(own).query(own, 2)[0][:, 1].min())
    warps = usual_warps(ranges.lower, ranges.upper)
    shares = np.expm1(warps * (0.5 + cube * (count - 1)) / count) / np.expm1(warps)
    return ranges.lower + shares * (ranges.upper - ranges.lower)


def fitted_emulator(
    inputs: InputRanges,
    parameters: InputRanges,
    outputs: tuple[str, ...],
    points: np.ndarray,
    results: np.ndarray,
    failure: str,
) -> Emulator:
    focus = spread_over(parameters, 32, np.random.default_rng(0))
    names = tuple(name or "y" for name in outputs)
    return refitted(Emulator(inputs, parameters, names, outputs, points, results, (), focus, failure), None)


def refitted(box: Emulator, theta: np.ndarray | None) -> Emulator:
    """`box` fitted to all its runs, so as to be best at the draws `theta`."""
    ranges = joined(box.input_ranges, box.parameter_ranges)
    shares, warps = ranges.scaled(box.points), usual_warps(ranges.lower, ranges.upper)
    focus, processes = None if theta is None else box.parameter_ranges.scaled(theta), []
    for j, results in enumerate(box.results.T):
        check_time()
        earlier = box.processes[j] if box.processes else None
        processes.append(fit_output(shares, results, len(box.inputs), warps, focus, earlier))
    box = replace(box, processes=tuple(processes))
    return box if theta is None else box.focused(theta)


def next_runs(
    box: Emulator,
    x: np.ndarray,
    theta: np.ndarray,
    tolerances: Mapping[str, np.ndarray],
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Up to `count` runs, each the one that most lowers the variance at the rows `x` and draws `theta`.

    `tolerances` holds, for each output, the error that can be neglected at each row.
    """
    ranges, rows = (
        joined(box.input_ranges, box.parameter_ranges),
        np.resize(rng.permutation(len(x)), _TARGETS),
    )
    near, wide = (theta[rng.integers(len(theta), size=_TARGETS)] for _ in range(2))
    wide = wide + (_WIDENING - 1) * (wide - np.median(theta, axis=0))
    points = np.column_stack([np.tile(x[rows], (2, 1)), np.vstack([near, wide])]).clip(
        ranges.lower, ranges.upper
    )
    shares, covariances, weights, nuggets = ranges.scaled(points), [], [], []
    for name, tolerance in tolerances.items():
        process = box.processes[box.outputs.index(name)]
        sizes = np.ones(1)
        if process.logarithmic:
            sizes = np.diag(process.values(*np.split(shares[:_TARGETS], [len(box.inputs)], axis=1)))
        covariances.append(process.covariance(shares))
        weights.append((sizes / tolerance[rows]) ** 2)
        nuggets.append(process.variance * process.nugget)
    # A run is likely to fail if the nearest one so far did.
    warps = usual_warps(ranges.lower, ranges.upper)
    nearest = cdist(warped(shares, warps), warped(ranges.scaled(box.points), warps)).argmin(axis=1)
    allowed, chosen = np.isfinite(box.results).any(axis=1)[nearest], list[int]()
    while len(chosen) < count and allowed.any():
        gains = sum(
            weight @ own[:_TARGETS] ** 2 / (np.diag(own).clip(0) + nugget + 1e-300)
            for own, weight, nugget in zip(covariances, weights, nuggets, strict=True)
        )
        best = int(np.where(allowed, gains, -1).argmax())
        for own, nugget in zip(covariances, nuggets, strict=True):
            own -= np.outer(own[best], own[best] / (max(own[best, best], 0) + nugget + 1e-300))
        allowed &= (points != points[best]).any(axis=1)
        chosen.append(best)
    return points[chosen]
