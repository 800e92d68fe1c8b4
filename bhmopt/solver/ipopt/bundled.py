"""Run the Ipopt that comes with CasADi."""

import re
from contextlib import AbstractContextManager, redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import casadi as ca
import numpy as np

from bhmopt.solver.derivatives.calls import BufferedFunction
from bhmopt.solver.derivatives.nlp import NlpFunctions

SUCCESS = "Solve_Succeeded"


class Run(NamedTuple):
    """What Ipopt returned."""

    status: str
    iterations: int
    x: np.ndarray
    x_multipliers: np.ndarray
    g_multipliers: np.ndarray

    @property
    def optimal(self) -> bool:
        return self.status == SUCCESS


class BundledIpopt:
    """One problem with one set of options, for the Ipopt in CasADi's wheel. A dict is `nlpsol`'s problem."""

    loaded = False

    def __init__(self, functions: NlpFunctions | dict[str, Any], options: dict[str, Any]) -> None:
        BundledIpopt.loaded = True
        settings: dict[str, Any] = {
            "ipopt": options,
            "print_time": False,
            "show_eval_warnings": False,
            "inputs_check": False,
            "no_nlp_grad": True,
            "calc_lam_p": False,
        }
        if isinstance(functions, NlpFunctions):
            parts = functions.f, functions.g, functions.gradient, functions.jacobian, functions.hessian
            settings["cache"] = {part.name(): part for part in parts}
        problem = functions.nlp if isinstance(functions, NlpFunctions) else functions
        self._solver = BufferedFunction(ca.nlpsol("ipopt", "ipopt", problem, settings))

    def __call__(self, *arrays: np.ndarray | float) -> Run:
        """Solve from (x, p, x lower, x upper, g lower, g upper, λx, λg)."""
        x, _, _, x_multipliers, g_multipliers, _ = self._solver(*arrays)
        stats = self._solver.buffer.stats()
        if stats["return_status"] == "NonIpopt_Exception_Thrown":
            raise KeyboardInterrupt
        # The count is uninitialised memory if Ipopt stops before its first iteration.
        iterations = stats["iter_count"] if "iterations" in stats else 0
        return Run(stats["return_status"], iterations, x, x_multipliers, g_multipliers)

    @staticmethod
    def available() -> bool:
        return True

    @staticmethod
    @cache
    def version() -> tuple[int, ...]:
        header = next((Path(ca.__file__).parent / "include").glob("coin*/IpoptConfig.h")).read_text()
        return tuple(map(int, re.findall(r"define IPOPT_VERSION_[A-Z]+ (\d+)", header)))

    @staticmethod
    def log_to(stream: Any) -> AbstractContextManager[Any]:
        return redirect_stdout(stream)
