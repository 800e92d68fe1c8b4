"""The joint posterior of a glass box's parameters and of everything that its residuals hold.

The hyperparameters come first, with the parameters linearised and integrated out. A fixed rule chooses a few
sets of them. The parameters are then sampled exactly, given those sets.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bhmopt.calibration.decades import relative_decades
from bhmopt.calibration.posterior.conditional import Conditional
from bhmopt.calibration.posterior.density import Posterior
from bhmopt.calibration.posterior.hyperpriors import HyperPrior, ResidualTerms, log_ceiling
from bhmopt.calibration.posterior.marginal import LinearGlassBox, Marginal
from bhmopt.calibration.posterior.neighbours import independent_pieces, sweep_share
from bhmopt.calibration.problem import GlassBoxFit
from bhmopt.calibration.readings import Readings
from bhmopt.calibration.sampling.draws import sample
from bhmopt.calibration.sampling.fixed_rule import Gaussian, fit_gaussian, pattern
from bhmopt.calibration.sampling.hamiltonian import Leapfrog, accepted
from bhmopt.calibration.sampling.mixing import mixing
from bhmopt.calibration.sampling.weights import ParameterDraws
from bhmopt.calibration.screening import left_out_errors
from bhmopt.calibration.shared_noise import noise_correlation
from bhmopt.calibration.variation import VaryingGlassBox
from bhmopt.display import at_most
from bhmopt.errors import FitError
from bhmopt.gp.covariance import ROUNDED, Hyperparameters, OutputRows
from bhmopt.gp.limits import MAX_ROWS
from bhmopt.gp.model import ResidualModel
from bhmopt.gp.whitening import output_slices
from bhmopt.numerics.multistart import find_modes

#: The most numbers that a model may need for prediction: 2 GB.
MAX_ENTRIES = 250_000_000
# Each set takes a factorisation. Above 2,000 rows, fewer than twelve keep that to seconds.
_QUICK_ENTRIES = 50_000_000
# Fewer rows than this get no noise level of their own, or the onset of a rise would pass for noise.
_PEAK_ROWS = 3
# With "sampled": transitions between checks, the most checks, and the chains.
_THOROUGH_LENGTH, _THOROUGH_CHECKS, _THOROUGH_CHAINS = 20, 100, 16
# With "sampled", more sets than this would only repeat what the chains know.
_MOST_SETS = 1000
# Pairs of sets. Each set costs rows²/2 Pyomo terms, and with more rows the sets differ less. With four pairs,
# 90% intervals far from 300 rows covered about three points less.
_PAIRS, _ROWS_IN_PAIRS = (6, 32), 450
# `fit_gp` keeps only the mean and variance of the sets' mixture, and white noise has few hyperparameters.
_GP_PAIRS, _NOISE_PAIRS = 3, 16
# With no glass box, sizes and length scales trade along a curved ridge, which drives a Gaussian that is
# fitted at its full width to short lengths. So it is fitted on this share of its width.
_GP_REACH = 0.5


@dataclass(frozen=True)
class HyperparameterSets:
    model: ResidualModel
    #: (sets, parameters): what each set adds to the precision of a varying parameter's prior.
    precisions: np.ndarray
    weights: np.ndarray
    #: The point at which the glass box was linearised, then its other modes.
    modes: np.ndarray
    #: Of the chains that the sets came from, if they were sampled.
    effective_draws: float | None


@dataclass(frozen=True, eq=False)
class Joint:
    readings: Readings
    fit: GlassBoxFit
    terms: ResidualTerms
    #: `fit.posterior`, or the same with parameters that vary.
    posterior: Posterior

    def sets(self, wanted: str | int | None, rng: np.random.Generator) -> HyperparameterSets:
        """`wanted` is `calibrate`'s option `hyperparameters`."""
        modes = np.pad(self.fit.points, ((0, 0), (0, len(self.posterior.priors) - self.fit.points.shape[1])))
        marginal = Marginal(
            self.terms, self._prior, self._rows, self.fit.data, self.fit.scales, self._linear(modes[0])
        )

        def linearize_again(z: np.ndarray) -> None:
            """The parameters that suit the residuals' covariance can lie far from those of least squares."""
            nonlocal modes
            if not self.terms.alone:
                h, precisions = marginal.hyperparameters(z[None])
                conditional = Conditional.of(self.posterior, self._model(h).whitening, precisions, modes[0])
                modes = find_modes(
                    lambda z: conditional.derivatives_in(z, np.zeros(len(z), dtype=int)),
                    modes,
                    tolerance=0.01,
                ).points
                marginal.linearize(self._linear(modes[0]))

        standard, weights = pattern(self._pairs, marginal.dimension)
        standard = standard[:, self._places(marginal.dimension)]
        reach = _GP_REACH if self.terms.alone else 1
        gaussian = fit_gaussian(marginal.derivatives, reach * standard, weights, linearize_again)
        z, effective = gaussian.at(standard), None
        if wanted == "shared":
            z, weights = gaussian.mean[None], np.ones(1)
        elif wanted == "sampled" and marginal.dimension:
            count = int(np.clip(MAX_ENTRIES // self._entries, 1, _MOST_SETS))
            z, effective = _thorough_draws(marginal, gaussian, count, rng)
            weights = np.full(len(z), 1 / len(z))
        h, precisions = marginal.hyperparameters(z)
        model = self._model(h)
        if len(self._rows) > 1:
            model = self._with_shared_noise(model, precisions, modes[0])
        return HyperparameterSets(model, precisions, weights, modes, effective)

    def parameters(
        self, sets: HyperparameterSets, sampler: str, draws: int, rng: np.random.Generator
    ) -> ParameterDraws:
        conditional = Conditional.of(self.posterior, sets.model.whitening, sets.precisions, sets.modes[0])
        # A few wide sets hold most of a discrepancy's variance, so chance in their weights would show.
        is_exact = sets.effective_draws is not None or not self.terms.discrepancy
        offsets = conditional.offsets + np.log(sets.weights)
        conditional = replace(conditional, offsets=offsets, draws_weigh=is_exact)
        drawn = sample(conditional, sets.modes, sampler, draws, rng)
        diagnostics = replace(
            drawn.diagnostics,
            hyperparameter_sets=len(np.unique(drawn.sets)),
            hyperparameter_draws=sets.effective_draws,
        )
        return drawn._replace(diagnostics=diagnostics)

    def finished(self, model: ResidualModel, residuals: np.ndarray, sets: np.ndarray | None) -> ResidualModel:
        model = model.with_changes(residuals=residuals, sets=sets)
        return model.with_low_rank(self._probes) if self.terms.correlated else model

    @property
    def _entries(self) -> int:
        """How many numbers a set's factorisation holds."""
        rows = [len(own.u) for own in self._rows]
        dense = self.terms.correlated or self._rows[0].known is not None
        return sum(count**2 for count in rows) if dense else sum(rows) * len(rows)

    @property
    def _pairs(self) -> float:
        affordable = min(max(_QUICK_ENTRIES // self._entries, 4), MAX_ENTRIES // self._entries) // 2
        if self.terms.alone:
            return min(_GP_PAIRS, affordable)
        rows = max(len(own.u) for own in self._rows)
        wanted = np.clip(_ROWS_IN_PAIRS / (rows + 9), *_PAIRS) if self.terms.correlated else _NOISE_PAIRS
        return min(float(wanted), affordable)

    def _places(self, dimension: int) -> np.ndarray:
        """Each coordinate's place if inputs and outputs stood in the order of their names."""
        signature = self.readings.signature
        free = self._prior.free
        inputs = np.argsort([name for name, *_ in signature.indicator_columns])
        # An output's entries start with a length scale and two tilts for each input.
        entries = np.arange(free.shape[1])
        entries[: 3 * len(inputs)] = entries[: 3 * len(inputs)].reshape(3, -1)[:, inputs].ravel()
        by_name = np.ix_(np.argsort(signature.outputs), entries)
        coordinates = np.cumsum(free).reshape(free.shape) - 1
        return np.r_[np.argsort(coordinates[by_name][free[by_name]]), free.sum() : dimension]

    @cached_property
    def _centre(self) -> np.ndarray:
        return self.readings.x[self.fit.rows].mean(axis=0)

    @cached_property
    def _probes(self) -> np.ndarray:
        return (self.readings.probes() - self._centre) / self.readings.spans

    @cached_property
    def _prior(self) -> HyperPrior:
        sweep = sweep_share(self.readings.x[self.fit.rows], self.readings.runs[self.fit.rows])
        numeric = np.array([level is None for *_, level in self.readings.signature.indicator_columns])
        pieces = []
        if self.terms.runs and not self.terms.alone:
            residuals = self.fit.posterior.residuals(self.fit.optima[:1])
            pieces = [
                independent_pieces(rows, own[0]) for rows, own in zip(self._rows, residuals, strict=True)
            ]
        return HyperPrior.of(
            self.terms,
            self.fit.data,
            self.fit.scales,
            self.readings.known,
            sweep,
            numeric,
            pieces,
            self._relative,
        )

    @cached_property
    def _relative(self) -> list[float]:
        fit = self.fit
        return [
            0 if self.terms.alone else relative_decades(data, residuals[0], slopes[0], scale)
            for data, (residuals, slopes), scale in zip(
                fit.data, fit.posterior.linearized(fit.points[:1]), fit.scales, strict=True
            )
        ]

    @cached_property
    def _rows(self) -> tuple[OutputRows, ...]:
        found, setting, levels = [], self.fit.setting_of_row, self.readings.y
        if self.terms.correlated and None in self.readings.known:
            # Only the other rows set a row's level, or low readings would count as exact and high as noise.
            levels = levels - left_out_errors(self.readings, *self.fit.linearized(self.readings))
        for j, (data, residuals) in enumerate(
            zip(self.fit.data, self.fit.posterior.residuals(self.fit.optima[:1]), strict=True)
        ):
            fitted, seen = data.y - residuals[0], ~np.isnan(self.readings.y[:, j])
            level = (
                np.bincount(setting[seen], levels[seen, j])[data.rows] / np.bincount(setting[seen])[data.rows]
            )
            if not self.terms.correlated:
                level = fitted
            elif not self.terms.alone:
                # The smoother is too rough for tiny readings, and the physics may be wrong, so three vote.
                level = np.median([level, data.y, fitted], axis=0)
            origin = float(np.clip(0, level.min(), level.max()))
            if self.terms.correlated and len(level) > 2 * _PEAK_ROWS:
                peak = np.sort(np.abs(level - origin))[-_PEAK_ROWS]
                reach = np.maximum(peak, np.abs(fitted - origin) * min(self._relative[j], 1))
                level = np.clip(level, origin - reach, origin + reach)
            # The size of a logarithm depends on the units, and that of a constant says nothing.
            plain = data.logarithmic or self.terms.alone or not self.terms.correlated
            scale = None if plain else float(np.sqrt(np.mean(fitted**2))) or data.spread
            found.append(
                OutputRows(
                    u=(data.x - self._centre) / self.readings.spans,
                    runs=self.readings.runs[self.fit.rows][data.rows],
                    shape=np.ones(len(fitted)) if scale is None else fitted / scale,
                    level=level,
                    counts=data.counts,
                    shape_scale=scale,
                    origin=origin,
                    spread=max(float(np.ptp(data.y)), data.spread),
                    rounded=min(ROUNDED, 10**-data.decades),
                    known=self._glass_box_error(j),
                    times=self.readings.times[self.fit.rows][data.rows] if self.terms.walk else None,
                )
            )
        return tuple(found)

    def _glass_box_error(self, output: int) -> np.ndarray | None:
        plain, data = self.fit.posterior, self.fit.data[output]
        if plain.glass_box.is_exact:
            return None
        name = self.readings.signature.outputs[output]
        return plain.glass_box.error_covariance(plain.x[data.rows], name, relative=data.logarithmic)

    def _linear(self, z: np.ndarray) -> LinearGlassBox:
        residuals, jacobians = zip(*self.posterior.linearized(z[None]), strict=True)
        _, slope, precision = (part[0] for part in self.posterior.prior_derivatives(z[None]))
        box = self.posterior.glass_box
        own, medians = np.zeros((0, 0)), np.zeros(0)
        if isinstance(box, VaryingGlassBox):
            own, medians = box.membership, box.medians
        membership = np.pad(own, ((len(z) - len(own), 0), (0, 0)))
        return LinearGlassBox(
            np.hstack(residuals)[0],
            np.hstack(jacobians)[0],
            slope / precision,
            precision,
            membership,
            medians,
        )

    def _model(self, h: Hyperparameters) -> ResidualModel:
        limits = [
            log_ceiling(scale) ** 2 if own.logarithmic else np.inf
            for own, scale in zip(self.fit.data, self.fit.scales, strict=True)
        ]
        return ResidualModel(
            kernel=self.terms.kernel if self.terms.correlated else None,
            outputs=self.readings.signature.outputs,
            centre=self._centre,
            spans=self.readings.spans,
            hyperparameters=h,
            rows=self._rows,
            residuals=np.empty(0),
            sets=None,
            noise_correlation=None,
            conditions_jointly=False,
            reference=self.fit.optima[0] if any(own.shape_scale for own in self._rows) else None,
            variance_limits=np.array(limits),
            supports=(None,) * len(self._rows),
        )

    def _with_shared_noise(
        self, model: ResidualModel, precisions: np.ndarray, at: np.ndarray
    ) -> ResidualModel:
        count, linear = len(precisions), self._linear(at)
        conditional = Conditional.of(self.posterior, model.whitening, precisions, at)
        _, gradient, curvature = conditional.derivatives_in(np.tile(at, (count, 1)), conditional.sets)
        steps = (np.linalg.pinv(curvature, hermitian=True) @ gradient[..., None])[..., 0]
        deviations = np.full(self.readings.y.shape, np.nan)
        for j, own in enumerate(self.fit.data):
            means = np.full(len(self.fit.rows), np.nan)
            means[own.rows] = np.where(own.readings > 1, own.y, np.nan)
            deviations[:, j] = self.readings.y[:, j] - means[self.fit.setting_of_row]
        found = noise_correlation(
            model, linear.residuals - steps @ linear.jacobian.T, self.fit.data, deviations
        )
        if found is None:
            return model
        # With more rows than one matrix can hold, the response is known far better than the noise anyway.
        size = output_slices(model.rows)[-1].stop
        if self.terms.correlated and (size > MAX_ROWS or count * size**2 > MAX_ENTRIES):
            return model.with_changes(noise_correlation=found)
        return replace(model, noise_correlation=found, conditions_jointly=True)


def _thorough_draws(
    marginal: Marginal, guess: Gaussian, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """At most `count` draws of exact chains that pass PyMC's checks, and how many all theirs are worth."""
    z = guess.at(rng.standard_normal((_THOROUGH_CHAINS, marginal.dimension)))
    factors = np.tile(guess.root, (len(z), 1, 1))
    leapfrog = Leapfrog(rng)
    visited = []
    for _ in at_most(range(_THOROUGH_CHECKS), "Sampling"):
        for _ in range(_THOROUGH_LENGTH):
            offers, log_odds = leapfrog.offers(lambda z, _: marginal(z), z, factors)
            z = np.where(accepted(log_odds, rng)[:, None], offers, z)
            visited.append(z)
        # The first transitions find the length of a step.
        draws = np.stack(visited[_THOROUGH_LENGTH // 2 :], axis=1)
        if (mixed := mixing(draws)).passed:
            z = np.concatenate(draws)
            return z[np.linspace(0, len(z) - 1, min(count, len(z))).astype(int)], mixed.effective
    raise FitError(
        f"The hyperparameters could not be sampled thoroughly: the chains ended with R̂ {mixed.r_hat:.3f} "
        f"and {mixed.effective:.0f} effective draws. Give noise_sd if it is known, or leave out "
        "hyperparameters=."
    )
