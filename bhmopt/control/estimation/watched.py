"""The latest steps of a run in which the sensors could show a predictor's error."""

from dataclasses import replace

import numpy as np

from bhmopt.control.estimation.belief import Belief
from bhmopt.control.estimation.plant import AugmentedPlant

#: Older steps may be of a plant that has changed since.
WATCHED_STEPS = 20


def with_watched_step(
    plant: AugmentedPlant, before: Belief, after: Belief, record: np.ndarray, readings: np.ndarray
) -> Belief:
    """`after`, with the step that led to it, if every state that the predictor moves was read."""
    if plant.predictor is None or not before.started or after.rejected:
        return after
    if not set(plant.matrix.nonzero()[0]) <= set(plant.sensed[np.isfinite(readings)]):
        return after
    # A late reading may have changed the estimate since the record was made.
    record = record.copy()
    record[-1, : before.states] = before.state
    return replace(after, watched=(*before.watched, (record, after.state))[-WATCHED_STEPS:])
