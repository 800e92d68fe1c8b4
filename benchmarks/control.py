"""A whole `mpc.step` against do-mpc and Fatrop, on the same problems and the same measurements.

python -m benchmarks.control [trees polymer fatrop hybrid network]
"""

import functools
import statistics
import sys
import time

import casadi as ca
import numpy as np
import pandas as pd
import pyomo.environ as pyo

import bhmopt as bo
from benchmarks.do_mpc_peer import WARM_START, peer_controller
from benchmarks.fatrop_peer import FatropController
from benchmarks.timing import print_table
from bhmopt.expressions.formula import call_by_name
from models import plasma_jet_plant as jet
from models import polymer

JET = bo.System(jet.nominal, states=jet.STATES, inputs=jet.INPUTS, dt=jet.DT)


def reactor_rates(CA, CB, TR, TK, F, Q, exp=pyo.exp):
    """The van de Vusse reactor of Klatt and Engell: A → B → C and 2A → D, in mol/l, °C and hours."""
    main, side = 1.287e12 * exp(-9758.3 / (TR + 273.15)), 9.043e9 * exp(-8560 / (TR + 273.15))
    heat = -4.2 * main * CA + 11.0 * main * CB + 41.85 * side * CA**2
    cooling = 4032 * 0.215 * (TR - TK)
    return {
        "CA": F * (5.1 - CA) - main * CA - side * CA**2,
        "CB": main * (CA - CB) - F * CB,
        "TR": F * (130 - TR) + (heat - cooling / 10.01) / (0.9342 * 3.01),
        "TK": (Q + cooling) / 10.0,
    }


def jet_case(horizon, robust_horizon, steps):
    return {
        "system": JET,
        "dynamics": jet.nominal,
        "table": pd.DataFrame({"Ts": [0, 1, -1], "Tg": [0, 5, -5]}),
        "tree": {"horizon": horizon, "robust_horizon": robust_horizon, "move_penalty": 0.1},
        # Scaled for do-mpc's sake: it takes more iterations on the bare square.
        "costs": {"terminal_cost": lambda dose: 50 * (dose - 1.5) ** 2},
        "start": {"Ts": 37.05, "Tg": 58.88, "dose": 0.0},
        "inputs": {"P": 3.5, "q": 2.2},
        "noise": [0.2, 0.2, 0],
        "steps": steps,
    }


def reactor_case(**discretisation):
    states = {"CA": (0.1, 2), "CB": (0.1, 2), "TR": (50, 140), "TK": (50, 140)}
    inputs = {"F": (5, 100), "Q": (-8500, 0)}
    rows = [(CB, TR) for CB in (0, 0.02, -0.02) for TR in (0, 0.3, -0.3)]
    return {
        "system": bo.System(
            reactor_rates, states=states, inputs=inputs, dt=0.005, continuous=True, **discretisation
        ),
        "dynamics": functools.partial(reactor_rates, exp=ca.exp),
        "table": pd.DataFrame(rows, columns=["CB", "TR"]),
        "tree": {"horizon": 20, "robust_horizon": 1, "move_penalty": 0.1},
        "costs": dict.fromkeys(["stage_cost", "terminal_cost"], lambda CB: (CB - 0.9) ** 2),
        "start": {"CA": 0.8, "CB": 0.5, "TR": 134.14, "TK": 130.0},
        "inputs": {"F": 20.0, "Q": -1000.0},
        "noise": [0.005, 0.005, 0.1, 0.1],
        "steps": 50,
    }


def timed(work, *arguments, **options):
    start = time.process_time()
    return work(*arguments, **options), 1e3 * (time.process_time() - start)


def race(system, dynamics, table, tree, costs, start, inputs, noise, steps):
    """The ms to set up, and of each step, for bhmopt, do-mpc and do-mpc warm; and the inputs' largest gap."""
    ours, set_up = timed(bo.ScenarioTreeMPC, system, bo.FixedScenarios(table), **tree, **costs)
    by_dict = {name: functools.partial(call_by_name, cost, role=name) for name, cost in costs.items()}
    build = functools.partial(
        peer_controller, system, dynamics, table, **tree, **by_dict, start=start, inputs=inputs
    )
    peers, peer_set_ups = zip(timed(build), timed(build, options=WARM_START), strict=True)
    rng, times, gap = np.random.default_rng(0), [], 0.0
    state, ranges = np.array(list(start.values())), np.ptp(list(system.inputs.values()), axis=1)
    for _ in range(steps):
        measured = state + rng.normal(0, noise)
        previous = np.array(list(inputs.values()))
        step, elapsed = timed(ours.step, dict(zip(start, measured, strict=True)), applied=inputs)
        inputs, chosen = step.inputs, np.array(list(step.inputs.values()))
        times.append([elapsed])
        for peer in peers:
            peer.u0 = previous
            theirs, elapsed = timed(peer.make_step, measured)
            if not (step.ok and peer.solver_stats["success"]):
                raise RuntimeError(f"A solve failed: {step}, {peer.solver_stats['return_status']}")
            times[-1].append(elapsed)
            gap = max(gap, np.max(np.abs(theirs.ravel() - chosen) / ranges))
        state = system.advance(np.concatenate([state, chosen])[None])[0]
    return np.array([set_up, *peer_set_ups]), np.array(times), float(gap)


