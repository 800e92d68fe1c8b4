"""The functions that Ipopt needs: objective, constraints, and their first and second derivatives."""

from dataclasses import dataclass
from typing import Any

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.chain import Chain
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
        cls, symbols: list[Any], f: Any, g: Any, gradient: Any, jacobian: Any, hessian: Any
    ) -> "NlpFunctions":
        """From the `symbols` (x, p, σ, λ), and the outputs of `gradient`, `jacobian` and `hessian`."""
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
    def from_scalars(
        cls, x: ca.SX, p: ca.SX, f: ca.SX, g: ca.SX, *, curvature: bool = True
    ) -> "NlpFunctions":
        """With CasADi's own derivatives."""
        sigma, lam = ca.SX.sym("sigma"), ca.SX.sym("lam", g.size1())
        hessian = ca.SX(x.size1(), x.size1())
        if curvature:
            hessian = ca.triu(ca.hessian(sigma * f + ca.dot(lam, g), x)[0])
        first = (f, ca.gradient(f, x)), (g, ca.jacobian(g, x))
        return cls.from_symbols([x, p, sigma, lam], f, g, *first, hessian)

    @property
    def parts(self) -> tuple[ca.Function, ...]:
        """Those that Ipopt calls."""
        return self.f, self.g, self.gradient, self.jacobian, self.hessian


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
        return NlpFunctions.from_scalars(x, p, f, g, curvature=curvature)
    sigma, lam = MX.sym("sigma"), MX.sym("lam", len(rows))
    levels = graph.program.levels
    chain = Chain(graph, curvature=curvature)
    gradient = mul(MX(sense), chain.jacobian(levels[-2], np.arange(1), transposed=True))
    jacobian = chain.jacobian(levels[-1], rows)
    hessian = MX(x.size1(), x.size1())
    if curvature:
        parts = [(lam, rows, np.ones(len(rows)))] if len(rows) else []
        hessian = chain.hessian([mul(MX(sense), sigma), accumulate(parts, np.zeros(levels[-1].size))])
    return NlpFunctions.from_symbols([x, p, sigma, lam], f, g, (f, gradient), (g, jacobian), hessian)
