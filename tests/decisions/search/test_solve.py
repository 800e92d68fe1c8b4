import gc
import logging
import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.contrib.solver.common.factory import SolverFactory as ModernSolverFactory
from scipy import optimize, special, stats

import bhmopt as bo
from benchmarks import sizes_problems
from models.ballistics import firing_model, least_miss_model, published_model, shot
from tests.decisions.integration.test_measures import CLOSED_FORMS, OTHERS, block_on, sampled
from tests.mixtures import mixture

HYBRID = published_model()


def members(predictor, m, noise=True):
    gaussians = predictor.gaussians(np.array([[m.v0.value, m.psi.value]]))
    return gaussians.mean.ravel(), np.sqrt(gaussians.covariance(noise)).ravel()


def share_below(predictor, m, limit):
    mean, std = members(predictor, m)
    return special.ndtr((limit - mean) / std).mean()


@pytest.mark.parametrize("starts", [1, None])
@pytest.mark.parametrize("level", [0.95, 0.999])
@pytest.mark.parametrize("form", ["quantile", "probability", "risk"])
def test_chance_constraints_hold_from_far_away(form, level, starts):
    draws = pd.DataFrame({"inv_g": stats.norm(0.02, 0.0002).ppf((np.arange(500) + 0.5) / 500)})
    narrow = bo.HybridModel(shot, draws=draws, noise_variance=1.0)
    m = firing_model(narrow)
    m.v0, m.psi = 100, 45
    m.psi.fix()
    prediction = narrow.predict({"v0": 100, "psi": 45})
    assert (prediction.mean.squeeze() - 120) / prediction.std.squeeze() > 20
    m.speed = pyo.Objective(expr=m.v0, sense=pyo.maximize)
    m.safe = pyo.Constraint(
        expr={
            "quantile": lambda: m.shot.quantile(lambda y: y, level=level) <= 120,
            "probability": lambda: m.shot.probability(lambda y: y <= 120) >= level,
            "risk": lambda: m.shot.probability(lambda y: y >= 120) <= 1 - level,
        }[form]()
    )
    bo.solve(m, starts=starts)
    assert 1 - share_below(narrow, m, 120) == pytest.approx(1 - level, rel=0.01)


def test_the_objective_is_that_of_the_whole_posterior():
    m = least_miss_model(HYBRID)
    solution = bo.solve(m)
    mean, std = members(HYBRID, m)
    by_draw = stats.foldnorm.mean(np.abs(mean - 100) / std, scale=std)
    assert solution.objective == pytest.approx(by_draw.mean(), rel=1e-9)
    assert pyo.value(m.miss) == pytest.approx(solution.objective, rel=1e-3)
    assert solution.monte_carlo_error == pytest.approx(stats.sem(by_draw), rel=0.01)
    assert solution.outside_data["input"].tolist() == ["psi"]
    assert solution.risks["scenarios"].item() < 30
    assert "Local optima" in repr(solution)
    assert [record.name for record in solution.attempts[:12]] == [f"start {i}" for i in range(1, 13)]


def test_cvar_is_minimised_as_brute_force_does():
    m = firing_model(HYBRID)
    m.psi.fix(20)
    m.worst = pyo.Objective(expr=m.shot.cvar(lambda y: abs(y - 100), level=0.9))
    solution, y = bo.solve(m), np.linspace(-100, 300, 4001)

    def cvar(v0):
        gaussians = HYBRID.gaussians(np.array([[v0, 20.0]]))
        mass = np.exp(-((y - gaussians.mean[:, 0]) ** 2) / (2 * gaussians.covariance(True).item())).sum(
            axis=0
        )
        return min(
            t + np.average(np.maximum(abs(y - 100) - t, 0), weights=mass) / 0.1 for t in np.arange(5, 40, 0.1)
        )

    best = optimize.minimize_scalar(cvar, bounds=(50, 70), options={"xatol": 0.01})
    assert solution.objective == pytest.approx(best.fun, rel=1e-3)
    assert m.v0.value == pytest.approx(best.x, abs=0.05)


