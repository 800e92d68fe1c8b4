"""External functions, compiled and in Python, against the same formulas in Pyomo's own functions."""

import gc
import math
import pickle
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.dae import ContinuousSet, DerivativeVar

import bhmopt as bo
from bhmopt.compile.derivatives.expressions import compile_expressions
from bhmopt.compile.errors import UnsupportedModelError
from bhmopt.compile.functions.native import native_call
from bhmopt.solver.ipopt.problem import CompiledProblem


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path, source = tmp_path_factory.mktemp("library") / "functions.so", Path(__file__).with_name("library.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source, "-lm"], check=True)
    return str(path)


def rate(order, k, c):
    return k * c ** (2 if order == "second" else 3)


def gradient(arguments, fixed):
    order, k, c = arguments
    n = 2 if order == "second" else 3
    return [None, c**n, n * k * c ** (n - 1)]


def hessian(arguments, fixed):
    order, k, c = arguments
    n = 2 if order == "second" else 3
    return [None, None, 0, None, n * c ** (n - 1), n * (n - 1) * k * c ** (n - 2)]


def all_three(arguments, order, fixed):
    return rate(*arguments), gradient(arguments, fixed), hessian(arguments, fixed)


PYTHON = {
    "exact": {"function": rate, "gradient": gradient, "hessian": hessian},
    "fgh": {"fgh": all_three},
    "no Hessian": {"function": rate, "gradient": gradient},
    "values only": {"function": rate},
}


@pytest.fixture(params=["compiled", *PYTHON])
def definition(request):
    return PYTHON.get(request.param) or {"library": request.getfixturevalue("library"), "function": "rate"}


def reactors(definition=None):
    m = pyo.ConcreteModel()
    m.rate = pyo.ExternalFunction(**definition) if definition else None
    r = m.rate or rate
    m.k, m.c = pyo.Var(bounds=(0.1, 5), initialize=1), pyo.Var(range(4), bounds=(0, 2), initialize=0.7)
    m.feed, m.off = pyo.Param(initialize=1, mutable=True), pyo.Param(initialize=0, mutable=True)
    m.balance = pyo.Constraint(
        range(4), rule=lambda m, i: (m.c[i - 1] if i else m.feed) - m.c[i] == r("second", m.k, m.c[i])
    )
    m.cost = pyo.Objective(expr=r("third", 20, r("second", m.feed, m.c[3] + 0.5)) + r("third", m.k, m.k) / 9)
    m.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    return m


def test_first_and_second_derivatives(definition):
    ours, plain = (CompiledProblem(reactors(each)) for each in (definition, None))
    x, p = np.linspace(0.4, 1.3, 5), plain.parameter_values()
    for name, extra in (("gradient", ()), ("jacobian", ()), ("hessian", (0.7, [1, -2, 3, 0.5]))):
        found, right = (
            getattr(each.functions, name).call([x, p, *extra])[-1].full() for each in (ours, plain)
        )
        exact = name != "hessian" or len(definition) != 1 or "fgh" in definition
        np.testing.assert_allclose(found, right, rtol=1e-7 if exact else 1e-3, atol=1e-7 if exact else 1e-2)


def test_solutions_and_duals_also_on_a_re_solve(solver, definition):
    m, plain = reactors(definition), reactors()
    for feed in (1, 1.5):
        for each in (m, plain):
            each.feed = feed
            assert pyo.check_optimal_termination(solver.solve(each))
        gc.collect()
        found, right = ([each.k.value, each.dual[each.balance[1]]] for each in (m, plain))
        assert found == pytest.approx(right, rel=1e-5)


@pytest.mark.skipif(not shutil.which("ipopt"), reason="needs the ipopt executable")
def test_the_library_is_one_that_the_executable_takes(solver, library):
    ours, theirs = (reactors({"library": library, "function": "rate"}) for _ in range(2))
    solver.solve(ours)
    pyo.SolverFactory("ipopt").solve(theirs)
    assert ours.k.value == pytest.approx(theirs.k.value, rel=1e-6)


@pytest.mark.parametrize("kind", ["compiled", "Python"])
def test_a_step_outside_the_domain_is_shortened(solver, request, kind):
    m = pyo.ConcreteModel()
    if kind == "compiled":
        m.log = pyo.ExternalFunction(library=request.getfixturevalue("library"), function="logarithm")
    else:
        m.log = pyo.ExternalFunction(math.log)
    m.x = pyo.Var(initialize=5)
    m.cost = pyo.Objective(expr=m.x - m.log(m.x))
    assert pyo.check_optimal_termination(solver.solve(m)) and m.x.value == pytest.approx(1)
    m.x.value = -1
    assert "Not finite: cost" in solver.solve(m).solver.message


def test_an_infeasible_model_and_a_zero_parameter_take_the_usual_retries(solver, definition):
    m = reactors(definition)
    m.impossible = pyo.Constraint(expr=m.c[3] + m.off * m.rate("third", m.k, pyo.log(m.k)) >= 1.5)
    results = solver.solve(m, writer_config={"linear_presolve": True}, load_solutions=False)
    assert results.solver.termination_condition == pyo.TerminationCondition.infeasible


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_what_a_python_function_raises_reaches_the_caller(solver, m, capfd, error):
    def faulty(x):
        if x > 1 and broken:
            raise error("mine")
        return x

    broken, m.f = True, pyo.ExternalFunction(faulty)
    m.total.set_value(m.f(m.x) + m.y)
    with pytest.raises(error, match="mine"):
        solver.solve(m)
    broken = False
    solver.solve(m)
    assert m.x.value == pytest.approx(2) and capfd.readouterr() == ("", "")


def test_whole_numbers_and_objects_reach_a_python_function_as_they_are(m):
    m.pick = pyo.ExternalFunction(lambda table, i, x: table[i] * x)
    m.seven = pyo.ExternalFunction(lambda: 7.0)
    compiled = compile_expressions([m.pick([2, 5], 1, m.x), m.pick([3, 4], 1, m.x) + m.seven()], [m.x])
    gc.collect()
    assert compiled([2.0]).tolist() == [10, 15]


def test_a_missing_library_or_function_is_named(solver, m, library):
    for given, function in (("/no/such.so", "rate"), (None, "rate"), (library, "absent")):
        m.del_component("f")
        m.f = pyo.ExternalFunction(library=given, function=function)
        m.total.set_value(m.f(m.x))
        with pytest.raises(UnsupportedModelError, match=f"'f' needs '{function}' from the library"):
            solver.solve(m)


def tank(definition):
    def build():
        m = pyo.ConcreteModel()
        m.rate = pyo.ExternalFunction(**definition) if definition else None
        m.t, m.k = pyo.Var(initialize=1, bounds=(0.1, 9)), pyo.Var(initialize=1, bounds=(0, None))
        m.c = pyo.Var(initialize=0.5, bounds=(0, 1))
        m.balance = pyo.Constraint(expr=1 - m.c == m.t * (m.rate or rate)("second", m.k, m.c))
        return m

    return bo.EquationModel(build, inputs={"t": "t"}, parameters={"k": "k"}, outputs={"c": "c"})


DRAWS = pd.DataFrame({"k": np.random.default_rng(0).normal(2, 0.1, 100)})


def design(glass_box):
    m = pyo.ConcreteModel()
    m.t = pyo.Var(bounds=(0.5, 8))
    m.tank = bo.UncertainBlock(bo.HybridModel(glass_box, draws=DRAWS, noise_variance=1e-4), inputs={"t": m.t})
    m.cost = pyo.Objective(expr=m.t / 20 + m.tank.expectation(lambda c: c))
    return bo.solve(m, starts=1).objective


@pytest.mark.parametrize("definition", ["compiled", "no Hessian"], indirect=True)
def test_in_an_equation_model(definition, tmp_path):
    box, plain, x = tank(definition), tank(None), np.array([[0.5], [2.0], [7.0]])
    for found, right in zip(*(each.sensitivities(x, DRAWS.to_numpy()) for each in (box, plain)), strict=True):
        np.testing.assert_allclose(found, right, rtol=1e-7)
    assert design(pickle.loads(pickle.dumps(box))) == pytest.approx(design(plain), rel=1e-6)

    hybrid, path = bo.HybridModel(box, draws=DRAWS, noise_variance=1e-4), tmp_path / "model"
    hybrid.save(path)
    assert b"functions.so" not in zipfile.ZipFile(path).read("predictor.json")
    with pytest.raises(bo.ModelError, match="glass_box="):
        bo.load(path)
    assert bo.load(path, glass_box=box).predict({"t": [2]}).mean.equals(hybrid.predict({"t": [2]}).mean)


def test_a_system_takes_a_cubic_root_and_refuses_other_functions_by_name():
    def level(square_root):
        m = pyo.ConcreteModel()
        m.t = ContinuousSet(bounds=(0, 1))
        m.h, m.q = pyo.Var(m.t, initialize=3), pyo.Var(m.t)
        m.dh = DerivativeVar(m.h)
        m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.dh[t] == m.q[t] - square_root(m.h[t]))
        system = bo.System.from_pyomo(lambda: m, states={"h": "h"}, inputs={"q": "q"}, dt=0.5)
        return system.simulate({"h": 3}, pd.DataFrame({"q": [0.5] * 3})).h.iloc[-1]

    assert level(lambda h: native_call("cubic_root_h", 0, -h, 0)) == pytest.approx(level(pyo.sqrt))
    with pytest.raises(bo.ModelError, match="external function 'valve'"):
        level(pyo.ExternalFunction(math.sqrt, name="valve"))


