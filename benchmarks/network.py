"""Networks: training against the paper's schedule, and a network in Pyomo against OMLT.

python -m benchmarks.network        (OMLT needs an ipopt executable on PATH)
"""

import logging
import time

import numpy as np
import pyomo.environ as pyo
import torch
from omlt import OmltBlock
from omlt.neuralnet import FullSpaceSmoothNNFormulation, NetworkDefinition, ReducedSpaceSmoothNNFormulation
from omlt.neuralnet.layer import DenseLayer, InputLayer

import bhmopt as bo
from benchmarks.timing import print_table, seconds
from models.plasma_jet_plant import generate_log, mismatch_data


def paper_epoch(X, Y):
    """One epoch as Bao et al. train: 3 × 32 ELU units, a variational last layer, Adam, batches of 16."""
    x, y = (torch.tensor(((t - t.mean()) / t.std()).to_numpy(), dtype=torch.float32) for t in (X, Y))
    sizes = (x.shape[1], 32, 32)
    body = torch.nn.Sequential(
        *(part for size in sizes for part in (torch.nn.Linear(size, 32), torch.nn.ELU()))
    )
    mean, rho = (torch.full((33, y.shape[1]), start, requires_grad=True) for start in (0.0, -5.0))
    adam = torch.optim.Adam([*body.parameters(), mean, rho], lr=1e-3)

    def epoch():
        for batch in torch.randperm(len(x)).split(16):
            std, shock = torch.nn.functional.softplus(rho), torch.randn_like(mean)
            w = mean + std * shock
            prior = torch.logaddexp(-((w / 1.5) ** 2) / 2 - np.log(1.5), -((w / 0.1) ** 2) / 2 - np.log(0.1))
            misfit = (body(x[batch]) @ w[:-1] + w[-1] - y[batch]).square().sum(dim=1).mean() / 2
            adam.zero_grad()
            (misfit - (std.log() + shock**2 / 2 + prior).sum() / len(x)).backward()
            adam.step()

    return epoch


def accuracy(network, X, Y):
    """RMSE and 3σ coverage, as text for Ts and Tg."""
    prediction = network.predict(X)
    error = prediction.mean - Y
    rmse, covered = (error**2).mean() ** 0.5, (error.abs() <= 3 * prediction.std).mean()
    return " / ".join(f"{each:.3f}" for each in rmse), " / ".join(f"{each:.1%}" for each in covered)


def training():
    X, Y = mismatch_data(generate_log(22_366, seed=0))
    cut = int(0.67 * len(X))
    epoch = seconds(paper_epoch(X[:cut], Y[:cut]), repeats=3)
    narrow = mismatch_data(generate_log(cut, seed=1, max_power=5.0))
    hot, rows, fitted = X["P"] >= 7, [], {}
    fits = {
        "default": lambda X, Y: bo.fit_bnn(X, Y, time=X.index),
        "variational": lambda X, Y: bo.fit_bnn(X, Y, time=X.index, method="variational"),
        "affine": lambda X, Y: bo.fit_affine(X, Y, time=X.index),
    }
    for name, fit in fits.items():
        start = time.perf_counter()
        fitted[name] = fit(X[:cut], Y[:cut])
        took = time.perf_counter() - start
        beyond = accuracy(fit(*narrow), X[hot], Y[hot])
        rows.append([name, took, took / epoch, *accuracy(fitted[name], X[cut:], Y[cut:]), *beyond])
    beyond = ["RMSE at 7–8 W, trained on P ≤ 5 W", "3σ coverage there"]
    print_table(["Jet, Ts / Tg", "s", "Paper's epochs", "Test RMSE, K", "3σ coverage", *beyond], rows)
    return fitted["default"]


def bhmopt_mean(network, block, inputs):
    block.plant = bo.UncertainBlock(network, inputs=inputs)
    return [block.plant.mean(name) for name in network.outputs]


def omlt_mean(formulation):
    """The same ensemble's mean: an OMLT block for each member, and the affine part as an expression."""

    def embed(network, block, inputs):
        z = [
            (inputs[name] - c) / s
            for name, c, s in zip(network.inputs, network.centre, network.scale, strict=True)
        ]
        members, width = range(len(network.weights)), network.hidden.widths[-1]
        block.member, block.link = OmltBlock(members), pyo.ConstraintList()
        for member in members:
            layers = zip(network.hidden.weights, network.hidden.biases, strict=True)
            layers = [(weight[member], bias[member, 0], "tanh") for weight, bias in layers]
            layers.append((network.last.mean[member, :, :width].T, np.zeros(len(network.outputs)), "linear"))
            definition, previous = NetworkDefinition(), InputLayer([len(z)])
            definition.add_layer(previous)
            for weight, bias, activation in layers:
                layer = DenseLayer([weight.shape[0]], [weight.shape[1]], weight, bias, activation=activation)
                definition.add_layer(layer)
                definition.add_edge(previous, layer)
                previous = layer
            block.member[member].build_formulation(formulation(definition))
            for position, value in enumerate(z):
                block.link.add(block.member[member].inputs[position] == value)
        line = network.last.mean[:, :, width:].mean(axis=0)
        return [
            sum(block.member[member].outputs[output] for member in members) / len(members)
            + sum(slope * value for slope, value in zip(line[output], [*z, 1], strict=True))
            for output in range(len(network.outputs))
        ]

    return embed


def design(network, points, embed, solver):
    """Build and solve: at each of `points` states, the inputs nearest (4 W, 3 slm) with a small mismatch."""
    m, misses = pyo.ConcreteModel(), []
    m.P = pyo.Var(range(points), bounds=(1.5, 8), initialize=4)
    m.q = pyo.Var(range(points), bounds=(1, 6), initialize=3)
    m.point = pyo.Block(range(points))
    for k, Ts in enumerate(np.linspace(33, 41, points).tolist()):
        surface, gas = embed(network, m.point[k], {"Ts": Ts, "Tg": 1.5 * Ts, "P": m.P[k], "q": m.q[k]})
        misses.append(surface**2 + (gas / 10) ** 2 + (m.P[k] - 4) ** 2 + (m.q[k] - 3) ** 2)
    m.cost = pyo.Objective(expr=sum(misses))
    pyo.assert_optimal_termination(pyo.SolverFactory(solver).solve(m))
    return np.array([variable.value for variable in (*m.P.values(), *m.q.values())])


def against_omlt(network):
    rivals = {
        "bhmopt, reduced": (network.with_formulation("reduced"), bhmopt_mean, "bhmopt_ipopt"),
        "bhmopt, full": (network.with_formulation("full"), bhmopt_mean, "bhmopt_ipopt"),
        "OMLT, reduced": (network, omlt_mean(ReducedSpaceSmoothNNFormulation), "ipopt"),
        "OMLT, full": (network, omlt_mean(FullSpaceSmoothNNFormulation), "ipopt"),
    }
    rows = []
    for points in (1, 10, 40):
        times, answers = [], []
        for own, embed, solver in rivals.values():

            def work(arguments=(own, points, embed, solver), answers=answers):
                answers.append(design(*arguments))

            times.append(seconds(work, repeats=3 if points < 40 else 1, warm_up=points == 1))
        rows.append([points, *times, min(times[2:]) / times[0], np.ptp(answers, axis=0).max().item()])
    header = [f"{name}, s" for name in rivals]
    print_table(["Networks in the model", *header, "Best OMLT / default", "Largest gap in an input"], rows)


if __name__ == "__main__":
    logging.getLogger("pyomo").setLevel(logging.ERROR)
    against_omlt(training())
