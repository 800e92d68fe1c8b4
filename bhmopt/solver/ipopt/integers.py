"""Choose the integer variables by Bonmin's branch and bound, which runs Ipopt at each node."""

import ctypes
import io
import signal
import sys
from collections.abc import Callable
from typing import Any

import casadi as ca
import numpy as np

from bhmopt.solver.derivatives.calls import BufferedFunction
from bhmopt.solver.derivatives.nlp import NlpFunctions
from bhmopt.solver.errors import SolverOptionError, UnsupportedModelError
from bhmopt.solver.functions.callbacks import Derivative
from bhmopt.solver.ipopt.bundled import displaced, nlpsol_settings
from bhmopt.solver.ipopt.diagnostics import OptimalityCheck
from bhmopt.solver.ipopt.external import Cyipopt, deferred_interrupts
from bhmopt.solver.ipopt.options import BONMIN, TIME_LIMITS
from bhmopt.solver.ipopt.scaling import Scaling
from bhmopt.solver.ipopt.solution import NODE_FAILED, NODE_LIMIT, SUCCESS, Run
from bhmopt.solver.threads import SOLVER_LOCK, stdout_to

_STATUSES = {
    "SUCCESS": SUCCESS,
    "INFEASIBLE": "Infeasible_Problem_Detected",
    "CONTINUOUS_UNBOUNDED": "Diverging_Iterates",
    "LIMIT_EXCEEDED": NODE_LIMIT,
}
# Bonmin's own 1e-6 lets a big-M of a million switch a unit on for free, and its 1e-5 overlooks small gains.
_DEFAULTS: dict[str, Any] = {"integer_tolerance": 1e-12, "cutoff_decr": 1e-8, "sb": "yes", "print_level": 0}
# It would branch for ever on a value just outside its bounds.
_DEFAULTS |= {"honor_original_bounds": "yes"}
# Ipopt's other options are for the last solve alone. Bonmin takes a node that meets `max_iter` as infeasible.
_AT_EACH_NODE = ("linear_solver", "hsllib", "pardisolib", "dependency_detector", "hessian_approximation")
_NO_SOLUTION = 1e49  # Bonmin's objective is 1e50 or more if it has none

_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class IntegerSearch:
    """Bonmin chooses the integers. Ipopt then solves with them fixed, for multipliers and full accuracy."""

    def __init__(
        self, scaled: NlpFunctions, check: OptimalityCheck, integers: np.ndarray, options: dict[str, Any]
    ) -> None:
        self._bonmin, self._check, self._integers = _Bonmin(scaled, integers, options), check, integers
        self._objective_factor = options.get("obj_scaling_factor", 1.0)
        counted = any(f"{BONMIN}{name}_limit" in options for name in ("node", "solution", "iteration"))
        self._limit = NODE_LIMIT if counted else "Maximum_CpuTime_Exceeded"

    def solve(
        self, ipopt: Callable[..., Run], arrays: tuple[np.ndarray, ...], scaling: Scaling | None
    ) -> Run:
        """`arrays` are the arguments of `ipopt`, in the model's own units."""
        _, p, x_lower, x_upper, g_lower, g_upper, *multipliers = arrays
        integers = self._integers
        objective, x_factors, g_factors = scaling or (1.0, 1.0, np.ones(len(g_lower)))
        scaling = Scaling(objective * self._objective_factor, np.where(integers, 1.0, x_factors), g_factors)
        status, x = self._bonmin(*scaling.apply(*arrays))
        status = self._limit if status == NODE_LIMIT else status
        if x is None:
            # The relaxed problem shows which constraints are in the way, or why Ipopt cannot start.
            relaxed = ipopt(*arrays)
            status = relaxed.status if status == NODE_FAILED and not relaxed.optimal else status
            rounded = np.clip(np.round(relaxed.x), x_lower, x_upper) + 0.0
            return relaxed._replace(status=status, x=np.where(integers, rounded, relaxed.x))
        x = np.where(integers, np.round(x) + 0.0, x / scaling.x)
        x_lower, x_upper = (np.where(integers, x, bound) for bound in (x_lower, x_upper))
        # Ipopt would count an equation that the integers leave empty, and find no freedom left to optimise.
        empty = self._empty_rows(x, p, x_lower < x_upper)
        g_lower, g_upper = np.where(empty, -np.inf, g_lower), np.where(empty, np.inf, g_upper)
        run = ipopt(x, p, x_lower, x_upper, g_lower, g_upper, *multipliers)
        return run._replace(
            status=run.status if status == SUCCESS else status, x=np.where(integers, x, run.x)
        )

    def _empty_rows(self, x: np.ndarray, p: np.ndarray, free: np.ndarray) -> np.ndarray:
        """The constraints that no `free` variable moves, at `x` or at a point nearby."""
        check, nudge = self._check, free * np.random.default_rng(0).uniform(1e-4, 1e-3, len(x))
        (g, here), (_, nearby) = (check.jacobian(at, p) for at in (x, x + nudge * (1 + np.abs(x))))
        moved = free[check.columns] & ((here != 0) | (nearby != 0))
        return np.bincount(check.rows[moved], minlength=len(g)) == 0


