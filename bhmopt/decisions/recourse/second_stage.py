"""A second stage that responds to the outputs: a sub-block for each scenario, judged on a larger sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from pyomo.common.collections import ComponentSet
from pyomo.common.modeling import unique_component_name
from pyomo.core.base.componentuid import ComponentUID

from bhmopt.checks import whole_number
from bhmopt.decisions.recourse.points import Draw, MovingPoints, shape_features
from bhmopt.decisions.recourse.stage_solver import Responses, StageSolver, build_stage, rule_outputs
from bhmopt.decisions.risk import new_version, versions
from bhmopt.decisions.source import current_values
from bhmopt.decisions.tracing import pure_formula, require_matching_units
from bhmopt.display import Report
from bhmopt.errors import LimitError, ModelError
from bhmopt.expressions import BlockAlgebra
from bhmopt.expressions.algebra import assign, leaves_of
from bhmopt.expressions.units import magnitude
from bhmopt.numerics.compression import compress

#: The most scenarios that are chosen from a larger sample, and the largest sample.
MAX_CHOSEN, MAX_SAMPLE = 400, 20_000
#: For each measure: the best three optima, and one from the round before.
_MATCHED_POINTS = 4


@dataclass(frozen=True)
class Trial:
    """The second stage over the whole sample, at one first stage."""

    x: np.ndarray
    draw: Draw
    outputs: np.ndarray
    responses: Responses

    @property
    def failed(self) -> np.ndarray:
        return np.isnan(self.responses.losses)


@dataclass(frozen=True)
class StageQuantity:
    """What `Recourse.quantity` returns. Each scenario has an Expression of this `name`, a pure number."""

    recourse: "Recourse"
    name: str
    units: Any = field(compare=False)
    #: If it is an inequality, the Expression is its margin.
    is_condition: bool = False
    is_cost: bool = False


class Recourse(Report):
    """What `UncertainBlock.recourse` returns. Give it to that block's `expectation` or `cvar`.

    Attributes:
        scenarios: The sub-blocks, each with the components that the rule declared.
        probabilities: Their weights.
    """

    def __init__(
        self, owner: Any, block: Any, rule: Callable, sense: int, scenarios: int | None, sample: int | None
    ) -> None:
        self.owner, self.block, self.sense = owner, block, sense
        signature = owner.source.predictor.signature
        self.outputs = rule_outputs(rule, signature)
        self.count, sample = _sizes(len(self.outputs), scenarios, sample)
        block.distribution, block.scenario_0 = pyo.Block(), pyo.Block()
        self.points = points = MovingPoints(owner.source, self.outputs, sample, block.distribution)
        centre = points.weights @ points.physical(points.draw(points.point()).values)
        self._spreads = points.scales * np.where(points.logarithmic, centre, 1)
        values = dict(zip(self.outputs, centre.tolist(), strict=True))
        self.units = build_stage(block.scenario_0, rule, values, signature, sense)
        self.scenarios = [block.scenario_0]
        outputs = ComponentSet(part.y for part in block.scenario_0.output.values())
        for row in self.rows():
            if any(leaf in outputs for leaf in leaves_of(row)):
                require_matching_units(row, "The function given to recourse")
        #: Each scenario's variables, in the order of the solver's.
        self._variables: list[list[Any]] = []
        self._solver: StageSolver | None = None
        self._known: dict[str, tuple[bytes, Any]] = {}
        self._starts = {uid: variable.value or 0.0 for uid, variable in self._paths().items()}
        self._matched: list[np.ndarray] = []
        self._required: set[int] = set()
        self._expansion_point: np.ndarray | None = None
        self._stale = True
        self._rebuilding = False
        block.placement = versions()
        self.rebuild()

    @property
    def risks(self) -> list[Any]:
        return [risk for risk in self.owner.risks.values() if risk.recourse is self]

    def rows(self) -> list[Any]:
        """The expressions that the rule wrote."""
        first = self.scenarios[0]
        return [first.loss, *(row.expr for row in first.component_data_objects(pyo.Constraint, active=True))]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_solver": None, "_known": {}, "_variables": []}

    @property
    def solver(self) -> StageSolver:
        if self._solver is None or not self._solver.is_current():
            self._solver, self._known, self._variables = StageSolver(self.scenarios[0], self.outputs), {}, []
        return self._solver

    def quantity(self, function: Callable[[Any], Any]) -> StageQuantity:
        """`function(block)` of a scenario with its best second stage, for any of the owner's risk measures.

        It returns an expression of the rule's components or, for `probability`, an inequality.
        """
        role, bodies = "the function given to quantity", []
        for scenario in self.scenarios:
            try:
                formula, units = pure_formula(function(scenario), {}, role)
            except (AttributeError, TypeError) as error:
                raise ModelError(f"{role.capitalize()} must take a scenario's block: {error}") from error
            number = formula.margin(role=role) if formula.is_condition() else formula
            bodies.append(number.evaluate({}, BlockAlgebra)[""])
        name = unique_component_name(self.scenarios[0], f"quantity_{len(self.scenarios[0].component_map())}")
        for scenario, body in zip(self.scenarios, bodies, strict=True):
            scenario.add_component(name, pyo.Expression(expr=body))
        return StageQuantity(self, name, units, formula.is_condition())

    def cost(self) -> StageQuantity:
        """What the rule returned, as a quantity."""
        return replace(self.quantity(lambda block: self.sense * block.loss), units=self.units, is_cost=True)

    def table(self) -> pd.DataFrame:
        """A row for each scenario: its probability, its outputs, and what the rule returned."""
        rows = [
            [weight, *current_values([s.output[name].y for name in self.outputs] + [self.sense * s.loss])]
            for weight, s in zip(self.probabilities, self.scenarios, strict=True)
        ]
        result = "cost" if self.sense > 0 else "profit"
        return pd.DataFrame(rows, columns=["probability", *self.outputs, result])

    def _report(self) -> list[str | pd.DataFrame]:
        sizes = f"{len(self.scenarios)} scenarios, judged on {len(self.points.weights):,} points"
        return [f"Recourse {self.block.name}: {sizes}", self.table()]

    def initialize(self) -> np.ndarray:
        """Put each scenario at the current inputs, with its best second stage. Returns the losses."""
        solver, (outputs, responses) = self.solver, self.scenario_responses()
        if len(self._variables) != len(self.scenarios):
            paths = [ComponentUID(variable, context=self.scenarios[0]) for variable in solver.own]
            self._variables = [[path.find_component_on(s) for path in paths] for s in self.scenarios]
        rows = zip(self.scenarios, self._variables, outputs, responses.values, strict=True)
        for scenario, own, y, values in rows:
            assign([*own, *(scenario.output[name].y for name in self.outputs)], [*values, *y])
        return responses.losses

    def scenario_responses(self) -> tuple[np.ndarray, Responses]:
        """Each scenario's outputs at the current inputs, and its best second stage."""
        solver = self.solver
        self.points.initialize()
        outputs = self._scenario_outputs()
        return outputs, self._remembered("scenarios", outputs, lambda: solver.solve(outputs, self._start()))

    def trial(self) -> Trial:
        """Solve the second stage at every point of the sample, with the first stage where it is."""
        x, solver = self.points.point(), self.solver

        def run() -> Trial:
            draw = self.points.draw(x)
            outputs = self.points.physical(draw.values)
            return Trial(x, draw, outputs, solver.solve(outputs, self._start()))

        return self._remembered("sample", x, run)

    def obstacle(self) -> str:
        """Where the second stage has no solution, in words; empty if it always has one."""
        trial, weights = self.trial(), self.points.weights
        if not trial.failed.any():
            return ""
        example = trial.outputs[np.argmax(weights * trial.failed)]
        at = ", ".join(f"{name} = {value:.6g}" for name, value in zip(self.outputs, example, strict=True))
        return (
            f"The second stage '{self.block.name}' is infeasible (or unbounded) for "
            f"{100 * weights @ trial.failed:.3g}% of the distribution, for example at {at}. "
            "Give it a way out at a price, such as a penalised slack variable. If an output cannot be "
            "negative, fit it as positive."
        )

    def match_here(self, features: Callable[[], np.ndarray]) -> None:
        """Have the next scenarios match these features of the sample, and hold its hardest points."""
        trial, weights = self.trial(), self.points.weights
        if trial.failed.any():
            # The first stage may be able to make room for the failures that lie farthest out.
            failed, scores = np.flatnonzero(trial.failed), self.points.scores
            directions = np.vstack([scores[failed].mean(axis=0), scores[failed[:: 1 + len(failed) // 32]]])
            self._required |= set(failed[np.argmax(scores[failed] @ directions.T, axis=0)].tolist())
        else:
            new = features()
            kept = _MATCHED_POINTS * len(self.risks)
            self._matched = [*self._matched, new - weights @ new][-kept:]
        self._expansion_point, self._stale = trial.x, True

    def rebuild(self) -> None:
        """Choose the scenarios, if anything was matched since the last time."""
        if self._stale:
            choice = self._choice()
            self._rebuilding = True
            self.chosen, self.probabilities = choice
            self.finish_rebuild()

    def finish_rebuild(self) -> None:
        """Make the components for the chosen scenarios. After an interrupt, it completes them."""
        if not self._rebuilding:
            return
        names = [f"scenario_{position}" for position in range(max(len(self.chosen), len(self.scenarios)))]
        for position, name in enumerate(names):
            if position >= len(self.chosen):
                self.block.del_component(name)
            elif self.block.component(name) is None:
                self.block.add_component(name, self.scenarios[0].clone())
        self._variables = []
        self.scenarios = [self.block.component(name) for name in names[: len(self.chosen)]]
        self.placement, points = new_version(self.block.placement), self.points
        near = self._expansion_point
        x = points.point() if near is None else near
        self.formulas = points.formulas(self.chosen, x, BlockAlgebra(self.placement), slopes=near is not None)
        self.placement.equations = self.ties(self.formulas)
        self.initialize()
        for risk in self.risks:
            risk.declare()
        self._stale = self._rebuilding = False

    def ties(self, formulas: np.ndarray) -> Any:
        """Equations that put the outputs of the first scenarios at these rows of `formulas`."""
        equations = {
            (s, name): (magnitude(self.scenarios[s].output[name].y) - formula) / size == 0
            for s, row in enumerate(formulas)
            for name, size, formula in zip(self.outputs, self._spreads.tolist(), row, strict=True)
        }
        return pyo.Constraint(list(equations), rule=equations)

    def _choice(self) -> tuple[np.ndarray, np.ndarray]:
        scores, weights = self.points.scores, self.points.weights
        exact = _independent(self._matched, weights)
        limit = min(self.count + exact.shape[1], MAX_CHOSEN)
        if self.points.discrete or max(limit, self.count) >= len(weights):
            return np.arange(len(weights)), weights
        loose = shape_features(scores, weights, 8 * limit)
        chosen, found = compress(loose, exact, enough=lambda *_: False, limit=limit)
        extra = np.setdiff1d(list(self._required), chosen).astype(int)
        chosen, found = np.concatenate([chosen, extra]), np.concatenate([found, weights[extra]])
        order = np.argsort(scores[chosen, 0])
        return chosen[order], found[order] / found.sum()

    def _scenario_outputs(self) -> np.ndarray:
        values = current_values(self.formulas.ravel().tolist()).reshape(self.formulas.shape)
        if np.isnan(values).any():
            return self.points.physical(self.points.draw(self.points.point(), self.chosen).values)
        return values

    def _paths(self) -> dict[ComponentUID, Any]:
        return {ComponentUID(variable, context=self.scenarios[0]): variable for variable in self.solver.own}

    def _start(self) -> np.ndarray:
        """The values that the rule left. They never change, so neither does the result of a solve."""
        return np.array([self._starts.get(uid, v.value or 0.0) for uid, v in self._paths().items()])

    def _remembered(self, kind: str, values: np.ndarray, compute: Callable[[], Any]) -> Any:
        key = self.solver.state() + values.tobytes()
        if kind not in self._known or self._known[kind][0] != key:
            self._known[kind] = key, compute()
        return self._known[kind][1]


def _sizes(outputs: int, scenarios: Any, sample: Any) -> tuple[int, int]:
    for name, value, least in (("scenarios", scenarios, 2), ("sample", sample, 16)):
        if value is not None:
            whole_number(value, name, least=least)
    scenarios = int(scenarios or (24 if outputs == 1 else 64))
    sample = int(sample or max(257 if outputs == 1 else 1024, scenarios))
    if max(sample, scenarios) > MAX_SAMPLE or MAX_CHOSEN < scenarios < sample:
        raise LimitError(
            f"{scenarios:,} scenarios from a sample of {sample:,} is over the limit: at most {MAX_CHOSEN} "
            f"are chosen from a larger sample, and a sample has at most {MAX_SAMPLE:,} points. With sample= "
            "equal to scenarios=, every point is a scenario."
        )
    return scenarios, sample


def _independent(matched: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """The matched features without those that the others imply, since each costs a scenario."""
    features = np.column_stack([np.zeros((len(weights), 0)), *matched])
    _, sizes, directions = np.linalg.svd(features * np.sqrt(weights)[:, None], full_matrices=False)
    return features @ directions[sizes > 3e-3].T