@pytest.mark.parametrize(("predictor", "function"), [CLOSED_FORMS[i] for i in (3, 5, 8, 9, 12)] + OTHERS[:3])
def test_the_solver_finds_the_threshold_after_the_inputs_move(predictor, function):
    m = block_on(predictor)
    m.x = -1
    m.worst = pyo.Objective(expr=-m.u.cvar(function, level=0.9))
    m.moved = pyo.Constraint(expr=m.x == 0.4)
    samples = np.sort(sampled(predictor, function))
    assert -bo.solve(m, starts=1).objective == pytest.approx(samples[-40_000:].mean(), rel=0.02)


def test_draws_with_no_spread_of_their_own_give_no_staircase():
    draws = pd.DataFrame({"inv_g": stats.norm(0.02, 0.002).ppf((np.arange(2000) + 0.5) / 2000)})
    m = firing_model(bo.HybridModel(shot, draws=draws))
    m.psi.fix(45)
    m.speed = pyo.Objective(expr=-m.v0)
    m.safe = pyo.Constraint(expr=m.shot.probability(lambda y: y <= 120) >= 0.95)
    bo.solve(m, starts=1)
    assert stats.norm(0.02, 0.002).sf(120 / m.v0.value**2) == pytest.approx(0.05, rel=0.01)


def test_a_failure_names_a_staircase_or_a_variable_fixed_out_of_bounds():
    m = firing_model(bo.HybridModel(shot, draws=pd.DataFrame({"inv_g": [0.02, 0.021]})))
    m.psi.fix(45)
    m.speed = pyo.Objective(expr=-m.v0)
    m.v0.fix(30, skip_validation=True)
    with pytest.raises(bo.SolveError, match="'v0' is fixed at 30, outside"):
        bo.solve(m)
    m.v0.unfix()
    m.safe = pyo.Constraint(expr=m.shot.probability(lambda y: y <= 120) >= 0.9)
    with pytest.raises(bo.SolveError, match=r"'shot\.probability_1' moves in jumps"):
        bo.solve(m, starts=1, solver=pyo.SolverFactory("bhmopt_ipopt", options={"max_iter": 20}))


def test_an_infeasible_chance_constraint_is_named_and_nothing_changes():
    m = least_miss_model(HYBRID)
    m.v0 = 50
    m.tight = pyo.Constraint(expr=m.shot.probability(lambda y: pyo.inequality(99, y, 101)) >= 0.95)
    with pytest.raises(bo.SolveError, match=r"infeasible.*'tight' is 0\.0\d+, and must be at least 0\.95"):
        bo.solve(m, starts=2)
    assert (m.v0.value, m.psi.value) == (50, None)


@pytest.mark.parametrize("scale", [1e-7, 1e7])
def test_the_scale_of_the_objective_does_not_matter(scale):
    m = firing_model(HYBRID)
    m.miss = pyo.Objective(expr=scale * m.shot.expectation(lambda y: abs(y - 100)))
    solution = bo.solve(m)
    assert solution.decision.tolist() == pytest.approx([62.541, 14.317], abs=0.01)
    assert len(solution.local_optima) == 2


@pytest.mark.parametrize("unit", [1e-12, 1e-6, 1e9])
@pytest.mark.parametrize("chance", [True, False])
def test_the_units_of_a_decision_do_not_matter(unit, chance):
    def best(unit):
        m = pyo.ConcreteModel()
        m.x = pyo.Var(bounds=(-unit, 4 * unit))
        m.u = bo.UncertainBlock(mixture(), inputs={"x": m.x / unit})
        m.cost = pyo.Objective(expr=-m.x if chance else m.u.expectation(lambda y: abs(y - 2)))
        m.safe = pyo.Constraint(expr=m.u.probability(lambda y: y <= (4 if chance else 40)) >= 0.95)
        return bo.solve(m, starts=2).decision.item() / unit

    assert best(unit) == pytest.approx(best(1), rel=1e-4)


