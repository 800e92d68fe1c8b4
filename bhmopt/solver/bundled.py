"""Run the Ipopt that comes with CasADi."""

from typing import Any

import casadi as ca
import numpy as np

from bhmopt.solver.calls import BufferedFunction
from bhmopt.solver.derivatives import NlpFunctions

_CASADI_OPTIONS = {
    "print_time": False,
    "show_eval_warnings": False,
    "no_nlp_grad": True,
    "calc_lam_p": False,
    "inputs_check": False,
}


class BundledIpopt:
    """One problem with one set of options."""

    def __init__(self, functions: NlpFunctions, options: dict[str, Any]) -> None:
        cache = {
            "nlp_f": functions.f,
            "nlp_g": functions.g,
            "nlp_grad_f": functions.gradient,
            "nlp_jac_g": functions.jacobian,
            "nlp_hess_l": functions.hessian,
        }
        settings = _CASADI_OPTIONS | {"cache": cache, "ipopt": options}
        self._solver = BufferedFunction(ca.nlpsol("ipopt", "ipopt", functions.nlp, settings))

    def __call__(self, *arrays: np.ndarray | float) -> tuple[str, int, np.ndarray, np.ndarray, np.ndarray]:
        """(x, p, x bounds, g bounds, λx, λg) → (Ipopt's status, iterations, x, λx, λg)."""
        x, _, _, x_multipliers, g_multipliers, _ = self._solver(*arrays)
        stats = self._solver.buffer.stats()
        return stats["return_status"], stats["iter_count"], x, x_multipliers, g_multipliers
