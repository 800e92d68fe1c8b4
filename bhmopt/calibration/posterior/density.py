"""The posterior over a glass box's parameters under independent noise of the likeliest size."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from bhmopt.calibration.posterior.likelihood import Observations
from bhmopt.deadline import check_time
from bhmopt.gp.kernels import diagonal
from bhmopt.inference.priors import Prior
from bhmopt.numerics.ascent import Derivatives
from bhmopt.physics.base import GlassBox

_BATCH_ENTRIES = 500_000  # 4 MB an array keeps memory flat at any number of draws


@dataclass(frozen=True, eq=False)
class Posterior:
    """A log density on unbounded coordinates z: the log prior, less (n/2) log SSE for each output.

    Every method takes a batch, one point a row. Where the glass box has no value the density is zero.
    """

    glass_box: GlassBox
    #: The distinct rows of the glass box's inputs.
    x: np.ndarray
    priors: tuple[Prior, ...]
    #: For each measured output, its position among the glass box's outputs, and its data.
    columns: tuple[int, ...]
    data: tuple[Observations, ...]
    #: How many points were "evaluated", and at how many the glass box "failed".
    tally: Counter[str] = field(default_factory=Counter, kw_only=True)

    def parameters(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """θ, and dθ/dz."""
        values, slopes = zip(*(prior.value(z[:, i]) for i, prior in enumerate(self.priors)), strict=True)
        return np.array(values).T, np.array(slopes).T

    def coordinates(self, theta: np.ndarray) -> np.ndarray:
        return np.column_stack([prior.coordinate(theta[:, i]) for i, prior in enumerate(self.priors)])

    @np.errstate(all="ignore")
    def residuals(self, theta: np.ndarray) -> list[np.ndarray]:
        """y − η(θ) for each output, of shape (points, rows)."""
        check_time()
        values = self.glass_box.values(self.x, theta)
        return [residuals for residuals, _ in self._by_output(values)]

    @np.errstate(all="ignore")
    def log_density(self, z: np.ndarray) -> np.ndarray:
        pieces = 1 + len(z) * len(self.x) * len(self.glass_box.outputs) // _BATCH_ENTRIES
        return np.concatenate([self._log_density(piece) for piece in np.array_split(z, min(pieces, len(z)))])

    def _log_density(self, z: np.ndarray) -> np.ndarray:
        total, residuals = self.evaluate(z)
        for data, misses in zip(self.data, residuals, strict=True):
            total = total - data.total / 2 * np.log(data.noise_variance(misses))
        return np.where(np.isfinite(total), total, -np.inf)

    @np.errstate(all="ignore")
    def evaluate(self, z: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The parameters' log prior, or −∞ where the glass box has no value, and each output's residuals."""
        prior = np.sum([prior.log_density(z[:, i]) for i, prior in enumerate(self.priors)], axis=0)
        residuals = [np.zeros((len(z), len(data.y))) for data in self.data]
        if len(allowed := np.flatnonzero(np.isfinite(prior))):
            found = self.residuals(self.parameters(z[allowed])[0])
            valid = np.abs(np.hstack(found)).max(axis=1) < 1e120
            self.tally.update(evaluated=len(valid), failed=int(np.sum(~valid)))
            prior[allowed[~valid]] = -np.inf
            for whole, own in zip(residuals, found, strict=True):
                whole[allowed[valid]] = own[valid]
        return np.where(np.isfinite(prior), prior, -np.inf), residuals

    @np.errstate(all="ignore")
    def prior_derivatives(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The parameters' log prior, its gradient, and its downward curvature in each coordinate."""
        value, slope, curvature = np.array(
            [prior.derivatives(z[:, i]) for i, prior in enumerate(self.priors)]
        ).transpose(1, 2, 0)
        return value.sum(axis=1), slope, curvature

    @np.errstate(all="ignore")
    def linearized(self, z: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each output, its residuals and the Jacobian of η in the parameters' coordinates."""
        check_time()
        theta, slopes = self.parameters(z)
        values, jacobian = self.glass_box.sensitivities(self.x, theta)
        return [
            (residuals, jacobian[:, data.rows, column] * link[..., None] * slopes[:, None, :])
            for (residuals, link), data, column in zip(
                self._by_output(values), self.data, self.columns, strict=True
            )
        ]

    @np.errstate(all="ignore")
    def derivatives(self, z: np.ndarray) -> Derivatives:
        """With Gauss and Newton's curvature."""
        curvature = np.zeros((*z.shape, z.shape[1]))
        value, gradient, diagonal(curvature)[...] = self.prior_derivatives(z)
        for data, (residuals, jacobian) in zip(self.data, self.linearized(z), strict=True):
            variance = data.noise_variance(residuals)
            weighted = jacobian.mT * (data.counts / variance[:, None])[:, None]
            value -= data.total / 2 * np.log(variance)
            gradient += (weighted @ residuals[..., None])[..., 0]
            curvature += weighted @ jacobian
        return Derivatives.checked(value, gradient, curvature)

    def _by_output(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each output's residuals, and the slope of its link."""
        for data, column in zip(self.data, self.columns, strict=True):
            fitted = values[:, data.rows, column]
            yield (data.y - np.log(fitted), 1 / fitted) if data.logarithmic else (data.y - fitted, np.ones(1))
