"""The functions that Ipopt needs: objective, constraints, and their first and second derivatives."""

from dataclasses import dataclass

import casadi as ca
import numpy as np

from bhmopt.solver.graph import Graph
from bhmopt.solver.operators import MX


@dataclass(frozen=True)
class NlpFunctions:
    """CasADi functions of the variables x and parameters p, for min f(x, p) with g(x, p) in bounds.

    f is the Pyomo objective, negated if that is maximised. All can be differentiated further.
    """

    nlp: ca.Function  # (x, p) → (f, g)
    f: ca.Function  # (x, p) → f
    g: ca.Function  # (x, p) → g
    gradient: ca.Function  # (x, p) → (f, dense ∇f)
    jacobian: ca.Function  # (x, p) → (g, sparse ∂g/∂x)
    hessian: ca.Function  # (x, p, σ, λ) → upper triangle of ∇²(σ f + λᵀg)


def nlp_functions(graph: Graph, rows: np.ndarray, sense: int, *, expand: bool) -> NlpFunctions:
    """Differentiate a graph whose outputs are (objective, constraints), keeping the constraints `rows`."""
    x, p = graph.arguments
    f, g = sense * graph.outputs[0], graph.outputs[1].nz[rows.tolist()] if len(rows) else MX(0, 1)
    nlp = ca.Function("nlp", [x, p], [f, g], ["x", "p"], ["f", "g"]).expand()
    x, p = nlp.sx_in()
    f, g = nlp(x, p)
    sigma, lam = ca.SX.sym("sigma"), ca.SX.sym("lam", len(rows))
    hessian = ca.triu(ca.hessian(sigma * f + ca.dot(lam, g), x)[0])
    return NlpFunctions(
        nlp,
        ca.Function("nlp_f", [x, p], [f]),
        ca.Function("nlp_g", [x, p], [g]),
        ca.Function("nlp_grad_f", [x, p], [f, ca.densify(ca.gradient(f, x))]),
        ca.Function("nlp_jac_g", [x, p], [g, ca.jacobian(g, x)]),
        ca.Function("nlp_hess_l", [x, p, sigma, lam], [hessian]),
    )
