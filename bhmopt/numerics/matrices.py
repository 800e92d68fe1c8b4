"""Square roots and leverages of matrices whose entries may have any units."""

import numpy as np

#: Rounding leaves a computed value uncertain by up to this share of its size.
ROUNDING = 1e-14
#: Below this share of each parameter's own effect, the effect of a combination is rounding error.
NO_EFFECT = 1e-7


def cholesky(matrices: np.ndarray) -> np.ndarray:
    """Cholesky factors, with NaN for the rare matrix that has none. NumPy would reject the whole stack."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return np.full_like(matrices, np.nan)
        return np.concatenate([cholesky(half) for half in np.array_split(matrices, 2)])


def scaled_spectrum(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The units that make the diagonals 1, and in those the eigenvalues and eigenvectors (columns)."""
    diagonals = np.diagonal(matrices, axis1=-2, axis2=-1)
    units = np.sqrt(np.where(diagonals > 0, diagonals, 1))
    levels, directions = np.linalg.eigh(matrices / units[..., :, None] / units[..., None, :])
    return units, np.maximum(levels, 0), directions


def covariance_factors(curvatures: np.ndarray) -> np.ndarray:
    """Laplace's approximation: F with FFᵀ the inverse of each curvature, however badly it is scaled."""
    units, levels, directions = scaled_spectrum(curvatures)
    # The symmetric root keeps each column close to one coordinate, and so keeps the covariance's zeros.
    root = directions / np.sqrt(np.maximum(levels, 1e-15))[:, None, :] @ directions.mT
    return root / units[:, :, None]


def leverages(jacobian: np.ndarray) -> np.ndarray:
    """The degrees of freedom that a least-squares fit takes from each residual. They add up to its rank."""
    unit_columns = jacobian / (np.linalg.norm(jacobian, axis=0) + 1e-300)
    directions, effects, _ = np.linalg.svd(unit_columns, full_matrices=False)
    return np.sum(directions[:, effects > NO_EFFECT] ** 2, axis=1)
