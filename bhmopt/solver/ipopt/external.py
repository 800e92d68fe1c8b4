"""Run the user's own Ipopt, through cyipopt."""

import ctypes
import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np
from pyomo.common.tee import capture_output

from bhmopt.compile.derivatives.calls import BufferedFunction
from bhmopt.compile.derivatives.nlp import NlpFunctions
from bhmopt.compile.errors import SolverOptionError
from bhmopt.compile.threads import SOLVER_LOCK
from bhmopt.solver.ipopt.solution import Run

#: Trouble with libraries is told once, so it is not muted along with the failures of single solves.
library_logger = logging.getLogger("bhmopt.solver.libraries")

LIBRARIES = ("hsllib", "pardisolib")
_STATUSES = {
    0: "Solve_Succeeded",
    1: "Solved_To_Acceptable_Level",
    2: "Infeasible_Problem_Detected",
    3: "Search_Direction_Becomes_Too_Small",
    4: "Diverging_Iterates",
    5: "User_Requested_Stop",
    6: "Feasible_Point_Found",
    -1: "Maximum_Iterations_Exceeded",
    -2: "Restoration_Failed",
    -3: "Error_In_Step_Computation",
    -4: "Maximum_CpuTime_Exceeded",
    -5: "Maximum_WallTime_Exceeded",
    -10: "Not_Enough_Degrees_Of_Freedom",
    -11: "Invalid_Problem_Definition",
    -12: "Invalid_Option",
    -13: "Invalid_Number_Detected",
    -100: "Unrecoverable_Exception",
    -101: "NonIpopt_Exception_Thrown",
    -102: "Insufficient_Memory",
}


def load_error(path: str) -> str:
    """Load a library, or return the loader's reason why it cannot."""
    try:
        ctypes.CDLL(path)
    except OSError as error:
        return f"The library '{path}' does not load: {error}."
    return ""


@cache
def _cyipopt() -> Any:
    if Cyipopt.shadowed and "cyipopt" not in sys.modules and sys.platform == "linux":
        library_logger.warning(
            "The bundled Ipopt is already loaded, and cyipopt will share it if the two libraries have the "
            "same name. To be sure of your own build, import cyipopt before the first solve."
        )
    try:
        import cyipopt
    except ImportError as error:
        raise SolverOptionError(f'backend="cyipopt" cannot load cyipopt or its Ipopt: {error}') from error
    return cyipopt


@contextmanager
def deferred_interrupts() -> Iterator[list[Any]]:
    """Collect Ctrl-C and deliver it afterwards: cyipopt loses some exceptions raised while it runs."""
    pressed: list[Any] = []
    if threading.current_thread() is not threading.main_thread():
        yield pressed
        return
    previous = signal.signal(signal.SIGINT, lambda *arguments: pressed.append(arguments))
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, previous)
        if pressed:
            signal.raise_signal(signal.SIGINT)


class Cyipopt:
    """One problem with one set of options, for the Ipopt that cyipopt was built against."""

    #: Whether the bundled Ipopt has been loaded.
    shadowed = False

    def __init__(self, functions: NlpFunctions, options: dict[str, Any]) -> None:
        self._options = options = dict(options)
        if self.version() < (3, 14):  # as IDAES's build is
            for name in options.keys() & LIBRARIES:
                # Once a library is loaded, Ipopt finds it too, provided that its own name is libhsl.
                load_error(options.pop(name))
            if "max_wall_time" in options:
                seconds = options.pop("max_wall_time")
                options["max_cpu_time"] = min(seconds, options.get("max_cpu_time", seconds))
        self._functions = [BufferedFunction(function) for function in functions.parts]
        n, m = functions.g.nnz_in(0), functions.g.nnz_out(0)
        self._sizes = n, functions.g.nnz_in(1), n, n, m, m, n, m
        self._jacobian_entries = tuple(map(np.array, functions.jacobian.sparsity_out(1).get_triplet()))
        # Ipopt wants the lower triangle.
        self._hessian_entries = tuple(map(np.array, functions.hessian.sparsity_out(0).get_triplet()))[::-1]

    def __call__(self, *arrays: np.ndarray | float) -> Run:
        """Solve from (x, p, x lower, x upper, g lower, g upper, λx, λg)."""
        with SOLVER_LOCK:
            return self._solve(*map(partial(np.full, dtype=float), self._sizes, arrays))

    def _solve(self, *arrays: np.ndarray) -> Run:
        start, p, *bounds, x_multipliers, g_multipliers = arrays
        cyipopt, iterations = _cyipopt(), [0]
        f, g, gradient, jacobian, hessian = self._functions

        def finite(values: np.ndarray) -> np.ndarray:
            if not np.isfinite(values).all():
                raise cyipopt.CyIpoptEvaluationError
            return values

        def go_on(mode: int, iteration: int, *_: Any) -> bool:
            iterations.append(iteration)
            return not interrupts

        callbacks = SimpleNamespace(
            objective=lambda x: finite(f(x, p)[0])[0],
            constraints=lambda x: finite(g(x, p)[0]),
            gradient=lambda x: finite(gradient(x, p)[1]),
            jacobian=lambda x: finite(jacobian(x, p)[1]),
            hessian=lambda x, multipliers, weight: finite(hessian(x, p, weight, multipliers)[0]),
            jacobianstructure=lambda: self._jacobian_entries,
            hessianstructure=lambda: self._hessian_entries,
            intermediate=go_on,
        )
        problem = cyipopt.Problem(len(start), len(g_multipliers), callbacks, *bounds)
        for name, value in self._options.items():
            problem.add_option(name, value)
        of_lower, of_upper = np.maximum([-x_multipliers, x_multipliers], 0)
        with deferred_interrupts() as interrupts:
            x, info = problem.solve(start, lagrange=g_multipliers, zl=of_lower, zu=of_upper)
        problem.close()
        status = _STATUSES.get(info["status"], "Internal_Error")
        return Run(status, iterations[-1], x, info["mult_x_U"] - info["mult_x_L"], info["mult_g"])

    @staticmethod
    def available() -> bool:
        # Importing it would load its Ipopt in place of the bundled one.
        return find_spec("cyipopt") is not None

    @staticmethod
    def version() -> tuple[int, ...]:
        return tuple(_cyipopt().IPOPT_VERSION)

    @staticmethod
    def log_to(*streams: Any) -> AbstractContextManager[Any]:
        _cyipopt()
        # Given the streams one by one, Pyomo keeps the console's from being captured in its turn.
        return capture_output(streams, capture_fd=True)
