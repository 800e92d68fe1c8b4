"""How far the plant may stray from a plan, by the number of steps that it is left to itself: the age.

Each kind of uncertainty grows in its own way. With the slopes A, after j steps:

    the estimate's error, of states, lasting disturbances and parameters    Fʲ P Fʲᵀ
    noise that is new at every step                                         Σᵢ Aⁱ Q Aⁱᵀ
    the predictor's own error, which is the same at every step              G M Gᵀ, with G = Σᵢ Aⁱ

Sensor noise moves nothing, and counts only through P.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

# Outputs whose correlation is above about minus this move together, as in the paper. It breaks the tie
# between the directions of independent outputs, which would otherwise flip with every step.
_TOGETHER = 0.1
_TINY = 1e-300


class PredictorErrors(NamedTuple):
    """Covariances (decisions, outputs, outputs) of the step from each node; one row stands for all."""

    fresh: np.ndarray
    lasting: np.ndarray


@dataclass(frozen=True, eq=False)
class Growth:
    """The model's slopes at the root, carried along the horizon. The first axis is the age, from 0."""

    #: Fʲ, over the states and then the estimator's other unknowns.
    powers: np.ndarray
    #: The states' covariance from all but the predictor.
    base: np.ndarray
    #: The states' response j + 1 steps after a unit of each mismatch output, and of each input.
    by_outputs: np.ndarray
    by_inputs: np.ndarray

    @classmethod
    def of(
        cls,
        horizon: int,
        transition: np.ndarray,
        covariance: np.ndarray,
        noise: np.ndarray,
        matrix: np.ndarray,
        input_slopes: np.ndarray,
    ) -> Self:
        powers, size = [np.eye(len(transition))], len(matrix)
        for _ in range(horizon):
            powers.append(powers[-1] @ transition)
        rows = np.array(powers)[:, :size]
        base = rows @ covariance @ rows.mT
        base[1:] += (rows[:-1] @ noise @ rows[:-1].mT).cumsum(axis=0)
        return cls(np.array(powers), base, rows[:-1, :, :size] @ matrix, rows[:-1, :, :size] @ input_slopes)

    def covariances(self, errors: PredictorErrors, *, lasting_only: bool = False) -> np.ndarray:
        """Of the states (decisions, ages from 1, states, states)."""
        sums = self.by_outputs.cumsum(axis=0)
        total = sums @ errors.lasting[:, None] @ sums.mT
        if lasting_only:
            return total
        return (
            total
            + self.base[1:]
            + (self.by_outputs @ errors.fresh[:, None] @ self.by_outputs.mT).cumsum(axis=1)
        )

    def variances(self, errors: PredictorErrors) -> np.ndarray:
        """The diagonals of the `covariances`."""
        fresh, lasting = (
            ((parts @ covariance[:, None]) * parts).sum(axis=3)
            for parts, covariance in zip(
                (self.by_outputs, self.by_outputs.cumsum(axis=0)), errors, strict=True
            )
        )
        return (np.diagonal(self.base[1:], axis1=1, axis2=2) + fresh.cumsum(axis=1) + lasting).clip(0)

    def reach(self, gradients: np.ndarray, errors: PredictorErrors) -> np.ndarray:
        """The standard deviation (ages from 0, rows) of limits with these `gradients`, and `errors` by row.

        Independent outputs of the predictor add up, as at the worst corner of their box. Correlated ones
        cancel as far as they really do.
        """
        effects = gradients @ self.by_outputs
        sums = effects.cumsum(axis=0)
        by_output = np.zeros(effects.shape)
        together = np.zeros(effects.shape[:2])
        for parts, covariance, adds in ((effects, errors.fresh, True), (sums, errors.lasting, False)):
            own = parts**2 * np.diagonal(covariance, axis1=1, axis2=2)
            joint = ((parts.swapaxes(0, 1) @ covariance).swapaxes(0, 1) * parts).sum(axis=2)
            by_output += own.cumsum(axis=0) if adds else own
            together += joint.cumsum(axis=0) if adds else joint
        variance = ((gradients @ self.base) * gradients).sum(axis=2)
        variance[1:] += together
        corner = np.sqrt(by_output).sum(axis=2) ** 2 / (np.maximum(by_output.sum(axis=2), together) + _TINY)
        variance[1:] *= np.maximum(corner, 1.0)
        return np.sqrt(variance.clip(0))

    def leading_error(self, covariance: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The error of the estimate, one standard deviation long, that moves the weighted states most."""
        std = np.sqrt(np.diag(covariance).clip(_TINY))
        variances, axes = np.linalg.eigh(covariance / std / std[:, None])
        factor = std[:, None] * axes * np.sqrt(variances.clip(0))
        effects = (weights[:, None] * self.powers[1:, : len(weights)] @ factor).reshape(-1, len(std))
        axis = np.linalg.eigh(effects.T @ effects)[1][:, -1]
        return factor @ axis * np.copysign(1.0, (effects @ axis).sum())


def leading_weights(covariance: np.ndarray) -> np.ndarray:
    """The weighted sum of the states that varies most, when each is measured by its own spread."""
    std = np.sqrt(np.diag(covariance).clip(0))
    inverse = np.divide(1, std, out=np.zeros(len(std)), where=std > 0)
    axis = np.linalg.eigh(covariance * inverse * inverse[:, None] + _TOGETHER * np.outer(std > 0, std > 0))[
        1
    ][:, -1]
    return axis * inverse * np.copysign(1.0, axis @ 0.5 ** np.arange(len(axis)))


def deviations(covariances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Where the states (decisions, ages, directions, states) are when each of the weighted sums is high.

    They move as their covariance says, so whatever the errors conserve stays conserved, and go on until one
    of them is a standard deviation out.
    """
    std = np.sqrt(np.diagonal(covariances, axis1=2, axis2=3).clip(0))[:, :, None]
    moves = weights @ covariances
    # A sum that cannot vary leaves only rounding, which must not be blown up.
    least = 1e-6 * (np.abs(weights) * std).sum(axis=3, keepdims=True) + _TINY
    return moves / np.maximum((np.abs(moves) / (std + _TINY)).max(axis=3, keepdims=True), least)
