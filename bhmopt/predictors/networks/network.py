"""A Bayesian neural network that needs only NumPy."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pyomo.common.gc_manager import PauseGC

from bhmopt.checks import whole_number
from bhmopt.errors import ModelError
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.predictors.base import CHUNK_ENTRIES, Predictor
from bhmopt.predictors.gaussians import Gaussians, Linearization
from bhmopt.predictors.networks.layers import Extrapolation, HiddenLayers, LastLayer, Noise, mixture_at
from bhmopt.predictors.networks.update import updated
from bhmopt.predictors.signature import Signature
from bhmopt.storage import stored
from bhmopt.tables import listing, paired_tables

FORMULATIONS = ("reduced", "full")


@stored(
    "Network",
    "signature centre scale hidden last extrapolation "
    "noise method held_out_scores held_out_rmse affine_outputs formulation",
)
@dataclass(frozen=True, repr=False, eq=False)
class Network(Predictor):
    """Equally likely networks, each with a Gaussian last layer, and a noise term that they share.

    With z = (x − centre) / scale, member m says y ~ N(φₘ(z)·wₘ, ‖Lₘᵀφₘ(z)‖² + σ(z)²), and adds
    to that variance outside the range of the data.
    `fit_bnn` and `fit_affine` make one.
    """

    signature: Signature
    centre: np.ndarray
    scale: np.ndarray
    hidden: HiddenLayers
    last: LastLayer
    extrapolation: Extrapolation
    noise: Noise
    #: "ensemble", "variational" or "affine": what was asked for.
    method: str
    #: (y − mean) / std at rows that the predicting networks had not seen: (rows, outputs), in time order.
    held_out_scores: np.ndarray
    #: The root mean square error of each output on those rows when fitted, for "network" and "affine".
    held_out_rmse: dict[str, np.ndarray]
    #: The outputs that use the affine fit because the network did not beat it.
    affine_outputs: tuple[str, ...] = ()
    formulation: str = "reduced"

    @property
    def weights(self) -> np.ndarray:
        members = len(self.last.mean)
        return np.full(members, 1 / members)

    def gaussians(self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS) -> Gaussians:
        hidden, last = self.hidden, self.last
        if members is not None:
            hidden, last = hidden.of_members(members), last.of_members(members)
        # A block has thousands of new nodes and no garbage, so collecting while it is built is wasted.
        with PauseGC() if xp.symbolic else nullcontext():
            z = xp.named("scaled_input", (x - self.centre) / self.scale)
            features = hidden.features(z, hidden.activations(z, xp, lift=self.formulation == "full"))
            mean, variance = last.moments(features, xp)
        mean = xp.named("network_mean", mean)
        variance = xp.named("network_variance", variance + self.extrapolation.variance(z, xp))
        independent = Gaussians.independent(mean, variance, variance[:1, :1])
        return replace(independent, noise_covariance=self.noise.covariance(z, xp)[None])

    def chunks(self, points: int) -> Iterator[slice]:
        # The widest array holds every member's units, not just its outputs.
        widest = max(self.last.mean[0].size, len(self.outputs) ** 2, *self.hidden.widths)
        size = max(1, CHUNK_ENTRIES // (len(self.last.mean) * widest))
        return (slice(start, start + size) for start in range(0, points, size))

    def linearize(self, x: np.ndarray) -> Linearization:
        """Moments at `x`, with the mean's exact Jacobian."""
        if self.signature.log_outputs:
            return super().linearize(x)
        z = (x - self.centre) / self.scale
        activations = self.hidden.activations(z)
        means, variances = self.last.moments(self.hidden.features(z, activations))
        members, _, outputs = means.shape
        width = self.last.mean.shape[-1] - len(self.centre) - 1

        slopes = self.last.mean[:, :, None, width:-1]
        if activations:
            backward = self.last.mean[:, :, None, :width]
            for weight, h in zip(self.hidden.weights[::-1], activations[::-1], strict=True):
                backward = (backward * self.hidden.slope(h)[:, None]) @ weight.mT[:, None]
            slopes = slopes + backward
        else:
            slopes = slopes.repeat(len(x), axis=2)
        jacobian = slopes.sum(axis=0).swapaxes(0, 1) / (members * self.scale)

        mean = means.sum(axis=0) / members
        deviations = (means - mean).swapaxes(0, 1)
        within = variances.sum(axis=0) / members + self.extrapolation.variance(z)
        model = deviations.mT @ deviations / members + within[..., None] * np.eye(outputs)
        return Linearization(mean, jacobian, model, self.noise.covariance(z))

    def update(self, X: Any, Y: Any) -> "Network":
        """A network that has also learned from `X` and `Y`, with this one's posterior as its prior.

        Each member's last layer is updated exactly. If the new rows show that the plant has changed, the
        prior is first widened, and the noise rescaled, by the amounts that they make most likely.
        """
        if self.last.factor.shape[-1] == 0:
            raise ModelError("These are draws of a network's weights. Update the network, then draw again.")
        X, Y = paired_tables(X, Y, inputs=self.inputs, outputs=self.outputs)
        z, y = (X.to_numpy() - self.centre) / self.scale, self.signature.linked(Y)
        last, noise, scores = updated(self.hidden, self.last, self.noise, z, y)
        if scores is None:
            mean, variance = mixture_at(self.hidden, self.last, z)
            variance += self.extrapolation.variance(z) + noise.std(z) ** 2
            scores = np.concatenate([self.held_out_scores, (y - mean) / np.sqrt(variance)])
        signature, wider = self.signature.covering(X), self.extrapolation.covering(z)
        learned = replace(self, last=last, noise=noise, held_out_scores=scores)
        return replace(learned, signature=signature, extrapolation=wider)

    def draw(self, count: int = 100, *, seed: int = 0) -> "Network":
        """A network whose members are `count` Monte Carlo draws of the weights, w = μ + Lε.

        Its `predict(X, noise=False)` gives the sample mean and standard deviation of the draws.
        """
        whole_number(count, "count", least=1)
        members = np.arange(count) % len(self.last.mean)
        last = self.last.of_members(members)
        shocks = np.random.default_rng(seed).standard_normal((*last.mean.shape, 1))
        drawn = LastLayer(last.mean + (last.factor @ shocks)[..., 0], last.factor[..., :0])
        return replace(self, hidden=self.hidden.of_members(members), last=drawn)

    def with_formulation(self, formulation: str) -> "Network":
        """A copy that enters Pyomo blocks in `"reduced"` space, as expressions alone, or in `"full"` space,
        with a variable and an equality for every hidden unit."""
        if formulation not in FORMULATIONS:
            raise ModelError(f"formulation must be one of {listing(FORMULATIONS)}, not {formulation!r}.")
        return replace(self, formulation=formulation)

    def _report(self) -> list[str | pd.DataFrame]:
        widths = "-".join(map(str, self.hidden.widths))
        shape = f"{len(self.weights)} × {widths} {self.hidden.activation}" if widths else "no hidden layers"
        lines = [f"Network ({self.method}, {shape}): {', '.join(self.inputs)} → {', '.join(self.outputs)}"]
        if self.affine_outputs:
            lines.append(
                f"Fell back to the affine fit for {listing(self.affine_outputs)}: "
                "the network did not clearly beat it on held-out rows."
            )
        table = {f"held-out RMSE, {name}": errors for name, errors in self.held_out_rmse.items()}
        table["noise std at the centre"] = self.noise.std(np.zeros((1, len(self.inputs))))[0]
        return [*lines, pd.DataFrame(table, index=list(self.outputs))]
