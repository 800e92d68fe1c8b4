"""parmest's own examples, and experiments as users write them, against parmest and against closed forms."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.contrib.parmest import parmest
from pyomo.contrib.parmest.examples.reaction_kinetics import simple_reaction_parmest_example as kinetics
from pyomo.contrib.parmest.examples.reactor_design.multisensor_data_example import (
    MultisensorReactorDesignExperiment,
)
from pyomo.contrib.parmest.examples.reactor_design.reactor_design import ReactorDesignExperiment
from pyomo.contrib.parmest.examples.rooney_biegler.rooney_biegler import RooneyBieglerExperiment
from pyomo.contrib.parmest.examples.semibatch.semibatch import SemiBatchExperiment, generate_model
from pyomo.dae import ContinuousSet, DerivativeVar

import bhmopt as bo

from_parmest = bo.EquationModel.from_parmest


def rooney_biegler():
    rows = pd.DataFrame({"hour": [1, 2, 3, 4, 5, 7], "y": [8.3, 10.3, 19.0, 16.0, 15.6, 19.8]})
    return [RooneyBieglerExperiment(row) for _, row in rows.iterrows()]


def reactor_data():
    sv, caf, (k1, k2, k3) = np.linspace(1, 2, 6), np.tile([9000.0, 11000], 3), (5 / 6, 5 / 3, 1 / 6000)
    ca = (np.sqrt((sv + k1) ** 2 + 8 * k3 * sv * caf) - sv - k1) / (4 * k3)
    cb = k1 * ca / (sv + k2)
    exact = pd.DataFrame({"ca": ca, "cb": cb, "cc": k2 * cb / sv, "cd": k3 * ca**2 / sv})
    return (exact + np.random.default_rng(0).normal(0, 50, exact.shape)).assign(sv=sv, caf=caf)


def reactor_design():
    return [ReactorDesignExperiment(reactor_data(), row) for row in range(6)]


def reaction_kinetics():
    x1, x2 = np.array([0.1, 0.4, 0.05, 0.2, 0.02, 0.06]), np.repeat([100.0, 200, 300], 2)
    y = np.exp(-800 * x1 * np.exp(-950 / x2)) + np.random.default_rng(0).normal(0, 0.02, 6)
    rows = pd.DataFrame({"x1": x1, "x2": x2, "y": y}).to_dict("records")
    return [kinetics.SimpleReactionExperimentK2Variable(row) for row in rows]


def semibatch():
    """Three runs of the example's model, at its true constants, with noise."""
    rng, times, experiments = np.random.default_rng(0), np.arange(0.0, 21601, 2160), []
    for Fa1, Fa2, Tc1, Tc2 in [(1e-3, 0.0, 300, 310), (3e-3, 1e-3, 320, 300), (0.0, 2e-3, 310, 330)]:
        data = {
            "experiment": 1,
            "Ca0": 1.0,
            "Cb0": 0,
            "Cc0": 0,
            "Fa1": Fa1,
            "Fa2": Fa2,
            "Tc1": Tc1,
            "Tc2": Tc2,
        }
        blank = {f"{name}_meas": dict.fromkeys(map(str, times), 0.0) for name in ("Ca", "Cb", "Cc", "Tr")}
        m = generate_model(data | blank)
        for name, value in {"k1": 15.01, "k2": 85.01, "E1": 30000, "E2": 40000}.items():
            m.component(name).fix(value)
        m.Total_Cost_Objective.deactivate()
        pyo.assert_optimal_termination(pyo.SolverFactory("bhmopt_ipopt").solve(m))
        for name in ("Ca", "Cb", "Cc", "Tr"):
            data[f"{name}_meas"] = {str(t): m.component(name)[t].value + rng.normal(0, 0.02) for t in times}
        experiments.append(SemiBatchExperiment(data))
    return experiments


