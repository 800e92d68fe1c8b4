"""A Bayesian neural network that needs only NumPy."""

from collections.abc import Collection, Hashable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from bhmopt.checks import one_of, whole_number
from bhmopt.compile.threads import paused_gc
from bhmopt.data.cells import logger_codes
from bhmopt.data.tables import paired_tables
from bhmopt.data.wild import Verdict
from bhmopt.errors import ModelError, listing
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.gp.edges import NOTICED, EdgeReadings
from bhmopt.networks.layers import Extrapolation, HiddenLayers, LastLayer, Noise, mixture_at
from bhmopt.networks.update import RECENT, ROWS_TO_RECALIBRATE, RecentRows, updated
from bhmopt.numerics.quadrature import spread_points
from bhmopt.predictors.base import CHUNK_ENTRIES, Predictor
from bhmopt.predictors.estimates import suspect_finding
from bhmopt.predictors.gaussians import Gaussians, Linearization
from bhmopt.predictors.report import FitReport
from bhmopt.predictors.signature import Signature
from bhmopt.storage import stored

FORMULATIONS = ("reduced", "full")
_STAND_INS = 1024  # enough to show the usual errors and the spacing of the rows


@stored(
    "Network",
    "signature centre scale hidden last extrapolation "
    "noise method held_out_scores held_out_rmse affine_outputs formulation "
    "run_variance reserved_scores suspects unexplored notes recent robust edges",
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
    #: (y − mean) / std at rows that the predicting networks had not seen: (rows, outputs), in time order
    #: if that is known, and otherwise in the table's.
    held_out_scores: np.ndarray
    #: The root mean square error of each output on those rows when fitted, for "network" and "affine".
    held_out_rmse: dict[str, np.ndarray]
    #: The outputs that use the affine fit because the network did not beat it.
    affine_outputs: tuple[str, ...] = ()
    formulation: str = "reduced"
    #: The variance of a new run's offset in each output, if runs were declared.
    run_variance: np.ndarray | None = None
    #: The scores, in the outputs' own units, of the rows that were reserved for `risk=`.
    reserved_scores: np.ndarray | None = None
    suspects: pd.Index | None = None
    #: Directions of z, as columns, in which the data hardly moved.
    unexplored: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    recent: RecentRows | None = None
    #: Whether `update` leaves out wild rows, as the fit did.
    robust: bool = True
    #: Odd readings that may be real, in the standardised inputs.
    edges: EdgeReadings | None = None

    @property
    def suspect_rows(self) -> list[Any]:
        """The labels of the wild rows, which the fit and its updates have left out."""
        return self.report().suspect_rows

    @property
    def doubted_inputs(self) -> np.ndarray | None:
        return self.edges.inputs if self.edges else None

    @property
    def findings(self) -> tuple[str, ...]:
        """What needs the user's action, in sentences. Printing the network shows them."""
        return self.report().findings

    def report(self) -> FitReport:
        """The findings, the wild rows, and each output's error on rows that the fit did not see."""
        suspects = pd.Index([]) if self.suspects is None else self.suspects
        unexplored = _unexplored_findings(*_unexplored_inputs(self.unexplored, self.signature))
        table = {f"held-out RMSE, {name}": errors for name, errors in self.held_out_rmse.items()}
        table["noise std at the centre"] = self.noise.std(np.zeros((1, len(self.centre))))[0]
        if self.run_variance is not None:
            table["std between runs"] = np.sqrt(self.run_variance)
        fallback = (
            f"Fell back to the affine fit for {listing(self.affine_outputs)}: "
            "the network did not clearly beat it on held-out rows."
        )
        doubts = [self.edges.finding] if self.edges else []
        return FitReport(
            suspects=suspects,
            findings=(*unexplored, *suspect_finding(suspects), *doubts, *self.notes),
            notes=(fallback,) if self.affine_outputs else (),
            left_out=pd.DataFrame(table, index=list(self.outputs)),
        )

    def for_control(self, states: Collection[str], inputs: Collection[str]) -> "Network":
        """Itself or, if feedback tied one of `inputs` to the `states`, a copy that is as sure everywhere.

        Any other control law leaves such a log at once, and margins for that would leave no plan. Like the
        nominal one, the controller must then rely on its feedback to correct the gain.
        """
        tied = set(_unexplored_inputs(self.unexplored, self.signature)[1])
        if self.unexplored is None or tied.isdisjoint(states) or tied.isdisjoint(inputs):
            return self
        directions = np.pad(self.unexplored, ((sum(self.hidden.widths[-1:]), 1), (0, 0)))
        last = replace(self.last, factor=self.last.factor - directions @ directions.T @ self.last.factor)
        beyond = replace(self.extrapolation, growth=0 * self.extrapolation.growth)
        return replace(self, last=last, extrapolation=beyond)

    @property
    def conformal_scores(self) -> np.ndarray:
        return self.held_out_scores if self.reserved_scores is None else self.reserved_scores

    @property
    def ordered_scores(self) -> np.ndarray:
        return self.held_out_scores

    @property
    def identity(self) -> Hashable:
        return self.inputs, self.outputs, self.last.mean.tobytes(), self.last.factor.tobytes()

    @property
    def weights(self) -> np.ndarray:
        members = len(self.last.mean)
        return np.full(members, 1 / members)

    def standardised(self, x: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        return (self.signature.with_indicators(x, xp) - self.centre) / self.scale

    def _further_variance(self, z: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        """What the weights do not account for: the distance from the data, odd readings, and a new run."""
        beyond = self.extrapolation.variance(z, xp)
        if self.edges is not None:
            beyond = beyond + self.edges.covariance(z[:, None], len(self.outputs), xp)[..., 0, 0]
        return beyond if self.run_variance is None else beyond + self.run_variance

    def linked_moments(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and standard deviation of a measurement at `x`, or of a positive one's logarithm."""
        z = self.standardised(x)
        mean, variance = mixture_at(self.hidden, self.last, z)
        return mean, np.sqrt(variance + self._further_variance(z) + self.noise.std(z) ** 2)

    def measured_scores(self, x: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """`scores` by `linked_moments`, as scores by the outputs' own means and standard deviations."""
        if not self.signature.log_outputs or not len(x):
            return scores
        (mean, std), logarithmic = self.linked_moments(x), self.signature.logarithmic
        y = mean + std * scores
        with np.errstate(all="ignore"):
            y[:, logarithmic] = np.exp(y[:, logarithmic])
            found = self.moments(x)
            variances = np.diagonal(found.model_covariance + found.noise, axis1=1, axis2=2)
            return np.nan_to_num((y - found.mean) / np.sqrt(variances), nan=np.inf)

    def gaussians(self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS) -> Gaussians:
        hidden, last = self.hidden, self.last
        if members is not None:
            hidden, last = hidden.of_members(members), last.of_members(members)
        # A block has thousands of new nodes and no garbage, so collecting while it is built is wasted.
        with paused_gc() if xp.symbolic else nullcontext():
            z = xp.named("scaled_input", self.standardised(x, xp))
            features = hidden.features(z, hidden.activations(z, xp, lift=self.formulation == "full"))
            mean, variance = last.moments(features, xp)
        mean = xp.named("network_mean", mean)
        variance = xp.named("network_variance", variance + self._further_variance(z, xp))
        independent = Gaussians.independent(mean, variance, variance[:1, :1])
        return replace(independent, noise_covariance=self.noise.covariance(z, xp)[None])

    def response_covariance(
        self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS
    ) -> np.ndarray:
        hidden, last = self.hidden, self.last
        if members is not None:
            hidden, last = hidden.of_members(members), last.of_members(members)
        z = xp.named("scaled_input", self.standardised(x.reshape(-1, x.shape[2]), xp))
        features = hidden.features(z, hidden.activations(z, xp))
        whitened = xp.named("whitened", xp.matmul(features[:, None], last.factor))
        whitened = whitened.reshape(*whitened.shape[:2], *x.shape[:2], -1).swapaxes(1, 2)
        # What the data cannot speak for is taken to err the same way at every point.
        further = xp.named("further_std", xp.sqrt(self._further_variance(z, xp) + 1e-60))
        further = further.reshape(-1, *x.shape[:2], len(self.outputs)).swapaxes(2, 3)
        return xp.matmul(whitened, whitened.mT) + further[..., :, None] * further[..., None, :]

    def chunks(self, points: int) -> Iterator[slice]:
        # The widest array holds every member's units, not just its outputs.
        widest = max(self.last.mean[0].size, len(self.outputs) ** 2, *self.hidden.widths)
        size = max(1, CHUNK_ENTRIES // (len(self.last.mean) * widest))
        return (slice(start, start + size) for start in range(0, points, size))

    def linearize(self, x: np.ndarray) -> Linearization:
        """Moments at `x`, with the mean's exact Jacobian."""
        if self.signature.log_outputs:
            return super().linearize(x)
        z = self.standardised(x)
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
        if self.signature.categories:
            # A level cannot move, so it has no slope.
            columns = self.signature.indicator_columns
            jacobian = jacobian @ [np.eye(len(self.inputs))[k] * (level is None) for _, k, level in columns]

        mean = means.sum(axis=0) / members
        deviations = (means - mean).swapaxes(0, 1)
        within = variances.sum(axis=0) / members + self._further_variance(z)
        model = deviations.mT @ deviations / members + within[..., None] * np.eye(outputs)
        return Linearization(mean, jacobian, model, self.noise.covariance(z))

    def update(self, X: Any, Y: Any) -> "Network":
        """A network that has also learned from `X` and `Y`, with this one's posterior as its prior.

        Each member's last layer is updated exactly. If the new rows show that the plant has changed, the
        prior is first widened, and the noise rescaled, by the amounts that they make most likely. A wild row
        is left out, unless the next rows are as far off or the fit had `robust=False`.
        """
        if self.last.factor.shape[-1] == 0:
            raise ModelError("These are draws of a network's weights. Update the network, then draw again.")
        X, Y = paired_tables(X, Y, inputs=self.inputs, outputs=self.outputs, levels=self.signature.levels)
        network = replace(self, edges=None)
        rows, new, coded = network._among_earlier_rows(X, Y)
        verdict = Verdict.all_sound(rows.y.shape)
        if self.robust:
            verdict = rows.verdict(self.standardised(rows.x), network.linked_moments(rows.x)[1], self._bounds)
        wild = rows.waiting & verdict.wild.any(axis=1)
        learned = network._learned(
            rows.take(rows.waiting & ~wild), rows.take(rows.given & ~wild).may_show_change()
        )
        # The rows that were waiting have been judged anew.
        suspects = self.suspect_rows
        for label in rows.labels[rows.waiting & ~wild & ~new]:
            suspects.remove(label)
        coded[~coded] = wild[new]
        learned, doubted = learned.doubting(rows, verdict)
        doubted[-RECENT:] = True
        recent = replace(rows, waiting=wild).take(rows.given & doubted)
        return replace(learned, suspects=pd.Index([*suspects, *X.index[coded]]), recent=recent)

    @property
    def _bounds(self) -> np.ndarray:
        return np.transpose([self.signature.data_bounds[name] for name in self.inputs])

    def _among_earlier_rows(
        self, X: pd.DataFrame, Y: pd.DataFrame
    ) -> tuple[RecentRows, np.ndarray, np.ndarray]:
        """The new rows after the recent ones, which of all are new, and which rows of `X` hold a code.

        The network keeps no table, so rows with no label stand in for it, with its held-out scores.
        """
        scores = self.held_out_scores[-_STAND_INS:]
        low, high = self._bounds
        x = low + (high - low) * spread_points(len(scores), len(low))
        x = np.where([name in self.signature.levels for name in self.inputs], x.round(), x)
        mean, std = self.linked_moments(x)
        y = mean + std * scores
        table = np.r_[np.c_[X, Y], np.c_[x, np.exp(y, where=self.signature.logarithmic, out=y.copy())]]
        coded = np.apply_along_axis(logger_codes, 0, table)[: len(X)].any(axis=1) & self.robust
        earlier = RecentRows(x, y, scores, np.zeros(len(x), dtype=bool), pd.Index([None] * len(x)))
        x, y = X.to_numpy()[~coded], self.signature.linked(Y[~coded])
        mean, std = self.linked_moments(x) if len(x) else (y, y)
        rows = RecentRows(x, y, (y - mean) / std, np.ones(len(y), dtype=bool), X.index[~coded]).after(
            self.recent
        )
        if len(x) >= ROWS_TO_RECALIBRATE:
            # If the errors have grown, what is wild has grown with them.
            growth = np.median(np.abs(rows.scores), axis=0) / np.median(np.abs(scores) + 1e-12, axis=0)
            earlier = replace(earlier, scores=scores * np.maximum(growth, 1))
        # A stand-in next to a row would pass for a repeat of it.
        kept = np.ones(len(scores), dtype=bool)
        kept[KDTree(self.standardised(earlier.x)).query(self.standardised(rows.x[rows.waiting]))[1]] = False
        rows = rows.after(earlier.take(kept))
        return rows, np.arange(len(rows.x)) >= len(rows.x) - len(x), np.asarray(coded)

    def doubting(self, rows: RecentRows, verdict: Verdict) -> tuple["Network", np.ndarray]:
        """This network, less sure near those odd `rows` that may be real, and which those are."""
        if not verdict.real.any():
            return self, np.zeros(len(rows.x), dtype=bool)
        mean, std = self.linked_moments(rows.x)
        sizes = verdict.real * np.abs(rows.y - mean) * rows.given[:, None]
        # The mean of a positive output grows as the exponential of its variance.
        sizes = np.where(self.signature.logarithmic, np.minimum(sizes, 1), sizes)
        edges = EdgeReadings.of(
            self.standardised(rows.x), ~verdict.odd, sizes, std, pd.DataFrame(rows.x, rows.labels)
        )
        return replace(self, edges=edges), (sizes > NOTICED * std).any(axis=1)

    def _learned(self, rows: RecentRows, may_change: bool) -> "Network":
        if not len(rows.x):
            return self
        x, z = rows.x, self.standardised(rows.x)
        last, noise, fresh = updated(
            self.hidden, self.last, self.noise, z, rows.y, self.run_variance, may_change
        )
        unexplored = self.unexplored
        if unexplored is not None:
            unexplored = unexplored[:, np.abs(z @ unexplored).max(axis=0) < 1]
        network = replace(
            self,
            signature=self.signature.covering(pd.DataFrame(x, columns=list(self.inputs))),
            extrapolation=self.extrapolation.covering(z),
            last=last,
            noise=noise,
            unexplored=unexplored,
        )
        if fresh is not None:
            return replace(network, held_out_scores=fresh, reserved_scores=network.measured_scores(x, fresh))
        held_out = np.r_[self.held_out_scores, rows.scores]
        reserved = np.r_[self.conformal_scores, self.measured_scores(x, rows.scores)]
        return replace(network, held_out_scores=held_out, reserved_scores=reserved)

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
        """A copy that enters Pyomo blocks in `"reduced"` space, where the solver sees no new variable, or
        in `"full"` space, with a variable and an equality for every hidden unit."""
        one_of(formulation, "formulation", FORMULATIONS)
        return replace(self, formulation=formulation)

    def _report(self) -> list[str | pd.DataFrame]:
        widths = "-".join(map(str, self.hidden.widths))
        shape = f"{len(self.weights)} × {widths} {self.hidden.activation}" if widths else "no hidden layers"
        title = f"Network ({self.method}, {shape}): {', '.join(self.inputs)} → {', '.join(self.outputs)}"
        report = self.report()
        return [title, *report.notes, report.left_out, *report.findings]


def _unexplored_inputs(directions: np.ndarray | None, signature: Signature) -> tuple[list[str], list[str]]:
    """The inputs that never changed, and those that moved together."""
    if directions is None:
        return [], []
    # How much of each input's own axis lies in those directions.
    weights = dict(zip(signature.indicator_columns, (directions**2).sum(axis=1), strict=True))
    constant = [name for (name, _, _), weight in weights.items() if weight > 0.99]
    return constant, [name for (name, _, _), weight in weights.items() if 0.01 < weight <= 0.99]


def _unexplored_findings(constant: list[str], tied: list[str]) -> list[str]:
    sentences = [
        f"The data cannot identify the effect of {listing(constant)}, which never changed. Predictions at "
        "any other value are very uncertain.",
        f"The data cannot identify the separate effects of {listing(tied)}, which move together, as under "
        "feedback with no dither. Predictions where they part are very uncertain. Vary them independently.",
    ]
    return [sentence for sentence, names in zip(sentences, (constant, tied), strict=True) if names]
