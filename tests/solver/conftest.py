import pyomo.environ as pyo
import pytest
from pyomo.contrib.solver.common.factory import SolverFactory

import bhmopt  # noqa: F401  (registers the solver)


@pytest.fixture(params=["bundled", "cyipopt"])
def backend(request):
    """Each backend in turn. The Ipopt loaded first serves both, so `-k cyipopt` tests the user's own."""
    if request.param == "cyipopt":
        pytest.importorskip("cyipopt", reason="needs cyipopt and its Ipopt library", exc_type=ImportError)
    return request.param


@pytest.fixture
def solver(backend):
    """The legacy interface."""
    return pyo.SolverFactory("bhmopt_ipopt", backend=backend)


@pytest.fixture
def solver_v2(backend):
    return SolverFactory("bhmopt_ipopt", backend=backend)


@pytest.fixture
def m():
    """min (x − 3)² + (y − 2)² with x + y ≤ p = 3: the optimum is (2, 1), and the dual is −2."""
    m = pyo.ConcreteModel()
    m.x, m.y = pyo.Var(initialize=0.5), pyo.Var(initialize=0.5)
    m.p = pyo.Param(initialize=3, mutable=True)
    m.total = pyo.Expression(expr=m.x + m.y)
    m.limit = pyo.Constraint(expr=m.total <= m.p)
    m.cost = pyo.Objective(expr=(m.x - 3) ** 2 + (m.y - 2) ** 2)
    return m
