"""Wild values. Each reading is sound, a fault, or part of a real feature that is too narrow for the model.

A reading is odd if its held-out error is likelier to be a fault's than a sound one's. Its neighbours then
give the probability that it is real: a feature would disturb some of them, and a fault none.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import betaln, expit, logsumexp

#: The beta prior of the share of faults: one reading in forty, until the table shows otherwise.
_FAULTS, _SOUND = 0.5, 20
#: Student's degrees of freedom for a sound reading's error.
_TAILS = 8
#: How many narrow features a response is expected to have, and their widths in spacings of the rows.
_FEATURES, _WIDTHS = 0.8, 2.0 ** np.arange(-2, 3)
#: The odds from which an odd reading is fitted. Fitting a fault costs far more than doubting a feature.
_BELIEVED = 9
_NEIGHBOURS = 8
#: The share of the readings that a pilot starts without, and how often it is fitted at most.
_TRIMMED, _ROUNDS = 0.1, 6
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


@dataclass(frozen=True, eq=False)
class Screen:
    """One output's readings, with no gap and no code, and where each was taken."""

    values: np.ndarray
    #: (readings, inputs), in any units.
    x: np.ndarray
    run: np.ndarray
    time: np.ndarray | None = None

    def settled(self, pilot: Pilot) -> Verdict:
        """The verdict on the errors of a `pilot` that is fitted without the odd readings."""
        odd = np.zeros(len(self.values), dtype=bool)
        errors, sds = pilot(~odd)
        # A fault bends the fit towards itself and hides others, so the worst readings start outside it.
        odd[np.argsort(-np.abs(errors / sds))[: int(np.ceil(_TRIMMED * len(odd)))]] = True
        for _ in range(_ROUNDS):
            errors, sds = pilot(~odd)
            before, odd = odd, self._odd(errors, sds)[0]
            if (odd == before).all():
                break
        return self.verdict(errors, sds)

    def verdict(self, errors: np.ndarray, sds: np.ndarray) -> Verdict:
        """From held-out `errors`, and their standard deviations up to a common factor."""
        odd, sds, noisier = self._odd(errors, sds)
        real, wild = np.zeros(len(odd)), odd.copy()
        if (rows := np.flatnonzero(odd)).size:
            log_odds = [
                self._log_odds_of_real(view, rows, errors, sds, noisier[rows]) for view in self._views
            ]
            real[rows] = expit(log_odds[0])
            wild[rows] = np.max(log_odds, axis=0) < np.log(_BELIEVED)
        return Verdict(odd, wild, real)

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

    @cached_property
    def _piled(self) -> np.ndarray:
        return piled(self.values)

    def _share(self, faults: int) -> float:
        return (faults + _FAULTS) / (len(self.values) + _FAULTS + _SOUND)

    def _odd(self, errors: np.ndarray, sds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The odd readings, every error's standard deviation, and how many times larger those near it are."""
        sizes = np.abs(errors / sds)[~self._piled]
        # Five medians are 3.4 standard deviations of normal errors.
        sds = sds * np.sqrt(np.mean(sizes[sizes <= 5 * np.median(sizes)] ** 2))
        # One step of a coarse sensor is not odd, however seldom it takes one.
        sds = np.hypot(sds, np.diff(self._distinct).min(initial=self.spread) / 2)
        odd, noisier = ~self.is_sound(errors, sds, 0), np.ones(len(errors))
        if (rows := np.flatnonzero(~self.is_sound(errors, sds, odd.sum()))).size:
            near = self._views[0].neighbours(rows)[1]
            # A sensor that is stuck at one value does not vouch for itself.
            scores = np.abs(errors / sds)[near] * (self.values[near] != self.values[rows, None])
            # Of eight normal errors, the fourth smallest is about 0.6 standard deviations.
            noisier[rows] = np.maximum(np.quantile(scores, 0.45, axis=1, method="lower") / 0.6, 1)
            odd = ~self.is_sound(errors, sds * noisier, odd.sum())
        return odd, sds, noisier

    def _log_odds_of_real(
        self, view: "_View", rows: np.ndarray, errors: np.ndarray, sds: np.ndarray, noisier: np.ndarray
    ) -> np.ndarray:
        """A feature of some width reaches each neighbour with a probability that falls with its distance."""
        distances, near = view.neighbours(rows)
        reach = np.exp(-((distances / view.spacings(rows)[:, None] / _WIDTHS[:, None, None]) ** 2) / 2)
        share = self._share(len(rows))
        own, theirs = errors[rows, None], errors[near]
        noise = noisier[:, None] * np.hypot(sds[rows, None], sds[near])
        # A repeat has the same error. Further away it may also be just similar, or as large with either sign.
        as_large = _student(theirs, np.hypot(own, noise), _TAILS)
        alike = [_student(theirs - own, np.hypot(slack * own, noise), _TAILS) for slack in (0.5, 0)]
        apart = (1 - reach[0]) / 3
        reached = logsumexp([as_large, *alike], b=[apart, apart, 1 - 2 * apart], axis=0)
        sound = _student(theirs, noisier[:, None] * sds[near], _TAILS)
        evidence = reached - np.logaddexp(np.log1p(-share) + sound, np.log(share) + as_large)
        tied = self.values[near] == self.values[rows, None]
        evidence = np.where(tied, self._evidence_of_ties(rows, tied, distances), evidence)
        with np.errstate(divide="ignore"):
            by_width = np.logaddexp(np.log1p(-reach), np.log(reach) + evidence).sum(axis=2)
        prior = _FEATURES * (view.cells[rows] + np.sum(reach * view.cells[near], axis=2)) / len(_WIDTHS)
        return logsumexp(by_width, b=prior, axis=0) - np.log(share)

    def _evidence_of_ties(self, rows: np.ndarray, tied: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """The very same number is as surprising as it is rare elsewhere, unless the row is merely a copy."""
        counts = np.bincount(np.searchsorted(self._distinct, self.values))
        elsewhere = counts[np.searchsorted(self._distinct, self.values[rows])] - tied.sum(axis=1) - 1
        evidence = -np.log(self._share(elsewhere))[:, None] * (counts.min() == 1)
        # In a log, a number that stays while the inputs move is a stuck sensor's.
        return evidence * ((self.time is None) | (distances == 0))

    @cached_property
    def _views(self) -> list["_View"]:
        """A feature lies at some inputs or, if there are runs or times, in a stretch of one run."""
        u = _scaled(self.x)
        views = [_View(u, _cells(u))]
        if self.time is not None or self.run.any():
            along = u if self.time is None else _scaled(self.time[:, None])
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

    def neighbours(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distances and positions of the readings that are nearest to each of `rows`."""
        distances, near = self._tree.query(self.points[rows], min(_NEIGHBOURS + 1, len(self.points)))
        others = np.argsort(near == rows[:, None], axis=1, kind="stable")[:, :-1]
        return np.take_along_axis(distances, others, axis=1), np.take_along_axis(near, others, axis=1)

    def spacings(self, rows: np.ndarray) -> np.ndarray:
        """The distance to the second nearest other point, since the nearest may be all but a repeat."""
        return KDTree(np.unique(self.points, axis=0)).query(self.points[rows], 3)[0][:, 2]

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.points)


def piled(values: np.ndarray) -> np.ndarray:
    """The readings that pile up at the least or greatest value, as zeros do. They say nothing about noise."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) < 3:
        return np.zeros(len(values), dtype=bool)
    return np.isin(values, distinct[[0, -1]][counts[[0, -1]] > 2 * counts[1:-1].max()])


def _scaled(x: np.ndarray) -> np.ndarray:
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
