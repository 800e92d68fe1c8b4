"""`bo.identify` against multi-start SciPy on two published kinetic fits with very wide priors.

python -m benchmarks.kinetics [FOLDER]

FOLDER is Benchmark-Models/Boehm_JProteomeRes2014 in the repository
github.com/Benchmarking-Initiative/Benchmark-Models-PEtab. Without it, only alpha-pinene is fitted.
"""

import math
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from scipy.integrate import odeint
from scipy.optimize import least_squares

import bhmopt as bo
from benchmarks.timing import print_table

#: The search of identify is not random, but follows the order of the priors, so each fit shuffles them.
FITS = 5
SCIPY_STARTS = 60
#: No number of starts makes SciPy certain, so it is asked for at most this rate of success.
HIGHEST_RATE = 0.99


@dataclass
class Problem:
    name: str
    rates: Callable
    sensors: Callable
    initial: dict
    log: pd.DataFrame
    dt: float
    priors: dict
    #: SciPy searches the logarithms of the parameters between these values.
    box: tuple
    #: Turns errors (times, sensors) into residuals whose sum of squares falls with the published objective.
    weighted: Callable
    objective: Callable
    #: A fit succeeds if its objective is below this.
    target: float

    def errors(self, parameters):
        start, times = list(self.initial.values()), self.log["time"].to_numpy()

        def rates(states, _):
            return list(self.rates(*states.tolist(), *values).values())

        values = [float(value) for value in parameters]
        states = odeint(rates, start, times, rtol=1e-8, atol=1e-10, mxstep=5000)
        predicted = self.sensors(*states.T)
        errors = np.column_stack([self.log[name].to_numpy() - value for name, value in predicted.items()])
        return np.nan_to_num(errors, nan=1e3)

    def identify(self, rng, discrepancy):
        system = bo.System(
            self.rates,
            states=dict.fromkeys(self.initial),
            parameters=dict.fromkeys(self.priors, 1.0),
            measurements=self.sensors,
            dt=self.dt,
            continuous=True,
        )
        priors = {name: self.priors[name] for name in rng.permutation(list(self.priors)).tolist()}
        options = {"priors": priors, "initial": self.initial, "time": "time", "discrepancy": discrepancy}
        best = bo.identify(system, self.log, **options).report().best_fit
        return [best[name] for name in self.priors]

    def scipy(self, rng):
        def residuals(logarithms):
            return self.weighted(self.errors(np.exp(logarithms))).ravel()

        bounds = np.log(self.box)
        with warnings.catch_warnings(action="ignore"):
            start = rng.uniform(*bounds, len(self.priors))
            return np.exp(least_squares(residuals, start, bounds=bounds, diff_step=1e-5, ftol=1e-6).x)

    def trials(self, fit, count):
        """The share that succeeds, the CPU seconds of each, and the median objective."""
        rng, start = np.random.default_rng(0), time.process_time()
        fits = [fit(rng) for _ in range(count)]
        each = (time.process_time() - start) / count
        objectives = np.array([self.objective(self.errors(parameters)) for parameters in fits])
        return float(np.mean(objectives < self.target)), each, float(np.median(objectives))


def pinene():
    """Fuguitt and Hawkins's isomerisation at 189.5 °C, in % and minutes, as tabulated by Box et al. (1973).

    The least sum of squares is 19.872 (Dolan, Moré and Munson, COPS 3.0). identify weighs each sensor by its
    own noise, and its optimum in the same valley has 20.40, which the target admits.
    """

    def rates(pinene, dipentene, ocimene, pyronene, dimer, k1, k2, k3, k4, k5):
        return {
            "pinene": -(k1 + k2) * pinene,
            "dipentene": k1 * pinene,
            "ocimene": k2 * pinene - (k3 + k4) * ocimene + k5 * dimer,
            "pyronene": k3 * ocimene,
            "dimer": k4 * ocimene - k5 * dimer,
        }

    def sensors(pinene, dipentene, ocimene, pyronene, dimer):
        return dict(zip(initial, (pinene, dipentene, ocimene, pyronene, dimer), strict=True))

    log = pd.DataFrame(
        {
            "time": [0, 1230, 3060, 4920, 7800, 10680, 15030, 22620, 36420],
            "pinene": [100, 88.35, 76.4, 65.1, 50.4, 37.5, 25.9, 14.0, 4.5],
            "dipentene": [0, 7.3, 15.6, 23.1, 32.9, 42.7, 49.1, 57.4, 63.1],
            "ocimene": [0, 2.3, 4.5, 5.3, 6.0, 6.0, 5.9, 5.1, 3.8],
            "pyronene": [0, 0.4, 0.7, 1.1, 1.5, 1.9, 2.2, 2.6, 2.9],
            "dimer": [0, 1.75, 2.8, 5.8, 9.3, 12.0, 17.0, 21.0, 25.7],
        },
        dtype=float,
    )
    initial = log.iloc[0, 1:].to_dict()
    priors = dict.fromkeys(["k1", "k2", "k3", "k4", "k5"], (0, 1))
    return Problem(
        "Alpha-pinene", rates, sensors, initial, log, 1000, priors, (1e-8, 1), np.asarray, squares, 20.5
    )


