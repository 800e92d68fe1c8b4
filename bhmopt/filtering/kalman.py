"""An extended Kalman filter in CasADi, with the exact gradient of its likelihood.

The plant is x⁺ = F(x, u, θ, r) and y = H(x, u, θ, r) + ε. The errors r = W φ(x, u) + d + c are computed at
the start of each step and held over it. The filter's state is (x, d, c): d is an Ornstein–Uhlenbeck
disturbance, and c is constant. Its carry is that state's mean, the lower triangle of its covariance, and how
many readings in a row of each sensor were out of the gate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import casadi as ca
import numpy as np

from bhmopt.filtering.scan import RowMap, Scan

#: A sensor that is out of the gate more often than this in a row shows a real change, and is believed.
LONGEST_BURST = 3
#: A value that is this many standard deviations from a limit is surely on its side of it.
_SURE = 6.0


class FilterConstants(NamedTuple):
    """What is the same at every row."""

    parameters: Any
    weights: Any
    sensor_variance: Any
    disturbance_variance: Any
    #: One over each disturbance's time constant.
    disturbance_rate: Any
    #: Added to each state's variance after an outage.
    outage_variance: Any
    #: A reading more standard deviations than this from its prediction is held back.
    gate: Any
    #: `sensor_variance` is held at this many times the noise's own, so that a reading counts for less.
    tempering: Any


class FilterRows(NamedTuple):
    """Arrays with a row for each point in time."""

    #: The time to the next point, and whether the log may have been out before this one.
    length: Any
    outage: Any
    #: The inputs that act from this point on, and the parameters; and the same as the sensors see them.
    known: Any
    sensed: Any
    readings: Any
    #: 1 for the readings to use, −1 to score but not use, and 0 for the others, which must still be finite.
    used: Any
    #: −1 where the value is only known to be at most the reading, 1 where at least, and otherwise 0.
    side: Any


class Innovations(NamedTuple):
    """For each point and sensor. The first two are zero for readings that were not used."""

    #: The prediction error over its standard deviation, given all earlier readings. For a reading beyond a
    #: limit, it is the root of minus twice that reading's log probability.
    standardized: Any
    log_variance: Any
    #: The same ratio without the other sensors' readings at that time, and the standard deviation in it.
    surprise: Any
    surprise_sd: Any

    def losses(self, side: Any) -> Any:
        """Minus each reading's log likelihood, up to a constant."""
        return (self.standardized**2 + self.log_variance * (1 - side**2)) / 2


class FilterSlopes(NamedTuple):
    """The filter linearised at each of some points. "Direct" slopes are in the parameters, then in r."""

    #: States and measurements, and their variances, once this point's readings are used.
    estimate: Any
    variance: Any
    errors: Any
    #: ∂y/∂(x, d, c) before the readings are used, the direct slopes, and φ there.
    readout: Any
    readout_direct: Any
    readout_features: Any
    gain: Any
    #: Turns prediction errors into `Innovations.standardized`.
    whitening: Any
    #: ∂(x, d, c)⁺/∂(x, d, c) after the readings are used, the direct slopes of x⁺, and φ there.
    transition: Any
    transition_direct: Any
    transition_features: Any
    next_carry: Any


