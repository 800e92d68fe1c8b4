"""How the mismatch enters the tree: as fixed numbers, frozen at the present, linearised, or embedded."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bhmopt.control.estimation.tracking import Tracker
from bhmopt.control.features import Features
from bhmopt.control.planning.block import TreeBlock
from bhmopt.control.planning.margins import Margins, missing_margins
from bhmopt.control.planning.optimizer import COST_RANGE, Optimizer
from bhmopt.control.planning.survey import Survey
from bhmopt.display import Report
from bhmopt.dynamics.system import System
from bhmopt.errors import DataError, LimitError, SolveError
from bhmopt.predictors.gaussians import Linearization, mixture_moments
from bhmopt.scenarios.branches import Branches
from bhmopt.scenarios.grid import ScenarioGrid
from bhmopt.tables import listing, numeric_table

#: How far, in standard deviations, the first step's prediction may differ from the predictor's own.
ROOT_TOLERANCE = 0.1
_LATER_TOLERANCE = 0.5  # later steps are planned again before they happen
MAX_EMBEDDED = 2_000
# Most plans settle in two passes. By the twelfth, the pull towards the last plan is overwhelming.
_PASSES, _UNDAMPED_PASSES, _HIGHEST_LASTING_LEVEL = 12, 2, 6


class FixedScenarios(Report):
    """Branches that never change: a row of `table` a branch, a column a state (or a column of B_d).

    `probabilities` has one entry a row, and is uniform by default.
    """

    def __init__(self, table: Any, *, probabilities: Sequence[float] | None = None) -> None:
        self.table = numeric_table(table, "the table of scenarios")
        count = len(self.table)
        given = np.full(count, 1 / count) if probabilities is None else probabilities
        if isinstance(given, pd.Series) and not given.dropna().index.equals(self.table.index):
            raise DataError(
                f"The probabilities are labelled {listing(given.index)}, but the scenarios "
                f"{listing(self.table.index)}. Put them in one order, or pass a list."
            )
        column = numeric_table({"probability": np.ravel(given)}, "probabilities")
        self.probabilities = column.to_numpy().ravel()
        if len(self.probabilities) != count:
            raise DataError(f"There are {count} scenarios but {len(self.probabilities)} probabilities.")
        if self.probabilities.min() < 0 or abs(self.probabilities.sum() - 1) > 1e-6:
            raise DataError(
                f"The probabilities must be at least 0 and add up to 1, unlike {self.probabilities}."
            )

    def _report(self) -> list[str | pd.DataFrame]:
        return ["FixedScenarios", self.table.assign(probability=self.probabilities)]


class Fixed:
    """Every node branches by the same numbers."""

    tracker: Tracker | None = None

    def __init__(self, system: System, scenarios: FixedScenarios) -> None:
        self.outputs = list(scenarios.table.columns)
        self.matrix = system.mismatch_matrix(self.outputs)
        self.points, self.probabilities = scenarios.table.to_numpy(), scenarios.probabilities
        self.features = Features.of(system, [])

    def build(self, block: TreeBlock) -> None:
        self._declare(block)
        self._set_branches(self.points, self.probabilities)
        self._finish(self.offsets.symbols, adaptive=False)

    def expected(self, record: np.ndarray) -> np.ndarray:
        return self.matrix @ (self.probabilities @ self.points)

    def spread(self, record: np.ndarray) -> np.ndarray:
        return np.ptp(self.points @ self.matrix.T, axis=0)

    def solve(self, optimizer: Optimizer, guess: np.ndarray, past: np.ndarray, scales: Survey) -> bool:
        """Plan from `guess` (nodes, names), and return whether the plan's prediction holds."""
        optimizer.solve()
        return True

    def restart(self) -> None:
        """The next guess owes nothing to earlier plans."""
        self._level = 0

    def _declare(self, block: TreeBlock) -> None:
        self.block = block
        self.offsets = block.parameter("mismatch", block.nodes[1:], self.outputs)

    def _finish(self, mismatch: np.ndarray, *, adaptive: bool) -> None:
        self.block.finish(self.block.algebra.matmul(mismatch, self.matrix.T), adaptive=adaptive)

    def _set_branches(self, points: np.ndarray, probabilities: np.ndarray) -> None:
        tree = self.block.tree
        self.offsets.write(points[tree.branch[1:]] if tree.robust_horizon else probabilities @ points)
        self.block.probabilities.write(tree.probabilities(probabilities))


