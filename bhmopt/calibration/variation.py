"""Parameters that vary between runs or over the inputs, as a glass box with more parameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.spatial.distance import cdist

from bhmopt.calibration.posterior.density import Posterior
from bhmopt.calibration.posterior.hyperpriors import ResidualTerms, run_scale
from bhmopt.calibration.posterior.neighbours import spread_out
from bhmopt.calibration.problem import GlassBoxFit
from bhmopt.calibration.readings import Readings
from bhmopt.errors import LimitError
from bhmopt.expressions import NUMBERS, Algebra
from bhmopt.gp.kernels import correlation
from bhmopt.gp.variation import InputBasis, ParameterVariation
from bhmopt.gp.whitening import by_set
from bhmopt.inference.priors import Prior
from bhmopt.physics.base import GlassBox
from bhmopt.physics.function import ExplicitModel

#: Each step of the samplers costs the cube of this.
MAX_COEFFICIENTS = 400
# One length for trends and one for detail, in units of the inputs' ranges. The data choose the size of each.
_LENGTHS = np.array([1.0, 0.3])
_KNOTS = 32
# The same for the part of a parameter that goes with a run's conditions, of which the data hold few.
_CONDITION_LENGTH, _CONDITION_KNOTS = 0.5, 12
# Shapes with less than this share of a kernel's variance are dropped.
_NEGLIGIBLE = 2e-4
# The median size of a parameter's variation, over that which would explain all of the misfit. The fit
# absorbs part of it, and a few runs' spread is more often far above its estimate than far below.
_NAMED, _UNNAMED, _OVER_INPUTS = 4.0, 2.0, 1.5


@dataclass(frozen=True, eq=False)
class VaryingGlassBox(GlassBox):
    """Its parameters are the glass box's, then coefficients. Its rows are those of the data alone.

    A row's shifts of the varying parameters are design · coefficients, in units of their priors' spreads.
    """

    box: GlassBox
    variation: ParameterVariation
    #: (distinct shifts, varying parameters, coefficients), and which of them each row has.
    design: np.ndarray
    design_of_row: np.ndarray
    #: From coefficients to (varying parameters, runs), and to (varying parameters, basis functions).
    to_runs: np.ndarray
    to_basis: np.ndarray
    #: As `to_runs`, with the part that goes with each run's conditions.
    to_whole_runs: np.ndarray
    #: (coefficients, sizes): which learned size is each coefficient's sd. The sizes between runs come first.
    membership: np.ndarray
    #: The prior median of each size.
    medians: np.ndarray

    @classmethod
    def posterior(
        cls,
        fit: GlassBoxFit,
        readings: Readings,
        by_run: Sequence[str],
        by_inputs: Sequence[str],
        terms: ResidualTerms,
        named: bool,
    ) -> Posterior:
        """The posterior of `fit`, with coefficients that have standard normal priors.

        `named` says whether the user chose the parameters `by_run`. Those of an imperfect glass box can also
        differ between runs because their conditions do, and a new run at those conditions repeats that part.
        """
        plain, rows = fit.posterior, fit.rows
        names = list(dict.fromkeys([*by_run, *by_inputs]))
        positions = np.array([plain.glass_box.parameters.index(name) for name in names])
        low, high, scales = np.array([(p.low, p.high, p.scale) for p in np.array(plain.priors)[positions]]).T
        runs = max(len(readings.run_labels), 1)
        basis, shapes = _basis(readings, terms.kernel) if by_inputs else (None, [])
        if terms.discrepancy and len(by_run) * (runs + _CONDITION_KNOTS) <= MAX_COEFFICIENTS:
            basis, shapes = _condition_basis(readings, terms.kernel)
        functions = sum(len(own) for own in shapes)
        # Each block maps the coefficients of one size to one parameter's shifts by run, and its weights.
        blocks = [(names.index(name), np.eye(runs + functions, runs)) for name in by_run]
        ends = np.cumsum([own.shape[1] for own in shapes])[:-1]
        for name in by_inputs or (by_run if shapes else ()):
            of_basis = np.pad(block_diag(*shapes), ((runs, 0), (0, 0)))
            blocks += [(names.index(name), own) for own in np.split(of_basis, ends, axis=1)]
        mapping = np.concatenate([np.multiply.outer(np.diag(scales)[i], own) for i, own in blocks], axis=2)
        if mapping.shape[2] > MAX_COEFFICIENTS:
            raise LimitError(
                f"These varying parameters take {mapping.shape[2]:,} coefficients, and the limit is "
                f"{MAX_COEFFICIENTS}. Let fewer parameters vary, or give runs= without varies=."
            )
        features = np.eye(runs)[readings.runs[rows]]
        if basis is not None:
            features = np.hstack([features, basis.values(readings.x[rows])])
        distinct, design_of_row = np.unique(features, axis=0, return_inverse=True)
        of_runs = np.eye(runs, runs + functions)
        if not by_inputs:
            of_runs[readings.runs[rows]] = features
        box = cls(
            plain.glass_box,
            ParameterVariation(positions, low, high, np.empty(0), basis, np.empty(0)),
            np.einsum("rf,vfc->rvc", distinct, mapping),
            design_of_row.ravel(),
            mapping[:, :runs],
            mapping[:, runs:],
            of_runs @ mapping,
            block_diag(*(np.ones((own.shape[1], 1)) for _, own in blocks)),
            np.empty(0),
        )
        whole = replace(plain, glass_box=box, priors=plain.priors + (Prior.normal(0, 1),) * mapping.shape[2])
        slopes = [
            own[0] for _, own in whole.linearized(np.pad(fit.points[:1], ((0, 0), (0, mapping.shape[2]))))
        ]
        between_runs = _run_medians(fit, slopes, box.membership[:, : len(by_run)], named)
        others = box.membership[:, len(by_run) :]
        over_inputs = (
            _input_medians(fit, slopes, others) if by_inputs else _run_medians(fit, slopes, others, False)
        )
        return replace(whole, glass_box=replace(box, medians=np.r_[between_runs, over_inputs]))

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.box.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.box.outputs

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return self.box.parameters + tuple(map(str, range(len(self.membership))))

    @property
    def needs_solve(self) -> bool:
        return self.box.needs_solve

    def values(self, x: np.ndarray, theta: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        values = np.empty((len(theta), len(x), len(self.outputs)))
        for rows, local in self._groups(self._local(theta)[0]):
            values[:, rows] = self.box.values(x[rows], local)
        return values

    def sensitivities(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, count = np.empty((len(theta), len(x), len(self.outputs))), len(self.box.parameters)
        plain, varying = np.empty((*values.shape, count)), self.variation.positions
        _, unshifted = self.variation.shifted(theta[:, :count], np.zeros((len(theta), len(varying))))
        shifted, slopes = self._local(theta)
        for rows, local in self._groups(shifted):
            values[:, rows], plain[:, rows] = self.box.sensitivities(x[rows], local)
        by_shift = plain[..., varying] * slopes[:, self.design_of_row, None]
        plain[..., varying] = by_shift / unshifted[:, None, None]
        by_row = by_shift.swapaxes(0, 1).reshape(len(x), -1, len(varying)) @ self.design[self.design_of_row]
        by_coefficient = by_row.reshape(len(x), len(theta), len(self.outputs), len(self.membership))
        return values, np.concatenate([plain, by_coefficient.swapaxes(0, 1)], axis=-1)

    def _local(self, theta: np.ndarray) -> tuple[np.ndarray, ...]:
        """The glass box's parameters, and their slopes in the shifts, as (draws, distinct shifts, ...)."""
        own, coefficients = np.split(theta, [len(self.box.parameters)], axis=1)
        shifts = np.tensordot(coefficients, self.design, (1, 2))
        parts = self.variation.shifted(
            own.repeat(len(self.design), axis=0), shifts.reshape(-1, shifts.shape[2])
        )
        return tuple(part.reshape(*shifts.shape[:2], part.shape[1]) for part in parts)

    def _groups(self, local: np.ndarray) -> list[tuple[Any, np.ndarray]]:
        """Rows that one call of the glass box can take, and their parameters."""
        if isinstance(self.box, ExplicitModel):
            return [(slice(None), local[:, self.design_of_row])]
        return [(rows, local[:, own]) for own, rows in by_set(self.design_of_row)]

    def by_run(self, theta: np.ndarray, sds: np.ndarray, labels: Sequence[str]) -> dict[str, np.ndarray]:
        """Draws of each varying parameter's spread between runs, and of its value in each."""
        own, coefficients = np.split(theta, [len(self.box.parameters)], axis=1)
        values = [
            self.variation.shifted(own, coefficients @ shifts.T)[0]
            for shifts in self.to_whole_runs.swapaxes(0, 1)
        ]
        shifts, columns = sds @ self.to_runs[:, 0].T, {}
        spreads = (self.variation.shifted(own, shifts)[0] - self.variation.shifted(own, -shifts)[0]) / 2
        for position in self.variation.positions[self.to_runs.any(axis=(1, 2))]:
            name = self.box.parameters[position]
            columns[f"run_sd[{name}]"] = spreads[:, position]
            columns |= {
                f"{name}[{label}]": each[:, position] for label, each in zip(labels, values, strict=True)
            }
        return columns

    def drawn(
        self, coefficients: np.ndarray, sds: np.ndarray, rng: np.random.Generator
    ) -> ParameterVariation:
        """The variation of each draw, whose coefficients have the prior `sds`, with a new run's shifts."""
        seen = np.einsum("vrc,dc->drv", self.to_runs, coefficients)
        scores = rng.standard_normal(seen[:, 0].shape)
        # Few draws would otherwise give a new run a spread that is off by chance.
        new = sds @ self.to_runs[:, 0].T * (scores - scores.mean(axis=0)) / scores.std(axis=0)
        weights = np.einsum("vfc,dc->dvf", self.to_basis, coefficients)
        return replace(
            self.variation, run_shifts=np.concatenate([seen, new[:, None]], axis=1), weights=weights
        )


