"""Bayesian calibration of a glass box, with a Gaussian process for what it gets wrong."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.checks import whole_number
from bhmopt.errors import DataError, FitError, LimitError, ModelError
from bhmopt.learning.calibration import problem
from bhmopt.learning.calibration.kriging import GammaNoise, krige
from bhmopt.learning.posterior.density import Posterior
from bhmopt.learning.posterior.likelihood import Likelihood
from bhmopt.learning.posterior.modes import find_modes
from bhmopt.learning.posterior.priors import read_prior
from bhmopt.learning.sampling.draws import SAMPLERS, sample
from bhmopt.predictors.glass_boxes.function import GlassBox, SelfChecking, as_glass_box, with_own_units
from bhmopt.predictors.hybrid import HybridModel
from bhmopt.predictors.kernels import KERNELS
from bhmopt.predictors.process import check_rows
from bhmopt.predictors.signature import Signature
from bhmopt.tables import listing, paired_tables

#: Above this many distinct rows, all draws share one set of hyperparameters by default.
SHARED_ABOVE = 80
#: The most numbers that a model's draws may need for prediction: 2 GB.
MAX_ENTRIES = 250_000_000


def calibrate(
    glass_box: GlassBox | Callable[..., Any],
    X: Any,
    Y: Any,
    *,
    priors: Mapping[str, Any],
    input_bounds: Mapping[str, tuple[float, float]] | None = None,
    method: str = "joint",
    sampler: str | None = None,
    draws: int | None = None,
    discrepancy: bool = True,
    kernel: str | None = None,
    hyperparameters: str | None = None,
    noise_sd: float | Mapping[str, float] | None = None,
    positive: bool | str | Sequence[str] = False,
    units: Mapping[str, Any] | None = None,
    seed: int | None = 0,
) -> HybridModel:
    """Learn y = η(x, θ) + δ(x) + ε from data: a glass box's parameters θ, its discrepancy δ, and noise ε.

    Args:
        glass_box: A function of inputs and parameters by name, written with Pyomo's functions, that returns
            one value or a dict by output name. Or a `bo.EquationModel`.
        X: The inputs. The discrepancy depends on every column, whether or not the glass box does.
        Y: The outputs, with NaN where one was not measured. Repeated rows of `X` are replicates.
        priors: For each parameter, `(low, high)` for a uniform prior, or a SciPy or PyMC distribution.
        input_bounds: The range over which each input will be used, which scales the prior of its length
            scale. By default, the range of the data.
        method: `"joint"` infers everything together. `"sequential"` is the paper's scheme: the glass box
            alone, then maximum-likelihood kriging of its residuals. It counts the misfit twice near the data,
            and is over-confident away from them.
        sampler: `"importance"`, which goes on to NUTS if it fails its checks, or PyMC's `"nuts"`. By default,
            the first for the joint method and the second for the sequential one.
        draws: How many posterior draws to keep. By default 4,000, and fewer where each is large.
        discrepancy: `False` calibrates the glass box with noise alone.
        kernel: `"matern52"` (the joint method's default) or `"squared_exponential"` (the sequential one's).
        hyperparameters: `"sampled"` gives each joint draw its own; `"shared"` fixes them at their most
            probable values, which is over-confident with few rows. By default, shared above 80 distinct rows.
        noise_sd: The noise's standard deviation where it is known: a number, or a dict by output name. For a
            positive output it is that of the logarithm, so about the relative error.
        positive: Outputs modelled as log y = log η + δ + ε, so that they stay positive; `True` for all.
        units: Pyomo units of the columns, by name.
        seed: The same seed gives the same result.

    Raises:
        FitError: If no posterior passes its diagnostics.
    """
    _check_choice("method", method, ("joint", "sequential"))
    joint = method == "joint"
    sampler = _check_choice("sampler", sampler or ("importance" if joint else "nuts"), SAMPLERS)
    kernel = _check_choice("kernel", kernel or ("matern52" if joint else "squared_exponential"), KERNELS)
    _check_choice("discrepancy", discrepancy, (True, False))
    x, y = paired_tables(X, Y, allow_missing_outputs=True)
    box = _checked_glass_box(glass_box, x, y, priors)
    known = problem.known_noise(noise_sd, list(y))
    signature = Signature.of(x, list(y), log_outputs=problem.positive_outputs(positive, y), units=units)
    signature = with_own_units(signature, box)
    spans = problem.input_spans(x, input_bounds) if discrepancy else np.empty(0)
    settings, data = problem.observations(x, y, signature.log_outputs)
    rows = [len(own.y) for own in data]
    if discrepancy:
        check_rows(max(rows))
    hyperparameters = hyperparameters or ("shared" if max(rows) > SHARED_ABOVE else "sampled")
    shared = _check_choice("hyperparameters", hyperparameters, ("sampled", "shared")) == "shared"
    draws = _checked_draws(draws, rows if joint and discrepancy else [], shared)

    rng = np.random.default_rng(seed)
    parameter_priors = [read_prior(name, priors[name]) for name in box.parameters]
    fit = problem.fit_glass_box(box, settings, dict(zip(y, data, strict=True)), parameter_priors, rng)
    likelihoods: Sequence[Likelihood]
    if joint:
        likelihoods = fit.discrepancies(known, kernel, spans) if discrepancy else fit.noise(known)
    else:
        # Here the noise stands for the whole misfit, so a known sensor noise goes to the kriging instead.
        likelihoods = fit.noise([None] * len(data) if discrepancy else known, GammaNoise)
    posterior = fit.with_likelihoods(likelihoods)
    if joint and discrepancy:
        posterior = fit.anchored(posterior)
    modes = problem.joint_modes(posterior, fit, thorough=max(rows) <= SHARED_ABOVE or not discrepancy)
    if joint and discrepancy and shared:
        posterior = posterior.given(modes.points[0])
        modes = find_modes(posterior, np.concatenate([modes.points[:, : posterior.dimension], fit.points]))
    z, theta, diagnostics = sample(posterior, modes, sampler, draws, rng)

    # Anchors come after the outputs' own likelihoods, and have done their part.
    posterior = fit.with_likelihoods(posterior.likelihoods[: len(data)])
    table = _draws_table(posterior, z, theta, signature)
    if discrepancy and not joint:
        at_the_mean = posterior.residuals(theta.mean(axis=0, keepdims=True))
        if not all(np.isfinite(residuals).all() for residuals in at_the_mean):
            raise FitError(
                "The glass box has no value at the parameters' posterior mean, where the sequential scheme "
                'takes its residuals. Use method="joint".'
            )
        errors: list[Any] = [
            krige(replace(own, y=residuals[0]), spans, kernel, noise, rng)
            for own, residuals, noise in zip(data, at_the_mean, known, strict=True)
        ]
    else:
        # Resampling repeats draws, and the glass box may be dear.
        distinct, repeats = np.unique(theta if discrepancy else theta[:1], axis=0, return_inverse=True)
        parts = zip(posterior.likelihoods, posterior.residuals(distinct), posterior.blocks, strict=True)
        errors = [one.error(residuals[repeats.ravel()], z[:, block]) for one, residuals, block in parts]
    return HybridModel.of(signature, box, table, errors, diagnostics)


def _check_choice(option: str, value: Any, choices: Sequence[Any]) -> Any:
    if value not in choices:
        raise ModelError(f"{option} must be one of {listing(choices)}, not {value!r}.")
    return value


def _checked_glass_box(glass_box: Any, x: pd.DataFrame, y: pd.DataFrame, priors: Any) -> GlassBox:
    if not isinstance(priors, Mapping) or not priors:
        raise ModelError('priors must give each parameter a prior by name, such as {"k": (0, 10)}.')
    # A mismatch table names a state's error after the state, so only a copy of the output is a mistake.
    if both := [name for name in x if name in y and x[name].equals(y[name])]:
        raise DataError(f"X and Y both have the column {listing(both)}. Drop it from X, or rename one.")
    box = as_glass_box(glass_box, list(x), list(priors), y.columns[0])
    if unknown := [name for name in priors if name not in box.parameters]:
        raise ModelError(f"priors names {listing(unknown)}, which the glass box does not use as a parameter.")
    if absent := [name for name in y if name not in box.outputs]:
        raise ModelError(
            f"Y has the column {listing(absent)}, but the glass box gives only {listing(box.outputs)}. "
            "Return a dict with an entry for each column of Y, or drop the column."
        )
    if isinstance(box, SelfChecking):
        box.check_inputs(x)
    return box


def _checked_draws(draws: Any, rows: Sequence[int], shared: bool) -> int:
    """`rows` counts each output's rows where every draw has a discrepancy of its own."""
    entries = sum(2 * count if shared else count**2 for count in rows)
    if draws is None:
        draws = 4000 if entries <= 1000 else 2000 if entries <= 6000 else 1000
    draws = whole_number(draws, "draws", least=2)
    if draws > (most := MAX_ENTRIES // max(entries, 100)):
        advice = "" if shared or not rows else ', or pass hyperparameters="shared"'
        raise LimitError(f"{draws:,} draws on these data need over 2 GB. Ask for at most {most:,}{advice}.")
    return int(draws)


def _draws_table(
    posterior: Posterior, z: np.ndarray, theta: np.ndarray, signature: Signature
) -> pd.DataFrame:
    columns = dict(zip(posterior.glass_box.parameters, theta.T, strict=True))
    for output, likelihood, block in zip(
        signature.outputs, posterior.likelihoods, posterior.blocks, strict=True
    ):
        names = [f"length_scale[{output},{name}]" for name in signature.inputs]
        names = [*names, f"discrepancy_sd[{output}]", f"noise_sd[{output}]"][-len(likelihood.centre) :]
        values = likelihood.hyperparameters(z[:, block])
        columns |= {names[position]: values[:, position] for position in likelihood.free}
    return pd.DataFrame(columns)
