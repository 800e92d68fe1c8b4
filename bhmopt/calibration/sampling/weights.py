"""Importance weights: their Pareto smoothing and its check, as in ArviZ, and resampling."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import exprel, softmax

from bhmopt.inference.diagnostics import Diagnostics
from bhmopt.numerics.compression import stratified


class ParameterDraws(NamedTuple):
    """Equally weighted draws of the parameters' coordinates, each with its set of hyperparameters."""

    z: np.ndarray
    sets: np.ndarray
    diagnostics: Diagnostics


def effective_size(log_weights: np.ndarray) -> float:
    return float(1 / np.sum(softmax(log_weights) ** 2))


def pareto_limit(count: int) -> float:
    """The largest Pareto k at which `count` draws give reliable averages (Vehtari and others, 2024)."""
    return min(1 - 1 / math.log10(count), 0.7)


def smoothed(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The log weights with the largest replaced by quantiles of a generalised Pareto fit, and its shape k.

    The fit is that of Zhang and Stephens (2009).
    """
    count = math.ceil(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    result, tail = log_weights - log_weights.max(), np.argsort(log_weights)[-count - 1 :]
    largest = np.exp(result[tail])
    excess = np.maximum(largest[1:] - largest[0], 1e-300)
    grid = np.arange(30 + math.isqrt(count)) + 0.5
    rates = 1 / excess[-1] + (1 - np.sqrt(len(grid) / grid)) / (3 * excess[int(count / 4 + 0.5) - 1])
    shapes = np.log1p(-rates[:, None] * excess).mean(axis=1)
    rate = softmax(count * (np.log(-rates / shapes) - shapes - 1)) @ rates
    shape = np.log1p(-rate * excess).mean()
    # A weak prior, worth ten draws, at 0.5.
    k, depth = float((count * shape + 5) / (count + 10)), -np.log1p(-(np.arange(count) + 0.5) / count)
    with np.errstate(over="ignore"):
        result[tail[1:]] = np.minimum(np.log(largest[0] - shape / rate * depth * exprel(k * depth)), 0)
    return result, k


def resample(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Positions of `count` draws in random order, and how many independent ones they are worth.

    Systematic resampling repeats a draw only if its weight demands it.
    """
    chosen = stratified(softmax(log_weights), count, rng.uniform())
    effective = min(count**2 / np.sum(np.bincount(chosen) ** 2), effective_size(log_weights))
    return rng.permutation(chosen), float(effective)


def choose_rows(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each column, a row that is drawn in proportion to its weight."""
    return np.argmax(log_weights + rng.gumbel(size=log_weights.shape), axis=0)
