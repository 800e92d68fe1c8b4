"""How a predictor's mismatch enters the tree: frozen at the present, linearised, or embedded."""

from typing import Any

import numpy as np

from bhmopt.control.estimation.belief import Belief
from bhmopt.control.estimation.watched import WATCHED_STEPS
from bhmopt.control.planning.evidence import Evidence
from bhmopt.control.planning.growth import Growth, PredictorErrors, leading_weights
from bhmopt.control.planning.margins import BranchPaths
from bhmopt.control.planning.optimizer import Optimizer
from bhmopt.control.planning.survey import Survey
from bhmopt.control.planning.treatments import Line, Tightened
from bhmopt.control.tracking import Tracker
from bhmopt.errors import LimitError, SolveError
from bhmopt.predictors.gaussians import Linearization, mixture_moments
from bhmopt.scenarios.branches import Branches
from bhmopt.scenarios.grid import ScenarioGrid

MAX_EMBEDDED = 2_000


class Learned(Tightened):
    def __init__(self, tracker: Tracker, branches: Branches) -> None:
        super().__init__(tracker, None, branches)
        self.matrix = tracker.matrix
        self.moved = self.moved | self.matrix.any(axis=1)

    def expected(self, record: np.ndarray) -> np.ndarray:
        mean = self.tracker.predictor.moments(self.features.latest(record)).mean
        return mean @ self.matrix.T + self.tracker.bias

    def spread(self, record: np.ndarray) -> np.ndarray:
        model = self.tracker.predictor.linearize(self.features.latest(record)[None])
        return np.abs(self.matrix) @ np.nan_to_num(2 * self.tracker.half_widths(model)[0])


