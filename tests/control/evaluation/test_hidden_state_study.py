"""From a log of measurements alone to a limit on an unmeasured state, on plants whose physics is wrong."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import bhmopt as bo
from tests.dynamic_plants import CHEMOSTAT, CSTR

pytestmark = pytest.mark.study

#: Each cost pushes the hidden state well past its limit: more feed, or more flow through the culture.
CASES = {
    "reactor": (CSTR, "c", 0.9, lambda T, feed: 0.01 * (T - 345) ** 2 - feed),
    "chemostat": (CHEMOSTAT, "S", 4.0, lambda X, D, feed: -D * X - 0.1 * D * feed),
}


def advance(plant, state, inputs):
    def rates(x):
        return np.array(list(plant.truth(**dict(zip(state, x, strict=True)), **inputs).values()))

    x, h = np.array(list(state.values())), plant.model.dt / 5
    for _ in range(5):
        k2 = rates(x + h / 2 * (k1 := rates(x)))
        k3 = rates(x + h / 2 * k2)
        x = x + h / 6 * (k1 + 2 * k2 + 2 * k3 + rates(x + h * k3))
    return dict(zip(state, x.tolist(), strict=True))


def study(case, seeds, runs, steps=30, **options):
    """`runs` runs of the controller that is learned from each seed's log."""
    plant, hidden, limit, cost = CASES[case]
    tables = []
    for seed in seeds:
        learned = plant.identify(plant.runs(3, seed)[0])
        mpc = bo.ScenarioTreeMPC(
            learned, horizon=8, stage_cost=cost, constraints=lambda **v: v[hidden] <= limit, **options
        )
        found = bo.compare_controllers(
            {case: mpc},
            partial(advance, plant),
            lambda rng: {name: rng.normal(*start) for name, start in plant.start.items()},
            runs=runs,
            steps=steps,
            noise=plant.noise,
            seed=seed,
        )
        tables.append(found.runs.assign(seed=seed))
    return pd.concat(tables, ignore_index=True)


@pytest.mark.parametrize("case", CASES)
def test_a_limit_on_an_unmeasured_state_holds(case):
    runs, (_, hidden, limit, _) = study(case, range(100, 110), 10), CASES[case]
    print(runs.groupby("seed")[["violated", "failed_solves", f"{hidden}_max", f"{hidden}_final"]].mean())
    assert runs["violated"].sum() <= 5
    assert not runs["failed_solves"].any()
    # The limit is held by planning, and not by shutting the plant down.
    assert runs[f"{hidden}_final"].median() > 0.3 * limit