@pytest.mark.parametrize(
    ("make", "inputs", "outputs", "priors"),
    [
        (rooney_biegler, ["hour"], ["y"], {"asymptote": (5, 50), "rate_constant": (0.05, 3)}),
        (
            reactor_design,
            ["caf", "sv"],
            ["ca", "cb", "cc", "cd"],
            {"k1": (0.1, 3), "k2": (0.1, 5), "k3": (1e-5, 1e-3)},
        ),
        (reaction_kinetics, ["x1", "x2"], ["y"], {"k[1]": (100, 3000), "k[2]": (500, 2000)}),
        pytest.param(
            semibatch,
            ["Tc[0.0]", "Tc[10800.0]", "Fa[0.0]", "Fa[10800.0]", "time"],
            ["Ca", "Cb", "Cc", "Tr"],
            {"k1": (2, 100), "k2": (2, 150), "E1": (25000, 40000), "E2": (35000, 50000)},
            marks=pytest.mark.study,
        ),
    ],
)
def test_the_best_fit_is_parmests(make, inputs, outputs, priors):
    experiments = make()
    box, X, Y = from_parmest(experiments)
    assert (list(X), list(Y), list(box.parameters)) == (inputs, outputs, list(priors))
    # parmest's "SSE" takes all outputs to have the same noise.
    options = {"noise_sd": Y.std().max() / 10 if len(outputs) > 1 else None, "draws": 200}
    best = bo.calibrate(box, X, Y, priors=priors, discrepancy=False, **options).report().best_fit
    # The semibatch model has that sum of squares as its own objective, and parmest then refuses another.
    objective = None if make is semibatch else "SSE"
    with bo.use_as_ipopt():
        theta = parmest.Estimator(experiments, obj_function=objective).theta_est()[1]
    # Ipopt's barrier keeps parmest a little short of a flat optimum.
    assert best.to_dict() == pytest.approx(dict(theta), rel=1e-3)
    own, theirs = (np.square(box.solve(X, fit) - Y).sum().sum() for fit in (best, theta))
    assert own <= theirs * (1 + 1e-8)


def test_several_sensors_are_replicate_rows():
    data = reactor_data().assign(ca1=1.0, ca2=2.0, ca3=3.0, cc1=4.0, cc2=5.0)
    _, X, Y = from_parmest([MultisensorReactorDesignExperiment(data, row) for row in range(2)])
    assert X["sv"].tolist() == np.repeat(data["sv"][:2], 3).tolist()
    np.testing.assert_equal(Y.loc[1, ["ca", "cc"]].to_numpy(), [[1, 4], [2, 5], [3, np.nan]])


class Written:
    """An experiment whose equation is `law(m, data)`."""

    def __init__(self, law, **data):
        self.law, self.data = law, data

    def get_labeled_model(self):
        m = pyo.ConcreteModel()
        m.k, m.y = pyo.Var(initialize=0.5), pyo.Var(initialize=1)
        m.equation = pyo.Constraint(expr=m.y == self.law(m, self.data))
        m.unknown_parameters, m.experiment_outputs = pyo.Suffix(), pyo.Suffix()
        m.unknown_parameters[m.k], m.experiment_outputs[m.y] = None, 1.0
        return m


def with_param(m, data):
    m.T = pyo.Param(initialize=data["t"])
    return m.k * pyo.exp(-m.T / 3)


@pytest.mark.parametrize(
    ("law", "name", "exact"),
    [
        # Pyomo drops a factor of 1, and the first 2 is also the exponent.
        (lambda m, data: pyo.exp(-m.k * data["t"]) + m.k**2, "t", lambda t: np.exp(-0.3 * t) + 0.09),
        (with_param, "T", lambda t: 0.3 * np.exp(-t / 3)),
    ],
)
def test_data_written_into_the_equations_become_inputs(law, name, exact):
    box, X, _ = from_parmest([Written(law, t=t) for t in (0.0, 1.0, 2.0, 3.5)])
    assert X[name].tolist() == [0, 1, 2, 3.5]
    t = np.array([0.4, 2.7])
    assert box.solve({name: t}, {"k": 0.3})["y"].to_numpy() == pytest.approx(exact(t))
    assert not pyo.Param.DefaultMutable


def test_experiments_may_pass_one_model_on():
    m = rooney_biegler()[0].get_labeled_model()

    class Shared:
        def __init__(self, hour):
            self.hour = hour

        def get_labeled_model(self):
            m.hour.fix(self.hour)
            m.experiment_outputs[m.y] = 10 * self.hour
            return m

    _, X, Y = from_parmest([Shared(1), Shared(4)])
    assert (X["hour"].tolist(), Y["y"].tolist()) == ([1, 4], [10, 40])


