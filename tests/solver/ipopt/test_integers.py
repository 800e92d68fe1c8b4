"""Integer variables, against enumeration."""

import itertools
import signal
import subprocess
import sys

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.gdp import Disjunction

import bhmopt as bo
from bhmopt.compile.errors import SolverOptionError, UnsupportedModelError


def plant(seed, unit=1.0):
    """Which of four units to build, and how many pumps, to meet a demand. Its relaxation is convex."""
    rng, m = np.random.default_rng(seed), pyo.ConcreteModel()
    fixed, running, size = rng.uniform(1, 4, (3, 4)).tolist()
    m.built, m.flow = pyo.Var(range(4), domain=pyo.Binary), pyo.Var(range(4), bounds=(0, None))
    m.pumps = pyo.Var(domain=pyo.Integers, bounds=(0.5, 3.5))
    m.demand = pyo.Param(initialize=rng.uniform(0.2, 0.7) * sum(size), mutable=True)
    m.capacity = pyo.Constraint(range(4), rule=lambda m, i: m.flow[i] <= size[i] * m.built[i])
    m.supply = pyo.Constraint(expr=sum(m.flow.values()) == m.demand)
    m.either = pyo.Constraint(expr=m.built[0] + m.built[1] == 1)
    cost = sum(fixed[i] * m.built[i] + running[i] * m.flow[i] ** 2 / 4 for i in range(4))
    m.profit = pyo.Objective(expr=-unit * (cost + m.pumps + m.demand / m.pumps), sense=pyo.maximize)
    m.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    return m


def enumerated(m):
    m, solver, found = m.clone(), pyo.SolverFactory("bhmopt_ipopt"), []
    for design in itertools.product(*[(0, 1)] * 4, (1, 2, 3)):
        for variable, value in zip([*m.built.values(), m.pumps], design, strict=True):
            variable.fix(value)
        if design[0] != design[1] and pyo.check_optimal_termination(solver.solve(m)):
            found.append((pyo.value(m.profit), design, m.dual[m.supply]))
    return max(found)


@pytest.mark.parametrize(("seed", "unit"), [(0, 1), (1, 1), (2, 1), (3, 1e-9), (4, 1e6)])
def test_the_design_and_its_prices_match_enumeration(solver, capfd, caplog, seed, unit):
    m = plant(seed, unit)
    assert pyo.check_optimal_termination(solver.solve(m))
    assert capfd.readouterr() == ("", "") and not caplog.text
    profit, design, price = enumerated(plant(seed))
    assert (*(v.value for v in m.built.values()), m.pumps.value) == design
    assert (pyo.value(m.profit) / unit, m.dual[m.supply] / unit) == pytest.approx((profit, price), rel=1e-4)


def test_a_re_solve_sees_new_values_and_domains(solver, m):
    m.p = 3.6
    for domains, right in (
        ((pyo.Integers, pyo.Reals), (2, 1.6)),
        ((pyo.Reals, pyo.Reals), (2.3, 1.3)),
        ((pyo.Reals, pyo.Binary), (2.6, 1)),
        ((pyo.Integers, pyo.Integers), (2, 1)),
    ):
        m.x.value = m.y.value = 0
        m.x.domain, m.y.domain = domains
        assert pyo.check_optimal_termination(solver.solve(m))
        assert (m.x.value, m.y.value) == pytest.approx(right, abs=1e-6)


def test_scaling_factors_leave_integers_whole(solver, m):
    m.p, m.x.value, m.x.domain = 3.6, 0, pyo.Integers
    m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    m.scaling_factor.update([(m.x, 0.3), (m.y, 7), (m.limit, 2)])
    solver.solve(m)
    assert (m.x.value, m.y.value) == (2, pytest.approx(1.6))


@pytest.mark.parametrize("big", [1e7, 1e10])
def test_a_large_big_m_gives_nothing_for_free(solver, big):
    m = pyo.ConcreteModel()
    m.on, m.flow = pyo.Var(domain=pyo.Binary), pyo.Var(bounds=(0, 1))
    m.switch = pyo.Constraint(expr=m.flow <= big * m.on)
    m.cost = pyo.Objective(expr=0.1 * m.on + m.flow**2 - m.flow)
    solver.solve(m)
    assert (m.on.value, m.flow.value) == (1, pytest.approx(0.5))


