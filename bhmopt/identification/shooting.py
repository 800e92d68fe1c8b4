"""Runs of a model along one log, for many sets of parameters and starts."""

from collections.abc import Callable, Iterable

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.calls import BufferedFunction
from bhmopt.dynamics.lags import lagged_equations
from bhmopt.dynamics.rosenbrock import step
from bhmopt.dynamics.system import System
from bhmopt.identification.sketch import Steps


def shooting(system: System, learned: Iterable[str], steps: Steps) -> Callable[[np.ndarray], np.ndarray]:
    """Readings less predictions (sets, steps, sensors), as a function of a table of sets.

    A set holds the `learned` parameters, a shift of each state's start, and a pull. A sensor that sees one
    state alone moves it by that share of each error, so a pull of 0 gives a free run.
    """
    row = Steps(*(ca.SX.sym("row", part.size // len(part)) for part in steps))
    carried, shift = (ca.SX.sym(name, len(system.states)) for name in ("carried", "shift"))
    positions = [system.names.index(name) for name in learned]
    parameters = ca.SX.sym("parameters", len(positions))
    pull = ca.SX.sym("pull")

    def equations(known: ca.SX) -> tuple[ca.SX, ca.SX]:
        values = ca.vertcat(carried, known)
        for i, position in enumerate(positions):
            values[position] = parameters[i]
        return lagged_equations(system, values)

    states = ca.if_else(row.begins, row.start + shift, carried)
    measured = equations(row.sensed)[1]
    predicted, slopes = ca.substitute([measured, ca.jacobian(measured, carried)], [carried], [states])
    errors = row.readings - predicted
    errors = ca.if_else(ca.logic_or(row.used == 0, row.side * errors < 0), 0, errors)
    for sensor, slope in enumerate(ca.vertsplit(slopes)):
        if slope.nnz() == 1:
            (state,) = slope.sparsity().get_col()
            states[state] += ca.if_else(pull * slope[state] != 0, pull * errors[sensor] / slope[state], 0)
    after = ca.substitute(
        step(equations(row.known)[0], carried, row.length, int(system.continuous)), carried, states
    )
    arguments = [carried, ca.vertcat(*row), ca.vertcat(parameters, shift, pull)]
    function = ca.Function("step", arguments, [ca.densify(after), ca.densify(errors)], {"cse": True})
    constants = ca.MX.sym("constants", function.nnz_in(2))
    whole = function.mapaccum(len(steps.length))(0, np.column_stack(steps).T, constants)[1]
    run = BufferedFunction(ca.Function("run", [constants], [whole]))
    return lambda sets: np.reshape([run(each)[0] for each in sets], (len(sets), *steps.readings.shape))
