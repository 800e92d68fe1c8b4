"""Long, thin ridges in a posterior, which parameters that the data cannot separate make.

Draws from near a mode never reach the ends of a curved ridge, and their weights do not show it. So extra
optimisations find points along it, which choose coordinates that straighten it and check that it was covered.
"""

from dataclasses import replace

import numpy as np

from bhmopt.calibration.posterior.density import Posterior
from bhmopt.calibration.posterior.mixture import Mixture
from bhmopt.gp.kernels import diagonal
from bhmopt.numerics.ascent import Derivatives, ascend
from bhmopt.numerics.matrices import covariance_factors
from bhmopt.numerics.multistart import Modes

_POINTS = 40  # a few for each tenth of a ridge
# Posteriors narrower than this share of the prior, in every direction, have no room to bend.
_NARROW = 0.05


def straightened(
    posterior: Posterior, modes: Modes, rng: np.random.Generator
) -> tuple[Posterior, Mixture, np.ndarray]:
    """The posterior in the coordinates that suit it best, with its modes and points along its ridge."""
    count = len(posterior.priors)
    laplace = Mixture.around(modes)
    if np.abs(laplace.factors[:, :count]).max() < _NARROW:
        ridge, curvatures = np.empty((0, count)), np.empty(0)
    else:
        ridge, curvatures = _ridge_points(posterior.given(modes.points[0]), rng)
    if len(ridge) > 2 * count:
        theta = posterior.parameters(laplace.means)[0], posterior.parameters(ridge)[0]
        posterior = replace(posterior, priors=_straightest(posterior, ridge, curvatures))
        ridge = posterior.coordinates(theta[1])
        points = np.hstack([posterior.coordinates(theta[0]), laplace.means[:, count:]])
        laplace = Mixture(
            laplace.weights, points, covariance_factors(posterior.derivatives(points).curvature)
        )
    # The searches so far roamed far outside the posterior, where failures mean nothing.
    posterior.tally.clear()
    return posterior, laplace, np.hstack([ridge, np.tile(modes.points[0, count:], (len(ridge), 1))])


def _ridge_points(posterior: Posterior, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Optima under priors tilted to peak at their own draws, which spreads them along a ridge."""
    starts = np.column_stack([rng.choice(prior.quantiles, _POINTS) for prior in posterior.priors])
    tilts = -np.column_stack([prior.derivatives(starts[:, i])[1] for i, prior in enumerate(posterior.priors)])

    def tilted(z: np.ndarray, rows: np.ndarray) -> Derivatives:
        value, gradient, curvature = posterior.derivatives(z)
        return Derivatives(value + np.sum(tilts[rows] * z, axis=1), gradient + tilts[rows], curvature)

    z, (value, _, curvature) = ascend(tilted, starts, tolerance=0.02, steps=30)
    mass = value - np.sum(tilts * z, axis=1) - np.linalg.slogdet(curvature)[1] / 2
    kept = mass > mass.max() - 5 - posterior.dimension
    return z[kept], curvature[kept]


def _straightest(posterior: Posterior, ridge: np.ndarray, curvatures: np.ndarray) -> tuple:
    """Choose each parameter's coordinate, as Box and Cox do, so that one Gaussian fits the ridge best.

    Products and power laws are straight in logarithms, sums in the parameters themselves, and Arrhenius
    laws in one of each.
    """
    theta, slopes = posterior.parameters(ridge)
    options = [prior.alternatives() for prior in posterior.priors]
    coordinates = [[option.coordinate(theta[:, i]) for option in own] for i, own in enumerate(options)]
    # The points lie along the crest. This is the ridge's thickness.
    across = curvatures.copy()
    diagonal(across)[...] += 100
    thickness = slopes[:, :, None] * covariance_factors(across)

    def misfit(choice: tuple[int, ...]) -> float:
        z = np.column_stack([coordinates[i][c] for i, c in enumerate(choice)])
        own = np.column_stack([options[i][c].value(z[:, i])[1] for i, c in enumerate(choice)])
        spread = np.vstack([z - z.mean(axis=0), *(thickness / own[:, :, None]).transpose(0, 2, 1)])
        volume = np.log(np.linalg.svd(spread, compute_uv=False)).sum() + np.log(own).sum(axis=1).mean()
        # The prior's own coordinate has no walls to waste draws on, so another must earn its place.
        return float(volume + 0.25 * np.count_nonzero(choice))

    def improved(choice: tuple[int, ...]) -> tuple[int, ...]:
        for i, own in 2 * list(enumerate(options)):
            choice = min(((*choice[:i], c, *choice[i + 1 :]) for c in range(len(own))), key=misfit)
        return choice

    alike = {tuple(min(c, len(own) - 1) for own in options) for c in range(3)}
    best = min(map(improved, sorted(alike)), key=misfit)
    return tuple(own[c] for own, c in zip(options, best, strict=True))
