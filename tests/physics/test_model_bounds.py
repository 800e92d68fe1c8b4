"""A decision that presses on a bound inside the glass box."""

import numpy as np
import pyomo.environ as pyo
import pytest

import bhmopt as bo
from tests.physics.test_models import changed, read


def test_the_bound_holds_for_every_draw_and_not_only_the_scenarios():
    k = np.random.default_rng(0).lognormal(0, 0.2, 300)
    capped = read(changed(lambda m: m.c["out"].setub(1.5)))
    m = pyo.ConcreteModel()
    m.feed = pyo.Var(bounds=(1, 10))
    m.tank = bo.UncertainBlock(bo.HybridModel(capped, draws={"k": k}), inputs={"feed": m.feed, "tau": 2})
    m.most = pyo.Objective(expr=m.tank.expectation(lambda conversion: conversion), sense=pyo.maximize)
    bo.solve(m)
    assert m.feed.value == pytest.approx(1.5 + k.min() * 2 * 1.5**2, rel=1e-5)