def test_a_tiny_decision_needs_no_upper_bound():
    m = pyo.ConcreteModel()
    m.v0 = pyo.Var(bounds=(0, None), initialize=5e-7)
    m.shot = bo.UncertainBlock(HYBRID, inputs={"v0": 1e8 * m.v0, "psi": 20})
    m.speed = pyo.Objective(expr=-m.v0)
    m.safe = pyo.Constraint(expr=m.shot.probability(lambda y: y <= 120) >= 0.95)
    bo.solve(m, starts=2)
    reach = HYBRID.predict({"v0": 1e8 * m.v0.value, "psi": 20}).quantile(0.95).squeeze()
    assert reach == pytest.approx(120, rel=1e-3)
    assert not list(m.component_objects(pyo.Suffix))


@pytest.mark.parametrize("level", [0.95, 0.9999])
def test_a_start_on_the_safe_side_does_not_leap_the_limit(level):
    draws = pd.DataFrame({"k": stats.norm(1, 0.05).ppf((np.arange(60) + 0.5) / 60)})
    square, m = bo.HybridModel(lambda x, k: k * x**2, draws=draws, noise_variance=0.03), pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(0, None), initialize=2)
    m.u = bo.UncertainBlock(square, inputs={"x": m.x})
    m.gain = pyo.Objective(expr=-m.x)
    m.safe = pyo.Constraint(expr=m.u.probability(lambda y: y <= 9) >= level)
    bo.solve(m, starts=1)
    assert 1 - square.predict({"x": m.x.value}).cdf({"y": 9}).squeeze() == pytest.approx(1 - level, rel=0.01)


def test_wide_bounds_do_not_merge_optima():
    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(0, 1e4), initialize=1)
    m.u = bo.UncertainBlock(mixture(), inputs={"x": m.x**2})
    m.cost = pyo.Objective(expr=(m.x - 1) ** 2 * (m.x - 9) ** 2 - 1e-2 * m.u.mean("y"))
    assert bo.solve(m).decision.item() == pytest.approx(9, abs=0.01)


def test_a_measure_of_a_block_that_is_left_out_is_refused():
    m = block_on(mixture())
    m.part = pyo.Block()
    m.part.gain = pyo.Objective(expr=-m.x)
    m.part.safe = pyo.Constraint(expr=m.u.quantile("y", level=0.95) <= 2)
    with pytest.raises(bo.ModelError, match=r"'u\.quantile_1' is in use.* outside 'part'"):
        bo.solve(m.part)
    m.u.deactivate()
    with pytest.raises(bo.ModelError, match="'u' is deactivated"):
        bo.solve(m)
    m.part.safe.deactivate()
    assert bo.solve(m, starts=1).objective == pytest.approx(-1)


def test_a_param_may_be_set_late_and_changed_between_solves():
    single = mixture(members=1)
    m = block_on(single)
    m.target = pyo.Param(mutable=True)
    m.miss = pyo.Objective(expr=m.u.cvar(lambda y: abs(y - m.target), level=0.9))
    for x in (0.7, -0.5):
        m.target = single.predict({"x": x}).mean.squeeze()
        assert bo.solve(m, starts=1).objective == pytest.approx(pyo.value(m.miss), rel=1e-5)
        assert m.x.value == pytest.approx(x, abs=1e-5)


def test_an_indexed_block_has_an_entry_for_each_member():
    predictor, m = mixture(members=50), pyo.ConcreteModel()
    m.time = pyo.Set(initialize=[0.0, 1.0, 2.0])
    m.x = pyo.Var(m.time, bounds=(-5, 5))
    m.u = bo.UncertainBlock(predictor, inputs=lambda t: {"x": m.x[t] / 2}, index=m.time)
    m.safe = pyo.Constraint([0.0, 1.0, 2.0], rule={t: m.u[t].quantile("y", level=0.9) <= t for t in m.time})
    m.gain = pyo.Objective(expr=sum(m.x.values()), sense=pyo.maximize)
    copy = pickle.loads(pickle.dumps(m)).clone()
    bo.solve(copy, starts=2)
    found = predictor.predict({"x": [x.value / 2 for x in copy.x.values()]}).quantile(0.9)["y"]
    assert found.tolist() == pytest.approx([0, 1, 2], abs=1e-3)
    assert copy.u.check()["ok"].all()
    assert m.x[0].value is None


