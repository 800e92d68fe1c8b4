"""Experiments for a predictor as a whole: to predict over a region, or to learn its parameters."""

from dataclasses import replace

import numpy as np

from bhmopt.calibration.hybrid import HybridModel
from bhmopt.errors import ModelError
from bhmopt.experiments.belief import JointBelief, Marginals, effects_of_readings
from bhmopt.experiments.region import RunRegion
from bhmopt.predictors.base import Predictor

#: Candidates over the whole region, and in each of the shrinking boxes around a run.
_SPREAD, _LOCAL, _RADII = 192, 12, (0.12, 0.04, 0.012)
_REGION_POINTS = 128
_PARAMETER_MEMBERS = 1024
_PASSES = 3
_CHUNK = 48


class PredictionGoal:
    """The share of each output's variance over the region that the runs remove, averaged over the outputs."""

    def __init__(self, predictor: Predictor, region: RunRegion, rng: np.random.Generator) -> None:
        self.belief = JointBelief(predictor)
        self.points = finite(self.belief.at(region.fill(_REGION_POINTS, rng, margin=0.0)))
        variances = np.diagonal(self.points.covariance, axis1=1, axis2=2).sum(axis=0)
        self.scale = np.sqrt(np.count_nonzero(variances) * variances) + 1e-150
        self.at = self.belief.at

    def covariance(self, runs: Marginals) -> np.ndarray:
        """Of some quantities of unit variance, as (quantities, runs, outputs)."""
        parts = [self.belief.between(self.points, runs[i : i + _CHUNK]) for i in range(0, len(runs), _CHUNK)]
        return (np.concatenate(parts, axis=2) / self.scale[:, None, None]).reshape(-1, *runs.mean.shape)

    def worth(self, made: np.ndarray, added: np.ndarray) -> np.ndarray:
        """For each of `added` after all that are `made`. Both are `effects_of_readings`."""
        return np.sum(made**2) + np.sum(added**2, axis=(0, 2))


class ParameterGoal:
    """The information on θ, ½ log(det Σ before / det Σ after), with the discrepancy as correlated noise."""

    def __init__(self, predictor: Predictor) -> None:
        if not isinstance(predictor, HybridModel):
            raise ModelError(
                f'goal="parameters" needs a hybrid model, as from bo.calibrate. A {type(predictor).__name__} '
                "has no physical parameters."
            )
        self.belief = JointBelief(predictor, _PARAMETER_MEMBERS)
        theta = predictor.samples[self.belief.members, : len(predictor.glass_box.parameters)]
        theta = theta[:, np.ptp(theta, axis=0) > 0]
        if not theta.size:
            raise ModelError("Every draw has the same parameters, so no run could narrow them.")
        vectors, sizes, _ = np.linalg.svd((theta - theta.mean(axis=0)) / theta.std(axis=0), False)
        #: (members, directions): the draws, with unit covariance.
        self.basis = vectors[:, sizes > 1e-9 * sizes[0]]
        self.is_exact = not (predictor.has_discrepancy or predictor.variation or predictor.run_labels)

    def at(self, x: np.ndarray) -> Marginals:
        found = self.belief.at(x)
        if not self.is_exact:
            return found
        # What a line in θ leaves is then the glass box's curvature, which must not count as noise.
        linear = found.deviations @ self.basis @ self.basis.T
        covariance = found.covariance - found.deviations @ found.deviations.mT + linear @ linear.mT
        return replace(found, deviations=linear, covariance=covariance)

    def covariance(self, runs: Marginals) -> np.ndarray:
        return (runs.deviations @ self.basis).transpose(2, 0, 1)

    def worth(self, made: np.ndarray, added: np.ndarray) -> np.ndarray:
        made, added = made.reshape(len(made), -1), added.swapaxes(0, 1)
        left = np.linalg.eigvalsh(np.eye(len(made)) - made @ made.T - added @ added.mT)
        return -0.5 * np.log(left.clip(1e-12)).sum(axis=1)


InformationGoal = PredictionGoal | ParameterGoal


def most_informative(
    goal: InformationGoal, region: RunRegion, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, list[float]]:
    """Add the best run `count` times, and then replace each by the best given all others.

    Returns the runs, and the worth of the first one, the first two, and so on.
    """
    x = region.fill(_SPREAD if region.table is None else len(region.table), rng)
    pool, chosen = _Pool(goal, x, repeats=region.table is None), list[int]()
    for _ in range(count):
        chosen.append(pool.best(chosen))
    chosen = pool.exchanged(chosen, _PASSES * (count > 1))
    for radius in _RADII if region.table is None else ():
        x = pool.runs.x[chosen]
        steps = radius * region.spans * rng.uniform(-1, 1, (_LOCAL, *x.shape))
        pool = _Pool(goal, np.vstack([x, region.nearest(np.vstack(x + steps))]), repeats=True)
        chosen = pool.exchanged(list(range(count)), 1)
    return pool.runs.x[chosen], [float(pool.worth(chosen[:i], chosen[i : i + 1])[0]) for i in range(count)]


class _Pool:
    """Candidates, which are named by their positions."""

    def __init__(self, goal: InformationGoal, x: np.ndarray, *, repeats: bool) -> None:
        self.goal, self.runs, self.repeats = goal, finite(goal.at(x)), repeats
        self.covariance = goal.covariance(self.runs)

    def worth(self, made: list[int], options: list[int]) -> np.ndarray:
        rows = np.array(made + options)
        effects = effects_of_readings(self.goal.belief, self.runs[rows], self.covariance[:, rows], len(made))
        return self.goal.worth(effects[:, : len(made)], effects[:, len(made) :])

    def best(self, made: list[int]) -> int:
        options = [i for i in range(len(self.runs)) if self.repeats or i not in made]
        if not options:
            raise ModelError(f"The predictor has a value at only {len(self.runs)} of the candidates.")
        return options[self.worth(made, options).argmax()]

    def exchanged(self, chosen: list[int], passes: int) -> list[int]:
        for _ in range(passes):
            before = list(chosen)
            for _ in before:
                chosen = [*chosen[1:], self.best(chosen[1:])]
            if chosen == before:
                break
        return chosen


def finite(responses: Marginals) -> Marginals:
    if not responses.is_finite.any():
        raise ModelError(
            "The predictor has no value at any point that was tried. Check that the bounds or candidates are "
            "in the units of its data, and where its glass box is defined."
        )
    return responses[responses.is_finite]