def adaptive_steps():
    """The median and slowest step in ms of the default controller with a network, over whole runs."""
    network = bo.fit_bnn(*JET.mismatch(jet.generate_log(4000), states=["Ts", "Tg"]), seed=0)
    mpc = bo.ScenarioTreeMPC(
        JET, network, horizon=5, robust_horizon=2, terminal_cost=lambda dose: (dose - 1.5) ** 2
    )
    rng = np.random.default_rng(0)
    starts = [jet.START, jet.steady_state(1.5, 3), *(jet.random_start(rng) for _ in range(3))]
    runs = [
        bo.simulate(mpc, jet.plant, start, steps=500, noise=jet.NOISE, until=lambda dose: dose >= 1.485).attrs
        for start in starts
    ]
    return [
        1e3 * statistics.median(r["median_step"] for r in runs),
        1e3 * max(r["slowest_step"] for r in runs),
    ]


def trees():
    cases = {
        "Jet, horizon 5, robust horizon 2": jet_case(5, 2, 200),
        "Jet, horizon 15, robust horizon 3": jet_case(15, 3, 60),
        "Reactor, horizon 20, nine branches": reactor_case(),
    }
    steps, set_ups = [], []
    for name, case in cases.items():
        set_up, times, gap = race(**case)
        ours, peer, warm = np.median(times, axis=0)
        steps.append([name, ours, peer, peer / ours, warm, warm / ours, gap])
        first = set_up + times[0]
        set_ups.append([name, *set_up[:2], set_up[1] / set_up[0], *first[:2], first[1] / first[0]])
    print_table(
        [
            "Median step, CPU ms",
            "bhmopt",
            "do-mpc",
            "ratio",
            "do-mpc, warm",
            "ratio",
            "largest input gap / range",
        ],
        steps,
    )
    print_table(
        ["Set-up, CPU ms", "bhmopt", "do-mpc", "ratio", "bhmopt with first step", "do-mpc", "ratio"], set_ups
    )


def network():
    print_table(
        ["Wall ms", "median step", "slowest step", "the paper's slowest"],
        [["Jet with a network", *adaptive_steps(), 139]],
    )


def polymer_batch(every=20):
    """A whole batch. do-mpc is slow, so it takes one step in `every`, warm from the step before."""
    mpc, state, inputs = polymer.controller(polymer.SCENARIOS), polymer.start(), None
    costs = dict.fromkeys(["stage_cost", "terminal_cost"], lambda x: -x["mP"])
    peer = peer_controller(
        mpc.system,
        lambda fed, Tad, **values: polymer.rates(**values, exp=ca.exp),
        polymer.SCENARIOS,
        horizon=20,
        robust_horizon=1,
        move_penalty=polymer.MOVE_PENALTY,
        start=state,
        inputs={"F": 0.0, "TMin": 353.15, "TEKin": 353.15},
        scaling=dict.fromkeys(["mW", "mA", "mP", "fed"], 10) | {"F": 100},  # those of its own example
        **costs,
    )
    ours, theirs, gap = [], [], 0.0
    while state["mP"] < polymer.BATCH:
        step, elapsed = timed(mpc.step, state)
        if len(ours) % every in (1, 2):
            peer.u0 = np.array(list(inputs.values()))
            chosen, other = timed(peer.make_step, np.array(list(state.values())))
            if len(ours) % every == 2 and peer.solver_stats["success"]:
                theirs.append(other)
                ranges = np.ptp(list(polymer.INPUTS.values()), axis=1)
                gap = max(gap, np.max(np.abs(chosen.ravel() - list(step.inputs.values())) / ranges))
        ours.append(elapsed)
        state, inputs = polymer.plant(state, step.inputs), step.inputs
    own, other = np.median(ours), np.median(theirs)
    print_table(
        ["Median step, CPU ms", "bhmopt", "do-mpc", "ratio", "largest input gap / range", "batch, h"],
        [["Polymer reactor, nine scenarios", own, other, other / own, float(gap), len(ours) * polymer.DT]],
    )


