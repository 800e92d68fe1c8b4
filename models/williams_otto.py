"""Find the Williams–Otto reactor's best operating point in a few runs: calibrate, decide, suggest, measure.

The plant has three reactions, and the glass box only two. The first four runs lie in a corner, far from the
optimum. The decision is the feed of B and the temperature, with limits on the fractions of A and G.

    python -m models.williams_otto                    one campaign
    python -m models.williams_otto --replicates 60    true regret over that many data sets
    python -m models.williams_otto --safe 0.95        with runs that keep the limits
"""

import argparse
from functools import cache

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import scipy.stats as st
from scipy.optimize import elementwise, root
from tqdm.auto import tqdm

import bhmopt as bo

#: The feed of A in kg/s, the hold-up in kg, and the limits on two mass fractions.
FEED_A, HOLD_UP, LIMITS = 1.8275, 2105.2, {"A": 0.12, "G": 0.08}
#: The feed of B in kg/s, and the temperature in °C: their whole ranges, and those of the first runs.
BOUNDS, CORNER = {"FB": (4, 7), "T": (70, 100)}, {"FB": (5.5, 7), "T": (74, 86)}
#: Each reaction's log rate constant at 110 °C, and its scaled activation energy.
PRIORS = {"a1": st.norm(-3, 1), "e1": st.norm(17, 5), "a2": st.norm(-4, 1), "e2": st.norm(29, 8)}
NOISE_SD, LEVEL, FIRST_RUNS = 5e-4, 0.95, 4
#: The numbers of further runs after which the study scores the decision.
STAGES = (2, 4, 8)


def williams_otto_profit(FB, P, E):
    return (FEED_A + FB) * (1043.38 * P + 20.92 * E) - 79.23 * FEED_A - 118.34 * FB


def three_reactions(FB, T):
    """A + B → C, B + C → P + E, C + P → G. Given B, the other balances have closed forms."""

    def fractions(B, FB, kelvin):
        flow = FEED_A + FB
        k1 = HOLD_UP * 1.6599e6 * np.exp(-6666.7 / kelvin)
        k2 = HOLD_UP * 7.2117e8 * np.exp(-8333.3 / kelvin)
        k3 = HOLD_UP * 2.6745e12 * np.exp(-11111 / kelvin)
        A = FEED_A / (flow + k1 * B)
        first, removal = k1 * A * B, flow + 2 * k2 * B
        square, linear = k3 * (removal / 2 + k2 * B), removal * flow - first * k3
        C = (np.sqrt(linear**2 + 8 * square * first * flow) - linear) / (2 * square)
        second = k2 * B * C
        P = second / (flow + k3 * C / 2)
        left = FB - flow * B - first - second
        return left, {"A": A, "P": P, "E": 2 * second / flow, "G": 1.5 * k3 * C * P / flow}

    given = FB, T + 273.15
    B = elementwise.find_root(lambda *at: fractions(*at)[0], (0.0, 1.0), args=given).x
    return fractions(B, *given)[1]


def two_reactions():
    """A + 2B → P + E, A + B + P → G."""
    m = pyo.ConcreteModel()
    for name, value in {"FB": 5, "T": 85, "a1": -3, "e1": 17, "a2": -4, "e2": 29}.items():
        setattr(m, name, pyo.Param(initialize=value, mutable=True))
    for name, value in {"A": 0.1, "B": 0.4, "P": 0.1, "E": 0.3, "G": 0.1}.items():
        setattr(m, name, pyo.Var(initialize=value, bounds=(0, 1)))
    cold = 383.15 / (m.T + 273.15) - 1
    first = HOLD_UP * pyo.exp(m.a1 - m.e1 * cold) * m.A * m.B**2
    second = HOLD_UP * pyo.exp(m.a2 - m.e2 * cold) * m.A * m.B * m.P
    gains = {
        "A": FEED_A - first - second,
        "B": m.FB - 2 * first - second,
        "P": first - second,
        "E": 2 * first,
        "G": 3 * second,
    }
    m.balance = pyo.Constraint(list(gains), rule=lambda m, i: gains[i] == (FEED_A + m.FB) * m.component(i))
    return m


