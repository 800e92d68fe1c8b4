"""A predictor as one joint Gaussian over its responses, which a simulated reading updates in closed form."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import erf

from bhmopt.calibration.runs import WithRuns
from bhmopt.errors import ModelError
from bhmopt.networks.network import Network
from bhmopt.numerics.compression import stratified
from bhmopt.predictors.base import Predictor

#: Members that give means and variances, and the few that give the correlation between two inputs.
MEMBERS, _CORRELATED_MEMBERS = 256, 12
_MATCHED_MEMBERS = 4096
#: A point has no value if more than this share of the members have none.
_MOST_MISSING = 0.05
# Keeps the covariance of readings without noise positive definite.
_JITTER = 1e-9
_MOST_ENTRIES = 2_000_000


@dataclass(frozen=True)
class Marginals:
    """What is believed at the inputs `x`, on the log scale for positive outputs. Points come first."""

    x: np.ndarray
    #: NaN where the predictor has no value.
    mean: np.ndarray
    #: (points, outputs, members). Their products are the covariance between members.
    deviations: np.ndarray
    #: Of the part within members that lasts from run to run.
    std: np.ndarray
    #: (points, outputs, outputs): of the response, and of the noise.
    covariance: np.ndarray
    noise: np.ndarray

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __len__(self) -> int:
        return len(self.x)

    def __add__(self, other: Self) -> Self:
        pairs = ([getattr(part, field.name) for part in (self, other)] for field in fields(self))
        return type(self)(*map(np.concatenate, pairs))

    @property
    def is_finite(self) -> np.ndarray:
        return np.isfinite(self.mean).all(axis=1)


class JointBelief:
    """The mixture's mean and correlations. Its spread is that of a Gaussian with the same mean absolute
    deviation, since the variance of a heavy-tailed posterior says little about its 95% quantile.
    """

    def __init__(self, predictor: Predictor, members: int = MEMBERS) -> None:
        self.predictor, self.lasting = predictor, _without_run_effects(predictor)
        self.members, self.weights = representatives(predictor, members)
        self._mean_weights = self.weights

    def match_means(self, x: np.ndarray) -> None:
        """Reweight the members, to give the mean of the whole posterior at `x`, and nearly elsewhere."""
        everyone, weights = representatives(self.predictor, _MATCHED_MEMBERS)
        if len(everyone) <= len(self.members):
            return
        own, whole = (
            self.predictor.gaussians(x, rows).mean.reshape(len(rows), -1) for rows in (self.members, everyone)
        )
        kept = np.isfinite(whole).all(axis=0) & np.isfinite(own).all(axis=0) & (np.ptp(own, axis=0) > 0)
        if kept.any():
            own, target = own[:, kept], weights @ whole[:, kept]
            gaps, sizes = own - self.weights @ own, own.std(axis=0)
            change = np.linalg.lstsq((gaps / sizes).T, (target - self.weights @ own) / sizes, rcond=0.02)[0]
            self._mean_weights = self.weights + change

    def at(self, x: np.ndarray) -> Marginals:
        means, within, noise = self._moments(self.predictor, x)
        means_kept, within_kept = means, within
        if self.lasting is not self.predictor:
            means_kept, within_kept, _ = self._moments(self.lasting, x)
        mean = self._average(means)
        gaps, variances = means - mean, _diagonal(within)
        total = self._average(gaps**2 + variances)
        absolute = self._average(_mean_absolute(gaps, np.sqrt(variances)))
        scale = np.sqrt(np.minimum(np.pi / 2 * absolute**2 / (total + 1e-300), 1.0))
        deviations = scale * (means_kept - self._average(means_kept)) * np.sqrt(self.weights)[:, None, None]
        deviations = np.nan_to_num(deviations.transpose(1, 2, 0))
        std = np.nan_to_num(scale * np.sqrt(self._average(_diagonal(within_kept))))
        covariance = deviations @ deviations.mT
        rest = np.maximum(std**2, np.nan_to_num(scale**2 * total) - _diagonal(covariance))
        covariance += rest[..., None] * np.eye(mean.shape[1])
        # Few runs leave the noise's own posterior with a heavy tail too.
        noise = np.broadcast_to(np.nan_to_num(noise), (len(noise), *covariance.shape))
        typical = self._average(np.sqrt(_diagonal(noise))) / np.sqrt(_diagonal(self._average(noise)) + 1e-300)
        noise = self._average(noise) * typical[..., None] * typical[..., None, :]
        return Marginals(x, np.tensordot(self._mean_weights, means, 1), deviations, std, covariance, noise)

    def between(self, a: Marginals, b: Marginals) -> np.ndarray:
        """The covariance of responses in different runs, as (a's points, outputs, b's points, outputs)."""
        size, outputs = max(len(b), 8), a.mean.shape[1]
        # The predictor gives all pairs within a group, so each group is a few of a's points, and all of b's.
        groups = np.resize(a.x, (-(-len(a) // size), size, a.x.shape[1]))
        groups = np.concatenate([groups, np.broadcast_to(b.x, (len(groups), *b.x.shape))], axis=1)
        within = self._correlations(groups)[..., :size, size:].transpose(1, 0, 2, 3)
        within = within.reshape(outputs, -1, len(b))[:, : len(a)]
        covariance = np.tensordot(a.deviations, b.deviations, (2, 2))
        for j in range(outputs):
            covariance[:, j, :, j] += a.std[:, j, None] * within[j] * b.std[:, j]
        return covariance

    def among(self, parts: list[Marginals]) -> np.ndarray:
        """At each point, the covariance of all `parts` in one run: (points, parts × outputs, the same)."""
        outputs = parts[0].mean.shape[1]
        deviations = np.concatenate([part.deviations for part in parts], axis=1)
        covariance = deviations @ deviations.mT
        own = np.stack([_diagonal(part.covariance) - np.sum(part.deviations**2, axis=2) for part in parts], 2)
        std = np.sqrt(own.clip(0))
        if len(parts) > 1:
            within = self._correlations(np.stack([part.x for part in parts], axis=1), self.predictor)
        else:
            within = np.ones((1, outputs, 1, 1))
        within = np.where(np.eye(len(parts)), 1.0, within) * std[..., None] * std[..., None, :]
        for j in range(outputs):
            covariance[:, j::outputs, j::outputs] += within[:, j]
        return covariance

    def _moments(self, predictor: Predictor, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The members' means, covariances and noise. The few that have no value take the median."""
        with np.errstate(all="ignore"):
            found = predictor.gaussians(x, self.members)
        means, missing = found.mean, ~np.isfinite(found.mean)
        if missing.any():
            middle = np.ma.median(np.ma.array(means, mask=missing), axis=0).filled(np.nan)
            means = np.where(missing, np.where(missing.mean(axis=0) > _MOST_MISSING, np.nan, middle), means)
        shape = (len(found.model_covariance), *means.shape[1:], means.shape[2])
        within = np.broadcast_to(found.model_covariance, shape)
        return means, within, found.noise_covariance

    def _average(self, values: np.ndarray) -> np.ndarray:
        return values[0] if len(values) == 1 else np.tensordot(self.weights, values, 1)

    def _correlations(self, groups: np.ndarray, predictor: Predictor | None = None) -> np.ndarray:
        """Within members, as (groups, outputs, points, points)."""
        entries = len(self._typical_members) * len(self.predictor.outputs) * groups.shape[1] ** 2
        parts = np.array_split(groups, min(1 + entries * len(groups) // _MOST_ENTRIES, len(groups)))
        between = (predictor or self.lasting).response_covariance
        with np.errstate(all="ignore"):
            covariance = np.concatenate([between(part, self._typical_members).mean(axis=0) for part in parts])
            std = np.sqrt(_diagonal(covariance))
            return np.nan_to_num(covariance / std[..., None] / std[..., None, :], posinf=0.0, neginf=0.0)

    @cached_property
    def _typical_members(self) -> np.ndarray:
        """Evenly spaced by their variance, which leaves out the extremes that would decide an average."""
        if len(self.members) <= _CORRELATED_MEMBERS:
            return self.members
        bounds = self.predictor.signature.data_bounds
        corner = np.array([[bounds.get(name, (1.0,))[0] for name in self.predictor.inputs]])
        variances = _diagonal(self._moments(self.predictor, corner)[1])[:, 0]
        order = np.argsort(np.broadcast_to(np.log(variances + 1e-300).sum(axis=1), len(self.members)))
        return self.members[order[stratified(np.ones(len(order)), _CORRELATED_MEMBERS)]]


def effects_of_readings(
    belief: JointBelief, runs: Marginals, covariance: np.ndarray, made: int
) -> np.ndarray:
    """How far some quantities' means move with each standard score of each run's readings.

    `covariance` is between the quantities and the `runs`, as (quantities, runs, outputs), and so is the
    result. The first `made` runs follow one another, and each of the others follows those.
    """
    count, outputs = runs.mean.shape
    own = runs.covariance + runs.noise
    own = own + (_JITTER * _diagonal(own) + 1e-300)[..., None] * np.eye(outputs)
    floor, effects = _JITTER * _diagonal(own), covariance.copy()
    among = belief.between(runs, runs[:made]) if made else np.zeros(0)
    for i in range(made):
        inverse = _inverse_root(own[i], floor[i])
        effects[:, i] = effects[:, i] @ inverse
        shared = among[i + 1 :, :, i] @ inverse
        effects[:, i + 1 :] -= np.tensordot(effects[:, i], shared, (1, 2))
        among[i + 1 :, :, i + 1 :] -= np.tensordot(shared, shared[: made - i - 1], (2, 2))
        own[i + 1 :] -= shared @ shared.mT
    if count > made:
        inverse = _inverse_root(own[made:], floor[made:])
        effects[:, made:] = (effects[:, made:].swapaxes(0, 1) @ inverse).swapaxes(0, 1)
    return effects


def _inverse_root(covariance: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """R with RᵀCR = I, for a covariance C that rounding may have left short of positive definite."""
    std = np.sqrt(np.maximum(_diagonal(covariance), floor) + 1e-300)
    values, vectors = np.linalg.eigh(covariance / std[..., None] / std[..., None, :])
    values = np.where(values > _JITTER, values, np.inf)
    return (vectors / np.sqrt(values)[..., None, :]) @ vectors.mT / std[..., None]


def representatives(predictor: Predictor, count: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `count` members, and their weights."""
    weights = predictor.weights / predictor.weights.sum()
    if len(weights) <= count:
        return np.arange(len(weights)), weights
    return stratified(weights, count), np.full(count, 1 / count)


def require_learnable(predictor: Predictor) -> None:
    if type(predictor).response_covariance is Predictor.response_covariance:
        raise ModelError(
            f"suggest cannot tell what a run would teach a {type(predictor).__name__}, which does not say "
            "how its errors at two inputs are related. Use bo.calibrate, bo.fit_gp or bo.fit_bnn."
        )


def _without_run_effects(predictor: Predictor) -> Predictor:
    """What a new run shares with any other. An experiment in a run of its own teaches nothing else."""
    if isinstance(predictor, Network) and predictor.run_variance is not None:
        return replace(predictor, run_variance=None)
    return predictor.average_run() if isinstance(predictor, WithRuns) else predictor


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    return np.diagonal(matrices, axis1=-2, axis2=-1).clip(0)


def _mean_absolute(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """E|y| for a Gaussian y."""
    score = np.clip(mean / (np.sqrt(2) * std + 1e-150), -10, 10)
    return mean * erf(score) + std * np.sqrt(2 / np.pi) * np.exp(-(score**2))