class Decay:
    def __init__(self, start, times=(1.0, 2.0, 4.0)):
        self.start, self.times = start, times

    def get_labeled_model(self):
        m = pyo.ConcreteModel()
        m.t = ContinuousSet(bounds=(0, 4), initialize=self.times)
        m.k, m.c = pyo.Var(initialize=0.4), pyo.Var(m.t, ["A", "B"], initialize=1)
        m.dc = DerivativeVar(m.c, wrt=m.t)
        sign = {"A": -1, "B": 1}
        m.balance = pyo.Constraint(m.t, sign, rule=lambda m, t, j: m.dc[t, j] == sign[j] * m.k * m.c[t, "A"])
        pyo.TransformationFactory("dae.collocation").apply_to(m, nfe=8, ncp=3)
        m.c[0, "A"].fix(self.start)
        m.c[0, "B"].fix(0)
        m.unknown_parameters, m.experiment_outputs = pyo.Suffix(), pyo.Suffix()
        m.unknown_parameters[m.k] = None
        for t in self.times:
            left = self.start * np.exp(-0.5 * t)
            m.experiment_outputs.update([(m.c[t, "A"], left + 0.01), (m.c[t, "B"], self.start - left - 0.01)])
        return m


@pytest.mark.parametrize("starts", [(1.0,), (1.0, 2.0)])
def test_time_is_an_input_of_a_dynamic_experiment(starts):
    box, X, Y = from_parmest([Decay(start) for start in starts])
    assert (list(X), list(Y), len(X)) == (["c[0,A]", "t"][-len(starts) :], ["c[A]", "c[B]"], 3 * len(starts))
    new = pd.DataFrame({"c[0,A]": 1.0, "t": [0, 0.77, 3.1, 4]})
    exact = np.exp(-0.5 * new["t"].to_numpy())
    assert box.solve(new, {"k": 0.5})["c[A]"].to_numpy() == pytest.approx(exact, abs=1e-4)
    values, slopes = box.sensitivities(new[list(X)].to_numpy(), np.array([[0.5]]))
    assert values[0, :, 1] == pytest.approx(1 - exact, abs=1e-4)
    assert slopes[0, :, 0, 0] == pytest.approx(-new["t"].to_numpy() * exact, abs=1e-3)
    with pytest.raises(bo.DataError, match="'t' is 5, outside"):
        box.solve(new.assign(t=5))


def test_the_time_of_a_saved_dynamic_experiment_can_be_decided(tmp_path):
    box = from_parmest([Decay(1.0), Decay(2.0)])[0]
    bo.HybridModel(box, draws=pd.DataFrame({"k": [0.5]})).save(tmp_path / "decay.bhm")
    m = pyo.ConcreteModel()
    m.t = pyo.Var(bounds=(0, 10), initialize=1)
    m.batch = bo.UncertainBlock(bo.load(tmp_path / "decay.bhm"), inputs={"c[0,A]": 2, "t": m.t})
    m.profit = pyo.Objective(expr=m.batch.mean("c[B]") - 0.3 * m.t, sense=pyo.maximize)
    bo.solve(m, starts=1)
    assert m.t.value == pytest.approx(2 * np.log(1 / 0.3), abs=2e-3)


@pytest.mark.parametrize(
    ("experiments", "message"),
    [
        ([], "at least one"),
        ([pyo.ConcreteModel()], "Experiment 0 is a ConcreteModel"),
        ([kinetics.SimpleReactionExperiment({"x1": 1, "x2": 1, "y": 1})], "labels no unknown_parameters"),
        ([Written(lambda m, d: m.k * d["t"] ** 0.5, t=t) for t in (2, 3)], "'equation' is not the same"),
        ([Written(lambda m, d: m.k, t=t) for t in (2, 3)], "has no inputs"),
        ([Written(lambda m, d: d["t"], t=t) for t in (2, 3)], "uses the unknown parameter 'k'"),
        ([Decay(1.0), Decay(2.0, times=(1.3, 4.0))], r"Experiment 1 measures 'c\[1.3,A\]'"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(experiments, message):
    with pytest.raises(bo.ModelError, match=message):
        from_parmest(experiments)


def test_a_shared_setting_can_be_kept_as_an_input():
    experiments = [ReactorDesignExperiment(reactor_data().assign(caf=1e4), row) for row in range(3)]
    assert list(from_parmest(experiments)[1]) == ["sv"]
    assert list(from_parmest(experiments, inputs=["caf"])[1]) == ["caf", "sv"]
    with pytest.raises(bo.ModelError, match="inputs names 'ca'"):
        from_parmest(experiments, inputs=["ca"])
