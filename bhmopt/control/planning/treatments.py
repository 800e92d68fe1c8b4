"""How uncertainty enters the tree without a predictor: as a table of scenarios, or from the estimator."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bhmopt.control.planning.block import TreeBlock
from bhmopt.control.planning.expansion import Expansion
from bhmopt.control.planning.growth import Growth, PredictorErrors
from bhmopt.control.planning.margins import BranchPaths, Margins, Spread, missing_margins
from bhmopt.control.planning.optimizer import COST_RANGE, Optimizer, OutOfTime
from bhmopt.control.planning.survey import Survey
from bhmopt.control.scenarios import FixedScenarios
from bhmopt.control.tracking import Tracker
from bhmopt.errors import SolveError
from bhmopt.expressions import Algebra
from bhmopt.scenarios.branches import Branches

#: How far, in standard deviations, the first step's prediction may differ from the predictor's own.
ROOT_TOLERANCE = 0.1
_LATER_TOLERANCE = 0.5  # later steps are planned again before they happen
# Most plans settle in two passes. By the twelfth, the pull towards the last plan is overwhelming.
_PASSES, _HIGHEST_LASTING_LEVEL = 12, 5
# In the choice of the branches' direction, a state that has no limit counts for this much of one that has.
_UNLIMITED = 0.1
# Shares of a margin of 3σ. A plan that is a whole σ short of it must gain 0.1σ with each pass.
_FAR_SHORT, _LEAST_GAIN = 2 / 3, 0.03
_SMALL_MOVE = 0.1  # of an input's range, within which the slopes at the root are not worked out again


class Fixed:
    """Every node branches by the rows of a table, or not at all. The estimator's bias is added."""

    adaptive = False

    def __init__(self, tracker: Tracker, scenarios: FixedScenarios | None) -> None:
        self.tracker, self.features, system = tracker, tracker.features, tracker.system
        #: The parameters that differ between nodes, and their values (branches, parameters) in the table.
        self.uncertain: list[str] = list(tracker.estimated)
        self.table = np.zeros((1, 0))
        self.labels: list[Hashable] = [None]
        self.points, self.probabilities = np.zeros((1, len(system.states))), np.ones(1)
        if scenarios is not None:
            table, self.labels = scenarios.table, scenarios.table.index.tolist()
            listed = [name for name in table if name in system.parameters]
            outputs = [name for name in table if name not in listed]
            self.uncertain, self.table = listed + self.uncertain, table[listed].to_numpy()
            self.points = table[outputs].to_numpy() @ system.mismatch_matrix(outputs).T
            self.probabilities = scenarios.probabilities
        #: The states that a mismatch may move.
        self.moved: Any = self.points.any(axis=0) | tracker.biased_states
        #: The sides of the goals that this step leaves to the physics.
        self.waived: Any = False

    def build(self, block: TreeBlock) -> None:
        self.block, moved = block, np.array(list(block.system.states), dtype=object)[self.moved]
        self.offsets = block.parameter("mismatch", block.nodes[1:], moved)
        block.probabilities.write(block.tree.probabilities(self.probabilities))
        mismatch = np.zeros((len(block.tree) - 1, len(self.moved)), dtype=object)
        mismatch[:, self.moved] = self.offsets.symbols
        block.finish(self._with_mean(mismatch), self._hold, adaptive=self.adaptive)
        self.restart()

    def expected(self, record: np.ndarray) -> np.ndarray:
        return self.probabilities @ self.points + self.tracker.bias

    def spread(self, record: np.ndarray) -> np.ndarray:
        return np.ptp(self.points, axis=0)

    def solve(self, optimizer: Optimizer, guess: np.ndarray, past: np.ndarray, scales: Survey) -> bool:
        """Plan from `guess` (nodes, names), and return whether the plan's prediction holds."""
        self._set_branches(guess)
        optimizer.solve()
        return True

    def restart(self) -> None:
        """The next guess owes nothing to earlier plans."""
        self._level, self._guessed = 0, True

    def _with_mean(self, mismatch: np.ndarray) -> np.ndarray:
        return mismatch

    def _hold(self, values: np.ndarray, xp: Algebra) -> np.ndarray:
        return self.block.system.hold(values, xp)

    def _on_branches(self, points: np.ndarray) -> np.ndarray:
        """A row of `points` for each node after the root: its branch's, or the mean if none branches."""
        tree = self.block.tree
        if tree.robust_horizon and len(points) > 1:
            return points[tree.branch[1:]]
        return np.tile(self.probabilities @ points if len(points) > 1 else points, (len(tree) - 1, 1))

    def _set_branches(self, plan: np.ndarray, offsets: Any = 0.0, parameters: Any = 0.0) -> None:
        """Write the table and the estimates, plus `offsets` and `parameters` for each node after the root."""
        block, tree = self.block, self.block.tree
        if self.offsets.symbols.size:
            self.offsets.write((self._on_branches(self.points) + self.tracker.bias + offsets)[:, self.moved])
        if self.uncertain:
            listed, first = self.table.shape[1], block.system.input_columns.stop
            values = block.parameters.read()[(tree.stage - 1).clip(0)][:, np.subtract(block.uncertain, first)]
            values[1:, :listed] = self._on_branches(self.table)
            values[1:, listed:] += parameters
            block.scenarios.write(values)