def _run_medians(
    fit: GlassBoxFit, slopes: Sequence[np.ndarray], membership: np.ndarray, named: bool
) -> np.ndarray:
    """For each parameter, the spread between runs at which it moves some output as much as is expected."""
    reaches = []
    for own, scale, data in zip(slopes, fit.scales, fit.data, strict=True):
        usual = run_scale(scale, data.spread)
        expected = (
            _NAMED * max(usual, scale) if named else _UNNAMED * usual / math.sqrt(membership.shape[1] or 1)
        )
        reaches.append(np.mean(own[:, -len(membership) :] ** 2, axis=0) @ membership / expected**2)
    # Variation that the data cannot show is as large as the parameter's prior allows.
    return (1 + np.max(reaches, axis=0)) ** -0.5


def _input_medians(fit: GlassBoxFit, slopes: Sequence[np.ndarray], membership: np.ndarray) -> np.ndarray:
    """For each kind of variation over the inputs, the size at which it explains the misfit s₀."""
    scaled = np.vstack([own / scale for own, scale in zip(slopes, fit.scales, strict=True)])
    plain, varying = np.split(scaled, [-len(membership)], axis=1)
    precision = fit.posterior.prior_derivatives(fit.points[:1])[2][0]
    basis = np.linalg.qr(np.vstack([plain, np.diag(precision**0.5)]))[0][: len(scaled)]
    left = np.sum(varying**2, axis=0) - np.sum((basis.T @ varying) ** 2, axis=0)
    visible = left @ membership / max(len(scaled) - np.sum(basis**2), 1)
    return _OVER_INPUTS / np.sqrt(1 + np.maximum(visible, 0))


