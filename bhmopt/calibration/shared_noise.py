"""Whether outputs that are measured together share their noise."""

from collections.abc import Sequence

import numpy as np

from bhmopt.calibration.posterior.likelihood import Observations
from bhmopt.gp.model import ResidualModel
from bhmopt.gp.whitening import output_slices

# The Bayes factor that a pair must show, for each pair there is. Independent noise is simpler to decide with.
_EVIDENCE = 2.0


def noise_correlation(
    model: ResidualModel, residuals: np.ndarray, data: Sequence[Observations], deviations: np.ndarray
) -> np.ndarray | None:
    """The correlation of the outputs' noise, or None if the data show none.

    `model` takes the noise as independent, and has one row of `residuals` for each of its sets. `deviations`
    (rows, outputs) are those of replicates from their means, and NaN for other readings.
    """
    h, sets, outputs = model.hyperparameters, np.arange(len(residuals)), len(data)
    white = np.hstack([rows.white_variance(h[:, j]) for j, rows in enumerate(model.rows)])
    solved = model.whitening.solved(residuals, sets)
    # The estimated noise in each row's mean, in units of its sd, and the share of the noise that it shows.
    estimates, shown = (
        np.mean(solved * np.sqrt(white), axis=0),
        np.mean(model.whitening.precisions() * white, axis=0),
    )
    scores, shares = np.zeros((2, max(own.rows.max() for own in data) + 1, outputs))
    for j, part in enumerate(output_slices(model.rows)):
        scores[data[j].rows, j], shares[data[j].rows, j] = estimates[part], shown[part]
    repeated = ~np.isnan(deviations)
    kept = [
        np.sum((own.readings - 1).clip(0)) / max(count, 1)
        for own, count in zip(data, repeated.sum(axis=0), strict=True)
    ]
    scores = np.vstack([scores, np.nan_to_num(deviations) / np.median(h.noise_sd, axis=0)])
    shares = np.vstack([shares, repeated * np.sqrt(kept)])
    freedom, squares = shares.T @ shares, (scores**2).T @ (shares > 0)
    found = scores.T @ scores / (np.sqrt(squares * squares.T) + 1e-300) * freedom / (freedom + 1)
    np.fill_diagonal(found, 0)
    evidence = -freedom * np.log1p(-(found**2)) / 2 - np.log1p(freedom) / 2
    if evidence.max() < np.log(_EVIDENCE * outputs * (outputs - 1) / 2):
        return None
    # Pairs measured on different rows need not fit together.
    least = np.linalg.eigvalsh(found)[0]
    return np.eye(outputs) + found / max(1, -least * (1 + 1 / (freedom.max() + 1)))
