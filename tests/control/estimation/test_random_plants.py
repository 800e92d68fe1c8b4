"""Linear plants drawn at random, with sensors at their own rates, wild readings and an upset."""

import numpy as np
import pytest

import bhmopt as bo
from bhmopt.control.estimation.estimator import build_estimator

STATES, SENSORS, STEPS, UPSET = 4, 2, 120, 50


def errors_and_bands(seed, units=(1.0, 1.0, 1.0, 1.0), kind="ekf", steps=STEPS, several=False):
    """Both in the plant's own units, from an estimator that works in others."""
    rng, units, names = np.random.default_rng(seed), np.array(units), list("abcd")
    A, B, C = rng.normal(size=(STATES, STATES)), rng.normal(size=STATES), rng.normal(size=(SENSORS, STATES))
    A *= rng.uniform(0.5, 0.98) / np.abs(np.linalg.eigvals(A)).max()
    process, sensor = 10 ** rng.uniform(-2, -1, STATES), 10 ** rng.uniform(-1.5, -0.5, SENSORS)

    def combined(matrix, values):
        return [sum(float(c) * values[n] for c, n in zip(row / units, names, strict=True)) for row in matrix]

    def nominal(u, **x):
        return {n: float(units[i]) * (combined(A, x)[i] + float(B[i]) * u) for i, n in enumerate(names)}

    system = bo.System(
        nominal,
        states=dict.fromkeys(names),
        inputs={"u": (-1, 1)},
        dt=1,
        measurements=lambda **x: dict(zip("yz", combined(C, x), strict=True)),
    )
    estimator = build_estimator(
        system,
        kind=kind,
        sensor_noise=dict(zip("yz", sensor, strict=True)),
        process_noise=dict(zip(names, process * units, strict=True)),
    )
    upset = np.eye(STATES)[rng.integers(STATES)] * process * 10 ** rng.uniform(0, 2.5)
    if several:
        upset = np.abs(upset / process).max() * process * rng.normal(size=STATES)
    x, values, errors, bands = np.zeros(STATES), np.zeros(STATES + 1), [], []
    belief = estimator.start(dict.fromkeys(names, 0.0))
    for k in range(steps):
        readings = (
            C @ x + sensor * rng.normal(size=SENSORS) + 500 * (k in (20, 90)) * rng.normal(size=SENSORS)
        )
        readings[1] = readings[1] if k % 5 == 0 else np.nan
        belief = estimator.update(belief, values[None], readings, values)
        errors.append(belief.state / units - x), bands.append(belief.state_std / units)
        values = np.append(np.zeros(STATES), rng.uniform(-1, 1))
        x = A @ x + B * values[-1] + process * rng.normal(size=STATES) + upset * (k >= UPSET)
    return np.array(errors), np.array(bands)


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("seeds", [(32, 71, 6, 36), pytest.param(range(1000, 1100), marks=pytest.mark.study)])
def test_bands_cover_before_and_after_an_upset(seeds, several):
    """The upset is on one state or on `several`, and two sensors cannot tell all of it."""
    scores = np.abs([np.divide(*errors_and_bands(seed, several=several)) for seed in seeds])
    before, after = (
        (part <= 1.645).mean(axis=(1, 2)) for part in (scores[:, 5:UPSET], scores[:, UPSET + 20 :])
    )
    worst = np.sqrt((scores[:, UPSET + 20 :] ** 2).mean(axis=1)).max(axis=1)
    print(f"before {before.mean():.3f}, after {after.mean():.3f}", np.sort(after)[:8], np.sort(worst)[-8:])
    assert 0.87 < before.mean() < 0.93
    assert before.min() > 0.7
    assert after.mean() > 0.8
    assert np.quantile(after, 0.1) > 0.5
    assert np.quantile(worst, 0.95) < 4


@pytest.mark.parametrize(("kind", "steps", "tolerance"), [("ekf", 80, 1e-9), ("mhe", 6, 1e-5)])
def test_the_units_of_the_states_change_nothing(kind, steps, tolerance):
    errors, bands = errors_and_bands(1, kind=kind, steps=steps)
    rescaled = errors_and_bands(1, (1e-6, 1.0, 1e3, 1e8), kind, steps)
    assert rescaled[0] == pytest.approx(errors, abs=tolerance)
    assert rescaled[1] == pytest.approx(bands, rel=1e-5)