def tank_rates(h1, h2, h3, q1, q2, sqrt=pyo.sqrt):
    first, second, third = 0.5 * sqrt(h1), 0.5 * sqrt(h2), 0.7 * sqrt(h3)
    return {"h1": q1 - first, "h2": first - second, "h3": q2 + second - third}


def tank_steps(h1, h2, h3, q1, q2, sqrt=pyo.sqrt):
    rates = tank_rates(h1, h2, h3, q1, q2, sqrt)
    return {name: h + 0.5 * rates[name] for name, h in zip(rates, (h1, h2, h3), strict=True)}


def tank_cost(h1, h2, h3):
    return (h2 - 2) ** 2 + (h3 - 1.5) ** 2


def fatrop(steps=1000):
    limits = {
        "states": dict.fromkeys(["h1", "h2", "h3"], (0.1, 2.5)),
        "inputs": dict.fromkeys(["q1", "q2"], (0, 1.2)),
    }
    rows, tree = [], {"horizon": 20, "move_penalty": 0.1}
    for name, model in (("Three tanks, ODE", tank_rates), ("Three tanks, discrete", tank_steps)):
        system = bo.System(model, dt=0.5, continuous=model is tank_rates, **limits)
        state, inputs, rng = np.ones(3), np.array([0.5, 0.2]), np.random.default_rng(0)
        mpc = bo.ScenarioTreeMPC(system, stage_cost=tank_cost, **tree)
        peer = FatropController(
            system, functools.partial(model, sqrt=ca.sqrt), tank_cost, start=state, inputs=inputs, **tree
        )
        times, gap, first = [], 0.0, {"applied": dict(zip(system.inputs, inputs, strict=True))}
        for _ in range(steps):
            measured = state + rng.normal(0, 0.01, 3)
            step, own = timed(mpc.step, dict(zip(system.states, measured, strict=True)), **first)
            theirs, other = timed(peer.step, measured, inputs)
            inputs, first = np.array(list(step.inputs.values())), {}
            times.append([own, other])
            gap, state = (
                max(gap, np.abs(theirs - inputs).max()),
                system.advance(np.r_[state, inputs][None])[0],
            )
        own, other = np.median(times, axis=0)
        mean, other_mean = np.mean(times[1:], axis=0)
        rows.append([name, own, other, other / own, other_mean / mean, times[0][0], float(gap)])
    header = [
        "bhmopt",
        "Fatrop",
        "ratio",
        "ratio of the later steps' means",
        "first step",
        "largest input gap",
    ]
    print_table(["Median step, CPU ms", *header], rows)


def hybrid(rows=40, steps=40):
    """A heater whose losses the model underrates, with the error learned by a GP and by a hybrid model."""

    def plant(state, inputs):
        return {"T": 0.9 * state["T"] + 0.8 * inputs["u"] - 3e-4 * state["T"] ** 2}

    def error(T, u, gain, loss):
        return {"T": gain * u - loss * T}

    system = bo.System(lambda T, u: {"T": 0.9 * T + u}, states={"T": (0, 50)}, inputs={"u": (0, 10)}, dt=1)
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"T": rng.uniform(0, 55, rows), "u": rng.uniform(0, 10, rows)})
    Y = pd.DataFrame({"T": plant(X, X)["T"] - 0.9 * X["T"] - X["u"] + rng.normal(0, 0.05, rows)})
    fits = bo.fit_gp(X, Y), bo.calibrate(error, X, Y, priors={"gain": (-0.5, 0.5), "loss": (-0.05, 0.05)})
    medians = []
    for fit in fits:
        mpc, state, times = (
            bo.ScenarioTreeMPC(system, fit, horizon=20, stage_cost=lambda T: (T - 55) ** 2),
            {"T": 30.0},
            [],
        )
        for _ in range(steps):
            step, elapsed = timed(mpc.step, {"T": state["T"] + rng.normal(0, 0.03)})
            state, times = plant(state, step.inputs), [*times, elapsed]
        medians.append(statistics.median(times))
    print_table(
        ["Median step, CPU ms", "GP", "hybrid", "ratio"],
        [["Heater, horizon 20", *medians, medians[1] / medians[0]]],
    )


PARTS = {"trees": trees, "polymer": polymer_batch, "fatrop": fatrop, "hybrid": hybrid, "network": network}


def main(names=()):
    for name in names or PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
