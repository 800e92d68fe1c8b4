import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.dae import ContinuousSet, DerivativeVar

import bhmopt as bo


def decay(**options):
    return bo.System(lambda a: {"a": -0.3 * a}, states={"a": (0, None)}, dt=0.5, continuous=True, **options)


def pyomo_decay():
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(bounds=(0, 1))
    m.a = pyo.Var(m.t)
    m.rate = DerivativeVar(m.a)
    m.balance = pyo.Constraint(m.t, rule=lambda m, t: m.rate[t] == -0.3 * m.a[t])
    return bo.System.from_pyomo(lambda: m, states={"a": "a"}, dt=0.5)


@pytest.mark.parametrize("make", [decay, lambda: decay(inputs=None), lambda: decay(inputs={}), pyomo_decay])
def test_a_system_needs_no_input(make):
    system = make()
    times = 0.5 * np.arange(6)
    for steps in (pd.DataFrame({"time": times}), pd.DataFrame(index=range(6))):
        run = system.simulate({"a": 2}, steps)
        assert run["a"].to_numpy() == pytest.approx(2 * np.exp(-0.3 * times), rel=1e-5)
    assert system.mismatch(run)[1]["a"].to_numpy() == pytest.approx(0, abs=1e-6)
    with pytest.raises(bo.ModelError, match="no input"):
        bo.ScenarioTreeMPC(system, horizon=3, stage_cost=lambda a: a**2)


def test_the_unit_of_time_is_read_as_written_or_refused():
    assert decay().unit_seconds is None
    assert decay(time_unit="Hours").time_unit == "h"
    assert [decay(time_unit=name).unit_seconds for name in ("sec", "min", "days")] == [1, 60, 86400]
    for name in ("m", "month", 60):
        with pytest.raises(bo.ModelError, match="time_unit must be one of"):
            decay(time_unit=name)
