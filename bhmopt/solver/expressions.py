"""Compile Pyomo expressions into a fast function of arrays, with derivatives."""

from collections.abc import Sequence
from typing import Any

import casadi as ca
import numpy as np
from scipy import sparse

from bhmopt.solver.calls import BufferedFunction
from bhmopt.solver.components import leaf_values
from bhmopt.solver.graph import Graph
from bhmopt.solver.program import schedule
from bhmopt.solver.tape import Tape


class CompiledExpressions:
    """Pyomo expressions as a function of vectors, one vector for each list of Vars or Params.

    Made by `compile_expressions`. Every call takes one array for each argument list. With
    two-dimensional arrays, each row is a point (one-dimensional ones are shared by all points),
    and the result gains a leading axis.

    Attributes
    ----------
    function : casadi.Function
        (argument 0, argument 1, ...) → column of values. For use inside `bhmopt.solver` only.
    """

    def __init__(self, function: ca.Function) -> None:
        self.function = function
        self._values = BufferedFunction(function)
        self._jacobians: dict[int, tuple[BufferedFunction, np.ndarray, np.ndarray]] = {}

    def __call__(self, *arguments: Any) -> np.ndarray:
        """The values, of shape (expressions,) or (points, expressions)."""
        return _at_each_point(self._values, arguments)

    def jacobian(self, *arguments: Any, wrt: int = 0) -> np.ndarray:
        """The dense Jacobian with respect to argument `wrt`: ([points,] expressions, entries)."""
        function, rows, columns = self._jacobian(wrt)
        nonzeros = _at_each_point(function, arguments)
        dense = np.zeros((*nonzeros.shape[:-1], *function.function.size_out(0)))
        dense[..., rows, columns] = nonzeros
        return dense

    def sparse_jacobian(self, *arguments: Any, wrt: int = 0) -> sparse.csc_array:
        """The Jacobian with respect to argument `wrt`, at one point."""
        function, rows, columns = self._jacobian(wrt)
        return sparse.csc_array(
            (function(*arguments)[0], (rows, columns)), shape=function.function.size_out(0)
        )

    def jacobian_function(self, wrt: int = 0) -> ca.Function:
        """The CasADi function (arguments) → sparse Jacobian. For use inside `bhmopt.solver` only."""
        return self._jacobian(wrt)[0].function

    def _jacobian(self, wrt: int) -> tuple[BufferedFunction, np.ndarray, np.ndarray]:
        if wrt not in self._jacobians:
            function = self.function.factory(
                "jacobian_of_values", self.function.name_in(), [f"jac:o0:{self.function.name_in(wrt)}"]
            )
            rows, columns = (np.array(i, dtype=int) for i in function.sparsity_out(0).get_triplet())
            self._jacobians[wrt] = BufferedFunction(function), rows, columns
        return self._jacobians[wrt]


def _at_each_point(function: BufferedFunction, arguments: Sequence[Any]) -> np.ndarray:
    arrays = [np.asarray(argument, dtype=float) for argument in arguments]
    count = next((len(array) for array in arrays if array.ndim == 2), None)
    if count is None:
        return function(*arrays)[0]
    result = np.empty((count, len(function.outputs[0])))
    for i, point in enumerate(zip(*(np.broadcast_to(a, (count, a.shape[-1])) for a in arrays), strict=True)):
        result[i] = function(*point)[0]
    return result


def compile_expressions(
    expressions: Sequence[Any], *arguments: Sequence[Any], expand: bool = False
) -> CompiledExpressions:
    """Compile `expressions` into a function of `arguments`, each an ordered list of Vars or Params.

    A Var or Param in no list is held at its present value; whether a Var is fixed does not matter.
    `expand=True` unrolls the vector operations into scalar ones, which takes longer to build and
    is quicker to call for small models.

        residuals = compile_expressions([c.body - c.upper for c in equations], unknowns, parameters)
        residuals(x, p), residuals.jacobian(x, p), residuals.jacobian(x, p, wrt=1)
    """
    return compile_tape(Tape(expressions), *arguments, expand=expand)


def compile_tape(tape: Tape, *arguments: Sequence[Any], expand: bool = False) -> CompiledExpressions:
    """`compile_expressions`, for expressions that are already recorded."""
    listed = [leaf for argument in arguments for leaf in argument]
    position = {id(leaf): i for i, leaf in enumerate(listed)}
    held = [leaf for leaf in tape.leaves if id(leaf) not in position]
    position.update((id(leaf), len(listed) + i) for i, leaf in enumerate(held))
    sizes = [*map(len, arguments), len(held)]
    graph = Graph(schedule(tape, [position[id(leaf)] for leaf in tape.leaves], sizes, [tape.n_outputs]))
    symbols = graph.arguments[:-1]
    outputs = graph.outputs
    if held:
        outputs = ca.Function("held", graph.arguments, outputs).call(
            [*symbols, ca.MX(ca.DM(leaf_values(held)))], True
        )
    function = ca.Function("values", symbols, [ca.densify(outputs[0])])
    return CompiledExpressions(function.expand() if expand else function)
