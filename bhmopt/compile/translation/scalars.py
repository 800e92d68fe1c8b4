"""Evaluate a program one scalar at a time, which builds faster than vectors when its groups are small."""

from functools import cache
from typing import Any

import casadi as ca

from bhmopt.compile.translation.operators import operators
from bhmopt.compile.translation.program import Program

SX = ca.SX
_OPERATORS = operators(SX)
# Building a group or a level as vectors costs about as much as this many scalar steps.
_STEPS_PER_GROUP = 100


def prefers_scalars(program: Program) -> bool:
    """Whether the program is small and varied, or a long recurrence."""
    steps = sum(len(group.rows) * len(group.steps) for _, group in program.groups)
    # Only the vector derivatives are proof against a NaN in a branch that is not taken.
    is_plain = "where" not in program.operators and not program.calls()
    return is_plain and steps < _STEPS_PER_GROUP * len(program.groups)


class ScalarGraph:
    """The symbolic `arguments` and `outputs` of a program."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.arguments = [SX.sym(f"argument{i}", size) for i, size in enumerate(program.argument_sizes)]
        values = [entry for argument in self.arguments if argument.nnz() for entry in ca.vertsplit(argument)]
        number, add, mul = cache(SX), _OPERATORS["add"], _OPERATORS["multiply"]
        zero, one = number(0.0), number(1.0)
        for level in program.levels:
            rows = [number(constant) for constant in level.constants.tolist()]
            for group in (level.linear, *level.groups):
                columns = (group.rows, group.coefficients, group.positions, group.numbers)
                for row, coefficient, positions, numbers in zip(*(c.tolist() for c in columns), strict=True):
                    results: list[Any] = []
                    for operator, arguments in group.steps:
                        if operator == "slot":
                            results.append(values[positions[arguments[0]]])
                        elif operator == "number":
                            results.append(number(numbers[arguments[0]]))
                        elif operator in ("multiply", "divide") and results[arguments[1]] is one:
                            results.append(results[arguments[0]])  # mostly a unit
                        else:
                            results.append(_OPERATORS[operator](*[results[i] for i in arguments]))
                    term = results[-1] if coefficient == 1 else mul(number(coefficient), results[-1])
                    rows[row] = term if rows[row] is zero else add(rows[row], term)
            values += rows
        self.outputs = [
            ca.vcat(values[level.start : level.start + level.size]) if level.size else SX(0, 1)
            for level in program.levels[-program.n_output_levels :]
        ]
