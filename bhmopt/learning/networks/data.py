"""What all ways of fitting a network share: standardised data, held-out errors, and the way back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bhmopt.errors import DataError
from bhmopt.learning.networks.autocorrelation import input_memory, memory
from bhmopt.learning.networks.last_layer import fit_last_layer
from bhmopt.predictors.networks.holdout import calibrated_noise, calibration_folds
from bhmopt.predictors.networks.layers import Extrapolation, HiddenLayers, LastLayer, mixture_at
from bhmopt.predictors.networks.network import Network
from bhmopt.predictors.signature import Signature
from bhmopt.tables import paired_tables, positive_outputs

# With fewer operating points than this, held-out rows cannot vouch for the noise at the next one.
_ENOUGH_POINTS = 25
# A log of this many operating points may have missed half of the curvature, so `growth` is doubled.
_FEW_POINTS = 10


@dataclass(frozen=True)
class NetworkFit:
    """Layers in standardised units, with the errors and model variances (rows, outputs) that judge them.

    A row in one of the `folds` was predicted by layers that had not seen it.
    """

    hidden: HiddenLayers
    last: LastLayer
    folds: Sequence[np.ndarray]
    errors: np.ndarray
    variance: np.ndarray

    @property
    def held(self) -> np.ndarray:
        return np.any(self.folds, axis=0)

    @property
    def rmse(self) -> np.ndarray:
        return np.sqrt((self.errors[self.held] ** 2).mean(axis=0))


@dataclass(frozen=True)
class TrainingData:
    """Inputs `z` and outputs `y` with mean 0 and standard deviation 1."""

    signature: Signature
    z: np.ndarray
    y: np.ndarray
    x_centre: np.ndarray
    x_scale: np.ndarray
    y_centre: np.ndarray
    y_scale: np.ndarray

    @classmethod
    def of(
        cls, X: Any, Y: Any, positive: bool | str | Sequence[str], units: Mapping[str, Any] | None
    ) -> "TrainingData":
        X, Y = paired_tables(X, Y)
        least = max(6, (5 * (X.shape[1] + 2) + 3) // 4)
        if len(X) < least:
            raise DataError(
                f"With {X.shape[1]} inputs it takes at least {least} rows to fit and check even an affine "
                f"model, but there are {len(X)}. Gather more, or use a physics model with bo.calibrate."
            )
        signature = Signature.of(X, list(Y.columns), log_outputs=positive_outputs(positive, Y), units=units)
        (z, *x_units), (y, *y_units) = _standardise(X.to_numpy()), _standardise(signature.linked(Y))
        return cls(signature, z, y, *x_units, *y_units)

    def folds(self) -> list[np.ndarray]:
        return calibration_folds(len(self.z), input_memory(self.z))

    def judge(
        self, models: Sequence[tuple[HiddenLayers, LastLayer]], folds: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Errors and model variances: of each fold by its own model, and of any other row by the first."""
        mean, variance = mixture_at(*models[0], self.z)
        for model, fold in zip(models[1:], folds[1:], strict=True):
            mean[fold], variance[fold] = mixture_at(*model, self.z[fold])
        return self.y - mean, variance

    def last_layers(
        self, hidden: Sequence[HiddenLayers], folds: Sequence[np.ndarray], stride: int = 1
    ) -> list[tuple[HiddenLayers, LastLayer]]:
        """Each fold's hidden layers, with a last layer that is fitted outside the fold."""
        return [
            (layers, fit_last_layer(layers, self.z[~fold][::stride], self.y[~fold][::stride]))
            for layers, fold in zip(hidden, folds, strict=True)
        ]

    def affine_fit(self, folds: Sequence[np.ndarray]) -> NetworkFit:
        none = HiddenLayers()
        judged = self.judge(self.last_layers([none] * len(folds), folds), folds)
        return NetworkFit(none, fit_last_layer(none, self.z, self.y), folds, *judged)

    def network(
        self, method: str, fit: NetworkFit, *, affine: NetworkFit, curved: NetworkFit | None = None
    ) -> Network:
        """`fit` with its calibrated noise, in the data's own units, and the errors of the fits compared."""
        # Beyond the data, each standard deviation further may add as much error as a straight line has.
        growth = affine.rmse * (method != "variational")

        def beyond(z: np.ndarray, unit: np.ndarray | float = 1.0) -> Extrapolation:
            return Extrapolation(z.min(axis=0), z.max(axis=0), growth * unit)

        variance = fit.variance.copy()
        for fold in fit.folds:
            variance[fold] += beyond(self.z[~fold]).variance(self.z[fold])
        residuals = self.y - mixture_at(fit.hidden, fit.last, self.z)[0]
        noise, scores = calibrated_noise(self.z, fit.errors, variance, fit.folds, residuals)

        mean = fit.last.mean * self.y_scale[:, None]
        mean[..., -1] += self.y_centre
        compared = {"affine": affine} if curved is None else {"network": curved, "affine": affine}
        network = Network(
            signature=self.signature,
            centre=self.x_centre,
            scale=self.x_scale,
            hidden=fit.hidden,
            last=LastLayer(mean, fit.last.factor * self.y_scale[:, None, None]),
            extrapolation=beyond(self.z, self.y_scale),
            noise=replace(noise, level=noise.level * self.y_scale),
            method=method,
            held_out_scores=scores,
            held_out_rmse={name: other.rmse * self.y_scale for name, other in compared.items()},
        )
        return network if method == "variational" else self._widened_for_memory(network, fit.errors)

    def _widened_for_memory(self, network: Network, errors: np.ndarray) -> Network:
        """Allow for rows that repeat their neighbours. With independent rows next to nothing changes.

        Errors that last τ rows leave the weights τ times the variance. Inputs that visit few operating points
        understate the curvature beyond them, and the error between them, which may be the affine fit's.
        """
        per_point = (input_memory(self.z) - 1) / len(self.z)
        last, beyond, noise = network.last, network.extrapolation, network.noise
        least = network.held_out_rmse["affine"] ** 2 * np.clip(_ENOUGH_POINTS * per_point - 1, 0, 1)
        shortfall = np.maximum(least / (noise.std(self.z) ** 2).mean(axis=0), 1)
        return replace(
            network,
            last=replace(last, factor=last.factor * np.sqrt(memory(errors))[:, None, None]),
            extrapolation=replace(beyond, growth=beyond.growth * (1 + _FEW_POINTS * per_point)),
            noise=replace(noise, level=noise.level * np.sqrt(shortfall)),
        )


def _standardise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    centre, scale = values.mean(axis=0), values.std(axis=0)
    # A column that never moved is measured against its own size, which follows its units.
    constant = scale <= 1e-12 * abs(centre)
    scale = np.where(constant, np.where(centre == 0, 1.0, abs(centre)), scale)
    return np.where(constant, 0.0, (values - centre) / scale), centre, scale
