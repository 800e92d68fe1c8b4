"""From Pyomo expressions of other blocks' outputs to one `Flowsheet`, and the expressions that feed it."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pyomo.core.expr import replace_expressions

from bhmopt.calibration.runs import WithRuns
from bhmopt.decisions.flowsheets.predictor import Flowsheet, Link, Unit
from bhmopt.decisions.source import Source, current_values, input_expression, named_inputs
from bhmopt.decisions.tracing import output_symbols, pure_formula
from bhmopt.errors import LimitError, ModelError, listing
from bhmopt.expressions import Formula
from bhmopt.expressions.algebra import is_expression, is_number, leaves_of
from bhmopt.expressions.formula import call_by_name
from bhmopt.expressions.units import conversion, pint_unit, unit_text
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.signature import Signature

_ARGUMENT = Formula((("argument", "0"),), {"": 0})
#: A week by the hour. Each pair of blocks has terms of its own, and this many take over 10 GB to solve.
_MOST_CORRELATED = 170


@dataclass(frozen=True, eq=False)
class Wire:
    """A formula whose argument "i" is an output of a node, by position. None stands for the node it feeds."""

    formula: Formula
    streams: tuple[tuple["Node | None", int], ...] = ()
    #: The components that stand for those outputs.
    outputs: tuple[Any, ...] = ()
    #: The nodes among those that lie downstream, where the wire closes a loop.
    returns: tuple["Node", ...] = ()


@dataclass(eq=False)
class Node:
    """A predictor, and what feeds each of its inputs."""

    predictor: Predictor
    noise: bool
    inputs: tuple[Wire, ...]
    #: For a block over several, the outputs that its predictor is made of.
    joins: tuple[Any, ...] = ()

    @property
    def is_plain(self) -> bool:
        return all(wire.formula.steps == (("leaf", 0),) for wire in self.inputs)

    @property
    def uses(self) -> list[Any]:
        """The blocks' outputs that it uses, directly or not."""
        found: dict[int, Any] = {}
        waiting = [self]
        for node in waiting:
            for output in (*node.joins, *(output for wire in node.inputs for output in wire.outputs)):
                if id(output) not in found:
                    found[id(output)] = output
                    waiting.append(output.stream[0])
        return list(found.values())

    def follows(self, other: "Node") -> bool:
        """Whether it is `other`, or downstream of it."""
        return self is other or any(output.stream[0] is other for output in self.uses)


def _leaves(value: Any) -> list[Any]:
    """Those of one Pyomo expression, and none of anything else."""
    return list(leaves_of(value)) if is_expression(value) else []


def outputs_in(expression: Any) -> list[Any]:
    """What `UncertainBlock.output` gave, wherever it stands in `expression`."""
    return [leaf for leaf in _leaves(expression) if hasattr(leaf, "stream")]


def node_of(predictor: Predictor, inputs: Any, noise: bool) -> Node:
    wires = (_input_wire(predictor, name, value) for name, value in named_inputs(predictor, inputs).items())
    return Node(predictor, noise, tuple(wires))


def closed_inputs(node: Node, inputs: Any) -> tuple[Wire, ...]:
    """The node's inputs, with these expressions of outputs downstream in place of some."""
    wires = dict(zip(node.predictor.inputs, node.inputs, strict=True))
    if not isinstance(inputs, Mapping) or not inputs or not set(inputs) <= set(wires):
        raise ModelError(f"close_loop needs a dict whose keys are among the inputs {listing(wires)}.")
    for name, value in inputs.items():
        wire = _input_wire(node.predictor, name, value)
        returns = tuple(source for source, _ in wire.streams if source and source.follows(node))
        if not returns:
            raise ModelError(
                f"The input {name!r} closes no loop: it must hold an output(...) of this block, or of one "
                "that this block feeds."
            )
        wires[name] = replace(wire, returns=returns)
    return tuple(wires.values())


def _input_wire(predictor: Predictor, name: str, value: Any) -> Wire:
    role, own = f"the input {name!r}", {}
    if callable(value) and not hasattr(value, "is_indexed"):
        own = output_symbols(predictor.signature)
        value = call_by_name(value, own, role=role)
    _refuse_measures(value, role)
    if not (outputs_in(value) or set(map(id, own.values())) & set(map(id, _leaves(value)))):
        return Wire(Formula((("leaf", 0),), {"": 0}, (input_expression(predictor, name, value),)))
    wire, units = _wire(value, list(own.values()), role)
    if is_number(units) or not (wanted := predictor.signature.units.get(name)):
        return wire
    slope, offset = conversion(pint_unit(units), wanted, role)
    return replace(wire, formula=wire.formula.then("multiply", slope).then("add", offset))


