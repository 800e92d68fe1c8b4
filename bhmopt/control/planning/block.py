"""The scenario tree as a Pyomo block."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bhmopt.control.features import Features
from bhmopt.control.goals import Goals
from bhmopt.control.planning.kinks import Piece, split_kinks
from bhmopt.control.planning.tree import Tree
from bhmopt.dynamics.collocation import radau_matrix
from bhmopt.dynamics.system import System, columns_of
from bhmopt.expressions import BlockAlgebra, Formula, objects
from bhmopt.solver.pyomo_internals import read_values, write_values

#: Slack is in percent of a limit's scale, and each percent costs as much as ten times the cost's own range.
PERCENT = 100.0
_SLACK_WEIGHT = 100.0
# The first stage is the only one that is sure to happen.
_FIRST_STAGE_PRIORITY = 10.0


class Cells:
    """An indexed Var or mutable Param, read and written as an array."""

    def __init__(self, component: Any, shape: Sequence[int]) -> None:
        self.items = list(component.values())
        self.symbols = objects(self.items).reshape(shape)

    def read(self) -> np.ndarray:
        return read_values(self.items).reshape(self.symbols.shape)

    def write(self, values: Any) -> None:
        table = np.empty(self.symbols.shape)
        table[...] = values
        write_values(self.items, table)


class TreeBlock:
    """Builds the model, and keeps array views of it.

        min  cost_weight · Σₙ probability[n] · (cost + move penalty) + weight · Σ slack
        s.t. state[n] = f(state[parent], input[parent], parameter) + B_d · mismatch[n]
             limit(state[n] + margin[n], input[n]) ≤ slack[n]

    A node has one input for all its children, so no decision can anticipate its branch.
    """

    def __init__(self, system: System, tree: Tree, goals: Goals) -> None:
        self.system, self.tree, self.goals = system, tree, goals
        self.model = m = pyo.ConcreteModel(name="scenario tree")
        self.algebra = BlockAlgebra(m)
        self.nodes, self.decisions = range(len(tree)), range(tree.decisions)
        self.states = self.variable("state", self.nodes, system.states)
        self.inputs = self.variable("input", self.decisions, system.inputs)
        self.parameters = self.parameter("parameter", range(tree.horizon + 1), system.parameters)
        self.parameters.write(system.defaults)
        self.probabilities = self.parameter("probability", self.nodes)
        self.state_scales = self.parameter("state_scale", system.states, value=1.0)
        m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
        for state in self.states.symbols[0]:
            state.fix()
        for (node, name), variable in m.input.items():
            variable.bounds = tuple(
                m.parameter[tree.stage[node], bound] if isinstance(bound, str) else bound
                for bound in system.inputs[name]
            )
        self.symbols = self.join(self.states.symbols, self.inputs.symbols, self.parameters.symbols)

    def variable(self, name: str, *axes: Any) -> Cells:
        return self._declare(name, pyo.Var(*map(list, axes), initialize=0.0), axes)

    def parameter(self, name: str, *axes: Any, value: float = 0.0) -> Cells:
        component = pyo.Param(*map(list, axes), initialize=value, mutable=True, within=pyo.Any)
        return self._declare(name, component, axes)

    def join(self, states: np.ndarray, inputs: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """The values (nodes, names) at each node. A leaf repeats its parent's input."""
        leaves = self.tree.parent[self.tree.decisions :]
        return np.hstack([states, np.vstack([inputs, inputs[leaves]]), parameters[self.tree.stage]])

    def features(self, features: Features, values: np.ndarray, past: np.ndarray) -> np.ndarray:
        """A predictor's inputs at each node with an input. `past` holds the earlier steps, oldest first."""
        return np.vstack([values, past])[self.tree.ancestors(features.lags)[self.decisions], features.columns]

    def finish(self, mismatch: np.ndarray, *, adaptive: bool) -> None:
        """Add the equations, the limits and the objective, given the `mismatch` (nodes − 1, states).

        An `adaptive` tree has parameters for the limits' margins and for a pull towards the last plan.
        """
        nominal = self._collocation() if self.system.continuous else self._model(self.symbols[self.decisions])
        following = nominal[self.tree.parent[1:]] + mismatch
        self._equations("dynamics", self.states.symbols[1:], following, self.nodes[1:])
        penalty = self._limits(adaptive)
        self.model.objective = pyo.Objective(expr=pyo.quicksum([*self._costs(adaptive), *penalty]))

    def read(self) -> np.ndarray:
        """The model's present values (nodes, names)."""
        return self.join(self.states.read(), self.inputs.read(), self.parameters.read())

    def set_root(self, state: np.ndarray) -> None:
        write_values(self.states.items, state)

    def set_margins(self, shifts: np.ndarray) -> None:
        """Hold each row of `model.limit` at its states plus `shifts` (rows, states)."""
        self._margins.write(shifts[self._shifted])

    def pull_towards(self, values: np.ndarray, weights: np.ndarray) -> None:
        """Penalise each input's squared distance from the plan `values` by its weight."""
        self.last_plan.write(values[self.decisions, self.system.input_columns])
        self.damping.write(weights)

    def start_from(self, values: np.ndarray) -> None:
        """Set the root, and every variable that the user has not fixed, from a plan (nodes, names)."""
        size = len(self.system.states)
        fixed = [variable for variable in self.model.component_data_objects(pyo.Var) if variable.fixed]
        kept = read_values(fixed)
        self.states.write(values[:, :size])
        self.inputs.write(values[self.decisions, self.system.input_columns])
        self.slacks.write(0.0)
        if self.system.continuous:
            inner = self.system.inner_states(values[self.decisions])
            self.inner_states.write(
                np.where(np.isnan(inner), values[self.decisions, None, None, :size], inner)
            )
        write_values(fixed, kept)
        self.set_root(values[0, :size])
        self.algebra.initialize()

    def scale_variables(self, states: np.ndarray, inputs: np.ndarray) -> None:
        self.state_scales.write(states)
        # The root is fixed, and Pyomo's writer warns of a factor on a fixed variable.
        groups = [(self.states.symbols[1:], states), (self.inputs.symbols, inputs)]
        groups += [(self.inner_states.symbols, states)] if self.system.continuous else []
        for symbols, scales in groups:
            factors = np.broadcast_to(1 / scales, symbols.shape).ravel().tolist()
            self.model.scaling_factor.update(zip(symbols.flat, factors, strict=True))

    def _declare(self, name: str, component: Any, axes: Sequence[Any]) -> Cells:
        self.model.add_component(name, component)
        return Cells(component, [len(axis) for axis in axes])

    def _evaluate(self, formula: Formula, values: np.ndarray) -> dict[str, np.ndarray]:
        results = formula.evaluate(columns_of(values, self.system.names), self.algebra)
        return {name: np.broadcast_to(result, values.shape[:-1]) for name, result in results.items()}

    def _model(self, values: np.ndarray) -> np.ndarray:
        results = self._evaluate(self.system.formula, values)
        return np.stack([results[name] for name in self.system.states], axis=-1).astype(object)

    def _collocation(self) -> np.ndarray:
        system, size = self.system, len(self.system.states)
        axes = self.decisions, range(system.elements), range(system.collocation_points)
        self.inner_states = self.variable("inner_state", *axes, system.states)
        inner = self.inner_states.symbols
        held = self.symbols[self.decisions, None, None, size:]
        rates = self._model(
            np.concatenate([inner, np.broadcast_to(held, (*inner.shape[:-1], held.shape[-1]))], -1)
        )
        # In this form each equation holds one rate, which keeps the derivatives sparse.
        slopes = np.linalg.inv(radau_matrix(system.collocation_points))
        starts = np.concatenate([self.states.symbols[self.decisions, None], inner[:, :-1, -1]], axis=1)
        weights = np.hstack([-slopes.sum(axis=1, keepdims=True), slopes])
        change = self.algebra.matmul(weights, np.concatenate([starts[:, :, None], inner], axis=2))
        self._equations("collocation", change, system.dt / system.elements * rates, *axes)
        return inner[:, -1, -1]

    def _equations(self, name: str, left: np.ndarray, right: np.ndarray, *axes: Any) -> None:
        residuals = ((left - right) / self.state_scales.symbols).ravel()
        index = [*map(list, axes), list(self.system.states)]
        equations = {key: residual == 0 for key, residual in zip(product(*index), residuals, strict=True)}
        self.model.add_component(name, pyo.Constraint(*index, rule=equations))

    def _limits(self, margins: bool) -> list[Any]:
        m, tree, limits = self.model, self.tree, self.goals.limits
        self.limit_nodes = [np.flatnonzero(np.isin(tree.stage, limit.stages)) for limit in limits]
        pairs = list(zip(limits, self.limit_nodes, strict=True))
        #: The node and the limit of each slack.
        self.places = [(node, limit.name) for limit, nodes in pairs for node in nodes.tolist()]
        rows = [
            (n, limit.name, side) for limit, nodes in pairs for side in limit.sides for n in nodes.tolist()
        ]
        self.limit_scales = self.parameter("limit_scale", [limit.name for limit in limits], value=1.0)
        self.slacks = self.variable("slack", self.places)
        m.slack.setlb(0.0)
        sides = [(side, len(nodes)) for limit, nodes in pairs for side in limit.sides.values()]
        values = self.symbols[[node for node, *_ in rows]]
        if margins:
            self._add_margins(values, rows, [side for side, count in sides for _ in range(count)])
        groups = zip(
            sides, np.split(values, np.cumsum([count for _, count in sides], dtype=int)), strict=False
        )
        excesses = (excess for (side, _), at in groups for excess in self._evaluate(side, at)[""])
        inequalities = {
            row: excess / m.limit_scale[row[1]] - m.slack[row[:2]] / PERCENT <= 0
            for row, excess in zip(rows, excesses, strict=True)
        }
        m.limit = pyo.Constraint(rows, rule=inequalities)
        stages = tree.stage[[node for node, _ in self.places]]
        self.slack_weights = _SLACK_WEIGHT * np.where(stages <= 1, _FIRST_STAGE_PRIORITY, 1.0)
        return list(self.slack_weights * self.slacks.symbols)

    def _add_margins(self, values: np.ndarray, rows: list[Any], formulas: list[Formula]) -> None:
        """Add a parameter to each state in `values` (rows, names) that its row's formula uses."""
        states = list(self.system.states)
        used = [
            (k, j) for k, side in enumerate(formulas) for j, x in enumerate(states) if x in side.arguments
        ]
        self._shifted = tuple(np.array(used, dtype=int).reshape(-1, 2).T)
        self._margins = self.parameter("margin", [(*rows[k], states[j]) for k, j in used])
        values[self._shifted] += self._margins.symbols

    def _costs(self, damping: bool) -> list[Any]:
        names, count = self.system.inputs, self.tree.decisions
        self.cost_weight = self.parameter("cost_weight", value=1.0)
        self.previous_inputs = self.parameter("previous_input", names)
        self.move_weights = self.parameter("move_weight", ["first", "later"], names)
        inputs = self.inputs.symbols
        weights = self.probabilities.symbols * self.cost_weight.symbols
        earlier = np.vstack([self.previous_inputs.symbols, inputs[self.tree.parent[1:count]]])
        move_weights = self.move_weights.symbols[self.tree.stage[:count].clip(max=1)]
        terms = [
            *self._cost("stage", self.goals.stage_cost, self.decisions, weights),
            *self._cost("terminal", self.goals.terminal_cost, self.nodes[count:], weights),
            weights[:count, None] * move_weights * (inputs - earlier) ** 2,
        ]
        if damping:
            self.last_plan = self.parameter("last_plan", self.decisions, names)
            self.damping = self.parameter("damping", names)
            terms.append(
                weights[:count, None] * self.damping.symbols * (inputs - self.last_plan.symbols) ** 2
            )
        return [term for group in terms for term in group.ravel()]

    def _cost(self, name: str, cost: Formula, nodes: range, weights: np.ndarray) -> list[np.ndarray]:
        """The cost's terms at `nodes`. Each max(a, b) becomes a variable that lies above both a and b."""

        def weighted(piece: Piece) -> np.ndarray:
            return weights[nodes] * piece[0] * self._evaluate(piece[1], self.symbols[nodes])[""]

        smooth, pairs = split_kinks(cost)
        if not pairs:
            return list(map(weighted, smooth))
        peaks = self.variable(f"{name}_peak", range(len(pairs)), nodes).symbols
        gaps = (np.array([list(map(weighted, pair)) for pair in pairs]) - peaks[:, None]).ravel()
        self.model.add_component(
            f"{name}_peak_floor",
            pyo.Constraint(range(len(gaps)), rule=dict(enumerate(gap <= 0 for gap in gaps))),
        )
        return [*map(weighted, smooth), peaks]