def test_equations_that_the_integers_leave_empty_do_not_count(solver, m):
    m.on = pyo.Var([0, 1], domain=pyo.Binary)
    m.one = pyo.Constraint(expr=m.on[0] + m.on[1] == 1)
    m.tied = pyo.Constraint(expr=m.on[0] * (m.x - 3 * m.y) == 0)
    assert pyo.check_optimal_termination(solver.solve(m))
    assert (m.on[1].value, m.x.value, m.y.value) == pytest.approx((1, 2, 1), abs=1e-6)


def test_a_disjunction_after_big_m(solver, m):
    m.x.bounds = m.y.bounds = 0, 5
    m.choice = Disjunction(expr=[[m.x <= 0.5], [m.y <= 0.5]])
    pyo.TransformationFactory("gdp.bigm").apply_to(m)
    solver.solve(m)
    assert (m.x.value, m.y.value) == pytest.approx((2.5, 0.5), abs=1e-6)


def test_failures_are_told_apart(solver):
    m, conditions = pyo.ConcreteModel(), pyo.TerminationCondition
    m.n = pyo.Var(domain=pyo.Integers, initialize=2)
    m.cost = pyo.Objective(expr=m.n)
    assert solver.solve(m, load_solutions=False).solver.termination_condition == conditions.unbounded
    m.odd = pyo.Constraint(expr=2 * m.n == 3)
    details = solver.solve(m).solver
    assert details.termination_condition == conditions.infeasible and "odd" in details.message
    assert m.n.value in (1, 2)
    m.odd.deactivate()
    m.n.bounds = 1.2, 1.8
    details = solver.solve(m).solver
    assert details.termination_condition == conditions.infeasible and "n" in details.message.split()[-1]
    m.n.bounds = 0, 5
    m.x = pyo.Var()
    m.cost.set_value((m.n - 0.4) ** 2 + 1e-3 / m.n + (m.x - m.n) ** 2)
    assert pyo.check_optimal_termination(solver.solve(m)) and m.n.value == 1
    m.cost.set_value(m.n + pyo.log(-1 - m.x**2))
    details = solver.solve(m).solver
    assert details.termination_condition == conditions.error
    assert "Bound them to where the model is finite" in details.message


def test_other_discrete_sets_and_unknown_options_are_refused(solver, m):
    m.x.value, m.x.domain = 1, pyo.Integers
    for name, value in (("bonmin.algorithm", "B-OA"), ("mip_gap", -1), ("node_limit", "few")):
        with pytest.raises(SolverOptionError, match=name):
            solver.solve(m, options={name: value})
    m.sizes, m.halves = pyo.Set(initialize=[1, 2, 5]), pyo.Set(initialize=[0.5, 1.5, 2.5])
    for domain in (m.sizes, m.halves):
        m.x.domain = domain
        with pytest.raises(UnsupportedModelError, match="'x' is discrete"):
            solver.solve(m)


@pytest.mark.parametrize(("seed", "power"), [*enumerate([0.6, 0.5, 0.8, 0.6, 0.4, 0.3])])
def test_fixed_charges_with_economies_of_scale(solver, seed, power):
    rng, units = np.random.default_rng(100 + seed), range(4)
    fixed, price, most = rng.uniform([[1], [1], [5]], [[20], [8], [15]], (3, 4))
    demand = rng.uniform(0.3, 0.7) * most.sum()
    m = pyo.ConcreteModel()
    m.on = pyo.Var(units, domain=pyo.Binary)
    m.duty = pyo.Var(units, bounds=(0, None))
    m.approach = pyo.Var(bounds=(0.1, 1))  # where a duty is 0, its cost has no slope in this either
    m.link = pyo.Constraint(units, rule=lambda m, i: m.duty[i] <= most[i] * m.on[i])
    m.demand = pyo.Constraint(expr=sum(m.duty.values()) >= demand)
    costs = (fixed[i] * m.on[i] + price[i] * (m.duty[i] / m.approach) ** power for i in units)
    m.cost = pyo.Objective(expr=sum(costs))
    m.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    # A concave cost is least at a vertex, where all units but one are full or off.
    vertices = []
    for full, last in itertools.product(itertools.product((0, 1), repeat=4), units):
        if not full[last] and 0 < (rest := demand - most @ full) <= most[last]:
            cost = (fixed + price * most**power) @ full + fixed[last] + price[last] * rest**power
            vertices.append((cost, power * price[last] * rest ** (power - 1)))
    results = solver.solve(m)
    assert pyo.check_optimal_termination(results) and "local optimum" in results.solver.message
    assert (pyo.value(m.cost), m.dual[m.demand]) == pytest.approx(min(vertices), rel=1e-5)


