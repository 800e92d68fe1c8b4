"""A failure here means that a release of Pyomo has changed a private name that bhmopt reads."""

import re
from operator import is_
from pathlib import Path

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.core import SymbolMap
from pyomo.opt import Solution, SolverResults

import bhmopt
from bhmopt.compile import pyomo_internals as internals


@pytest.fixture
def m():
    m = pyo.ConcreteModel()
    m.p = pyo.Param(initialize=3.0, mutable=True)
    m.x, m.y = pyo.Var(initialize=2.0, bounds=(1, m.p)), pyo.Var(domain=pyo.NonNegativeReals)
    m.e = pyo.Expression(expr=m.x**2)
    m.c = pyo.Constraint([0, 1], rule=lambda m, i: m.e + m.y >= i)
    m.o = pyo.Objective(expr=m.x)
    return m


def test_values_are_kept_in_value(m):
    np.testing.assert_array_equal(internals.read_values([m.x, m.p, m.y]), [2, 3, np.nan])
    internals.write_values([m.x, m.p], np.array([1.5, 4.0]))
    assert (m.x.value, m.p.value, m.x.ub) == (1.5, 4, 4)


def test_bounds_are_kept_as_given_in_lb_ub_and_domain(m):
    assert internals.given_lower(m.x) == 1 and internals.given_upper(m.x) is m.p
    assert internals.given_lower(m.y) is None and internals.domain_of(m.y) is pyo.NonNegativeReals


EDITS = {
    "lower": lambda m: m.x.setlb(0.5),
    "upper": lambda m: m.x.setub(9),
    "fixed": lambda m: m.x.fix(),
    "domain": lambda m: setattr(m.x, "domain", pyo.PositiveReals),
    "constraint": lambda m: m.c[0].set_value(m.x >= 0),
    "active": lambda m: m.c[0].deactivate(),
    "expression": lambda m: m.e.set_value(m.x),
    "sense": lambda m: setattr(m.o, "sense", pyo.maximize),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_replaces_a_private_field_and_a_new_value_does_not(m, edit):
    before = internals.fingerprint(m)
    m.x.value, m.p.value = 1.5, 7
    assert all(map(is_, before, internals.fingerprint(m)))
    EDITS[edit](m)
    assert not all(map(is_, before, internals.fingerprint(m)))


def test_a_unit_is_a_pyomo_unit_made_from_pint():
    registry = pyo.units.pint_registry
    assert isinstance(pyo.units.m, internals.PyomoUnit)
    assert str(internals.PyomoUnit(registry.parse_units("kg"), registry)) == "kg"


def test_an_external_call_keeps_its_definition_in_fcn(m):
    m.root, m.own = pyo.ExternalFunction(library=None, function="cbrt"), pyo.ExternalFunction(abs, min, max)
    name, definition, (argument,) = internals.external_definition(m.root(m.x))
    assert (name, definition) == ("root", {"library": None, "function": "cbrt"}) and argument is m.x
    name, definition, (argument,) = internals.external_definition(m.own(m.x))
    assert definition == {"function": abs, "gradient": min, "hessian": max} and argument is m.x


def test_a_node_computes_in_apply_operation(m):
    assert internals.operate(m.x / m.y, [6.0, 3.0]) == 2


def test_results_are_loaded_through_smap(m):
    results, solution, symbols = SolverResults(), Solution(), SymbolMap()
    symbols.addSymbol(m.x, "v")
    solution.variable["v"] = {"Value": 2.5}
    results.solution.insert(solution)
    internals.set_symbol_map(results, symbols)
    m.solutions.load_from(results)
    assert m.x.value == 2.5


def test_the_solver_names_them_nowhere_else():
    private = re.compile(r"""(?<!self)[."]_(value|lb|ub|data|expr|domain|fixed|fcn|smap)\b|_PyomoUnit""")
    package = Path(bhmopt.__file__).parent
    files = [file for folder in ("compile", "solver") for file in (package / folder).rglob("*.py")]
    assert [file.name for file in files if private.search(file.read_text("utf-8"))] == ["pyomo_internals.py"]
