"""A glass box with uncertain parameters, plus a Gaussian process for what it gets wrong."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.errors import ModelError, listing
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.gp.arrays import of_members, stacked
from bhmopt.predictors.assessment.calibration import (
    CalibrationRecord,
    calibration_findings,
    calibration_report,
)
from bhmopt.predictors.assessment.report import FitReport
from bhmopt.predictors.gaussians import Gaussians
from bhmopt.predictors.glass_boxes.emulator import Emulator
from bhmopt.predictors.glass_boxes.function import GlassBox, SelfChecking, as_glass_box, with_own_units
from bhmopt.predictors.gp import GaussianProcess, numbers_by_name
from bhmopt.predictors.process import Process
from bhmopt.predictors.residuals.model import ResidualModel
from bhmopt.predictors.residuals.variation import ParameterVariation
from bhmopt.predictors.signature import Signature
from bhmopt.predictors.traces import read_draws
from bhmopt.predictors.updating import Refit, Updatable
from bhmopt.storage import stored


@stored(
    "Diagnostics",
    "sampler effective_draws modes evaluations failed_evaluations chains pareto_k r_hat divergences "
    "hyperparameter_sets hyperparameter_draws",
)
@dataclass(frozen=True)
class Diagnostics:
    """How a posterior was sampled, and the checks that it passed."""

    #: "importance", "tempering", "metropolis", "hamiltonian" or "nuts".
    sampler: str
    #: How many independent draws would estimate a mean as well.
    effective_draws: float
    #: How many peaks of the posterior the sampler started from. A flat ridge may count as several.
    modes: int = 1
    #: How often the glass box was evaluated on the data, and how often it gave no finite value.
    evaluations: int = 0
    failed_evaluations: int = 0
    chains: int = 1
    pareto_k: float | None = None
    r_hat: float | None = None
    divergences: int | None = None
    #: How many sets of hyperparameters the draws share, and how many independent draws they stand for.
    hyperparameter_sets: int | None = None
    hyperparameter_draws: float | None = None

    def __str__(self) -> str:
        check = f"R̂ {self.r_hat:.3f}" if self.pareto_k is None else f"Pareto k {self.pareto_k:.2f}"
        text = f"Sampler: {self.sampler}, {self.effective_draws:,.0f} effective draws, {check}"
        if self.hyperparameter_sets:
            sets, pool = self.hyperparameter_sets, self.hyperparameter_draws
            text += f". Sets of hyperparameters: {sets:,}, chosen from {pool:,.0f} effective draws"
        if self.failed_evaluations:
            text += (
                f". The glass box had no value for {self.failed_evaluations:,} of {self.evaluations:,} "
                "proposed parameter sets, which the posterior excludes"
            )
        return text


@stored(
    "HybridModel",
    "signature glass_box samples sample_names errors diagnostics residual_model variation run_labels run "
    "learned_discrepancy record recipe",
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
    #: For each output its discrepancy or, if it has none, its noise variance by draw. Empty if there is a
    #: `residual_model`.
    errors: tuple[Process | np.ndarray, ...]
    #: None for draws that the user brought.
    diagnostics: Diagnostics | None
    #: What the joint method learned besides θ.
    residual_model: ResidualModel | None = None
    variation: ParameterVariation | None = None
    run_labels: tuple[str, ...] = ()
    run: int | None = None
    #: A discrepancy from `bo.fit_gp` that the user brought. It adds to the outputs that it names.
    learned_discrepancy: GaussianProcess | None = None
    record: CalibrationRecord | None = None
    #: How `bo.calibrate` made it, for `update`.
    recipe: Refit | None = None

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
        table, glass_box, own = read_draws(draws, glass_box)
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
        learned = discrepancy if discrepancy and discrepancy.residual_model else None
        given = discrepancy.processes if discrepancy else ()
        processes = (
            dict(zip(known.outputs, given, strict=True))
            if learned is None
            else dict.fromkeys(known.outputs, np.zeros(1))
        )
        names = tuple(dict.fromkeys([*known.inputs, *(own if inputs is None else inputs)]))
        box = as_glass_box(glass_box, names, list(table.columns), (*known.outputs, "y")[0])
        if not box.parameters:
            raise ModelError(f"The glass box uses none of the columns of draws, {listing(table.columns)}.")
        if isinstance(box, Emulator):
            box = box.focused(table[list(box.parameters)].to_numpy())
        if unknown := [name for name in known.outputs if name not in box.outputs]:
            raise ModelError(
                f"The discrepancy has the output {listing(unknown)}, "
                f"but the glass box has {listing(box.outputs)}."
            )
        plain = [name for name in box.outputs if name not in processes]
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
            errors=tuple(
                noise[[plain.index(name)]] if name in plain else processes[name] for name in box.outputs
            ),
            diagnostics=None,
            learned_discrepancy=learned,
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
        hybrid = cls.__new__(cls)
        vars(hybrid).update(signature=signature, glass_box=glass_box, **{"errors": (), **parts})
        vars(hybrid).update(samples=draws.to_numpy(), sample_names=tuple(draws), diagnostics=diagnostics)
        return hybrid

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
        shared = [error for error in self.errors if isinstance(error, Process) and len(error.residuals) == 1]
        if (own := self.learned_discrepancy) and own.outputs == self.outputs:
            return GaussianProcess.of(
                replace(own.signature, log_outputs=()), (), residual_model=own.residual_model, means=own.means
            )
        if len(shared) < len(self.outputs):
            return None
        inputs = self.inputs[: 1 + self.signature.indicator_columns[shared[0].x.shape[1] - 1][1]]
        # δ itself is a plain Gaussian, even where it adds to a logarithm.
        return GaussianProcess.of(replace(self.signature, inputs=inputs, log_outputs=()), shared)

    def with_units(self, units: Mapping[str, Any]) -> Self:
        twin = super().with_units(units)
        vars(twin).update(signature=with_own_units(twin.signature, self.glass_box))
        return twin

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
        if isinstance(self.glass_box, SelfChecking):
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
        box, values = self.glass_box, self.glass_box_values(x, members, xp)
        if not isinstance(box, Emulator):
            return self._around(values, x, members, xp)
        own, links = x[:, [self.inputs.index(name) for name in box.inputs]], self.signature.logarithmic
        variances = [
            box.error_variance(own, values[..., j], name, xp, relative=links[j])
            for j, name in enumerate(self.outputs)
        ]
        gaussians = self._around(values, x, members, xp)
        error = Gaussians.independent(values, stacked(variances, xp), np.zeros((1, 1, 1))).model_covariance
        return replace(gaussians, model_covariance=gaussians.model_covariance + error)

    def _around(self, mean: np.ndarray, x: np.ndarray, members: np.ndarray | None, xp: Algebra) -> Gaussians:
        """The Gaussians, given the glass box's values."""
        log = self.signature.logarithmic
        with np.errstate(all="ignore"):
            mean[..., log] = xp.log(mean[..., log])
        columns = self.signature.with_indicators(x, xp)
        if (model := self.residual_model) is not None:
            reference = None if model.reference is None else self._values(x, model.reference[None], xp)[0]
            return model.gaussians(columns, mean, reference, members, xp)
        variances, noises = [], []
        for output, error in enumerate(self.errors):
            if isinstance(error, Process):
                # The discrepancy's inputs come first; the glass box may have more.
                offset, variance, noise = error.predict(columns[:, : error.x.shape[1]], members, xp)
                mean[..., output] += offset
            else:
                variance, noise = np.zeros((1, 1)), of_members(error, members)[:, None]
            variances.append(variance)
            noises.append(noise)
        own = Gaussians.independent(mean, stacked(variances, xp), stacked(noises, xp))
        if (gp := self.learned_discrepancy) is not None:
            own = own.plus(
                gp.gaussians(x[:, : len(gp.inputs)], None, xp),
                [self.outputs.index(name) for name in gp.outputs],
            )
        return replace(own, mean=xp.named("hybrid_mean", own.mean))

    def _values(self, x: np.ndarray, theta: np.ndarray, xp: Algebra) -> np.ndarray:
        box = self.glass_box
        values = box.values(x[:, [self.inputs.index(name) for name in box.inputs]], theta, xp)
        return values[..., [box.outputs.index(name) for name in self.outputs]]

    def response_covariance(
        self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS
    ) -> np.ndarray:
        box, covariance = self.glass_box, self._residual_covariance(x, members, xp)
        if not isinstance(box, Emulator):
            return covariance
        own, links = x[..., [self.inputs.index(name) for name in box.inputs]], self.signature.logarithmic
        values = self.glass_box_values(x.reshape(-1, x.shape[2]), members, xp)
        errors = [
            box.error_in_groups(own, values[..., j], name, xp, relative=links[j])
            for j, name in enumerate(self.outputs)
        ]
        return covariance + np.stack(np.broadcast_arrays(*errors), axis=2)

    def _residual_covariance(self, x: np.ndarray, members: np.ndarray | None, xp: Algebra) -> np.ndarray:
        u = self.signature.with_indicators(x.reshape(-1, x.shape[2]), xp).reshape(*x.shape[:2], -1)
        if (model := self.residual_model) is not None:
            flat = x.reshape(-1, x.shape[2])
            reference = None if model.reference is None else self._values(flat, model.reference[None], xp)[0]
            return model.response_covariance(u, reference, members, xp)
        none = np.zeros((1, len(x), x.shape[1], x.shape[1]))
        parts = [
            error.covariance(u[..., : error.x.shape[1]], members, xp) if isinstance(error, Process) else none
            for error in self.errors
        ]
        if (gp := self.learned_discrepancy) is not None:
            learned = gp.response_covariance(x[..., : len(gp.inputs)], None, xp)
            for j, name in enumerate(gp.outputs):
                parts[self.outputs.index(name)] = learned[:, :, j]
        return np.stack(np.broadcast_arrays(*parts), axis=2)

    def _report(self) -> list[str | pd.DataFrame]:
        summary = self.draws.quantile([0.05, 0.5, 0.95]).set_axis(["5%", "median", "95%"]).T
        about = "a new run" if self.run is None else f"the run {self.run_labels[self.run]!r}"
        parts: list[str | pd.DataFrame] = [
            *super()._report(),
            f"{len(self.samples):,} posterior draws" + (f", for {about}" if self.run_labels else ""),
            summary,
        ]
        if self.diagnostics:
            parts.append(f"{self.diagnostics}.")
        if isinstance(self.glass_box, Emulator):
            parts.append(self.glass_box.summary())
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
        return bool(self.learned_discrepancy) or any(isinstance(error, Process) for error in self.errors)
