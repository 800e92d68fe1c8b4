"""Blocks of rows that are held out together, and the noise term that is calibrated on them."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from bhmopt.networks.layers import Noise

FOLDS = 5  # each model then trains on 80% of the rows, and errs little more than the final one
BLOCKS = 20  # four to a fold, so that a fold samples the whole log
BLOCK_MEMORIES = 3  # a block that lasts this many autocorrelation times is mostly unlike its neighbours
_NOISE_ROWS = 20_000  # enough to give a noise level to 0.5%
_SLOPE_PENALTIES = (300.0, 30.0, 3.0)  # prior standard deviations of log σ's slopes from 0.06 to 0.6
# Varying noise must gain this much held-out log likelihood, and a standard error, over constant noise.
_CLEAR_GAIN = 2.0
_LEAST_NOISE = 1e-6  # of an output's spread: the resolution of the networks' single precision


@dataclass(frozen=True, eq=False)
class Blocks:
    """Each row's block, numbered from 0, and masks of the folds that the blocks are dealt into."""

    labels: np.ndarray
    folds: list[np.ndarray]

    @classmethod
    def of(cls, labels: np.ndarray) -> "Blocks":
        return cls(labels, [labels % FOLDS == fold for fold in range(min(FOLDS, labels.max() + 1))])

    @classmethod
    def consecutive(cls, rows: int, memory: float = 1.0) -> "Blocks":
        """Stretches of rows, counted back from the newest. A slow log has longer ones, down to one a fold."""
        length = max(np.clip(BLOCK_MEMORIES * memory, rows / BLOCKS, rows / FOLDS), 1)
        return cls.of((np.arange(rows)[::-1] / length).astype(int))

    @property
    def held(self) -> np.ndarray:
        return np.any(self.folds, axis=0)

    def means(self, values: np.ndarray) -> np.ndarray:
        """The mean of `values` (rows, ...) in each held-out block, weighted so that short ones count less."""
        held = self.held
        labels, centre = self.labels[held], values[held].mean(axis=0)
        sums = np.zeros((labels.max() + 1, *values.shape[1:]))
        np.add.at(sums, labels, values[held] - centre)
        present = np.unique(labels)
        return centre + sums[present] * len(present) / len(labels)


def standard_error(blocks: np.ndarray, axis: int = 0) -> np.ndarray:
    return blocks.std(axis=axis) / np.sqrt(max(blocks.shape[axis] - 1, 1))


def calibrated_noise(
    z: np.ndarray,
    errors: np.ndarray,
    model_variance: np.ndarray,
    blocks: Blocks,
    residuals: np.ndarray,
) -> tuple[Noise, np.ndarray]:
    """The noise under which `errors` ~ N(0, model_variance + σ(z)²), and that variance at each row.

    Outside the folds the errors are those of training rows: they help to shape σ, but do not set its level.
    The final model's own `residuals` are the least that the noise can be.
    """
    features, held = Noise.features(z), blocks.held
    fits = [_fit_output(features, e**2, v, blocks) for e, v in zip(errors.T, model_variance.T, strict=True)]
    levels, slopes, shapes = (np.array(part).T for part in zip(*fits, strict=True))
    # The level is itself uncertain, with few rows or a plant that drifts: add its standard error.
    ratios = blocks.means(errors**2 / (model_variance + (levels * shapes) ** 2))
    levels = levels * np.sqrt(1 + standard_error(ratios))
    # A fold that extrapolates has a model variance that can hide the noise.
    least = np.sqrt(((residuals / np.exp(features @ slopes)) ** 2).mean(axis=0))
    levels = np.maximum(levels, least)
    total = model_variance + (levels * shapes) ** 2
    return Noise(levels, slopes, _correlation((errors / np.sqrt(total))[held])), total


def _correlation(scores: np.ndarray) -> np.ndarray:
    """The outputs' correlation, shrunk by one row's worth of independence to keep it positive definite."""
    products = scores.T @ scores + np.eye(scores.shape[1])
    lengths = np.sqrt(products.diagonal())
    return products / np.outer(lengths, lengths)


def _fit_output(
    features: np.ndarray, squares: np.ndarray, variance: np.ndarray, blocks: Blocks
) -> tuple[float, np.ndarray, np.ndarray]:
    """One output's level and slopes, and σ / level at each row from slopes that were fitted without it."""
    design = np.column_stack([np.ones(len(features)), features])
    held = blocks.held

    def fit(rows: np.ndarray, penalty: float | None, offset: np.ndarray | None = None) -> np.ndarray:
        chosen = np.flatnonzero(rows)[:: max(rows.sum() // _NOISE_ROWS, 1)]
        terms = design[chosen, : 1 if penalty is None else None]
        shift = 0.0 if offset is None else offset[chosen]
        found = _most_likely(terms, shift, squares[chosen], variance[chosen], penalty or 0.0)
        return np.pad(found, (0, design.shape[1] - len(found)))

    def trial(penalty: float | None) -> tuple[np.ndarray, float, np.ndarray]:
        log_shape = np.zeros(len(design))
        if penalty is not None:
            for fold in blocks.folds:
                log_shape[fold] = (features[fold] - features.mean(axis=0)) @ fit(~fold, penalty)[1:]
        level = fit(held, None, log_shape)[0]
        total = variance + np.exp(2 * (level + log_shape))
        return blocks.means((np.log(total) + squares / total) / 2), level, log_shape

    trials = {penalty: trial(penalty) for penalty in (None, *(_SLOPE_PENALTIES if features.size else ()))}

    def sure_gain(penalty: float | None) -> float:
        gains = trials[None][0] - trials[penalty][0]
        return _CLEAR_GAIN if penalty is None else held.sum() * (gains.mean() - standard_error(gains))

    penalty = max(trials, key=sure_gain)
    _, level, log_shape = trials[penalty]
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
    bounds = [(max(start - 5, np.log(_LEAST_NOISE)), start + 5), *[(-5.0, 5.0)] * (design.shape[1] - 1)]
    guess = np.r_[start, np.zeros(design.shape[1] - 1)]
    return minimize(loss, guess, jac=True, bounds=bounds, method="L-BFGS-B", options={"maxiter": 200}).x
