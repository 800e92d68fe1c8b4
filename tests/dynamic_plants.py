"""Simulated plants with hidden states, each with a model whose physics is wrong."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from scipy import stats

import bhmopt as bo


@dataclass(frozen=True)
class Plant:
    model: bo.System
    #: The plant's own rates, of arrays of states and inputs by name.
    truth: Callable
    #: The parameters that mean the same in the plant and in the model, and the medians of all priors.
    true: dict
    medians: dict
    #: The mean and standard deviation of each state's start.
    start: dict
    noise: dict
    #: The parameter in which the physics is wrong.
    doubtful: str
    #: A sensor's period in rows, where it is not 1.
    every: dict | None = None
    rows: int = 100

    @property
    def priors(self):
        return {name: stats.lognorm(0.7, scale=median) for name, median in self.medians.items()}

    @property
    def initial(self):
        return {name: stats.norm(*self.start[name]) for name in self.hidden}

    @property
    def hidden(self):
        return [name for name in self.model.states if name not in self.model.measured_states.values()]

    def runs(self, count, seed, span=(0, 0.75)):
        """A log of input steps within `span` of each range, and the true states."""
        rng, model = np.random.default_rng(seed), self.model
        inputs = {}
        for name, (low, high) in model.inputs.items():
            levels = low + (high - low) * rng.uniform(*span, (self.rows, count))
            inputs[name] = np.take_along_axis(levels, np.cumsum(rng.random(levels.shape) < 0.08, axis=0), 0)
        x, path = np.array([rng.normal(*self.start[name], count) for name in model.states]), []
        for row in range(self.rows):
            path.append(x)

            def rates(x, row=row):
                values = dict(zip(model.states, x, strict=True)) | {n: u[row] for n, u in inputs.items()}
                return np.array(list(self.truth(**values).values()))

            for h in [model.dt / 5] * 5:
                k2 = rates(x + h / 2 * (k1 := rates(x)))
                k3 = rates(x + h / 2 * k2)
                x = x + h / 6 * (k1 + 2 * k2 + 2 * k3 + rates(x + h * k3))
        states = pd.DataFrame(np.transpose(path, (2, 0, 1)).reshape(-1, len(x)), columns=list(model.states))
        row = np.tile(np.arange(self.rows), count)
        log = pd.DataFrame({"run": np.repeat(range(count), self.rows), "time": row * model.dt})
        log = log.assign(**{name: u.T.ravel() for name, u in inputs.items()})
        for name, state in model.measured_states.items():
            readings = states[state] + rng.normal(0, self.noise[name], len(log))
            log[name] = readings.where(row % (self.every or {}).get(name, 1) == 0)
        return log, states

    def identify(self, log, **options):
        options = {"priors": self.priors, "initial": self.initial, "time": "time", "runs": "run"} | options
        return bo.identify(self.model, log, **options)


def _reactor(c, T, coolant, feed, rate, beta, alpha):
    return {"c": feed - c - rate, "T": 350 - T + beta * rate + alpha * (coolant - T)}


def _activity(T, exp):
    return exp(-8750 * (1 / T - 1 / 350))


def first_order_reactor(c, T, coolant, feed, k, beta, alpha):
    return _reactor(c, T, coolant, feed, k * _activity(T, pyo.exp) * c, beta, alpha)


CSTR = Plant(
    bo.System(
        first_order_reactor,
        states={"c": None, "T": None},
        inputs={"coolant": (325, 360), "feed": (0.4, 1.6)},
        parameters={"k": 0.7, "beta": 30, "alpha": 1.5},
        measurements=["T"],
        dt=0.1,
        continuous=True,
    ),
    lambda c, T, **u: _reactor(c, T, **u, rate=2 * _activity(T, np.exp) * c / (1 + 4 * c), beta=40, alpha=2),
    true={"beta": 40, "alpha": 2},
    medians={"k": 0.7, "beta": 30, "alpha": 1.5},
    start={"c": (0.6, 0.05), "T": (345, 0.5)},
    noise={"T": 0.2},
    doubtful="k",
)
RIGHT_CSTR = replace(
    CSTR,
    truth=lambda c, T, **u: _reactor(c, T, **u, rate=_activity(T, np.exp) * c, beta=40, alpha=2),
    true={"k": 1, "beta": 40, "alpha": 2},
)


def _culture(S, X, D, feed, growth, Y):
    return {"S": D * (feed - S) - growth * X / Y, "X": (growth - D) * X}


CHEMOSTAT = Plant(
    bo.System(
        lambda S, X, D, feed, m, K, Y: _culture(S, X, D, feed, m * S / (K + S), Y),
        states={"S": None, "X": None},
        inputs={"D": (0.05, 0.35), "feed": (6, 16)},
        parameters={"m": 0.4, "K": 1.5, "Y": 0.4},
        measurements=["X"],
        dt=0.5,
        continuous=True,
    ),
    lambda S, X, **u: _culture(S, X, **u, growth=0.6 * S / (2 + S + S**2 / 12), Y=0.5),
    true={"Y": 0.5},
    medians={"m": 0.4, "K": 1.5, "Y": 0.4},
    start={"S": (3, 0.3), "X": (2, 0.05)},
    noise={"X": 0.05},
    doubtful="m",
)


def _series(A, B, C, T, Tj, Ts, flow, steam, first, k2, heat, UA, exp):
    """A → B → C in a jacketed tank, whose thermometer sits in a well."""
    second = k2 * exp(-5000 * (1 / T - 1 / 340)) * B
    return {
        "A": flow * (2 - A) - first,
        "B": first - second - flow * B,
        "C": second - flow * C,
        "T": flow * (320 - T) + heat * first + UA * (Tj - T),
        "Tj": 1.5 * (steam - Tj) + 0.8 * UA * (T - Tj),
        "Ts": (T - Ts) / 0.3,
    }


def _series_model(A, T, k1, **rest):
    return _series(A=A, T=T, first=k1 * pyo.exp(-4000 * (1 / T - 1 / 340)) * A, exp=pyo.exp, **rest)


def _series_truth(A, B, T, **rest):
    """The product B inhibits the first reaction, which is of order 1.5."""
    first = 1.6 * np.exp(-4000 * (1 / T - 1 / 340)) * A**1.5 / (1 + B)
    return _series(A=A, B=B, T=T, first=first, k2=0.4, heat=15, UA=1.2, exp=np.exp, **rest)


SERIES = Plant(
    bo.System(
        _series_model,
        states=dict.fromkeys(["A", "B", "C", "T", "Tj", "Ts"]),
        inputs={"flow": (0.3, 1.5), "steam": (320, 380)},
        parameters={"k1": 0.7, "k2": 0.6, "heat": 10, "UA": 0.9},
        measurements=["Ts", "Tj", "C"],
        dt=0.15,
        continuous=True,
    ),
    _series_truth,
    true={"k2": 0.4, "heat": 15, "UA": 1.2},
    medians={"k1": 0.7, "k2": 0.6, "heat": 10, "UA": 0.9},
    start={"A": (1.2, 0.05), "B": (0.5, 0.05), "C": (0.3, 0.02)}
    | dict.fromkeys(["T", "Tj", "Ts"], (335, 0.5)),
    noise={"Ts": 0.2, "Tj": 0.2, "C": 0.01},
    doubtful="k1",
    every={"C": 5},
)
