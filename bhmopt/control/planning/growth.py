"""How far the plant may stray from a plan, by the number of steps that it is left to itself: the age.

Each kind of uncertainty grows in its own way. With the slopes A, after j steps:

    the estimate's error, of states, lasting disturbances and parameters    Fʲ P Fʲᵀ
    noise that is new at every step                                         Σᵢ Aⁱ Q Aⁱᵀ
    the predictor's own error, which is the same at every step              G M Gᵀ, with G = Σᵢ Aⁱ

Sensor noise moves nothing, and counts only through P.

Arrays with a row for each node or limit have the ages last: NumPy is slow along a short last axis.
"""

from dataclasses import dataclass
from functools import cached_property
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

    def covariances(self, errors: PredictorErrors, *, lasting_only: bool) -> np.ndarray:
        """Of the states (ages from 1, states, states), for the steps from the root."""
        total = self._sums @ errors.lasting[0] @ self._sums.mT
        if lasting_only:
            return total
        return total + self.base[1:] + (self.by_outputs @ errors.fresh[0] @ self.by_outputs.mT).cumsum(axis=0)

    def variances(self, errors: PredictorErrors, *, lasting_only: bool = False) -> np.ndarray:
        """Of the states (decisions, states, ages from 1)."""
        return self._with_states(np.eye(self.base.shape[1])[None], errors, lasting_only)[:, 0].clip(0)

    def deviations(self, weights: np.ndarray, errors: PredictorErrors, *, lasting_only: bool) -> np.ndarray:
        """Where the states (decisions, sums, states, ages from 1) are when each weighted sum is high.

        They move as their covariance says, so whatever the errors conserve stays conserved, and go on until
        one of them is a standard deviation out.
        """
        std = np.sqrt(self.variances(errors, lasting_only=lasting_only))
        moves = self._with_states(weights[:, None], errors, lasting_only)
        # A sum that cannot vary leaves only rounding, which must not be blown up.
        least = 1e-6 * np.abs(weights) @ std + _TINY
        return moves / np.maximum((np.abs(moves) / (std[:, None] + _TINY)).max(axis=2), least)[:, :, None]

    def reach(self, gradients: np.ndarray, errors: PredictorErrors) -> np.ndarray:
        """The standard deviation (rows, ages from 0) of limits with these `gradients`, and `errors` by row.

        Independent outputs of the predictor add up, as at the worst corner of their box. Correlated ones
        cancel as far as they really do.
        """
        variance = np.einsum("rsj,rs->rj", responses(gradients, self.base), gradients)
        if errors.fresh.any() or errors.lasting.any():
            own, joint = _shares(responses(gradients, self.by_outputs), errors.fresh)
            by_output, together = _shares(responses(gradients, self._sums), errors.lasting)
            by_output += own.cumsum(axis=2)
            together += joint.cumsum(axis=1)
            apart = np.maximum(by_output.sum(axis=1), together) + _TINY
            corner = np.sqrt(by_output).sum(axis=1) ** 2 / apart
            variance[:, 1:] = (variance[:, 1:] + together) * np.maximum(corner, 1.0)
        return np.sqrt(variance.clip(0))

    def leading_error(self, covariance: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The error of the estimate, one standard deviation long, that moves the weighted states most."""
        std = np.sqrt(np.diag(covariance).clip(_TINY))
        variances, axes = np.linalg.eigh(covariance / std / std[:, None])
        factor = std[:, None] * axes * np.sqrt(variances.clip(0))
        effects = (weights[:, None] * self.powers[1:, : len(weights)] @ factor).reshape(-1, len(std))
        axis = np.linalg.eigh(effects.T @ effects)[1][:, -1]
        return factor @ axis * np.copysign(1.0, (effects @ axis).sum())

    @cached_property
    def _sums(self) -> np.ndarray:
        return self.by_outputs.cumsum(axis=0)

    def _with_states(self, weights: np.ndarray, errors: PredictorErrors, lasting_only: bool) -> np.ndarray:
        """The covariance (decisions, sums, states, ages from 1) of each state with some weighted sums.

        `weights` is (sums, states or 1, states). The result is linear in the `errors`, so one product of
        matrices serves all nodes.
        """

        def table(effects: np.ndarray) -> np.ndarray:
            return np.einsum("jkso,jsp->opksj", weights @ effects[:, None], effects)

        total = np.tensordot(errors.lasting, table(self._sums))
        if not lasting_only:
            total += np.tensordot(errors.fresh, table(self.by_outputs).cumsum(axis=4))
            total += np.einsum("kst,jts->ksj", weights, self.base[1:])
        return total


def responses(gradients: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """What `effects` (ages, states, causes) do (rows, causes, ages) to limits with these `gradients`."""
    ages, states, causes = effects.shape
    flat = effects.transpose(1, 2, 0).reshape(states, causes * ages)
    return (gradients @ flat).reshape(len(gradients), causes, ages)


def _shares(effects: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variance that each output causes alone (rows, outputs, ages), and that of all together."""
    own = effects**2 * np.diagonal(covariance, axis1=1, axis2=2)[..., None]
    return own, np.einsum("roj,roj->rj", covariance @ effects, effects)


def leading_weights(covariance: np.ndarray) -> np.ndarray:
    """The weighted sum of the states that varies most, when each is measured by its own spread."""
    std = np.sqrt(np.diag(covariance).clip(0))
    inverse = np.divide(1, std, out=np.zeros(len(std)), where=std > 0)
    correlation = covariance * inverse * inverse[:, None] + _TOGETHER * np.outer(std > 0, std > 0)
    axis = np.linalg.eigh(correlation)[1][:, -1]
    return axis * inverse * np.copysign(1.0, axis @ 0.5 ** np.arange(len(axis)))
