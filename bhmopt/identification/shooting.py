"""Runs of a model along one log, for many sets of parameters and starts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.calls import BufferedFunction
from bhmopt.dynamics.rosenbrock import rosenbrock


class Steps(NamedTuple):
    """Arrays with a row for each step. The sensors are read first, and the model then advances."""

    length: Any
    #: 1 where a run begins, and that run's states.
    begins: Any
    start: Any
    #: The inputs and parameters that act over the step, and the same as the sensors see them.
    known: Any
    sensed: Any
    readings: Any
    used: Any


class Shooting:
    """`explicit` gives the rates and measurements of a model's values, some of which are `learned`."""

    def __init__(
        self,
        explicit: Callable[[ca.SX], tuple[ca.SX, ca.SX]],
        continuous: bool,
        learned: Sequence[int],
        steps: Steps,
    ) -> None:
        self._table = np.column_stack(steps).ravel()
        self._shape = steps.readings.shape
        self._states = steps.start.shape[1]
        step = Steps(*(ca.SX.sym("step", part.size // len(part)) for part in steps))
        carried, shift = (ca.SX.sym(name, self._states) for name in ("carried", "shift"))
        parameters, pull = ca.SX.sym("parameters", len(learned)), ca.SX.sym("pull")

        def equations(states: ca.SX, known: ca.SX) -> tuple[ca.SX, ca.SX]:
            values = ca.vertcat(states, known)
            for i, position in enumerate(learned):
                values[position] = parameters[i]
            return explicit(values)

        def rates(states: ca.SX) -> ca.SX:
            return equations(states, step.known)[0]

        states = ca.if_else(step.begins, step.start + shift, carried)
        errors = ca.if_else(step.used, step.readings - equations(states, step.sensed)[1], 0)
        slopes = ca.substitute(ca.jacobian(equations(carried, step.sensed)[1], carried), carried, states)
        for sensor, slope in enumerate(ca.vertsplit(slopes)):
            if slope.nnz() == 1:
                (state,) = slope.sparsity().get_col()
                states[state] += ca.if_else(pull * slope[state] != 0, pull * errors[sensor] / slope[state], 0)
        if continuous:
            after = rosenbrock(rates, states, step.length, 1)
        else:
            after = ca.if_else(step.length > 0, rates(states), states)
        arguments = [carried, ca.vertcat(*step), ca.vertcat(parameters, shift, pull)]
        function = ca.Function("step", arguments, [ca.densify(after), ca.densify(errors)], {"cse": True})
        table = ca.MX.sym("table", function.nnz_in(1), len(steps.length))
        constants = ca.MX.sym("constants", function.nnz_in(2))
        run = function.mapaccum(len(steps.length))(np.zeros(self._states), table, constants)[1]
        self._run = BufferedFunction(ca.Function("run", [table, constants], [run]))

    def errors(self, parameters: np.ndarray, shifts: np.ndarray, pull: float) -> np.ndarray:
        """Readings less predictions (sets, steps, sensors), with each set's `shifts` added to every start.

        A sensor that sees one state alone moves it by the share `pull` of each error. 0 gives free runs.
        """
        sets = np.column_stack([parameters, shifts, np.full(len(shifts), pull)])
        return np.reshape([self._run(self._table, each)[0] for each in sets], (len(sets), *self._shape))
