"""Every public call that takes a table, given tables as pandas reads them from people's files."""

import io
from functools import cache

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from matplotlib.figure import Figure

import bhmopt as bo
from bhmopt.data.dataset import Dataset

_rng = np.random.default_rng(0)
DATA = pd.DataFrame({"level": _rng.uniform(1, 3, 40), "flow": _rng.uniform(0, 1, 40)}).round(2)
MISMATCH = (0.5 * DATA[["level"]] + _rng.normal(0, 0.1, (40, 1))).round(2)
FEW, FEW_MISMATCHES = DATA[:6], MISMATCH[:6]
PRIORS = {"k": (0, 1)}
KERNEL = {"variance": 1.0, "length_scales": {"level": 1.0, "flow": 1.0}, "noise_variance": 0.01}
GP, AFFINE = bo.GaussianProcess(FEW, FEW_MISMATCHES, **KERNEL), bo.fit_affine(DATA, MISMATCH)
LIMITS = {"states": {"level": (0, 2.5)}, "inputs": {"flow": (0, 1)}, "dt": 1}


def leak(level, k):
    return k * level


def filling(level, flow):
    return {"level": 0.4 * level + flow}


TANK = bo.System(filling, **LIMITS)


def square_model():
    m = pyo.ConcreteModel()
    m.level, m.k, m.out = pyo.Var(initialize=1), pyo.Var(initialize=2), pyo.Var(initialize=1)
    m.balance = pyo.Constraint(expr=m.out**3 + m.out == m.k * m.level)
    return m


@cache
def equations():
    return bo.EquationModel(
        square_model, inputs={"level": "level"}, parameters={"k": "k"}, outputs={"y": "out"}
    )


@cache
def controller():
    scenarios = bo.FixedScenarios({"level": [0.0]})
    return bo.ScenarioTreeMPC(
        TANK,
        scenarios,
        horizon=2,
        robust_horizon=1,
        stage_cost=lambda level: (level - 1) ** 2,
        move_penalty=1,
    )


def envelope(inputs):
    return bo.trajectory_envelope(TANK, AFFINE, {"level": 1}, inputs, samples=5)


def first_move(history):
    controller().reset(history=history)
    return controller().step({"level": 1}).inputs["flow"]


def band(X, observed):
    ax = bo.plots.prediction_band(GP, X, along="level", observed=observed, ax=Figure().add_subplot())
    return [line.get_xydata() for line in ax.lines]


def predicting(fit, **options):
    return lambda X, Y: fit(X, Y, **options).predict(FEW).mean


#: Each call, giving numbers, and its clean tables.
PAIRED = {
    "crps": (lambda X, Y: GP.predict(X).crps(Y), FEW, FEW_MISMATCHES),
    "cdf": (lambda X, Y: GP.predict(X).cdf(Y), FEW, FEW_MISMATCHES),
    "calibrate": (
        lambda X, Y: bo.calibrate(leak, X, Y, priors=PRIORS, discrepancy=False, draws=100, seed=0).draws,
        FEW,
        FEW_MISMATCHES.set_axis(["y"], axis=1),
    ),
    "fit_gp": (predicting(bo.fit_gp, seed=0), FEW, FEW_MISMATCHES),
    "GaussianProcess": (predicting(bo.GaussianProcess, **KERNEL), FEW, FEW_MISMATCHES),
    "fit_affine": (predicting(bo.fit_affine), DATA, MISMATCH),
    "fit_bnn": (predicting(bo.fit_bnn, hidden=(2,), members=2, epochs=1), DATA, MISMATCH),
    "update": (predicting(AFFINE.update), FEW, FEW_MISMATCHES),
    "cross_validate": (
        lambda X, Y: bo.cross_validate(X, Y, models={"gp": lambda X, Y: GP}, folds=2).scores,
        FEW,
        FEW_MISMATCHES,
    ),
    "calibrate_risk": (lambda X, Y: bo.calibrate_risk(GP, 0.2, X, Y).multipliers["level"], DATA, MISMATCH),
    "prediction_band": (band, FEW, FEW_MISMATCHES),
}
CALLS = PAIRED | {
    "predict": (lambda X: GP.predict(X).mean, FEW),
    "draws": (
        lambda draws: bo.HybridModel(leak, draws=draws).predict(FEW).std,
        FEW[["flow"]].set_axis(["k"], axis=1),
    ),
    "EquationModel.solve": (lambda X: equations().solve(X), FEW[["level"]]),
    "mismatch": (lambda log: np.hstack(TANK.mismatch(log)), FEW),
    "B_d": (lambda B_d: bo.System(filling, **LIMITS, B_d=B_d).B_d, pd.DataFrame({"d": [0.5]}, ["level"])),
    "FixedScenarios": (lambda table: bo.FixedScenarios(table).table, FEW_MISMATCHES),
    "match_moments": (lambda points, samples: bo.match_moments(points, samples).probabilities, FEW, DATA),
    "fewest_branches": (lambda samples: bo.fewest_branches(samples, tolerance=1).points, MISMATCH),
    "trajectory_envelope": (lambda inputs: envelope(inputs).upper, FEW[["flow"]]),
    "coverage": (lambda log: envelope(FEW).coverage(log), FEW[["level"]]),
    "excess": (lambda log: controller().excess(log), FEW),
    "history": (first_move, FEW),
}


