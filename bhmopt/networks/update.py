"""Learning from new rows with the posterior as the prior, on a plant that may have changed."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.ndimage import convolve1d

from bhmopt.data.wild import Verdict
from bhmopt.networks.holdout import Blocks, calibrated_noise
from bhmopt.networks.layers import HiddenLayers, LastLayer, Noise, mixture_at, row_chunks, triangular
from bhmopt.networks.screening import model_verdict, pilot_verdict
from bhmopt.storage import stored

# How far each weight may have moved, in noise standard deviations, and what the noise may have become.
_DRIFTS = np.r_[0.0, 10.0 ** np.arange(-1.5, 7.1, 0.5)]
_NOISE_FACTORS = 1.1 ** np.arange(-30, 151)
# Either kind of change must gain this much log evidence to be believed: odds of 55 to 1.
_CLEAR_GAIN = 4.0
ROWS_TO_RECALIBRATE = 20  # four to a fold, which gives the noise to about a sixth
RECENT = 8  # rows that stay, to bear out the next ones
_WILD_DISTANCE = 4.0  # times the range of an input's data: no experiment steps that far in one row
# No change is believed before this many recent rows are this many standard deviations off.
_ROWS_OFF, _OFF = 3, 2.0


@stored("RecentRows", "x y scores waiting labels")
@dataclass(frozen=True, eq=False)
class RecentRows:
    """Rows given to `update`, with their scores before it, and which of them have not been learned.

    A wild row waits. If the rows after it are as far off, the plant has changed, and it is learned with them.
    """

    x: np.ndarray
    y: np.ndarray
    scores: np.ndarray
    waiting: np.ndarray
    labels: pd.Index

    @property
    def given(self) -> np.ndarray:
        """Which rows are the user's own, and so have a label."""
        return pd.notna(self.labels.to_numpy())

    def after(self, earlier: "RecentRows | None") -> "RecentRows":
        if earlier is None:
            return self
        x, y, scores, waiting, _ = map(
            np.concatenate, zip(vars(earlier).values(), vars(self).values(), strict=True)
        )
        return RecentRows(x, y, scores, waiting, earlier.labels.append(self.labels))

    def take(self, rows: np.ndarray) -> "RecentRows":
        return RecentRows(*(each[rows] for each in vars(self).values()))

    def verdict(self, z: np.ndarray, std: np.ndarray, bounds: np.ndarray) -> Verdict:
        """At the standardised inputs `z`. The scores are in `std`, and the data lie within `bounds`."""
        run, time = np.zeros(len(z), dtype=int), np.arange(len(z))
        verdict = model_verdict(z, self.y, self.scores, std, run, time)
        low, high = bounds
        outside = np.maximum(low - self.x, self.x - high)
        far = (outside > _WILD_DISTANCE * (high - low))[:, high > low].any(axis=1)
        # An input far outside the data is a fault, unless most rows around it have one.
        remote = far & (convolve1d(1 * far, np.ones(RECENT + 1), mode="constant") <= RECENT / 2)
        verdict.wild[remote] = True
        verdict.real[remote] = 0
        rest = self.waiting & ~verdict.wild.any(axis=1)
        if rest.sum() >= ROWS_TO_RECALIBRATE:
            # The errors of a plant that has changed hide wild rows, until a pilot has learned the change.
            hidden = pilot_verdict(z[rest], self.y[rest], (self.scores * std)[rest], run[rest], time[rest])
            verdict.wild[rest] = hidden.wild
        return verdict

    def may_show_change(self) -> bool:
        off = (np.abs(self.scores) > _OFF).any(axis=1)
        return bool(off.sum() >= _ROWS_OFF or len(off) >= ROWS_TO_RECALIBRATE)


