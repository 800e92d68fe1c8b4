"""Seven plants for `closed_loop`, each with true equations, a wrong model and a job to do.

The true equations are textbook ones. The limits, costs, noise, upsets and the models' errors are made up.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import pyomo.environ as pyo


@dataclass(frozen=True, eq=False, kw_only=True)
class Plant:
    """Functions take values by name. `truth` may also take `upset`, and `model` the guessed parameters."""

    truth: Callable
    model: Callable
    dt: float
    #: Runge–Kutta steps in `dt`, or 0 if the equations give the next state.
    substeps: int
    start: dict
    #: (lowest, highest, at the start), and the dead time of each path (input, state).
    inputs: dict
    delays: dict = field(default_factory=dict)
    #: (guess, lowest, highest).
    guesses: dict
    #: Each sensor's standard deviation, and what the sensors read if that is not their own states.
    noise: dict
    readings: Callable | None = None
    #: The upset's standard deviation and its correlation over a step, and a part that follows the clock.
    upset: tuple
    routine: Callable = lambda step: 0.0
    #: Set points, prices and weather at a step. Those that act on the plant are `logged`.
    forecast: Callable = lambda step: {}
    logged: tuple = ()
    cost: Callable
    move_penalty: float
    #: (lowest, highest) by state, and a function that gives quantities that must not exceed zero.
    limits: dict = field(default_factory=dict)
    excesses: Callable | None = None
    horizon: int
    steps: int
    #: The step tests: each input's range, the mean number of steps between its moves, and (runs, rows).
    test_ranges: dict
    test_hold: int
    test_size: tuple = (2, 200)
    #: For the peers: the usual size of a step's error in each state that gets a bias, and the states' floor.
    biases: dict
    floor: float = -math.inf


def reactor_balances(c, T, Tc, rate, cooling, feed):
    return {"c": 1 - c - rate * c, "T": feed - T + 209.2 * rate * c + cooling * (Tc - T)}


def reactor(c, T, Tc, upset, exp):
    return reactor_balances(c, T, Tc, 7.2e10 * exp(-8750 / T), 2.092, 350 + upset)


def reactor_model(c, T, Tc, k, ua, exp=pyo.exp):
    return reactor_balances(c, T, Tc, k * exp(7000 / 325 - 7000 / T), ua, 350)


# The most conversion short of ignition. The model's activation energy is too low.
REACTOR = Plant(
    truth=reactor,
    model=reactor_model,
    dt=0.2,
    substeps=2,
    start={"c": 0.877, "T": 324.5},
    inputs={"Tc": (290, 310, 300)},
    guesses={"k": (0.12, 0.05, 0.3), "ua": (2.3, 1, 4)},
    noise={"c": 0.003, "T": 0.2},
    upset=(0.8, 0.95),
    cost=lambda c: 100 * c,
    move_penalty=20,
    limits={"T": (None, 332)},
    horizon=12,
    steps=80,
    test_ranges={"Tc": (296, 302.5)},
    test_hold=10,
    biases={"c": 0.002, "T": 0.2},
)


def tank_balances(levels, first_pump, second_pump, split, third_hole):
    holes = 0.0035, 0.003, third_hole, 0.0025
    out = [hole * 19.62**0.5 * (level**2 + 1e-8) ** 0.25 for hole, level in zip(holes, levels, strict=True)]
    return {
        "h1": split * first_pump + out[2] - out[0],
        "h2": split * second_pump + out[3] - out[1],
        "h3": (1 - split) * second_pump - out[2],
        "h4": (1 - split) * first_pump - out[3],
    }


def tanks(h1, h2, h3, h4, v1, v2, upset):
    first, second = (voltage * (1.15 - 0.02 * voltage) for voltage in (v1, v2))
    return tank_balances((h1, h2, h3, h4), 8.5e-4 * first, 9.5e-4 * second * (1 + upset), 0.2, 0.002)


def tanks_model(h1, h2, h3, h4, v1, v2, k1, k2, split, a3):
    return tank_balances((h1, h2, h3, h4), k1 * v1, k2 * v2, split, a3)


def tank_goals(step):
    first, second = (0.14, 0.2) if step < 10 else (0.26, 0.26) if step < 55 else (0.17, 0.24)
    return {"r1": first, "r2": second}


# Johansson's four tanks, with an inverse response. The model does not know that the pumps droop.
TANKS = Plant(
    truth=tanks,
    model=tanks_model,
    dt=25,
    substeps=1,
    start={"h1": 0.141, "h2": 0.2, "h3": 0.26, "h4": 0.19},
    inputs={"v1": (1, 12, 7), "v2": (1, 12, 5.8)},
    guesses={
        "k1": (1e-3, 5e-4, 1.5e-3),
        "k2": (8e-4, 5e-4, 1.5e-3),
        "split": (0.3, 0.05, 0.5),
        "a3": (0.0023, 0.001, 0.004),
    },
    noise=dict.fromkeys(["h1", "h2", "h3", "h4"], 0.003),
    upset=(0.02, 0.95),
    forecast=tank_goals,
    cost=lambda h1, h2, r1, r2: 1e3 * ((h1 - r1) ** 2 + (h2 - r2) ** 2),
    move_penalty=2,
    limits=dict.fromkeys(["h3", "h4"], (None, 0.45)),
    horizon=15,
    steps=90,
    test_ranges={"v1": (4, 10), "v2": (4, 9)},
    test_hold=12,
    biases=dict.fromkeys(["h1", "h2", "h3", "h4"], 0.002),
)


def stage_balances(values, feed, kla, isotherm):
    values, rates = values | {"X0": feed, "Y6": 0.05}, {}
    for stage in range(1, 6):
        liquid, solvent = values[f"X{stage}"], values[f"Y{stage}"]
        transfer = kla * (liquid - isotherm(solvent))
        rates[f"X{stage}"] = values["L"] * (values[f"X{stage - 1}"] - liquid) / 5 - transfer
        rates[f"Y{stage}"] = values["G"] * (values[f"Y{stage + 1}"] - solvent) / 5 + transfer
    return rates


_PROFILE = (0.31, 0.3385), (0.15, 0.1935), (0.0694, 0.1135), (0.0319, 0.0732), (0.0154, 0.0545)

# Five stages and two sensors: the most throughput for the least solvent. The model's isotherm is straight.
EXTRACTOR = Plant(
    truth=lambda **values: stage_balances(values, 0.6 + values["upset"], 5, lambda y: y**2),
    model=lambda **values: stage_balances(values, 0.6, values["kla"], lambda y: values["slope"] * y),
    dt=0.1,
    substeps=1,
    start={f"{phase}{k + 1}": pair[j] for k, pair in enumerate(_PROFILE) for j, phase in enumerate("XY")},
    inputs={"L": (10, 50, 20), "G": (15, 60, 40)},
    guesses={"kla": (6.5, 2, 12), "slope": (0.35, 0.05, 1)},
    noise={"X5": 0.001, "Y1": 0.004},
    upset=(0.015, 0.95),
    cost=lambda L, G: (0.25 * G - L) / 10,
    move_penalty=10,
    limits={"X5": (None, 0.05)},
    horizon=12,
    steps=60,
    test_ranges={"L": (15, 38), "G": (25, 55)},
    test_hold=12,
    biases={"X5": 0.0005, "Y1": 0.003},
)


def lagged(states, targets, lags):
    return {
        f"x{k + 1}": target + (state - target) * math.exp(-1 / lag)
        for k, (state, target, lag) in enumerate(zip(states, targets, lags, strict=True))
    }


def column(x1, x2, x3, x4, R, S, upset):
    targets = 12.8 * R + 3.8 * upset, -18.9 * S, 6.6 * R, -19.4 * S + 4.9 * upset
    return lagged((x1, x2, x3, x4), targets, (16.7, 21, 10.9, 14.4))


def column_model(x1, x2, x3, x4, R, S, g1, g2, g3, g4):
    return lagged((x1, x2, x3, x4), (g1 * R, g2 * S, g3 * R, g4 * S), (14, 24, 13, 12))


# Wood and Berry's column, with the top's set point on its limit. The model's gains and lags are wrong.
COLUMN = Plant(
    truth=column,
    model=column_model,
    dt=1,
    substeps=0,
    start=dict.fromkeys(["x1", "x2", "x3", "x4"], 0.0),
    inputs=dict.fromkeys("RS", (-0.5, 0.5, 0)),
    delays={("R", "x1"): 1, ("S", "x2"): 3, ("R", "x3"): 7, ("S", "x4"): 3},
    guesses={"g1": (10.5, 5, 20), "g2": (-22, -30, -10), "g3": (8, 2, 12), "g4": (-16, -30, -10)},
    noise={"top": 0.03, "bottom": 0.03},
    readings=lambda x1, x2, x3, x4: {"top": x1 + x2, "bottom": x3 + x4},
    upset=(0.04, 0.95),
    forecast=lambda step: {"goal": float(step >= 5)},
    cost=lambda x1, x2, x3, x4, goal: (x1 + x2 - goal) ** 2 + (x3 + x4) ** 2,
    move_penalty=5,
    excesses=lambda x1, x2, x3, x4: {"top high": x1 + x2 - 1, "bottom high": x3 + x4 - 0.5},
    horizon=20,
    steps=80,
    test_ranges={"R": (-0.15, 0.15), "S": (-0.1, 0.1)},
    test_hold=15,
    biases={"x1": 0.02, "x4": 0.02},
)


def culture_balances(X, N, q, F, growth, synthesis, uptake):
    grown = growth * X * N / (N + 0.3931)
    return {"X": grown, "N": F / 1e3 - uptake * grown, "q": 100 * synthesis * X - 2.81e-4 * q / (N + 0.01689)}


def culture(X, N, q, light, F, upset):
    growth = 0.0572 * (1 + upset) * light / (light + 178.9 + light**2 / 447.1)
    return culture_balances(X, N, q, F, growth, 1.6e-4 * light / (light + 23.51 + light**2 / 800), 0.5045)


def culture_model(X, N, q, light, F, mu, km, use):
    return culture_balances(X, N, q, F, mu * light / (light + 178.9), km * light / (light + 23.51), use)


def harvest_plan(step):
    nitrate, ratio = (0.8, 1.1) if step <= 24 else (8.0, 5.0)
    return {"harvest": float(step == 24), "most": nitrate, "ratio": ratio}


# Algae that make phycocyanin: the most product at the harvest. The model does not know that light inhibits.
FED_BATCH = Plant(
    truth=culture,
    model=culture_model,
    dt=10,
    substeps=4,
    start={"X": 1.0, "N": 0.15, "q": 0.0},
    inputs={"light": (120, 400, 250), "F": (0, 40, 15)},
    guesses={"mu": (0.048, 0.02, 0.09), "km": (1.1e-4, 5e-5, 3e-4), "use": (0.56, 0.3, 0.8)},
    noise={"X": 0.05, "N": 0.008, "q": 0.05},
    upset=(0.03, 0.9),
    forecast=harvest_plan,
    cost=lambda q, harvest: -harvest * q,
    move_penalty=0.3,
    limits={"N": (None, "most")},
    excesses=lambda X, q, ratio: {"toxic": q - ratio * X},
    horizon=25,
    steps=25,
    test_ranges={"light": (130, 390), "F": (8, 30)},
    test_hold=4,
    test_size=(6, 25),
    biases={"X": 0.04, "N": 0.008, "q": 0.04},
    floor=-0.005,
)


def heat_balances(air, wall, outside, to_air, to_wall, leak, link, mass):
    stored = link * (air - wall)
    return {
        "air": (to_air - stored - leak * (air - outside)) / 1.5,
        "wall": (to_wall + stored - 0.08 * (wall - outside)) / mass,
    }


def building(air, wall, P, outside, sun, upset):
    pumped = P * (2.8 + 0.08 * outside - 0.06 * P)
    return heat_balances(air, wall, outside, pumped + sun + upset, 2 * sun, 0.15, 1.2, 15)


def building_model(air, wall, P, outside, sun, cop, leak, link, mass, window):
    return heat_balances(air, wall, outside, cop * P + window * sun, 0, leak, link, mass)


def weather_and_tariff(step):
    hour = step % 24
    daylight = math.sin(math.pi * (hour - 7) / 10) if 7 <= hour <= 17 else 0.0
    return {
        "outside": 3 + 4 * math.sin(math.pi * (hour - 9) / 12) + 3 * math.sin(step / 23),
        "sun": daylight * (0.6 + 0.4 * math.sin(step / 17)),
        "price": 0.15 if hour < 6 else 0.4 if 16 <= hour < 20 else 0.25,
        "comfort": 20.0 if 7 <= hour < 22 else 17.0,
    }


# The least bill for a heat pump. The model has one efficiency, nobody at home, and no sun on the wall.
BUILDING = Plant(
    truth=building,
    model=building_model,
    dt=1,
    substeps=1,
    start={"air": 19.5, "wall": 18.5},
    inputs={"P": (0, 4, 1.2)},
    guesses={
        "cop": (3.3, 1.5, 5),
        "leak": (0.12, 0.03, 0.4),
        "link": (0.9, 0.3, 3),
        "mass": (20, 5, 40),
        "window": (1.5, 0.1, 5),
    },
    noise={"air": 0.08},
    upset=(0.15, 0.8),
    routine=lambda step: 0.4 if 17 <= step % 24 < 23 else 0.0,
    forecast=weather_and_tariff,
    logged=("outside", "sun"),
    cost=lambda P, price: price * P,
    move_penalty=0.05,
    limits={"air": ("comfort", 24)},
    horizon=18,
    steps=72,
    test_ranges={"P": (0, 2.4)},
    test_hold=4,
    test_size=(1, 336),
    biases={"air": 0.08},
)


def ph_model(pH, carbonate, base, acid, buffer, exp=pyo.exp, second_pk=9.9):
    """The balances of charge and carbonate, in mmol/l, with the first solved for the pH's rate."""
    ln10, outflow = math.log(10), acid + buffer + base
    protons, hydroxide = exp(ln10 * (3 - pH)), exp(ln10 * (pH - 11))
    # Carbonic acid and the carbonate ion, each as a multiple of the bicarbonate.
    neutral, double = exp(ln10 * (6.35 - pH)), exp(ln10 * (pH - second_pk))
    total = 1 + neutral + double
    valence = (1 + 2 * double) / total
    capacity = ln10 * (protons + hydroxide + carbonate * (neutral + double + 4 * neutral * double) / total**2)
    acidity = 3 * acid - 30 * buffer - 3.05 * base - outflow * (protons - hydroxide - carbonate * valence)
    gained = 30 * buffer + 0.05 * base - outflow * carbonate
    return {"pH": -(acidity + valence * gained) / (2900 * capacity), "carbonate": gained / 2900}


