"""Points of the outputs' distribution that move with the inputs, for the scenarios of a second stage."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri, softmax
from scipy.stats import qmc

from bhmopt.decisions.integration.approximation import FEW_MEMBERS
from bhmopt.decisions.integration.normals import Normals
from bhmopt.decisions.integration.sampling import weighted_quantile
from bhmopt.decisions.integration.smoothing import BANDWIDTH, is_exact, needs_smoothing
from bhmopt.decisions.integration.unknowns import Numbers, Unknowns, Variables
from bhmopt.decisions.source import Source, current_point
from bhmopt.expressions import BlockAlgebra, objects
from bhmopt.numerics.compression import keeping_moments, reweight
from bhmopt.numerics.quadrature import spread_points, stretched_points
from bhmopt.predictors.prediction import mixture_quantile

#: Of members that are dear, the few are chosen from this many.
_MOST_DEAR_MEMBERS = 500
#: The standard score at which the sample ends, and the one beyond which the tail's mean is that.
REACH, _EDGE = 4.0, 3.7622
#: Sampling a wider normal puts about three times as many points beyond 2.5 standard deviations.
_INFLATION = 1.25
_CHUNK_ENTRIES = 250_000
#: A scenario follows its slopes at x₀ for about this share of each input's range.
_TRUST = 0.2


def normal_sample(dimension: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Weighted standard scores (count, dimension), with the right mean and covariance.

    One dimension gets an even grid, and a point for each tail. More get Sobol points of a wider normal.
    """
    if dimension == 1:
        edges = np.linspace(-_EDGE, _EDGE, count - 1)
        scores = np.concatenate([[-REACH], (edges[1:] + edges[:-1]) / 2, [REACH]])[:, None]
        weights = np.diff(ndtr(edges), prepend=0, append=1)
    else:
        cube = qmc.Sobol(dimension, rng=0).random_base2((count - 1).bit_length())[:count]
        inflation = _INFLATION ** min(1, 3 / dimension)
        scores = np.clip(inflation * ndtri(cube), -REACH, REACH)
        weights = np.exp((inflation**-2 - 1) * (scores**2).sum(axis=1) / 2)
    weights /= weights.sum()
    matched = reweight(weights, _two_moments(scores))
    return scores, matched if (matched > 0).all() else weights


def _two_moments(scores: np.ndarray) -> np.ndarray:
    rows, columns = np.triu_indices(scores.shape[1])
    return np.column_stack([scores, scores[:, rows] * scores[:, columns] - (rows == columns)])


