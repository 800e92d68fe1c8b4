"""The start that a model's equations and fixed values at the first time determine."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bhmopt.dynamics.dae.clock import Clock
from bhmopt.errors import ModelError, listing
from bhmopt.expressions import Formula
from bhmopt.expressions.rewriting import positional, selected
from bhmopt.physics.equation_reader import Matching, _arguments, _Reader, bounds_of
from bhmopt.solver.equations.roots import SquareSystem

_AGREEMENT = 1e-6  # of an equation's largest term; a start that a solver left is no closer


def read_start(
    clock: Clock, equations: list[Any], named: dict[str, dict[str, Any]], used: Collection[Any]
) -> tuple[dict[str, float], tuple[str, ...]]:
    """The value of everything `named` at the first time, and the states for which it is more than a guess.

    `used` has the names that matter after the first time.
    """
    states, inputs, parameters = named["state"], named["input"], named["parameter"]
    firsts = {
        name: next(iter(clock.copies(data).values())) for name, data in (states | inputs | parameters).items()
    }
    start = _Start(equations, firsts)
    read = {start.names[k] for positions in start.reads.values() for k in positions if k < len(firsts)}
    if idle := [name for name in parameters if name in read and name not in used]:
        raise ModelError(
            f"The parameter {listing(idle)} is only in the initial conditions, which are worked out once, so "
            "another value of it would change nothing. Leave it out of parameters, and use initial=."
        )
    values = {name: float(data()) for name, data in firsts.items() if data(exception=False) is not None}
    known = start.solve(parameters)
    if states.keys() - known.keys():
        # A start that rests on a free input, as a steady one may, is a guess like that input's value.
        with suppress(ModelError):
            values |= start.solve([*parameters, *(inputs.keys() - known.keys())])
    return values | known, tuple(name for name in states if name in known)


class _Start:
    """The `equations` at the first time, in the variables there. `given` has the named ones."""

    def __init__(self, equations: Sequence[Any], given: Mapping[str, Any]) -> None:
        self.names = list(given)
        self.reader = reader = _Reader(list(given.values()))
        residuals = {}
        for constraint in equations:
            reader.role = f"The constraint {constraint.name!r}"
            _, body, bound = constraint.to_bounded_expression()
            residuals[constraint.name] = reader.record(body - bound)
        for position, variable in reader.variables.items():
            for side in (0, 1):
                reader.tighten(position, side, [pyo.value(bound) for bound in bounds_of(variable, side)])
        self.formula = Formula(tuple(reader.steps), residuals)
        self.reads = {name: set(_arguments(self.formula, step)) for name, step in residuals.items()}

    def solve(self, held: Collection[str]) -> dict[str, float]:
        """The named values that follow, if those that are `held` keep theirs as the fixed ones do."""
        reader = self.reader
        known = {position: lower for position, (lower, upper) in enumerate(reader.bounds) if lower == upper}
        for position, name in enumerate(self.names):
            if reader.start[position] is not None and (name in held or reader.variables[position].is_fixed()):
                known[position] = float(reader.start[position])
        equation_of = self._needed(known)
        if equation_of:
            known |= self._root(equation_of, known)
        for name, reads in self.reads.items():
            if name not in equation_of.values() and reads <= known.keys() and not self._holds(name, known):
                raise ModelError(
                    f"At the first time, the constraint {name!r} contradicts the fixed values and the other "
                    "constraints. Give each state one initial condition."
                )
        return {name: known[position] for position, name in enumerate(self.names) if position in known}

    def _needed(self, known: Collection[int]) -> dict[int, str]:
        """An equation each for the named unknowns that are determined, and for all that they rest on."""
        names = list(self.reads)
        matching = Matching(list(self.reads.values()), set(range(len(self.reader.labels))) - set(known))
        sources = (matching.upstream([position]) - set(known) for position in range(len(self.names)))
        needed = set().union(*(each for each in sources if each <= matching.equation_of.keys()))
        return {position: names[matching.equation_of[position]] for position in sorted(needed)}

    def _root(self, equation_of: dict[int, str], known: dict[int, float]) -> dict[int, float]:
        unknown, equations = list(equation_of), list(equation_of.values())
        function = positional(
            selected(self.formula, equations), list(map(str, unknown)), list(map(str, known))
        )
        lower, upper = np.array(self.reader.bounds)[unknown].T
        guess = np.nan_to_num(np.array(self.reader.start, dtype=float)[unknown], nan=1.0)
        system = SquareSystem(function, lower, upper, len(known))
        root = system.find(np.clip(guess, lower, upper), np.array(list(known.values())))
        if root is None:
            raise ModelError(
                f"No start within the bounds was found that satisfies {listing(equations[:5])}. Check the "
                "initial conditions, initialise the variables nearer to them, or fix each state at the "
                "first time."
            )
        return dict(zip(unknown, np.clip(root.z, lower, upper).tolist(), strict=True))

    def _holds(self, name: str, known: dict[int, float]) -> bool:
        equation = selected(self.formula, [name])
        steps = equation.evaluate_steps({str(position): value for position, value in known.items()})
        return not abs(steps[equation.results[name]]) > _AGREEMENT * np.abs(steps).max()
