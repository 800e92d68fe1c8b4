"""Before a solve: refuses a model in which a measure is no longer what its block declared."""

from collections.abc import Iterator
from typing import Any

from pyomo.core.base.suffix import SuffixFinder

from bhmopt.decisions.risk import Risk
from bhmopt.decisions.search.program import StochasticProgram
from bhmopt.decisions.tracing import require_matching_units
from bhmopt.errors import ModelError
from bhmopt.expressions.algebra import is_number, leaves_of


def require_intact(program: StochasticProgram) -> list[tuple[Any, list[Risk]]]:
    """Returns each of the user's constraints that holds measures, with those measures."""
    for risk in program.risks:
        risk.require_intact()
    for name, expression in _feeds(program):
        _measures_in(expression, name, program)
        for leaf in leaves_of(expression):
            if not is_number(leaf) and leaf.is_component_type() and not _is_in(leaf, program):
                raise ModelError(
                    f"'{name}' uses '{leaf.name}', which was deleted or replaced, or belongs to another "
                    "model. Declare the block again on this model's components, and then whatever uses it."
                )
    if program.objective is not None:
        _measures_in(program.objective.expr, program.objective.name, program)
        if SuffixFinder("scaling_factor", 1.0, program.model).find(program.objective) < 0:
            raise ModelError(
                f"'{program.objective.name}' has a negative scaling_factor, which reverses its sense for the "
                "solver alone. Make the factor positive, and set the objective's sense."
            )
    found = [(row, _measures_in(row.expr, row.name, program)) for row in program.own_constraints()]
    for constraint, risks in found:
        if risks:
            require_matching_units(constraint.expr, f"The constraint '{constraint.name}'")
    return [(constraint, risks) for constraint, risks in found if risks]


def _feeds(program: StochasticProgram) -> Iterator[tuple[str, Any]]:
    """The user's expressions inside the blocks, each with the name of what holds it."""
    for block in program.blocks:
        block.require_unscaled()
        if block.risks:
            yield from ((block.name, entry) for entry in block.source.inputs)
            for output in block.wiring.uses:
                if output.model() is not block.model():
                    raise ModelError(
                        f"'{block.name}' uses an output of a block that was deleted or replaced. Declare "
                        f"'{block.name}' again, and then whatever uses it."
                    )
    for risk in program.risks:
        if risk.recourse is not None:
            parts = risk.recourse.solver.first_stage
            # The compiled second stage sees through a measure, so its rows are searched as well.
            for row in risk.recourse.rows():
                _measures_in(row, risk.recourse.block.name, program)
        else:
            parts = list(risk.measure.formula.leaves)
        yield from ((risk.expression.name, part) for part in parts)


def _measures_in(expression: Any, user: str, program: StochasticProgram) -> list[Risk]:
    risks = []
    for leaf in leaves_of(expression):
        if hasattr(leaf, "stream"):
            raise ModelError(
                f"'{user}' holds the uncertain output {leaf.doc!r}, which has no one value. Give it to "
                "another block's inputs or to bo.UncertainBlock.of, and take a measure of that."
            )
        if not isinstance(risk := getattr(leaf, "risk", None), Risk) or risk.is_hidden:
            continue
        if risk.expression.parent_block() is not risk.owner or not _is_in(risk.owner, program):
            raise ModelError(
                f"'{user}' uses the measure '{risk.name}' of a block that was deleted or replaced, or "
                f"belongs to another model, so nothing would hold it. Declare '{user}' again on this model's "
                "own block."
            )
        if risk not in program.risks:
            raise ModelError(
                f"'{risk.expression.name}' is in use, but '{risk.owner.name}' is deactivated or outside "
                f"'{program.model.name}'. Include the block in the solve, or deactivate what uses it."
            )
        if leaf is not risk.expression:
            raise risk.rewritten(f"'{user}' holds a copy of the formula of '{risk.expression.name}'")
        risks.append(risk)
    return risks


def _is_in(component: Any, program: StochasticProgram) -> bool:
    return component.parent_component() is not None and component.model() is program.model.model()