class Frozen(Learned):
    """The paper's scheme: μ ± aσ at the present state and the planned input, added at every step.

    It ignores how the mismatch changes with the input, how its outputs are correlated, and how long it lasts.
    Scenarios beyond `bounds` are clipped, and are then equally likely.
    """

    adaptive = False

    def __init__(self, tracker: Tracker, branches: Branches, bounds: np.ndarray) -> None:
        super().__init__(tracker, branches)
        self.bounds, self.moved = bounds, self.matrix.any(axis=1)

    def solve(self, optimizer: Optimizer, guess: np.ndarray, past: np.ndarray, scales: Survey) -> bool:
        points, probabilities = self._scenarios(self.features.latest(np.vstack([past, guess[0]])))
        clipped, tree = points.clip(*self.bounds), self.block.tree
        if not np.array_equal(clipped, points):
            probabilities = np.full(len(points), 1 / len(points))
        self.block.probabilities.write(tree.probabilities(probabilities))
        offsets = clipped[tree.branch[1:]] if tree.robust_horizon else probabilities @ clipped
        self._set_branches(guess, offsets @ self.matrix.T)
        optimizer.solve()
        return True

    def _scenarios(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        predictor = self.tracker.predictor
        if isinstance(predictor, ScenarioGrid):
            return predictor.lookup(features)
        model = predictor.linearize(features[None])
        return model.mean + self.directions * self.tracker.half_widths(model), self.probabilities


class Linearized(Learned):
    """mismatch[n] = μ(z̄) + J(z̄)(z − z̄) + bias + its branch's offset, with z̄ from the parent in the last plan.

    The plan is solved again until the predictor agrees with that line along it.

    Away from its data a network's variance has no bound. A plan that chases such margins goes further away,
    and ends up swinging between the inputs' limits. So if they cannot be met, it retreats to the variance
    that watching would leave: for the later steps, and then for the first, which leaves the step unsettled.
    """

    #: The belief from which the evidence was last worked out.
    _watched: Belief | None = None

    def solve(self, optimizer: Optimizer, guess: np.ndarray, past: np.ndarray, scales: Survey) -> bool:
        level = self._level
        for first_capped in (self.block.tree.decisions, 1, 0):
            self._level, self._first_capped = level, first_capped
            settled = super().solve(optimizer, guess, past, scales)
            if not (self._may_retreat and optimizer.violations(self.labels)):
                break
        return settled and not self._root_capped

    def _narrowed(self, model: Linearization, x: np.ndarray) -> tuple[np.ndarray, PredictorErrors]:
        """The error that the run has shown at `x`, and the errors that remain after it and any retreat."""
        tracker, first = self.tracker, self._first_capped
        errors = tracker.errors(model)
        lasting, noise, white = (
            np.diagonal(part, axis1=1, axis2=2).clip(0)
            for part in (errors.lasting, model.noise_covariance, tracker.estimator.process_covariance(model))
        )
        # What would be left after a whole window of steps at that point. Sensor noise is no part of it.
        least = np.minimum(lasting, white / WATCHED_STEPS)
        shown, kept = np.zeros(lasting.shape), lasting
        unbounded = (noise > 0) & (not tracker.predictor.members_are_draws)
        if (lasting > least).any() and (evidence := self._evidence()):
            shown, left = evidence.at(x, lasting)
            kept = np.maximum(left, least)
            # A step that no input has yet fixed is planned again, with the evidence from the way there.
            stages = self.block.tree.stage[: len(x), None]
            on_arrival = np.minimum(kept, np.maximum(evidence.latest, white / stages.clip(1)))
            kept = np.where(unbounded & (stages > self.features.depth), on_arrival, kept)
        far = unbounded & (kept > least) & (lasting > noise)
        self._may_retreat = bool(far[:first].any())
        self._root_capped = first == 0 and bool(far[0].any())
        far[:first] = False
        shares = np.divide(np.where(far, least, kept), lasting, out=np.ones(far.shape), where=lasting > 0)
        return shown, errors._replace(lasting=errors.lasting * np.sqrt(shares[:, None] * shares[:, :, None]))

    def _evidence(self) -> Evidence | None:
        if self._watched is not self.tracker.belief:
            self._watched, self._shown = self.tracker.belief, self.tracker.evidence()
        return self._shown

    def _with_mean(self, mismatch: np.ndarray) -> np.ndarray:
        block = self.block
        mean = self._build_mean(block.features(self.features, block.symbols, block.past.symbols))
        return block.algebra.matmul(mean, self.matrix.T)[block.tree.parent[1:]] + mismatch

    def _line(
        self, plan: np.ndarray, past: np.ndarray, scales: Survey, growth: Growth, most_undone: Any
    ) -> Line:
        tracker = self.tracker
        x = self.block.features(self.features, plan, past)
        fractions = self._fractions()
        model = tracker.predictor.linearize(x)
        if not np.isfinite(model.mean.sum() + model.jacobian.sum() + model.model_covariance.sum()):
            raise SolveError("The predictor has no finite value along the plan.")
        (shown, errors), multipliers = self._narrowed(model, x), tracker.multipliers(model)
        branches = BranchPaths(np.zeros((1, 1, len(scales.states), self.block.tree.horizon)), np.ones((1, 1)))
        if len(fractions) > 1:
            # A calibrated model's branches are its posterior's. Its noise is left to the margins.
            posterior = tracker.predictor.members_are_draws
            if self._direction is None:
                self._direction = self._weights(growth.covariances(errors, lasting_only=posterior))
            paths = growth.deviations(self._direction, errors, lasting_only=posterior)
            shares = np.eye(len(fractions)) if len(self._direction) > 1 else fractions[:, :1]
            branches = BranchPaths(paths * multipliers[:, None, :, None], shares)
        line = self._placed(plan, scales, growth, errors, multipliers, branches, most_undone)
        return line._replace(x=x, model=model, shown=shown)

    def _weights(self, covariances: np.ndarray) -> np.ndarray:
        """The sums of the states that the branches push: one for all, or one for each corner."""
        if not np.ptp(self.directions, axis=1).any():
            return leading_weights(covariances.mean(axis=0))[None]
        inverse = self.tracker.inverse
        std = np.sqrt(np.diag(inverse @ covariances[0] @ inverse.T).clip(0))
        return np.divide(self.directions, std, out=np.zeros(self.directions.shape), where=std > 0) @ inverse

    def _build_mean(self, x: np.ndarray) -> np.ndarray:
        block, predictor = self.block, self.tracker.predictor
        self.slopes = block.parameter("slope", block.decisions, predictor.outputs, predictor.inputs)
        return block.algebra.sum(self.slopes.symbols * x[:, None, :])

    def _set_mean(self, line: Line) -> Any:
        self.slopes.write(line.model.jacobian)
        return self._on_states(_mean_at(line, np.zeros(line.x.shape)))

    def _mean_error(self, used: Line, found: Line) -> Any:
        return np.abs(self._on_states(found.model.mean + found.shown - _mean_at(used, found.x)))

    def _on_states(self, by_decision: np.ndarray) -> np.ndarray:
        return (by_decision @ self.matrix.T)[self.block.tree.parent[1:]]


class Embedded(Linearized):
    """The predictor's mean, as algebra in every node. The branches' widths follow the plan as before."""

    def _build_mean(self, x: np.ndarray) -> np.ndarray:
        predictor, xp = self.tracker.predictor, self.block.algebra
        if len(x) * len(predictor.weights) > MAX_EMBEDDED:
            raise LimitError(
                f"Embedding {len(predictor.weights):,} members in {len(x):,} nodes is over the limit of "
                f'{MAX_EMBEDDED:,} copies. Use a smaller tree, or treatment="linearized".'
            )
        gaussians = predictor.gaussians(x, None, xp)
        return mixture_moments(gaussians, predictor.weights, predictor.signature.logarithmic, True, xp)[0]

    def _set_mean(self, line: Line) -> Any:
        return self._on_states(line.shown)

    def _mean_error(self, used: Line, found: Line) -> Any:
        return np.abs(self._on_states(found.shown - used.shown))


def _mean_at(line: Line, x: np.ndarray) -> np.ndarray:
    return line.model.mean + line.shown + np.einsum("nof,nf->no", line.model.jacobian, x - line.x)
