"""A Gaussian process through one output of a simulator's runs.

Coordinates are the inputs x, then the parameters θ, as shares of their ranges. The correlation is a product,
k(x, x′) · k(θ, θ′), so that all posterior draws share the first factor, and the second is a number.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import qr
from scipy.spatial.distance import cdist

from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.gp.conditioning import Conditioning, pivots
from bhmopt.gp.kernels import correlation, correlation_and_decay, correlations_between
from bhmopt.storage import Caching, stored

# The error is exact at this many settings of the inputs, and cautious beyond. Each adds as many Pyomo terms.
_MOST_SETTINGS = 200
_PIVOT_TOLERANCE = 1e-13  # a hundredth of the least nugget
_LOGARITHMIC = 1e3  # arcsinh of this times g is log g plus a constant, to 1e-6, and is defined for g ≤ 0


def warped(shares: np.ndarray, warps: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
    """log(1 + (eʷ − 1) v) / w, which is v for a small w, and a logarithmic scale for a large one."""
    return (xp.arcsinh(_LOGARITHMIC * (1 + np.expm1(warps) * shares)) - np.arcsinh(_LOGARITHMIC)) / warps


@stored("EmulatedOutput", "kernel inputs shares responses logarithmic warps lengths nugget nuggets variance")
@dataclass(frozen=True, eq=False)
class EmulatedOutput(Caching):
    kernel: str
    #: How many of the coordinates are inputs.
    inputs: int
    #: The runs that gave this output, and its value or, if `logarithmic`, the logarithm of that.
    shares: np.ndarray
    responses: np.ndarray
    logarithmic: bool
    warps: np.ndarray
    lengths: np.ndarray
    #: As shares of `variance`: the simulator's numerical noise, and what each run is allowed to miss by.
    nugget: float
    nuggets: np.ndarray
    variance: float

    def values(self, x: np.ndarray, theta: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        """(draws, points)"""
        if theta.dtype == object or not xp.symbolic:
            weights = self._correlations(theta, self._theta, self._runs[:, self._theta], xp) * self._weights
            across = self._correlations(x, self._x, self._runs[:, self._x], xp)
        else:
            # Runs at one setting of the inputs share a term.
            settings, setting = self._settings
            weights = self._correlations(theta, self._theta, self._runs[:, self._theta]) * self._weights
            weights = weights @ (setting[:, None] == np.arange(len(settings)))
            across = self._correlations(x, self._x, settings, xp)
        mean = xp.named("emulated", xp.matmul(weights, across.T) + self.responses.mean())
        return xp.exp(mean) if self.logarithmic else mean

    def slopes(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values, and their derivatives in θ as (draws, points, parameters)."""
        draws = self._coordinates(theta, self._theta)
        runs = self._runs[:, self._theta]
        warps = self.warps[self._theta]
        r2 = cdist(draws, runs, "sqeuclidean")
        rates = correlation_and_decay(self.kernel, r2)[1] * self._weights
        across = self._correlations(x, self._x, self._runs[:, self._x])
        slopes = np.dstack([(rates * (runs[:, i] - draws[:, [i]])) @ across.T for i in range(len(warps))])
        stretch = np.expm1(warps) / np.hypot(1 + np.expm1(warps) * theta, 1 / _LOGARITHMIC)
        slopes *= (stretch / warps / self.lengths[self._theta])[:, None]
        values = self.values(x, theta)
        return values, slopes * values[..., None] if self.logarithmic else slopes

    def covariance(self, shares: np.ndarray) -> np.ndarray:
        """Of the error in the response, between the rows of `shares`. It leaves out the numerical noise."""
        points = self._coordinates(shares, slice(None))
        explained = self._given.whitened(self._between(self._runs, points))
        return self.variance * (self._between(points, points) - explained.T @ explained)

    def error(self, theta: np.ndarray) -> "EmulatorError":
        """The error in the response as a function of the inputs, on average over the rows of `theta`."""
        settings = self._settings[0]
        order, rank = pivots(self._kernel(settings, settings), _PIVOT_TOLERANCE)
        support = settings[order[: min(rank, _MOST_SETTINGS)]]
        square = self._kernel(support, support) + _PIVOT_TOLERANCE * np.eye(len(support))
        basis = Conditioning(square).whitened(np.eye(len(support)))
        features = self._kernel(self._runs[:, self._x], support) @ basis.T
        left = np.eye(len(support))
        for along in self._correlations(theta, self._theta, self._runs[:, self._theta]):
            explained = self._given.whitened(along[:, None] * features)
            left -= explained.T @ explained / len(theta)
        sizes, directions = np.linalg.eigh(left)
        return EmulatorError(self, support, basis, qr((directions * sizes.clip(0) ** 0.5).T, mode="r")[0])

    def standardised_errors(self) -> np.ndarray:
        """Each run's error over its stated size, when all runs with its parameters are left out."""
        inverse = self._given.precision()
        groups = np.unique(self.shares[:, self._theta], axis=0, return_inverse=True)[1].ravel()
        errors = np.empty(len(groups))
        for group in range(groups.max() + 1):
            own = np.flatnonzero(groups == group)
            covariance = np.linalg.inv(inverse[np.ix_(own, own)])
            errors[own] = (
                covariance @ self._weights[own] / np.sqrt(self.variance * np.abs(np.diag(covariance)))
            )
        return errors

    @property
    def _x(self) -> slice:
        return slice(self.inputs)

    @property
    def _theta(self) -> slice:
        return slice(self.inputs, None)

    @cached_property
    def _runs(self) -> np.ndarray:
        return self._coordinates(self.shares, slice(None))

    @cached_property
    def _settings(self) -> tuple[np.ndarray, np.ndarray]:
        settings, setting = np.unique(self._runs[:, self._x], axis=0, return_inverse=True)
        return settings, setting.ravel()

    @cached_property
    def _given(self) -> Conditioning:
        return Conditioning(self._between(self._runs, self._runs) + np.diag(self.nuggets))

    @cached_property
    def _weights(self) -> np.ndarray:
        return self._given.solved(self.responses - self.responses.mean())

    def _coordinates(self, shares: np.ndarray, part: slice, xp: Algebra = NUMBERS) -> np.ndarray:
        return xp.named("emulator_input", warped(shares, self.warps[part], xp) / self.lengths[part])

    def _kernel(self, left: np.ndarray, right: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        r2 = (
            xp.sum((left[:, None] - right) ** 2, axis=2) if xp.symbolic else cdist(left, right, "sqeuclidean")
        )
        return xp.named("emulator_kernel", correlation(self.kernel, r2, xp))

    def _correlations(
        self, shares: np.ndarray, part: slice, others: np.ndarray, xp: Algebra = NUMBERS
    ) -> np.ndarray:
        return self._kernel(self._coordinates(shares, part, xp), others, xp)

    def _between(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        x, theta = self._x, self._theta
        return self._kernel(left[:, x], right[:, x]) * self._kernel(left[:, theta], right[:, theta])


@dataclass(frozen=True, eq=False)
class EmulatorError:
    """With b(x) = basis · k(support, x), the correlation is k(x, x′) − bᵀb′ + (root b)ᵀ root b′."""

    output: EmulatedOutput
    support: np.ndarray
    basis: np.ndarray
    root: np.ndarray

    def covariance(self, x: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        """Between the points of each group, for `x` of shape (groups, points, inputs)."""
        output = self.output
        flat = x.reshape(-1, x.shape[2])
        u = output._coordinates(flat, output._x, xp)
        features = xp.named("emulator_feature", xp.matmul(output._kernel(u, self.support, xp), self.basis.T))
        left = xp.named("emulator_left", xp.matmul(features, self.root.T))
        u, features, left = (part.reshape(*x.shape[:2], -1) for part in (u, features, left))
        lengths = np.ones((1, x.shape[2]))
        prior = 1.0 if x.shape[1] == 1 else correlations_between(output.kernel, u, u, lengths, xp)[0]
        unexplained = prior - xp.matmul(features, features.mT) + xp.matmul(left, left.mT)
        return output.variance * (unexplained + output.nugget * np.eye(x.shape[1]))
