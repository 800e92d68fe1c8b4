"""Moment matching as a Pyomo block: probabilities for given points that keep the moments of a sample."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo

from bhmopt.data.tables import numeric_table
from bhmopt.display import Report
from bhmopt.errors import DataError, LimitError, ModelError, SolveError, listing
from bhmopt.expressions.algebra import assign
from bhmopt.scenarios.branches import MAX_BRANCHES
from bhmopt.scenarios.moments import MAX_OFFSET, Weights, matching_probabilities, moment_costs, moments_of
from bhmopt.solver.plugin.any_solver import run_solver

MAX_TERMS = 1_000_000
#: Ten times HiGHS's feasibility tolerance.
MATCHED = 1e-6


@dataclass(frozen=True, repr=False, eq=False)
class MomentMatch(Report):
    """Points with probabilities, and how well they keep a sample's moments."""

    points: pd.DataFrame
    probabilities: pd.Series
    #: The weighted sum of the absolute gaps in `moments`.
    error: float
    #: Each moment's `target`, its `matched` value and the `gap`, in standard deviations of the samples.
    moments: pd.DataFrame
    #: The solved Pyomo model.
    model: Any

    @property
    def unmatched(self) -> pd.DataFrame:
        """The rows of `moments` that the points could not reproduce."""
        return self.moments[self.moments["gap"].abs() > MATCHED]

    def _report(self) -> list[str | pd.DataFrame]:
        table = pd.concat([self.points, self.probabilities], axis=1)
        if self.unmatched.empty:
            return [f"{len(table)} points match every moment", table]
        headline = f"{len(table)} points, with an error of {self.error:.4g}"
        return [headline, table, "Not matched:", self.unmatched]


def match_moments(
    points: Any, samples: Any, *, weights: Weights = None, method: str = "linear"
) -> MomentMatch:
    """Probabilities for the rows of `points` that keep the first four moments of `samples`.

    With z the points in standard deviations from the samples' mean, it solves

        min Σₖ weightₖ (underₖ + overₖ)    s.t.    Σₛ pₛ termₖ(zₛ − c) + underₖ − overₖ = targetₖ,

    where p is a probability vector, and k runs over the means, covariances, skewnesses and kurtoses.

    Args:
        points: A row for each branch, and a column for each output.
        samples: Draws with those columns.
        weights: For `"mean"`, `"covariance"`, `"skewness"` and `"kurtosis"`, by name or in that order.
            Each is 1 unless given, and may be an array with a value for each column (or pair of columns).
        method: `"linear"` centres on the target mean (c = 0), which makes an LP that HiGHS solves.
            `"nonconvex"` is the form of Bao et al., with c = Σ pₛ zₛ; Ipopt finds a local optimum of it,
            starting from the LP's answer.
    """
    if method not in ("linear", "nonconvex"):
        raise ModelError(f"method must be 'linear' or 'nonconvex', not {method!r}.")
    points = numeric_table(points, "points")
    columns = list(points.columns)
    moments, costs = moments_of(len(columns)), moment_costs(weights, len(columns))
    if len(points) * len(moments) > MAX_TERMS:
        raise LimitError(
            f"{len(points):,} points and {len(moments):,} moments make more than {MAX_TERMS:,} terms. "
            "Use fewer points or fewer columns."
        )
    centre, scale, targets = _sample_moments(numeric_table(samples, "samples", columns=columns))
    z = (points.to_numpy() - centre) / scale
    if abs(z).max() > MAX_OFFSET:
        row, column = np.unravel_index(abs(z).argmax(), z.shape)
        raise DataError(
            f"Column {columns[column]!r} of points is {abs(z).max():.3g} standard deviations from the "
            f"samples' mean in row {points.index[row]}. Are both tables in the same units?"
        )

    model = _model(z, targets, costs, nonconvex=False)
    _solve(model, "highs")
    if method == "nonconvex":
        start, model = model, _model(z, targets, costs, nonconvex=True)
        for variable in start.component_objects(pyo.Var):
            model.component(variable.name).set_values(variable.extract_values(), skip_validation=True)
        assign(model.centre.values(), [p.value for p in start.probability.values()] @ z)
        _solve(model, "bhmopt_ipopt", tol=1e-10)

    p = np.array([variable.value for variable in model.probability.values()]).clip(0)
    p /= p.sum()
    centred = z - p @ z if method == "nonconvex" else z
    matched = np.array([p @ each.terms(z if each.kind == "mean" else centred) for each in moments])
    names = [(each.kind, ", ".join(columns[i] for i in dict.fromkeys(each.factors))) for each in moments]
    table = pd.DataFrame(
        {"target": targets, "matched": matched, "gap": matched - targets},
        index=pd.MultiIndex.from_tuples(names, names=["moment", "of"]),
    )
    probabilities = pd.Series(p, index=points.index, name="probability")
    return MomentMatch(points, probabilities, float(costs @ abs(matched - targets)), table, model)


