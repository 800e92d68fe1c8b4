"""A glass box with uncertain parameters, plus a Gaussian process for what it gets wrong."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.calibration.assessment.calibration import (
    CalibrationRecord,
    calibration_findings,
    calibration_report,
)
from bhmopt.calibration.clock import Clock
from bhmopt.calibration.gaussian_process import GaussianProcess
from bhmopt.calibration.traces import read_draws
from bhmopt.calibration.updating import Refit, Updatable
from bhmopt.checks import numbers_by_name
from bhmopt.errors import ModelError, listing
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.gp.arrays import of_members, stacked
from bhmopt.gp.given import GivenOutput, given_model
from bhmopt.gp.model import ResidualModel
from bhmopt.gp.variation import ParameterVariation
from bhmopt.inference.diagnostics import Diagnostics
from bhmopt.physics.base import GlassBox
from bhmopt.physics.function import as_glass_box, with_own_units
from bhmopt.predictors.gaussians import Gaussians
from bhmopt.predictors.report import FitReport
from bhmopt.predictors.signature import Signature
from bhmopt.storage import assembled, changed, reader, stored


@stored(
    "HybridModel",
    "signature glass_box samples sample_names diagnostics residual_model variation run_labels run "
    "discrepancy noise_variances record recipe clock",
)
@dataclass(frozen=True, init=False, repr=False, eq=False)
class HybridModel(Updatable):
    """y = η(x, θ) + δ(x) + ε, with one Gaussian for each posterior draw. `bo.calibrate` learns one.

    Args:
        glass_box: η, as a function of inputs and parameters by name, or a `bo.EquationModel`.
        draws: Equally weighted draws of θ: a DataFrame, or a trace from PyMC or ArviZ.
        discrepancy: δ and ε, as a `bo.GaussianProcess` on the residuals. Outputs that it lacks get no δ.
        noise_variance: The variance of ε for outputs with no δ: a number, or a number for each by name.
        inputs: The inputs' names, needed only for a function of `**values` whose inputs δ does not name.
        units: Pyomo units of the inputs and outputs, by name.
    """

    signature: Signature
    glass_box: GlassBox
    #: The draws, as (draws, columns). The glass box's parameters come first, in its order.
    samples: np.ndarray
    sample_names: tuple[str, ...]
    #: None for draws that the user brought.
    diagnostics: Diagnostics | None
    #: What the joint method learned besides θ.
    residual_model: ResidualModel | None = None
    variation: ParameterVariation | None = None
    run_labels: tuple[str, ...] = ()
    run: int | None = None
    #: With no `residual_model`: a discrepancy that all draws share, which adds to the outputs that it names,
    #: and each output's noise variance besides that one's, by draw or for all draws.
    discrepancy: GaussianProcess | None = None
    noise_variances: tuple[np.ndarray, ...] = ()
    record: CalibrationRecord | None = None
    #: How `bo.calibrate` made it, for `update`.
    recipe: Refit | None = None
    clock: Clock | None = None

    def __init__(
        self,
        glass_box: GlassBox | Callable[..., Any],
        *,
        draws: Any,
        discrepancy: GaussianProcess | None = None,
        noise_variance: float | Mapping[str, float] | None = None,
        inputs: Sequence[str] | None = None,
        units: Mapping[str, Any] | None = None,
    ) -> None:
        if discrepancy is not None and not isinstance(discrepancy, GaussianProcess):
            raise ModelError(f"discrepancy must be a bo.GaussianProcess, not {type(discrepancy).__name__}.")
        table, glass_box, own = read_draws(draws, GlassBox.of(glass_box))
        dropped = [
            name
            for name in getattr(draws, "posterior", table)
            if str(name).startswith(("noise_sd[", "discrepancy_sd["))
        ]
        if dropped and discrepancy is None and noise_variance is None:
            raise ModelError(
                f"These draws come from a calibration that also learned {listing(dropped)}, which a model of "
                "the parameters alone would drop, and so be over-confident. To join units, feed one block's "
                "output(...) to the next. To drop them on purpose, give noise_variance=."
            )
        noise_variance = 0.0 if noise_variance is None else noise_variance
        known = discrepancy.signature if discrepancy else Signature((), ())
        names = tuple(dict.fromkeys([*known.inputs, *(own if inputs is None else inputs)]))
        box = as_glass_box(glass_box, names, list(table.columns), (*known.outputs, "y")[0])
        if not box.parameters:
            raise ModelError(f"The glass box uses none of the columns of draws, {listing(table.columns)}.")
        box = box.focused(table[list(box.parameters)].to_numpy())
        if unknown := [name for name in known.outputs if name not in box.outputs]:
            raise ModelError(
                f"The discrepancy has the output {listing(unknown)}, "
                f"but the glass box has {listing(box.outputs)}."
            )
        plain = [name for name in box.outputs if name not in known.outputs]
        if noise_variance and not plain:
            raise ModelError("The discrepancy has its own noise_variance, so leave this one out.")
        noise = numbers_by_name(noise_variance, plain, "noise_variance", at_least=0)
        table = table[list(dict.fromkeys([*box.parameters, *table.columns]))]
        signature = replace(known, inputs=names, outputs=box.outputs)
        vars(self).update(
            signature=with_own_units(signature.with_units({**known.units, **(units or {})}), box),
            glass_box=box,
            samples=table.to_numpy(),
            sample_names=tuple(table.columns),
            noise_variances=tuple(
                noise[[plain.index(name)]] if name in plain else np.zeros(1) for name in box.outputs
            ),
            diagnostics=None,
            discrepancy=discrepancy,
        )

    @classmethod
    def of(
        cls,
        signature: Signature,
        glass_box: GlassBox,
        draws: pd.DataFrame,
        diagnostics: Diagnostics,
        **parts: Any,
    ) -> Self:
        """The model made of these parts, which calibration has already checked."""
        parts |= {"samples": draws.to_numpy(), "sample_names": tuple(draws)}
        return assembled(cls, signature=signature, glass_box=glass_box, diagnostics=diagnostics, **parts)

    @property
    def weights(self) -> np.ndarray:
        return np.full(len(self.samples), 1 / len(self.samples))

    @property
    def members_are_draws(self) -> bool:
        return True

    @property
    def needs_solve(self) -> bool:
        return self.glass_box.needs_solve

    @property
    def draws(self) -> pd.DataFrame:
        """One equally weighted posterior draw a row: the parameters, then any sampled hyperparameters."""
        return pd.DataFrame(self.samples, columns=list(self.sample_names), copy=True)

    @property
    def shared_discrepancy(self) -> GaussianProcess | None:
        """The discrepancy, if each output has one that all draws share, as in the sequential scheme."""
        gp = self.discrepancy
        if gp is None or set(gp.outputs) != set(self.outputs):
            return None
        # δ itself is a plain Gaussian, even where it adds to a logarithm.
        signature = self.signature.without(self.inputs[len(gp.inputs) :])
        signature = replace(signature, outputs=gp.outputs, log_outputs=())
        return assembled(
            GaussianProcess, signature=signature, residual_model=gp.residual_model, means=gp.means
        )

    def average_run(self) -> Self:
        average = super().average_run()
        if average is self or self.variation is None:
            return average
        return changed(average, variation=replace(self.variation, run_shifts=0 * self.variation.run_shifts))

    def with_units(self, units: Mapping[str, Any]) -> Self:
        return changed(self, signature=with_own_units(super().with_units(units).signature, self.glass_box))

    @property
    def identity(self) -> Hashable:
        # Two models made from one table of draws may well stand for two things, such as two feeds.
        return id(self.samples) if self.diagnostics is None else (self.outputs, self.samples.tobytes())

    @property
    def findings(self) -> tuple[str, ...]:
        return calibration_findings(self)

    @property
    def suspect_rows(self) -> list[Any]:
        return [] if self.record is None else self.record.y.index[self.record.wild.any(axis=1)].tolist()

    def check_inputs(self, X: pd.DataFrame) -> None:
        self.glass_box.check_inputs(X)

    def report(self) -> FitReport:
        """The least-squares fit, and what the data and priors can and cannot say, in plain sentences."""
        return calibration_report(self)

    def to_arviz(self) -> Any:
        """The draws as an ArviZ trace, with one variable for each column of `draws`."""
        with warnings.catch_warnings():
            # ArviZ 0.23 announces its successor, which bhmopt also supports.
            warnings.simplefilter("ignore", FutureWarning)
            import arviz

        chains = self.diagnostics.chains if self.diagnostics else 1
        posterior = {name: column.to_numpy().reshape(chains, -1) for name, column in self.draws.items()}
        if int(arviz.__version__.split(".")[0]) < 1:
            return arviz.from_dict(posterior=posterior)
        return arviz.from_dict({"posterior": posterior})

    def glass_box_values(
        self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS
    ) -> np.ndarray:
        """η(x, θ) for each of `members`, of shape (members, points, outputs), in physical units."""
        box, rows = self.glass_box, slice(None) if members is None else members
        theta = self.samples[rows, : len(box.parameters)]
        if self.variation is None:
            return self._values(x, theta, xp)
        columns = self.signature.with_indicators(x, xp)
        return self.variation.values(
            lambda points, own: self._values(x[points], own, xp), columns, theta, rows, self.run, xp
        )

    def gaussians(self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS) -> Gaussians:
        values = self.glass_box_values(x, members, xp)
        if self.glass_box.is_exact:
            return self._around(values, x, members, xp)
        variances = self._glass_box_errors(x[:, None], values, xp)[..., 0, 0]
        error = Gaussians.independent(values, variances, np.zeros((1, 1, 1))).model_covariance
        gaussians = self._around(values, x, members, xp)
        return replace(gaussians, model_covariance=gaussians.model_covariance + error)

    def _glass_box_errors(self, x: np.ndarray, values: np.ndarray, xp: Algebra) -> np.ndarray:
        """As `response_covariance`, for the glass box's own error in its `values`."""
        box = self.glass_box
        settings = x[..., [self.inputs.index(name) for name in box.inputs]]
        errors = [
            box.error_in_groups(settings, values[..., j], name, xp, relative=self.signature.logarithmic[j])
            for j, name in enumerate(self.outputs)
        ]
        return np.stack(np.broadcast_arrays(*errors), axis=2)

    def _around(self, mean: np.ndarray, x: np.ndarray, members: np.ndarray | None, xp: Algebra) -> Gaussians:
        """The Gaussians, given the glass box's values."""
        log = self.signature.logarithmic
        with np.errstate(all="ignore"):
            mean[..., log] = xp.log(mean[..., log])
        if (model := self.residual_model) is not None:
            columns = self.signature.with_indicators(x, xp)
            return model.gaussians(columns, mean, self._reference(model, x, xp), members, xp)
        noise = stacked([of_members(variance, members)[:, None] for variance in self.noise_variances], xp)
        gaussians = Gaussians.independent(mean, stacked([np.zeros((1, 1))] * len(self.outputs), xp), noise)
        if (gp := self.discrepancy) is not None:
            # The discrepancy's inputs come first; the glass box may have more.
            added = gp.gaussians(x[:, : len(gp.inputs)], None, xp)
            gaussians = gaussians.plus(added, [self.outputs.index(name) for name in gp.outputs])
        return replace(gaussians, mean=xp.named("hybrid_mean", gaussians.mean))

    def _reference(self, model: ResidualModel, x: np.ndarray, xp: Algebra) -> np.ndarray | None:
        """The glass box at the parameters that shape the residuals, if any do."""
        return None if model.reference is None else self._values(x, model.reference[None], xp)[0]

    def _values(self, x: np.ndarray, theta: np.ndarray, xp: Algebra) -> np.ndarray:
        box = self.glass_box
        values = box.values(x[:, [self.inputs.index(name) for name in box.inputs]], theta, xp)
        return values[..., [box.outputs.index(name) for name in self.outputs]]

    def response_covariance(
        self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS
    ) -> np.ndarray:
        covariance = self._residual_covariance(x, members, xp)
        if self.glass_box.is_exact:
            return covariance
        values = self.glass_box_values(x.reshape(-1, x.shape[2]), members, xp)
        return covariance + self._glass_box_errors(x, values, xp)

    def _residual_covariance(self, x: np.ndarray, members: np.ndarray | None, xp: Algebra) -> np.ndarray:
        if (model := self.residual_model) is not None:
            flat = x.reshape(-1, x.shape[2])
            u = self.signature.with_indicators(flat, xp).reshape(*x.shape[:2], -1)
            return model.response_covariance(u, self._reference(model, flat, xp), members, xp)
        parts = [np.zeros((1, len(x), x.shape[1], x.shape[1]))] * len(self.outputs)
        if (gp := self.discrepancy) is not None:
            shared = gp.response_covariance(x[..., : len(gp.inputs)], None, xp)
            for j, name in enumerate(gp.outputs):
                parts[self.outputs.index(name)] = shared[:, :, j]
        return np.stack(np.broadcast_arrays(*parts), axis=2)

    def _report(self) -> list[str | pd.DataFrame]:
        summary = self.draws.quantile([0.05, 0.5, 0.95]).set_axis(["5%", "median", "95%"]).T
        parts: list[str | pd.DataFrame] = [
            *super()._report(),
            f"{len(self.samples):,} posterior draws" + (self.occasion and f", for {self.occasion}"),
            summary,
        ]
        if self.diagnostics:
            parts.append(f"{self.diagnostics}.")
        if about_glass_box := self.glass_box.summary():
            parts.append(about_glass_box)
        if self.has_discrepancy:
            parts.append(
                "The parameters tune an imperfect model, and are not estimates of physical constants."
            )
        return [*parts, *self.findings]

    @property
    def has_discrepancy(self) -> bool:
        model = self.residual_model
        if model is not None:
            return model.kernel is not None and bool(model.hyperparameters.amplitudes.any())
        return self.discrepancy is not None


@reader("HybridModel", last_version=2)
def _older_hybrid(
    errors: tuple[GivenOutput | np.ndarray, ...],
    learned_discrepancy: GaussianProcess | None = None,
    **kept: Any,
) -> HybridModel:
    """Each output had a process, on the first of the inputs, or else its noise variance."""
    signature = kept["signature"]
    by_output = dict(zip(signature.outputs, errors, strict=False))
    processes = {name: error for name, error in by_output.items() if isinstance(error, GivenOutput)}
    noise = tuple(np.zeros(1) if name in processes else error for name, error in by_output.items())
    hybrid = assembled(HybridModel, discrepancy=learned_discrepancy, noise_variances=noise, **kept)
    if not processes:
        return hybrid
    outputs = list(processes.values())
    if len(outputs[0].residuals) > 1:
        return changed(hybrid, residual_model=given_model(signature.outputs, outputs), noise_variances=())
    last_input = signature.indicator_columns[outputs[0].x.shape[1] - 1][1]
    used = signature.without(signature.inputs[last_input + 1 :])
    used = replace(used, outputs=tuple(processes), log_outputs=())
    return changed(hybrid, discrepancy=GaussianProcess.of_given(used, outputs))