class Learned(Fixed):
    """Branches at the predictor's mean plus `branches.offsets` times its half-widths."""

    tracker: Tracker

    def __init__(self, tracker: Tracker, branches: Branches) -> None:
        self.tracker, self.features, self.matrix = tracker, tracker.features, tracker.matrix
        self.outputs = list(tracker.predictor.outputs)
        self.directions, self.probabilities = branches.offsets, branches.probabilities

    def expected(self, record: np.ndarray) -> np.ndarray:
        mean = self.tracker.predictor.moments(self.features.latest(record)).mean
        return (mean + self.tracker.bias) @ self.matrix.T

    def spread(self, record: np.ndarray) -> np.ndarray:
        model = self.tracker.predictor.linearize(self.features.latest(record)[None])
        return np.abs(self.matrix) @ np.nan_to_num(
            2 * self.tracker.half_widths(self.tracker.variances(model))[0]
        )


class Frozen(Learned):
    """The paper's scheme: the mismatch at the present state and the planned input, held over the horizon.

    It ignores how the mismatch changes with the input. Scenarios beyond `bounds` are clipped, and are then
    equally likely.
    """

    def __init__(self, tracker: Tracker, branches: Branches, bounds: np.ndarray) -> None:
        super().__init__(tracker, branches)
        self.bounds = bounds

    def build(self, block: TreeBlock) -> None:
        self._declare(block)
        block.probabilities.write(block.tree.probabilities(self.probabilities))
        self._finish(self.offsets.symbols, adaptive=False)

    def solve(self, optimizer: Optimizer, guess: np.ndarray, past: np.ndarray, scales: Survey) -> bool:
        points, probabilities = self._scenarios(self.features.latest(np.vstack([past, guess[0]])))
        clipped = points.clip(*self.bounds)
        uniform = np.full(len(points), 1 / len(points))
        self._set_branches(clipped, probabilities if np.array_equal(clipped, points) else uniform)
        return super().solve(optimizer, guess, past, scales)

    def _scenarios(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tracker = self.tracker
        if isinstance(tracker.predictor, ScenarioGrid):
            return tracker.predictor.lookup(features)
        model = tracker.predictor.linearize(features[None])
        half_widths = tracker.half_widths(tracker.variances(model))
        return model.mean + self.directions * half_widths, self.probabilities


class _Linearization(NamedTuple):
    """The predictor along a `plan`, whose nodes give it the inputs `x`."""

    plan: np.ndarray
    x: np.ndarray
    model: Linearization
    slopes: np.ndarray
    std: np.ndarray
    half_widths: np.ndarray
    margins: Margins

    def mean_at(self, x: np.ndarray) -> np.ndarray:
        return self.model.mean + np.einsum("nof,nf->no", self.model.jacobian, x - self.x)


class Linearized(Learned):
    """mismatch[n] = μ(z̄) + J(z̄)(z − z̄) + bias + direction · h(z̄), with z̄ from the parent in the last plan.

    The plan is solved again until the predictor agrees with that line along it.
    """

    def build(self, block: TreeBlock) -> None:
        self._declare(block)
        block.probabilities.write(block.tree.probabilities(self.probabilities))
        self.past = block.parameter("past", range(-self.features.depth, 0), block.system.names)
        mean = self._build_mean(block.features(self.features, block.symbols, self.past.symbols))
        self._finish(mean[block.tree.parent[1:]] + self.offsets.symbols, adaptive=True)

    def solve(self, optimizer: Optimizer, guess: np.ndarray, past: np.ndarray, scales: Survey) -> bool:
        self.past.write(past)
        line = self._line(guess, past, scales)
        # A line has no curvature, so plans can leap to and fro. A pull towards the last plan stops that:
        # it grows tenfold with each pass, and shrinks tenfold with each step.
        for attempt, level in enumerate(range(max(self._level - 1, 0), _PASSES)):
            self._set_line(line)
            self._level = min(level, _HIGHEST_LASTING_LEVEL)
            pull = 10.0 ** (level - _UNDAMPED_PASSES - 1) if level >= _UNDAMPED_PASSES else 0.0
            self.block.pull_towards(line.plan, pull * scales.cost / COST_RANGE / scales.inputs**2)
            try:
                optimizer.solve()
                used, line = line, self._line(self.block.read(), past, scales, line.slopes)
            except SolveError:
                if not attempt:
                    raise
                # The block still holds a plan for this state, which is better than one for the last.
                return False
            first_step, later_steps = self._holds(used, line, scales)
            if first_step and (later_steps or optimizer.violations()):
                break
        return first_step

    def _line(
        self, plan: np.ndarray, past: np.ndarray, scales: Survey, slopes: np.ndarray | None = None
    ) -> _Linearization:
        block, tracker = self.block, self.tracker
        x = block.features(self.features, plan, past)
        model = tracker.predictor.linearize(x)
        if not np.isfinite(model.mean.sum() + model.jacobian.sum() + model.model_covariance.sum()):
            raise SolveError("The predictor has no finite value along the plan.")
        if slopes is None:
            slopes = self._slopes(plan[0], model, scales)
            tracker.set_slopes(slopes[:, : len(scales.states)])
        variances = tracker.variances(model)
        widths = tracker.half_widths(variances)
        directions = self.directions if block.tree.robust_horizon else self.directions[:1]
        margins = missing_margins(block, plan, scales, slopes, self.matrix, widths, directions)
        return _Linearization(plan, x, model, slopes, np.sqrt(variances) * tracker.widening, widths, margins)

    def _slopes(self, root: np.ndarray, model: Linearization, scales: Survey) -> np.ndarray:
        """∂x⁺/∂(x, u) at the root, with the learned part."""
        steps, features = 1e-4 * np.concatenate([scales.states, scales.inputs]), self.features
        present = (features.lags == 0)[:, None] & (features.columns[:, None] == np.arange(len(steps)))
        return self.block.system.jacobian(root, steps) + self.matrix @ model.jacobian[0] @ present

    def _set_line(self, line: _Linearization) -> None:
        parents, branches = self.block.tree.parent[1:], self.block.tree.branch[1:]
        centres = self._set_mean(line) + self.tracker.bias
        self.offsets.write(centres[parents] + self.directions[branches] * line.half_widths[parents])
        self.block.set_margins(line.margins.shifts)

    def _holds(self, used: _Linearization, found: _Linearization, scales: Survey) -> tuple[bool, bool]:
        """Whether the line that was `used` is right along the plan that it led to: at the root, and after."""
        least_std = 1e-4 * np.abs(self.tracker.inverse) @ scales.states
        error = self._mean_error(used, found) + np.abs(found.half_widths - used.half_widths)
        scores = error / np.maximum(found.std, least_std)
        first_step = found.margins.met_by(used.margins) and scores[0].max() <= ROOT_TOLERANCE
        return bool(first_step), bool(scores.max() <= _LATER_TOLERANCE)

    def _build_mean(self, x: np.ndarray) -> np.ndarray:
        block = self.block
        self.slopes = block.parameter("slope", block.decisions, self.outputs, self.tracker.predictor.inputs)
        return block.algebra.sum(self.slopes.symbols * x[:, None, :])

    def _set_mean(self, line: _Linearization) -> np.ndarray:
        """Set the mean's parameters, and return the part that goes into the offsets."""
        self.slopes.write(line.model.jacobian)
        return line.mean_at(np.zeros(line.x.shape))

    def _mean_error(self, used: _Linearization, found: _Linearization) -> np.ndarray:
        return np.abs(found.model.mean - used.mean_at(found.x))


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

    def _set_mean(self, line: _Linearization) -> np.ndarray:
        return np.zeros(line.model.mean.shape)

    def _mean_error(self, used: _Linearization, found: _Linearization) -> np.ndarray:
        return np.zeros(found.model.mean.shape)
