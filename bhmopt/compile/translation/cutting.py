"""Cut terms of rare shapes into single operators, which all such terms then have in common.

Each shape is built and differentiated once, so hundreds of shapes with a term each are slow. After the cut,
every operand of a nonlinear operator is a row, and terms of any shape share the few groups of each level.
"""

from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from typing import Any

from bhmopt.compile.translation.operators import arity
from bhmopt.compile.translation.tape import Shape, Tape, Terms

_RARE = 10  # building one step of a shape takes about as long as cutting it out of this many terms
_STEPS_PER_LEVEL = 40  # each level that a cut adds costs about as much as this many steps
_FEWEST_LEVELS = 8  # even short formulas add this many


def cut_rare_shapes(tape: Tape, depths: dict[int, int]) -> tuple[Tape, dict[int, int]]:
    """The same values with fewer shapes, if that is quicker to build. `depths` are the inner rows' levels."""
    rare = {shape: terms for shape, terms in tape.terms.items() if len(terms.rows) < _RARE}
    affordable = sum(map(len, rare)) / _STEPS_PER_LEVEL
    if affordable < _FEWEST_LEVELS:
        return tape, depths
    terms_of_row = defaultdict(list)
    for shape, terms in rare.items():
        n, k = len(terms.slots) // len(terms.rows), len(terms.numbers) // len(terms.rows)
        for i, (row, coefficient) in enumerate(zip(terms.rows, terms.coefficients, strict=True)):
            slots, numbers = terms.slots[i * n : i * n + n], terms.numbers[i * k : i * k + k]
            terms_of_row[row].append((coefficient, shape, iter(slots), iter(numbers)))
    cutter = _Cutter(tape)
    for row in [*sorted(depths, key=depths.__getitem__), *range(tape.n_outputs)]:
        read = [cutter.depths[slot] for slot in tape.reads.get(row, ())]
        read += [cutter.add(row, *term) for term in terms_of_row[row]]
        cutter.depths[row] = 1 + max(read, default=-1)
    inner = {row: depth for row, depth in enumerate(cutter.depths) if depth >= 0 and row >= tape.n_outputs}
    if max(inner.values(), default=0) - max(depths.values(), default=0) > affordable:
        return tape, depths
    return cutter.tape_without(rare), inner


class _Cutter:
    """Runs shapes on a stack. An entry is a slot, or a sum that has no row yet:

    [the deepest level that it reads, constant, [coefficient, operator, *operands], ...]
    """

    def __init__(self, tape: Tape) -> None:
        self._tape, self._constants = tape, dict(tape.constants)
        self.depths = [-1] * len(tape.nodes)  # by slot
        self._records: dict[Any, list[Any]] = defaultdict(list)  # by operator: row, coefficient, operands

    def add(
        self, row: int, factor: float, shape: Shape, slots: Iterator[int], numbers: Iterator[float]
    ) -> int:
        """Add a term to `row`, and return the deepest level that the row then reads for it."""
        # This loop runs for every operator of the model, so the common cases are written out.
        depths, slot_of, scaled = self.depths, self._slot_of, self._scaled
        repeated: dict[int, int] = {token: -1 for token in set(shape) if type(token) is int}
        stack: list[Any] = []
        for place, token in enumerate(shape):
            entry: Any
            if token == "slot":
                entry = next(slots)
            elif token == "number":
                entry = [-1, next(numbers)]
            elif type(token) is int:
                entry = repeated[token]
            elif token == "add":
                last, entry = scaled(stack.pop(), 1), scaled(stack.pop(), 1)
                entry[:2] = max(entry[0], last[0]), entry[1] + last[1]
                entry += last[2:]
            elif token == "negative":
                entry = scaled(stack.pop(), -1)
            elif token == "multiply" and type(stack[-2]) is list and len(stack[-2]) == 2:
                entry = scaled(stack.pop(), stack.pop()[1])
            elif token == "multiply" and type(stack[-1]) is list and len(stack[-1]) == 2:
                entry = scaled(stack.pop(-2), stack.pop()[1])
            elif (count := arity(token)) == 1:
                operand = slot_of(stack.pop())
                entry = [depths[operand], 0.0, [1.0, token, operand]]
            else:
                operands = [*map(slot_of, stack[-count:])]
                del stack[-count:]
                entry = [max(map(depths.__getitem__, operands)), 0.0, [1.0, token, *operands]]
            if place in repeated:
                entry = repeated[place] = slot_of(entry)
            stack.append(entry)
        self._record(row, total := scaled(stack[0], factor))
        return total[0]

    def _scaled(self, entry: Any, factor: float) -> list[Any]:
        if type(entry) is int:
            return [self.depths[entry], 0.0, [factor, None, entry]]
        if factor != 1:
            entry[1] *= factor
            for term in entry[2:]:
                term[0] *= factor
        return entry

    def _slot_of(self, entry: Any) -> int:
        if type(entry) is int:
            return entry
        row = len(self.depths)
        self.depths.append(entry[0] + 1)
        self._record(row, entry)
        return row

    def _record(self, row: int, total: list[Any]) -> None:
        if total[1]:
            self._constants[row] = self._constants.get(row, 0.0) + total[1]
        for term in total[2:]:
            records, term[1] = self._records[term[1]], row
            records += term

    def tape_without(self, rare: dict[Shape, Terms]) -> Tape:
        """A copy of the tape with what was added here in place of the `rare` terms."""
        tape = copy(self._tape)
        tape.nodes = tape.nodes + [None] * (len(self.depths) - len(tape.nodes))
        tape.constants = self._constants
        tape.terms = {shape: terms for shape, terms in tape.terms.items() if shape not in rare}
        tape.terms["slot",] = tape.linear
        for operator, records in self._records.items():
            count = arity(operator) if operator else 1
            coefficients, rows = records[:: count + 2], records[1 :: count + 2]
            del records[:: count + 2], records[:: count + 1]
            shape = ("slot",) * count + ((operator,) if operator else ())
            old = tape.terms.get(shape, Terms())
            tape.terms[shape] = Terms(old.rows + rows, old.coefficients + coefficients, old.slots + records)
        tape.linear = tape.terms.pop(("slot",))
        return tape