def _basis(readings: Readings, kernel: str) -> tuple[InputBasis, list[np.ndarray]]:
    """The basis and, for its linear part and each length, the weights of independent unit shapes."""
    centre, inputs = readings.x.mean(axis=0), readings.x.shape[1]
    points = (np.unique(np.vstack([readings.x, readings.probes()]), axis=0) - centre) / readings.spans
    knots = points[spread_out(points, np.zeros(len(points)), _KNOTS)]
    reach = math.sqrt(max(1, inputs / 2))
    basis = InputBasis(kernel, centre, readings.spans, knots, reach * _LENGTHS)
    return basis, [2 / reach * np.eye(inputs), *_kernel_shapes(basis)]


def _condition_basis(readings: Readings, kernel: str) -> tuple[InputBasis | None, list[np.ndarray]]:
    """The same for the inputs that differ between runs but not within one, with no linear part."""
    x, runs = readings.x, readings.runs
    conditions = x[np.unique(runs, return_index=True)[1]]
    columns = np.flatnonzero((x == conditions[runs]).all(axis=0) & (np.ptp(x, axis=0) > 0))
    if not len(columns):
        return None, []
    centre, spans = x[:, columns].mean(axis=0), readings.spans[columns]
    points = (np.unique(conditions[:, columns], axis=0) - centre) / spans
    knots = points[spread_out(points, np.zeros(len(points)), _CONDITION_KNOTS)]
    basis = InputBasis(kernel, centre, spans, knots, np.array([_CONDITION_LENGTH]), columns)
    return basis, [np.pad(_kernel_shapes(basis)[0], ((len(columns), 0), (0, 0)))]


def _kernel_shapes(basis: InputBasis) -> list[np.ndarray]:
    shapes, r2 = [], cdist(basis.knots, basis.knots, "sqeuclidean")
    for length in basis.lengths:
        levels, directions = np.linalg.eigh(correlation(basis.kernel, r2 / length**2))
        kept = levels > _NEGLIGIBLE * len(r2)
        shapes.append(directions[:, kept] / np.sqrt(levels[kept]))
    return shapes