def _refuse_measures(expression: Any, role: str) -> None:
    for leaf in _leaves(expression):
        if hasattr(leaf, "risk"):
            raise ModelError(
                f"{role.capitalize()} holds the measure '{leaf.name}', which drops that block's uncertainty. "
                f"Use {leaf.risk.owner.name}.output(...) to pass it on. For a set point that should follow "
                "the measure, give a Var, and tie that to the measure with a constraint."
            )


def _wire(expression: Any, own: list[Any], role: str) -> tuple[Wire, Any]:
    outputs = outputs_in(expression)
    if not is_number(expression):
        expression = replace_expressions(expression, {}, remove_named_expressions=True)
    symbols = {str(i): symbol for i, symbol in enumerate([*outputs, *own])}
    formula, units = pure_formula(expression, symbols, role)
    if formula.is_condition():
        raise ModelError(f"{role.capitalize()} is a comparison, and must be a number.")
    streams = [*(output.stream for output in outputs), *((None, i) for i in range(len(own)))]
    moved = {name: str(i) for i, name in enumerate(formula.arguments)}
    steps = tuple((step[0], moved[step[1]]) if step[0] == "argument" else step for step in formula.steps)
    used = tuple(streams[int(name)] for name in moved)
    return Wire(replace(formula, steps=steps), used, tuple(outputs)), units


def in_series(node: Node) -> tuple[Predictor, list[Any]]:
    """A predictor of the node's outputs, and its inputs."""
    if node.is_plain:
        return node.predictor, [wire.formula.leaves[0] for wire in node.inputs]
    signature = node.predictor.signature
    wires = {name: Wire(_ARGUMENT, ((node, i),)) for i, name in enumerate(signature.outputs)}
    return _assemble(wires, {name: unit for name, unit in signature.units.items() if name in wires})


def typical_inputs(node: Node, source: Source) -> np.ndarray:
    """The node's inputs at the current point: the median of any that is uncertain."""
    values = current_values(source.inputs)
    if node.is_plain:
        return values
    flowsheet: Any = source.predictor
    found = flowsheet.last_inputs(values)
    return np.array([found[name] for name in node.predictor.inputs])


def combined(quantities: Mapping[str, Any]) -> tuple[Predictor, list[Any]]:
    """A predictor of these expressions of other blocks' outputs, and its inputs."""
    wires, units = {}, {}
    for name, expression in quantities.items():
        role = f"the quantity {name!r}"
        if not outputs_in(expression):
            raise ModelError(f"{role.capitalize()} must be one expression of some blocks' output(...).")
        _refuse_measures(expression, role)
        wires[name], unit = _wire(expression, [], role)
        if not is_number(unit):
            units[name] = unit_text(unit)
    if not wires:
        raise ModelError(
            "UncertainBlock.of needs a quantity by name, such as total=a.output('y') + b.output('y')."
        )
    return _assemble(wires, units)


def _assemble(results: Mapping[str, Wire], units: dict[str, str]) -> tuple[Predictor, list[Any]]:
    nodes, drawn = _ordered(results)
    _require_one_run(nodes)
    position = {node: i for i, node in enumerate(nodes)}
    inputs: dict[int, tuple[str, Any]] = {}
    bounds: dict[str, tuple[float, float]] = {}

    def link(wire: Wire, node: Node | None = None, known: Any = None) -> Link:
        columns = []
        for leaf in wire.formula.leaves:
            name, _ = inputs.setdefault(id(leaf), (f"input {len(inputs) + 1}", leaf))
            if known and _is_stream(wire):
                bounds.setdefault(name, known)
            columns.append(list(inputs).index(id(leaf)))
        streams = tuple((position[source or node], i) for source, i in wire.streams)  # type: ignore[index]
        return Link(replace(wire.formula, leaves=()), streams, tuple(columns))

    families: dict[Any, int] = {}
    parts = []
    for node in nodes:
        data = node.predictor.signature.data_bounds
        pairs = zip(node.predictor.inputs, node.inputs, strict=True)
        links = {name: link(wire, node, data.get(name)) for name, wire in pairs}
        predictor, fixed = node.predictor.unwrapped()
        for name, value in fixed.items():
            links[name] = Link(Formula((("constant", value),), {"": 0}), (), ())
        family = families.setdefault(predictor.identity, len(families))
        feeds = tuple(links[name] for name in predictor.inputs)
        parts.append(Unit(predictor, family, node.noise, feeds, node in drawn))
    _check_size(nodes, parts)
    links = {name: link(wire) for name, wire in results.items()}
    logs = tuple(name for name, wire in results.items() if _is_stream(wire) and set(_logs(wire)) - drawn)
    fed = dict(inputs.values())
    signature = Signature(tuple(fed), tuple(results), bounds, logs, units)
    return Flowsheet(signature, tuple(parts), tuple(links.values())), list(fed.values())