def test_in_a_function(tmp_path):
    outside = pyo.ExternalFunction(rate, gradient, name="kinetics")
    ours, plain = (lambda t, k, r=r: {"c": 1 / (1 + r("second", k, t))} for r in (outside, rate))
    assert design(ours) == pytest.approx(design(plain), rel=1e-6)
    hybrid, same = (bo.HybridModel(each, draws=DRAWS, noise_variance=1e-4) for each in (ours, plain))
    found, right = (
        each.glass_box.sensitivities(np.ones((2, 1)), DRAWS.to_numpy())[1] for each in (hybrid, same)
    )
    np.testing.assert_allclose(found, right)
    with pytest.raises(bo.ModelError, match="'kinetics' is code"):
        hybrid.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("function", "right"), [("second_root", 0.25), ("fourth_root", 0.0625)])
def test_a_compiled_function_gets_its_own_data_and_the_services_of_ampl(solver, library, function, right):
    m = pyo.ConcreteModel()
    m.root = pyo.ExternalFunction(library=library, function=function)
    m.x = pyo.Var(initialize=30)  # the first step leaves the domain, and the function writes a message
    m.half = pyo.Constraint(expr=m.root(m.x) == 0.5)
    assert pyo.check_optimal_termination(solver.solve(m)) and m.x.value == pytest.approx(right)


