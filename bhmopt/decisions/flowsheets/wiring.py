"""From Pyomo expressions of other blocks' outputs to one `Flowsheet`, and the expressions that feed it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np
from pyomo.core.expr import replace_expressions

from bhmopt.decisions.flowsheets.predictor import Flowsheet, Link, Unit
from bhmopt.decisions.source import Source, current_values, input_expression, named_inputs
from bhmopt.decisions.tracing import output_symbols, pure_formula
from bhmopt.errors import ModelError
from bhmopt.expressions import Formula
from bhmopt.expressions.algebra import is_number, leaves_of
from bhmopt.expressions.formula import call_by_name
from bhmopt.expressions.units import conversion, pint_unit, unit_text
from bhmopt.predictors.base import PartlyGiven, Predictor
from bhmopt.predictors.signature import Signature

_ARGUMENT = Formula((("argument", "0"),), {"": 0})


@dataclass(frozen=True, eq=False)
class Wire:
    """A formula whose argument "i" is an output of a node, by position. None stands for the node it feeds."""

    formula: Formula
    streams: tuple[tuple["Node | None", int], ...] = ()


@dataclass(frozen=True, eq=False)
class Node:
    """A predictor, and what feeds each of its inputs."""

    predictor: Predictor
    noise: bool
    inputs: tuple[Wire, ...]
    #: The other blocks' outputs that it uses, directly or not.
    uses: tuple[Any, ...] = ()

    @property
    def is_plain(self) -> bool:
        return all(wire.formula.steps == (("leaf", 0),) for wire in self.inputs)


def outputs_in(expression: Any) -> list[Any]:
    """What `UncertainBlock.output` gave, wherever it stands in `expression`."""
    if not hasattr(expression, "is_expression_type") or expression.is_indexed():
        return []
    return [leaf for leaf in leaves_of(expression) if hasattr(leaf, "stream")]


def used_outputs(expressions: Any) -> tuple[Any, ...]:
    outputs = [output for expression in expressions for output in outputs_in(expression)]
    return tuple({id(each): each for output in outputs for each in (output, *output.stream[0].uses)}.values())


def node_of(predictor: Predictor, inputs: Any, noise: bool) -> Node:
    wires, expressions = [], []
    for name, value in named_inputs(predictor, inputs).items():
        role, own = f"the input {name!r}", {}
        if callable(value) and not hasattr(value, "is_expression_type") and not hasattr(value, "is_indexed"):
            own = output_symbols(predictor.signature)
            value = call_by_name(value, own, role=role)
        expressions.append(value)
        if hasattr(value, "is_expression_type") and not value.is_indexed():
            _refuse_measures(value, role)
        if not (outputs_in(value) or _uses_any(value, own)):
            wires.append(Wire(Formula((("leaf", 0),), {"": 0}, (input_expression(predictor, name, value),))))
            continue
        wire, units = _wire(value, list(own.values()), role)
        if not is_number(units) and (wanted := predictor.signature.units.get(name)):
            slope, offset = conversion(pint_unit(units), wanted, role)
            steps = wire.formula.scaled(slope).steps
            steps += (("constant", offset), ("add", len(steps) - 1, len(steps)))
            wire = replace(wire, formula=Formula(steps, {"": len(steps) - 1}, wire.formula.leaves))
        wires.append(wire)
    return Node(predictor, noise, tuple(wires), used_outputs(expressions))


def _uses_any(expression: Any, symbols: Mapping[str, Any]) -> bool:
    own = set(map(id, symbols.values()))
    return hasattr(expression, "is_expression_type") and any(
        id(leaf) in own for leaf in leaves_of(expression)
    )


def _refuse_measures(expression: Any, role: str) -> None:
    for leaf in leaves_of(expression):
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
    return Wire(replace(formula, steps=steps), tuple(streams[int(name)] for name in moved)), units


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
        predictor, data = node.predictor, node.predictor.signature.data_bounds
        links = {
            name: link(wire, node, data.get(name))
            for name, wire in zip(predictor.inputs, node.inputs, strict=True)
        }
        while isinstance(predictor, PartlyGiven):
            links |= {
                name: Link(Formula((("constant", value),), {"": 0}), (), ())
                for name, value in predictor.fixed.items()
            }
            predictor = predictor.predictor
        family = families.setdefault(_posterior(predictor), len(families))
        parts.append(
            Unit(
                predictor, family, node.noise, tuple(links[name] for name in predictor.inputs), node in drawn
            )
        )
    links = {name: link(wire) for name, wire in results.items()}
    logs = tuple(
        name
        for name, wire in results.items()
        if _logs(wire) and wire.streams[0][0] not in drawn and _is_stream(wire)
    )
    fed = dict(inputs.values())
    signature = Signature(tuple(fed), tuple(results), bounds, logs, units)
    return Flowsheet(signature, tuple(parts), tuple(links.values())), list(fed.values())


def _ordered(results: Mapping[str, Wire]) -> tuple[list[Node], set[Node]]:
    """Every node after those that feed it, with the ones that must be drawn first; and those."""
    nodes: dict[Node, None] = {}
    drawn = set()

    def visit(node: Any) -> None:
        if node not in nodes:
            for source, _ in (stream for wire in node.inputs for stream in wire.streams):
                drawn.add(source or node)
                if source:
                    visit(source)
            nodes[node] = None

    for wire in results.values():
        for node, _ in wire.streams:
            visit(node)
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


def _posterior(predictor: Predictor) -> Any:
    """Equal for one predictor and its copies with other units."""
    if not is_dataclass(predictor):
        return id(predictor)
    return tuple(id(getattr(predictor, part.name)) for part in fields(predictor) if part.name != "signature")
