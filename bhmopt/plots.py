"""Figures. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.calibration.assessment.calibration import best_fit_values
from bhmopt.calibration.hybrid import HybridModel
from bhmopt.data.cells import label_text, labelled
from bhmopt.data.tables import numeric_table, paired_tables
from bhmopt.errors import ModelError, listing
from bhmopt.identification.system import HybridSystem
from bhmopt.predictors.base import Predictor


def posterior(hybrid: Any, name: str | None = None, *, level: float = 0.9, ax: Any = None) -> Any:
    """A histogram of one column of `hybrid.draws`, the first by default, with its median and interval."""
    hybrid = hybrid.unwrapped()[0] if isinstance(hybrid, Predictor) else hybrid
    if not isinstance(hybrid, HybridModel | HybridSystem):
        raise ModelError(f"posterior needs a hybrid model, not {type(hybrid).__name__}.")
    name = _one_of(name, hybrid.draws.columns, "draws")
    draws, ax = hybrid.draws[name], _axes(ax)
    low, median, high = draws.quantile([(1 - level) / 2, 0.5, (1 + level) / 2])
    ax.axvspan(low, high, color="0.9", label=f"{level:.0%} interval")
    ax.hist(draws, bins=50, range=tuple(draws.quantile([0.002, 0.998])), density=True)
    ax.axvline(median, color="black", label="median")
    return _finish(ax, name, "Posterior density")


def prediction_band(
    predictor: Predictor,
    X: Any,
    *,
    along: str | None = None,
    output: str | None = None,
    observed: Any = None,
    level: float = 0.9,
    ax: Any = None,
) -> Any:
    """The mean and intervals at the rows of `X`, against its column `along` or against its index.

    `observed` is a table of measurements for the same rows.
    """
    output, ax = _one_of(output, predictor.outputs, "outputs"), _axes(ax)
    columns = list(dict.fromkeys([*predictor.inputs, *([along] if along else [])]))
    levels = predictor.signature.levels
    x = labelled(numeric_table(X, "X", columns=columns, levels=levels), levels)
    position = _positions(x, along)
    order = np.argsort(position, kind="stable")
    for noise, alpha, what in ((True, 0.2, "next observation"), (False, 0.35, "underlying response")):
        prediction = predictor.predict(x, noise=noise)
        lower, upper = (bound[output].iloc[order] for bound in prediction.interval(level))
        ax.fill_between(
            position[order], lower, upper, color="C0", alpha=alpha, lw=0, label=f"{level:.0%}, {what}"
        )
    ax.plot(position[order], prediction.mean[output].iloc[order], color="C0", label="mean")
    if observed is not None:
        x, y = paired_tables(
            X, observed, inputs=columns, outputs=[output], allow_missing_outputs=True, levels=levels
        )
        ax.plot(_positions(labelled(x, levels), along), y[output], "k.", markersize=4, label="observed")
    return _finish(ax, along or x.index.name or "Row", output)


def residuals(
    predictor: Predictor,
    X: Any = None,
    Y: Any = None,
    *,
    along: str | None = None,
    output: str | None = None,
    ax: Any = None,
) -> Any:
    """Measured minus predicted values, against the input `along` or against the prediction.

    A calibrated model shows its own data unless given `X` and `Y`. It also shows the residuals of the
    physics alone, whose pattern is what the physics misses, and marks suspect rows at the edge of the plot.
    """
    output = _one_of(output, predictor.outputs, "outputs")
    record = predictor.record if isinstance(predictor, HybridModel) else None
    levels = predictor.signature.levels
    if X is None and Y is None and record is not None:
        x, y, wild = record.x, record.y[output], record.wild[:, predictor.outputs.index(output)]
    elif X is None or Y is None:
        raise ModelError(f"This {type(predictor).__name__} does not hold its data, so give both X and Y.")
    else:
        x, table = paired_tables(
            X, Y, inputs=predictor.inputs, outputs=[output], allow_missing_outputs=True, levels=levels
        )
        y, wild = table[output], np.zeros(len(x), dtype=bool)
    ax, predicted = _axes(ax), predictor.moments(x.to_numpy()).mean[:, predictor.outputs.index(output)]
    position = (
        predicted
        if along is None
        else _positions(labelled(x, levels), _one_of(along, predictor.inputs, "inputs"))
    )
    ax.axhline(0, color="black", linewidth=1)
    if record is not None:
        alone = y - best_fit_values(predictor, x)[output]
        ax.plot(position[~wild], alone[~wild], "o", color="0.6", fillstyle="none", label="physics alone")
    ax.plot(position[~wild], (y - predicted)[~wild], "C0.", label="learned model")
    if wild.any():
        edges = np.where((y - predicted)[wild] > 0, 0.98, 0.02)
        ax.plot(position[wild], edges, "rx", transform=ax.get_xaxis_transform(), label="suspect row")
    return _finish(ax, along or f"Predicted {output}", f"Measured − predicted {output}")


def trajectory(
    learned: Any,
    log: Any,
    name: str | None = None,
    *,
    run: Any = None,
    level: float = 0.9,
    ax: Any = None,
    **options: Any,
) -> Any:
    """A hybrid system's band for one measurement or state, with the readings, over one run of `log`.

    By default it is the first measurement in the first run. `options`, such as `warm_up=`, go to `predict`.
    """
    if not hasattr(learned, "physics"):
        raise ModelError(f"trajectory needs a bo.HybridSystem, not {type(learned).__name__}.")
    system = learned.physics
    name = _one_of(name, dict.fromkeys([*system.measurements, *system.states]), "measurements and states")
    prediction = learned.predict(log, **{"states": name not in system.measurements} | options)
    rows, label = prediction.X, None if run is None else label_text(run)
    chosen = np.flatnonzero(rows["run"] == _one_of(label, rows["run"].unique().tolist(), "runs"))
    chosen = chosen[np.argsort(rows["time"].to_numpy()[chosen])]
    time, ax = rows["time"].iloc[chosen], _axes(ax)
    lower, upper = (bound[name].iloc[chosen] for bound in prediction.interval(level))
    ax.fill_between(time, lower, upper, color="C0", alpha=0.25, lw=0, label=f"{level:.0%} interval")
    ax.plot(time, prediction.mean[name].iloc[chosen], color="C0", label="mean")
    if name in rows:
        ax.plot(time, rows[name].iloc[chosen], "k.", markersize=3, label="observed")
    _draw_near_limits(ax, system.states.get(system.measured_states.get(name, name)))
    return _finish(ax, "Time", name)


def calibration_curve(validation: Any, *, output: str | None = None, ax: Any = None) -> Any:
    """For each model of a `bo.cross_validate`, how often central intervals held the held-out values.

    A curve below the diagonal is over-confident. All outputs are pooled unless one is named.
    """
    ax, levels, cdf = _axes(ax), np.linspace(0, 1, 101), validation.predictions["cdf"]
    if output is not None:
        cdf = cdf.xs(_one_of(output, cdf.index.unique("output"), "outputs"), level="output")
    ax.plot([0, 1], [0, 1], "--", color="0.5", label="calibrated")
    for model, values in cdf.groupby(level="model", sort=False):
        covered = np.abs(values.to_numpy()[:, None] - 0.5) < levels / 2
        ax.plot(levels, covered.mean(axis=0), label=_text(model))
    return _finish(ax, "Stated probability", "Share of held-out values covered")


def objective_surface(surface: pd.DataFrame, *, label: str = "Objective", ax: Any = None) -> Any:
    """The table of `bo.objective_surface`, as filled contours or, on 3-D axes, as a surface."""
    ax, (x, y) = _axes(ax), np.meshgrid(surface.columns, surface.index)
    if ax.name == "3d":
        ax.plot_surface(x, y, surface.to_numpy(), cmap="viridis", linewidth=0)
        ax.set_zlabel(_text(label))
    else:
        ax.figure.colorbar(ax.contourf(x, y, surface, levels=16), ax=ax, label=_text(label))
    return _finish(ax, surface.columns.name, surface.index.name)


def scenario_tree(mpc: Any, name: str | None = None, *, ax: Any = None) -> Any:
    """The last plan for one state or input, the first state by default. Thicker lines are likelier."""
    limits, plan, ax = mpc.system.states | mpc.system.inputs, mpc.plan, _axes(ax)
    name = _one_of(name, limits, "states and inputs")
    for node in plan.index[1:]:
        ends = plan.loc[[plan.at[node, "parent"], node]]
        width = 0.6 + 2.5 * np.sqrt(plan.at[node, "probability"])
        ax.plot(ends["stage"], ends[name], "o-", color="C0", linewidth=width, markersize=3)
    _draw_near_limits(ax, limits[name])
    ax.locator_params(axis="x", integer=True)
    return _finish(ax, "Stage", name)


def closed_loop(
    runs: pd.DataFrame | Mapping[str, pd.DataFrame], names: Sequence[str] | None = None, *, ax: Any = None
) -> Any:
    """One run of `bo.simulate`, or several by label, with a panel for each of `names`, and their limits.

    By default every state and input is shown. `ax` holds one axes a panel. Crosses mark steps not ok.
    """
    labelled = {"": runs} if isinstance(runs, pd.DataFrame) else runs
    first = next(iter(labelled.values()))
    limits = first.attrs.get("limits", {})
    shown = [names] if isinstance(names, str) else names or limits
    names = [_one_of(name, first.columns, "columns of the run") for name in shown]
    if ax is None:
        size = (7, 0.8 + 1.5 * len(names))
        _, panels = _pyplot().subplots(len(names), sharex=True, figsize=size, layout="constrained")
        ax = np.ravel(panels)
    if np.size(ax) != len(names):
        raise ModelError(f"ax must hold {len(names)} axes, one for each of {listing(names)}.")
    for panel, name in zip(np.ravel(ax), names, strict=True):
        for label, run in labelled.items():
            panel.plot(run["time"], run[name], linewidth=1, label=_text(label))
            panel.plot(run["time"][~run["ok"]], run[name][~run["ok"]], "x", color="red", markersize=3)
        _draw_near_limits(panel, limits.get(name))
        panel.set_ylabel(_text(name))
    _finish(np.ravel(ax)[0], None, names[0])
    np.ravel(ax)[-1].set_xlabel("Time")
    return ax


def time_against_violations(study: Any, *, ax: Any = None) -> Any:
    """For each controller of a `bo.compare_controllers`, its median time, and its share of violating runs.

    The bars are the exact bounds on that share.
    """
    ax = _axes(ax)
    for name, row in study.summary.iterrows():
        share = row["violating_runs"] / row["runs"]
        bars = [[share - row["risk_per_run_low"]], [row["risk_per_run_high"] - share]]
        ax.errorbar(row["median_time"], share, bars, marker="o", capsize=3, label=_text(name))
    ax.set_ylim(-0.04, 1.04)
    return _finish(ax, "Median time", "Share of runs with a violation")


def _positions(x: pd.DataFrame, along: str | None) -> np.ndarray:
    values = x[along] if along else x.index
    return (values.map(_text) if isinstance(values.dtype, pd.CategoricalDtype) else values).to_numpy()


def _draw_near_limits(ax: Any, limits: Any) -> None:
    """A limit far from the curves would only squeeze them."""
    low, high = ax.get_ylim()
    for limit in limits or ():
        if isinstance(limit, int | float) and low - (high - low) <= limit <= high + (high - low):
            ax.axhline(limit, color="black", linestyle="--", linewidth=1)


def _one_of(name: str | None, choices: Any, role: str) -> str:
    if name is None:
        return next(iter(choices))
    if name not in choices:
        raise ModelError(f"{name!r} is none of the {role}: {listing(choices)}.")
    return name


def _text(name: Any) -> str:
    """Dollar signs in a user's name would start Matplotlib's mathematics."""
    return "" if name is None else str(name).replace("$", r"\$")


def _finish(ax: Any, xlabel: Any, ylabel: Any) -> Any:
    ax.set(xlabel=_text(xlabel), ylabel=_text(ylabel))
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")
    return ax


def _axes(ax: Any) -> Any:
    return _pyplot().subplots(figsize=(6, 3.8), layout="constrained")[1] if ax is None else ax


def _pyplot() -> Any:
    from matplotlib import pyplot

    return pyplot