def least_of(function):
    m = pyo.ConcreteModel()
    m.duty = pyo.ExternalFunction(function)
    m.t = pyo.Var(bounds=(0, 9), initialize=7)
    m.y = pyo.Var()
    m.tie = pyo.Constraint(expr=m.y == m.duty(m.t))
    m.cost = pyo.Objective(expr=m.y)
    return pyo.SolverFactory("bhmopt_ipopt").solve(m, options={"max_iter": 100}), m.t.value


@pytest.mark.parametrize("unit", [1e-3, 1, 1e4])
@pytest.mark.parametrize("digits", [2, 3, 4, 5])
def test_a_step_of_a_rounded_function_is_no_optimum(digits, unit):
    results, _ = least_of(lambda t: float(f"{unit * (1 + (t - 3) ** 2):.{digits}g}"))
    assert not pyo.check_optimal_termination(results)
    assert "'duty' changes in steps" in results.solver.message


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        (lambda t: round((t - 3) ** 2, 11), 2.999, 3.001),
        (lambda t: 5 + max(abs(t - 3) - 1, 0) ** 2, 1.999, 4.001),
        (lambda t: 5 + max(4 - t, 0), 4, 9),
    ],
    ids=["many digits", "dead band", "hinge"],
)
def test_a_function_that_is_flat_without_jumps_has_its_optimum(function, low, high):
    results, t = least_of(function)
    assert pyo.check_optimal_termination(results) and low <= t <= high


@pytest.mark.parametrize("size", [1, 400], ids=["by numbers", "by vectors"])
def test_a_cube_root_can_start_at_zero(solver, size):
    m = pyo.ConcreteModel()
    m.cbrt = pyo.ExternalFunction(library=None, function="cbrt")
    m.x = pyo.Var(range(size), initialize=0)
    m.cost = pyo.Objective(expr=sum((m.cbrt(x) + 3) ** 2 for x in m.x.values()))
    assert pyo.check_optimal_termination(solver.solve(m)) and m.x[0].value == pytest.approx(-27, rel=1e-4)
