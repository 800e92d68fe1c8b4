"""What the estimator knows after each reading, as plain data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bhmopt.control.estimation.hypotheses import Rivals
from bhmopt.control.estimation.monitor import Monitor
from bhmopt.storage import reader, stored


@stored("WindowSample", "mean covariance record values readings estimate")
@dataclass(frozen=True, eq=False)
class WindowSample:
    """One sample of a moving horizon."""

    #: The prediction, and the steps that led to it.
    mean: np.ndarray
    covariance: np.ndarray
    record: np.ndarray
    #: The inputs and parameters at the reading, and the readings that count.
    values: np.ndarray
    readings: np.ndarray
    estimate: np.ndarray


@stored("Unchanged", "mean covariance age scale")
@dataclass(frozen=True, eq=False)
class Unchanged:
    """The prediction from before wild readings were believed, in case they came from a stuck sensor."""

    mean: np.ndarray
    covariance: np.ndarray
    age: int
    #: The monitor's, which those readings went on to raise.
    scale: float = 1.0


@stored(
    "Belief",
    "states estimated mean error_covariance noise caution given started record rivals monitor rejected "
    "window unchanged crossed recent watched",
)
@dataclass(frozen=True, eq=False)
class Belief:
    """A normal distribution over the states, the biases and the estimated parameters, in that order."""

    states: int
    estimated: tuple[str, ...]
    mean: np.ndarray
    error_covariance: np.ndarray
    #: What each step adds to that covariance, beside a predictor's own errors.
    noise: np.ndarray
    #: The variances of an upset as large as the least wild reading. Jumps of every size have this shape.
    caution: np.ndarray
    #: The states that the user gave (else NaN), and whether a reading has come since.
    given: np.ndarray
    started: bool
    #: The steps behind the last prediction.
    record: np.ndarray
    #: The hypotheses that the plant has jumped, none of which is yet believed.
    rivals: Rivals
    monitor: Monitor
    #: The measurements that were held back at this sample.
    rejected: tuple[str, ...] = ()
    window: tuple[WindowSample, ...] = ()
    unchanged: Unchanged | None = None
    #: The states that have been shown to pass a limit, whatever the physics says of that limit.
    crossed: tuple[str, ...] = ()
    #: The steps that a late reading may yet belong to, oldest first.
    recent: tuple["OpenStep", ...] = ()
    #: The latest steps that showed a predictor's error, oldest first: each one's record, and its end state.
    watched: tuple[tuple[np.ndarray, np.ndarray], ...] = ()

    @property
    def covariance(self) -> np.ndarray:
        """The covariance to plan with. One sensor often shows a change before the others can."""
        return self.error_covariance + self.rivals.doubt + self.monitor.suspicion * np.diag(self.caution)

    @property
    def state(self) -> np.ndarray:
        return self.mean[: self.states]

    @property
    def state_std(self) -> np.ndarray:
        covariance = self.error_covariance + self.rivals.doubt
        if self.rejected:
            covariance += self.rivals.wild_doubt
        return self.monitor.scale * np.sqrt(np.maximum(covariance.diagonal()[: self.states], 0))

    @property
    def bias(self) -> np.ndarray:
        return self.mean[self.states : len(self.mean) - len(self.estimated)]

    @property
    def parameters(self) -> dict[str, float]:
        return dict(zip(self.estimated, self.mean[self.states + len(self.bias) :].tolist(), strict=True))

    @property
    def widening(self) -> float:
        """How many times too large recent errors were. The covariances already hold this."""
        return float(self.monitor.widening.max())

    @property
    def coverage(self) -> float:
        return self.monitor.coverage


@stored("OpenStep", "before record readings values")
@dataclass(frozen=True, eq=False)
class OpenStep:
    """The arguments of one `Estimator.update`, to repeat it when more of its readings are in."""

    before: Belief
    record: np.ndarray
    readings: np.ndarray
    values: np.ndarray


@reader("JumpTest", last_version=2)
def _older_jumps(count: int, errors: np.ndarray, evidence: np.ndarray, withheld: np.ndarray) -> int:
    """How many states and biases could jump. The evidence for a jump starts again."""
    return errors.shape[1]


@reader("Belief", last_version=2)
def _older_belief(jumps: int, caution: np.ndarray, **kept: Any) -> Belief:
    """A state with no noise of its own had no caution, without which it could not jump."""
    states = kept["states"]
    variances = kept["error_covariance"].diagonal()[:states]
    caution = np.append(np.where(caution[:states] > 0, caution[:states], variances), caution[states:])
    kinds = (jumps > 0) + (jumps > states)
    return Belief(rivals=Rivals.none(kinds, len(caution)), caution=caution, **kept)
