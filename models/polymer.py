"""Run a semi-batch polymerisation as fast as its cooling allows, with an uncertain rate and heat of reaction.

The reactor is the industrial example of do-mpc (Lucia, Andersson, Brandt, Diehl and Engell, 2014). Monomer A
becomes polymer P in water W, cooled by a jacket and an external exchanger. Units are kg, kJ, K and hours.

    python models/polymer.py
"""

import functools
from itertools import product

import casadi as ca
import numpy as np
import pandas as pd
import pyomo.environ as pyo

import bhmopt as bo

DT = 50 / 3600
NOMINAL = {"dH": 950.0, "k0": 7.0}
SCENARIOS = pd.DataFrame(list(product([1.0, 1.3, 0.7], repeat=2)), columns=list(NOMINAL)) * pd.Series(NOMINAL)
STATES = {
    "mW": (0, None),
    "mA": (0, None),
    "mP": (26, None),
    "TR": (361.15, 365.15),  # the contents
    "TS": (298, 400),  # the steel
    "TM": (298, 400),  # the jacket
    "TEK": (288, 400),  # the exchanger's product side
    "TAWT": (288, 400),  # and its coolant side
    "fed": (0, 30_000),
    "Tad": (None, 382.15),  # what the contents would reach if the cooling failed
}
INPUTS = {"F": (0, 30_000), "TMin": (333.15, 373.15), "TEKin": (333.15, 373.15)}
#: The source's weights of 0.002 on (ΔF / 100)², 0.004 on ΔTMin² and 0.002 on ΔTEKin², for whole ranges.
MOVE_PENALTY = {"F": 0.002 * 300**2, "TMin": 0.004 * 40**2, "TEKin": 0.002 * 40**2}
BATCH = 20_680
EXCHANGER = 200.0  # kg of the mixture


def rates(mW, mA, mP, TR, TS, TM, TEK, TAWT, F, TMin, TEKin, dH, k0, exp=pyo.exp):
    mass = mW + mA + mP
    activity = k0 * (4 + 28 * mP / (mA + mP)) * mA
    in_vessel = activity * exp(-8500 / 8.314 / TR) * (1 - EXCHANGER / mass)
    in_exchanger = activity * exp(-8500 / 8.314 / TEK) * EXCHANGER / mass
    wall = 65 * (17280 * mW + 3600 * mA + 360 * mP) / mass
    monomer = 0.667 * F - in_vessel - in_exchanger
    heating = (3 * F * (298.15 - TR) - wall * (TR - TS) - 1e5 * (TR - TEK) + dH * in_vessel) / (5 * mass)
    return {
        "mW": 0.333 * F,
        "mA": monomer,
        "mP": in_vessel + in_exchanger,
        "TR": heating,
        "TS": wall * (TR - 2 * TS + TM) / 18330,
        "TM": (1.26e6 * (TMin - TM) + wall * (TS - TM)) / 21000,
        "TEK": (1e5 * (TR - TEK) - 3.6e6 * (TEK - TAWT) + dH * in_exchanger) / 1000,
        "TAWT": (4.2e5 * (TEKin - TAWT) - 3.6e6 * (TAWT - TEK)) / 4200,
        "fed": F,
        "Tad": dH * (monomer - F * mA / mass) / (5 * mass) + heating,
    }


def start(dH=NOMINAL["dH"]):
    """The source's start. With a larger `dH` it is half a kelvin cooler, so that Tad is within its limit."""
    state, warm = {"mW": 10_000.0, "mA": 853.0, "mP": 26.5}, 363.15 - 0.5 * (dH > NOMINAL["dH"])
    rise = dH * state["mA"] / (5 * sum(state.values()))
    temperatures = dict.fromkeys(["TR", "TS", "TM"], warm) | dict.fromkeys(["TEK", "TAWT"], 308.15)
    return state | temperatures | {"fed": 300.0, "Tad": warm + rise}


@functools.cache
def _integrator():
    x, p = ca.SX.sym("x", len(STATES)), ca.SX.sym("p", len(INPUTS) + len(NOMINAL))
    ode = ca.vertcat(*rates(*ca.vertsplit(x)[:8], *ca.vertsplit(p), ca.exp).values())
    return ca.integrator("reactor", "cvodes", {"x": x, "p": p, "ode": ode}, 0, DT, {"reltol": 1e-10})


def plant(state, inputs, dH=NOMINAL["dH"], k0=NOMINAL["k0"]):
    end = _integrator()(x0=[state[name] for name in STATES], p=[*(inputs[name] for name in INPUTS), dH, k0])
    return dict(zip(STATES, end["xf"].nonzeros(), strict=True))


def controller(scenarios=None, *, back_off=(0.1, 0.02, 0.02), **options):
    """`back_off` tightens TR from below, and TR and Tad from above.

    The default covers the error of the collocation, and a slow plant that cools a little more than planned.
    """
    low, high = STATES["TR"]
    tight = {"TR": (low + back_off[0], high - back_off[1]), "Tad": (None, STATES["Tad"][1] - back_off[2])}
    tight["fed"] = (0, STATES["fed"][1] - 0.01)
    system = bo.System(
        rates,
        states=STATES | tight,
        inputs=INPUTS,
        parameters=NOMINAL,
        dt=DT,
        continuous=True,
        elements=1,
        collocation_points=2,
    )
    return bo.ScenarioTreeMPC(
        system,
        None if scenarios is None else bo.FixedScenarios(scenarios),
        horizon=20,
        stage_cost=lambda mP: -mP,
        terminal_cost=lambda mP: -mP,
        move_penalty=MOVE_PENALTY,
        **options,
    )


def batch(mpc, dH=1.0, k0=1.0):
    """One batch on a plant whose parameters are these multiples of the nominal ones, judged by `STATES`."""
    true = {"dH": dH * NOMINAL["dH"], "k0": k0 * NOMINAL["k0"]}
    run = bo.simulate(
        mpc, functools.partial(plant, **true), start(true["dH"]), steps=300, until=lambda mP: mP >= BATCH
    )
    low, high = np.array(list(STATES.values()), dtype=float).T
    return {
        "hours": run["time"].iloc[-1] if run.attrs["finished"] else np.nan,
        "steps over a limit": int(((run[list(STATES)] < low) | (run[list(STATES)] > high)).any(axis=1).sum()),
        "lowest TR": run["TR"].min(),
        "peak TR": run["TR"].max(),
        "peak Tad": run["Tad"].max(),
        "steps not ok": int((~run["ok"]).sum()),
    }


PLANTS = [(1.0, 1.0), *product([1.3, 0.7], repeat=2)]


def main():
    controllers = {
        "nine scenarios": controller(SCENARIOS),
        "one tightened scenario": controller(back_off=(1.5, 1.5, 3.0)),
    }
    rows = {(name, *plant): batch(mpc, *plant) for name, mpc in controllers.items() for plant in PLANTS}
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(["controller", "dH ×", "k0 ×"])
    print(table.round(2).to_string())


if __name__ == "__main__":
    main()
