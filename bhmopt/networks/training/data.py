"""What all ways of fitting a network share: standardised data, held-out errors, and the way back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri, stdtrit

from bhmopt.data.tables import standardised
from bhmopt.networks.holdout import Blocks, calibrated_noise
from bhmopt.networks.last_layer import fit_last_layer
from bhmopt.networks.layers import Extrapolation, HiddenLayers, LastLayer, mixture_at
from bhmopt.networks.network import Network
from bhmopt.networks.training.autocorrelation import input_memory, memory
from bhmopt.networks.training.excitation import thin_axes, without_idle_directions
from bhmopt.networks.training.neighbourhoods import design_effect, neighbourhoods
from bhmopt.predictors.signature import Signature

# A log of this many operating points may have missed half of the curvature, so `growth` is doubled.
_FEW_POINTS = 10


@dataclass(frozen=True)
class NetworkFit:
    """Layers in standardised units, with the errors and model variances (rows, outputs) that judge them.

    A row in one of the folds of `blocks` was predicted by layers that had not seen it.
    """

    hidden: HiddenLayers
    last: LastLayer
    blocks: Blocks
    errors: np.ndarray
    variance: np.ndarray

    @property
    def rmse(self) -> np.ndarray:
        return np.sqrt((self.errors[self.blocks.held] ** 2).mean(axis=0))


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
    #: Each row's run, numbered from 0.
    runs: np.ndarray
    #: Whether the rows of a run are in time order.
    timed: bool
    #: The rows that the inputs take to reach a new operating point.
    memory: float
    #: With no time or runs, each row's neighbourhood, if the rows gather.
    gathered: np.ndarray | None

    @classmethod
    def of(
        cls, signature: Signature, x: np.ndarray, y: np.ndarray, runs: np.ndarray, timed: bool
    ) -> "TrainingData":
        (z, x_centre, x_scale), (y, y_centre, y_scale) = standardised(x), standardised(y)
        z, runs = without_idle_directions(z, y), np.unique(runs, return_inverse=True)[1]
        slowness, gathered = (input_memory(z), None) if timed or runs.any() else (1.0, neighbourhoods(z))
        return cls(signature, z, y, x_centre, x_scale, y_centre, y_scale, runs, timed, slowness, gathered)

    def blocks(self) -> Blocks:
        """Whole runs or neighbourhoods are held out if there are several, and otherwise stretches of rows."""
        if self.gathered is not None:
            return Blocks.of(self.gathered)
        return Blocks.of(self.runs) if self.runs.any() else Blocks.consecutive(len(self.z), self.memory)

    def rows_per_error(self, errors: np.ndarray) -> np.ndarray:
        """How many rows count as one, for each output, since they share their error."""
        if self.gathered is not None:
            return design_effect(errors, self.gathered)
        return memory(errors) if self.timed else np.ones(errors.shape[1])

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

    def affine_fit(self, blocks: Blocks) -> NetworkFit:
        none, folds = HiddenLayers(), blocks.folds
        judged = self.judge(self.last_layers([none] * len(folds), folds), folds)
        return NetworkFit(none, fit_last_layer(none, self.z, self.y), blocks, *judged)

    def network(
        self, method: str, fit: NetworkFit, *, affine: NetworkFit, curved: NetworkFit | None = None
    ) -> Network:
        """`fit` with its calibrated noise, in the data's own units, and the errors of the fits compared."""
        # Beyond the data, each standard deviation further may add as much error as a straight line has.
        growth = affine.rmse * (method != "variational")
        axes = thin_axes(self.z, growth)
        variance = fit.variance.copy()
        for fold in fit.blocks.folds:
            variance[fold] += Extrapolation.around(self.z[~fold], growth, axes).variance(self.z[fold])
        errors, between_runs = _within_runs(fit.errors, self.runs)
        residuals = _within_runs(self.y - mixture_at(fit.hidden, fit.last, self.z)[0], self.runs)[0]
        noise, total = calibrated_noise(self.z, errors, variance, fit.blocks, residuals)
        between_runs = between_runs * _student_factor(self.runs.max())

        mean = fit.last.mean * self.y_scale[:, None]
        mean[..., -1] += self.y_centre
        compared = {"affine": affine} if curved is None else {"network": curved, "affine": affine}
        network = Network(
            signature=self.signature,
            centre=self.x_centre,
            scale=self.x_scale,
            hidden=fit.hidden,
            last=LastLayer(mean, fit.last.factor * self.y_scale[:, None, None]),
            extrapolation=Extrapolation.around(self.z, growth * self.y_scale, axes),
            noise=replace(noise, level=noise.level * self.y_scale),
            method=method,
            held_out_scores=(fit.errors / np.sqrt(total + between_runs))[fit.blocks.held],
            run_variance=between_runs * self.y_scale**2 if self.runs.any() else None,
            held_out_rmse={name: other.rmse * self.y_scale for name, other in compared.items()},
        )
        return network if method == "variational" else self._widened_for_memory(network, errors)

    def _widened_for_memory(self, network: Network, errors: np.ndarray) -> Network:
        """Allow for rows that repeat their neighbours. With independent rows nothing changes.

        Errors that last τ rows leave the weights τ times the variance. Inputs that visit few operating points
        understate the curvature beyond them.
        """
        lasting = self.rows_per_error(errors)
        per_point = ((self.memory if self.gathered is None else lasting) - 1) / len(self.z)
        last, beyond, noise = network.last, network.extrapolation, network.noise
        # Errors that last leave few independent ones to give their size.
        shortfall = _student_factor(len(errors) / lasting) / _student_factor(len(errors))
        return replace(
            network,
            last=replace(last, factor=last.factor * np.sqrt(lasting)[:, None, None]),
            extrapolation=replace(beyond, growth=beyond.growth * (1 + _FEW_POINTS * per_point)),
            noise=replace(noise, level=noise.level * np.sqrt(shortfall)),
        )


def _student_factor(freedom: np.ndarray | float) -> np.ndarray:
    """What a variance with few degrees of freedom needs, for a normal 90% interval to be Student's."""
    return (stdtrit(np.maximum(freedom, 1), 0.95) / ndtri(0.95)) ** 2


def _within_runs(errors: np.ndarray, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`errors` without an offset for each run, and the variance of those offsets."""
    counts = np.bincount(runs)[:, None]
    if len(counts) in (1, len(runs)):
        return errors, np.zeros(errors.shape[1])
    means = np.transpose([np.bincount(runs, column) for column in errors.T]) / counts
    within = ((errors - means[runs]) ** 2).sum(axis=0) / (len(runs) - len(counts)) + 1e-24
    between = np.maximum((means**2 - within / counts).mean(axis=0), 0)
    shrinkage = between / (between + within / counts)
    # An estimated offset takes some of its rows' noise with it.
    kept = np.maximum(1 - shrinkage / counts, 1e-12)
    return (errors - (shrinkage * means)[runs]) / np.sqrt(kept[runs]), between