@pytest.mark.parametrize("convex", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_random_quadratics_in_whole_numbers(seed, convex):
    rng = np.random.default_rng(seed)
    root, slopes, row = rng.normal(size=(3, 3)), rng.normal(0, 4, 3), rng.integers(-3, 4, 3)
    curvature = root @ root.T if convex else root
    m = pyo.ConcreteModel()
    m.n = pyo.Var(range(3), domain=pyo.Integers, bounds=(-2, 3))
    n = np.array(list(m.n.values()), dtype=object)
    m.limit = pyo.Constraint(expr=row @ n + n[0] ** 2 <= 2.5)
    m.cost = pyo.Objective(expr=n @ curvature @ n + slopes @ n)
    results = pyo.SolverFactory("bhmopt_ipopt").solve(m)
    designs = map(np.array, itertools.product(range(-2, 4), repeat=3))
    best = min(n @ curvature @ n + slopes @ n for n in designs if row @ n + n[0] ** 2 <= 2.5)
    assert pyo.check_optimal_termination(results) and pyo.value(m.cost) == pytest.approx(best)
    assert not (convex and "local optimum" in results.solver.message)


def test_a_node_that_starts_outside_the_domain_is_solved_from_elsewhere(solver):
    m = pyo.ConcreteModel()
    m.trains = pyo.Var(domain=pyo.Integers, bounds=(0, 3))
    m.flow = pyo.Var(bounds=(0, 30), initialize=1)
    m.cost = pyo.Objective(expr=8 * (m.trains - 1.9) ** 2 + m.flow - pyo.sqrt(m.flow - 5 * m.trains - 2))
    assert pyo.check_optimal_termination(solver.solve(m))
    assert (m.trains.value, m.flow.value) == pytest.approx((2, 12.25))


def test_a_size_can_end_at_zero_without_a_switch(solver):
    m = pyo.ConcreteModel()
    m.lines = pyo.Var(domain=pyo.Integers, bounds=(1, 4))
    m.spare = pyo.Var(bounds=(0, 5), initialize=1)
    m.speed = pyo.Var()
    m.cost = pyo.Objective(expr=(m.lines - 2.3) ** 2 + 2 * m.spare**0.4 + (m.speed - m.lines) ** 2)
    assert pyo.check_optimal_termination(solver.solve(m))
    assert (m.lines.value, m.spare.value, m.speed.value) == pytest.approx((2, 0, 2))


def test_a_relaxation_that_runs_off_is_unbounded_only_if_a_design_follows(solver):
    m = pyo.ConcreteModel()
    m.n = pyo.Var(domain=pyo.NonNegativeIntegers)
    m.on = pyo.Var(domain=pyo.Binary)
    m.enough = pyo.Constraint(expr=m.n**2 >= 2)
    m.gain = pyo.Objective(expr=3 * m.n - m.on, sense=pyo.maximize)
    assert solver.solve(m, load_solutions=False).solver.termination_condition == "unbounded"
    m.half = pyo.Constraint(expr=2 * m.on == 1)
    assert solver.solve(m, load_solutions=False).solver.termination_condition == "infeasible"


def test_a_tiny_fraction_of_a_switch_is_branched_on(solver):
    m = pyo.ConcreteModel()
    m.batches = pyo.Var(domain=pyo.NonNegativeIntegers)
    m.on = pyo.Var(domain=pyo.Binary)
    m.room = pyo.Constraint(expr=m.batches * m.on <= 9.5)
    m.gain = pyo.Objective(expr=m.batches * m.on - 3 * m.on, sense=pyo.maximize)
    assert pyo.check_optimal_termination(solver.solve(m, options={"node_limit": 500}))
    assert (m.batches.value, m.on.value) == (9, 1)


def test_a_constraint_with_no_interior_is_not_infeasible(solver):
    m = pyo.ConcreteModel()
    m.shifts = pyo.Var(domain=pyo.Integers, bounds=(0, 4))
    m.staff = pyo.Var(range(2), bounds=(0, 9))
    m.enough = pyo.Constraint(
        range(2), rule=lambda m, i: bo.maximum(bo.maximum(m.staff[i], m.shifts), 2) <= m.staff[i]
    )
    m.cost = pyo.Objective(expr=sum(m.staff.values()) - 1.5 * m.shifts)
    assert pyo.check_optimal_termination(solver.solve(m))
    assert (m.shifts.value, pyo.value(m.cost)) == pytest.approx((2, 1), abs=1e-6)


def test_local_infeasibility_is_no_verdict_on_a_model_that_is_not_convex(solver):
    m = pyo.ConcreteModel()
    m.on = pyo.Var(domain=pyo.Binary)
    m.x = pyo.Var(bounds=(-4, 4), initialize=-2)
    m.height = pyo.Param(initialize=1.5, mutable=True)
    # Of the two peaks, only that at x = 2 is high enough.
    peaks = pyo.exp(-((m.x + 2) ** 2)) + 2 * pyo.exp(-((m.x - 2) ** 2))
    m.high = pyo.Constraint(expr=peaks >= m.height + m.on)
    m.cost = pyo.Objective(expr=m.x - m.on)
    assert pyo.check_optimal_termination(solver.solve(m))
    assert (m.on.value, m.x.value) == pytest.approx((0, 2 - np.log(4 / 3) ** 0.5), abs=1e-4)
    m.height = 3
    details = solver.solve(m).solver
    assert details.termination_condition == "unknown" and "one may exist" in details.message


def test_a_gap_ends_the_search_early_and_within_it():
    exec(HARD, names := {})
    m = names["m"]
    m.miss.set_value(m.miss.expr + 1)
    results = pyo.SolverFactory("bhmopt_ipopt").solve(m, options={"mip_gap": 0.01, "node_limit": 2000})
    assert pyo.check_optimal_termination(results) and pyo.value(m.miss) <= 1 / 0.99


HARD = """
import numpy as np, pyomo.environ as pyo, bhmopt
m, weights = pyo.ConcreteModel(), np.random.default_rng(0).uniform(1, 2, 40).tolist()
m.taken = pyo.Var(range(40), domain=pyo.Binary)
m.miss = pyo.Objective(expr=(sum(w * m.taken[i] for i, w in enumerate(weights)) - 20.123) ** 2)
"""


@pytest.mark.parametrize(
    ("settings", "condition"),
    [
        ({"timelimit": 0.2}, "maxTimeLimit"),
        ({"options": {"max_cpu_time": 0.1}}, "maxTimeLimit"),
        ({"options": {"node_limit": 5}}, "maxIterations"),
        ({"options": {"bonmin.node_limit": 5}}, "maxIterations"),
    ],
)
def test_a_search_that_is_cut_short_is_not_optimal(settings, condition):
    exec(HARD, names := {})
    results = pyo.SolverFactory("bhmopt_ipopt").solve(names["m"], **settings)
    assert str(results.solver.termination_condition) == condition
    assert {variable.value for variable in names["m"].taken.values()} <= {0, 1}


@pytest.mark.study
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_ctrl_c_stops_the_search_each_time_and_later_ones_still_work():
    script = f"""{HARD}
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
solver = pyo.SolverFactory("bhmopt_ipopt")
solver.solve(m, options={{"node_limit": 0}}, load_solutions=False)
for _ in range(2):
    try:
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        solver.solve(m, timelimit=20)
    except KeyboardInterrupt:
        print("stopped")
m.miss.set_value((m.taken[0] - 0.7) ** 2)
print(solver.solve(m).solver.termination_condition)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout.split() == ["stopped", "stopped", "optimal"]
    # CasADi itself reports an interrupt that arrives inside Ipopt, as in any solve.
    assert all("KeyboardInterruptException" in line for line in run.stderr.splitlines())


def test_a_cost_that_falls_for_ever_ends_the_search_with_no_claim_to_be_best(solver):
    m = pyo.ConcreteModel()
    m.stages = pyo.Var(domain=pyo.PositiveIntegers)
    m.loss = pyo.Objective(expr=3 / (1 + m.stages))
    results = solver.solve(m, options={"node_limit": 1000})
    assert pyo.value(m.loss) < 1e-3
    assert "a better design may exist" in results.solver.message


def test_the_flat_tail_of_a_narrow_window_does_not_pass_for_convex(solver):
    m = pyo.ConcreteModel()
    m.teeth = pyo.Var(domain=pyo.Integers, bounds=(10, 120))
    m.tuned = pyo.Constraint(expr=pyo.exp(-3 * (m.teeth - 83) ** 2) >= 0.4)
    m.cost = pyo.Objective(expr=m.teeth)
    assert pyo.check_optimal_termination(solver.solve(m))
    assert m.teeth.value == 83
