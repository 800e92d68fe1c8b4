"""What a calibration noticed about the data, for the fit report."""

import numpy as np

from bhmopt.calibration.hybrid import HybridModel
from bhmopt.calibration.posterior.likelihood import RESOLUTION

# The spread between fewer runs than this is mostly the prior's.
LEAST_RUNS = 3
# Drift is worth a word once it is probably a good part of the noise.
_DRIFT_SHARE = 0.3


def findings(hybrid: HybridModel) -> tuple[str, ...]:
    model = hybrid.residual_model
    found = []
    if model is None:
        return ()
    if model.edges is not None:
        found.append(model.edges.finding)
    drifting = np.quantile(model.hyperparameters.drift_shares.sum(axis=2), 0.2, axis=0) > _DRIFT_SHARE
    # A perfect fit leaves no error that could wander. Its noise rests on the floor.
    floors = RESOLUTION * np.array([rows.spread for rows in model.rows])
    drifting &= np.median(model.hyperparameters.noise_sd, axis=0) > 2 * floors
    for output in np.array(model.outputs)[drifting].tolist():
        found.append(
            f"The error in {output!r} wanders from row to row. That may be a drifting sensor or fine "
            "structure, so the model does not expect it to repeat. Repeat the experiment, and give runs=."
        )
    if 0 < len(hybrid.run_labels) < LEAST_RUNS:
        found.append(f"With fewer than {LEAST_RUNS} runs, how much a new one differs is a guess. Add runs.")
    return tuple(found)
