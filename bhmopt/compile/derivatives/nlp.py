"""The functions that Ipopt needs: objective, constraints, and their first and second derivatives."""

from dataclasses import dataclass
from typing import Any

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.chain import Chain
from bhmopt.compile.derivatives.joint import JointChain
from bhmopt.compile.translation.graph import Graph, accumulate
from bhmopt.compile.translation.operators import MX, mul
from bhmopt.compile.translation.scalars import ScalarGraph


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

    @classmethod
    def from_symbols(
        cls,
        symbols: list[Any],
        f: Any,
        g: Any,
        gradient: tuple[Any, Any],
        jacobian: tuple[Any, Any],
        hessian: Any,
    ) -> "NlpFunctions":
        """Make the functions from the `symbols` (x, p, σ, λ) and the outputs of each."""
        at = symbols[:2]
        return cls(
            ca.Function("nlp", at, [ca.densify(f), ca.densify(g)], ["x", "p"], ["f", "g"]),
            ca.Function("nlp_f", at, [ca.densify(f)]),
            ca.Function("nlp_g", at, [ca.densify(g)]),
            ca.Function("nlp_grad_f", at, [gradient[0], ca.densify(gradient[1])]),
            ca.Function("nlp_jac_g", at, list(jacobian)),
            ca.Function("nlp_hess_l", symbols, [hessian]),
        )

    @classmethod
    def from_problem(cls, problem: dict[str, Any], *, curvature: bool = True) -> "NlpFunctions":
        """Differentiate a problem in the form of CasADi's `nlpsol`."""
        x, kind = problem["x"], type(problem["x"])
        f, p, g = kind(problem.get("f", 0)), problem.get("p", kind(0, 1)), problem.get("g", kind(0, 1))
        sigma, lam = kind.sym("sigma"), kind.sym("lam", g.size1())
        hessian = kind(x.size1(), x.size1())
        if curvature:
            hessian = ca.triu(ca.hessian(sigma * f + ca.dot(lam, g), x)[0])
        first = (f, ca.gradient(f, x)), (g, ca.jacobian(g, x))
        return cls.from_symbols([x, p, sigma, lam], f, g, *first, hessian)


def nlp_functions(
    graph: Graph | ScalarGraph, rows: np.ndarray, sense: int, *, curvature: bool = True
) -> NlpFunctions:
    """Differentiate a graph whose outputs are (objective, constraints), keeping the constraints `rows`.

    Without `curvature`, a matrix of zeros stands in for the Hessian.
    """
    x, p = graph.arguments
    kind, (f, g) = type(x), graph.outputs
    f = f if sense > 0 else -f
    g = g if len(rows) == g.size1() else g[rows.tolist()] if len(rows) else kind(0, 1)
    if isinstance(graph, ScalarGraph):
        return NlpFunctions.from_problem({"x": x, "p": p, "f": f, "g": g}, curvature=curvature)
    sigma, lam = MX.sym("sigma"), MX.sym("lam", len(rows))
    levels = graph.program.levels
    chain = (JointChain if JointChain.suits(graph) else Chain)(graph, curvature=curvature)
    gradient, jacobian = mul(MX(sense), chain.gradient()), chain.jacobian(rows)
    hessian = MX(x.size1(), x.size1())
    if curvature:
        parts = [(lam, rows, np.ones(len(rows)))] if len(rows) else []
        hessian = chain.hessian([mul(MX(sense), sigma), accumulate(parts, np.zeros(levels[-1].size))])
    return NlpFunctions.from_symbols([x, p, sigma, lam], f, g, (f, gradient), (g, jacobian), hessian)
