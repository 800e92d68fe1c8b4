"""Priors of the hyperparameters, each a function of one standard normal coordinate.

Sizes are relative to s₀, the root mean square error of the best glass-box fit, so that units do not matter.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit

from bhmopt.calibration.posterior.likelihood import Observations
from bhmopt.gp.covariance import Hyperparameters

#: What follows each output's length scales and two tilts: logarithms of sizes, and logits of shares.
WALK_SDS, SIZES, RUN_SDS = slice(-12, -9), slice(-9, -7), slice(-2, None)
NOISE, GROWTH, DRIFT, SLOW_DRIFT, RUN_SHARE = range(-7, -2)
#: The three of them that set the white noise.
WHITE = slice(NOISE, SLOW_DRIFT)
#: The median and the log sd of the misfit, over s₀, that each term leaves. Two terms share s₀².
SIZE = 0.7, 1.5
# Most sensors neither drift nor scale with the output. These are wide, so that clear evidence prevails.
_GROWTH, _DRIFT = (-3.0, 3.5), (-8.0, 4.0)
# An instrument that reads over more than a decade is likely to have a relative error. Between these numbers
# of decades, the prior of the noise's growth moves by this much in its centre and its width.
_DECADES, _WIDE_RANGE = (0.6, 1.1), np.array([6.5, -1.0])
# Drift goes with time. It looks like a function of the inputs only along a sweep, and is likelier there.
_SWEEP = 7.0
# Runs of one plant typically differ by this share of an output's standard deviation, and may by that.
_RUN_DIFFERENCE, _RUNS_MAY_DIFFER = 0.05, 0.5
# A run's offset and its gain each start at this fraction of that, since a sum of such wide priors is large.
_RUN_EFFECTS = 3
# The median, over s₀, and the log sd of how far an output walks. Many plants hardly drift, so it is wide.
_WALK = 0.1, 2.0
# A misfit with fewer independent pieces than this says little about how large a term can be.
_FEW_PIECES = 6
# However many rows they have, a few runs' differences are worth no more pieces than this.
_FEW_RUNS = 4
# What physics leaves out turns sooner than the output itself: the median of its length scales over a GP's.
_SHORTER = 0.8
# The median, over the usual one, and the log sd of the length scale of an input that is held at a few values.
_HELD, _FEW_VALUES = (0.5, 0.4), 5
# Noise of this share of an output, or more, could hide a smooth error that is as large as the output itself.
# With fewer rows than this, noise cannot be told from misfit, and must be coarser still.
_COARSE, _FEW_ROWS = 0.06, 8
# With no glass box, a tilt is this share of its usual width times sinh(tail · z) / tail. Most stay small, and
# clear evidence of growth still prevails.
_GP_TILT, _GP_TAIL = 0.35, 1.2
_OFF = -np.inf


@dataclass(frozen=True)
class ResidualTerms:
    """Which terms the residuals have, besides white noise."""

    kernel: str
    discrepancy: bool
    runs: bool
    #: Whether the discrepancy is the whole model, as in `fit_gp`.
    alone: bool = False
    #: Whether the plant takes a random walk in time.
    walk: bool = False

    @property
    def correlated(self) -> bool:
        return self.discrepancy or self.runs or self.walk


@dataclass(frozen=True, eq=False)
class HyperPrior:
    """A table with a row for each output is about centre + width · z. Zero width fixes an entry."""

    centre: np.ndarray
    width: np.ndarray
    #: The entries with heavy tails.
    heavy: np.ndarray
    #: The factor exp(−(sd / ceiling)⁴) bounds a size softly. It keeps a positive output's mean finite.
    ceilings: np.ndarray
    #: The least noise of each output, and the standard deviation of its constant mean.
    floors: np.ndarray
    mean_sds: np.ndarray
    #: The noise above which each output's discrepancy is taken to be little more than the data show of it.
    coarse: np.ndarray

    @classmethod
    def of(
        cls,
        terms: ResidualTerms,
        data: Sequence[Observations],
        scales: np.ndarray,
        known: Sequence[float | None],
        sweep: float,
        numeric: np.ndarray,
        pieces: Sequence[float] = (),
        relative: Sequence[float] = (),
    ) -> "HyperPrior":
        """`sweep` is the share of the rows that lie along one, and `numeric` marks the inputs that are.

        `pieces`, how many independent values each output's misfit is worth, bounds the terms' sizes.
        `relative` is the number of further decades over which each output's errors are seen to scale with it.
        """
        inputs, spreads = data[0].x.shape[1], np.array([own.spread for own in data])
        centre, width = np.zeros((2, len(scales), 3 * inputs - WALK_SDS.start))
        ceilings = np.full(centre.shape, np.inf)
        floors = np.array([output.least_noise for output in data])
        # Distances grow with the root of the number of inputs, and so must length scales.
        reach = math.sqrt(max(1, inputs / 2))
        for j, (scale, noise) in enumerate(zip(scales, known, strict=True)):
            table = np.array([centre[j], width[j]]).T
            table[[GROWTH, DRIFT]] = table[SIZES] = table[RUN_SDS] = _OFF, 0
            table[RUN_SHARE] = table[WALK_SDS] = _OFF, 0
            table[NOISE] = math.log((0.3 if terms.correlated else 1) * scale), 1.5
            if noise is not None:
                scale, table[NOISE] = max(scale, noise), (math.log(noise) if noise else _OFF, 0)
            elif not data[j].logarithmic:
                table[GROWTH] = _GROWTH + _WIDE_RANGE * np.interp(data[j].decades, _DECADES, (0, 1))
            if terms.discrepancy or terms.runs:
                # With no glass box to carry the main effects, inputs differ more in how much they matter, and
                # more rows can afford a prior vague enough to let one drop out.
                free = np.clip(len(data[j].y) / 25, 1, 3) if terms.alone else 0.7
                held = _held_share(data[j].x) * numeric
                median_length = reach if terms.alone else _SHORTER * reach
                table[:inputs, 0] = math.log(median_length) + held * math.log(_HELD[0])
                table[:inputs, 1] = free * (_HELD[1] / free) ** held
                table[DRIFT], table[SLOW_DRIFT] = _DRIFT, (0, 1.5)
                table[DRIFT, 0] += _SWEEP * sweep
                # What replicates agree on does repeat, so two readings a row all but rule out drift.
                table[DRIFT, 0] -= 2 * _DRIFT[1] * np.clip(data[j].total / len(data[j].y) - 1, 0, 1)
            if terms.discrepancy:
                table[inputs : 3 * inputs] = 0, (_GP_TILT if terms.alone else 1) * 2 / reach
                table[SIZES] = math.log(SIZE[0] * scale), SIZE[1]
            if terms.runs:
                # A new run repeats the average of the runs' own shapes, which would be a discrepancy.
                table[RUN_SHARE] = (0, 2) if terms.discrepancy else (_OFF, 0)
                table[RUN_SDS] = math.log(run_scale(scale, spreads[j]) / _RUN_EFFECTS), SIZE[1]
            if terms.walk:
                table[WALK_SDS] = math.log(_WALK[0] * scale), _WALK[1]
            if noise is None and relative:
                table += _toward_relative(table, relative[j])
            if data[j].logarithmic:
                ceilings[j, WALK_SDS.start : GROWTH] = ceilings[j, RUN_SDS] = log_ceiling(scale)
            if pieces:
                # Terms far larger than the misfit can cancel on the data, but do not in a new run.
                ceilings[j, SIZES] = np.minimum(ceilings[j, SIZES], scale * _most_over_misfit(pieces[j]))
                most = max(
                    scale * _most_over_misfit(min(pieces[j], _FEW_RUNS)), _RUNS_MAY_DIFFER * spreads[j]
                )
                ceilings[j, RUN_SDS] = np.minimum(ceilings[j, RUN_SDS], most)
            centre[j], width[j] = table.T
        heavy = np.zeros(centre.shape, dtype=bool)
        heavy[:, inputs : 3 * inputs] = terms.alone
        coarse = np.array([np.inf if terms.alone else _COARSE * output.magnitude for output in data])
        coarse *= [1 + (_FEW_ROWS / max(output.total, 1)) ** 2 for output in data]
        return cls(centre, width, heavy, ceilings, floors, terms.alone * spreads, coarse)

    @cached_property
    def free(self) -> np.ndarray:
        return self.width > 0

    def table(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(sets, outputs, entries), and each entry's slope in its own z."""
        scores = np.zeros((len(z), *self.centre.shape))
        scores[:, self.free] = z
        stretched = _GP_TAIL * self.heavy * scores
        scores = np.where(self.heavy, np.sinh(stretched) / _GP_TAIL, scores)
        return self.centre + self.width * scores, self.width * np.cosh(stretched)

    def values(self, table: np.ndarray) -> Hyperparameters:
        """The amplitudes are still the sizes that are left after fitting the glass box."""
        inputs, sizes, shares = (table.shape[2] + WALK_SDS.start) // 3, np.exp(table), expit(table)
        slow = shares[..., SLOW_DRIFT, None] * [-1, 1] + [1, 0]
        return Hyperparameters(
            lengths=sizes[..., :inputs],
            tilts=table[..., inputs : 3 * inputs].reshape(*table.shape[:2], 2, inputs),
            amplitudes=sizes[..., SIZES],
            mean_sd=np.broadcast_to(self.mean_sds, table.shape[:2]),
            run_share=shares[..., RUN_SHARE],
            run_sds=sizes[..., RUN_SDS],
            noise_sd=np.hypot(sizes[..., NOISE], self.floors),
            growth=sizes[..., GROWTH],
            # Some noise is always white, which keeps the covariance away from singular.
            drift_shares=MOST_DRIFT * shares[..., DRIFT, None] * slow,
            walk_sds=sizes[..., WALK_SDS],
        )


