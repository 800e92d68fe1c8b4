"""The user's decision, restated on a growing set of designs, so that it can be solved under many beliefs."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from bhmopt.decisions.integration.integrals import Integrals, Rule
from bhmopt.decisions.integration.normals import Normals
from bhmopt.decisions.integration.unknowns import Numbers
from bhmopt.decisions.search.integrity import require_intact
from bhmopt.decisions.search.program import StochasticProgram
from bhmopt.decisions.source import require_predictor
from bhmopt.errors import ModelError, SolveError, listing
from bhmopt.experiments.belief import JointBelief, require_learnable
from bhmopt.experiments.optimum import Optima, cost_of_staying, optima
from bhmopt.experiments.outputs import Beliefs, BlockOutputs, block_outputs, set_inputs
from bhmopt.experiments.projection import FEASIBLE, OfDesigns, projected
from bhmopt.experiments.rows import Rows, Values
from bhmopt.numerics.quadrature import spread_points

#: For each block: the means, as (beliefs, designs, outputs), and the covariances that go with them.
Scenario = Mapping[Any, tuple[np.ndarray, np.ndarray]]

# A design at which a row has no value loses to every other.
_UNUSABLE = 1e6
#: With a smaller share of possible designs than this, the search adds some.
_ENOUGH_POSSIBLE = 0.25


class Designs:
    """Reads the model, and changes nothing in it."""

    def __init__(self, model: Any, predictor: Any, rng: np.random.Generator) -> None:
        program = StochasticProgram(model)
        if not program.blocks:
            raise ModelError(
                "The model has no active bo.UncertainBlock, so no experiment could change its decision."
            )
        require_intact(program)
        self.rows, self.beliefs = Rows(program), Beliefs()
        self.blocks = list(dict.fromkeys(risk.owner for risk in self.rows.risks.values()))
        #: The predictor that the experiments are for.
        self.belief = self._taught(predictor)
        probes = self._filled(8, rng)
        values, outputs = self._evaluated(probes)
        x = np.vstack([each.x for own in outputs.values() for each, _ in own.uses])
        self.belief.match_means(rng.permutation(x)[: len(probes)])
        self.rows.find_slacks(values | self._measures(values, _as_believed(outputs), 1))
        self.near, self.far = self.rows.ranges()
        self.spans = np.where(np.ptp(self.near, axis=0) > 0, np.ptp(self.near, axis=0), 1.0)
        self.points, self.values, self.outputs = self._usable(self._filled(48 + 24 * len(self.spans), rng))
        if not len(self.points):
            raise ModelError(
                "The objective or a constraint has no value at any design that was tried. Bound the "
                "decisions to where the predictor and the model's own functions are defined."
            )
        rows = self._rows(self.as_believed(), 1)[:, 0]
        low, high = np.quantile(rows, [0.1, 0.9], axis=1)
        sizes = np.abs(rows).max(axis=1)
        #: Each row's spread over the designs.
        self.scales = np.where(high - low > 1e-9 * sizes, high - low, np.where(sizes > 0, sizes, 1.0))
        self._worst = rows[0].max() / self.scales[0]
        # Any values of the measures will do for the rows that hold none.
        measures = self._measures(self.values, self.as_believed(), 1)
        self._any_measures = {name: value[:, :1] for name, value in measures.items()}
        self._is_possible = np.zeros(0, dtype=bool)
        self._link()
        if self.is_possible().mean() < _ENOUGH_POSSIBLE:
            self._add_possible(rng)
        if (doubted := self.belief.predictor.doubted_inputs) is not None and len(self.spans):
            # The doubt about an odd reading is so narrow that the other designs would miss it.
            spans = np.ptp(np.vstack([x, doubted]), axis=0) + 1e-300
            starts = self.points[cdist(doubted / spans, self.inputs()[0] / spans).argmin(axis=1)]
            self.add(self.projected(starts, lambda p: (self.set_inputs(p)[..., 0, :] - doubted) / spans)[0])

    def add(self, points: np.ndarray) -> None:
        points = self.allowed(points)
        distances = cdist(points / self.spans, np.vstack([self.points, points]) / self.spans)
        is_new = ~np.tril(distances < 1e-7, len(self.points) - 1).any(axis=1)
        if is_new.any():
            points, values, outputs = self._usable(points[is_new])
            self.points = np.vstack([self.points, points])
            self.values = {name: np.r_[old, values[name]] for name, old in self.values.items()}
            self.outputs = {block: old + outputs[block] for block, old in self.outputs.items()}
            self._link()

    def allowed(self, points: np.ndarray) -> np.ndarray:
        integer, (low, high) = self.rows.is_integer, self.far
        low, high = np.where(integer, np.ceil(low), low), np.where(integer, np.floor(high), high)
        return np.clip(np.where(integer, points.round(), points), low, high)

    def as_believed(self) -> Scenario:
        return _as_believed(self.outputs)

    def solved(self, scenario: Scenario, now: Optima | None = None) -> Optima:
        """The best decision under each belief. Its cost is in the objective's units, to be minimised.

        Where nothing keeps the limits, it is about that of the worst design. `now` is the present decision.
        """
        count = max(len(mean) for mean, _ in scenario.values())
        rows = self._rows(scenario, count) / self.scales[:, None, None]
        if not (finite := np.isfinite(rows)).all():
            rows = np.where(finite.all(axis=0), rows, _UNUSABLE + abs(self._worst))
        found = optima(rows, self.rows.is_equality[1:], self.neighbours)
        excess = np.where(found.excess > FEASIBLE, found.excess, 0.0)
        cost = np.where(excess > 0, np.minimum(found.cost, self._worst + excess), found.cost)
        if now is not None and not now.excess[0]:
            cost = np.minimum(cost, cost_of_staying(rows, self.rows.is_equality[1:], now))
        return replace(found, cost=cost * self.scales[0], excess=excess)

    def decisions(self, found: Optima) -> np.ndarray:
        return np.einsum("bn,bnd->bd", found.weights, self.points[found.designs])

    def inputs(self, found: Optima | None = None) -> np.ndarray:
        """The predictor's inputs at the designs, or the decisions `found`: (its uses, those, inputs)."""
        x = np.array([each.x for outputs in self.outputs.values() for each, _ in outputs.uses])
        return x if found is None else np.einsum("bn,ubni->ubi", found.weights, x[:, found.designs])

    def set_inputs(self, points: np.ndarray) -> np.ndarray:
        """The inputs that designs (..., decisions) set, as (..., uses, inputs). One fed by a block is 0."""
        count = math.prod(points.shape[:-1])
        values, uses = self.rows.values(points.reshape(count, points.shape[-1])), []
        for block in self.blocks:
            uses += set_inputs(block, self._fed(block, values, count), self.beliefs, self.belief)
        return np.stack(uses, axis=1).reshape(*points.shape[:-1], len(uses), -1)

    def plain_limits(self, points: np.ndarray) -> np.ndarray:
        """The rows that hold no measure at designs (..., decisions), as (..., rows). None may be above 0."""
        count = math.prod(points.shape[:-1])
        values = self.rows.values(points.reshape(count, points.shape[-1]))
        values |= {name: value.repeat(count, axis=1) for name, value in self._any_measures.items()}
        certain = 1 + np.flatnonzero(~self.rows.is_uncertain[1:])
        rows = self.rows.at(values, exact=True)[certain, 0] / self.scales[certain, None]
        rows = np.vstack([rows, -rows[self.rows.is_equality[certain]]])
        return rows.T.reshape(*points.shape[:-1], len(rows))

    def is_possible(self) -> np.ndarray:
        """Whether each design keeps the constraints that hold no measure."""
        if len(self._is_possible) < len(self.points):
            self._is_possible = np.asarray((self.plain_limits(self.points) <= FEASIBLE).all(axis=1))
        return self._is_possible

    def projected(self, points: np.ndarray, gaps: OfDesigns) -> tuple[np.ndarray, np.ndarray]:
        """Designs with small `gaps` and the integers of `points`, and whether each is possible."""
        return projected(points, gaps, self.plain_limits, self.far, self.spans * ~self.rows.is_integer)

    def _add_possible(self, rng: np.random.Generator) -> None:
        """The possible design nearest to each other one, which lies on a limit, and mixtures of those."""
        outside = self.points[~self.is_possible()]
        edge, is_possible = self.projected(outside, lambda points: (points - outside) / self.spans)
        edge = np.vstack([edge[is_possible], self.points[self.is_possible()]])
        if not len(edge):
            raise SolveError(
                "No decision was found that keeps the constraints which hold no risk measure, and no "
                "experiment can change that. bo.solve names the constraints that conflict."
            )
        corners = edge[rng.integers(len(edge), size=(len(outside), 3))]
        inner = self.allowed(np.einsum("pc,pcd->pd", rng.dirichlet(np.ones(3), len(corners)), corners))
        self.add(np.vstack([edge[::-3], inner]))

    def _fed(self, block: Any, values: Values, count: int) -> np.ndarray:
        return np.reshape(self.rows.feed(block, values, (count,)), (-1, count)).T

    def _taught(self, predictor: Any) -> JointBelief:
        found = {belief: block.name for block in self.blocks[::-1] for belief in self.beliefs.behind(block)}
        if not found:
            raise ModelError(
                "Neither the objective nor a constraint holds a risk measure, such as a block's mean or "
                "quantile, so no experiment could change the decision."
            )
        if predictor is None and len(found) > 1:
            raise ModelError(
                f"The model has {len(found)} predictors, in {listing(sorted(set(found.values())))}. Say "
                "which one the experiments are for, with predictor=."
            )
        if predictor is not None:
            require_predictor(predictor, "predictor=")
        belief = next(iter(found)) if predictor is None else self.beliefs.of(predictor)
        if belief not in found:
            raise ModelError(
                "The objective and constraints do not use this predictor. After update, build the model "
                "again on the new one."
            )
        require_learnable(belief.predictor)
        return belief

    def _filled(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The model's own point, and others near the data and over the whole of the bounds in turn."""
        near, far = self.near, self.far = self.rows.ranges()
        size, current = near.shape[1], self.rows.current()
        cube = np.clip(1.2 * spread_points(count, size, shift=rng.random(size)) - 0.1, 0, 1)
        low, high = np.where(np.arange(count)[:, None] % 2, near[:, None], far[:, None])
        current = np.where(np.isnan(current), near.mean(axis=0), current)
        points = self.allowed(np.vstack([current, low + cube * (high - low)]))
        return points[np.sort(np.unique(points, axis=0, return_index=True)[1])] if size else points[:1]

    def _evaluated(self, points: np.ndarray) -> tuple[Values, dict[Any, BlockOutputs]]:
        count = len(points)
        values = {name: np.broadcast_to(value, count) for name, value in self.rows.values(points).items()}
        outputs = {}
        for block in self.blocks:
            outputs[block] = block_outputs(block, self._fed(block, values, count), self.beliefs, self.belief)
        return values, outputs

    def _usable(self, points: np.ndarray) -> tuple[np.ndarray, Values, dict[Any, BlockOutputs]]:
        values, outputs = self._evaluated(points)
        rows = self.rows.at(values | self._measures(values, _as_believed(outputs), 1))
        kept = np.isfinite(rows).all(axis=(0, 1))
        values = {name: value[kept] for name, value in values.items()}
        return points[kept], values, {block: each[kept] for block, each in outputs.items()}

    def _link(self) -> None:
        """Each design's nearest neighbours. Only those with the same integers can be mixed."""
        integer, scaled = self.rows.is_integer, self.points / self.spans
        distances = np.where(cdist(scaled * integer, scaled * integer) > 0, np.inf, cdist(scaled, scaled))
        order = np.argsort(distances, axis=1)[:, : 4 + 8 * np.count_nonzero(~integer)]
        self.neighbours = np.where(np.take_along_axis(distances, order, 1) < np.inf, order, order[:, :1])

    def _rows(self, scenario: Scenario, count: int) -> np.ndarray:
        return self.rows.at(self.values | self._measures(self.values, scenario, count))

    def _measures(self, values: Values, scenario: Scenario, count: int) -> Values:
        found = {}
        for name, risk in self.rows.risks.items():
            signature, (mean, covariance) = risk.owner.source.predictor.signature, scenario[risk.owner]
            shape, outputs = mean.shape[:2], mean.shape[2]
            covariance = np.repeat(covariance, len(mean) // len(covariance), axis=0)
            moments = mean.reshape(1, -1, outputs), covariance.reshape(1, -1, outputs, outputs)
            normals = Normals(signature.outputs, signature.logarithmic, np.ones(1), *moments)
            leaves = [leaf.ravel() for leaf in self.rows.feed(name, values, shape)]
            integrals = Integrals(normals.marginal(risk.measure.formula.arguments), Rule(resolution=1))
            value = risk.measure.estimate(integrals, leaves, Numbers()).value
            found[name] = np.broadcast_to(value.reshape(shape), (count, shape[1]))
        return found


def _as_believed(outputs: Mapping[Any, BlockOutputs]) -> Scenario:
    return {block: (each.mean[None], each.covariance[None]) for block, each in outputs.items()}
