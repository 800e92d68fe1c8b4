"""The sensors' noise and the disturbances of a model whose parameters and weights are known."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from bhmopt.identification.likelihood import LogPosterior

#: The search keeps within this many of the priors' standard deviations, and to about this many evaluations.
_REACH, _EVALUATIONS = 6.0, 22


@np.errstate(all="ignore")
def fitted_noise(posteriors: Sequence[LogPosterior], vector: np.ndarray) -> np.ndarray:
    """`vector` with the noise that best explains the errors of all `posteriors` of one log."""
    if posteriors[0].early is not posteriors[0]:
        vector = fitted_noise([posterior.early for posterior in posteriors], vector)
    at, vector = posteriors[0].at, vector.copy()
    noise = np.concatenate([at.sensor_sd, at.disturbance_sd, at.disturbance_time])
    count = posteriors[0].used.sum()

    def objective(sizes: np.ndarray) -> tuple[float, np.ndarray]:
        vector[noise] = sizes
        loss, gradient = len(posteriors) * sizes @ sizes / 2, len(posteriors) * sizes
        for posterior in posteriors:
            trial = posterior.trial(vector)
            loss += trial.filtered.loss
            gradient += posterior.gradient(trial)[noise]
        return loss / count, np.nan_to_num(gradient) / count

    bounds, options = [(-_REACH, _REACH)] * len(noise), {"maxfun": _EVALUATIONS, "gtol": 0.02}
    start = np.clip(vector[noise], -_REACH, _REACH)
    vector[noise] = minimize(objective, start, jac=True, bounds=bounds, options=options).x
    return vector