def from_file(table, *, header="{}", decimal=".", repeated=None, empty_at=(), typo=False):
    """`table` as a spreadsheet saves it, read with no more than the separator and the row labels."""
    rows = [[str(label), *map(str, values)] for label, *values in table.itertuples()]
    names = ["", *map(header.format, table.columns)]
    if repeated is not None:
        names, rows = [*names, names[1]], [[*row, str(float(row[1]) + repeated)] for row in rows]
    if typo:
        rows[0][1] = "n.a."
    lines = [";".join(row).replace(".", decimal) for row in rows]
    for position in empty_at:
        lines.insert(position, ";" * (len(names) - 1))
    return pd.read_csv(io.StringIO("\n".join([";".join(names), *lines])), sep=";", index_col=0)


@pytest.mark.parametrize("name", CALLS)
def test_an_untidy_table_gives_the_clean_result_or_names_the_fault(name):
    call, *tables = CALLS[name]
    # In a log, an empty row between two samples ends a run.
    empty_at = (0, 99) if name == "mismatch" else (0, 3, 99)
    untidy = [from_file(table, header=" {} ", decimal=",", repeated=0, empty_at=empty_at) for table in tables]
    np.testing.assert_array_equal(call(*untidy), call(*tables))

    for position, table in enumerate(tables):
        column, row = table.columns[0], table.index[0]
        for fault, message in (
            (from_file(table, typo=True), f"'{column}' of .* in row {row}"),
            (from_file(table, repeated=1), f"'{column}' twice"),
            (pd.concat([table, table[column] + 1], axis=1), f"'{column}' twice"),
        ):
            with pytest.raises(bo.DataError, match=message):
                call(*tables[:position], fault, *tables[position + 1 :])

    if name in PAIRED:
        X, Y = tables
        for other in (Y[::-1], Y.set_axis(Y.index + 1), Y[1:]):
            with pytest.raises(bo.DataError, match=r"[Rr]ow 0\b"):
                call(X, other)


def test_scores_skip_a_missing_output_beside_empty_rows_and_repeated_labels():
    labels, gap = [0, 1, 2, 0, 1, 2], FEW_MISMATCHES.mask(FEW_MISMATCHES.index.to_numpy()[:, None] == 4)
    expected = GP.predict(FEW).crps(FEW_MISMATCHES).mask(gap.isna())
    X, Y = (from_file(table.set_axis(labels), empty_at=(2,)) for table in (FEW, gap))
    np.testing.assert_array_equal(GP.predict(X).crps(Y), expected)


def test_text_that_pyarrow_backs_gives_levels_and_numbers():
    pytest.importorskip("pyarrow")
    X = pd.DataFrame({"x": ["1,5", "\N{MINUS SIGN}2", " 3", "4"], "grade": ["fine", "coarse"] * 2})
    rows = Dataset.of(X.convert_dtypes(dtype_backend="pyarrow"), pd.DataFrame({"y": range(4)}))
    assert rows.levels == {"grade": ("coarse", "fine")}
    assert rows.x["x"].tolist() == [1.5, -2, 3, 4]
