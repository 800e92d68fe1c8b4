"""A first-order lag with an exact solution, for logs of every shape."""

import numpy as np
import pandas as pd

import bhmopt as bo

PRIORS = {"gain": (0.5, 5), "tau": (0.5, 20)}
TRUE = {"gain": 2.0, "tau": 4.0}


def lag(**options):
    options = {"states": {"x": None}, "inputs": {"u": (0, 1)}, "dt": 1, "continuous": True} | options
    return bo.System(
        lambda x, u, gain, tau: (gain * u - x) / tau, parameters={"gain": 1, "tau": 1}, **options
    )


def lag_log(times=range(80), *, delay=0, noise=0.02, seed=0):
    """The input moves at every eighth row, and arrives `delay` later."""
    rng, times = np.random.default_rng(seed), np.asarray(times, dtype=float)
    u = np.repeat(rng.random(len(times)), 8)[: len(times)]
    elapsed = np.maximum(times[:, None] - np.append(0, times[1:] + delay), 0)
    x = TRUE["gain"] * (1 - np.exp(-elapsed / TRUE["tau"])) @ np.diff(u, prepend=0)
    return pd.DataFrame({"t": times, "u": u, "x": x + rng.normal(0, noise, len(x))})


def plain_fit(log, system=None, **options):
    return bo.identify(
        system or lag(), log, **{"priors": PRIORS, "time": "t", "discrepancy": False} | options
    )
