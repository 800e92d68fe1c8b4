"""Run the Ipopt that comes with CasADi."""

import re
import sys
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.calls import BufferedFunction
from bhmopt.compile.derivatives.nlp import NlpFunctions
from bhmopt.compile.threads import SOLVER_LOCK, stdout_to
from bhmopt.solver.ipopt.external import Cyipopt
from bhmopt.solver.ipopt.solution import SUCCESS, Run

__all__ = ["SUCCESS", "BundledIpopt", "Run"]
# These keep CasADi quiet, and from building derivatives that we do not need.
_SETTINGS = {"print_time": False, "show_eval_warnings": False, "inputs_check": False}
_SETTINGS |= {"no_nlp_grad": True, "calc_lam_p": False}


@cache
def _own_version() -> tuple[int, ...]:
    header = next((Path(ca.__file__).parent / "include").glob("coin*/IpoptConfig.h")).read_text()
    return tuple(map(int, re.findall(r"define IPOPT_VERSION_[A-Z]+ (\d+)", header)))


def displaced() -> bool:
    """Whether cyipopt has loaded another series of Ipopt under the same name, on which CasADi would crash."""
    first = sys.platform == "linux" and not Cyipopt.shadowed and sys.modules.get("cyipopt")
    return bool(first) and Cyipopt.version()[:2] != _own_version()[:2]


class BundledIpopt:
    """One problem with one set of options, for the Ipopt in CasADi's wheel."""

    def __init__(self, functions: NlpFunctions, options: dict[str, Any]) -> None:
        self._substitute = Cyipopt(functions, options) if displaced() else None
        if self._substitute:
            return
        Cyipopt.shadowed = True
        settings = _SETTINGS | {"cache": {part.name(): part for part in functions.parts}, "ipopt": options}
        with SOLVER_LOCK:
            self._solver = BufferedFunction(ca.nlpsol("ipopt", "ipopt", functions.nlp, settings))

    def __call__(self, *arrays: np.ndarray | float) -> Run:
        """Solve from (x, p, x lower, x upper, g lower, g upper, λx, λg)."""
        if self._substitute:
            return self._substitute(*arrays)
        with SOLVER_LOCK:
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
    def version() -> tuple[int, ...]:
        return Cyipopt.version() if displaced() else _own_version()

    @staticmethod
    def log_to(*streams: Any) -> AbstractContextManager[Any]:
        return Cyipopt.log_to(*streams) if displaced() else stdout_to(*streams)
