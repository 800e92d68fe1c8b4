import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
import torch

import bhmopt as bo
from bhmopt.compile.derivatives.expressions import compile_expressions
from bhmopt.compile.translation.defined import Abbreviation
from bhmopt.compile.translation.structure import active_parts
from bhmopt.expressions import BlockAlgebra, objects


def torch_means(network, x):
    """Each member's mean, through torch's own layers."""
    z = torch.tensor((x - network.centre) / network.scale)
    activation = {"tanh": torch.nn.Tanh(), "elu": torch.nn.ELU()}[network.hidden.activation]
    means = []
    for member, last in enumerate(torch.tensor(network.last.mean)):
        h = z
        for weights, biases in zip(network.hidden.weights, network.hidden.biases, strict=True):
            h = activation(
                torch.nn.functional.linear(
                    h, torch.tensor(weights[member].T), torch.tensor(biases[member, 0])
                )
            )
        means.append(torch.nn.functional.linear(torch.cat([h, z]), last[:, :-1], last[:, -1]))
    return torch.stack(means).numpy()


@pytest.mark.parametrize("formulation", ["reduced", "full"])
@pytest.mark.parametrize("method", ["ensemble", "variational"])
def test_the_embedded_network_matches_torch_and_numpy(method, formulation, request):
    network, m = request.getfixturevalue(method).with_formulation(formulation), pyo.ConcreteModel()
    m.x = pyo.Var([0, 1], initialize=1.0)
    xp = BlockAlgebra(m)
    symbolic = network.gaussians(objects(m.x.values())[None], xp=xp)
    # As a solver gets them, with the abbreviations written out.
    variables = [v for v in m.component_data_objects(pyo.Var) if not isinstance(v, Abbreviation)]
    units = len(network.weights) * sum(network.hidden.widths)
    assert len(variables) - 2 == len(active_parts(m)[1]) == (units if formulation == "full" else 0)
    compiled = {
        name: compile_expressions(list(part.flat), variables) for name, part in vars(symbolic).items()
    }
    for x in np.array([[330.0, 0.4], [450.0, -1.0]]):
        m.x.set_values(dict(enumerate(x)))
        xp.initialize()
        values = np.array([variable.value for variable in variables])
        assert compiled["mean"](values) == pytest.approx(torch_means(network, x).ravel(), abs=1e-10)
        for name, expected in vars(network.gaussians(x[None])).items():
            assert compiled[name](values) == pytest.approx(expected.ravel(), rel=1e-8), name


def chance_constrained(network):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(0, 1), initialize=0.1)
    m.plant = bo.UncertainBlock(network, inputs={"x": m.x})
    m.gain = pyo.Objective(expr=m.plant.mean("y"), sense=pyo.maximize)
    m.safe = pyo.Constraint(expr=m.plant.quantile("y", level=0.95) <= 0.8)
    return m


@pytest.fixture(scope="module")
def rising():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.random(1200)})
    Y = pd.DataFrame({"y": X.x**2 + rng.normal(0, 0.01 + 0.1 * X.x)})
    network = bo.fit_bnn(X, Y, hidden=(6, 4), epochs=20)
    grid = np.linspace(0, 1, 20001)
    return network, grid[network.predict({"x": grid}).quantile(0.95).y <= 0.8].max()


@pytest.mark.parametrize("formulation", ["reduced", "full"])
def test_a_decision_matches_a_search(rising, formulation):
    network, best = rising
    m = chance_constrained(network.with_formulation(formulation))
    bo.solve(m, starts=1)
    assert network.noise.slopes.any()
    assert m.x.value == pytest.approx(best, abs=2e-4)


def test_the_stock_ipopt_takes_the_block(rising, ipopt_executable):
    m = chance_constrained(rising[0])
    pyo.SolverFactory("ipopt", executable=ipopt_executable).solve(m)
    assert m.x.value == pytest.approx(rising[1], abs=2e-4)


def test_a_deep_network_has_a_value_that_pyomo_can_compute():
    X = pd.DataFrame({"x": np.linspace(0, 1, 60)})
    variational = bo.fit_bnn(X, np.sin(3 * X).rename(columns={"x": "y"}), method="variational", epochs=2)
    m, at = pyo.ConcreteModel(), dict.fromkeys(variational.inputs, 0.3)
    m.x = pyo.Var(variational.inputs, initialize=at)
    m.u = bo.UncertainBlock(variational, inputs=dict(m.x.items()))
    output = variational.outputs[0]
    assert variational.formulation == "full"
    assert pyo.value(m.u.std(output)) == pytest.approx(variational.predict(at).std[output].item())


def test_the_distance_from_thin_data_is_the_same_in_pyomo():
    rng = np.random.default_rng(0)
    a = rng.normal(size=6).repeat(10)
    X = pd.DataFrame({"a": a, "b": a + rng.normal(0, 0.1, 60), "metal": rng.choice(list("PQR"), 60)})
    line = bo.fit_affine(X, {"y": a + rng.normal(0, 0.1, 60)})
    assert line.extrapolation.axes is not None
    m = pyo.ConcreteModel()
    m.a, m.b = pyo.Var(initialize=1.0), pyo.Var(initialize=-1.0)
    m.plant = bo.UncertainBlock(line, inputs={"a": m.a, "b": m.b, "metal": "Q"})
    expected = line.predict({"a": 1, "b": -1, "metal": "Q"}).std.y.item()
    assert pyo.value(m.plant.std("y")) == pytest.approx(expected)
