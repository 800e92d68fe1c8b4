"""The knowledge gradient: how much better the decision is expected to be once some runs have been made."""

from typing import Any

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc
from tqdm.auto import tqdm

from bhmopt.experiments.belief import Marginals, effects_of_readings
from bhmopt.experiments.designs import Designs
from bhmopt.experiments.information import finite
from bhmopt.experiments.optimum import Optima
from bhmopt.experiments.region import RunRegion
from bhmopt.experiments.safety import SafeRuns
from bhmopt.experiments.ties import with_ties

#: Rounds that add designs where simulated readings put the optimum, and the runs that each simulates.
_ROUNDS, _PILOT_RUNS = 3, 8
#: Candidates near those optima and over the whole region; then the best few, with some points between.
_NEAR, _SPREAD, _FINALISTS, _BETWEEN = 20, 10, 4, 3
#: Simulated readings of each run: in a round, in the first comparison, and in the last.
_FEW, _MORE, _MOST = 8, 32, 256
#: Bad news can lower the value of a decision with limits, so that a run which shows nothing would win.
#: A run is therefore worth at least this share of its good news.
_GOOD_NEWS = 0.2
_MOST_ENTRIES = 400_000


class KnowledgeGradient:
    def __init__(
        self, designs: Designs, bounds: Any, candidates: Any, safe: float | None, rng: np.random.Generator
    ) -> None:
        self.designs, self.belief, self.rng, self.level = designs, designs.belief, rng, safe
        self._modelled = self._modelled_range()
        self.region = RunRegion.of(self.belief.predictor.signature, self._modelled, bounds, candidates)
        if candidates is None:
            bounded = [str(name).strip() for name in bounds or ()]
            self.region = with_ties(self.region, designs, bounded, self.region.fill(_MORE, rng.spawn(1)[0]))

    def best_runs(self, count: int) -> tuple[np.ndarray, list[float]]:
        """The runs, each the best after those before it; and the gain from the first one, two, and so on."""
        near = self._explore()
        now = self.designs.solved(self.designs.as_believed())
        best, safety = self._sample(self.designs.inputs(now), 4), None
        if self.level is not None:
            safety = SafeRuns(self.designs, self.level, self.rng)
            starts = np.vstack([best, self._sample(near, _NEAR), self.region.fill(_MORE, self.rng)])
            self.region = safety.restricted(self.region, self.region.nearest(starts), count, self.rng)
        made, gains = self.belief.at(best[:1])[:0], list[float]()
        for _ in tqdm(range(count), desc="Runs", disable=None, leave=False, delay=2):
            region = self.region.without(made.x)
            x = np.vstack([best, self._varied(self._sample(near, _NEAR)), region.fill(_SPREAD, self.rng)])
            if region.table is not None and len(region.table) <= 2 * len(x):
                x = region.table.to_numpy()
            runs = self._admitted(x, region, safety)
            order = np.argsort(-self._worth(now, made, runs, _MORE)[0], kind="stable")
            x, others = runs.x[order[:_FINALISTS]], runs.x[self.rng.choice(order[: 4 * _FINALISTS], _BETWEEN)]
            between = x[0] + self.rng.uniform(0.2, 0.6, (_BETWEEN, 1)) * (others - x[0])
            runs = self._admitted(np.vstack([x, between]), region, safety)
            worth, gain = self._worth(now, made, runs, _MOST)
            made += runs[np.array([worth.argmax()])]
            gains.append(np.inf if now.excess[0] else max([0.0, *gains, float(gain[worth.argmax()])]))
        return made.x, gains

    def _explore(self) -> np.ndarray:
        """Add designs wherever the optimum may come to lie. Returns the predictor's inputs there."""
        designs, rng = self.designs, self.rng
        # At first the outputs are taken as known, and off by the same standard score everywhere.
        scenario = {}
        for block, outputs in designs.outputs.items():
            scores = _scores(_MORE, outputs.mean.shape[1], rng)
            std = np.sqrt(np.diagonal(outputs.covariance, axis1=1, axis2=2))
            scenario[block] = outputs.mean + 0.8 * scores[:, None] * std, 0.1 * outputs.covariance[None]
        found, near, leaders = designs.solved(scenario), [], np.zeros((0, len(self.region.low)))
        if (doubted := self.belief.predictor.doubted_inputs) is not None:
            leaders = doubted[: _PILOT_RUNS // 2]
        for remaining in reversed(range(_ROUNDS + 1)):
            now = designs.solved(designs.as_believed())
            near.append(designs.inputs(found))
            x = np.vstack(
                [leaders, self._sample(designs.inputs(now), 1), self._sample(near[-1], _PILOT_RUNS)]
            )
            self._refine(now, found)
            if remaining:
                x = np.vstack([x[: _PILOT_RUNS - 2], self.region.fill(2, rng)])
                runs = finite(self.belief.at(self.region.nearest(x)))
                found = self._simulated(now, runs[:0], runs, _FEW)
                leaders = runs.x[np.argsort(found.cost.reshape(len(runs), -1).mean(axis=1))[:2]]
        return np.concatenate([*near, np.broadcast_to(leaders, (len(near[0]), *leaders.shape))], axis=1)

    def _refine(self, now: Optima, found: Optima) -> None:
        """Add some of these optima as designs, and points around them at the present spacing."""
        designs, rng = self.designs, self.rng
        size = len(designs.spans)
        if not size:
            return
        picked = rng.permutation(len(found.cost))[: 12 + 4 * size]
        present = designs.decisions(now).repeat(2 + size, axis=0)
        centres = np.vstack([present, designs.decisions(found)[picked]])
        near = np.vstack([now.designs.repeat(2 + size, axis=0), found.designs[picked]])
        pairs = designs.points[np.take_along_axis(near, rng.integers(near.shape[1], size=(len(near), 2)), 1)]
        steps = 0.5 * (pairs[:, 0] - pairs[:, 1])
        steps += designs.rows.is_integer * rng.normal(0, 0.5 + 0.03 * designs.spans, steps.shape)
        designs.add(np.vstack([centres[: len(centres) // 2], centres + steps]))

    def _worth(self, now: Optima, made: Marginals, runs: Marginals, readings: int) -> tuple[np.ndarray, ...]:
        """What ranks each of `runs`, and the expected gain from it together with those `made`."""
        gains = now.cost[0] - self._simulated(now, made, runs, readings).cost.reshape(len(runs), readings)
        mean = gains.mean(axis=1)
        return np.maximum(mean, _GOOD_NEWS * np.maximum(gains, 0).mean(axis=1)), mean

    def _simulated(self, now: Optima, made: Marginals, runs: Marginals, readings: int) -> Optima:
        """The decision after each simulated reading of each run. All runs get the same standard scores."""
        designs, both, first = self.designs, made + runs, len(made)
        width = runs.mean.shape[1]
        scores = _scores(readings, (first + 1) * width, self.rng)
        effects = {}
        for block, outputs in designs.outputs.items():
            own = effects_of_readings(self.belief, both, outputs.covariance_with(self.belief, both), first)
            effects[block] = own.reshape(*outputs.mean.shape, len(both), width)
        entries = readings * sum(outputs.mean.size for outputs in designs.outputs.values())
        size, parts = max(1, _MOST_ENTRIES // entries), []
        for start in range(first, len(both), size):
            scenario = {}
            for block, outputs in designs.outputs.items():
                shared = effects[block][:, :, :first].reshape(*outputs.mean.shape, first * width)
                own = np.moveaxis(effects[block][:, :, start : start + size], 2, 0)
                shift = np.moveaxis(own @ scores[:, :width].T + shared @ scores[:, width:].T, 3, 1)
                left = outputs.covariance - shared @ shared.mT - own @ own.mT
                # Rounding can take a variance below zero.
                variances = np.einsum("...ii->...i", left)
                np.maximum(variances, 1e-9 * np.einsum("...ii->...i", outputs.covariance), out=variances)
                scenario[block] = (outputs.mean + shift).reshape(-1, *outputs.mean.shape), left
            parts.append(vars(designs.solved(scenario, now)).values())
        return Optima(*map(np.concatenate, zip(*parts, strict=True)))

    def _admitted(self, x: np.ndarray, region: RunRegion, safety: SafeRuns | None) -> Marginals:
        x = np.unique(region.nearest(x), axis=0)
        return finite(self.belief.at(x if safety is None else np.unique(safety.pulled_in(x, region), axis=0)))

    def _sample(self, x: np.ndarray, count: int) -> np.ndarray:
        """Distinct points among `x`, whose last axis is the inputs."""
        return self.rng.permutation(np.unique(x.reshape(-1, x.shape[-1]), axis=0))[:count]

    def _varied(self, x: np.ndarray) -> np.ndarray:
        """In every other point, the inputs that the model holds constant are spread over their bounds."""
        held = [min(own) == max(own) for own in self._modelled.values()]
        others = np.resize(self.region.fill(len(x), self.rng), x.shape)
        return np.where(np.outer(np.arange(len(x)) % 2, held), others, x)

    def _modelled_range(self) -> dict[str, Any]:
        """The values that each of the predictor's inputs takes in the model."""
        designs, signature = self.designs, self.belief.predictor.signature
        found: dict[str, Any] = {}
        for name, values in zip(signature.inputs, designs.inputs().T, strict=True):
            found[name] = np.unique(values) if name in signature.levels else (values.min(), values.max())
        return found


def _scores(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Standard normal scores in opposite pairs, of unit variance and, if there are enough, uncorrelated."""
    half = count // 2
    cube = qmc.Sobol(size, rng=rng).random(half)
    cube[:, 0] = (1 + cube[:, 0]) / 2
    # Midpoints of the strata, since one point far out in a tail would decide the average.
    cells = np.r_[count, np.full(size - 1, half)]
    scores = ndtri((np.floor(cube * cells) + 0.5) / cells)
    if size <= half:
        left, _, right = np.linalg.svd(scores, full_matrices=False)
        scores = left @ right
    scores /= np.sqrt(np.mean(scores**2, axis=0))
    return np.vstack([scores, -scores])
