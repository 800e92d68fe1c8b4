"""Has a state or a bias jumped? A likelihood ratio test on the filter's innovations (Willsky and Jones).

Jumps of sizes a, at one earlier step, add Ea to the filter's error and HEa to each innovation. So their
evidence is the score Σ (HE)ᵀS⁻¹ν and the information Σ (HE)ᵀS⁻¹(HE), and E follows the filter's own
recursion. Until the test fires, the filter is left exactly as it is.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp, softmax

from bhmopt.storage import stored

# Eight onsets are kept for each doubling of age: each of the last sixteen steps, and some up to 500 steps
# ago. With fewer, a jump in the wrong entry can fit better than the right one at the wrong time.
_ONSETS, _LEVELS = 8, 7
# A jump's prior is a mixture of normals with these variances, in units of the entry's own one-step error.
_VARIANCES = np.logspace(-3, 7, 11)
# The Bayes factor at which the test fires is about the fewest steps between false alarms.
_LOG_THRESHOLD = np.log(3e4)
# A real change is seldom one clean step, so its size stays open by this share.
_MISFIT = 0.25


class _Explanations(NamedTuple):
    """Of one kind: the logarithm of their summed Bayes factors, and the moments of the error they leave."""

    log_factor: float
    mean: np.ndarray
    square: np.ndarray


@stored("JumpTest", "count errors evidence withheld")
@dataclass(frozen=True, eq=False)
class JumpTest:
    count: int
    #: (onsets, entries, size): what a unit jump has left in the filter's error.
    errors: np.ndarray
    #: (onsets, entries, entries + 1): the information, and in the last column the score.
    evidence: np.ndarray
    #: (sensors, onsets, entries + 1): each jump's effect on a reading that is held back, and its innovation.
    withheld: np.ndarray

    @classmethod
    def empty(cls, entries: int, size: int, sensors: int) -> Self:
        onsets = _ONSETS * _LEVELS
        shapes = (onsets, entries, size), (onsets, entries, entries + 1), (sensors, onsets, entries + 1)
        return cls(0, *map(np.zeros, shapes))

    def cleared(self) -> Self:
        return self.empty(self.errors.shape[1], self.errors.shape[2], len(self.withheld))

    def advanced(self, transition: np.ndarray, jumps: np.ndarray) -> Self:
        """One step on, with `jumps` (entries, size) during it in place of an older onset."""
        count = self.count + 1
        level = min((count & -count).bit_length(), _LEVELS)
        onset = _ONSETS * (level - 1) + (count >> min(level, _LEVELS - 1)) % _ONSETS
        errors, evidence, withheld = self.errors @ transition.T, self.evidence.copy(), self.withheld.copy()
        errors[onset], evidence[onset], withheld[:, onset] = jumps, 0.0, 0.0
        return type(self)(count, errors, evidence, withheld)

    def screened(
        self, slopes: np.ndarray, surprise: np.ndarray, held: np.ndarray, confirmed: np.ndarray
    ) -> Self:
        """Set aside the evidence of `held` readings, and count that of earlier ones now `confirmed`.

        `slopes` are each sensor's over the standard deviation of its innovation.
        """
        if not (held.any() or self.withheld.any()):
            return self
        earlier, withheld = self.withheld[confirmed].transpose(1, 2, 0), self.withheld.copy()
        withheld[~np.isnan(surprise)] = 0.0
        for sensor in np.flatnonzero(held):
            withheld[sensor, :, :-1], withheld[sensor, :, -1] = self.errors @ slopes[sensor], surprise[sensor]
        return replace(self, evidence=self.evidence + earlier[:, :-1] @ earlier.mT, withheld=withheld)

    def corrected(self, slopes: np.ndarray, innovation: np.ndarray, gain: np.ndarray) -> Self:
        """After readings whose `innovation` is whitened, as are their `slopes` and `gain`."""
        effect = self.errors @ slopes.T
        evidence = np.concatenate([effect @ effect.mT, effect @ innovation[:, None]], axis=2) + self.evidence
        return type(self)(self.count, self.errors - effect @ gain.T, evidence, self.withheld)

    def detect(self, states: int) -> tuple[np.ndarray, np.ndarray] | None:
        """After a jump: the mean and covariance of the error that it left, over all its explanations.

        The first `states` entries are states, and the others biases.
        """
        score, information = self.evidence[..., -1], np.diagonal(self.evidence, axis1=1, axis2=2)
        # No prior does better than the likeliest size, and most steps end here.
        if not (score**2 > 2 * (_LOG_THRESHOLD - np.log(len(score))) * information).any():
            return None
        count, size = score.shape[1], self.errors.shape[2]
        alone = _explained(self.errors.reshape(-1, 1, size), score.reshape(-1, 1), information.reshape(-1, 1))
        kinds = [alone._replace(log_factor=alone.log_factor - np.log(count))]
        if not kinds[0].log_factor > _LOG_THRESHOLD:
            return None
        # One upset often moves several states. What the sensors cannot tell of those must stay uncertain.
        # Beforehand, that is taken to be as likely as a jump in one entry.
        for group in (slice(states), slice(states, count))[: 1 + (count > states)]:
            strengths, axes = np.linalg.eigh(self.evidence[:, group, group])
            errors, scores = axes.mT @ self.errors[:, group], (score[:, None, group] @ axes)[:, 0]
            together = _explained(errors, scores, strengths.clip(0))
            kinds.append(together._replace(log_factor=together.log_factor - np.log(2)))
        log_factors, means, squares = map(np.array, zip(*kinds, strict=True))
        weights = softmax(log_factors)
        shift = weights @ means
        return shift, np.tensordot(weights, squares, 1) - np.outer(shift, shift)


def _explained(errors: np.ndarray, score: np.ndarray, information: np.ndarray) -> _Explanations:
    """Each explanation has some jumps whose evidence is independent, and whose sizes share one prior.

    `errors` is (explanations, jumps, size), and the others are (explanations, jumps).
    """
    priors = _VARIANCES[:, None, None]
    variance = priors / (1 + information * priors)
    size = variance * score
    log_factors = (size * score + np.log(variance / priors)).sum(axis=2) / 2
    weights, shifts = softmax(log_factors), np.einsum("vej,ejs->ves", size, errors)
    rows, flat = shifts.reshape(weights.size, -1), errors.reshape(-1, errors.shape[2])
    spread = (flat.T * np.einsum("ve,vej->ej", weights, variance).ravel()) @ flat
    square = spread + (1 + _MISFIT**2) * (rows.T * weights.ravel()) @ rows
    return _Explanations(logsumexp(log_factors) - np.log(len(priors)), weights.ravel() @ rows, square)
