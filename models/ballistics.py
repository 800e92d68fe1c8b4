"""Hit a target 100 m away after six test shots, with a model that ignores drag.

The example of Wang, Eugene and Dowling. They print neither data nor true model: both are reconstructed.
"""

import math
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyomo.environ as pyo
import scipy.stats as st

import bhmopt as bo

TARGET = 100.0
NOISE_SD = 5.0
PRIORS = {"inv_g": (0.001, 1.0)}
FIGURE = Path("results/ballistics_figure_1.png")
INPUT_BOUNDS = {"v0": (40.0, 100.0), "psi": (5.7, 85.5)}
SHOTS = pd.read_csv(Path(__file__).parents[1] / "data" / "ballistics_shots.csv")
X, Y = SHOTS[["v0", "psi"]], SHOTS[["y"]]


def true_range(v0: np.ndarray, psi: np.ndarray) -> np.ndarray:
    """The range in m with quadratic drag on each axis, for a speed in m/s and an angle in degrees."""
    drag, gravity, angle = 0.01, 9.8, np.radians(psi)
    terminal_speed = math.sqrt(gravity / drag)
    climb = v0 * np.sin(angle) / terminal_speed
    flight_time = terminal_speed / gravity * (np.arctan(climb) + np.arcsinh(climb))
    return np.log1p(drag * v0 * np.cos(angle) * flight_time) / drag


def shot(v0: float, psi: float, inv_g: float) -> float:
    """The glass box: a parabola, with no drag."""
    return v0**2 * pyo.sin(2 * psi * math.pi / 180) * inv_g


def published_model(draws: int = 2000, *, consistent_units: bool = True) -> bo.HybridModel:
    """The paper's sequential posterior, with its printed kriging hyperparameters.

    They fit standardised residuals. `consistent_units=False` takes them as metres, as the paper seems to.
    """
    # The paper's priors make 1/g a Student t, cut to its prior's range. Mid-quantiles stand for a trace.
    inv_g = st.t(5.5, 0.027957, 0.002629)
    low, high = inv_g.cdf([0.001, 1])
    trace = pd.DataFrame({"inv_g": inv_g.ppf(low + (high - low) * (np.arange(draws) + 0.5) / draws)})
    residuals = Y.sub(X.v0**2 * np.sin(np.radians(2 * X.psi)) / (1 / trace.inv_g).mean(), axis=0)
    mean, variance, noise = (-6.17, 1826.0, 31.0) if consistent_units else (-0.68, 2.28, 0.03876)
    kriging = bo.GaussianProcess(
        X,
        residuals,
        kernel="squared_exponential",
        mean=mean,
        variance=variance,
        length_scales={"v0": 17.15, "psi": 117.7},
        noise_variance=noise,
    )
    return bo.HybridModel(shot, draws=trace, discrepancy=kriging)


def firing_model(predictor: bo.Predictor, **options: object) -> pyo.ConcreteModel:
    """The two decisions and the uncertain range that they give, with no objective yet."""
    m = pyo.ConcreteModel()
    m.v0, m.psi = pyo.Var(bounds=INPUT_BOUNDS["v0"]), pyo.Var(bounds=INPUT_BOUNDS["psi"])
    m.shot = bo.UncertainBlock(predictor, inputs={"v0": m.v0, "psi": m.psi}, **options)
    return m


def least_miss_model(predictor: bo.Predictor, **options: object) -> pyo.ConcreteModel:
    m = firing_model(predictor, **options)
    m.miss = pyo.Objective(expr=m.shot.expectation(lambda y: abs(y - TARGET)))
    return m


def summary(predictor: bo.Predictor, solution: bo.Solution) -> dict[str, object]:
    v0, psi = solution.decision
    lower, upper = predictor.predict({"v0": v0, "psi": psi}).interval(0.9)
    return {
        "v0 (m/s)": v0,
        "psi (deg)": psi,
        "expected miss (m)": solution.objective,
        "90% interval (m)": f"{lower.squeeze():.1f} to {upper.squeeze():.1f}",
        "true range (m)": true_range(v0, psi),
    }


def draw_figure_1(solved: dict[str, pyo.ConcreteModel]) -> plt.Figure:
    """A row for each model: the expected miss as a surface, and as contours with the true hits."""
    figure = plt.figure(figsize=(10.5, 4.2 * len(solved)), layout="constrained")
    for row, (title, m) in enumerate(solved.items()):
        surface = bo.objective_surface(m, m.v0, m.psi, points=(50, 55))
        left = figure.add_subplot(len(solved), 2, 2 * row + 1, projection="3d")
        right = figure.add_subplot(len(solved), 2, 2 * row + 2)
        for ax in (left, right):
            bo.plots.objective_surface(surface, label="Expected miss (m)", ax=ax)
            ax.set(xlabel="v0 (m/s)", ylabel="psi (deg)")
        hits = true_range(*np.meshgrid(surface.columns, surface.index))
        right.contour(surface.columns, surface.index, hits, [TARGET], colors="white", linestyles="--")
        right.plot([], [], "--", color="white", label="true hits")
        right.plot(X.v0, X.psi, "kx", label="test shots")
        right.plot(*surface.stack().idxmin()[::-1], "o", color="gold", markersize=11, label="grid optimum")
        right.plot(m.v0.value, m.psi.value, "*", color="red", markersize=10, label="Ipopt optimum")
        right.legend(loc="center right", facecolor="0.75", fontsize=8)
        right.set_title(title)
    return figure


def main() -> None:
    predictors = {
        "bhmopt's default": bo.calibrate(shot, X, Y, priors=PRIORS, input_bounds=INPUT_BOUNDS, seed=0),
        "The paper's scheme": published_model(),
        "The paper's printed values": published_model(consistent_units=False),
    }
    models = {name: least_miss_model(predictor) for name, predictor in predictors.items()}
    solutions = {name: bo.solve(m) for name, m in models.items()}
    print(solutions["bhmopt's default"], end="\n\n")
    table = pd.DataFrame.from_dict(
        {name: summary(predictors[name], solutions[name]) for name in models}, orient="index"
    )
    print(table.round(2).to_string())
    FIGURE.parent.mkdir(exist_ok=True)
    draw_figure_1(
        {name: models[name] for name in ("The paper's printed values", "bhmopt's default")}
    ).savefig(FIGURE, dpi=110)
    print(f"\nSaved {FIGURE}")


if __name__ == "__main__":
    main()
