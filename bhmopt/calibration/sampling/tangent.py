"""Coordinates in which the parameters' posterior is nearly standard normal, even along a curved ridge.

They are the whitened residuals and the prior's scores, projected on their tangent plane at one point.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from bhmopt.calibration.posterior.conditional import Conditional
from bhmopt.numerics.iteration import iterate


@dataclass(frozen=True, eq=False)
class Tangent:
    """u = projections · (residuals at the point − residuals) + shifts · (z − point).

    Every array has a row for each point, which has its own set of hyperparameters.
    """

    posterior: Conditional
    sets: np.ndarray
    points: np.ndarray
    #: R, with RᵀR the curvature. Near the point, u = R (z − point).
    roots: np.ndarray
    projections: np.ndarray
    shifts: np.ndarray
    #: `Conditional.columns_at` the points.
    columns: np.ndarray

    @classmethod
    @np.errstate(all="ignore")
    def at(cls, posterior: Conditional, z: np.ndarray, sets: np.ndarray) -> Self:
        columns = posterior.columns_at(z)
        prior = np.sqrt(posterior.prior_derivatives(z)[2] + posterior.precisions[sets])[:, None]
        whitened, count = posterior.whitening.apply(columns[:, 1:], sets), columns.shape[2]
        basis, roots = np.linalg.qr(np.concatenate([whitened.mT, prior * np.eye(z.shape[1])], axis=1))
        projections = posterior.whitening.apply(basis[:, :count].mT, sets, transposed=True)
        return cls(posterior, sets, z, roots, projections, basis[:, count:].mT * prior, columns)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[rows] for field in fields(self)[1:]})

    def value_and_centre(self) -> tuple[np.ndarray, np.ndarray]:
        """The log density at each point, and the u at which the linear model there puts the mean."""
        value, gradient = self.posterior.gradient_in(self.points, self.sets, self.columns)
        return value, np.linalg.solve(self.roots.mT, gradient[..., None])[..., 0]

    def coordinates(self, z: np.ndarray, columns: np.ndarray, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        """u and du/dz of each row of `z`, which has those `columns`, seen from the points `rows`."""
        projections, shifts = self.projections[rows], self.shifts[rows]
        u = projections @ (self.columns[rows, 0] - columns[:, 0])[..., None]
        u += shifts @ (z - self.points[rows])[..., None]
        return u[..., 0], projections @ columns[:, 1:].mT + shifts

    @np.errstate(all="ignore")
    def solve(self, u: np.ndarray, rows: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The z with the coordinates `u`, by Newton's method, and log |det du/dz| there, or NaN if none."""
        z = self.points[rows] + (np.linalg.inv(self.roots)[rows] @ u[..., None])[..., 0]
        volume = np.full(len(u), np.nan)

        def advance(
            _: int, moving: np.ndarray, last: np.ndarray, last_error: np.ndarray
        ) -> tuple[np.ndarray, ...]:
            here = z[moving]
            reached, jacobian = self.coordinates(here, self.posterior.columns_at(here), rows[moving])
            miss = u[moving] - reached
            error = np.linalg.norm(miss, axis=1)
            log_size = np.linalg.slogdet(jacobian)[1]
            usable = np.isfinite(error + log_size)
            # A hundredth of a standard deviation changes no weight that matters.
            done = usable & (error < 0.01)
            volume[moving[done]] = log_size[done]
            step = np.zeros(miss.shape)
            step[usable] = np.linalg.solve(jacobian[usable], miss[usable, :, None])[..., 0]
            step /= np.maximum(1, np.abs(step).max(axis=1, keepdims=True))
            better = usable & (error < 2 * last_error)
            last[better], last_error[better] = here[better], error[better]
            z[moving] = np.where(better[:, None], here + step, (here + last) / 2)
            return ~done, last, last_error

        iterate(advance, steps, self.points[rows], np.full(len(u), np.inf))
        return z, volume
