"""The options that `update` repeats. The docstrings of `fit_gp` and `calibrate` describe them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bhmopt.calibration.sampling.draws import SAMPLERS
from bhmopt.checks import one_of
from bhmopt.errors import ModelError, listing
from bhmopt.gp.kernels import check_kernel


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    input_bounds: Mapping[str, tuple[float, float]] | None
    kernel: Any
    detection_limits: Mapping[str, tuple[float | None, float | None]] | None
    positive: bool | str | Sequence[str]
    robust: bool
    seed: int | None

    def __post_init__(self) -> None:
        one_of(self.robust, "robust", (True, False))


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions(FitOptions):
    """The kernel, the sampler and the draws are None until they are chosen."""

    priors: Mapping[str, Any]
    varies: str | Sequence[str]
    method: str
    sampler: Any
    draws: Any
    discrepancy: bool | str | Sequence[str]
    hyperparameters: str | None
    time_limit: float | None

    @property
    def joint(self) -> bool:
        return self.method == "joint"

    @property
    def additive(self) -> bool:
        """Whether a discrepancy adds to the outputs."""
        return isinstance(self.discrepancy, bool | np.bool_) and bool(self.discrepancy)

    @property
    def by_inputs(self) -> tuple[str, ...]:
        """The parameters that depend on the inputs."""
        if isinstance(self.discrepancy, bool | np.bool_):
            return ()
        return _parameter_names("discrepancy", self.discrepancy, self.priors)

    @property
    def by_run(self) -> tuple[str, ...]:
        """The parameters that the user lets differ between runs."""
        return _parameter_names("varies", self.varies, self.priors)

    def with_defaults(self, *, has_runs: bool) -> Self:
        """These options, checked, with the method's own choices where the user made none."""
        sampler = self.sampler or "importance"
        kernel = self.kernel or ("matern52" if self.joint else "squared_exponential")
        one_of(self.method, "method", ("joint", "sequential"))
        one_of(sampler, "sampler", SAMPLERS)
        check_kernel(kernel)
        one_of(self.hyperparameters, "hyperparameters", (None, "sampled", "shared"))
        if self.by_run and not has_runs:
            raise ModelError("varies= gives parameters a value in each run, so it needs runs=.")
        if (self.by_inputs or has_runs) and not self.joint:
            raise ModelError(
                'The sequential scheme has no runs and no discrepancy in parameters. Use method="joint".'
            )
        return replace(self, sampler=sampler, kernel=kernel, robust=self.robust and self.joint)


def _parameter_names(option: str, given: Any, priors: Any) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given
    if (
        not isinstance(names, Collection)
        or isinstance(names, Mapping)
        or not all(isinstance(name, str) for name in names)
    ):
        also = "True, False or " if option == "discrepancy" else ""
        raise ModelError(f"{option} must be {also}a list of parameters' names, not {given!r}.")
    if isinstance(priors, Mapping) and (unknown := [name for name in names if name not in priors]):
        raise ModelError(f"{option} names {listing(unknown)}, but the parameters are {listing(priors)}.")
    return tuple(sorted(set(names)))
