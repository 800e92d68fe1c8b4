"""What the data determine about parameters, from a best fit, the priors and the posterior."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from bhmopt.errors import listing
from bhmopt.numerics.matrices import NO_EFFECT, scaled_spectrum
from bhmopt.predictors.report import FitReport
from bhmopt.storage import stored

_LEVELS = np.linspace(0, 1, 1001)[1:-1]
# Parameters that cancel all but a tenth of each other's effect count as collinear (Brun et al., 2001).
_COLLINEAR = 0.1
_ROWS_NAMED = 10


@stored("PriorRanges", "low high quantiles")
@dataclass(frozen=True, eq=False)
class PriorRanges:
    """Each parameter's bounds, and its prior's quantiles from 0.1% to 99.9%, as (levels, parameters)."""

    low: np.ndarray
    high: np.ndarray
    quantiles: np.ndarray

    @classmethod
    def of(cls, priors: Sequence[Any]) -> Self:
        values = [prior.value(prior.quantiles)[0] for prior in priors]
        quantiles = [np.interp(_LEVELS, (np.arange(len(own)) + 0.5) / len(own), own) for own in values]
        low, high = np.array([(prior.low, prior.high) for prior in priors]).T
        return cls(low, high, np.column_stack(quantiles))

    def at(self, *levels: float) -> np.ndarray:
        return self.quantiles[np.rint(np.array(levels) * (len(_LEVELS) + 1)).astype(int) - 1]


@dataclass(frozen=True, eq=False)
class Estimates:
    """A best fit with its Fisher information (JᵀJ / σ² for least squares), and posterior draws beside it."""

    names: tuple[str, ...]
    best: np.ndarray
    information: np.ndarray
    draws: np.ndarray
    priors: PriorRanges

    def report(
        self,
        *,
        other_fits: Sequence[np.ndarray] = (),
        suspects: pd.Index | None = None,
        sensitivity: pd.DataFrame | None = None,
        findings: Sequence[str] = (),
        notes: Sequence[str] = (),
    ) -> FitReport:
        """The report, with the caller's own `findings` and `notes` after those about the parameters."""
        names, suspects = list(self.names), pd.Index([]) if suspects is None else suspects
        table = pd.DataFrame({"best fit": self.best, "standard error": self.standard_errors}, index=names)
        table[["5%", "median", "95%"]] = np.quantile(self.draws, [0.05, 0.5, 0.95], axis=0).T
        others = pd.DataFrame(np.reshape(other_fits, (-1, len(names))), columns=names)
        loose, correlated = self._collinear_groups()
        found = [*suspect_finding(suspects), *loose, *self._prior_findings(), *self._mode_finding(others)]
        return FitReport(
            table,
            pd.DataFrame(self.correlation, names, names),
            pd.DataFrame() if sensitivity is None else sensitivity,
            others,
            suspects,
            (*found, *findings),
            (*correlated, *notes),
        )

    @cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each parameter's effect alone, and the effects and directions (columns) of their combinations."""
        units, levels, directions = scaled_spectrum(self.information)
        return units, np.sqrt(levels), directions

    @cached_property
    def _scaled_covariance(self) -> np.ndarray:
        _, effects, directions = self._spectrum
        return directions / np.maximum(effects, NO_EFFECT) ** 2 @ directions.T

    @cached_property
    def standard_errors(self) -> np.ndarray:
        """Infinite for a parameter that others can make up for exactly."""
        unit, effects, directions = self._spectrum
        free = np.sum(directions[:, effects < NO_EFFECT] ** 2, axis=1) > NO_EFFECT
        kept = effects >= NO_EFFECT
        return np.where(free, np.inf, np.linalg.norm(directions[:, kept] / effects[kept], axis=1) / unit)

    @property
    def correlation(self) -> np.ndarray:
        sd = np.sqrt(np.diag(self._scaled_covariance))
        return np.clip(self._scaled_covariance / sd / sd[:, None], -1, 1)

    def _collinear_groups(self) -> tuple[list[str], list[str]]:
        """Sentences on the groups that the data cannot separate, and on those that are merely correlated."""
        unit, effects, directions = self._spectrum
        weak = directions[:, effects < _COLLINEAR]
        projection, loose, correlated = weak @ weak.T, [], []
        count, labels = connected_components(np.abs(projection) > _COLLINEAR / 2)
        for group in (np.flatnonzero(labels == label) for label in range(count)):
            if len(group) < 2:
                continue
            names = _joined([repr(self.names[i]) for i in group])
            # An error of half the value leaves even the sign of a parameter open.
            if (self.standard_errors[group] > np.abs(self.best[group]) / 2).any():
                variances, axes = np.linalg.eigh(self._scaled_covariance[np.ix_(group, group)])
                step = axes[:, -1] * np.sqrt(variances[-1]) / unit[group]
                loose.append(
                    f"The data cannot separate {names}: {self._trade_off(group, step)} barely changes the "
                    "fit. Fix one of them, or add data at other conditions."
                )
            else:
                correlated.append(f"The estimates of {names} are strongly correlated, so use them together.")
        return loose, correlated

    def _trade_off(self, group: np.ndarray, step: np.ndarray) -> str:
        """The move `step` in words, shortened so that it changes no parameter by over a tenth."""
        size = np.maximum(np.abs(self.best[group]), np.median(np.abs(self.draws[:, group]), axis=0))
        step = step * np.sign(step[0] or 1) / max(1, 10 * np.abs(step / size).max())
        return _joined(
            [
                f"{'raising' if move > 0 else 'lowering'} {self.names[i]!r} by {abs(move):.2g}"
                for i, move in zip(group, step, strict=True)
            ]
        )

    def _prior_findings(self) -> Iterator[str]:
        priors, posterior = self.priors, np.quantile(self.draws, [0.05, 0.25, 0.75, 0.95], axis=0)
        prior_levels = np.array(
            [
                np.interp(own, quantiles, _LEVELS)
                for own, quantiles in zip(posterior.T, priors.quantiles.T, strict=True)
            ]
        ).T
        # The posterior's 90% interval holds over half of the prior, so the data have not even halved it.
        decided = prior_levels[-1] - prior_levels[0] > 0.5
        for i, name in enumerate(self.names):
            if finding := self._conflict(i, posterior[:, i]):
                yield f"The data press {name!r} against {finding}. Widen the prior, if the physics allows."
                decided[i] = False
        if decided.any():
            names = _joined([repr(name) for name in np.array(self.names)[decided].tolist()])
            yield (
                f"The prior decides the answer for {names}, since the data narrow it by less than half. "
                "Check that it states what you know, or add data."
            )

    def _conflict(self, i: int, posterior: np.ndarray) -> str | None:
        """The edge of parameter `i`'s prior that holds it back, in words."""
        best, error, quantiles = self.best[i], self.standard_errors[i], self.priors.quantiles[:, i]
        middle = len(quantiles) // 2
        for side, sign, bound, outer, inner, near in (
            ("lower", -1, self.priors.low[i], quantiles[0], quantiles[9], posterior[0]),
            ("upper", 1, self.priors.high[i], quantiles[-1], quantiles[-10], posterior[-1]),
        ):
            # The draws beside the bound are at least half as dense as those in the middle.
            piled = abs(bound - near) < (posterior[2] - posterior[1]) / 5
            at_bound = abs(bound - best) <= 1e-6 * (posterior[-1] - posterior[0])
            if at_bound and piled and np.isfinite(error):
                return f"the {side} bound of its prior, {bound:g}"
            thin_tail = abs(outer - inner) > 5 * (quantiles[middle + 9] - quantiles[middle])
            if thin_tail and sign * (best - outer) > 2 * error:
                return f"the {side} tail of its prior: alone they give {best:.4g}, beyond 99.9% of the prior"
        return None

    def _mode_finding(self, others: pd.DataFrame) -> Iterator[str]:
        if len(others):
            gaps = np.abs(others.iloc[0] - self.best) * self._spectrum[0]
            moved = others.columns[gaps > gaps.max() / 10]
            values = _joined([f"{name} = {others.iloc[0][name]:.4g}" for name in moved])
            yield (
                f"The fit has another mode: {values} fits about as well as the best fit. If the physics "
                "rules one of them out, narrow the priors."
            )


def suspect_finding(suspects: pd.Index) -> list[str]:
    if not len(suspects):
        return []
    more = f" and {len(suspects) - _ROWS_NAMED} more" if len(suspects) > _ROWS_NAMED else ""
    labels = listing(
        label if isinstance(label, int) else str(label) for label in suspects[:_ROWS_NAMED].tolist()
    )
    subject = f"Row {labels} holds a value" if len(suspects) == 1 else f"Rows {labels}{more} hold values"
    return [f"{subject} far from all the others, which the fit ignores. Check for a typo or a failed sensor."]


def _joined(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