# Henson and Seborg's tank, whose gain changes tenfold between the set points. The model's buffer is wrong.
NEUTRALISER = Plant(
    truth=lambda pH, carbonate, base, upset, exp: ph_model(
        pH, carbonate, base, 16.6 + upset, 0.55, exp, 10.25
    ),
    model=ph_model,
    dt=10,
    substeps=6,
    start={"pH": 7.02, "carbonate": 0.528},
    inputs={"base": (8, 22, 15.6)},
    guesses={"acid": (16.0, 14, 19), "buffer": (0.75, 0.2, 1.5)},
    noise={"pH": 0.03},
    upset=(0.08, 0.95),
    forecast=lambda step: {"goal": 7.0 if step < 10 else 9.0 if step < 50 else 6.3},
    cost=lambda pH, goal: (pH - goal) ** 2,
    move_penalty=20,
    limits={"pH": (6, 9.2)},
    horizon=10,
    steps=80,
    test_ranges={"base": (13.5, 18)},
    test_hold=12,
    biases={"pH": 0.03},
)

PLANTS = {
    "reactor": REACTOR,
    "tanks": TANKS,
    "extractor": EXTRACTOR,
    "column": COLUMN,
    "fed_batch": FED_BATCH,
    "building": BUILDING,
    "neutraliser": NEUTRALISER,
}
