"""Bayesian calibration of a glass box, with a Gaussian process for what it gets wrong."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.calibration.assessment.calibration import CalibrationRecord
from bhmopt.calibration.clock import timed_readings
from bhmopt.calibration.emulation.refinement import emulator_findings, refined, within_ranges
from bhmopt.calibration.findings import findings
from bhmopt.calibration.hybrid import HybridModel
from bhmopt.calibration.joint import MAX_ENTRIES, Joint
from bhmopt.calibration.options import CalibrationOptions
from bhmopt.calibration.posterior.hyperpriors import ResidualTerms
from bhmopt.calibration.problem import GlassBoxFit, fit_glass_box
from bhmopt.calibration.readings import Readings
from bhmopt.calibration.recipe import RECIPE_KEYS, Recipe
from bhmopt.calibration.screening import screened_fit
from bhmopt.calibration.sequential import sequential_model
from bhmopt.calibration.variation import VaryingGlassBox
from bhmopt.checks import whole_number
from bhmopt.deadline import time_limited
from bhmopt.errors import DataError, LimitError, ModelError, listing
from bhmopt.gp.limits import check_rows
from bhmopt.inference.priors import Prior, read_prior
from bhmopt.inference.uniform import as_normal
from bhmopt.physics.base import GlassBox
from bhmopt.physics.function import as_glass_box, with_own_units
from bhmopt.predictors.estimates import PriorRanges
from bhmopt.storage import changed, stored

_PILOT_DRAWS = 300  # enough to place a few dozen runs of a simulator
# A few runs cannot show the shape of their differences, so every parameter may vary. Beyond this many values,
# the runs show it themselves, and sampling them all would be slow.
_MOST_UNNAMED = 100


def calibrate(
    glass_box: GlassBox | Callable[..., Any],
    X: Any,
    Y: Any,
    *,
    priors: Mapping[str, Any],
    input_bounds: Mapping[str, tuple[float, float]] | None = None,
    runs: Any = None,
    time: Any = None,
    varies: str | Sequence[str] = (),
    method: str = "joint",
    sampler: str | None = None,
    draws: int | None = None,
    discrepancy: bool | str | Sequence[str] = True,
    kernel: str | None = None,
    hyperparameters: str | None = None,
    noise_sd: Any = None,
    detection_limits: Mapping[str, tuple[float | None, float | None]] | None = None,
    positive: bool | str | Sequence[str] = False,
    robust: bool = True,
    units: Mapping[str, Any] | None = None,
    time_limit: float | None = None,
    seed: int | None = 0,
) -> HybridModel:
    """Learn y = η(x, θ) + δ(x) + ε from data: a glass box's parameters θ, its discrepancy δ, and noise ε.

    Args:
        glass_box: A function of inputs and parameters by name, written with Pyomo's functions, that returns
            one value or a dict by output name. Or a `bo.EquationModel`, or what `bo.emulate` returns.
        X: The inputs. The discrepancy depends on every column, whether or not the glass box does. A
            column of text is categorical.
        Y: The outputs, with NaN where one was not measured. Repeated rows of `X` are replicates.
        priors: For each parameter, `(low, high)` for a uniform prior, or a SciPy or PyMC distribution.
        input_bounds: The range over which each input will be used, which scales the prior of its length
            scale. By default, the range of the data.
        runs: A label for each row, or the name of a column of `X` that holds them. The model learns how much
            runs differ, and predicts a new one.
        time: When each row was measured, in the same way, as dates or numbers. An index of dates is found.
            The model learns how the plant drifts, and predicts it at the latest time, or `at` another.
        varies: The parameters that take a value of their own in each run. By default, any may.
        method: `"joint"` infers everything together. `"sequential"` is the paper's scheme: the glass box
            alone, then maximum-likelihood kriging of its residuals. It counts the misfit twice near the data,
            and is over-confident away from them.
        sampler: `"importance"`, the default, which goes on to Markov chains if it fails its checks. Or
            PyMC's `"nuts"`, which is far slower.
        draws: How many posterior draws to keep. By default 4,000, and fewer where each is large.
        discrepancy: `False` calibrates the glass box with noise alone. Names of parameters make those
            depend on the inputs in place of δ, so that the glass box's balances still close.
        kernel: `"matern52"` (the joint method's default) or `"squared_exponential"` (the sequential one's).
        hyperparameters: By default the draws share 12 to 64 sets of them, chosen by a fixed rule.
            `"sampled"` keeps up to 1,000 from exact chains. `"shared"` keeps one, which is over-confident
            beyond the data.
        noise_sd: The noise's standard deviation where it is known: a number or a value for each row, or a
            dict or table of either by output. For a positive output it is that of the logarithm, so about
            the relative error.
        detection_limits: `(low, high)` by output, with `None` for no limit. A reading at or beyond one says
            only that the value is. A cell such as `"<0.2"` says the same.
        positive: Outputs modelled as log y = log η + δ + ε, so that they stay positive; `True` for all.
        robust: Whether the joint method leaves out wild values, which its report names.
        units: Pyomo units of the columns, by name.
        time_limit: Seconds after which to give up. An emulator stops adding runs in time to finish.
        seed: The same seed gives the same result.

    Raises:
        FitError: If no posterior passes its diagnostics.
        LimitError: If `time_limit` passes first. Half a posterior would be over-confident.
    """
    asked = CalibrationOptions(
        priors=priors,
        input_bounds=input_bounds,
        varies=varies,
        method=method,
        sampler=sampler,
        draws=draws,
        discrepancy=discrepancy,
        kernel=kernel,
        hyperparameters=hyperparameters,
        detection_limits=detection_limits,
        positive=positive,
        robust=robust,
        time_limit=time_limit,
        seed=seed,
    )
    options = asked.with_defaults(has_runs=runs is not None)
    by_run = () if runs is None else options.by_run or options.by_inputs
    readings, clock = timed_readings(
        X,
        Y,
        time=time,
        may_drift=options.joint,
        runs=runs,
        input_bounds=input_bounds,
        needs_ranges=options.additive or bool(options.by_inputs),
        noise_sd=noise_sd,
        detection_limits=detection_limits,
        positive=positive,
        units=units,
        robust=options.robust,
    )
    censored = readings.tables.censored != 0
    if censored.any() and not options.joint:
        raise ModelError(
            'The sequential scheme has no readings beyond a detection limit. Use method="joint".'
        )
    # An effect of runs that adds to the outputs would break the balances that the parameters keep.
    adds_runs = runs is not None and (options.additive or not by_run)
    terms = ResidualTerms(options.kernel, options.additive, adds_runs, walk=bool(readings.times.any()))
    box = _checked_glass_box(glass_box, readings, priors)
    readings = replace(readings, signature=with_own_units(readings.signature, box))
    if not by_run and 0 < len(readings.run_labels) <= _MOST_UNNAMED / len(box.parameters):
        by_run = box.parameters
    rows = [len(own.y) for own in readings.merged()[2]]
    if terms.correlated or not box.is_exact:
        check_rows(max(rows))
    draws = _checked_draws(draws, sum(rows) if options.joint and terms.correlated else 0)
    given = [read_prior(name, priors[name]) for name in box.parameters]
    parameter_priors = [as_normal(prior) for prior in within_ranges(box, given)]
    task = _Task(readings, box, parameter_priors, terms, by_run, replace(options, draws=draws))
    late = f"calibrate did not finish within time_limit={time_limit}. Allow longer, or ask for fewer draws."
    with time_limited(time_limit, late):
        task = task.with_refined_emulator()
        if options.joint:
            hybrid, used = task.joint_model()
        else:
            used, rng = readings, np.random.default_rng(seed)
            hybrid = sequential_model(
                readings,
                task.best_fit(used),
                terms.kernel if options.additive else None,
                options.sampler,
                draws,
                rng,
            )
    x, y = readings.tables.x, readings.tables.y
    record = CalibrationRecord(
        x,
        y.mask(censored & ~used.left_out),
        wild=used.left_out,
        noise_sd=readings.noise_sd * np.where(readings.signature.logarithmic, y, 1),
        priors=PriorRanges.of(parameter_priors),
        optima=task.best_fit(used).optima,
        findings=findings(hybrid) + emulator_findings(hybrid, x, given),
    )
    return changed(
        hybrid, record=record, clock=clock, recipe=CalibrationRecipe.of(readings.tables, runs, asked)
    )


@stored("CalibrationRecipe", RECIPE_KEYS)
class CalibrationRecipe(Recipe):
    option_class = CalibrationOptions

    @staticmethod
    def function() -> Callable[..., HybridModel]:
        return calibrate

    def leading_arguments(self, model: HybridModel) -> tuple[GlassBox]:
        return (model.glass_box,)


@dataclass(frozen=True, eq=False)
class _Task:
    """What `calibrate` was asked for. Each fit starts from the seed, whatever was tried before."""

    readings: Readings
    box: GlassBox
    priors: Sequence[Prior]
    terms: ResidualTerms
    by_run: tuple[str, ...]
    options: CalibrationOptions
    fits: dict[bytes, GlassBoxFit] = field(default_factory=dict)

    def with_refined_emulator(self) -> "_Task":
        def pilot(box: GlassBox) -> HybridModel:
            rough = replace(self.options, hyperparameters=None, sampler="importance", draws=_PILOT_DRAWS)
            return replace(self, box=box, options=rough, fits={}).joint_model()[0]

        return replace(
            self,
            box=refined(self.box, pilot, self.readings.tables.x, np.random.default_rng(self.options.seed)),
        )

    def best_fit(self, readings: Readings) -> GlassBoxFit:
        if (key := readings.y.tobytes()) not in self.fits:
            rng = np.random.default_rng(self.options.seed)
            self.fits[key] = fit_glass_box(self.box, readings, self.priors, rng)
        return self.fits[key]

    def joint_model(self) -> tuple[HybridModel, Readings]:
        """The model, and the readings that it used."""
        # A glass box that is declared right leaves no room for a feature that it lacks.
        doubts = self.terms.correlated or bool(self.options.by_inputs)
        rough = replace(self.options, hyperparameters=None, sampler="pilot", draws=_PILOT_DRAWS)
        trial = replace(self, options=rough)._fitted if self.box.needs_solve else None
        return screened_fit(self.readings, self._fitted, self.best_fit, doubts=doubts, trial=trial)

    def _fitted(self, readings: Readings) -> HybridModel:
        fit = self.best_fit(readings)
        rng = np.random.default_rng(self.options.seed)
        posterior = fit.posterior
        count = len(self.priors)
        if self.by_run or self.options.by_inputs:
            posterior = VaryingGlassBox.posterior(
                fit, readings, self.by_run, self.options.by_inputs, self.terms, bool(self.options.by_run)
            )
        joint = Joint(readings, fit, self.terms, posterior)
        sets = joint.sets(self.options.hyperparameters, rng)
        z, own, diagnostics = joint.parameters(sets, self.options.sampler, self.options.draws, rng)
        theta = posterior.parameters(z)[0]
        residuals = np.empty(0)
        if self.terms.correlated:
            # Resampling repeats draws, and the glass box may be dear.
            distinct, repeats = np.unique(theta, axis=0, return_inverse=True)
            residuals = np.hstack(posterior.residuals(distinct))[repeats.ravel()]
        model, variation = joint.finished(sets.model, residuals, own), None
        columns = dict(zip(self.box.parameters, theta.T, strict=False))
        if isinstance(posterior.glass_box, VaryingGlassBox):
            sds = (1 + sets.precisions[own, count:]) ** -0.5
            variation = posterior.glass_box.drawn(theta[:, count:], sds, rng)
            columns |= posterior.glass_box.by_run(theta, sds, readings.run_labels)
        if self.options.hyperparameters != "shared":
            inputs = [name for name, *_ in readings.signature.indicator_columns]
            summary = model.summary(inputs, runs=self.terms.runs)
            columns |= {name: values[own] for name, values in summary.items() if np.ptp(values)}
        parts = {"residual_model": model, "variation": variation, "run_labels": readings.run_labels}
        return HybridModel.of(readings.signature, self.box, pd.DataFrame(columns), diagnostics, **parts)


def _checked_glass_box(glass_box: Any, readings: Readings, priors: Any) -> GlassBox:
    x, y = readings.tables.x, readings.tables.y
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
    if labels := [name for name in box.inputs if name in readings.signature.levels]:
        raise ModelError(
            f"The glass box takes {listing(labels)}, which holds labels. Give it a column of numbers, or "
            "leave that input to the discrepancy."
        )
    box.check_inputs(x)
    return box


def _checked_draws(draws: Any, residuals: int) -> int:
    """Each draw keeps its `residuals`, and as many weights."""
    if draws is None:
        draws = 4000 if residuals <= 50 else 2000 if residuals <= 500 else 1000
    draws = whole_number(draws, "draws", least=2)
    if draws > (most := MAX_ENTRIES // max(2 * residuals, 100)):
        raise LimitError(f"{draws:,} draws on these data need over 2 GB. Ask for at most {most:,}.")
    return int(draws)
