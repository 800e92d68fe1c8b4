"""Wild values. Each reading is sound, a fault, or part of a real feature that is too narrow for the model.

A reading is odd if its held-out error is likelier to be a fault's than a sound one's. Its neighbours then
give the probability that it is real: a feature would disturb some of them, and a fault none.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter
from scipy.spatial import KDTree
from scipy.special import betaln, expit, logsumexp, ndtri

#: The beta prior of the share of faults: one reading in forty, until the table shows otherwise.
_FAULTS, _SOUND = 0.5, 20
#: Student's degrees of freedom for a sound reading's error.
_TAILS = 20
#: How many narrow features a response is expected to have, and their widths in spacings of the rows.
_FEATURES, _WIDTHS = 0.8, 2.0 ** np.arange(-2, 3)
#: The odds from which an odd reading is fitted. Fitting a fault costs far more than doubting a feature.
_BELIEVED = 9
#: A feature that no neighbour shows is usually a bump of this many standard deviations. It takes this
#: share of the room around the data to hide an onset as large as the readings' spread.
_BUMP, _ROOM = 50, 0.1
#: Faults come in bursts, so one in this many is followed by another.
_BURST = 3
_NEIGHBOURS = 8
#: With fewer distinct rows, none can be judged by the others.
LEAST_ROWS = 4
#: The share of the readings that a pilot starts without, and how often it is fitted at most.
_TRIMMED, _ROUNDS = 0.1, 6
#: No error below this many standard deviations is odd.
_STANDS_OUT = 3.5
#: Enough random inputs to find which rows face outwards.
_PROBES = 1024

#: Takes which readings to fit. Gives every reading's error when the others of those predict it, and that
#: error's standard deviation up to a common factor.
Pilot = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Verdict(NamedTuple):
    """Each has an entry for each reading."""

    #: Too far off to be sound.
    odd: np.ndarray
    #: Odd, and not borne out by other readings, so a fit leaves it out.
    wild: np.ndarray
    #: The probability that an odd reading shows what the plant does at its inputs. For the others, 0.
    real: np.ndarray

    @classmethod
    def of_outputs(cls, verdicts: Iterable["Verdict"]) -> "Verdict":
        """With a column for each output."""
        return cls(*map(np.column_stack, zip(*verdicts, strict=True)))

    @classmethod
    def all_sound(cls, shape: int | tuple[int, ...]) -> "Verdict":
        return cls(np.zeros(shape, dtype=bool), np.zeros(shape, dtype=bool), np.zeros(shape))


@dataclass(frozen=True, eq=False)
class Screen:
    """One output's readings, with no gap and no code, and where each was taken."""

    values: np.ndarray
    #: (readings, inputs), in any units.
    x: np.ndarray
    run: np.ndarray
    time: np.ndarray | None = None
    #: No prediction is surer than this share of the `spread`, however precise the other readings.
    least_sd: float = 0.0005

    def settled(self, pilot: Pilot) -> Verdict:
        """The verdict on the errors of a `pilot` that is fitted without the readings that stand out."""
        if len(np.unique(np.column_stack([self.x, self.run, self.values]), axis=0)) < LEAST_ROWS:
            return Verdict.all_sound(len(self.values))
        outside = np.zeros(len(self.values), dtype=bool)
        # A fault bends the fit towards itself and hides lesser ones, so the worst readings start outside it.
        scores = np.abs(np.divide(*pilot(~outside)))
        scores = np.abs(np.divide(*pilot(scores <= np.quantile(scores, 1 - _TRIMMED))))
        # There may be more faults than were trimmed, so each find starts another search among the rest.
        for _ in range(_ROUNDS):
            count = outside.sum()
            trimmed = outside | (scores > np.quantile(scores[~outside], 1 - _TRIMMED))
            outside, errors, sds = self._standing_out(pilot, trimmed)
            scores = np.abs(errors / sds)
            if outside.sum() <= count:
                break
        return self.verdict(errors, sds)

    def _standing_out(self, pilot: Pilot, outside: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The readings that stand out from a fit without them, starting from `outside`, and that fit."""
        for _ in range(_ROUNDS):
            errors, sds = pilot(~outside)
            before, outside = outside, np.abs(errors) > _STANDS_OUT * self._scaled(errors, sds)
            if (outside == before).all():
                break
        return outside, errors, sds

    def verdict(self, errors: np.ndarray, sds: np.ndarray) -> Verdict:
        """From held-out `errors`, and their standard deviations up to a common factor."""
        sds = self._scaled(errors, sds)
        rows = np.flatnonzero(np.abs(errors) > _STANDS_OUT * sds)
        verdict = Verdict.all_sound(len(sds))
        if len(rows):
            noisier = self._noisier(rows, np.abs(errors / sds))
            odd = ~self.is_sound(errors[rows], noisier * sds[rows], len(rows) - 1)
            # Beside a step, the rows on one side predict a reading far better than all do.
            odd &= _STANDS_OUT * self._one_sided_errors(rows) > np.abs(errors[rows])
            rows = rows[odd]
            noisier = noisier[odd]
        if len(rows):
            log_odds = [self._log_odds_of_real(view, rows, errors, sds, noisier) for view in self._views]
            verdict.odd[rows] = True
            verdict.wild[rows] = np.max(log_odds, axis=0) < np.log(_BELIEVED)
            usual = _BUMP * np.median(sds) + (self._views[0].cells[rows] / _ROOM) ** 4 * self.spread
            # Where other readings are faults, a huge error is far likelier to be one more.
            usual /= (np.sum(expit(-log_odds[0])) + expit(log_odds[0])) ** 2
            verdict.real[rows] = expit(log_odds[0] - np.log1p(np.abs(errors[rows]) / usual))
        return verdict

    def is_sound(self, errors: np.ndarray, sds: np.ndarray, faults: int) -> np.ndarray:
        """Whether errors with these standard deviations are likelier to be sound than among the `faults`."""
        share = self._share(faults)
        sound = _student(errors, sds, 1 / (1 / _TAILS + 1 / len(self.values)))
        return sound > np.log(share / (1 - share)) + _student(errors, self.spread, 1)

    @cached_property
    def spread(self) -> float:
        """The scale of a fault's error, which is Cauchy: the interquartile range of the distinct readings."""
        return float(np.ptp(np.quantile(self._distinct, [0.25, 0.75]))) or 1.0

    @cached_property
    def _distinct(self) -> np.ndarray:
        return np.unique(self.values)

    def _share(self, faults: int) -> float:
        return (faults + _FAULTS) / (len(self.values) + _FAULTS + _SOUND)

    def _scaled(self, errors: np.ndarray, sds: np.ndarray) -> np.ndarray:
        scores = np.abs(errors / sds)
        rows = np.flatnonzero(~piled(self.values))
        # Five medians are 3.4 standard deviations of normal errors.
        usual = scores[rows][scores[rows] <= 5 * np.median(scores[rows])]
        factor = np.full(len(sds), np.sqrt(np.mean(usual**2)))
        # Noise often grows with the response, so readings are also compared with those at their level.
        rows = rows[np.argsort((self.values - errors)[rows], kind="stable")]
        window = min(len(rows), 2 * _NEIGHBOURS + 1 + 2 * (len(rows) // 40), 101)
        factor[rows] = np.maximum(factor[rows], median_filter(scores[rows], window) / ndtri(0.75))
        # One step of a coarse sensor is not odd, however seldom it takes one.
        step = np.diff(self._distinct).min(initial=self.spread)
        return np.maximum(factor * sds, max(step / 2, self.least_sd * self.spread))

    def _noisier(self, rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """How many times larger than elsewhere the errors around each of `rows` are."""
        near = np.array([view.neighbours(rows)[1] for view in self._views])
        # A sensor that is stuck at one value does not vouch for itself.
        scores = scores[near] * (self.values[near] != self.values[rows, None])
        # Of eight normal errors, the fourth largest is about 0.8 standard deviations.
        fourth = np.sort(scores)[..., -min(_NEIGHBOURS // 2, near.shape[2])]
        return np.maximum(fourth.max(axis=0) / 0.8, 1)

    def _one_sided_errors(self, rows: np.ndarray) -> np.ndarray:
        """How far each of `rows` may be from a plane through those of its neighbours that read most alike."""
        view, count = self._views[0], self.x.shape[1] + 4
        distances, near = view.neighbours(rows, 3 * count)
        unlike = np.where(distances > 0, np.abs(self.values[near] - self.values[rows, None]), np.inf)
        side = np.take_along_axis(near, unlike.argsort(axis=1)[:, :count], axis=1)
        gaps = (self.values[side] - self.values[rows, None])[..., None]
        design = np.dstack([np.ones(side.shape), view.points[side] - view.points[rows, None]])
        inverse = np.linalg.pinv(design)
        hat = design @ inverse
        # The plane must also predict each of those rows from the others, or one more fault could tilt it.
        free = 1 - hat.diagonal(0, 1, 2)
        left_out = np.where(free > 1e-6, (gaps - hat @ gaps)[..., 0] / free.clip(1e-6), np.inf)
        errors = np.sqrt((inverse @ gaps)[:, 0, 0] ** 2 + np.mean(left_out**2, axis=1))
        # A steep plane through a few dropouts and a few sound rows is no side of a step.
        return np.maximum(errors, np.abs(gaps).max(axis=(1, 2)) / 2)

    def _log_odds_of_real(
        self, view: "_View", rows: np.ndarray, errors: np.ndarray, sds: np.ndarray, noisier: np.ndarray
    ) -> np.ndarray:
        """A feature of some width reaches each neighbour with a probability that falls with its distance."""
        distances, near = view.neighbours(rows)
        reach = np.exp(-((distances / view.spacings(rows)[:, None] / _WIDTHS[:, None, None]) ** 2) / 2)
        share = self._share(len(rows))
        error = errors[rows, None]
        noise = noisier[:, None] * sds[near]
        # A repeat has the same error. Further away, it may differ by as much again.
        slack = np.hypot((1 - reach[0]) * error, noisier[:, None] * sds[rows, None])
        reached = _student(errors[near] - error, np.hypot(slack, noise), _TAILS)
        sound = np.log1p(-share) + _student(errors[near], noise, _TAILS)
        fault = np.log(share) + _student(errors[near], np.maximum(self.spread, np.abs(error)), 1)
        # Faults may be alike, so agreement is no more surprising than it is rare elsewhere.
        rarity = np.log(len(errors) / (self._alike_elsewhere(rows, near, errors, sds) + 1e-9))
        evidence = np.minimum(reached - np.logaddexp(sound, fault), rarity[:, None])
        tied = self.values[near] == self.values[rows, None]
        # A table that was merely copied has no repeats.
        evidence[tied & (np.unique(self.values, return_counts=True)[1].min() > 1)] = 0
        if self.time is not None:
            rank = np.lexsort([self.time, self.run]).argsort()
            in_burst = (np.abs(rank[near] - rank[rows, None]) <= _NEIGHBOURS) & (reach[0] < 0.5)
            # A number that stays while the inputs move is a stuck sensor's.
            evidence[in_burst] = np.minimum(evidence, np.log(_BURST) * ~tied)[in_burst]
        by_width = np.log(1 - reach + reach * np.exp(evidence) + 1e-300).sum(axis=2)
        prior = _FEATURES * (view.cells[rows] + np.sum(reach * view.cells[near], axis=2)) / len(_WIDTHS)
        return logsumexp(by_width, b=prior, axis=0) - np.log(share)

    def _alike_elsewhere(
        self, rows: np.ndarray, near: np.ndarray, errors: np.ndarray, sds: np.ndarray
    ) -> np.ndarray:
        """How many of the odd `rows` have each one's value or error, besides those `near` it."""
        counts = []
        for column, margin in ((self.values, 0), (errors, _STANDS_OUT * sds[rows])):
            points = column[rows, None]
            alike = KDTree(points).query_ball_point(points, margin, p=np.inf, return_length=True) - 1
            counts.append(alike - np.sum(np.abs(column[near].T - column[rows]) <= margin, axis=0))
        return np.max(counts, axis=0).clip(0)

    @cached_property
    def _views(self) -> list["_View"]:
        """A feature lies at some inputs or, if there are runs or times, in a stretch of one run."""
        u = in_unit_box(self.x)
        views = [_View(u, _cells(u))]
        if self.time is not None or self.run.any():
            along = u if self.time is None else in_unit_box(self.time[:, None])
            sizes = np.bincount(self.run)
            apart = 10 * np.sqrt(along.shape[1]) * self.run
            views.append(
                _View(np.column_stack([along, apart]), 1 / sizes[self.run] / np.count_nonzero(sizes))
            )
        return views


@dataclass(frozen=True, eq=False)
class _View:
    """One way in which readings lie near each other."""

    points: np.ndarray
    #: The prior probability that a feature lies nearest to each.
    cells: np.ndarray

    def neighbours(self, rows: np.ndarray, count: int = _NEIGHBOURS) -> tuple[np.ndarray, np.ndarray]:
        """The distances and positions of the readings that are nearest to each of `rows`."""
        distances, near = KDTree(self.points).query(self.points[rows], min(count + 1, len(self.points)))
        others = np.argsort(near == rows[:, None], axis=1, kind="stable")[:, :-1]
        return np.take_along_axis(distances, others, axis=1), np.take_along_axis(near, others, axis=1)

    def spacings(self, rows: np.ndarray) -> np.ndarray:
        """The distance to the second nearest other point, since the nearest may be all but a repeat."""
        distances = KDTree(np.unique(self.points, axis=0)).query(self.points[rows], 3)[0][:, 2]
        return np.minimum(distances, np.sqrt(self.points.shape[1]))


def piled(values: np.ndarray) -> np.ndarray:
    """The readings that pile up at the least or greatest value, as zeros do. They say nothing about noise."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) < 3:
        return np.zeros(len(values), dtype=bool)
    return np.isin(values, distinct[[0, -1]][counts[[0, -1]] > 2 * counts[1:-1].max()])


def in_unit_box(x: np.ndarray) -> np.ndarray:
    return (x - x.min(axis=0)) / (np.ptp(x, axis=0) + 1e-300)


def _cells(u: np.ndarray) -> np.ndarray:
    """The share of a box three times as wide as the data that is nearest to each row. Edges have most."""
    sites, site, counts = np.unique(u, axis=0, return_inverse=True, return_counts=True)
    probes = np.random.default_rng(0).uniform(-1, 2, (_PROBES, u.shape[1]))
    outside = np.bincount(
        KDTree(sites).query(probes, eps=0.1 * (len(sites) > _PROBES))[1], minlength=len(sites)
    )
    return ((0.8 * outside / _PROBES + 0.2 / len(sites)) / counts)[site.ravel()]


def _student(errors: np.ndarray, sds: np.ndarray | float, freedom: float) -> np.ndarray:
    """The log density."""
    constant = betaln(freedom / 2, 0.5) + np.log(freedom) / 2
    return -(freedom + 1) * np.log(np.hypot(1, errors / sds / np.sqrt(freedom))) - np.log(sds) - constant
