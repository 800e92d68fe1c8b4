"""Experiments that keep the model's limits on the plant, with a stated probability."""

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import ndtri
from scipy.stats import qmc

from bhmopt.decisions.flowsheets.predictor import Flowsheet
from bhmopt.errors import ModelError, SolveError
from bhmopt.experiments.belief import representatives
from bhmopt.experiments.designs import Designs
from bhmopt.experiments.projection import slopes_of
from bhmopt.experiments.region import RunRegion
from bhmopt.expressions import NUMBERS
from bhmopt.gp.kernels import diagonal

#: The sample has about this many breaches at the limit, which gives the risk to a tenth of itself.
_BREACHES, _MEMBERS = 100, 1024
_BISECTIONS, _CLIMBS = 4, 4
_MOST_ENTRIES = 200_000


class SafeRuns:
    """Each measure is replaced by what one run would give, and all constraints must then hold together.

    The runs are drawn from the predictor itself, and not from the Gaussian that stands in for it.
    """

    def __init__(self, designs: Designs, level: float, rng: np.random.Generator) -> None:
        self.designs, self.level, self.predictor = designs, level, designs.belief.predictor
        rows = designs.rows
        for block in designs.blocks:
            if isinstance(block.source.predictor, Flowsheet) or not designs.outputs[block].uses:
                raise ModelError(
                    f"safe= needs every limit to follow from one run's own outputs, but '{block.name}' joins "
                    "blocks or has another predictor. State the run's limits in a model with one block."
                )
        # With several blocks, a constraint between their inputs says nothing of one run.
        self.limits = ~rows.is_equality & (rows.is_uncertain | (len(designs.blocks) == 1))
        self.limits[0] = False
        if not (self.limits & rows.is_uncertain).any():
            raise ModelError("safe= keeps the model's limits, but no inequality holds a risk measure.")
        self.best = designs.decisions(designs.solved(designs.as_believed()))[0]
        size = 2 ** int(np.ceil(np.log2(_BREACHES / (1 - level))))
        self.members, weights = representatives(self.predictor, max(_MEMBERS, size // 2))
        cube = qmc.Sobol(1 + len(self.predictor.outputs), rng=rng).random(size)
        self.picks = np.searchsorted(np.cumsum(weights)[:-1], cube[:, 0])
        self.scores = ndtri(cube[:, 1:].clip(1e-12))
        self.known = np.zeros((0, len(self.predictor.inputs)))

    def probability(self, x: np.ndarray) -> np.ndarray:
        size = max(1, _MOST_ENTRIES // len(self.scores))
        return np.concatenate([self._probability(x[i : i + size]) for i in range(0, len(x), size)])

    def restricted(self, region: RunRegion, x: np.ndarray, count: int, rng: np.random.Generator) -> RunRegion:
        """`region` without its unsafe candidates. In a box, find some safe points, starting from `x`."""
        x = x if region.table is None else region.table.to_numpy()
        found = self.probability(x)
        for climb in range(_CLIMBS if region.table is None else 0):
            if found.max() < self.level:
                steps = 0.2 / 2**climb * region.spans * rng.normal(size=(32, x.shape[1]))
                more = region.nearest(x[np.argsort(-found)[:4]].repeat(8, axis=0) + steps)
                x, found = np.vstack([x, more]), np.r_[found, self.probability(more)]
        self.known = x[is_safe := found >= self.level]
        if not is_safe.any():
            row = region.frame(x[[found.argmax()]]).iloc[0]
            at = ", ".join(f"{k} = {v}" if isinstance(v, str) else f"{k} = {v:.5g}" for k, v in row.items())
            raise SolveError(
                f"No run keeps the limits with probability {self.level:g}. The safest that was found, at "
                f"{at}, has {found.max():.3f}. Lower safe=, or widen the bounds or candidates."
            )
        if region.table is not None and is_safe.sum() < count:
            raise SolveError(f"Only {is_safe.sum()} of the candidates are safe, and count is {count}.")
        return region if region.table is None else replace(region, table=region.table[is_safe])

    def pulled_in(self, x: np.ndarray, region: RunRegion) -> np.ndarray:
        """Each unsafe point is moved towards the nearest safe one, until it is safe too."""
        if region.table is not None:
            return x
        is_safe = self.probability(x) >= self.level
        self.known, outside = np.vstack([self.known, x[is_safe]]), x[~is_safe]
        inside = self.known[cdist(outside / region.spans, self.known / region.spans).argmin(axis=1)]
        for _ in range(_BISECTIONS if len(outside) else 0):
            middle = region.nearest((inside + outside) / 2)
            holds = (self.probability(middle) >= self.level)[:, None]
            inside, outside = np.where(holds, middle, inside), np.where(holds, outside, middle)
        self.known = np.vstack([self.known, inside])
        return np.vstack([x[is_safe], inside])

    def _probability(self, x: np.ndarray) -> np.ndarray:
        rows, shape, drawn = self.designs.rows, (len(self.scores), len(x)), {}
        values, gaussians = rows.values(self._designs_at(x)), self.predictor.gaussians(x, self.members)
        for noise in {block.source.noise for block in self.designs.blocks}:
            covariance = np.nan_to_num(gaussians.covariance(noise))
            diagonal(covariance)[...] = 1.000001 * diagonal(covariance).clip(0) + 1e-300
            roots = np.linalg.cholesky(covariance)[self.picks % len(covariance)]
            y = gaussians.mean[self.picks] + np.einsum("spij,sj->spi", roots, self.scores)
            y = np.where(self.predictor.signature.logarithmic, np.exp(y), y)
            drawn[noise] = dict(zip(self.predictor.outputs, np.moveaxis(y, 2, 0), strict=True))
        measures = {}
        for name, risk in rows.risks.items():
            leaves = rows.feed(name, values, shape[1:])
            value = risk.measure.formula.evaluate(drawn[risk.owner.source.noise], NUMBERS, leaves)[""]
            measures[name] = np.broadcast_to(risk.measure.of_one_run(value), shape)
        excess = rows.at(values | {name: value.astype(float) for name, value in measures.items()}, exact=True)
        holds = excess[self.limits] <= 1e-9 * self.designs.scales[self.limits, None, None]
        return (holds.all(axis=0) & np.isfinite(y).all(axis=2)).mean(axis=0)

    def _designs_at(self, x: np.ndarray) -> np.ndarray:
        """The designs nearest to the best one that give every block these inputs, by Gauss–Newton steps."""
        designs = self.designs
        spans = np.ptp(designs.inputs(), axis=(0, 1))

        def gaps(points: np.ndarray) -> np.ndarray:
            scaled = (designs.set_inputs(points) - x[:, None]) / np.where(spans > 0, spans, np.inf)
            return np.nan_to_num(scaled.reshape(*points.shape[:-1], -1))

        points = np.tile(self.best, (len(x), 1))
        for _ in range(6 if len(self.best) else 0):
            gap, slopes = slopes_of(gaps, points, designs.spans)
            if np.abs(gap).max() < 1e-9:
                break
            points = points - (np.linalg.pinv(slopes, 1e-6) @ gap[..., None])[..., 0] * designs.spans
        return points
