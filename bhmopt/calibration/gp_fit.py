"""A Gaussian process learned from data alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bhmopt.calibration.clock import timed_readings
from bhmopt.calibration.gaussian_process import GaussianProcess
from bhmopt.calibration.joint import Joint
from bhmopt.calibration.options import FitOptions
from bhmopt.calibration.posterior.density import Posterior
from bhmopt.calibration.posterior.hyperpriors import ResidualTerms
from bhmopt.calibration.problem import GlassBoxFit
from bhmopt.calibration.readings import Readings
from bhmopt.calibration.recipe import RECIPE_KEYS, Recipe
from bhmopt.calibration.screening import screened_fit
from bhmopt.gp.kernels import check_kernel
from bhmopt.gp.limits import check_rows
from bhmopt.inference.priors import Prior
from bhmopt.physics.function import as_glass_box
from bhmopt.storage import assembled, changed, stored


def fit_gp(
    X: Any,
    Y: Any,
    *,
    input_bounds: Mapping[str, tuple[float, float]] | None = None,
    runs: Any = None,
    time: Any = None,
    kernel: str = "matern52",
    noise_sd: Any = None,
    detection_limits: Mapping[str, tuple[float | None, float | None]] | None = None,
    positive: bool | str | Sequence[str] = False,
    robust: bool = True,
    units: Mapping[str, Any] | None = None,
    seed: int | None = 0,
) -> GaussianProcess:
    """Learn a Gaussian process, with a constant mean, for each column of `Y`.

    It has the priors of `bo.calibrate`'s discrepancy, whose size may vary over the inputs. Its prediction is
    the one Gaussian with the mean and variance of the average over their posterior.

    The options are those of `bo.calibrate`. With `runs`, it predicts a new run.
    """
    options = FitOptions(
        input_bounds=input_bounds,
        kernel=kernel,
        detection_limits=detection_limits,
        positive=positive,
        robust=robust,
        seed=seed,
    )
    check_kernel(kernel)
    readings, clock = timed_readings(
        X,
        Y,
        time=time,
        runs=runs,
        input_bounds=input_bounds,
        noise_sd=noise_sd,
        detection_limits=detection_limits,
        positive=positive,
        units=units,
        robust=robust,
    )
    check_rows(max(len(own.y) for own in readings.merged()[2]))
    terms = ResidualTerms(
        kernel, discrepancy=True, runs=runs is not None, alone=True, walk=bool(readings.times.any())
    )
    gp, used = screened_fit(readings, lambda used: _fit(used, terms, np.random.default_rng(seed)))
    left_out = readings.tables.y.index[used.left_out.any(axis=1)]
    return changed(
        gp, suspects=left_out, clock=clock, recipe=GaussianProcessRecipe.of(readings.tables, runs, options)
    )


@stored("GaussianProcessRecipe", RECIPE_KEYS)
class GaussianProcessRecipe(Recipe):
    @staticmethod
    def function() -> Callable[..., GaussianProcess]:
        return fit_gp


def _fit(readings: Readings, terms: ResidualTerms, rng: np.random.Generator) -> GaussianProcess:
    """The GP is the discrepancy of a glass box that is a constant for each output."""
    rows, setting_of_row, data = readings.merged()
    means, spreads = np.array([(own.y.mean(), own.spread) for own in data]).T
    names = [str(j) for j in range(len(data))]
    constants = as_glass_box(lambda **levels: levels, [], names, "")
    # The constants are on the scale of the logarithm already.
    unlinked = tuple(replace(own, logarithmic=False) for own in data)
    priors = tuple(map(Prior.normal, means, spreads))
    posterior = Posterior(constants, np.empty((len(rows), 0)), priors, tuple(range(len(data))), unlinked)
    fit = GlassBoxFit(posterior, np.zeros((1, len(data))), tuple(data), spreads, rows, setting_of_row)
    joint = Joint(readings, fit, terms, posterior)
    residuals = np.hstack(posterior.residuals(means[None]))
    model = joint.finished(joint.sets(None, rng).model, residuals, None)
    return assembled(
        GaussianProcess,
        signature=readings.signature,
        residual_model=model,
        means=means,
        run_labels=readings.run_labels,
    )
