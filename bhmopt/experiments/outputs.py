"""A block's outputs as a Gaussian, and how they vary with the responses of the predictors behind it."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from bhmopt.calibration.runs import WithRuns
from bhmopt.decisions.flowsheets.predictor import Flowsheet
from bhmopt.errors import ModelError
from bhmopt.experiments.belief import JointBelief, Marginals
from bhmopt.expressions import NUMBERS
from bhmopt.predictors.base import Predictor

# The step of a finite difference, in standard deviations.
_STEP = 0.1


class Beliefs:
    """One for each predictor. Copies with other units or some inputs given share it."""

    def __init__(self) -> None:
        self.found: dict[Any, JointBelief] = {}

    def of(self, predictor: Predictor) -> JointBelief:
        predictor = predictor.unwrapped()[0]
        key = predictor.identity, predictor.run if isinstance(predictor, WithRuns) else None
        if key not in self.found:
            self.found[key] = JointBelief(predictor)
        return self.found[key]

    def behind(self, block: Any) -> list[JointBelief]:
        predictor = block.source.predictor
        if not isinstance(predictor, Flowsheet):
            return [self.of(predictor)]
        for position, unit in enumerate(predictor.units):
            if any(source >= position for link in unit.inputs for source, _ in link.streams):
                raise ModelError(
                    f"suggest cannot follow the recycle behind '{block.name}'. Give it the predictor, with "
                    "region= set to the inputs that the unit sees."
                )
        return [self.of(unit.predictor) for unit in predictor.units]


@dataclass(frozen=True)
class BlockOutputs:
    """At some designs: the outputs' mean and covariance, with any noise, on the scale of their links."""

    mean: np.ndarray
    covariance: np.ndarray
    #: For each use of the predictor that experiments teach: its responses, and the outputs' slopes in them.
    uses: list[tuple[Marginals, np.ndarray]]

    def __add__(self, other: "BlockOutputs") -> "BlockOutputs":
        mean = np.concatenate([self.mean, other.mean])
        covariance = np.concatenate([self.covariance, other.covariance])
        uses = [(a + b, np.concatenate([s, t])) for (a, s), (b, t) in zip(self.uses, other.uses, strict=True)]
        return BlockOutputs(mean, covariance, uses)

    def __getitem__(self, rows: np.ndarray) -> "BlockOutputs":
        uses = [(responses[rows], slopes[rows]) for responses, slopes in self.uses]
        return BlockOutputs(self.mean[rows], self.covariance[rows], uses)

    def covariance_with(self, belief: JointBelief, runs: Marginals) -> np.ndarray:
        """(designs × outputs, runs, the predictor's outputs)"""
        total = np.zeros((*self.mean.shape, runs.mean.size))
        for responses, slopes in self.uses:
            total += slopes @ belief.between(responses, runs).reshape(len(total), -1, runs.mean.size)
        return total.reshape(-1, *runs.mean.shape)


def block_outputs(block: Any, x: np.ndarray, beliefs: Beliefs, taught: JointBelief) -> BlockOutputs:
    """At the block's inputs `x`, which are (designs, inputs)."""
    predictor = block.source.predictor
    if isinstance(predictor, Flowsheet):
        return _joined(predictor, x, beliefs.behind(block), taught)
    belief = beliefs.of(predictor)
    found = belief.at(_completed(predictor, x))
    slopes = np.broadcast_to(np.eye(found.mean.shape[1]), found.covariance.shape)
    uses = [(found, slopes)] if belief is taught else []
    return BlockOutputs(found.mean, found.covariance + block.source.noise * found.noise, uses)


def set_inputs(block: Any, x: np.ndarray, beliefs: Beliefs, taught: JointBelief) -> list[np.ndarray]:
    """The inputs of each of the block's uses of `taught`, with 0 for those that other units feed."""
    predictor, behind = block.source.predictor, beliefs.behind(block)
    if not isinstance(predictor, Flowsheet):
        return [_completed(predictor, x)] if taught in behind else []
    units = (unit for unit, belief in zip(predictor.units, behind, strict=True) if belief is taught)
    return [
        _stacked([0.0 if link.streams else np.ravel(link.at({}, x, NUMBERS)) for link in unit.inputs], len(x))
        for unit in units
    ]


def _completed(predictor: Predictor, x: np.ndarray) -> np.ndarray:
    whole, fixed = predictor.unwrapped()
    columns = dict(zip(predictor.inputs, x.T, strict=True)) | fixed
    return _stacked([columns[name] for name in whole.inputs], len(x))


def _joined(
    flowsheet: Flowsheet, x: np.ndarray, beliefs: list[JointBelief], taught: JointBelief
) -> BlockOutputs:
    """Linearised about the units' means. Along the first axis of a stream, one error at a time is stepped."""
    ends = np.cumsum([0, *(len(unit.predictor.outputs) for unit in flowsheet.units)])
    own = [np.arange(*pair) for pair in pairwise(ends)]
    streams: dict[tuple[int, int], Any] = {}
    found, steps = [], np.empty((len(x), ends[-1]))
    for position, (unit, belief) in enumerate(zip(flowsheet.units, beliefs, strict=True)):
        inputs = unit.fed(streams, x, NUMBERS)
        found.append(belief.at(inputs[0]))
        means = np.repeat(found[-1].mean[None], 1 + ends[-1], axis=0)
        for i in np.flatnonzero((inputs != inputs[0]).any(axis=(1, 2))):
            means[i] = belief.at(inputs[i]).mean
        variance = np.diagonal(found[-1].covariance + found[-1].noise, axis1=1, axis2=2)
        steps[:, own[position]] = _STEP * np.sqrt(variance) + 1e-9 * np.abs(means[0]) + 1e-150
        for j, is_log in enumerate(unit.predictor.signature.logarithmic):
            means[1 + own[position][j], :, j] += steps[:, own[position][j]]
            streams[position, j] = np.exp(means[..., j]) if is_log else means[..., j]
    results = np.stack([link.at(streams, x, NUMBERS) for link in flowsheet.results], axis=-1)
    results = np.where(flowsheet.signature.logarithmic, np.log(np.abs(results) + 1e-300), results)
    slopes = np.nan_to_num((results[1:] - results[0]).transpose(1, 2, 0) / steps[:, None])
    covariance = np.zeros((len(x), results.shape[2], results.shape[2]))
    for belief in dict.fromkeys(beliefs):
        units = [i for i, each in enumerate(beliefs) if each is belief]
        part = slopes[..., np.concatenate([own[i] for i in units])]
        covariance += part @ belief.among([found[i] for i in units]) @ part.mT
    for unit, responses, places in zip(flowsheet.units, found, own, strict=True):
        covariance += unit.noise * slopes[..., places] @ responses.noise @ slopes[..., places].mT
    uses = [(found[i], slopes[..., own[i]]) for i, each in enumerate(beliefs) if each is taught]
    return BlockOutputs(results[0], covariance, uses)


def _stacked(columns: list[Any], count: int) -> np.ndarray:
    return np.column_stack([np.broadcast_to(column, count) for column in columns])
