"""Pyomo's shared tests of its solver interfaces, with this solver in the place of Ipopt."""

import inspect

import pytest
from pyomo.contrib.solver.common.factory import SolverFactory
from pyomo.contrib.solver.tests.solvers import test_solvers as suite

import bhmopt as bo


def ipopt_cases():
    """Each test that Pyomo runs on Ipopt, with and without presolve, unbound from its solver."""
    for case in (suite.TestDualSignConvention, suite.TestSolvers, suite.TestLegacySolverInterface):
        for name, test in vars(case).items():
            if name.endswith(("_ipopt", "_ipopt_presolve")):
                closure = inspect.getclosurevars(test).nonlocals
                yield pytest.param(case(name), closure["func"], closure["p"].args, id=name)


@pytest.mark.parametrize(("case", "test", "arguments"), list(ipopt_cases()))
def test_shared_suite(case, test, arguments, backend, monkeypatch):
    name, _, *presolve = arguments
    with bo.use_as_ipopt(backend=backend):
        solver = SolverFactory.get_class("ipopt")
        monkeypatch.setattr(suite, "Ipopt", solver)
        monkeypatch.setattr(suite, "dual_solvers", [("ipopt", solver)])
        test(case, name, solver, *presolve)