class _Bonmin:
    """One problem, with one choice of `integers` among x, and one set of checked Ipopt options."""

    def __init__(self, functions: NlpFunctions, integers: np.ndarray, options: dict[str, Any]) -> None:
        if displaced():
            raise UnsupportedModelError(
                "Integer variables need CasADi's Bonmin, which cannot run on the Ipopt that cyipopt has "
                "loaded. Solve this model in a process that does not import cyipopt."
            )
        Cyipopt.shadowed = True
        self._loud, timed = options["print_level"] > 0, options.keys() & TIME_LIMITS
        own = _DEFAULTS | {"bb_log_level": int(self._loud), "nlp_log_level": 0}
        own |= {name: options[name] for name in _AT_EACH_NODE if name in options}
        own |= {"time_limit": min(options[name] for name in timed)} if timed else {}
        own |= {
            name.removeprefix(BONMIN): value for name, value in options.items() if name.startswith(BONMIN)
        }
        self._during_search: list[Callable[[], float]] = []
        hooks = self._during_search
        self._hook = Derivative(lambda *_: np.array(sum(hook() for hook in hooks)), 1)
        x, p = functions.f.mx_in()
        settings = nlpsol_settings(functions) | {"bonmin": own, "discrete": integers.tolist()}
        settings["cache"]["nlp_f"] = ca.Function("nlp_f", [x, p], [functions.f(x, p) + self._hook(x[0])])
        # Only algorithms that are not used here need to know which constraints are linear.
        settings |= {"calc_multipliers": False, "pass_nonlinear_constraints": False}
        with SOLVER_LOCK:
            self._solver = BufferedFunction(ca.nlpsol("bonmin", "bonmin", functions.nlp, settings))

    def __call__(self, *arrays: np.ndarray) -> tuple[str, np.ndarray | None]:
        """The status, and the best point if any, from the arguments of `BundledIpopt`."""
        log = io.StringIO()
        with SOLVER_LOCK, stdout_to(log, *[sys.stdout] * self._loud), deferred_interrupts() as pressed:
            # Bonmin takes over Ctrl-C for good: one press ends all later searches, and a second the process.
            # So each evaluation hands it back, and after a press the objective is NaN, which ends the search.
            handler = _get_handler(signal.SIGINT)

            def hand_back() -> float:
                _set_handler(signal.SIGINT, handler)
                return np.nan if pressed else 0.0

            self._during_search[:] = [hand_back]
            try:
                x, (objective,), *_ = self._solver(*arrays)
            except RuntimeError as error:
                if "BONMIN" in str(error):
                    reason = f"{str(error).rpartition('.cpp:')[2].partition(' ')[2]} {log.getvalue()}"
                    raise SolverOptionError(f"Bonmin refuses an option. {reason}".strip()) from None
                if "Bonmin" not in str(error):
                    raise
                return NODE_FAILED, None
            finally:
                hand_back()
        status = _STATUSES.get(self._solver.buffer.stats()["return_status"], NODE_FAILED)
        return status, x if objective < _NO_SOLUTION else None
