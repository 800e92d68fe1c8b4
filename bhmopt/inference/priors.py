"""Priors on a glass box's parameters, each seen from a coordinate that has no bounds and no units."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import expit, log_expit, ndtri

from bhmopt.errors import ModelError

_LEVELS = (np.arange(500) + 0.5) / 500
_STEP = 1e-4


@dataclass(frozen=True)
class Prior:
    """The parameter is a function of u = centre + scale · z, where z has about unit spread.

    That function is logistic between two bounds, exponential from one, and the identity with none.
    """

    low: float
    high: float
    centre: float
    scale: float
    #: The log density of the parameter itself; None if it is uniform.
    log_pdf: Callable[[np.ndarray], np.ndarray] | None
    #: Evenly spaced quantiles of z.
    quantiles: np.ndarray

    @classmethod
    def normal(cls, mean: float, sd: float) -> "Prior":
        return cls(
            -math.inf, math.inf, mean, sd, lambda value: -0.5 * ((value - mean) / sd) ** 2, ndtri(_LEVELS)
        )

    def value(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The parameter at `z`, and its slope there."""
        u, width = self.centre + self.scale * z, self.high - self.low
        if math.isfinite(width):
            return self.low + width * expit(u), self.scale * width * expit(u) * expit(-u)
        if math.isfinite(self.low):
            return self.low + np.exp(u), self.scale * np.exp(u)
        if math.isfinite(self.high):
            return self.high - np.exp(-u), self.scale * np.exp(-u)
        return u, np.full_like(z, self.scale)

    def coordinate(self, value: np.ndarray) -> np.ndarray:
        """The z at which the parameter is `value`."""
        return (_unbounded(value, self.low, self.high) - self.centre) / self.scale

    def log_density(self, z: np.ndarray) -> np.ndarray:
        """The log density of z, up to a constant."""
        if self.log_pdf is None:
            u = self.centre + self.scale * z
            return 2 * log_expit(u) - u
        value, slope = self.value(z)
        return self.log_pdf(value.ravel()).reshape(z.shape) + np.log(slope)

    def derivatives(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`log_density`, its slope, and its downward curvature kept positive."""
        below, at, above = self.log_density(z + np.array([[-_STEP], [0], [_STEP]]))
        slope, curvature = (above - below) / (2 * _STEP), (2 * at - above - below) / _STEP**2
        # Within a step of a wall, differences are infinite.
        return (
            at,
            np.nan_to_num(slope, posinf=0, neginf=0),
            np.maximum(np.nan_to_num(curvature, posinf=0), 0.5),
        )


def read_prior(name: str, given: Any) -> Prior:
    """A prior from `(low, high)`, a `scipy.stats` distribution or a PyMC one."""
    if isinstance(given, tuple | list | np.ndarray):
        if len(given) != 2 or not all(isinstance(end, Real) and math.isfinite(end) for end in given):
            raise ModelError(f"The prior of {name!r} must be two finite numbers (low, high), not {given!r}.")
        low, high = map(float, given)
        if not low < high:
            raise ModelError(f"The prior of {name!r} is {given!r}, but low must be below high.")
        return _prior(name, low, high, None, low + (high - low) * _LEVELS)
    if type(given).__module__.startswith("pytensor"):
        return _from_pymc(name, given)
    if hasattr(given, "logpdf") and hasattr(given, "support"):
        try:
            low, high = map(float, given.support())
        except TypeError as error:
            raise ModelError(f"The prior of {name!r} must be one distribution with its arguments.") from error
        quantiles = (getattr(given, "ppf", None) or given.icdf)(_LEVELS)
        # SciPy's newer classes have a density even if they are discrete.
        if np.any(quantiles % 1):
            return _prior(name, low, high, given.logpdf, quantiles)
    raise ModelError(
        f"The prior of {name!r} must be (low, high), or a continuous scipy.stats or PyMC distribution of one "
        f"variable, not {given!r}. Write a known value into the glass box."
    )


@np.errstate(all="ignore")
def _unbounded(value: np.ndarray, low: float, high: float) -> np.ndarray:
    if math.isinf(low):
        return value if math.isinf(high) else -np.log(high - value)
    return np.log(value - low) - (np.log(high - value) if math.isfinite(high) else 0)


def _prior(name: str, low: float, high: float, log_pdf: Any, quantiles: np.ndarray) -> Prior:
    u = np.atleast_1d(_unbounded(quantiles, low, high))
    u = u[np.isfinite(u)]
    if len(u) < 10 or u[0] == u[-1]:
        raise ModelError(f"The prior of {name!r} is not a valid distribution. Check its arguments.")
    below, centre, above = np.quantile(u, [0.16, 0.5, 0.84])
    scale = (above - below) / 2
    return Prior(low, high, centre, scale, log_pdf, (u - centre) / scale)


def _from_pymc(name: str, variable: Any) -> Prior:
    from bhmopt.inference.pymc_priors import describe_distribution

    low, high, log_pdf, draws = describe_distribution(name, variable)
    return _prior(name, low, high, log_pdf, np.quantile(draws, _LEVELS))
