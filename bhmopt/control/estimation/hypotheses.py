"""One filter over a few hypotheses: the plant is as usual, a reading is bad, or the plant has jumped.

The usual hypothesis is the Kalman filter. Each of its rivals supposes a jump of one kind and size at some
earlier step, and is a Kalman filter too, on the same slopes. Under any of them a reading may be bad.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from bhmopt.storage import stored

#: In standard deviations. Normal noise never gets this far, and a learned model's errors seldom do.
GATE = 6.0
# The sizes of the rivals' jumps. The ordinary ones may start at any step, and are in standard deviations of
# a reading. The last two start with a wild reading, and are in units of it.
_SIZES = np.array([0.12, 0.6, 3.0, 15.0, 1.0, 5.0])
_SMALL = slice(2)
_WILD = slice(4, None)
# A sensor may be blind at this point, and a logger's code may be 1e30. Neither must make a jump so large
# that the usual covariance is lost in its rounding.
_LEAST_SEEN = 1e-6
_LARGEST = 1e5
# The chances that a step brings a jump of one kind and size, and that a reading is bad. Beside a wild
# reading, either is far likelier.
_JUMP_CHANCES = np.array([1e-5] * 4 + [0.0] * 2)[:, None]
_BAD_CHANCE = 1e-3
_CHANCE_IF_WILD = 0.3
# The share of its odds that a jump keeps over a step, so that those that left no trace do not pile up.
_KEPT = 0.997
# A jump is believed at even odds, but a band that misses costs more than one that is too wide. So the bands
# cover the small jumps from odds that a calm plant seldom reaches, and cover them fully at the second.
_HEEDED = 0.015, 0.1
# At these odds a jump is still in question.
_QUESTIONED = 0.05
# Once a jump is believed, its explanations compete for this many steps before one filter takes over.
_SETTLING = 20
# A real change is seldom one clean step, so the variance that they leave counts this many times.
_MISFIT = 2.0


class Sample(NamedTuple):
    """The readings of one step, each over the standard deviation that the usual hypothesis gives it."""

    #: NaN where there is none, and that standard deviation.
    surprise: np.ndarray
    std: np.ndarray
    #: (readings, size), and the variance of each sensor's noise.
    slopes: np.ndarray
    noise: np.ndarray
    #: Whether it may be a bad one, and the surprise of its sensor's last reading if that was wild, or 0.
    doubted: np.ndarray
    last_wild: np.ndarray

    @property
    def sudden(self) -> bool:
        """Whether any sensor is wild now, or was at its last reading."""
        return bool((np.abs(self.surprise) > GATE).any() or self.last_wild.any())

    @property
    def contradicted(self) -> np.ndarray:
        """The wild readings that no jump can explain, since calm sensors measure the same thing."""
        wild = np.abs(self.surprise) > GATE
        calm = np.abs(self.surprise) <= GATE
        if not (wild.any() and calm.any()):
            return np.zeros(len(wild), dtype=bool)
        slopes = self.slopes / (np.abs(self.slopes).max(axis=0) + 1e-300)
        weights = slopes @ np.linalg.pinv(slopes[calm])
        repeated = np.abs(slopes - weights @ slopes[calm]).max(axis=1) < 1e-9 * np.abs(slopes).max(axis=1)
        errors = self.surprise - weights @ self.surprise[calm]
        return wild & repeated & (errors**2 > GATE**2 * (self.noise + weights**2 @ self.noise[calm]))


@stored("Rivals", "shifts excess odds settling")
@dataclass(frozen=True, eq=False)
class Rivals:
    """How each jump's mean and covariance differ from those that are believed, and its odds against them.

    The first two axes are the jump's size and its kind.
    """

    shifts: np.ndarray
    excess: np.ndarray
    odds: np.ndarray
    #: If a jump is believed, the steps for which the belief is still the mixture of these.
    settling: int = 0

    @classmethod
    def none(cls, kinds: int, size: int) -> Self:
        shape = len(_SIZES), kinds
        return cls(np.zeros((*shape, size)), np.zeros((*shape, size, size)), np.zeros(shape))

    @property
    def in_question(self) -> bool:
        return not self.settling and self.odds.sum() > _QUESTIONED

    @cached_property
    def doubt(self) -> np.ndarray | float:
        """What the belief's error covariance lacks, if a small jump has come and is not yet believed."""
        least, full = _HEEDED
        odds = self.odds[_SMALL]
        if self.settling or (total := odds.sum()) <= least:
            return 0.0
        return min((total - least) / (full - least), 1.0) * self._squares(_SMALL) / total

    @property
    def wild_doubt(self) -> np.ndarray:
        """The same, if the reading that was just held back is true."""
        return self._squares(_WILD) / (1 + self.odds[_WILD].sum())

    def _squares(self, sizes: slice) -> np.ndarray:
        return np.tensordot(self.odds[sizes], self.excess[sizes] + _outer(self.shifts[sizes]))

    def carried(self, slopes: np.ndarray) -> Self:
        """Through a linear map, such as a step of the model."""
        return type(self)(self.shifts @ slopes.T, slopes @ self.excess @ slopes.T, self.odds, self.settling)

    def renewed(self, jumps: np.ndarray) -> Self:
        """Each ordinary one merged with its jump in this very step, which has that covariance."""
        odds = _KEPT * self.odds + _JUMP_CHANCES
        new = (_JUMP_CHANCES / (odds + 1e-300))[..., None, None]
        excess = (1 - new) * (self.excess + new * _outer(self.shifts)) + new * jumps
        return type(self)((1 - new[..., 0]) * self.shifts, excess, odds, self.settling)

    def reopened(self, shifts: np.ndarray | float, excess: np.ndarray) -> Self:
        """With these in place of the jumps that started with an earlier wild reading."""
        rivals = type(self)(self.shifts.copy(), self.excess.copy(), self.odds.copy())
        rivals.shifts[_WILD] = shifts
        rivals.excess[_WILD] = excess
        rivals.odds[_WILD] = _CHANCE_IF_WILD / self.odds[_WILD].size
        return rivals


