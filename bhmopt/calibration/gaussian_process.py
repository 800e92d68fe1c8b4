"""A Gaussian process, with hyperparameters that were given or learned."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.calibration.assessment.lack_of_fit import lack_of_fit
from bhmopt.calibration.assessment.sensitivity import total_effects
from bhmopt.calibration.clock import Clock
from bhmopt.calibration.updating import Refit, Updatable
from bhmopt.checks import numbers_by_name
from bhmopt.data.dataset import Dataset
from bhmopt.data.tables import numeric_table
from bhmopt.errors import ModelError, listing
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.gp.given import GivenOutput, given_model, with_rows
from bhmopt.gp.kernels import check_kernel
from bhmopt.gp.limits import check_rows
from bhmopt.gp.model import ResidualModel
from bhmopt.predictors.estimates import suspect_finding
from bhmopt.predictors.gaussians import Gaussians
from bhmopt.predictors.report import FitReport
from bhmopt.predictors.signature import Signature
from bhmopt.storage import assembled, changed, reader, stored


@stored("GaussianProcess", "signature residual_model means suspects run_labels run recipe clock")
@dataclass(frozen=True, init=False, repr=False, eq=False)
class GaussianProcess(Updatable):
    """An independent Gaussian process for each column of `Y`, given the data. `bo.fit_gp` learns one.

    The kernel is `variance` · exp(−r²/2) (`"squared_exponential"`) or
    `variance` · (1 + √5r + 5r²/3) exp(−√5r) (`"matern52"`), with r² = Σ((x − x′) / length scale)².

    Args:
        X: The inputs.
        Y: The outputs or residuals, which may have gaps. A Series or vector with no name is called `"y"`.
        mean, variance, noise_variance: A number, or a number for each output by name.
        length_scales: A length for each input by name, in its units; or such a dict for each output.
        units: Pyomo units of the columns, by name.
    """

    signature: Signature
    #: The departure from each output's mean.
    residual_model: ResidualModel
    means: np.ndarray
    #: The rows that `bo.fit_gp` left out.
    suspects: pd.Index | None = None
    run_labels: tuple[str, ...] = ()
    run: int | None = None
    #: How `bo.fit_gp` made it, for `update`.
    recipe: Refit | None = None
    clock: Clock | None = None

    def __init__(
        self,
        X: Any,
        Y: Any,
        *,
        kernel: str = "matern52",
        mean: float | Mapping[str, float] = 0.0,
        variance: float | Mapping[str, float],
        length_scales: Mapping[str, Any],
        noise_variance: float | Mapping[str, float] = 0.0,
        units: Mapping[str, Any] | None = None,
    ) -> None:
        check_kernel(kernel)
        rows = Dataset.of(X, _with_name(Y, X), allow_missing_outputs=True)
        x, y = rows.x, rows.y
        signature = Signature.of(x, list(y), units=units, levels=rows.levels)
        check_rows(int(y.count().max()))
        outputs = list(y.columns)
        means = numbers_by_name(mean, outputs, "mean")
        variances = numbers_by_name(variance, outputs, "variance", above=0)
        noises = numbers_by_name(noise_variance, outputs, "noise_variance", at_least=0)
        nested = isinstance(length_scales, Mapping) and isinstance(length_scales.get(outputs[0]), Mapping)
        described = []
        for j, name in enumerate(outputs):
            given = length_scales.get(name, {}) if nested else length_scales
            lengths = numbers_by_name(given, list(x.columns), "length_scales", above=0)
            lengths = lengths[[position for _, position, _ in signature.indicator_columns]]
            seen = y[name].notna().to_numpy()
            data = (
                signature.with_indicators(x.to_numpy())[seen],
                np.ones(seen.sum()),
                y[name].to_numpy()[None, seen],
            )
            described.append(GivenOutput(kernel, *data, lengths[None], variances[[j]], noises[[j]], means[j]))
        vars(self).update(signature=signature, residual_model=given_model(outputs, described), means=means)

    @classmethod
    def of_given(cls, signature: Signature, outputs: Sequence[GivenOutput]) -> Self:
        """The GP of `outputs`, which each have one member."""
        model = given_model(signature.outputs, outputs)
        means = np.array([output.prior_mean for output in outputs], dtype=float)
        return assembled(cls, signature=signature, residual_model=model, means=means)

    @property
    def _is_given(self) -> bool:
        """Whether it has one set of hyperparameters, and not the average over a posterior."""
        return self.residual_model.sets is not None

    @property
    def weights(self) -> np.ndarray:
        return np.ones(1)

    @property
    def identity(self) -> Hashable:
        if self._is_given:
            return super().identity
        model = self.residual_model
        return self.inputs, self.outputs, model.residuals.tobytes(), model.hyperparameters.lengths.tobytes()

    @property
    def can_update(self) -> bool:
        return super().can_update or self._is_given

    @property
    def hyperparameters(self) -> pd.DataFrame:
        """A row for each output: mean, variance, noise variance, and the length scale of each input.

        Learned ones are posterior medians, and the variances are averages over the data.
        """
        inputs = [name for name, *_ in self.signature.indicator_columns]
        medians = pd.DataFrame(self.residual_model.summary(inputs, runs=False)).median().to_numpy()
        rows = [
            [mean, sd**2, noise**2, *lengths]
            for mean, (*lengths, sd, noise) in zip(
                self.means, medians.reshape(len(self.means), -1), strict=True
            )
        ]
        columns = ["mean", "variance", "noise_variance", *(f"length_scale[{name}]" for name in inputs)]
        return pd.DataFrame(rows, index=list(self.outputs), columns=columns)

    @property
    def suspect_rows(self) -> list[Any]:
        """The labels of the rows with a wild value, which `bo.fit_gp` left out."""
        return [] if self.suspects is None else self.suspects.tolist()

    @property
    def findings(self) -> tuple[str, ...]:
        findings = suspect_finding(pd.Index(self.suspect_rows))
        if self.residual_model.edges:
            findings.append(self.residual_model.edges.finding)
        if self.recipe is not None and self.run is None:
            kept = ~self.recipe.y.index.isin(self.suspect_rows)
            findings += lack_of_fit(
                self, self.recipe.x, self.recipe.y.mul(np.where(kept, 1, np.nan), axis=0), independent=False
            )
        return tuple(findings)

    def report(self) -> FitReport:
        """The findings, the wild rows and, if `bo.fit_gp` made it, which inputs matter."""
        sensitivity = pd.DataFrame() if self.recipe is None else total_effects(self, self.recipe.x.to_numpy())
        return FitReport(
            sensitivity=sensitivity, suspects=pd.Index(self.suspect_rows), findings=self.findings
        )

    def gaussians(self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS) -> Gaussians:
        x = self.signature.with_indicators(x, xp)
        return self.residual_model.gaussians(x, self.means, None, None, xp)

    def response_covariance(
        self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS
    ) -> np.ndarray:
        u = self.signature.with_indicators(x.reshape(-1, x.shape[2]), xp).reshape(*x.shape[:2], -1)
        return self.residual_model.response_covariance(u, None, None, xp)

    def _conditioned(self, X: Any, Y: Any, options: dict[str, Any]) -> Self:
        if not self._is_given:
            return super()._conditioned(X, Y, options)
        if given := [name for name, value in options.items() if value is not None]:
            raise ModelError(f"This GP keeps its hyperparameters, so update takes no {listing(given)}.")
        signature = self.signature
        x = numeric_table(X, "X", columns=self.inputs, keep_empty_rows=True, levels=signature.levels)
        y = numeric_table(
            _with_name(Y, X), "Y", columns=self.outputs, allow_missing=True, keep_empty_rows=True
        )
        rows = Dataset.of(x, y.dropna(axis=1, how="all"), allow_missing_outputs=True)
        residuals = rows.y.reindex(columns=list(self.outputs)).to_numpy() - self.means
        model = with_rows(self.residual_model, signature.with_indicators(rows.x.to_numpy()), residuals)
        return changed(self, signature=signature.covering(rows.x), residual_model=model)

    def _report(self) -> list[str | pd.DataFrame]:
        model = self.residual_model
        size = f"{model.kernel} kernel on {max(len(rows.u) for rows in model.rows)} distinct rows"
        size += self.occasion and f", for {self.occasion}"
        return [*super()._report(), size, self.hyperparameters, *self.findings]


@reader("GaussianProcess", last_version=2)
def _older_gp(
    processes: tuple[GivenOutput, ...],
    residual_model: ResidualModel | None = None,
    means: np.ndarray | None = None,
    **kept: Any,
) -> GaussianProcess:
    """Given hyperparameters had a process for each output in place of a residual model."""
    if processes:
        return GaussianProcess.of_given(kept["signature"], processes)
    return assembled(GaussianProcess, residual_model=residual_model, means=means, **kept)


def _with_name(Y: Any, X: Any) -> Any:
    """Residuals often lose their name in the subtraction that makes them."""
    if isinstance(Y, np.ndarray) and Y.ndim == 1:
        Y = pd.Series(Y, index=X.index if isinstance(X, pd.DataFrame) and len(X) == len(Y) else None)
    return Y.rename("y") if isinstance(Y, pd.Series) and Y.name is None else Y
