"""From implicit equations in variables and their derivatives to the rates of chosen states.

A variable that has a derivative but is no state must follow from the states. The equations that give it are
differentiated, which ties its derivative to theirs (the dummy derivatives of Mattsson and Söderlind). So the
states may be concentrations and a temperature where the balances are in holdups. Then each small block of
equations that is linear in its own unknowns is solved, and only the rest stay algebraic.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import casadi as ca
import numpy as np

from bhmopt.compile.translation.operators import UNARY_FUNCTIONS
from bhmopt.dynamics.compiled import symbolic
from bhmopt.errors import ModelError
from bhmopt.expressions import Formula
from bhmopt.expressions.rewriting import Writer, positional
from bhmopt.physics.equation_reader import Matching

_LARGEST_SOLVED = 3  # up to here CasADi solves by minors, which needs no pivots
_LARGEST_BLOCK = 60  # substitution takes time in the square of the size, and larger blocks seldom yield to it


def reduce_equations(
    formulas: Sequence[Formula],
    labels: Sequence[str],
    derivatives: Mapping[int, int],
    counts: tuple[int, int, int],
) -> list[Formula]:
    """`formulas`, whose arguments are positions in `labels`, rewritten in what is known or stays algebraic.

    The first holds the equations, and comes back as the states' rates and the algebraic variables' residuals.
    The first labels are the states, inputs and parameters, of which there are `counts`. `derivatives` maps
    the position of a variable to that of its derivative.
    """
    system = _Implicit(formulas[0], labels, derivatives, counts)
    further = [result for formula in formulas[1:] for result in system.results(formula)]
    rates = [system.symbols[system.derivative(state)] for state in range(system.states)]
    system.differentiate()
    outputs, residuals = system.eliminate(ca.vertcat(*further, *rates))
    results = ca.densify(ca.vertcat(outputs, *residuals.values()))
    program = _Program()
    places = iter(program.read(ca.Function("reduced", [ca.vcat(system.symbols)], [results]), system.labels))
    rewritten = [program.formula({name: next(places) for name in each.results}) for each in formulas[1:]]
    determined = [system.labels[variable] for variable in (*range(system.states), *residuals)]
    return [program.formula(dict(zip(determined, places, strict=True))), *rewritten]


class _Implicit:
    def __init__(
        self,
        equations: Formula,
        labels: Sequence[str],
        derivatives: Mapping[int, int],
        counts: tuple[int, int, int],
    ) -> None:
        self.labels = list(labels)
        self.symbols = ca.vertsplit(ca.SX.sym("v", len(labels)))
        self.names = list(equations.results)
        self.residuals = self.results(equations)
        self.states, self.inputs, self.known = np.cumsum(counts).tolist()
        self.derivatives = dict(derivatives)

    def results(self, formula: Formula) -> list[ca.SX]:
        function = positional(formula, (), [str(position) for position in range(len(self.symbols))])
        return ca.vertsplit(symbolic(function, ca.SX(0, 1), ca.vcat(self.symbols)))

    def derivative(self, variable: int) -> int:
        if variable not in self.derivatives:
            self.derivatives[variable] = len(self.symbols)
            self.symbols.append(ca.SX.sym("derivative"))
            self.labels.append(f"the rate of {self.labels[variable]}")
        return self.derivatives[variable]

    def differentiate(self) -> None:
        """Add equations until every derivative is determined."""
        tied: set[int] = set()
        while True:
            self._match()
            loose = [v for v in self.derivatives if v >= self.known and v not in tied]
            upstream = {variable: self.matching.upstream([variable]) for variable in loose}
            ready = [
                v for v in loose if all(u < self.known or u in self.matching.equation_of for u in upstream[v])
            ]
            if not ready:
                break
            for variable in ready:
                if inputs := [u for u in upstream[variable] if self.states <= u < self.inputs]:
                    raise ModelError(
                        f"{self.labels[variable]!r} has a derivative, yet would jump with the input "
                        f"{self._listing(inputs)}, so the model has an index above 1. Make it a state, or "
                        "make the input's rate of change the input."
                    )
            for variable in sorted({u for v in ready for u in upstream[v] if u >= self.known} - tied):
                row = self.matching.equation_of[variable]
                moving = [u for u in self.reads[row] if not self.states <= u < self.known]
                rates = ca.vcat([self.symbols[self.derivative(u)] for u in moving])
                self.residuals.append(ca.jtimes(self.residuals[row], self._column(moving), rates))
                self.names.append(f"the derivative of {self.names[row]}")
                tied.add(variable)
        if loose:
            raise ModelError(
                f"{self._listing(loose)} has a derivative in time, and does not follow from the states. Add "
                "it to states, or fix the variables that should determine it."
            )
        if free := [v for v in range(self.known, len(self.symbols)) if v not in self.matching.equation_of]:
            raise ModelError(
                f"Nothing is left to determine {self._listing(free)}. Fix a variable at every time, name it "
                "as an input, or add an equation."
            )

    def eliminate(self, outputs: ca.SX) -> tuple[ca.SX, dict[int, ca.SX]]:
        """`outputs` in what is known or stays algebraic; and the residual of each of those that they need."""
        unknown, values = list(range(self.known, len(self.symbols))), list(self.symbols)
        pattern = ca.jacobian_sparsity(ca.vcat(self.residuals), self._column(unknown))
        count, rows, columns, row_starts, column_starts, *_ = pattern.btf()
        kept: dict[int, ca.SX] = {}
        for k in range(count):
            block = rows[row_starts[k] : row_starts[k + 1]]
            own = [unknown[column] for column in columns[column_starts[k] : column_starts[k + 1]]]
            z, read = self._column(own), sorted({u for row in block for u in self.reads[row]})
            residuals = ca.vcat([self.residuals[row] for row in block])
            solution = _solved(residuals, z)
            found = ca.substitute(
                residuals if solution is None else solution,
                self._column(read),
                ca.vcat([values[u] for u in read]),
            )
            for variable, value in zip(own, ca.vertsplit(found), strict=True):
                (kept if solution is None else values)[variable] = value
        everything = ca.vcat(self.symbols)
        needed = self.matching.upstream(ca.jacobian_sparsity(ca.sum1(outputs), everything).get_col())
        residuals = {variable: residual for variable, residual in kept.items() if variable in needed}
        return ca.substitute(outputs, everything, ca.vcat(values)), residuals

    def _match(self) -> None:
        """Give each equation an unknown of its own."""
        pattern = ca.jacobian_sparsity(ca.vertcat(ca.SX(0, 1), *self.residuals), ca.vcat(self.symbols))
        incidence = ca.DM(pattern, 1).sparse().tocsr()
        self.reads = [row.tolist() for row in np.split(incidence.indices, incidence.indptr[1:-1])]
        self.matching = Matching(self.reads, range(self.known, len(self.symbols)))
        for row in self.matching.spare[:1]:
            if states := [u for u in self.matching.upstream(self.reads[row]) if u < self.states]:
                raise ModelError(
                    f"The constraint {self.names[row]!r} leaves the state {self._listing(states)} no "
                    "freedom, so the model has an index above 1, or an equation too many. Leave a state that "
                    "follows from the others out of states."
                )
            raise ModelError(
                f"No variable is left for the constraint {self.names[row]!r}: free a variable, or drop it."
            )

    def _column(self, variables: Sequence[int]) -> ca.SX:
        return ca.vcat([self.symbols[variable] for variable in variables])

    def _listing(self, variables: Sequence[int]) -> str:
        return ", ".join(repr(self.labels[variable]) for variable in sorted(variables)[:6])


def _solved(residuals: ca.SX, z: ca.SX) -> ca.SX | None:
    """The root of one block, if substituting what is plainly explicit leaves few equations, and linear."""
    solution, rows, columns = z, list(range(z.numel())), list(range(z.numel()))
    if len(rows) > _LARGEST_BLOCK:
        return None
    while rows:
        slopes = ca.jacobian(residuals[rows], z[columns])
        entries = zip(*slopes.sparsity().get_triplet(), slopes.nonzeros(), strict=True)
        # A constant pivot cannot vanish anywhere.
        pivots = [(i, j, float(slope)) for i, j, slope in entries if slope.is_constant() and float(slope)]
        if not pivots:
            if len(rows) > _LARGEST_SOLVED or ca.depends_on(slopes, z[columns]):
                return None
            at_zero = ca.substitute(residuals[rows], z[columns], ca.SX.zeros(len(rows)))
            return ca.substitute(solution, z[columns], ca.solve(slopes, -at_zero))
        i, j, slope = min(pivots, key=lambda pivot: slopes[pivot[0], :].nnz())
        variable = z[columns.pop(j)]
        value = -ca.substitute(residuals[rows.pop(i)], variable, ca.SX(0)) / slope
        residuals, solution = ca.substitute([residuals, solution], [variable], [value])
    return solution


_PLAIN = {
    getattr(ca, f"OP_{name.replace('arc', 'a').replace('abs', 'fabs').upper()}"): name
    for name in UNARY_FUNCTIONS
    if name != "log10"
}
_PLAIN |= {ca.OP_ADD: "add", ca.OP_MUL: "multiply", ca.OP_DIV: "divide", ca.OP_NEG: "negative"}
_PLAIN |= {ca.OP_POW: "power", ca.OP_CONSTPOW: "power"}
_COMPARISONS = {ca.OP_LT: "less", ca.OP_LE: "less_equal", ca.OP_EQ: "equal"}
_LOGIC = {ca.OP_AND: "logical_and", ca.OP_OR: "logical_or", ca.OP_NOT: "logical_not"}


class _Program(Writer):
    """CasADi's instructions as steps. To CasADi a condition is 0 or 1; here it is a step of its own kind."""

    def __init__(self) -> None:
        super().__init__()
        self.conditions: dict[int, int] = {}  # by the step that is their 0 or 1

    def read(self, function: ca.Function, labels: Sequence[str]) -> list[int]:
        """The step of each result."""
        slots, results = {}, [0] * function.nnz_out(0)
        for k in range(function.n_instructions()):
            code = function.instruction_id(k)
            reads = function.instruction_input(k)
            writes = function.instruction_output(k)
            if code == ca.OP_CONST:
                slots[writes[0]] = self("constant", function.instruction_constant(k))
            elif code == ca.OP_INPUT:
                slots[writes[0]] = self("argument", labels[reads[1]])
            elif code == ca.OP_OUTPUT:
                results[writes[1]] = slots[reads[0]]
            else:
                slots[writes[0]] = self._operation(code, *(slots[read] for read in reads))
        return results

    def _number(self, *condition: Any) -> int:
        test = self(*condition)
        number = self("where", test, self("constant", 1.0), self("constant", 0.0))
        self.conditions[number] = test
        return number

    def _condition(self, number: int) -> int:
        if number in self.conditions:
            return self.conditions[number]
        return self("logical_not", self("equal", number, self("constant", 0.0)))

    def _operation(self, code: int, a: int, *b: int) -> int:
        if code in _PLAIN:
            return self(_PLAIN[code], a, *b)
        if code in _COMPARISONS:
            return self._number(_COMPARISONS[code], a, *b)
        if code in _LOGIC:
            return self._number(_LOGIC[code], *map(self._condition, (a, *b)))
        zero, one, two = (self("constant", value) for value in (0.0, 1.0, 2.0))
        spelled = {
            ca.OP_SUB: lambda: self("add", a, self("negative", *b)),
            ca.OP_SQ: lambda: self("power", a, two),
            ca.OP_TWICE: lambda: self("multiply", two, a),
            ca.OP_INV: lambda: self("divide", one, a),
            ca.OP_NE: lambda: self._number("logical_not", self("equal", a, *b)),
            ca.OP_IF_ELSE_ZERO: lambda: self("where", self._condition(a), *b, zero),
            ca.OP_SIGN: lambda: self(
                "where", self("less", a, zero), self("negative", one), self._number("less", zero, a)
            ),
        }
        return spelled[code]()