class Outcome(NamedTuple):
    """What to believe after a sample: a shift of the prediction, and which readings are wild even so."""

    shift: np.ndarray
    covariance: np.ndarray
    wild: np.ndarray
    jumped: bool
    rivals: Rivals


def weighed(covariance: np.ndarray, rivals: Rivals, shapes: np.ndarray, sample: Sample) -> Outcome:
    """Correct every hypothesis, and keep the usual one unless a jump has become likelier.

    `shapes` (kinds, size, size) are the covariances of each kind of jump, but for their size. With no
    kinds, this is the Kalman filter that skips wild readings.
    """
    if not len(shapes):
        shifts, covariances, wild, _ = _conditioned(0 * covariance[:1], covariance[None], sample, 0.0)
        return Outcome(shifts[0], covariances[0], wild[0], False, rivals)
    effects = np.vecdot(sample.slopes @ shapes, sample.slopes) + 1e-300
    blur = effects.max(axis=0) / 100
    wild = np.abs(sample.surprise) > GATE
    if not wild.any():
        units = 1 / (effects / (effects + sample.noise)).max(axis=1, initial=_LEAST_SEEN)
        return _compared(covariance, rivals.renewed(_scaled(shapes, units)), sample, blur)

    units = (np.minimum(sample.surprise**2, _LARGEST**2) / effects.clip(_LEAST_SEEN))[:, wild].max(axis=1)
    jumps = _scaled(shapes, units)[_WILD]
    if rivals.settling:
        rivals = Rivals.none(*shapes.shape[:2])
    outcome = _compared(covariance, rivals, sample, blur)
    if (outcome.wild & ~sample.doubted).any():
        # No earlier jump explains a reading that must be believed.
        return _compared(covariance, rivals.reopened(0.0, jumps), sample, blur)
    if outcome.jumped:
        return outcome
    # One sample cannot tell a jump from a bad reading, so the jumps that it suggests wait for the next.
    priors = covariance + np.concatenate(jumps)
    shifts, covariances, *_ = _conditioned(np.zeros(priors.shape[:2]), priors, sample, blur)
    shifts = shifts.reshape(jumps.shape[:3]) - outcome.shift
    excess = covariances.reshape(jumps.shape) - outcome.covariance
    return outcome._replace(rivals=outcome.rivals.reopened(shifts, excess))


