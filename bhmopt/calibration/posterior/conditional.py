"""The posterior of the glass box's parameters, with no linearisation, given sets of hyperparameters.

The sets were drawn with the glass box linearised. Each is weighted here by its exact likelihood over its
linearised one, which corrects for that.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bhmopt.calibration.posterior.density import Posterior
from bhmopt.gp.kernels import diagonal
from bhmopt.gp.whitening import Whitening
from bhmopt.numerics.ascent import Derivatives
from bhmopt.numerics.matrices import covariance_factors


@dataclass(frozen=True, eq=False)
class Conditional(Posterior):
    """Its own methods take each point in a set of its own. Those that it inherits ignore the sets."""

    whitening: Whitening
    #: (sets, parameters): what each set adds to the precision of a varying parameter's prior.
    precisions: np.ndarray
    #: What each set adds to the log density: its log weight, over its linearised likelihood.
    offsets: np.ndarray
    #: Whether the sets were chosen with the glass box linearised. If not, their weights need no cap.
    is_capped: bool = True
    #: Whether the draws weigh the sets. If not, Laplace's method does, which leaves less to the seed.
    draws_weigh: bool = True

    @classmethod
    def of(
        cls, fit: Posterior, whitening: Whitening, precisions: np.ndarray, at: np.ndarray
    ) -> "Conditional":
        """`at` is the point where the glass box was linearised."""
        count = len(precisions)
        own = cls(
            fit.glass_box, fit.x, fit.priors, fit.columns, fit.data, whitening, precisions, np.zeros(count)
        )
        value, gradient, curvature = own.derivatives_in(np.tile(at, (count, 1)), np.arange(count))
        factors = covariance_factors(curvature)
        evidence = value + np.sum((gradient[:, None] @ factors) ** 2, axis=(1, 2)) / 2
        return replace(own, offsets=-evidence - np.linalg.slogdet(factors)[1])

    @cached_property
    def sets(self) -> np.ndarray:
        return np.arange(len(self.offsets))

    @np.errstate(all="ignore")
    def log_density_in(self, z: np.ndarray, sets: np.ndarray) -> np.ndarray:
        prior, residuals = self.evaluate(z)
        misfit = np.sum(self.whitening.apply(np.hstack(residuals), sets) ** 2, axis=1)
        value = prior + self.offsets[sets] - (misfit + np.sum(self.precisions[sets] * z**2, axis=1)) / 2
        return np.where(np.isfinite(value), value, -np.inf)

    def columns_at(self, z: np.ndarray) -> np.ndarray:
        """The residuals, then η's slope in each coordinate: (points, 1 + parameters, residuals)."""
        return np.concatenate([np.dstack([r[..., None], j]) for r, j in self.linearized(z)], axis=1).mT

    @np.errstate(all="ignore")
    def derivatives_in(
        self, z: np.ndarray, sets: np.ndarray, columns: np.ndarray | None = None
    ) -> Derivatives:
        whitened = self.whitening.apply(self.columns_at(z) if columns is None else columns, sets)
        gram, extra = whitened @ whitened.mT, self.precisions[sets]
        value, gradient, curvature = self.prior_derivatives(z)
        diagonal(gram)[:, 1:] += curvature + extra
        value = value + self.offsets[sets] - (gram[:, 0, 0] + np.sum(extra * z**2, axis=1)) / 2
        return Derivatives.checked(value, gradient + gram[:, 0, 1:] - extra * z, gram[:, 1:, 1:])

    @np.errstate(all="ignore")
    def gradient_in(
        self, z: np.ndarray, sets: np.ndarray, columns: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first two of `derivatives_in`, which cost far less, given the `columns_at` the points."""
        extra = self.precisions[sets] * z
        whitened = self.whitening.apply(columns[:, 0], sets)
        value, gradient, _ = self.prior_derivatives(z)
        value = value + self.offsets[sets] - (np.sum(whitened**2, axis=1) + np.sum(extra * z, axis=1)) / 2
        solved = self.whitening.apply(whitened, sets, transposed=True)
        gradient = gradient - extra + (columns[:, 1:] @ solved[..., None])[..., 0]
        valid = np.isfinite(value + gradient.sum(axis=1))
        return np.where(valid, value, -np.inf), np.where(valid[:, None], gradient, 0)