def squares(errors):
    return np.sum(errors**2)


def boehm(folder):
    """The dimers of STAT5 (Boehm et al., 2014), in minutes. The least negative log likelihood is 138.22."""

    def rates(epo, A, B, AA, AB, BB, nAA, nAB, nBB, decay, out_mixed, out_pure, in_mixed, in_pure, phos):
        active, volumes = 1.25e-7 * epo * phos, 0.45 / 1.4
        return {
            "epo": -decay * epo,
            "A": volumes * (2 * out_pure * nAA + out_mixed * nAB) - active * A * (2 * A + B),
            "B": volumes * (2 * out_pure * nBB + out_mixed * nAB) - active * B * (2 * B + A),
            "AA": active * A * A - in_pure * AA,
            "AB": active * A * B - in_mixed * AB,
            "BB": active * B * B - in_pure * BB,
            "nAA": in_pure * AA / volumes - out_pure * nAA,
            "nAB": in_mixed * AB / volumes - out_mixed * nAB,
            "nBB": in_pure * BB / volumes - out_pure * nBB,
        }

    def sensors(epo, A, B, AA, AB, BB, nAA, nAB, nBB):
        bound_a, bound_b = AB + 2 * 0.107 * AA, AB + 2 * 0.893 * BB
        all_a, all_b = bound_a + 0.107 * A, bound_b + 0.893 * B
        return {
            "pSTAT5A_rel": 100 * bound_a / all_a,
            "pSTAT5B_rel": 100 * bound_b / all_b,
            "rSTAT5A_rel": 100 * all_a / (all_a + all_b),
        }

    def weighted(errors):
        sd = np.sqrt(np.mean(errors**2, axis=0))
        return errors / sd * np.exp(np.log(sd).mean())

    def objective(errors):
        return len(errors) / 2 * np.sum(np.log(2 * np.pi * np.e * np.mean(errors**2, axis=0)))

    table = pd.read_csv(Path(folder) / "measurementData_Boehm_JProteomeRes2014.tsv", sep="\t")
    log = table.pivot(index="time", columns="observableId", values="measurement").reset_index()
    initial = {"epo": 1.0, "A": 207.6 * 0.693, "B": 207.6 * 0.307}
    initial |= dict.fromkeys(["AA", "AB", "BB", "nAA", "nAB", "nBB"], 0.0)
    box, names = (1e-5, 1e5), ["decay", "out_mixed", "out_pure", "in_mixed", "in_pure", "phos"]
    priors = dict.fromkeys(names, stats.loguniform(*box))
    return Problem("Boehm", rates, sensors, initial, log, 2.5, priors, box, weighted, objective, 138.32)


def compare(problem):
    """A row for the plain fit and one for the default, each against as many starts as are equally sure."""
    chance, start_seconds, _ = problem.trials(problem.scipy, SCIPY_STARTS)
    for discrepancy in (False, True):
        rate, own, objective = problem.trials(lambda rng: problem.identify(rng, discrepancy), FITS)  # noqa: B023
        with np.errstate(divide="ignore"):
            starts = max(np.ceil(math.log1p(-min(rate, HIGHEST_RATE)) / np.log1p(-chance)), 1)
        theirs = float(starts * start_seconds)
        ours = [problem.name, discrepancy, f"{objective:.2f}", f"{rate:.0%}", own]
        yield [*ours, f"{chance:.0%}", f"{starts:.0f}", theirs, theirs / own]


if __name__ == "__main__":
    problems = [pinene(), *map(boehm, sys.argv[1:])]
    header = ["Problem", "discrepancy", "Objective", "Successes", "identify, CPU s"]
    header += ["SciPy's successes a start", "Its starts", "SciPy, CPU s", "Speed-up"]
    for problem in problems:
        print_table(header, list(compare(problem)))
