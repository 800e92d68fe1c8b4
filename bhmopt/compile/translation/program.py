"""Order a tape's rows into levels, each of which reads only the leaves and the levels before it.

Values are addressed by *position* in one long vector: [arguments, level 1, level 2, ..., outputs].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

import numpy as np

from bhmopt.compile.errors import UnsupportedModelError
from bhmopt.compile.translation.cutting import cut_rare_shapes
from bhmopt.compile.translation.operators import Step, steps
from bhmopt.compile.translation.tape import Tape, Terms, kind_of


@dataclass(frozen=True)
class Group:
    """Terms of one shape in one level: rows[i] += coefficients[i] · shape(positions[i], numbers[i])."""

    steps: list[Step]
    rows: np.ndarray
    coefficients: np.ndarray
    positions: np.ndarray
    numbers: np.ndarray


@dataclass(frozen=True)
class Level:
    """Rows that are computed together. Its groups count rows from `start`."""

    start: int
    constants: np.ndarray
    linear: Group
    groups: list[Group]

    @property
    def size(self) -> int:
        return len(self.constants)


@dataclass(frozen=True)
class Program:
    """Levels in order of evaluation. The last `n_output_levels` of them hold the outputs."""

    argument_sizes: tuple[int, ...]
    levels: list[Level]
    n_output_levels: int

    @property
    def size(self) -> int:
        """The number of positions."""
        return self.levels[-1].start + self.levels[-1].size

    @cached_property
    def groups(self) -> list[tuple[int, Group]]:
        """Every group in order of evaluation, with the start of its level."""
        return [(level.start, group) for level in self.levels for group in (level.linear, *level.groups)]

    @cached_property
    def operators(self) -> list[Any]:
        return [operator for _, group in self.groups for operator, _ in group.steps]

    def calls(self) -> list[Any]:
        """The external functions among its operators."""
        return [operator for operator in self.operators if not isinstance(operator, str)]

    def depends_on_first_argument(self) -> np.ndarray:
        """Whether the value at each position depends on the first argument, by structure."""
        depends = np.zeros(self.size, dtype=bool)
        depends[: self.argument_sizes[0]] = True
        for start, group in self.groups:
            depends[start + group.rows[depends[group.positions].any(axis=1)]] = True
        return depends

    def is_linear(self) -> np.ndarray:
        """Whether the value at each position is at most linear in the first argument, by structure."""
        degrees = np.zeros(self.size, dtype=int)
        degrees[: self.argument_sizes[0]] = 1
        for start, group in self.groups:
            found: list[Any] = []
            for operator, places in group.steps:
                if operator in ("slot", "number"):
                    found.append(degrees[group.positions[:, places[0]]] if operator == "slot" else 0)
                else:
                    found.append(_degree(operator, [found[place] for place in places]))
            if found:
                np.maximum.at(degrees, start + group.rows, found[-1])
        return degrees <= 1


def _degree(operator: Any, operands: list[Any]) -> Any:
    """0, 1, or 2 for anything that is not linear."""
    if operator in ("add", "negative"):
        return reduce(np.maximum, operands)
    weights = {"multiply": (1, 1), "divide": (1, 2), "where": (2, 1, 1)}.get(operator, [2] * len(operands))
    weighted = [weight * degree for weight, degree in zip(weights, operands, strict=True)]
    return np.minimum(reduce(np.add if operator == "multiply" else np.maximum, weighted), 2)


def schedule(
    tape: Tape, leaf_positions: Sequence[int], argument_sizes: Sequence[int], output_sizes: Sequence[int]
) -> Program:
    """Lay out `tape`, with leaf i at `leaf_positions[i]` of the joined arguments."""
    tape, depths = cut_rare_shapes(tape, _depths(tape))
    n_inner = max(depths.values(), default=-1) + 1
    n_levels = n_inner + len(output_sizes)
    level_of = np.full(len(tape.nodes), -1)
    level_of[list(depths)] = list(depths.values())
    level_of[: tape.n_outputs] = np.repeat(np.arange(n_inner, n_levels), output_sizes)

    n_arguments = sum(argument_sizes)
    rows = np.argsort(level_of, kind="stable")[len(tape.leaf_slots) :]
    position = np.empty(len(tape.nodes), dtype=np.int64)
    position[tape.leaf_slots] = leaf_positions
    position[rows] = n_arguments + np.arange(len(rows))
    starts = n_arguments + np.searchsorted(level_of[rows], np.arange(n_levels + 1))
    constants = np.zeros(starts[-1])
    constants[position[list(tape.constants)]] = list(tape.constants.values())

    def split(shape: Sequence[Any], terms: Terms) -> Iterator[tuple[int, Group]]:
        count = len(terms.rows)
        if not count:
            return
        shape_steps = steps(shape)
        term_rows = np.array(terms.rows)
        coefficients = np.array(terms.coefficients, dtype=float)
        positions = position[np.array(terms.slots, dtype=np.int64)].reshape(count, -1)
        numbers = np.array(terms.numbers, dtype=float).reshape(count, -1)
        levels, term_rows = level_of[term_rows], position[term_rows]
        order = term_rows.argsort(kind="stable")
        levels = levels[order]
        ends = [] if levels[0] == levels[-1] else ((levels[1:] != levels[:-1]).nonzero()[0] + 1).tolist()
        for first, end in pairwise([0, *ends, count]):
            level, part = levels[first], order[first:end]
            local_rows = term_rows[part] - starts[level]
            columns = positions[part], numbers[part]
            distinct_steps = _without_repeats(shape_steps, *columns)
            yield level, Group(distinct_steps, local_rows, coefficients[part], *columns)

    linear = dict(split(("slot",), tape.linear))
    groups: list[list[Group]] = [[] for _ in range(n_levels)]
    for shape, terms in tape.terms.items():
        for level, group in split(shape, terms):
            groups[level].append(group)
    none = np.empty(0, dtype=np.int64)
    no_terms = Group([], none, np.empty(0), none.reshape(0, 1), np.empty((0, 0)))
    levels = [
        Level(int(starts[i]), constants[starts[i] : starts[i + 1]], linear.get(i, no_terms), groups[i])
        for i in range(n_levels)
    ]
    return Program(tuple(argument_sizes), levels, len(output_sizes))


def _without_repeats(shape_steps: list[Step], positions: np.ndarray, numbers: np.ndarray) -> list[Step]:
    """Drop each step that computes the same column of values as an earlier one."""
    kept: list[Step] = []
    place_of_value: dict[tuple[Any, object], int] = {}
    places: list[int] = []
    for operator, arguments in shape_steps:
        value: object
        if operator in ("slot", "number"):
            value = (positions if operator == "slot" else numbers)[:, arguments[0]].tobytes()
        else:
            value = arguments = tuple([places[i] for i in arguments])
        places.append(place_of_value.setdefault((operator, value), len(kept)))
        if places[-1] == len(kept):
            kept.append((operator, arguments))
    return kept


def _depths(tape: Tape) -> dict[int, int]:
    """The level of each inner row: one more than the deepest row that it reads."""
    depths = dict.fromkeys(tape.reads, 0)
    try:
        for row in TopologicalSorter({row: read for row, read in tape.reads.items() if read}).static_order():
            depths[row] = 1 + max(map(depths.__getitem__, tape.reads[row]), default=-1)
    except CycleError as error:
        name = next(tape.nodes[row].name for row in error.args[1] if kind_of(tape.nodes[row]) == "named")
        raise UnsupportedModelError(f"Expression '{name}' is defined in terms of itself.") from None
    return depths