#: See `HyperPrior.values`.
MOST_DRIFT = 0.99


def _toward_relative(table: np.ndarray, decades: float) -> np.ndarray:
    """The change that lowers, by so many decades, each error that does not grow with the output."""
    lower = decades * np.array([-math.log(10), 0.4])
    change = np.zeros(table.shape)
    change[SIZES.start] = lower
    change[DRIFT] = 2 * lower
    change[GROWTH] = np.abs(lower)
    # Least squares passes through the few largest readings, and so understates their noise.
    change[NOISE, 0] = min(decades, 1.5)
    return change * (table[:, 1:] > 0)


def _held_share(x: np.ndarray) -> np.ndarray:
    """For each input, from 0 to 1, how far it is a setting that many rows share and that has few values.

    Four batches that are each sampled ten times show four temperatures. The likelihood would count every
    sample as evidence that the output is smooth between them, so such an input's prior must outweigh it.
    """
    values = np.array([len(np.unique(column)) for column in x.T])
    return (1 - values / len(np.unique(x, axis=0))) * np.minimum(_FEW_VALUES / values, 1)


def run_scale(scale: float, spread: float) -> float:
    """How much runs are expected to differ, in an output with that `spread` whose best fit leaves `scale`.

    A few runs can agree by chance, and a poor model need not mean a fickle plant. So this is the geometric
    mean of the misfit and of what is usual.
    """
    return math.sqrt(scale * _RUN_DIFFERENCE * spread)


def log_ceiling(scale: float) -> float:
    """The largest plausible standard deviation of a logarithm, whose best fit leaves the error `scale`."""
    return max(1.0, 2 * scale)


def _most_over_misfit(pieces: float) -> float:
    return SIZE[0] + (_FEW_PIECES / max(pieces, 1e-3)) ** 2
