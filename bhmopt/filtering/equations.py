"""The form of a hybrid system, and the numbers that are learned for it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import casadi as ca
import numpy as np

from bhmopt.dynamics.compiled import symbolic
from bhmopt.dynamics.lags import lagged_equations
from bhmopt.dynamics.rosenbrock import step
from bhmopt.dynamics.system import System
from bhmopt.expressions import Formula
from bhmopt.expressions.rewriting import NO_FORMULA, positional
from bhmopt.filtering.initial import InitialStates
from bhmopt.filtering.kalman import FilterConstants, SymbolicFilter
from bhmopt.storage import Caching, stored


@stored("RateErrors", "targets relative disturbed features weight_errors weight_features gates")
@dataclass(frozen=True, eq=False)
class RateErrors:
    """The errors r = W φ(x, u) + d + c: a repeatable part, a disturbance, and a run's offset."""

    #: A state's error is added to its rate (or next value). A parameter's changes that parameter.
    targets: tuple[str, ...]
    #: Whether each error multiplies its parameter by exp(r), or is added.
    relative: tuple[bool, ...]
    #: This many errors, the first, have d and c.
    disturbed: int
    #: φ, whose results are in order.
    features: Formula
    #: W is sparse: the error (row) and feature (column) of each weight.
    weight_errors: np.ndarray
    weight_features: np.ndarray
    #: By the name of a state, a factor on the error in its rate.
    gates: Formula = field(default_factory=lambda: NO_FORMULA)

    @classmethod
    def unrepeatable(cls, targets: tuple[str, ...] = (), relative: tuple[bool, ...] = ()) -> Self:
        """Disturbances and offsets alone."""
        return cls(targets, relative, len(targets), NO_FORMULA, np.zeros(0, int), np.zeros(0, int))

    def matrix(self, weights: np.ndarray) -> np.ndarray:
        """W (..., errors, features) for each set of `weights`."""
        matrix = np.zeros((*weights.shape[:-1], len(self.targets), len(self.features.results)))
        matrix[..., self.weight_errors, self.weight_features] = weights
        return matrix


@stored("HybridEquations", "physics learned errors substeps")
@dataclass(frozen=True, eq=False)
class HybridEquations(Caching):
    """The user's physics, which of its parameters are `learned`, and where it may be wrong."""

    physics: System
    learned: tuple[str, ...]
    errors: RateErrors
    #: Integration steps between two points in time; 0 for a discrete model.
    substeps: int

    @cached_property
    def finer(self) -> Self:
        return replace(self, substeps=2 * self.substeps)

    @cached_property
    def filter(self) -> SymbolicFilter:
        physics, errors = self.physics, self.errors
        x = ca.SX.sym("x", len(physics.states))
        known = ca.SX.sym("known", len(physics.names) - len(physics.states))
        direct = ca.SX.sym("direct", len(self.learned) + len(errors.targets))
        length = ca.SX.sym("length")
        weights = ca.SX.sym("weights", len(errors.weight_errors))
        rates, measurements = self._with_errors(ca.vertcat(x, known), direct)
        after = step(rates, x, length, self.substeps)
        features = self._symbolic(errors.features, ca.vertcat(x, known))
        places = errors.weight_errors.tolist(), errors.weight_features.tolist()
        matrix = ca.SX.triplet(*places, weights, len(errors.targets), features.numel())
        return SymbolicFilter(
            ca.Function("transition", [x, direct, known, length], [ca.cse(ca.densify(after))]),
            ca.Function("readout", [x, direct, known], [ca.densify(measurements)]),
            ca.Function(
                "basis", [x, known, weights], [matrix @ features, matrix @ ca.jacobian(features, x), features]
            ),
            errors.disturbed,
        )

    def _with_errors(self, values: ca.SX, direct: ca.SX) -> tuple[ca.SX, ca.SX]:
        """The rates and the measurements. `direct` holds the learned parameters, and then the errors."""
        names, errors = self.physics.names, self.errors
        added = ca.SX.zeros(len(self.physics.states))
        for i, name in enumerate(self.learned):
            values[names.index(name)] = direct[i]
        for i, name in enumerate(errors.targets):
            at, error = names.index(name), direct[len(self.learned) + i]
            if name in self.physics.states:
                added[at] = error
            else:
                values[at] = values[at] * ca.exp(error) if errors.relative[i] else values[at] + error
        for name, gate in zip(
            errors.gates.results, self._symbolic(errors.gates, values).nonzeros(), strict=True
        ):
            added[names.index(name)] *= gate
        rates, measurements = lagged_equations(self.physics, values)
        return rates + added, measurements

    def _symbolic(self, formula: Formula, values: ca.SX) -> ca.SX:
        return symbolic(positional(formula, (), self.physics.names), ca.SX(0, 1), values)


@stored(
    "Coefficients",
    "parameters weights sensor_sd disturbance_sd disturbance_time offset_sd spread initial running_offset_sd",
)
@dataclass(frozen=True, eq=False)
class Coefficients:
    """One value of everything that is learned."""

    parameters: np.ndarray
    weights: np.ndarray
    sensor_sd: np.ndarray
    disturbance_sd: np.ndarray
    disturbance_time: np.ndarray
    offset_sd: np.ndarray
    #: Each state's standard deviation over the log: its natural unit.
    spread: np.ndarray
    initial: InitialStates
    #: A controller finds its offsets from the first readings, so it can afford to expect larger ones.
    running_offset_sd: np.ndarray | None = None

    def constants(self, gate: float, tempering: float) -> FilterConstants:
        variances = (self.sensor_sd**2, self.disturbance_sd**2)
        # An outage can leave a state anywhere in its range, which is about twice its spread each way.
        outage = (2 * self.spread) ** 2
        rates = 1 / self.disturbance_time
        return FilterConstants(self.parameters, self.weights, *variances, rates, outage, [gate], [tempering])


@stored("Uncertainty", "seen unseen leading read tempering leading_seen unseen_variance readings")
@dataclass(frozen=True, eq=False)
class Uncertainty:
    """Square roots of covariances of the parameters, the weights and each state's mean start.

    Their columns come in the order of their effect on the states.
    """

    #: The posterior's, and what is added for errors that move hidden states but no sensor.
    seen: np.ndarray
    unseen: np.ndarray
    #: A few columns that stand for the sum of both in a controller.
    leading: np.ndarray
    #: Whether each sensor had readings in the fit.
    read: np.ndarray
    #: The fit took a reading's variance to be this many times its own, and so must any refinement.
    tempering: float = 1.0
    #: A few columns that stand for `seen` alone, and the usual variance of each state that they leave out.
    leading_seen: np.ndarray | None = None
    unseen_variance: np.ndarray | float = 0.0
    #: How many readings each sensor had. Files of 0.2 have none of these three.
    readings: np.ndarray | float = np.inf

    def given(self, initial: InitialStates) -> Self:
        """Without the learned starts that `initial` replaces."""
        kept = np.ones((len(self.seen), 1))
        kept[-len(initial.kinds) :, 0] = [kind == "learned" for kind in initial.kinds]
        return replace(self, seen=kept * self.seen, unseen=kept * self.unseen, leading=kept * self.leading)
