"""Compile Pyomo expressions into a fast function of arrays."""

from collections.abc import Sequence
from typing import Any

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.calls import BufferedFunction
from bhmopt.compile.translation.components import leaf_values
from bhmopt.compile.translation.graph import Graph
from bhmopt.compile.translation.program import schedule
from bhmopt.compile.translation.tape import Tape


class CompiledExpressions:
    """Pyomo expressions as a function of vectors, one vector for each list of Vars or Params.

    Made by `compile_expressions`. Every call takes one array for each argument list. With
    two-dimensional arrays, each row is a point (one-dimensional ones are shared by all points),
    and the result gains a leading axis.
    """

    def __init__(self, function: ca.Function, calls: Sequence[Any] = ()) -> None:
        # External functions last only as long as their `calls`.
        self._values, self._calls = BufferedFunction(function), calls

    def __call__(self, *arguments: Any) -> np.ndarray:
        """The values, of shape (expressions,) or (points, expressions)."""
        arrays = [np.asarray(argument, dtype=float) for argument in arguments]
        count = next((len(array) for array in arrays if array.ndim == 2), None)
        if count is None:
            return self._values(*arrays)[0]
        result = np.empty((count, len(self._values.outputs[0])))
        points = zip(*(np.broadcast_to(array, (count, array.shape[-1])) for array in arrays), strict=True)
        for i, point in enumerate(points):
            result[i] = self._values(*point)[0]
        return result


def compile_expressions(expressions: Sequence[Any], *arguments: Sequence[Any]) -> CompiledExpressions:
    """Compile `expressions` into a function of `arguments`, each an ordered list of Vars or Params.

    A Var or Param in no list is held at its present value; whether a Var is fixed does not matter.
    """
    return compile_tape(Tape(expressions), *arguments)


def compile_tape(tape: Tape, *arguments: Sequence[Any]) -> CompiledExpressions:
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
    return CompiledExpressions(
        ca.Function("values", symbols, [ca.densify(outputs[0])]), graph.program.calls()
    )
