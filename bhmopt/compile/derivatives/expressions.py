"""Compile Pyomo expressions into a fast function of arrays."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.calls import BufferedFunction
from bhmopt.compile.translation.components import leaf_values
from bhmopt.compile.translation.graph import Graph
from bhmopt.compile.translation.program import schedule
from bhmopt.compile.translation.tape import Tape


class CompiledExpressions:
    """Recorded expressions as a function of vectors, one for each list of Vars or Params in `arguments`.

    A Var or Param in no list is held at its present value; whether a Var is fixed does not matter.
    """

    def __init__(self, tape: Tape, *arguments: Sequence[Any]) -> None:
        listed = {id(leaf) for argument in arguments for leaf in argument}
        held = [leaf for leaf in tape.leaves if id(leaf) not in listed]
        position = {id(leaf): i for i, leaf in enumerate(chain(*arguments, held))}
        sizes = [*map(len, arguments), len(held)]
        graph = Graph(schedule(tape, [position[id(leaf)] for leaf in tape.leaves], sizes, [tape.n_outputs]))
        self._values = BufferedFunction(
            ca.Function("values", graph.arguments, [ca.densify(graph.outputs[0])])
        )
        self._held = leaf_values(held)
        self._calls = graph.program.calls()  # external functions last only as long as these

    def __call__(self, *arguments: Any) -> np.ndarray:
        """The values. Where an argument has a row for each of some points, so has the result."""
        arrays = [np.asarray(argument, dtype=float) for argument in (*arguments, self._held)]
        count = next((len(array) for array in arrays if array.ndim == 2), None)
        if count is None:
            return self._values(*arrays)[0]
        points = zip(*(np.broadcast_to(array, (count, array.shape[-1])) for array in arrays), strict=True)
        return np.array([self._values(*point)[0] for point in points])


def compile_expressions(expressions: Sequence[Any], *arguments: Sequence[Any]) -> CompiledExpressions:
    return CompiledExpressions(Tape(expressions), *arguments)