@pytest.mark.parametrize("solver", ["bhmopt_ipopt", "modern", "executable"])
def test_any_solver_solves_every_kind_of_measure(solver, request):
    if solver == "modern":
        solver = ModernSolverFactory("bhmopt_ipopt")
    elif solver == "executable":
        solver = pyo.SolverFactory("ipopt", executable=request.getfixturevalue("ipopt_executable"))

    def build():
        m = firing_model(HYBRID)
        m.v0, m.psi = 60, 20
        smooth = m.shot.expectation(lambda y: pyo.exp(y / 100)) + 0.1 * m.shot.std("y")
        m.cost = pyo.Objective(expr=m.shot.cvar(lambda y: abs(y - 100), level=0.8) + smooth)
        m.short = pyo.Constraint(expr=m.shot.quantile("y", level=0.95) <= 112)
        m.long = pyo.Constraint(expr=m.shot.probability(lambda y: y**3 >= 60**3) >= 0.9)
        return m

    expected = bo.solve(build(), starts=1)
    assert bo.solve(build(), starts=1, solver=solver).objective == pytest.approx(expected.objective, rel=1e-5)


def test_check_and_refine_serve_a_users_own_loop():
    m, solver = least_miss_model(published_model(consistent_units=False)), pyo.SolverFactory("bhmopt_ipopt")
    m.v0, m.psi = 65, 13
    solver.solve(m)
    first = m.shot.check().iloc[0]
    assert first["in_model"] == pytest.approx(pyo.value(m.miss), rel=1e-6)
    assert first["error"] < 0.01
    m.shot.refine()
    assert pyo.value(m.miss) == pytest.approx(first["whole_posterior"], rel=1e-4)
    assert m.shot.check()["ok"].all()


def test_executors_give_the_same_result():
    from distributed import Client

    expected = bo.solve(least_miss_model(HYBRID), starts=4).local_optima
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        found = bo.solve(least_miss_model(HYBRID), starts=4, executor=pool)
    pd.testing.assert_frame_equal(found.local_optima, expected, check_exact=True)
    with Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        found = bo.solve(least_miss_model(HYBRID), starts=4, executor=client.get_executor())
    pd.testing.assert_frame_equal(found.local_optima, expected, check_exact=True)


def test_a_model_with_no_uncertain_block_is_just_solved():
    m = pyo.ConcreteModel()
    m.x = pyo.Var()
    m.cost = pyo.Objective(expr=(m.x - 2) ** 2 + 1)
    assert bo.solve(m).objective == pytest.approx(1)


def test_an_unknown_solver_is_named():
    with pytest.raises(bo.SolveError, match="'no_such_solver' is not available"):
        bo.solve(least_miss_model(HYBRID), solver="no_such_solver")


def test_rounding_in_a_large_gp_fails_no_start():
    X, Y, _, _ = sizes_problems.process_data(600, 3, 3, 1)
    assert bo.solve(sizes_problems.decision(bo.fit_gp(X, Y, seed=0))).failed_starts == 0


def test_threads_give_the_same_result_and_leave_the_process_alone():
    def process():
        logger = logging.getLogger("pyomo")
        return sys.stdout, gc.isenabled(), logger.propagate, [*logger.handlers, *logger.filters]

    before, expected = process(), bo.solve(least_miss_model(HYBRID), starts=4).local_optima
    with ThreadPoolExecutor(4) as pool:
        found = [bo.solve(least_miss_model(HYBRID), starts=4, executor=pool)]
        found += pool.map(lambda m: bo.solve(m, starts=4), [least_miss_model(HYBRID) for _ in range(3)])
    for solution in found:
        pd.testing.assert_frame_equal(solution.local_optima, expected, check_exact=True)
    assert process() == before


def test_a_time_limit_ends_the_search_early():
    m = least_miss_model(HYBRID)
    with pytest.raises(bo.SolveError, match="time_limit"):
        bo.solve(m, time_limit=0, solver=pyo.SolverFactory("bhmopt_ipopt", options={"max_iter": 0}))
    assert m.v0.value is None
    m = block_on(mixture())
    m.miss = pyo.Objective(expr=m.u.expectation(lambda y: abs(y)))
    assert bo.solve(m, time_limit=0, solver="bhmopt_ipopt").starts == 1
    assert bo.solve(m, time_limit=600).starts == 8
