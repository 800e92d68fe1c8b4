"""The scenario tree as a Pyomo block."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bhmopt.control.actuators import rate_limits, stepped
from bhmopt.control.features import Features
from bhmopt.control.goals import Goals, Side
from bhmopt.control.planning.kinks import Piece, split_kinks
from bhmopt.control.planning.roots import RoundedRoots
from bhmopt.control.planning.tree import Tree
from bhmopt.dynamics.collocation import radau_residuals
from bhmopt.dynamics.system import System
from bhmopt.expressions import BlockAlgebra, Formula, objects
from bhmopt.expressions.algebra import times
from bhmopt.solver.repeated.values import Values

#: Slack is in percent of a limit's scale.
PERCENT = 100.0
#: An excess below this share of the limit's scale is rounding.
LIMIT_TOLERANCE = 1e-6
_BY_NODE = "state", "input", "slack", "dynamics", "limit", "rate_limit", "level_share", "level_range"


class Cells:
    """An indexed Var or mutable Param, read and written as an array among the block's `values`."""

    def __init__(self, values: Values, component: Any, shape: Sequence[int]) -> None:
        items = list(component.values())
        self.symbols, self._values = objects(items).reshape(shape), values
        self.places = values.add(items).reshape(shape)

    def read(self) -> np.ndarray:
        return np.asarray(self._values.array[self.places])

    def write(self, values: Any) -> None:
        if self.places.size:
            self._values.array[self.places] = values


