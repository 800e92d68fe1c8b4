"""`bo.identify` against PyMC on one run of a simulated heater, and its time as the log grows.

python -m benchmarks.identification [pymc] [length]
"""

import contextlib
import logging
import os
import sys
import warnings

import numpy as np

import bhmopt as bo
from benchmarks.timing import print_table, seconds
from models import tclab

#: PyMC is stopped after this many CPU seconds of compiling and sampling, so its time is a lower bound.
PYMC_LIMIT = 100
#: Its default is 1,000 tuning iterations and 1,000 draws, here in one chain where it would run four.
PYMC_ITERATIONS = 2000
LENGTHS = (1000, 10_000, 100_000)


def cpu():
    """With that of PyMC's compiler, which is another process."""
    return sum(os.times()[:4])


def identify(log):
    return bo.identify(tclab.system(), log, **tclab.OPTIONS)


def pymc(log):
    """The physics alone, with white noise. Returns seconds in all, seconds to start, iterations."""
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt

    logging.getLogger("pymc").setLevel(logging.ERROR)
    start, done, ambient = cpu(), [], log["ambient"].iloc[0]

    def step(power, x, *parameters):
        def rates(x):
            return pt.stack(list(tclab.rates(x[0], x[1], power, *parameters, ambient).values()))

        k2 = rates(x + 2.5 * (k1 := rates(x)))
        k3 = rates(x + 2.5 * k2)
        return x + 5 / 6 * (k1 + 2 * k2 + 2 * k3 + rates(x + 5 * k3))

    def stop_at_limit(trace, draw):
        done.append(cpu() - start)
        if done[-1] > PYMC_LIMIT:
            raise TimeoutError

    with pm.Model(), warnings.catch_warnings(action="ignore"):
        parameters = [pm.LogNormal(name, np.log(guess), 1) for name, guess in tclab.GUESSES.items()]
        path, _ = pytensor.scan(step, [log["Q1"].to_numpy()[:-1]], [np.full(2, ambient)], parameters)
        pm.Normal("T1", path[:, 1], pm.HalfNormal("noise", 1), observed=log["T1"].to_numpy()[1:])
        with contextlib.suppress(TimeoutError):
            pm.sample(chains=1, random_seed=0, progressbar=False, callback=stop_at_limit)
    return done[-1], done[0], len(done)


def against_pymc():
    log = tclab.simulated_run(tclab.power(5, 5), 5, np.random.default_rng(0)).assign(run=1)
    own, (theirs, setup, iterations) = seconds(lambda: identify(log), repeats=3, clock=cpu), pymc(log)
    header = ["Rows", "bhmopt, s", "PyMC until stopped, s", "Of that, to its first iteration, s"]
    header += [f"Its iterations of {PYMC_ITERATIONS:,}", "Speed-up, at least"]
    print_table(header, [[len(log), own, theirs, setup, iterations, theirs / own]])


def against_length():
    rng, table = np.random.default_rng(0), []
    power = np.repeat(rng.uniform(0, 100, max(LENGTHS) // 25), 25)
    whole = tclab.simulated_run(power, 5, rng).assign(run=1)
    for rows in LENGTHS:
        log, fitted = whole[:rows], []
        fit = seconds(lambda: fitted.append(identify(log)), repeats=1, warm_up=False, clock=cpu)  # noqa: B023
        free = seconds(lambda: fitted[0].predict(log), repeats=1, warm_up=False, clock=cpu)  # noqa: B023
        table.append([f"{rows:,}", fit, 1e3 * fit / rows, free])
    print_table(["Rows", "identify, s", "For each row, ms", "A free run, s"], table)


if __name__ == "__main__":
    for name, benchmark in {"pymc": against_pymc, "length": against_length}.items():
        if name in sys.argv[1:] or len(sys.argv) == 1:
            benchmark()
