"""A model's function as a polynomial about some values."""

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.batched import BatchedFunction
from bhmopt.dynamics.compiled import ModelFunction


class TaylorSeries:
    """Linear in the values at `columns`, and quadratic among those that are also `curved`.

    Only the terms that can differ from zero are kept.
    """

    def __init__(self, function: ModelFunction, columns: list[int], curved: list[int]) -> None:
        slopes = ca.jacobian(function.results, function.values[columns])
        # A term is a result, two factors and a coefficient. The factor after the last column is 1.
        one = len(columns)
        terms = [(k, one, one, result) for k, result in enumerate(ca.vertsplit(function.results))]
        terms += [(k, i, one, slopes[k, i]) for k, i in zip(*slopes.sparsity().get_triplet(), strict=True)]
        bent = [i for i, column in enumerate(columns) if column in curved]
        for position, i in enumerate(bent):
            for j in bent[position:]:
                second = ca.jacobian(slopes[:, i], function.values[columns[j]]) / (2 if i == j else 1)
                terms += [(k, i, j, second[k]) for k in second.row()]
        results, self._first, self._second, coefficients = map(list, zip(*terms, strict=True))
        #: (terms, results): which result each term adds to.
        self.sums = np.eye(function.results.numel())[results]
        self._coefficients = BatchedFunction([function.values], [ca.vcat(coefficients)])

    def coefficients(self, values: np.ndarray) -> np.ndarray:
        """(rows, terms), about each row of `values`."""
        return self._coefficients(values.T)[0].T

    def powers(self, distances: np.ndarray) -> np.ndarray:
        """What the coefficients multiply (rows, terms), at `distances` (rows, columns) from those values."""
        factors = np.column_stack([distances, np.ones(len(distances))])
        return factors[:, self._first] * factors[:, self._second]