@dataclass(frozen=True, eq=False)
class SymbolicFilter:
    """The filter of one model. `direct` is θ and then r, and `known` is the inputs and all parameters."""

    #: (x, direct, known, length) → x⁺, and (x, direct, known) → y.
    transition: ca.Function
    readout: ca.Function
    #: (x, known, weights) → W φ, its slope in x, and φ.
    basis: ca.Function
    #: This many errors, the first, have a disturbance and an offset.
    disturbed: int

    @property
    def states(self) -> int:
        return self.readout.size1_in(0)

    @property
    def sensors(self) -> int:
        return self.readout.size1_out(0)

    @property
    def size(self) -> int:
        return self.states + 2 * self.disturbed

    def carries(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """The carries of independent normals, from (runs, size) arrays."""
        triangle = np.zeros((len(mean), self.size * (self.size + 1) // 2))
        triangle[:, self._diagonal] = variance
        return np.hstack([mean, triangle, np.zeros((len(mean), self.sensors))])

    def run(
        self, starts: np.ndarray, bounds: np.ndarray, rows: FilterRows, constants: FilterConstants
    ) -> tuple[np.ndarray, Innovations]:
        """The carry on arriving at each point, and the innovations. Run r is bounds[r]:bounds[r + 1]."""
        after, results = self._forward(starts, bounds, np.column_stack(rows), np.hstack(constants))
        before = np.roll(after, 1, axis=0)
        before[bounds[:-1]] = starts
        return before, Innovations(*np.split(results, 4, axis=1))

    def gradient(
        self, carries: np.ndarray, bounds: np.ndarray, rows: FilterRows, constants: FilterConstants
    ) -> tuple[FilterConstants, np.ndarray, np.ndarray]:
        """The gradient of the sum of the losses, from the carries that `run` gave.

        It is in the constants, in each run's initial mean, and in each run's initial variance.
        """
        flat, table = np.hstack(constants), np.column_stack([carries, *rows])
        total, initial = np.zeros(len(flat)), np.zeros((len(bounds) - 1, carries.shape[1]))
        for run, (first, end) in enumerate(pairwise(bounds)):
            # In pieces, since each row has a gradient in all the constants.
            for stop in range(end, first, -1024):
                piece = table[max(first, stop - 1024) : stop][::-1]
                adjoints, parts = self._backward(initial[[run]], np.array([0, len(piece)]), piece, flat)
                initial[run] = adjoints[-1]
                total += parts.sum(axis=0)
        ends = np.cumsum([np.size(part) for part in constants])[:-1]
        triangle = initial[:, self.size :]
        return FilterConstants(*np.split(total, ends)), initial[:, : self.size], triangle[:, self._diagonal]

    def slopes(self, carries: np.ndarray, rows: FilterRows, constants: FilterConstants) -> FilterSlopes:
        """Matrices have the shape (points, height, width), and vectors (points, height, 1)."""
        return FilterSlopes(*self._slopes(carries, np.column_stack(rows), np.hstack(constants)))

    def advance(self, states: np.ndarray, direct: np.ndarray, rows: FilterRows) -> np.ndarray:
        """The next states (points, states), given the parameters and errors in `direct`."""
        return RowMap(self.transition)(states, direct, rows.known, rows.length[:, None])[0][..., 0]

    @property
    def _diagonal(self) -> np.ndarray:
        return np.flatnonzero(np.equal(*np.triu_indices(self.size)))

    def _linearized(
        self, function: ca.Function, state: ca.SX, given: Sequence[ca.SX], constants: FilterConstants
    ) -> tuple[ca.SX, ca.SX, ca.SX, ca.SX, ca.SX]:
        """The value of `function`, its slope in (x, d, c), its direct slopes, φ and r."""
        n, symbols = self.states, function.sx_in()
        value = function(*symbols)
        with_slopes = ca.Function("slopes", symbols, [value, ca.jacobian(value, ca.vertcat(*symbols[:2]))])
        errors, error_slopes, features = self.basis(state[:n], given[0], constants.weights)
        select = ca.repmat(ca.SX.eye(errors.numel())[:, : self.disturbed], 1, 2)
        if self.disturbed:
            errors = errors + select @ state[n:]
            error_slopes = ca.horzcat(error_slopes, select)
        value, slopes = with_slopes(state[:n], ca.vertcat(constants.parameters, errors), *given)
        own, direct = ca.horzsplit(slopes, [0, n, slopes.size2()])
        of_errors = ca.horzsplit(direct, [0, constants.parameters.numel(), direct.size2()])[1]
        total = ca.horzcat(own, ca.SX(own.size1(), self.size - n)) + of_errors @ error_slopes
        return value, total, direct, features, errors

    @cached_property
    def _step(self) -> tuple[list[ca.SX], Innovations, FilterSlopes]:
        n, m, q = self.states, self.sensors, self.disturbed
        row = FilterRows(
            *(ca.SX.sym("row", size) for size in (1, 1, *[self.readout.size1_in(2)] * 2, m, m, m))
        )
        sizes = (self.readout.size1_in(1) - self.basis.size1_out(0), self.basis.size1_in(2), m, q, q, n, 1, 1)
        constants = FilterConstants(*(ca.SX.sym("constant", size) for size in sizes))
        mean, missed = ca.SX.sym("mean", self.size), ca.SX.sym("missed", m)
        triangle = ca.SX.sym("covariance", ca.Sparsity.lower(self.size))
        covariance = ca.tril2symm(triangle)

        predicted, readout, readout_direct, readout_features, _ = self._linearized(
            self.readout, mean, [row.sensed], constants
        )
        error = row.readings - predicted
        miss = ca.if_else(row.side * error < 0, 0, error)
        given, row = row, row._replace(used=ca.fmax(row.used, 0))
        covariance = covariance + self._outage_covariance(row, miss, readout, covariance, constants)
        surprise_sd = ca.sqrt(_variances(readout, covariance) + constants.sensor_variance)
        surprise = miss / surprise_sd
        outside = ca.fabs(surprise) > constants.gate
        used = row.used * ca.logic_or(ca.logic_not(outside), missed >= LONGEST_BURST)
        scored = used + row.used - given.used
        next_missed = ca.if_else(row.used, outside * (missed + 1), missed)

        # One reading after another, so that no matrix is inverted.
        shift, gain, whitening = ca.SX(self.size, 1), ca.SX(self.size, m), ca.SX(m, m)
        standardized, log_variance = ca.SX.zeros(m), ca.SX.zeros(m)
        for j in range(m):
            slope = readout[j, :]
            cross = covariance @ slope.T
            variance = ca.fmax(slope @ cross, 0) + constants.sensor_variance[j]
            # Wider noise would push a prediction away from a limit, so the log probability is scaled instead.
            own_sd = ca.sqrt(variance - constants.sensor_variance[j] * (1 - 1 / constants.tempering))
            score, score_slope, pull, information = _reading((error[j] - slope @ shift) / own_sd, row.side[j])
            standardized[j] = scored[j] * score * own_sd / ca.sqrt(variance)
            log_variance[j] = scored[j] * ca.log(variance)
            new_slopes = ca.SX.eye(m)[j, :] - slope @ gain
            whitening[j, :] = scored[j] * score_slope / ca.sqrt(variance) * new_slopes
            own_gain = cross * (used[j] * information / variance)
            shift += cross * (used[j] * pull * own_sd / variance)
            gain += own_gain @ new_slopes
            covariance = ca.tril2symm(ca.tril(covariance - own_gain @ cross.T))
        state = mean + shift

        after, slopes, transition_direct, transition_features, errors = self._linearized(
            self.transition, state, [row.known, row.length], constants
        )
        persistence = ca.exp(-row.length * constants.disturbance_rate)
        kept = ca.diag(ca.vertcat(ca.SX.ones(n), persistence, ca.SX.ones(q)))
        transition = ca.SX(kept)
        transition[:n, :] = slopes
        next_mean = kept @ state
        next_mean[:n] = after
        fresh = constants.disturbance_variance * (1 - persistence**2)
        added = ca.diag(ca.vertcat(ca.SX(n, 1), fresh, ca.SX(q, 1)))
        next_covariance = ca.densify(transition @ covariance @ transition.T + added)
        next_carry = ca.vertcat(next_mean, *ca.tril(next_covariance).nonzeros(), next_missed)

        carry = ca.vertcat(mean, *triangle.nonzeros(), missed)
        return (
            [carry, ca.vertcat(*given), ca.vertcat(*constants)],
            Innovations(standardized, log_variance, surprise, surprise_sd),
            FilterSlopes(
                ca.vertcat(state[:n], predicted + readout @ shift),
                ca.vertcat(ca.diag(covariance)[:n], _variances(readout, covariance)),
                errors,
                *(readout, readout_direct, readout_features, gain, whitening),
                *(transition, transition_direct, transition_features, next_carry),
            ),
        )

    def _outage_covariance(
        self, row: FilterRows, error: ca.SX, readout: ca.SX, covariance: ca.SX, constants: FilterConstants
    ) -> ca.SX:
        """After a long gap the states are taken as unknown only if that explains the readings better."""
        lost = ca.diag(ca.vertcat(constants.outage_variance, ca.SX(self.size - self.states, 1)))
        held = _variances(readout, covariance) + constants.sensor_variance
        losses = [
            ca.dot(row.used, error**2 / variance + ca.log(variance))
            for variance in (held, held + _variances(readout, lost))
        ]
        return lost * row.outage * (losses[1] < losses[0])

    @cached_property
    def _forward(self) -> Scan:
        arguments, innovations, slopes = self._step
        return Scan(_dense_function(arguments, [slopes.next_carry, ca.vertcat(*innovations)]))

    @cached_property
    def _backward(self) -> Scan:
        (carry, row, constants), innovations, slopes = self._step
        loss = ca.sum1(innovations.losses(side=row[-self.sensors :]))
        adjoint = ca.SX.sym("adjoint", carry.numel())
        gradient = ca.gradient(loss + ca.dot(adjoint, slopes.next_carry), ca.vertcat(carry, constants))
        parts = [gradient[: carry.numel()], gradient[carry.numel() :]]
        return Scan(_dense_function([adjoint, ca.vertcat(carry, row), constants], parts))

    @cached_property
    def _slopes(self) -> RowMap:
        arguments, _, slopes = self._step
        return RowMap(_dense_function(arguments, slopes))


def _reading(error: ca.SX, side: ca.SX) -> list[ca.SX]:
    """From an `error` in standard deviations: its score and that score's slope, the shift of the prediction's
    mean, and the share of its variance that goes.

    Beyond a limit, the last two are those of a truncated normal.
    """
    margin = ca.fmin(-side * error, _SURE)
    near = ca.fmax(margin, -_SURE)
    far = ca.fmax(-margin, _SURE)
    # The density over the probability. Where the latter is lost in rounding, Laplace's continued fraction.
    fraction = far + 1 / (far + 2 / (far + 3 / (far + 4 / far)))
    log_density = -(margin**2 + np.log(2 * np.pi)) / 2
    log_probability = ca.if_else(
        margin < -_SURE, log_density - ca.log(fraction), ca.log((1 + ca.erf(near / np.sqrt(2))) / 2)
    )
    ratio = ca.exp(log_density - log_probability)
    size = ca.sqrt(-2 * log_probability)
    beyond = ca.vertcat(side * size, ratio / size, side * ratio, ratio * (ratio + margin))
    return ca.vertsplit(ca.if_else(side, beyond, ca.vertcat(error, 1, error, 1)))


def _variances(slopes: ca.SX, covariance: ca.SX) -> ca.SX:
    return ca.fmax(ca.sum2((slopes @ covariance) * slopes), 0)


def _dense_function(arguments: Sequence[ca.SX], outputs: Sequence[ca.SX]) -> ca.Function:
    return ca.Function("filter", list(arguments), [ca.densify(output) for output in outputs])