def updated(
    hidden: HiddenLayers,
    old: LastLayer,
    old_noise: Noise,
    z: np.ndarray,
    y: np.ndarray,
    run_variance: np.ndarray | None,
    may_change: bool,
) -> tuple[LastLayer, Noise, np.ndarray | None]:
    """The last layer and noise after the rows `z` and `y`, and their scores if the plant has changed.

    The prior is w ~ N(m, LLᵀ + τ²I), and the noise is kσ(z). τ = 0 and k = 1, the plain conjugate update,
    hold unless the evidence clearly prefers others. The rows are one run, whose own offset is not learned.
    """
    std, (mean, variance) = old_noise.std(z), mixture_at(hidden, old, z)
    blocks = Blocks.consecutive(len(z))
    folds = blocks.folds
    by_fold = [_weighted_sums(hidden, old, z[fold], y[fold], mean[fold], std[fold]) for fold in folds]
    sums = sum(by_fold[1:], by_fold[0])

    priors = [_widened(old, drift * std.mean(axis=0)) for drift in _DRIFTS[: None if may_change else 1]]
    losses = np.array([_evidence_losses(prior, _less_offset(sums, run_variance), len(z)) for prior in priors])
    losses += _change_penalties(_CLEAR_GAIN if may_change else np.inf)[: len(priors)]
    drift, factor = np.unravel_index(losses.reshape(-1, y.shape[1]).argmin(axis=0), losses.shape[:2])
    prior = np.stack([priors[choice][:, output] for output, choice in enumerate(drift)], axis=1)
    k = _NOISE_FACTORS[factor]

    def posterior(sums: np.ndarray) -> LastLayer:
        return _conjugate(old.mean, prior, _less_offset(sums / k[:, None, None] ** 2, run_variance))

    last, noise = posterior(sums), replace(old_noise, level=old_noise.level * k)
    if not drift.any() and (k == 1).all():
        return last, noise, None
    # The old scores describe another plant, so the new rows are scored afresh, each fold held out.
    for fold, own in zip(folds, by_fold, strict=True):
        mean[fold], variance[fold] = mixture_at(hidden, posterior(sums - own), z[fold])
    if len(z) < ROWS_TO_RECALIBRATE:
        return last, noise, (y - mean) / np.sqrt(variance + (k * std) ** 2)
    residuals = y - mixture_at(hidden, last, z)[0]
    # In units of the old noise, and with no inputs, only the level is fitted: the shape stays.
    found, total = calibrated_noise(z[:, :0], (y - mean) / std, variance / std**2, blocks, residuals / std)
    noise = replace(noise, level=old_noise.level * found.level, correlation=found.correlation)
    return last, noise, (y - mean) / std / np.sqrt(total)


def _weighted_sums(
    hidden: HiddenLayers, last: LastLayer, z: np.ndarray, y: np.ndarray, mean: np.ndarray, std: np.ndarray
) -> np.ndarray:
    """AᵀA for each member and output, where a row of A is (φ, y − φ·m, y − `mean`) / σ.

    A member learns from its own error, but only the error of all together is evidence of a change.
    """
    members, outputs, size = last.mean.shape
    sums = np.zeros((members, outputs, size + 2, size + 2))
    for rows in row_chunks(len(z)):
        features = hidden.features(z[rows])
        table = np.empty((members, outputs, features.shape[1], size + 2))
        table[..., :-2] = features[:, None]
        table[..., -2] = y[rows].T - last.mean @ features.mT
        table[..., -1] = (y[rows] - mean[rows]).T
        table /= std[rows].T[..., None]
        sums += table.mT @ table
    return sums


def _less_offset(sums: np.ndarray, run_variance: np.ndarray | None) -> np.ndarray:
    """The sums once an offset ~ N(0, `run_variance`), which all the rows share, is integrated out."""
    if run_variance is None:
        return sums
    constant = sums[..., -3]
    weight = run_variance / (1 + run_variance * constant[..., -3])
    return sums - weight[..., None, None] * constant[..., :, None] * constant[..., None, :]


def _widened(last: LastLayer, drift: np.ndarray) -> np.ndarray:
    """A factor of LLᵀ + τ²I. Weights that the network does not use stay out of it."""
    used = last.factor.any(axis=-1) | (last.mean != 0)
    steps = (used * drift[:, None])[..., None] * np.eye(used.shape[-1])
    return triangular(np.concatenate([last.factor, steps], axis=-1))


def _whitened(prior: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Directions of w in which the prior is N(0, 1) and the data are independent, with their ΦᵀΦ and Φᵀr."""
    values, vectors = np.linalg.eigh(prior.mT @ sums[..., :-2, :-2] @ prior)
    directions = prior @ vectors
    return directions, values.clip(0), directions.mT @ sums[..., :-2, -2:]


def _evidence_losses(prior: np.ndarray, sums: np.ndarray, rows: int) -> np.ndarray:
    """−log p(y | τ, k), averaged over members, as (noise factors, outputs)."""
    _, values, cross = _whitened(prior, sums)
    k2 = _NOISE_FACTORS[:, None, None] ** 2
    total = values + k2[..., None]
    misfit = (sums[..., -1, -1] - (cross[..., 1] ** 2 / total).sum(axis=-1)).clip(
        1e-12 * sums[..., -1, -1]
    ) / k2
    return (misfit + np.log(total).sum(axis=-1) + (rows - values.shape[-1]) * np.log(k2)).mean(axis=1) / 2


def _change_penalties(cost: float) -> np.ndarray:
    """−log p(τ, k). A few quiet rows must not shrink the noise, so a fall takes more proof than a rise."""
    log_k = np.log(_NOISE_FACTORS)
    noise = np.where(log_k != 0, cost, 0) + np.where(log_k < 0, 10 * log_k**2, log_k)
    return (np.where(_DRIFTS > 0, cost, 0)[:, None] + noise)[..., None]


def _conjugate(mean: np.ndarray, prior: np.ndarray, sums: np.ndarray) -> LastLayer:
    directions, values, cross = _whitened(prior, sums)
    shift = directions @ (cross[..., 0] / (1 + values))[..., None]
    return LastLayer(mean + shift[..., 0], triangular(directions / np.sqrt(1 + values)[..., None, :]))
