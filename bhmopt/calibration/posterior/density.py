"""The posterior over a glass box's parameters under independent noise."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bhmopt.calibration.posterior.likelihood import WhiteNoise
from bhmopt.deadline import check_time
from bhmopt.gp.kernels import diagonal
from bhmopt.inference.priors import Prior
from bhmopt.numerics.ascent import Derivatives
from bhmopt.physics.base import GlassBox

_BATCH_ENTRIES = 500_000  # 4 MB an array keeps memory flat at any number of draws


@dataclass(frozen=True, eq=False)
class Posterior:
    """A log density on unbounded coordinates z: the parameters', then those of any noise that is learned.

    Every method takes a batch, one point a row. Where the glass box has no value the density is zero.
    """

    glass_box: GlassBox
    #: The distinct rows of the glass box's inputs.
    x: np.ndarray
    priors: tuple[Prior, ...]
    #: For each measured output, its position among the glass box's outputs, and its likelihood.
    columns: tuple[int, ...]
    likelihoods: tuple[WhiteNoise, ...]
    #: How many points were "evaluated", and at how many the glass box "failed".
    tally: Counter[str] = field(default_factory=Counter, kw_only=True)

    @cached_property
    def blocks(self) -> list[np.ndarray]:
        """The position in z of each output's noise, if it has one."""
        ends = len(self.priors) + np.cumsum([one.learned for one in self.likelihoods])
        return [np.arange(end - one.learned, end) for end, one in zip(ends, self.likelihoods, strict=True)]

    @property
    def dimension(self) -> int:
        return len(self.priors) + sum(map(len, self.blocks))

    def parameters(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """θ, and dθ/dz."""
        values, slopes = zip(*(prior.value(z[:, i]) for i, prior in enumerate(self.priors)), strict=True)
        return np.array(values).T, np.array(slopes).T

    def coordinates(self, theta: np.ndarray) -> np.ndarray:
        return np.column_stack([prior.coordinate(theta[:, i]) for i, prior in enumerate(self.priors)])

    def given(self, z: np.ndarray) -> "Posterior":
        """The posterior of the parameters alone, with the noise of the single point `z`."""
        fixed = (one.fixed_at(z[block]) for one, block in zip(self.likelihoods, self.blocks, strict=True))
        return replace(self, likelihoods=tuple(fixed))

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
        for likelihood, block, own in zip(self.likelihoods, self.blocks, residuals, strict=True):
            total = total + likelihood.log_density(own, z[:, block])
        return np.where(np.isfinite(total), total, -np.inf)

    @np.errstate(all="ignore")
    def evaluate(self, z: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The parameters' log prior, or −∞ where the glass box has no value, and each output's residuals."""
        prior = np.sum([prior.log_density(z[:, i]) for i, prior in enumerate(self.priors)], axis=0)
        residuals = [np.zeros((len(z), len(one.data.y))) for one in self.likelihoods]
        if len(allowed := np.flatnonzero(np.isfinite(prior))):
            found = self.residuals(self.parameters(z[allowed])[0])
            valid = self.count(found)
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
            (residuals, jacobian[:, one.data.rows, column] * link[..., None] * slopes[:, None, :])
            for (residuals, link), one, column in zip(
                self._by_output(values), self.likelihoods, self.columns, strict=True
            )
        ]

    @np.errstate(all="ignore")
    def derivatives(self, z: np.ndarray) -> Derivatives:
        count, gradient, curvature = len(self.priors), np.zeros(z.shape), np.zeros((*z.shape, z.shape[1]))
        value, gradient[:, :count], diagonal(curvature)[:, :count] = self.prior_derivatives(z)
        linearized = self.linearized(z)
        self.count([residuals[np.isfinite(value)] for residuals, _ in linearized])
        for likelihood, block, pair in zip(self.likelihoods, self.blocks, linearized, strict=True):
            own, at = likelihood.derivatives(*pair, z[:, block]), np.r_[:count, block]
            value += own.value
            gradient[:, at] += own.gradient
            curvature[:, at[:, None], at] += own.curvature
        return Derivatives.checked(value, gradient, curvature)

    def _by_output(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each output's residuals, and the slope of its link."""
        for likelihood, column in zip(self.likelihoods, self.columns, strict=True):
            data, own = likelihood.data, values[:, likelihood.data.rows, column]
            yield (data.y - np.log(own), 1 / own) if data.logarithmic else (data.y - own, np.ones(1))

    def count(self, residuals: list[np.ndarray]) -> np.ndarray:
        """Whether the glass box has a value at each point, which also goes into the tally."""
        valid = np.all([np.abs(own).max(axis=1) < 1e120 for own in residuals], axis=0)
        self.tally.update(evaluated=len(valid), failed=int(np.sum(~valid)))
        return valid