def fewest_branches(samples: Any, *, tolerance: float, weights: Weights = None) -> MomentMatch:
    """The smallest of the standard designs whose `match_moments` error on `samples` is within `tolerance`.

    The designs are the mean alone; 3, 5 and 7 Gauss–Hermite points on the diagonal; the mean with the corners
    at ±√3σ; and lattices with 3 to 15 Gauss–Hermite points a side. Points with no probability are dropped.
    """
    if not tolerance >= 0:
        raise ModelError(f"tolerance must not be negative, but it is {tolerance!r}.")
    samples = numeric_table(samples, "samples")
    centre, scale, targets = _sample_moments(samples)
    costs = moment_costs(weights, len(centre))
    trials = []
    for z in _designs(len(centre)):
        p = matching_probabilities(z, targets[None], costs)[0]
        error = costs @ abs(np.array([p @ each.terms(z) for each in moments_of(len(centre))]) - targets)
        trials.append((error, z[p > 1e-12]))
    enough = [z for error, z in trials if error <= tolerance + MATCHED]
    if not enough:
        raise ModelError(
            f"No design comes within the tolerance {tolerance:g}: the least error is "
            f"{min(error for error, _ in trials):.4g}. Raise it, or give points of your own to match_moments."
        )
    points = pd.DataFrame(centre + scale * min(enough, key=len), columns=samples.columns)
    return match_moments(points, samples, weights=weights)


def _designs(outputs: int) -> Iterator[np.ndarray]:
    lines = {count: np.polynomial.hermite_e.hermegauss(count)[0] for count in (1, 3, 5, 7, 9, 15)}
    for count in (1, 3, 5, 7):
        yield lines[count][:, None].repeat(outputs, axis=1)
    if 2**outputs < MAX_BRANCHES:
        yield np.array([np.zeros(outputs), *product(lines[3][::2], repeat=outputs)])
    for count, line in lines.items():
        if 1 < count**outputs <= MAX_BRANCHES:
            yield np.array(list(product(line, repeat=outputs)))


def _sample_moments(samples: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, the standard deviation, and the moments of the standardised samples."""
    values = samples.to_numpy()
    if constant := list(samples.columns[np.ptp(values, axis=0) == 0]):
        raise DataError(f"The samples of {listing(constant)} do not vary, so they need no scenarios.")
    centre, scale = values.mean(axis=0), values.std(axis=0)
    z = (values - centre) / scale
    return centre, scale, np.array([each.terms(z).mean() for each in moments_of(len(centre))])


def _model(z: np.ndarray, targets: np.ndarray, costs: np.ndarray, *, nonconvex: bool) -> Any:
    moments = moments_of(z.shape[1])
    model = pyo.ConcreteModel("moment matching")
    model.branches = pyo.Set(initialize=range(len(z)))
    model.moments = pyo.Set(initialize=range(len(moments)))
    model.probability = pyo.Var(model.branches, within=pyo.NonNegativeReals)
    model.under = pyo.Var(model.moments, within=pyo.NonNegativeReals)
    model.over = pyo.Var(model.moments, within=pyo.NonNegativeReals)

    def expectation(values: Any) -> Any:
        return pyo.quicksum(p * value for p, value in zip(model.probability.values(), values, strict=True))

    if nonconvex:
        model.centre = pyo.Var(range(z.shape[1]))
        means = {i: model.centre[i] == expectation(column) for i, column in enumerate(z.T.tolist())}
        model.centring = pyo.Constraint(list(means), rule=means)

    def match(_: Any, k: int) -> Any:
        terms = moments[k].terms(z).tolist()
        if nonconvex and moments[k].kind != "mean":
            terms = [pyo.prod(row[i] - model.centre[i] for i in moments[k].factors) for row in z.tolist()]
        return expectation(terms) + model.under[k] - model.over[k] == targets[k]

    model.total = pyo.Constraint(expr=pyo.quicksum(model.probability.values()) == 1)
    model.match = pyo.Constraint(model.moments, rule=match)
    model.error = pyo.Objective(expr=sum(costs[k] * (model.under[k] + model.over[k]) for k in model.moments))
    return model


def _solve(model: Any, solver: str, **options: float) -> None:
    end = run_solver(pyo.SolverFactory(solver, options=options), model)
    if not end.optimal:
        raise SolveError(f"Moment matching ended with {end.status}. Try points nearer the mean.")
