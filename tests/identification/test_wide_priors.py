"""The search for a fit's valley, on plants whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import solve_ivp

import bhmopt as bo
from bhmopt.filtering.initial import InitialStates
from bhmopt.filtering.timeline import read_timeline
from bhmopt.identification.valley import find_valley
from bhmopt.inference.priors import read_prior


def autonomous(rates, truth, start, times, sensors, seed, noise=0.02):
    """The system, and a log whose noise is a share of each signal."""

    def derivative(_, states):
        return list(rates(*states, **truth).values())

    path = solve_ivp(derivative, times[[0, -1]], list(start.values()), "LSODA", times, rtol=1e-9, atol=1e-12)
    log = pd.DataFrame(path.y.T, columns=list(start))[sensors]
    log += np.random.default_rng(seed).normal(0, noise * log.std(), log.shape)
    system = bo.System(
        rates,
        states=dict.fromkeys(start),
        parameters=dict.fromkeys(truth, 1.0),
        measurements=sensors,
        dt=times[1],
        continuous=True,
    )
    return system, log.assign(time=times)


def valley(system, log, priors, initial):
    """The parameters that the search alone finds."""
    priors = {name: read_prior(name, prior) for name, prior in priors.items()}
    timeline = read_timeline(system, log, time=None, runs=None, learned=list(priors))
    starts = InitialStates.unknown(len(system.states)).updated(system, initial)
    coordinates = find_valley(system, timeline, priors, starts)[0]
    return {name: prior.value(z)[0] for (name, prior), z in zip(priors.items(), coordinates, strict=True)}


def esterification(acid, ester, tar, forward, back, charring):
    made = forward * acid**2 - back * ester
    return {"acid": -made, "ester": made - charring * ester, "tar": charring * ester}


def adoption(users, word, adverts):
    return {"users": (adverts + word * users) * (2e6 - users)}


def circuit(charge, current, stiffness, loss):
    return {"charge": current, "current": -stiffness * charge - loss * current}


WIDE = {
    "slow reactions": (
        esterification,
        {"forward": 2e-7, "back": 4e-5, "charring": 1e-5},
        {"acid": 800, "ester": 0, "tar": 0},
        np.linspace(0, 8e4, 25),
        ["acid", "tar"],
    ),
    "growth": (adoption, {"word": 6e-8, "adverts": 2e-4}, {"users": 0}, np.arange(100.0), ["users"]),
    "ringing": (
        circuit,
        {"stiffness": 3e-4, "loss": 1e-3},
        {"charge": 5, "current": 0},
        np.linspace(0, 3000, 150),
        ["charge"],
    ),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("plant", WIDE)
def test_small_rates_are_found_between_zero_and_one(plant, seed):
    rates, truth, start, times, sensors = WIDE[plant]
    rng = np.random.default_rng(seed)
    truth = {name: value * rng.uniform(0.7, 1.4) for name, value in truth.items()}
    system, log = autonomous(rates, truth, start, times, sensors, seed)
    priors = dict.fromkeys(truth, (0, 1))
    learned = bo.identify(system, log, priors=priors, initial=start, time="time", discrepancy=False)
    assert dict(learned.report().best_fit) == pytest.approx(truth, rel=0.15)


def test_a_hidden_start_is_found_far_from_the_size_of_the_readings():
    def rates(parent, daughter, decay):
        return {"parent": -decay * parent, "daughter": 1e-4 * decay * parent - 0.05 * daughter}

    start = {"parent": 3e5, "daughter": 0}
    system, log = autonomous(rates, {"decay": 0.01}, start, np.linspace(0, 300, 40), ["daughter"], seed=0)
    options = {"priors": {"decay": (0, 1)}, "initial": {"daughter": 0}, "time": "time"}
    learned = bo.identify(system, log, discrepancy=False, **options)
    assert learned.report().best_fit["decay"] == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_an_unstable_plant_under_feedback_is_not_taken_for_a_stable_one(seed):
    rng = np.random.default_rng(seed)
    level, rows = 0.0, []
    for target in rng.normal(size=15).repeat(20):
        reading = level + rng.normal(0, 0.01)
        move = target - 2 * reading
        rows.append((4 - 2 * reading, move))
        level = np.exp(0.15) * level + np.expm1(0.15) / 0.15 * 0.3 * move
    system = bo.System(
        lambda x, u, pole, gain: {"x": pole * x + gain * u},
        states={"x": None},
        inputs={"u": None},
        parameters={"pole": 0, "gain": 1},
        measurements=lambda x: {"volts": 4 - 2 * x},
        dt=1,
        continuous=True,
    )
    priors = {"pole": stats.norm(0, 1), "gain": (0, 10)}
    estimates = valley(system, pd.DataFrame(rows, columns=["volts", "u"]), priors, {"x": 0})
    assert estimates == pytest.approx({"pole": 0.15, "gain": 0.3}, rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_chaotic_map_is_not_taken_for_a_steady_one(seed):
    rng = np.random.default_rng(seed)
    path = [0.3]
    for _ in range(150):
        path.append(3.8 * path[-1] * (1 - path[-1]))
    system = bo.System(lambda x, r: {"x": r * x * (1 - x)}, states={"x": None}, parameters={"r": 1}, dt=1)
    log = pd.DataFrame({"x": path + rng.normal(0, 0.002, len(path))})
    assert valley(system, log, {"r": (0, 4)}, {"x": 0.3})["r"] == pytest.approx(3.8, rel=0.02)


def test_a_long_idle_start_does_not_hide_the_response():
    rng = np.random.default_rng(0)
    power = np.append(np.zeros(600), rng.uniform(0, 1, 100).repeat(4))
    rise = [0.0]
    for held in power[:-1]:
        rise.append(3 * held + (rise[-1] - 3 * held) * np.exp(-0.2))
    system = bo.System(
        lambda rise, power, gain, rate: {"rise": rate * (gain * power - rise)},
        states={"rise": None},
        inputs={"power": None},
        parameters={"gain": 1, "rate": 1},
        dt=100,
        continuous=True,
    )
    log = pd.DataFrame({"power": power, "rise": rise + rng.normal(0, 0.01, len(rise))})
    estimates = valley(system, log, {"gain": (0, 1000), "rate": (0, 1)}, {"rise": 0})
    assert estimates == pytest.approx({"gain": 3, "rate": 0.002}, rel=0.1)


def test_a_parameter_that_the_log_says_nothing_of_keeps_its_median():
    def rates(seen, unseen, fast, idle):
        return {"seen": -fast * seen, "unseen": -idle * unseen}

    start = {"seen": 1, "unseen": 1}
    system, log = autonomous(rates, {"fast": 0.05, "idle": 0.1}, start, np.arange(60.0), ["seen"], seed=0)
    estimates = valley(system, log, {"fast": (0, 1), "idle": (0, 1)}, start)
    assert estimates == pytest.approx({"fast": 0.05, "idle": 0.5}, rel=0.2)
