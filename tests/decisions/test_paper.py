"""The ballistics results of Wang, Eugene and Dowling, in both formulations."""

import pyomo.environ as pyo
import pytest

import bhmopt as bo
from models.ballistics import firing_model, least_miss_model, published_model


def solved_from(m, v0, psi, **options):
    m.v0, m.psi = v0, psi
    solution = bo.solve(m, starts=1, **options)
    return [*solution.decision, solution.objective]


def test_the_closed_form_finds_both_optima():
    optima = bo.solve(least_miss_model(published_model())).local_optima
    assert optima.iloc[0, :3].tolist() == pytest.approx([62.541, 14.317, 7.920], abs=2e-3)
    assert optima.iloc[1, :3].tolist() == pytest.approx([69.84, 73.46, 8.808], abs=1e-2)


@pytest.mark.parametrize(
    ("consistent_units", "expected"),
    [
        (True, [62.531, 14.325, 7.923]),
        pytest.param(True, [69.84, 73.46, 8.808], marks=pytest.mark.study),
        pytest.param(False, [65.313, 12.621, 4.486], marks=pytest.mark.study),
        pytest.param(False, [61.75, 71.07, 5.765], marks=pytest.mark.study),
    ],
)
def test_the_extensive_form_has_the_papers_size_and_the_reference_optima(consistent_units, expected):
    m = least_miss_model(published_model(consistent_units=consistent_units), formulation="extensive")
    constraints = list(m.component_data_objects(pyo.Constraint))
    assert m.nvariables() == 82_014
    assert len(constraints) == 62_012
    assert all(constraint.equality for constraint in constraints)
    found = solved_from(m, round(expected[0]), round(expected[1]))
    assert found[:2] == pytest.approx(expected[:2], abs=0.01)
    assert found[2] == pytest.approx(expected[2], abs=1e-3)


def test_the_printed_values_taken_as_metres_give_the_reference_optima():
    optima = bo.solve(least_miss_model(published_model(consistent_units=False))).local_optima
    assert optima.iloc[0, :3].tolist() == pytest.approx([65.313, 12.621, 4.486], abs=0.01)
    assert optima.iloc[1, :3].tolist() == pytest.approx([61.75, 71.07, 5.765], abs=0.01)


def test_the_stock_executable_solves_the_extensive_form(ipopt_executable):
    solver, hybrid = pyo.SolverFactory("ipopt", executable=ipopt_executable), published_model(50)
    found = solved_from(least_miss_model(hybrid, formulation="extensive"), 60, 15, solver=solver)
    assert found == pytest.approx(solved_from(least_miss_model(hybrid), 60, 15), rel=0.01)


def test_the_user_chooses_how_glass_box_and_discrepancy_combine():
    hybrid = published_model(20)
    m = firing_model(
        hybrid, formulation="extensive", nodes=3, combine=lambda eta, delta: eta * (1 + delta / 100)
    )
    m.v0.fix(60), m.psi.fix(30)
    m.range = pyo.Objective(expr=m.shot.mean("y"))
    delta = hybrid.shared_discrepancy.predict({"v0": 60, "psi": 30}).mean.squeeze()
    expected = 3600 * 3**0.5 / 2 * hybrid.draws["inv_g"].mean() * (1 + delta / 100)
    assert bo.solve(m).objective == pytest.approx(expected)
    assert pyo.value(m.range) == pytest.approx(expected)


def test_slacks_that_nothing_pushes_down_are_an_error():
    m = firing_model(published_model(5), formulation="extensive", nodes=3)
    m.miss = pyo.Constraint(expr=m.shot.expectation(lambda y: abs(y - 100)) == 500)
    with pytest.raises(bo.SolveError, match="push down"):
        bo.solve(m, starts=1)
