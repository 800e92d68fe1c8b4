"""Pyomo's shared tests of its solver interfaces, with this solver in the place of Ipopt."""

import inspect

import pytest
from pyomo.contrib.solver.common.factory import SolverFactory
from pyomo.contrib.solver.tests.solvers import test_solvers as suite

import bhmopt as bo


def ipopt_cases():
    """Each test that Pyomo runs on Ipopt without the NL writer's presolve, unbound from its solver."""
    for case in (suite.TestDualSignConvention, suite.TestSolvers, suite.TestLegacySolverInterface):
        for name, test in vars(case).items():
            if name.endswith("_ipopt"):
                yield pytest.param(
                    case, name, inspect.getclosurevars(test).nonlocals["func"], id=name.rsplit("_", 2)[0]
                )


@pytest.mark.parametrize(("case", "name", "test"), list(ipopt_cases()))
def test_shared_suite(case, name, test, backend, monkeypatch):
    with bo.use_as_ipopt(backend=backend):
        solver = SolverFactory.get_class("ipopt")
        monkeypatch.setattr(suite, "Ipopt", solver)
        monkeypatch.setattr(suite, "dual_solvers", [("ipopt", solver)])
        presolve = (False,) if "use_presolve" in inspect.signature(test).parameters else ()
        test(case(name), "ipopt", solver, *presolve)