@cache
def glass_box():
    inputs, parameters, outputs = ({name: name for name in names} for names in (BOUNDS, PRIORS, "APEG"))
    return bo.EquationModel(two_reactions, inputs=inputs, parameters=parameters, outputs=outputs)


def plant(X):
    """The true mass fractions at each row."""
    return pd.DataFrame(three_reactions(X["FB"].to_numpy(), X["T"].to_numpy()), index=X.index)


def measure(X, rng):
    return plant(X) + rng.normal(0, NOISE_SD, (len(X), 4))


def first_runs(seed):
    rng = np.random.default_rng([seed, FIRST_RUNS])
    cube = st.qmc.LatinHypercube(2, rng=rng).random(FIRST_RUNS)
    X = pd.DataFrame(st.qmc.scale(cube, *np.transpose(list(CORNER.values()))), columns=list(CORNER))
    return X, measure(X, rng)


def decision_model(hybrid):
    """The best expected profit at which each limit holds with 95%."""
    m = pyo.ConcreteModel()
    m.FB, m.T = (pyo.Var(bounds=ends, initialize=np.mean(ends)) for ends in BOUNDS.values())
    m.reactor = bo.UncertainBlock(hybrid, inputs={"FB": m.FB, "T": m.T}, noise=False)
    m.profit = pyo.Objective(
        expr=m.reactor.mean(lambda P, E: williams_otto_profit(m.FB, P, E)), sense=pyo.maximize
    )
    m.limit = pyo.Constraint(list(LIMITS), rule=lambda m, i: m.reactor.quantile(i, level=LEVEL) <= LIMITS[i])
    return m


def on_plant(X):
    """The true profit of each row, and whether it breaks a limit."""
    Y = plant(X)
    broken = (Y[list(LIMITS)] > pd.Series(LIMITS)).any(axis=1)
    return pd.DataFrame({"profit": williams_otto_profit(X["FB"], Y["P"], Y["E"]), "broken": broken})


@cache
def optimum():
    """The plant's best inputs, where both limits are met exactly."""

    def excess(x):
        fractions = three_reactions(*x)
        return [fractions[name] - limit for name, limit in LIMITS.items()]

    return pd.DataFrame([root(excess, [4.4, 80.5]).x], columns=list(BOUNDS))


def campaign(seed, *, safe=None, stages=range(STAGES[-1] + 1)):
    """A row for each number of further runs: the decision at the `stages`, and the run that comes next."""
    rng, best, rows = np.random.default_rng([seed, 1000]), on_plant(optimum())["profit"].item(), []
    X, Y = first_runs(seed)
    hybrid = bo.calibrate(glass_box(), X, Y, priors=PRIORS, input_bounds=BOUNDS, noise_sd=NOISE_SD, seed=seed)
    for made in range(max(stages) + 1):
        m = decision_model(hybrid)
        rows.append(row := {"runs": made})
        if made in stages:
            decision = bo.solve(m).decision
            profit, broken = on_plant(decision.to_frame().T).iloc[0]
            row |= {**decision, "regret": best - profit, "broken": broken}
        if made < max(stages):
            run = bo.suggest(m, safe=safe, seed=seed)
            row |= {f"next {name}": run[name].item() for name in BOUNDS}
            row |= {"expected gain": run.attrs["expected_gain"], "run broken": on_plant(run)["broken"].item()}
            hybrid = hybrid.update(run, measure(run, rng))
    return pd.DataFrame(rows).set_index("runs").astype(float)


def summary(campaigns):
    """At each stage: the regret, and the shares of decisions, and of the runs so far, that break a limit."""
    stages = pd.concat(campaigns).groupby("runs")
    table = {
        "median regret": stages["regret"].median(),
        "90th percentile": stages["regret"].quantile(0.9),
        "decisions broken": stages["broken"].mean(),
        "runs broken": stages["run broken"].mean().expanding().mean().shift(),
    }
    return pd.DataFrame(table).loc[list(STAGES)]


def study(replicates, safe=None):
    return summary(
        [campaign(seed, safe=safe, stages=STAGES) for seed in tqdm(range(replicates), disable=None)]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--replicates", type=int, help="run the study on this many data sets")
    parser.add_argument("--safe", type=float, help="the least probability that a run keeps the limits")
    options = parser.parse_args()
    table = study(options.replicates, options.safe) if options.replicates else campaign(0, safe=options.safe)
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