def _check_size(nodes: list[Node], units: list[Unit]) -> None:
    """Correlations between constant inputs are numbers, and a predictor with no discrepancy has none."""
    moving = Counter(
        unit.family
        for node, unit in zip(nodes, units, strict=True)
        if not all(is_number(leaf) for wire in node.inputs for leaf in wire.formula.leaves)
    )
    for family, unit in {unit.family: unit for unit in units}.items():
        if moving[family] > _MOST_CORRELATED and unit.ranks.any():
            raise LimitError(
                f"This joins {moving[family]:,} blocks of one predictor whose inputs can change, and the "
                f"limit is {_MOST_CORRELATED}. Use fewer, longer periods, or a few typical ones with weights."
            )


def _ordered(results: Mapping[str, Wire]) -> tuple[list[Node], set[Node]]:
    """The nodes in the order of flow, with the ones that must be drawn first; and those."""
    nodes: dict[Node, None] = {}
    drawn = set()
    waiting = [node for wire in results.values() for node, _ in wire.streams]

    def visit(node: Any) -> None:
        if node not in nodes:
            for wire in node.inputs:
                waiting.extend(wire.returns)
                for source, _ in wire.streams:
                    drawn.add(source or node)
                    if source and source not in wire.returns:
                        visit(source)
            nodes[node] = None

    for node in waiting:
        visit(node)
    for wire in results.values():
        if not _is_stream(wire):
            # A stream stays Gaussian only if the result is linear in it.
            drawn.update(_logs(wire))
            drawn.update(wire.streams[int(name)][0] for name in _nonlinear_arguments(wire.formula))
    return sorted(nodes, key=lambda node: node not in drawn), drawn


def _is_stream(wire: Wire) -> bool:
    return len(wire.formula.steps) == 1


def _logs(wire: Wire) -> list[Any]:
    """The nodes whose logarithmic outputs it uses."""
    return [node for node, i in wire.streams if node and node.predictor.signature.logarithmic[i]]


def _nonlinear_arguments(formula: Formula) -> set[str]:
    uses: list[set[str]] = []
    found: set[str] = set()
    for operation, *operands in formula.steps:
        if operation in ("argument", "constant", "leaf"):
            uses.append({operands[0]} if operation == "argument" else set())
            continue
        own = [uses[operand] for operand in operands]
        uses.append(set().union(*own))
        is_scaled = (operation == "multiply" and not all(own)) or (operation == "divide" and not own[1])
        if not (is_scaled or operation in ("add", "negative")):
            found |= uses[-1]
    return found


def _require_one_run(nodes: list[Node]) -> None:
    """Two runs of one model share its parameters and part of its error, and a family must share all."""
    runs: dict[Hashable, int | None] = {}
    for predictor in (node.predictor.unwrapped()[0] for node in nodes):
        if (
            isinstance(predictor, WithRuns)
            and runs.setdefault(predictor.identity, predictor.run) != predictor.run
        ):
            pair = runs[predictor.identity], predictor.run
            names = ["a new run" if run is None else f"the run {predictor.run_labels[run]!r}" for run in pair]
            raise ModelError(
                f"This joins blocks for {' and '.join(names)} of one model. They share only part of their "
                "error, which joined blocks cannot describe. Use one run for all, or fit the model with the "
                "run as a categorical input and give each block its level."
            )
