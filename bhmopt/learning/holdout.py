"""Blocks of time that training never sees, and the noise term that is calibrated on them."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from bhmopt.predictors.layers import Noise

FOLDS = 5
BLOCKS = 20
#: Below this many rows every fold is held out in turn. From here on, one fold is enough.
CROSS_FIT_ROWS = 1000
_NOISE_ROWS = 20_000
_SLOPE_PENALTIES = (300.0, 30.0, 3.0)
# Varying noise must gain this much held-out log likelihood over constant noise.
_CLEAR_GAIN = 3.0
_LEAST_NOISE = 1e-6


def time_blocks(rows: int) -> np.ndarray:
    """The block of each row, counted back from the newest."""
    return (np.arange(rows) * min(BLOCKS, rows) // rows)[::-1]


def held_out_folds(rows: int, *, cross_fit: bool) -> list[np.ndarray]:
    """Masks of every fifth block of time. The first holds the newest rows."""
    fold = time_blocks(rows) % FOLDS
    return [fold == each for each in range(min(FOLDS, rows) if cross_fit else 1)]


def block_means(values: np.ndarray, held: np.ndarray) -> np.ndarray:
    """The mean of `values` (rows, outputs) in each block of time that is `held` out."""
    blocks = time_blocks(len(values))
    return np.array([values[blocks == block].mean(axis=0) for block in np.unique(blocks[held])])


def calibrated_noise(
    z: np.ndarray, errors: np.ndarray, model_variance: np.ndarray, folds: Sequence[np.ndarray]
) -> tuple[Noise, np.ndarray]:
    """The noise under which `errors` ~ N(0, model_variance + σ(z)²), and the held-out rows' scores.

    Outside `folds` the errors are those of training rows: they help to shape σ, but do not set its level.
    """
    features, held = Noise.features(z), np.any(folds, axis=0)
    fits = [_fit_output(features, e**2, v, folds) for e, v in zip(errors.T, model_variance.T, strict=True)]
    levels, slopes, shapes = (np.array(part).T for part in zip(*fits, strict=True))
    # The level is itself uncertain, with few rows or a plant that drifts: add its standard error.
    blocks = block_means(errors**2 / (model_variance + (levels * shapes) ** 2), held)
    levels = levels * np.sqrt(1 + blocks.std(axis=0, ddof=1) / np.sqrt(len(blocks)))
    scores = (errors / np.sqrt(model_variance + (levels * shapes) ** 2))[held]
    return Noise(levels, slopes, score_correlation(scores)), scores


def score_correlation(scores: np.ndarray) -> np.ndarray:
    """The outputs' correlation, shrunk by one row's worth of independence to keep it positive definite."""
    products = scores.T @ scores + np.eye(scores.shape[1])
    lengths = np.sqrt(products.diagonal())
    return products / np.outer(lengths, lengths)


def _fit_output(
    features: np.ndarray, squares: np.ndarray, variance: np.ndarray, folds: Sequence[np.ndarray]
) -> tuple[float, np.ndarray, np.ndarray]:
    """One output's level and slopes, and σ / level at each row from slopes that were fitted without it."""
    design = np.column_stack([np.ones(len(features)), features])
    held = np.any(folds, axis=0)

    def fit(rows: np.ndarray, penalty: float | None, offset: np.ndarray | None = None) -> np.ndarray:
        chosen = np.flatnonzero(rows)[:: max(rows.sum() // _NOISE_ROWS, 1)]
        terms = design[chosen, : 1 if penalty is None else None]
        shift = 0.0 if offset is None else offset[chosen]
        found = _most_likely(terms, shift, squares[chosen], variance[chosen], penalty or 0.0)
        return np.pad(found, (0, design.shape[1] - len(found)))

    def trial(penalty: float | None) -> tuple[float, float | None, float, np.ndarray]:
        log_shape = np.zeros(len(design))
        if penalty is not None:
            for fold in folds:
                log_shape[fold] = (features[fold] - features.mean(axis=0)) @ fit(~fold, penalty)[1:]
        level = fit(held, None, log_shape)[0]
        total = (variance + np.exp(2 * (level + log_shape)))[held]
        loss = (np.log(total) + squares[held] / total).sum() / 2
        return loss - (_CLEAR_GAIN if penalty is None else 0), penalty, level, log_shape

    _, penalty, level, log_shape = min(map(trial, (None, *_SLOPE_PENALTIES)), key=lambda found: found[0])
    slopes = fit(np.ones(len(design), dtype=bool), penalty)[1:]
    centring = features.mean(axis=0) @ slopes
    return np.exp(level - centring), slopes, np.exp(log_shape + centring)


def _most_likely(
    design: np.ndarray, offset: np.ndarray | float, squares: np.ndarray, variance: np.ndarray, penalty: float
) -> np.ndarray:
    """Coefficients c of log σ = offset + design · c, with a ridge penalty on all but the first."""
    ridge = np.r_[0.0, np.full(design.shape[1] - 1, penalty)]

    def loss(c: np.ndarray) -> tuple[float, np.ndarray]:
        noise = np.exp(2 * (offset + design @ c).clip(-50, 50))
        total = variance + noise
        value = (np.log(total) + squares / total).sum() / 2 + ridge @ c**2 / 2
        gradient = (noise * (1 - squares / total) / total) @ design + ridge * c
        return value / len(design), gradient / len(design)

    start = np.log(max(np.sqrt(np.mean(squares * np.exp(-2 * offset))), _LEAST_NOISE))
    # Whatever the model's own doubt explains, a tenth of the typical error stays as noise.
    typical = np.sqrt(np.median(squares))
    bounds = [(min(np.log(max(typical / 10, _LEAST_NOISE)), start), start + 5)]
    bounds += [(-5.0, 5.0)] * (design.shape[1] - 1)
    guess = np.r_[start, np.zeros(design.shape[1] - 1)]
    return minimize(loss, guess, jac=True, bounds=bounds, method="L-BFGS-B", options={"maxiter": 200}).x
