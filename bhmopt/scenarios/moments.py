"""The moments that a scenario tree should keep, as arrays, and the linear program that matches them.

Everything here is in standard deviations from the target mean, so no answer depends on units.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from scipy.optimize import linprog

from bhmopt.errors import ModelError, SolveError

KINDS = ("mean", "covariance", "skewness", "kurtosis")
#: The farthest branch, in standard deviations. Its fourth power must stay within what HiGHS accepts.
MAX_OFFSET = 1000.0
Weights = Mapping[str, float | Sequence[float]] | Sequence[float] | None


@dataclass(frozen=True)
class Moment:
    """E[Π zᵢ] over the columns in `factors`: (0, 1) is a covariance, (1, 1, 1) a skewness."""

    factors: tuple[int, ...]

    @property
    def kind(self) -> str:
        return KINDS[len(self.factors) - 1]

    def terms(self, z: np.ndarray) -> np.ndarray:
        """Π zᵢ at each row of `z`."""
        return z[..., self.factors].prod(axis=-1)


def moments_of(outputs: int) -> list[Moment]:
    """The means, the covariances (each pair once), the skewnesses and the kurtoses."""
    columns = range(outputs)
    return [
        *(Moment((i,)) for i in columns),
        *(Moment(pair) for pair in combinations_with_replacement(columns, 2)),
        *(Moment((i,) * order) for order in (3, 4) for i in columns),
    ]


def moment_costs(weights: Weights, outputs: int) -> np.ndarray:
    """The cost of missing each of `moments_of(outputs)` by one.

    A covariance costs twice its weight, because the sum runs over both (i, j) and (j, i).
    """
    if weights is not None and not isinstance(weights, Mapping):
        if np.ndim(weights) != 1 or len(weights) != len(KINDS):
            raise ModelError(f"weights must be a dict or four numbers, for {', '.join(KINDS)}.")
        weights = dict(zip(KINDS, weights, strict=True))
    given = dict(weights or {})
    if unknown := [kind for kind in given if kind not in KINDS]:
        raise ModelError(f"weights names {unknown[0]!r}, but the moments are {', '.join(KINDS)}.")
    table = {}
    for kind in KINDS:
        shape = (outputs, outputs) if kind == "covariance" else (outputs,)
        try:
            table[kind] = np.broadcast_to(np.asarray(given.get(kind, 1.0), dtype=float), shape)
        except (TypeError, ValueError):
            raise ModelError(f"The weight of the {kind} must be a number or have shape {shape}.") from None
        if not np.all(np.isfinite(table[kind]) & (table[kind] >= 0)):
            raise ModelError(f"The weight of the {kind} must be finite and not negative.")
    pairs = table["covariance"] + table["covariance"].T - np.diag(np.diag(table["covariance"]))
    table["covariance"] = pairs[np.triu_indices(outputs)]
    costs = np.concatenate(list(table.values()))
    if not costs.any():
        raise ModelError("Every weight is zero, so there is nothing to match.")
    return costs


def matching_probabilities(offsets: np.ndarray, targets: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Solve min Σ cost · |target − Σₛ pₛ term(offsetₛ)| over probabilities p, for each row of `targets`.

    The programs differ only in their right-hand sides, so a basis that is optimal for one is optimal for
    every other that it keeps feasible. A table of 100,000 targets takes a handful of solves.
    """
    branches, outputs = offsets.shape
    terms = np.array([moment.terms(offsets) for moment in moments_of(outputs)])
    gaps = np.eye(len(terms))
    matrix = np.block([[terms, gaps, -gaps], [np.ones(branches), np.zeros(2 * len(terms))]])
    sides = np.column_stack([targets, np.ones(len(targets))])
    prices = np.r_[np.zeros(branches), costs, costs] / costs.max()

    probabilities = np.zeros((len(targets), branches))
    left = np.arange(len(targets))
    while len(left):
        solution = linprog(prices, A_eq=matrix, b_eq=sides[left[0]], options={"presolve": False})
        if not solution.success:
            raise SolveError("HiGHS could not match the moments. Try branches nearer the mean.")
        probabilities[left[0]] = solution.x[:branches]
        left = left[1:]
        basic = np.flatnonzero(solution.x)
        values = np.zeros((len(left), len(prices)))
        values[:, basic] = sides[left] @ np.linalg.pinv(matrix[:, basic]).T
        feasible = (values.min(axis=1) > -1e-10) & (abs(values @ matrix.T - sides[left]).max(axis=1) < 1e-8)
        probabilities[left[feasible]] = values[feasible, :branches]
        left = left[~feasible]
    probabilities = probabilities.clip(0)
    return probabilities / probabilities.sum(axis=1, keepdims=True)
