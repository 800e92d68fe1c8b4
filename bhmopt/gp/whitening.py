"""Inverse Cholesky factors of the residuals' covariance, for each set of hyperparameters.

Residuals travel as one vector: the first output's rows, then the second's, and so on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.linalg import block_diag

from bhmopt.errors import FitError
from bhmopt.gp.arrays import batches
from bhmopt.gp.conditioning import Conditioning
from bhmopt.gp.covariance import Hyperparameters, OutputRows


@dataclass(frozen=True, eq=False)
class Whitening:
    """V, with VᵀV the inverse covariance. It is block diagonal, after sorting the residuals into blocks."""

    #: For each group of equally large blocks, their positions in the vector: (blocks, size).
    positions: tuple[np.ndarray, ...]
    #: And their factors, (sets, blocks, size, size).
    factors: tuple[np.ndarray, ...]

    def apply(self, vectors: np.ndarray, sets: np.ndarray, *, transposed: bool = False) -> np.ndarray:
        """V, or Vᵀ, times `vectors` of shape (draws, ..., residuals), each draw with its own set."""
        if len(self.factors) == 1 and self.factors[0].shape[-1] == 1:
            # Independent residuals need no loop over the sets.
            scales = self.factors[0][sets, :, 0, 0]
            return vectors * np.expand_dims(scales, tuple(range(1, vectors.ndim - 1)))
        result = np.empty(vectors.shape)
        for own, draws in by_set(sets):
            flat = vectors[draws].reshape(-1, vectors.shape[-1])
            for positions, factor in zip(self.positions, self.factors, strict=True):
                matrices = factor[own] if transposed else factor[own].mT
                flat[:, positions] = (flat[:, positions].swapaxes(0, 1) @ matrices).swapaxes(0, 1)
            result[draws] = flat.reshape(len(draws), *vectors.shape[1:])
        return result

    def solved(self, vectors: np.ndarray, sets: np.ndarray) -> np.ndarray:
        """The inverse covariance times `vectors`."""
        return self.apply(self.apply(vectors, sets), sets, transposed=True)

    def precisions(self) -> np.ndarray:
        """The diagonal of the inverse covariance, as (sets, residuals)."""
        result = np.empty((len(self.factors[0]), sum(positions.size for positions in self.positions)))
        for positions, factor in zip(self.positions, self.factors, strict=True):
            result[:, positions] = np.einsum("sbij,sbij->sbj", factor, factor)
        return result


def by_set(sets: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each set that occurs, in order, with the positions at which it does."""
    order = np.argsort(sets, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(sets[order])) + 1) if len(sets) else ():
        yield sets[positions[0]], positions


def output_slices(rows: Sequence[OutputRows]) -> list[slice]:
    ends = np.cumsum([len(own.u) for own in rows])
    return [slice(end - len(own.u), end) for end, own in zip(ends, rows, strict=True)]


def setting_numbers(rows: Sequence[OutputRows]) -> np.ndarray:
    """For each residual, a number that is the same for outputs measured together."""
    keys = np.vstack([np.column_stack([own.places, own.runs]) for own in rows])
    return np.unique(keys, axis=0, return_inverse=True)[1].ravel()


def dense_whitening(
    kernel: str, h: Hyperparameters, rows: Sequence[OutputRows], noise_correlation: np.ndarray | None
) -> Whitening:
    """One block for each output or, if they share noise, one for all."""
    slices, settings = output_slices(rows), setting_numbers(rows)
    groups = [[j] for j in range(len(rows))] if noise_correlation is None else [list(range(len(rows)))]
    positions = [np.arange(slices[group[0]].start, slices[group[-1]].stop)[None] for group in groups]
    factors = [np.empty((len(h), 1, own.size, own.size)) for own in positions]
    for group, factor in zip(groups, factors, strict=True):
        drifts = [rows[j].drift_correlations() if h.drift_shares.any() else None for j in group]
        for part in batches(len(h), factor[0].size):
            own = [
                rows[j].covariance(kernel, h[part, j], drift) for j, drift in zip(group, drifts, strict=True)
            ]
            covariance = own[0] if noise_correlation is None else block_diag(*own)
            for j, k in combinations(group, 2):
                _, left, right = np.intersect1d(settings[slices[j]], settings[slices[k]], return_indices=True)
                shared = (
                    rows[j].white_variance(h[part, j])[:, left] * rows[k].white_variance(h[part, k])[:, right]
                )
                # LAPACK reads only this triangle.
                covariance[:, slices[k].start + right, slices[j].start + left] = (
                    noise_correlation[j, k] * np.sqrt(shared)  # type: ignore[index]
                )
            factor[part, 0] = [_inverse_factor(matrix) for matrix in covariance]
    return Whitening(tuple(positions), tuple(factors))


def noise_whitening(
    h: Hyperparameters, rows: Sequence[OutputRows], noise_correlation: np.ndarray | None
) -> Whitening:
    """For white noise alone: one block for each reading or, if outputs share noise, for each row."""
    sd = np.sqrt(np.hstack([own.white_variance(h[:, j]) for j, own in enumerate(rows)]))
    if noise_correlation is None:
        return Whitening((np.arange(sd.shape[1])[:, None],), (1 / sd[..., None, None],))
    settings = setting_numbers(rows)
    table = np.full((settings.max() + 1, len(rows)), -1)
    for j, own in enumerate(output_slices(rows)):
        table[settings[own], j] = np.arange(own.start, own.stop)
    positions, factors = [], []
    for measured in np.unique(table >= 0, axis=0):
        positions.append(table[((table >= 0) == measured).all(axis=1)][:, measured])
        factor = _inverse_factor(noise_correlation[np.ix_(measured, measured)])
        factors.append(factor / sd[:, positions[-1]][:, :, None, :])
    return Whitening(tuple(positions), tuple(factors))


def _inverse_factor(covariance: np.ndarray) -> np.ndarray:
    try:
        return Conditioning(covariance).whitener()
    except np.linalg.LinAlgError:
        raise FitError(
            "The data's covariance is singular. Give noise_sd, or drop rows that nearly repeat."
        ) from None
