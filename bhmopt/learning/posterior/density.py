"""The posterior over a glass box's parameters and every output's hyperparameters, for both samplers."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bhmopt.learning.posterior.likelihood import Derivatives, Likelihood
from bhmopt.learning.posterior.priors import Prior
from bhmopt.predictors.glass_boxes.function import GlassBox

_BATCH_ENTRIES = 500_000  # 4 MB an array keeps memory flat at any number of draws


@dataclass(frozen=True, eq=False)
class Posterior:
    """A log density on unbounded coordinates z: the parameters', then each output's free hyperparameters'.

    Every method takes a batch, one point a row. Where the glass box has no value the density is zero.
    """

    glass_box: GlassBox
    #: The distinct rows of the glass box's inputs.
    x: np.ndarray
    priors: tuple[Prior, ...]
    #: For each measured output, its position among the glass box's outputs, and its likelihood.
    columns: tuple[int, ...]
    likelihoods: tuple[Likelihood, ...]
    #: How many points were "evaluated", and at how many the glass box "failed".
    tally: Counter[str] = field(default_factory=Counter)

    @cached_property
    def blocks(self) -> list[np.ndarray]:
        """The positions in z of each output's hyperparameters."""
        ends = len(self.priors) + np.cumsum([len(likelihood.free) for likelihood in self.likelihoods])
        return [np.arange(end - len(one.free), end) for end, one in zip(ends, self.likelihoods, strict=True)]

    @property
    def dimension(self) -> int:
        return len(self.priors) + sum(map(len, self.blocks))

    @cached_property
    def scales(self) -> np.ndarray:
        """How far a unit step in each coordinate goes: a prior's spread, or this much in a logarithm."""
        return np.concatenate([np.ones(len(self.priors)), *(one.width[one.free] for one in self.likelihoods)])

    def parameters(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """θ, and dθ/dz."""
        values, slopes = zip(*(prior.value(z[:, i]) for i, prior in enumerate(self.priors)), strict=True)
        return np.array(values).T, np.array(slopes).T

    def coordinates(self, theta: np.ndarray) -> np.ndarray:
        return np.column_stack([prior.coordinate(theta[:, i]) for i, prior in enumerate(self.priors)])

    def given(self, z: np.ndarray) -> "Posterior":
        """The posterior of the parameters alone, with the hyperparameters of the single point `z`."""
        fixed = (one.fixed_at(z[block]) for one, block in zip(self.likelihoods, self.blocks, strict=True))
        return replace(self, likelihoods=tuple(fixed))

    @np.errstate(all="ignore")
    def residuals(self, theta: np.ndarray) -> list[np.ndarray]:
        """y − η(θ) for each output, of shape (points, rows)."""
        values = self.glass_box.values(self.x, theta)
        return [residuals for residuals, _ in self._by_output(values)]

    @np.errstate(all="ignore")
    def log_density(self, z: np.ndarray) -> np.ndarray:
        pieces = 1 + len(z) * len(self.x) * len(self.glass_box.outputs) // _BATCH_ENTRIES
        return np.concatenate([self._log_density(piece) for piece in np.array_split(z, min(pieces, len(z)))])

    def _log_density(self, z: np.ndarray) -> np.ndarray:
        prior = np.sum([prior.log_density(z[:, i]) for i, prior in enumerate(self.priors)], axis=0)
        total, allowed = np.full(len(z), -np.inf), np.flatnonzero(np.isfinite(prior))
        if len(allowed):
            residuals = self.residuals(self.parameters(z[allowed])[0])
            valid = self._count(residuals)
            kept = allowed[valid]
            total[kept] = prior[kept]
            for likelihood, block, own in zip(self.likelihoods, self.blocks, residuals, strict=True):
                hyper = z[kept][:, block]
                total[kept] += likelihood.log_likelihood(own[valid], hyper) + likelihood.log_prior(hyper)[0]
        return np.where(np.isfinite(total), total, -np.inf)

    @np.errstate(all="ignore")
    def linearized(self, z: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each output, its residuals and the Jacobian of η in the parameters' coordinates."""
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
        count, size = len(self.priors), z.shape[1]
        value, gradient, curvature = (
            np.zeros(len(z)),
            np.zeros(z.shape),
            np.tile(np.eye(size), (len(z), 1, 1)),
        )
        for i, prior in enumerate(self.priors):
            density, gradient[:, i], curvature[:, i, i] = prior.derivatives(z[:, i])
            value += density
        linearized = self.linearized(z)
        self._count([residuals[np.isfinite(value)] for residuals, _ in linearized])
        for likelihood, block, pair in zip(self.likelihoods, self.blocks, linearized, strict=True):
            own = likelihood.derivatives(*pair, z[:, block])
            # The chain rule from the likelihood's own variables to z.
            chain = np.eye(own.gradient.shape[1], size)
            chain[count:] = 0
            chain[count + likelihood.free, block] = likelihood.width[likelihood.free]
            density, gradient[:, block] = likelihood.log_prior(z[:, block])
            value += own.value + density
            gradient += own.gradient @ chain
            curvature += chain.T @ own.curvature @ chain
        failed = ~np.isfinite(value + gradient.sum(axis=1) + curvature.sum(axis=(1, 2)))
        value[failed], gradient[failed], curvature[failed] = -np.inf, 0, np.eye(size)
        return Derivatives(value, gradient, curvature)

    def _by_output(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each output's residuals, and the slope of its link."""
        for likelihood, column in zip(self.likelihoods, self.columns, strict=True):
            data, own = likelihood.data, values[:, likelihood.data.rows, column]
            yield (data.y - np.log(own), 1 / own) if data.logarithmic else (data.y - own, np.ones(1))

    def _count(self, residuals: list[np.ndarray]) -> np.ndarray:
        valid = np.all([np.abs(own).max(axis=1) < 1e120 for own in residuals], axis=0)
        self.tally.update(evaluated=len(valid), failed=int(np.sum(~valid)))
        return valid