def _compared(covariance: np.ndarray, rivals: Rivals, sample: Sample, blur: np.ndarray) -> Outcome:
    """Bayes' rule over the usual hypothesis, which is the first row here, and these rivals."""
    size = len(covariance)
    shifts = np.concatenate([np.zeros((1, size)), *rivals.shifts])
    covariances = covariance + np.concatenate([np.zeros((1, size, size)), *rivals.excess])
    shifts, covariances, wild, logs = _conditioned(shifts, covariances, sample, blur)
    logs += np.log(np.concatenate([[float(not rivals.settling)], *rivals.odds]))
    weights = np.exp(logs - logs.max())

    jumped = bool(weights[1:].sum() > weights[0])
    likeliest = 1 + weights[1:].argmax() if jumped else 0
    if jumped:
        # A reading is either used or held back, so only the jumps that agree on that are mixed.
        weights *= ((wild == wild[likeliest]) | ~sample.doubted).all(axis=1)
        weights[0] = 0.0
        weights /= weights.sum()
        shift = weights @ shifts
        covariance = _MISFIT * np.tensordot(weights, covariances + _outer(shifts - shift), 1)
    else:
        weights /= weights[0]
        shift = shifts[0]
        covariance = covariances[0]
    rivals = Rivals(
        (shifts[1:] - shift).reshape(rivals.shifts.shape),
        (covariances[1:] - covariance).reshape(rivals.excess.shape),
        weights[1:].reshape(rivals.odds.shape),
        (rivals.settling or _SETTLING) - 1 if jumped else 0,
    )
    if (jumped and not rivals.settling) or not np.isfinite(weights.sum() + covariances.sum()):
        rivals = Rivals.none(*rivals.shifts.shape[1:])
    return Outcome(shift, covariance, wild[likeliest], jumped, rivals)


def _conditioned(
    shifts: np.ndarray, covariances: np.ndarray, sample: Sample, blur: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The Kalman update of each hypothesis, the readings that it finds wild, and its log likelihood.

    `blur` adds to each reading's variance in that likelihood, so that no exact sensor alone can settle it.
    """
    errors = sample.surprise - shifts @ sample.slopes.T
    variances = np.vecdot(sample.slopes @ covariances, sample.slopes) + sample.noise
    wild = errors**2 > GATE**2 * variances
    skipped = wild & sample.doubted
    # The oddest reading comes last, to be judged by all the others.
    order = np.abs(sample.surprise).argsort()[: np.isfinite(sample.surprise).sum()]
    chances = np.full(skipped.shape, _BAD_CHANCE)
    chances[:, order[:-1][skipped[0, order[:-1]]]] = _CHANCE_IF_WILD
    # A sensor that stays out on one side is believed. Should it be stuck, that is undone once it is back.
    stays = wild[0] & (sample.last_wild * sample.surprise > 0)
    chances[0, (sample.last_wild != 0) & ~stays] = _CHANCE_IF_WILD
    # Bad readings have Cauchy's distribution. A sensor that has failed stays about as far off, on any side.
    widths = np.maximum(np.abs(sample.last_wild), GATE)
    bad = np.log(sample.doubted * chances / (np.pi * (widths + sample.surprise**2 / widths)))
    blurs = blur + np.zeros(len(widths))
    logs = np.zeros(len(shifts))
    for k in order:
        slope = sample.slopes[k]
        cross = covariances @ slope
        variance = np.maximum(cross @ slope, 0) + sample.noise[k]
        error = sample.surprise[k] - shifts @ slope
        blurred = variance + blurs[k]
        logs += np.logaddexp(-(error**2 / blurred + np.log(2 * np.pi * blurred)) / 2, bad[:, k])
        gain = cross * (~skipped[:, k] / variance)[:, None]
        shifts = shifts + gain * error[:, None]
        # Joseph's form, which rounding cannot make indefinite.
        covariances = covariances - gain[:, :, None] * cross[:, None]
        covariances -= (covariances @ slope - sample.noise[k] * gain)[:, :, None] * gain[:, None]
    return shifts, (covariances + covariances.mT) / 2, wild, logs


def _scaled(shapes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The covariance (sizes, kinds, size, size) of each jump. `units` is a variance for each kind."""
    return (_SIZES[:, None] ** 2 * units)[..., None, None] * shapes


def _outer(vectors: np.ndarray) -> np.ndarray:
    return vectors[..., :, None] * vectors[..., None, :]