class Line(NamedTuple):
    """The uncertainty along a `plan`. The arrays have a row for each node after the root."""

    plan: np.ndarray
    #: What its branch adds to the states and to the estimated parameters.
    offsets: np.ndarray
    parameters: Any
    #: The standard deviation of a step to it, and how much of that the branches stand for.
    std: np.ndarray
    branch_std: np.ndarray
    margins: Margins
    #: The predictor's inputs at each node with an input, its moments there, and the error seen there.
    x: Any = None
    model: Any = None
    shown: Any = None


class Tightened(Fixed):
    """Limits keep a margin for the estimator's uncertainty, and the plan is solved again until it suffices.

    Given `branches` and no table, the tree follows the error of the estimate that moves the plan most. That
    error is in the states, the disturbances and the parameters together, and persists as each of them does.
    """

    adaptive = True
    #: Whether a plan that breaks the limits will be made again with less uncertainty.
    _may_retreat = False
    _expansion: Expansion | None = None

    def __init__(self, tracker: Tracker, scenarios: FixedScenarios | None, branches: Branches) -> None:
        super().__init__(tracker, scenarios)
        #: (branches, outputs), as fractions of the outermost branch.
        self.directions = branches.offsets
        if scenarios is None:
            self.probabilities = branches.probabilities
            self.points = self.points.repeat(len(branches.offsets), 0)
            self.labels = _labels(branches.offsets, float(tracker.tuning.multipliers.max()))
            self.moved = self.moved | (len(self.labels) > 1)

    def solve(self, optimizer: Optimizer, guess: np.ndarray, past: np.ndarray, scales: Survey) -> bool:
        level = self._level
        settled = self._settle(optimizer, guess, past, scales, self.block.tree.horizon)
        if not self._expansion or all(each.stage <= 1 for each in optimizer.violations(self.labels)):
            return settled
        # On a steep part of the model, the root's slopes blow the later margins up. The least violation of
        # those would throw an input to its limit, so the plan retreats to the margin of a single step.
        self._level = level
        self._settle(optimizer, guess, past, scales, oldest=1)
        return False

    def _growth(self, record: np.ndarray, oldest: int) -> Growth:
        """The estimator's uncertainty stops growing at the age `oldest`."""
        growth = self.tracker.growth(record, self.block.tree.horizon)
        return replace(growth, base=growth.base[np.arange(len(growth.base)).clip(max=oldest)])

    def _settle(
        self, optimizer: Optimizer, guess: np.ndarray, past: np.ndarray, scales: Survey, oldest: int
    ) -> bool:
        root = guess[0]
        growth = self._growth(np.vstack([past, root]), oldest)
        self._direction: Any = None
        self.waived = self.block.goals.sides_of(self._natural_limits(guess))
        line = self._line(guess, past, scales, growth, np.inf)
        if self._guessed and self._expansion:
            # Far from a mere guess the polynomials mean nothing, so a short step comes first.
            self._solve_along(line._replace(plan=self._centred(guess, scales)), optimizer, scales, 1)
            line = self._line(self.block.read(), past, scales, growth, np.inf)
        # A line has no curvature, so plans can leap to and fro. A pull towards the last plan stops that:
        # it grows tenfold with each pass after the second, and shrinks tenfold with each step.
        level = self._level = max(self._level - 1, 0)
        earlier, share_to_beat = (line, level), 0.0
        for attempt in range(_PASSES):
            try:
                self._solve_along(line, optimizer, scales, level)
                plan = self.block.read()
                moves = np.abs(plan[0] - root)[self.block.system.input_columns] / scales.inputs
                if self.tracker.estimated and moves.max() > _SMALL_MOVE:
                    # How much an uncertain parameter matters depends on the input.
                    root = plan[0]
                    growth = self._growth(np.vstack([past, root]), oldest)
                # The room that the inputs leave may only shrink from pass to pass, or the passes could cycle.
                most = line.margins.undone if attempt else np.inf
                used, line = line, self._line(plan, past, scales, growth, most)
            except SolveError as error:
                if not attempt or isinstance(error, OutOfTime):
                    raise
                # The block still holds a plan for this state, which is better than one for the last.
                return False
            first_line, later_steps = self._holds(used, line)
            first_step = first_line and line.margins.met_by(used.margins)
            if first_step and later_steps:
                break
            if self._expansion:
                share = line.margins.share_in(used.margins, self.block.tree.stage[self.block.row_nodes] == 1)
                if share < share_to_beat:
                    # The move widens the first step's margin as fast as it meets it, and buys no safety.
                    self._solve_along(earlier[0], optimizer, scales, earlier[1])
                    return False
                earlier, share_to_beat = (used, level), share + _LEAST_GAIN if share < _FAR_SHORT else 0.0
            if (first_step or self._may_retreat) and optimizer.violations(self.labels):
                break
            if attempt:
                level += 1
                # Margins that were slow to settle are no reason to hold back the next steps.
                if not (first_line and later_steps):
                    self._level = min(level, _HIGHEST_LASTING_LEVEL)
        return first_step

    def _centred(self, plan: np.ndarray, scales: Survey) -> np.ndarray:
        """With the inputs amid their limits. At a log's edge, a learned error can have a false optimum."""
        columns, centred = self.block.system.input_columns, plan.copy()
        box = self.block.goals.input_limits(plan[0, columns.stop :])
        middle = box.mean(axis=0)
        centred[:, columns] = np.where(
            np.abs(middle - plan[0, columns]) <= scales.inputs, middle, plan[:, columns]
        )
        return centred

    def _hold(self, values: np.ndarray, xp: Algebra) -> np.ndarray:
        # Outer branches go where the learned error is far from any polynomial, and solves then fail.
        if not self.tracker.estimated or len(self.block.tree.paths()) > 1:
            return super()._hold(values, xp)
        self._expansion = Expansion(self.block, values)
        return self._expansion.symbols

    def _natural_limits(self, plan: np.ndarray) -> np.ndarray:
        """The limits (2, states) that the physics keeps at every stage and in every scenario."""
        estimator, block = self.tracker.estimator, self.block
        first = block.system.input_columns.stop
        plan = plan.copy()
        plan[:, block.uncertain] = plan[0, block.uncertain]
        stages = np.array(list({row[first:].tobytes(): row for row in plan}.values()))
        rows = stages.repeat(len(self.table), axis=0)
        rows[:, block.uncertain[: self.table.shape[1]]] = np.tile(self.table, (len(stages), 1))
        natural = np.all([estimator.natural_limits(row, self.tracker.belief.crossed) for row in rows], axis=0)
        # Whatever a table, a predictor or stated noise adds to a state can take it anywhere.
        pushed = self.points.any(axis=0) | (estimator.matrix.any(axis=1) & (estimator.predictor is not None))
        if estimator.process is not None:
            pushed |= estimator.process.any(axis=0)
        return natural & ~pushed

    def _line(
        self, plan: np.ndarray, past: np.ndarray, scales: Survey, growth: Growth, most_undone: Any
    ) -> Line:
        none = np.zeros((1, *growth.by_outputs.shape[2:] * 2))
        size, fractions = len(scales.states), self._fractions()[:, :1]
        if self._direction is None:
            limited = {name for side in self.block.goals.sides for name in side.formula.arguments}
            weights = np.array([1.0 if name in limited else _UNLIMITED for name in self.block.system.states])
            self._direction = growth.leading_error(self.tracker.belief.covariance, weights / scales.states)
        multipliers = self.tracker.multipliers(None)
        path = growth.powers @ self._direction * multipliers.max()
        first = path.shape[1] - len(self.tracker.estimated)
        branches = BranchPaths(path[1:, :size].T[None, None], fractions)
        line = self._placed(
            plan, scales, growth, PredictorErrors(none, none), multipliers, branches, most_undone
        )
        # What the branch's parameters do to the states needs no offset.
        parameters = path[self._ages, first:] * fractions[self.block.tree.branch[1:] % len(fractions)]
        offsets = line.offsets - parameters @ growth.powers[1, :size, first:].T
        return line._replace(offsets=offsets, parameters=parameters)

    def _fractions(self) -> np.ndarray:
        return self.directions if self.block.tree.robust_horizon else self.directions[:1]

    @property
    def _ages(self) -> np.ndarray:
        """For each node after the root, the steps that came between its last branching and itself."""
        tree = self.block.tree
        return (tree.stage[1:] - max(tree.robust_horizon, 1)).clip(0)

    def _placed(
        self,
        plan: np.ndarray,
        scales: Survey,
        growth: Growth,
        errors: PredictorErrors,
        multipliers: np.ndarray,
        branches: BranchPaths,
        most_undone: Any,
    ) -> Line:
        """The offsets that take each branch along its path in `branches`, and the margins that remain."""
        tree, size, ages = self.block.tree, len(scales.states), self._ages
        parents = tree.parent[1:]
        own = np.arange(len(parents)), tree.branch[1:] % len(branches.shares)
        carried = branches.at(parents, ages - 1)[own] @ growth.powers[1, :size, :size].T
        offsets = branches.at(parents, ages)[own] - carried * (ages > 0)[:, None]
        # Below a ten-thousandth of its scale, a state's error is of no consequence.
        variances = growth.variances(errors) + (1e-4 * scales.states[:, None]) ** 2
        spread = Spread(growth, errors, multipliers, branches, variances[0, :, 0])
        margins = missing_margins(self.block, plan, spread, most_undone=most_undone, guessed=self._guessed)
        margins = margins.without(self.waived[self.block.row_sides], scales.states)
        first, last = (variances[parents % len(variances), :, age] for age in (0, ages))
        std = np.sqrt(np.maximum(first, last / (ages[:, None] + 1) ** 2))
        widest = np.abs(branches.at(parents, 0)).max(axis=1) / multipliers[parents % len(multipliers)].clip(
            1e-9
        )
        return Line(plan, offsets, 0.0, std, np.where(widest > 0, widest.clip(std / 30, std), std), margins)

    def _solve_along(self, line: Line, optimizer: Optimizer, scales: Survey, level: int) -> None:
        self._guessed = False
        self._set_branches(line.plan, line.offsets + self._set_mean(line), line.parameters)
        self.block.set_margins(line.margins.shifts)
        if self._expansion:
            self._expansion.centre_on(line.plan)
        pull = 10.0 ** (level - 2) if level else 0.0
        self.block.pull_towards(line.plan, pull * scales.cost / COST_RANGE / scales.inputs**2)
        optimizer.solve()

    def _holds(self, used: Line, found: Line) -> tuple[bool, bool]:
        """Whether the line that was `used` is right along the plan that it led to: at the root, and after."""
        scores = (
            self._mean_error(used, found) / found.std
            + np.abs(found.offsets - used.offsets) / found.branch_std
        )
        first_step = scores[self.block.tree.stage[1:] == 1].max() <= ROOT_TOLERANCE
        return bool(first_step), bool(scores.max() <= _LATER_TOLERANCE)

    def _set_mean(self, line: Line) -> Any:
        """Set the parameters of a predictor's mean, and return the part of it that goes into the offsets."""
        return 0.0

    def _mean_error(self, used: Line, found: Line) -> Any:
        return self._expansion.errors(found.plan) if self._expansion else 0.0


def _labels(fractions: np.ndarray, multiplier: float) -> list[Hashable]:
    def label(row: np.ndarray) -> str:
        distances = row[:1] if np.ptp(row) == 0 else row
        return ", ".join(f"{multiplier * each:+.3g} sd" for each in distances) if row.any() else "mean"

    return [label(row) for row in fractions]