def shape_features(scores: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """About `count` kinks, in all directions, that scenarios must integrate before any cost is known."""
    cube = spread_points(count, scores.shape[1] + 1)
    directions = ndtri(cube[:, 1:].clip(1e-9)) + 1e-9
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    kinks = np.maximum(scores @ directions.T - 2.8 * cube[:, 0] ** 1.3, 0)
    means = weights @ kinks
    # A kink in the tail counts for more than its mean, since CVaR and dear failures live there.
    return np.column_stack([(kinks - means) / np.sqrt(means + 1e-4), 30 * _two_moments(scores)])


@dataclass(frozen=True)
class Draw:
    """Points of the mixture, on the log scale for outputs with a log link."""

    values: np.ndarray
    #: (members, points): each member's share of the density.
    membership: np.ndarray


def transported(normals: Normals, scores: np.ndarray) -> Draw:
    """Rosenblatt's map from standard scores to the mixture at one point: each output given those before."""
    size = max(1, _CHUNK_ENTRIES // len(normals.weights))
    parts = [_transported(normals, scores[start : start + size]) for start in range(0, len(scores), size)]
    return Draw(np.vstack([part.values for part in parts]), np.hstack([part.membership for part in parts]))


def _transported(normals: Normals, scores: np.ndarray) -> Draw:
    membership = np.repeat(normals.weights[:, None], len(scores), axis=1)
    values = np.empty(scores.shape)
    residuals: list[np.ndarray] = []
    for i, row in enumerate(normals.cholesky):
        mean, std = normals.mean[..., i] + sum(a * r for a, r in zip(row, residuals, strict=False)), row[i]
        mean, std, _ = np.broadcast_arrays(mean, std, membership)
        values[:, i] = mixture_quantile(membership, mean, std, ndtr(scores[:, i]))
        residuals.append((values[:, i] - mean) / std)
        membership = softmax(np.log(membership + 1e-300) - np.log(std) - residuals[i] ** 2 / 2, axis=0)
    return Draw(values, membership)


def _unsmoothed(values: np.ndarray, wide: Normals, true: Normals) -> np.ndarray:
    """The values of one output that have the same ranks under `true` as these have under `wide`."""
    found, exact = [], is_exact(true)
    for part in np.array_split(values, 1 + len(values) * len(true.weights) // _CHUNK_ENTRIES):
        levels = (wide.weights @ ndtr((part - wide.mean[..., 0]) / wide.cholesky[0][0])).clip(1e-9, 1 - 1e-9)
        if exact:
            found.append(weighted_quantile(true.mean[:, 0, 0], true.weights, levels))
        else:
            mean, std, _ = np.broadcast_arrays(true.mean[..., 0], true.cholesky[0][0], levels)
            found.append(mixture_quantile(true.weights, mean, std, levels))
    return np.concatenate(found)


class MovingPoints:
    """A weighted sample of the outputs, and a formula in the inputs for any of its points:

        y[s](x) = μ(x) + L(x) (z[s] + G[s] h(x − x₀)).

    μ and L Lᵀ are the mean and covariance of a few weighted members. z and G make each point, and its slopes,
    those of the whole posterior at the expansion point x₀; h is a tanh that ends their say far from there.
    A few members with no spread of their own are themselves the sample.
    """

    def __init__(self, source: Source, outputs: tuple[str, ...], count: int, block: Any) -> None:
        self.source, self.outputs = source, outputs
        self.low, self.high = source.ranges()
        normals = self._whole_posterior(self.point())
        self.logarithmic = normals.logarithmic
        _, between, within = (np.diagonal(np.atleast_2d(moment[0])) for moment in normals.moments)
        self.scales = np.where(between + within > 0, np.sqrt(np.abs(between + within)), 1.0)
        self.discrete = len(source.weights) <= FEW_MEMBERS and not within.any()
        # Draws with next to no spread of their own would make the quantiles a staircase.
        self.bandwidth = BANDWIDTH * bool(needs_smoothing(normals).any())
        self.scores, self.weights = normal_sample(len(outputs), count)
        if self.discrete:
            self.scores, self.weights = np.zeros((len(source.weights), len(outputs))), source.weights
        self.rows, self.member_weights = self._few_members()
        self.xp = BlockAlgebra(block)
        self.unknowns = Variables(self.xp)
        normals = source.expressions(self.rows, self.member_weights, self.xp).marginal(outputs)
        self.frame = self._frame(normals, self.unknowns)
        self.initialize()

    def point(self) -> np.ndarray:
        return current_point(self.source.inputs, self.low, self.high)

    def initialize(self) -> tuple[np.ndarray, np.ndarray]:
        """Set the variables of the frame, and return its values."""
        numbers = Numbers()
        frame = self._frame_at(self.point(), numbers)
        self.xp.initialize()
        self.unknowns.assign(numbers.values)
        return frame

    def draw(self, x: np.ndarray, chosen: Any = slice(None), *, smoothed: bool = False) -> Draw:
        """Points of the sample at `x`, from the whole posterior. Only `smoothed` ones have steady slopes."""
        normals = self._whole_posterior(x)
        if self.discrete:
            return Draw(normals.mean[chosen, 0], np.eye(len(self.weights))[:, chosen])
        wide = normals.smoothed(self.bandwidth)
        draw = transported(wide, self.scores[chosen])
        if smoothed or not self.bandwidth:
            return draw
        columns = zip(self.outputs, draw.values.T, strict=True)
        values = [_unsmoothed(y, wide.marginal([name]), normals.marginal([name])) for name, y in columns]
        return Draw(np.column_stack(values), draw.membership)

    def physical(self, values: np.ndarray) -> np.ndarray:
        return np.where(self.logarithmic, np.exp(values * self.logarithmic), values)

    def formulas(self, chosen: np.ndarray, x: np.ndarray, xp: BlockAlgebra, *, slopes: bool) -> np.ndarray:
        """Expressions (chosen, outputs) for those points in physical units, exact at `x`."""
        centre, factor = self.frame
        if self.discrete:
            values = centre[chosen] * self.scales
        else:
            scores = here = self._standardised(x, chosen, smoothed=False)
            if slopes and self.bandwidth:
                here = self._standardised(x, chosen)
            for i in np.flatnonzero(self.low < self.high) if slopes else ():
                span = self.high[i] - self.low[i]
                step = 1e-4 * (-1 if x[i] > self.low[i] + span / 2 else 1)
                slope = (self._standardised(x + step * span * np.eye(len(x))[i], chosen) - here) / step
                if np.abs(slope).max() > 1e-3:
                    move = xp.tanh((self.source.inputs[i] - float(x[i])) / float(_TRUST * span))
                    scores = scores + _TRUST * slope * objects([xp.named("move", move)])
            values = (centre + xp.matmul(scores.astype(object), factor.T)) * self.scales
        values[:, self.logarithmic] = xp.exp(values[:, self.logarithmic])
        return values

    def _standardised(self, x: np.ndarray, chosen: np.ndarray, smoothed: bool = True) -> np.ndarray:
        centre, factor = self._frame_at(x, Numbers())
        gaps = self.draw(x, chosen, smoothed=smoothed).values / self.scales - centre
        return np.linalg.lstsq(factor, gaps.T, rcond=1e-7)[0].T

    def _whole_posterior(self, x: np.ndarray) -> Normals:
        normals = self.source.normals(x[None]).marginal(self.outputs)
        if not np.isfinite(normals.mean).all():
            raise self.source.no_value(x, "prediction")
        return normals

    def _frame_at(self, x: np.ndarray, numbers: Numbers) -> tuple[np.ndarray, np.ndarray]:
        normals = self.source.normals(x[None], self.rows, self.member_weights)
        return self._frame(normals.marginal(self.outputs), numbers)

    def _frame(self, normals: Normals, unknowns: Unknowns) -> tuple[np.ndarray, np.ndarray]:
        """μ and L in units of `scales`. Every scenario uses them, so variables keep that short."""
        factor = np.zeros((len(self.outputs),) * 2, dtype=object if normals.xp.symbolic else float)
        if self.discrete:
            return unknowns.define("scaled_mean", normals.mean[:, 0] / self.scales), factor
        matched = normals.matched()
        entries = np.hstack(
            [np.ravel(e) / self.scales[i] for i, row in enumerate(matched.cholesky) for e in row]
        )
        factor[np.tril_indices(len(factor))] = unknowns.define("scaled_factor", entries)
        return unknowns.define("scaled_mean", matched.mean[0] / self.scales), factor

    @np.errstate(all="ignore")
    def _few_members(self) -> tuple[np.ndarray, np.ndarray]:
        """Members with the posterior's mean and covariance over the inputs' ranges."""
        weights = self.source.weights
        if len(weights) <= FEW_MEMBERS:
            return np.arange(len(weights)), weights
        rows, weights = self.source.affordable(_MOST_DEAR_MEMBERS)
        count = 24 if self.source.is_dear else 64
        cube = stretched_points(count, len(self.low))
        points = np.vstack([self.point(), self.low + cube * (self.high - self.low)])
        normals = self.source.normals(points, rows, weights).marginal(self.outputs)
        most = count * 2 // 3
        few = keeping_moments(normals.mean, [normals.covariance], weights, tolerance=5e-3, limit=most)
        # Members that agree at every point are all as good as the first.
        return (rows[few[0]], few[1]) if few else (rows[:1], np.ones(1))
