"""A stiff integrator with a fixed amount of work, so that CasADi can differentiate it twice."""

from collections.abc import Callable

import casadi as ca


def step(rates: ca.SX, states: ca.SX, length: ca.SX, substeps: int) -> ca.SX:
    """The symbols `states` after `length`. With no `substeps`, `rates` are the next states."""
    if not substeps:
        return ca.if_else(length > 0, rates, states)  # replicates are no time apart
    return rosenbrock(lambda point: ca.substitute(rates, states, point), states, length, substeps)


def rosenbrock(rates: Callable[[ca.SX], ca.SX], start: ca.SX, length: ca.SX, substeps: int) -> ca.SX:
    """The states `length` after `start`, by RODAS3 (Sandu et al., 1997): third order and L-stable."""
    point = ca.SX.sym("point", start.numel())
    value = rates(point)
    derivative = ca.jacobian(value, point)
    x, h = start, length / substeps
    for _ in range(substeps):
        slope, jacobian = ca.substitute([value, derivative], [point], [x])
        solve = _factorized(2 * ca.SX.eye(x.numel()) - h * jacobian)
        k1 = solve(h * slope)
        k2 = solve(h * slope + 4 * k1)
        k3 = solve(h * rates(x + 2 * k1) + k1 - k2)
        embedded = x + 2 * k1 + k3
        x = embedded + solve(h * rates(embedded) + k1 - k2 - 8 / 3 * k3)
    return x


def _factorized(matrix: ca.SX) -> Callable[[ca.SX], ca.SX]:
    """Solves with `matrix` by elimination. It needs no pivoting, because a short step makes it near 2 I."""
    size = matrix.size1()
    rows = [ca.horzsplit(row) for row in ca.vertsplit(ca.densify(matrix))]
    for pivot in range(size):
        rows[pivot][pivot] = 1 / rows[pivot][pivot]
        right = [j for j in range(pivot + 1, size) if not rows[pivot][j].is_zero()]
        for row in rows[pivot + 1 :]:
            if not row[pivot].is_zero():
                row[pivot] = row[pivot] * rows[pivot][pivot]
                for j in right:
                    row[j] = row[j] - row[pivot] * rows[pivot][j]
    factors = ca.sparsify(ca.blockcat(rows))

    def solve(right_side: ca.SX) -> ca.SX:
        x = ca.densify(right_side)
        for i in range(1, size):
            x[i] = x[i] - factors[i, :i] @ x[:i]
        for i in reversed(range(size)):
            known = factors[i, i + 1 :] @ x[i + 1 :] if i + 1 < size else 0
            x[i] = (x[i] - known) * factors[i, i]
        return x

    return solve