class TreeBlock:
    """Builds the model, and keeps its numbers in `values`, from which Pyomo gets them only on request.

        min  weight[cost] · Σₙ probability[n] · (cost + move penalty) + Σ weight[rank] · slack
        s.t. state[n] = f(state[parent], input[parent], parameter, scenario[n]) + mismatch[n]
             limit(state[n] + margin[n], input[n]) ≤ slack[n]
             |input[n] − input[parent]| ≤ rate limit

    A node has one input for all its children, so no decision can anticipate its branch. The `uncertain`
    parameters have a value for each node, which acts in the step that leads to it. `past` holds the `depth`
    steps before the root.
    """

    #: For each row of `model.limit`: its node, and the node whose margins it needs.
    _own_row_nodes: np.ndarray
    row_nodes: np.ndarray

    def __init__(
        self, system: System, tree: Tree, goals: Goals, uncertain: Sequence[str], depth: int
    ) -> None:
        self.system, self.tree, self.goals = system, tree, goals
        self.model = m = pyo.ConcreteModel(name="scenario tree")
        self.values, self.algebra = Values(), BlockAlgebra(m)
        self.roots = RoundedRoots(self.parameter, system)
        self.nodes, self.decisions = range(len(tree)), range(tree.decisions)
        self.states = self.variable("state", self.nodes, system.states)
        self.inputs = self.variable("input", self.decisions, system.inputs)
        self.parameters = self.parameter("parameter", range(tree.horizon + 1), system.parameters)
        self.parameters.write(system.defaults)
        self.uncertain = [system.names.index(name) for name in uncertain]
        self.scenarios = self.parameter("scenario", self.nodes, uncertain)
        self.scenarios.write([system.parameters[name] for name in uncertain])
        self.past = self.parameter("past", range(-depth, 0), system.names)
        self.previous_inputs = self.parameter("previous_input", system.inputs)
        self.probabilities = self.parameter("probability", self.nodes)
        self.state_scales = self.parameter("state_scale", system.states, value=1.0)
        #: 1 for each step of the plan, and 0 for those after a batch's end, in which nothing changes.
        self.running = self.parameter("running", range(tree.horizon), value=1.0)
        #: By stage and limit: 0 after a batch's end, and for a terminal limit while that end is out of view.
        names = [limit.name for limit in goals.limits]
        self.in_force = self.parameter("in_force", range(tree.horizon + 1), names, value=1.0)
        self.remaining: int | None = None
        #: How many steps of the plan count.
        self.steps = tree.horizon
        self._nearer_end = False
        #: Of the slacks of each rank of limits, and then of the cost.
        self.weights = self.parameter("weight", [*range(goals.ranks), "cost"], value=1.0)
        m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
        for state in self.states.symbols[0]:
            state.fix()
        self._bound_inputs()
        # A leaf repeats its parent's input.
        self._input_nodes = np.append(self.decisions, tree.parent[tree.decisions :])
        parts = self.states, self.inputs, self.parameters, self.scenarios
        self.symbols = self._join(*(part.symbols for part in parts))
        self._places = self._join(*(part.places for part in parts))
        self._inner: tuple[Cells, np.ndarray] | None = None

    def variable(self, name: str, *axes: Any) -> Cells:
        return self._declare(name, pyo.Var(*map(list, axes), initialize=0.0), axes)

    def parameter(self, name: str, *axes: Any, value: float = 0.0) -> Cells:
        component = pyo.Param(*map(list, axes), initialize=value, mutable=True, within=pyo.Any)
        return self._declare(name, component, axes)

    def features(self, features: Features, values: np.ndarray, past: np.ndarray) -> np.ndarray:
        """A predictor's inputs at each node with an input. `past` holds the earlier steps, oldest first."""
        steps = np.vstack([values, past])
        return features.read(
            lambda lags, columns: steps[self.tree.ancestors(lags)[: self.tree.decisions], columns]
        )

    def finish(self, mismatch: np.ndarray, hold: Callable[..., np.ndarray], *, adaptive: bool) -> None:
        """Add the equations, the limits and the objective, given the `mismatch` (nodes − 1, states).

        `hold` does the job of `System.hold` in each step. An `adaptive` tree has parameters for the limits'
        margins and for a pull towards the last plan.
        """
        self._dynamics(mismatch, hold)
        earlier = np.vstack(
            [self.previous_inputs.symbols, self.inputs.symbols[self.tree.parent[self.decisions[1:]]]]
        )
        moves = self.inputs.symbols - earlier
        self._rate_limits(moves)
        penalty = self._limits(adaptive)
        self.model.objective = pyo.Objective(expr=pyo.quicksum([*self._costs(moves, adaptive), *penalty]))

    def read(self) -> np.ndarray:
        """The model's present values (nodes, names)."""
        return self.values.array[self._places]

    def penalties(self) -> list[float]:
        """The sum of the slacks of each rank of limits."""
        slacks = self.slacks.read()
        used = slacks > PERCENT * LIMIT_TOLERANCE
        return np.bincount(self.slack_ranks, slacks * used, self.goals.ranks).tolist()

    def limit_gradients(self, values: np.ndarray) -> np.ndarray:
        """The slopes (rows, names) of each row of `model.limit` in the plan `values`."""
        return self.goals.gradients(values)[self.row_nodes, self.row_sides]

    def end_after(self, remaining: int | None) -> None:
        """End a batch after so many steps. The states then stand still, so the leaves hold the last ones."""
        self._nearer_end = remaining is not None and remaining < self.steps
        if remaining == self.remaining:
            return
        horizon, stages = self.tree.horizon, self.tree.stage[self._own_row_nodes]
        self.remaining, self.steps = remaining, min(remaining or horizon, horizon)
        self.running.write(np.arange(horizon) < self.steps)
        in_force = np.ones(self.in_force.symbols.shape)
        in_force[self.steps : horizon] = [limit.hard for limit in self.goals.limits]
        if remaining is not None and remaining > horizon:
            in_force[horizon] = [not limit.terminal for limit in self.goals.limits]
        self.in_force.write(in_force)
        # A leaf needs the margins of the node that it repeats, and a row that is not in force needs none.
        ends = self.tree.ancestors(np.array([horizon - self.steps]))[self._own_row_nodes, 0]
        self.row_nodes = np.where(stages == horizon, ends, self._own_row_nodes * (stages < self.steps))
        vars(self).pop("row_ancestors", None)

    def expected_cost(self, values: np.ndarray, probabilities: np.ndarray) -> float:
        if self.steps < self.tree.horizon:
            probabilities = probabilities * np.append(self.running.read(), 1.0)[self.tree.stage]
        return self.goals.expected_cost(values, probabilities, self.tree.decisions)

    @cached_property
    def row_ancestors(self) -> np.ndarray:
        """For each row of `model.limit`, the node (rows, steps) so many steps earlier, or the root."""
        return self.tree.ancestors(np.arange(self.tree.horizon + 1))[self.row_nodes].clip(0)

    def set_root(self, state: np.ndarray) -> None:
        self.values.array[self.states.places[0]] = state

    def moved_on(self, schedule: np.ndarray) -> bool:
        """Whether the problem is nearer to the last one a stage later than at the same stage."""
        # An algebraic variable has no known successor, and would be left behind by its states.
        if self.algebra.initializers:
            return False
        if self._nearer_end or not schedule.size:
            return self._nearer_end
        last = self.parameters.read()
        later, same = (np.abs(schedule[:-1] - part).sum(axis=0) for part in (last[1:], last[:-1]))
        return bool((later < same).any())

    @cached_property
    def following(self) -> np.ndarray:
        """Each node's child on its own branch. A leaf has itself."""
        tree, nodes = self.tree, np.arange(len(self.tree))
        heirs = nodes[1:][tree.branch[1:] == tree.branch[tree.parent[1:]].clip(0)]
        nodes[tree.parent[heirs]] = heirs
        return nodes

    def successor(self, item: Any) -> Any:
        """The variable or constraint that does the job of `item` one stage later, or else `item` itself."""
        component, following = item.parent_component(), self.following
        if self._inner and component.local_name in ("inner_state", "collocation"):
            # These are numbered by step, and there may be a step into each node after the root.
            following = following[1:] - 1 if len(self._inner[1]) == len(following) - 1 else following
        elif component.local_name not in _BY_NODE:
            return item
        node, *rest = item.index()
        key = (int(following[node]), *rest)
        return component[key] if key in component.index_set() else item

    def set_margins(self, shifts: np.ndarray) -> None:
        """Hold each row of `model.limit` at its states plus `shifts` (rows, states)."""
        self._margins.write(shifts[self._shifted])

    def pull_towards(self, values: np.ndarray, weights: np.ndarray) -> None:
        """Penalise each input's squared distance from the plan `values` by its weight."""
        self.last_plan.write(values[: self.tree.decisions, self.system.input_columns])
        self.damping.write(weights)

    def start_from(self, values: np.ndarray) -> None:
        """Set the root, and every variable that the user has not fixed, from a plan (nodes, names)."""
        size = len(self.system.states)
        fixed = [variable for variable in self.model.component_data_objects(pyo.Var) if variable.fixed]
        held = self.values.positions(fixed)
        kept = self.values.array[held]
        self.states.write(values[:, :size])
        self.inputs.write(values[self.decisions, self.system.input_columns])
        self.slacks.write(0.0)
        if self._inner:
            cells, sources = self._inner
            acting = self.features(Features.acting(self.system), values, self.past.read())[sources]
            inner = self.system.inner_states(acting).reshape(len(sources), -1, size)
            cells.write(np.where(np.isnan(inner), acting[:, None, :size], inner)[:, : cells.symbols.shape[1]])
        self.values.array[held] = kept
        self.set_root(values[0, :size])
        if self.algebra.initializers:
            self.values.to_model()
            self.algebra.initialize()
            self.values.from_model()

    def scale_variables(self, states: np.ndarray, inputs: np.ndarray) -> None:
        self.state_scales.write(states)
        # The root is fixed, and Pyomo's writer warns of a factor on a fixed variable.
        groups = [(self.states.symbols[1:], states), (self.inputs.symbols, inputs)]
        groups += [(self._inner[0].symbols, states)] if self._inner else []
        for symbols, scales in groups:
            factors = np.broadcast_to(1 / scales, symbols.shape).ravel().tolist()
            self.model.scaling_factor.update(zip(symbols.flat, factors, strict=True))

    def _declare(self, name: str, component: Any, axes: Sequence[Any]) -> Cells:
        self.model.add_component(name, component)
        return Cells(self.values, component, [len(axis) for axis in axes])

    def _join(self, states: Any, inputs: Any, parameters: Any, scenarios: Any) -> np.ndarray:
        values = np.concatenate([states, inputs[self._input_nodes], parameters[self.tree.stage]], axis=1)
        if self.uncertain:
            values[:, self.uncertain] = scenarios
        return values

    def _bound_inputs(self) -> None:
        """A stepped input is continuous here, between `level_bounds` that the search over its levels narrows.

        It is a share of the way between them, since bounds that meet would leave the solver no interior.
        """
        m, system, columns = self.model, self.system, stepped(self.system)
        for (node, name), variable in m.input.items():
            if name not in system.levels:
                stage = self.tree.stage[node]
                variable.bounds = [
                    m.parameter[stage, b] if isinstance(b, str) else b for b in system.inputs[name]
                ]
        self.level_bounds = self.parameter("level_bound", ["lower", "upper"], self.decisions, system.levels)
        limits = system.bounds(system.inputs, system.defaults)[:, None, columns]
        self.level_bounds.write(limits)
        shares = self.variable("level_share", self.decisions, system.levels).symbols
        for share in shares.flat:
            share.bounds = 0, 1
        lower, upper = self.level_bounds.symbols
        gaps = (lower + (upper - lower) * shares - self.inputs.symbols[:, columns]) / np.ptp(limits, axis=0)
        self._equations("level_range", gaps, self.decisions, system.levels)

    def _model(self, values: np.ndarray) -> np.ndarray:
        results = self.system.evaluate(self.roots.rounded(self.system.formula), values, self.algebra)
        return np.stack([results[name] for name in self.system.states], axis=-1).astype(object)

    def _dynamics(self, mismatch: np.ndarray, hold: Callable[..., np.ndarray]) -> None:
        system, parents, children = self.system, self.tree.parent[1:], self.states.symbols[1:]
        running = self.running.symbols[self.tree.stage[self.decisions], None]
        mismatch = np.frompyfunc(times, 2, 1)(running[parents], mismatch)
        # An ODE's step can end on its node's own variables, unless that puts a predictor inside its rates.
        direct = system.continuous and not any(map(pyo.is_potentially_variable, mismatch.flat))
        # Otherwise siblings share one step, unless their parameters differ.
        sources = parents if direct or self.uncertain else np.array(self.decisions)
        values = self.features(Features.acting(system), self.symbols, self.past.symbols)[sources]
        if self.uncertain:
            values[:, self.uncertain] = self.scenarios.symbols[1:]
        values = hold(values, self.algebra)
        if system.continuous:
            nominal = self._collocation(values, sources, children - mismatch if direct else None)
        else:
            nominal = (
                running[sources] * self._model(values) + (1 - running[sources]) * self.states.symbols[sources]
            )
        if not direct:
            following = (nominal if self.uncertain else nominal[parents]) + mismatch
            self._equations(
                "dynamics", (children - following) / self.state_scales.symbols, self.nodes[1:], system.states
            )

    def _collocation(self, values: np.ndarray, sources: np.ndarray, ends: np.ndarray | None) -> np.ndarray:
        system, size = self.system, len(self.system.states)
        axes = range(len(values)), range(system.elements), range(system.collocation_points)
        points = range(system.elements * system.collocation_points - (ends is not None))
        self._inner = self.variable("inner_state", axes[0], points, system.states), sources
        inner = self._inner[0].symbols
        inner = inner if ends is None else np.concatenate([inner, ends[:, None]], axis=1)
        inner = inner.reshape(*map(len, axes), size)
        lengths = system.dt * self.running.symbols[self.tree.stage[sources], None, None, None]
        residuals = radau_residuals(self._model, values, inner, lengths, self.algebra)
        self._equations("collocation", residuals / self.state_scales.symbols, *axes, system.states)
        return inner[:, -1, -1]

    def _equations(self, name: str, residuals: np.ndarray, *axes: Any) -> None:
        equations = {key: residual == 0 for key, residual in zip(product(*axes), residuals.flat, strict=True)}
        self.model.add_component(name, pyo.Constraint(*map(list, axes), rule=equations))

    def _rate_limits(self, moves: np.ndarray) -> None:
        m, names = self.model, list(self.system.inputs)
        self.largest_moves = self.parameter("largest_move", range(self.tree.horizon), names)
        self.largest_moves.write(rate_limits(self.system))
        rule = {
            (node, name): pyo.inequality(
                -1, moves[node, names.index(name)] / m.largest_move[self.tree.stage[node], name], 1
            )
            for node, name in product(self.decisions, self.system.rate_limits)
        }
        m.rate_limit = pyo.Constraint(list(rule), rule=rule)

    def _evaluate(self, formula: Formula, values: np.ndarray, *, cost: bool = False) -> np.ndarray:
        held = self.system.hold(values, self.algebra) if self.goals.uses_held else values
        return self.system.evaluate(self.roots.rounded(formula, cost=cost), held, self.algebra)[""]

    def _limits(self, margins: bool) -> list[Any]:
        m, limits, sides = self.model, self.goals.limits, self.goals.sides
        nodes = {
            limit.name: np.flatnonzero(np.isin(self.tree.stage, limit.stages)).tolist() for limit in limits
        }
        #: The node and the limit of each slack.
        self.places = [(n, limit.name) for limit in limits if not limit.hard for n in nodes[limit.name]]
        ranks = {limit.name: limit.rank for limit in limits}
        self.slack_ranks = np.array([ranks[name] for _, name in self.places], dtype=int)
        rows = [(node, k) for k, side in enumerate(sides) for node in nodes[side.limit.name]]
        self.row_nodes, self.row_sides = np.array(rows, dtype=int).reshape(-1, 2).T
        self._own_row_nodes = self.row_nodes
        keys = [(node, sides[k].limit.name, sides[k].name) for node, k in rows]
        self.limit_scales = self.parameter("limit_scale", list(nodes), value=1.0)
        self.slacks = self.variable("slack", self.places)
        m.slack.setlb(0.0)
        values = self.symbols[self.row_nodes]
        if margins:
            self._add_margins(values, keys, [sides[k] for _, k in rows])
        excesses = (
            excess / m.limit_scale[side.limit.name]
            for k, side in enumerate(sides)
            for excess in self._evaluate(side.formula, values[self.row_sides == k])
        )
        inequalities = {}
        for (node, name, side), excess in zip(keys, excesses, strict=True):
            if (node, name) in m.slack:
                in_force = m.in_force[self.tree.stage[node], name]
                excess = in_force * excess - (1 - in_force) - m.slack[node, name] / PERCENT
            inequalities[node, name, side] = excess <= 0
        m.limit = pyo.Constraint(keys, rule=inequalities)
        return list(self.weights.symbols[self.slack_ranks] * self.slacks.symbols)

    def _add_margins(self, values: np.ndarray, keys: list[Any], sides: list[Side]) -> None:
        """Add a parameter to each state in `values` (rows, names) that its row may depend on."""
        states, algebraic = list(self.system.states), set(self.system.algebraic)
        used = [
            (k, j)
            for k, side in enumerate(sides)
            for j, name in enumerate(states)
            if not {name, *algebraic}.isdisjoint(side.formula.arguments)
        ]
        self._shifted = tuple(np.array(used, dtype=int).reshape(-1, 2).T)
        self._margins = self.parameter("margin", [(*keys[k], states[j]) for k, j in used])
        values[self._shifted] += self._margins.symbols

    def _costs(self, moves: np.ndarray, damping: bool) -> list[Any]:
        names, count = self.system.inputs, self.tree.decisions
        self.move_weights = self.parameter("move_weight", ["first", "later"], names)
        weights = self.probabilities.symbols * self.weights.symbols[-1:]
        running = self.running.symbols[self.tree.stage[:count]]
        terms = [
            *self._cost("stage", self.goals.stage_cost, self.decisions, weights[:count] * running),
            *self._cost("terminal", self.goals.terminal_cost, self.nodes[count:], weights),
            weights[:count, None] * self.move_weights.symbols[self.tree.stage[:count].clip(max=1)] * moves**2,
        ]
        if damping:
            self.last_plan = self.parameter("last_plan", self.decisions, names)
            self.damping = self.parameter("damping", names)
            distances = (self.inputs.symbols - self.last_plan.symbols) ** 2
            terms.append(weights[:count, None] * self.damping.symbols * distances)
        return [term for group in terms for term in group.ravel()]

    def _cost(self, name: str, cost: Formula, nodes: range, weights: np.ndarray) -> list[np.ndarray]:
        """The cost's terms at `nodes`. Each max(a, b) becomes a variable that lies above both a and b."""

        def weighted(piece: Piece) -> np.ndarray:
            return weights[nodes] * piece[0] * self._evaluate(piece[1], self.symbols[nodes], cost=True)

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
