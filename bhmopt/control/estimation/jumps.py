"""Has a state or a bias jumped? A likelihood ratio test on the filter's innovations (Willsky and Jones).

A jump of size a, in one entry at one earlier step, adds a·e to the filter's error and a·He to each
innovation. So its evidence is the score Σ (He)ᵀS⁻¹ν and the information Σ (He)ᵀS⁻¹(He), and e follows the
filter's own recursion. Until the test fires, the filter is left exactly as it is.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bhmopt.storage import stored

# Two onsets are kept for each doubling of age: the last four steps, and some up to two thousand steps ago.
_LEVELS = 10
# A jump's prior is a mixture of normals with these variances, in units of the entry's own one-step error.
_VARIANCES = np.logspace(-3, 7, 11)
# The Bayes factor at which the test fires is about the fewest steps between false alarms.
_LOG_THRESHOLD = np.log(3e4)
# A real change is seldom one clean step in one entry, so its size stays open by this share.
_MISFIT = 0.25


@stored("JumpTest", "count errors evidence withheld")
@dataclass(frozen=True, eq=False)
class JumpTest:
    count: int
    #: (onsets, entries, size): what a unit jump has left in the filter's error.
    errors: np.ndarray
    #: (2, onsets, entries): score and information. The same by sensor, of a reading that is held back.
    evidence: np.ndarray
    withheld: np.ndarray

    @classmethod
    def empty(cls, entries: int, size: int, sensors: int) -> Self:
        shape = 2 * _LEVELS, entries
        return cls(0, np.zeros((*shape, size)), np.zeros((2, *shape)), np.zeros((sensors, 2, *shape)))

    def cleared(self) -> Self:
        return self.empty(self.errors.shape[1], self.errors.shape[2], len(self.withheld))

    def advanced(self, transition: np.ndarray, jumps: np.ndarray) -> Self:
        """One step on, with `jumps` (entries, size) during it in place of an older onset."""
        count = self.count + 1
        level = min((count & -count).bit_length(), _LEVELS)
        onset = 2 * (level - 1) + (count >> min(level, _LEVELS - 1)) % 2
        errors, evidence, withheld = self.errors @ transition.T, self.evidence.copy(), self.withheld.copy()
        errors[onset], evidence[:, onset], withheld[:, :, onset] = jumps, 0.0, 0.0
        return type(self)(count, errors, evidence, withheld)

    def screened(
        self, slopes: np.ndarray, surprise: np.ndarray, held: np.ndarray, confirmed: np.ndarray
    ) -> Self:
        """Set aside the evidence of `held` readings, and count that of earlier ones now `confirmed`.

        `slopes` are each sensor's over the standard deviation of its innovation.
        """
        evidence, withheld = self.evidence + self.withheld[confirmed].sum(axis=0), self.withheld.copy()
        withheld[~np.isnan(surprise)] = 0.0
        for sensor in np.flatnonzero(held):
            effect = self.errors @ slopes[sensor]
            withheld[sensor] = effect * surprise[sensor], effect**2
        return replace(self, evidence=evidence, withheld=withheld)

    def corrected(self, slopes: np.ndarray, innovation: np.ndarray, gain: np.ndarray) -> Self:
        """After readings whose `innovation` is whitened, as are their `slopes` and `gain`."""
        effect = self.errors @ slopes.T
        evidence = self.evidence + np.array([effect @ innovation, (effect**2).sum(axis=2)])
        return replace(self, errors=self.errors - effect @ gain.T, evidence=evidence)

    def detect(self) -> tuple[np.ndarray, np.ndarray] | None:
        """After a jump: the mean and covariance of the error that it left, over all its explanations."""
        score, information = self.evidence
        # No prior does better than the likeliest size, and most steps end here.
        if not (score**2 > 2 * (_LOG_THRESHOLD - np.log(2 * _LEVELS)) * information).any():
            return None
        variance = _VARIANCES / (1 + information[..., None] * _VARIANCES)
        size = variance * score[..., None]
        log_factor = (size * score[..., None] + np.log(variance / _VARIANCES)) / 2
        weights = np.exp(log_factor - log_factor.max())
        if not log_factor.max() + np.log(weights.sum() / weights[0].size) > _LOG_THRESHOLD:
            return None
        weights /= weights.sum()
        errors = self.errors.reshape(-1, self.errors.shape[2])
        shift = (weights * size).sum(axis=2).ravel() @ errors
        square = (weights * (variance + (1 + _MISFIT**2) * size**2)).sum(axis=2).ravel()
        return shift, (errors.T * square) @ errors - np.outer(shift, shift)
