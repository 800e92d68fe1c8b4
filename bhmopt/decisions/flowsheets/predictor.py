"""Several units as one mixture of Gaussians.

Units of one predictor share its member, and their responses are correlated as it says. An output that only
enters linear results stays Gaussian. Any other is drawn: each member of the mixture has a standard score for
it, and whatever comes later is conditioned on that.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import combinations, product
from typing import Any

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from bhmopt.decisions.flowsheets.members import at_own_points
from bhmopt.decisions.flowsheets.totals import added_up
from bhmopt.decisions.integration.normals import VARIANCE_FLOOR, Normals
from bhmopt.decisions.integration.unknowns import Numbers, Variables
from bhmopt.decisions.source import current_values
from bhmopt.expressions import NUMBERS, Algebra, Formula
from bhmopt.expressions.algebra import is_zero, plus, times
from bhmopt.predictors.base import Cost, Predictor
from bhmopt.predictors.gaussians import Gaussians
from bhmopt.predictors.signature import Signature

#: Sobol points at this size give a 5% risk to about 1% of itself.
MEMBERS = 2**15
#: Keeps a unit that repeats another's inputs from having a variance of exactly zero, given that one.
_SHRINKAGE = 1e-7

#: A unit's position, and that of one of its outputs.
Stream = tuple[int, int]


@dataclass(frozen=True)
class Link:
    """A formula whose argument "i" is `streams[i]`, and whose leaves are these columns of the inputs."""

    formula: Formula
    streams: tuple[Stream, ...]
    columns: tuple[int, ...]

    def at(self, values: dict[Stream, Any], x: np.ndarray, xp: Algebra) -> Any:
        arguments = {str(i): values[stream] for i, stream in enumerate(self.streams)}
        return self.formula.evaluate(arguments, xp, [x[None, :, column] for column in self.columns])[""]

    def slopes(self, values: dict[Stream, Any], x: np.ndarray, xp: Algebra) -> dict[Stream, Any]:
        """In each of its streams that `values` lacks, and that it must be linear in."""
        origin = dict.fromkeys(self.streams, 0.0) | values
        offset = self.at(origin, x, xp)
        free = (stream for stream in self.streams if stream not in values)
        return {s: xp.named("slope", self.at(origin | {s: 1.0}, x, xp) - offset) for s in free}


@dataclass(frozen=True)
class Unit:
    predictor: Predictor
    #: Units with the same number have the same posterior.
    family: int
    noise: bool
    inputs: tuple[Link, ...]
    is_drawn: bool

    def fed(self, values: dict[Stream, Any], x: np.ndarray, xp: Algebra) -> np.ndarray:
        """Its inputs at these values of the streams, as (members or 1, points, inputs)."""
        columns = [link.at(values, x, xp) for link in self.inputs]
        return xp.named("unit_input", _stacked(columns, (1, len(x)), xp))

    @cached_property
    def ranks(self) -> np.ndarray:
        """Members of equal variance share hyperparameters, and so most of the work of evaluating them."""
        bounds = self.predictor.signature.data_bounds
        x = np.array([[np.mean(bounds.get(name, 1.0)) for name in self.predictor.inputs]])
        variance = self.predictor.gaussians(x).model_covariance[:, 0, 0, 0]
        return np.broadcast_to(np.nan_to_num(variance), len(self.predictor.weights))


@dataclass(frozen=True, repr=False, eq=False)
class Flowsheet(Predictor):
    """`results` are the outputs. `units` are in the order of flow, with the drawn ones first.

    In a recycle, a unit's inputs hold streams of itself or of later units.
    """

    signature: Signature
    units: tuple[Unit, ...]
    results: tuple[Link, ...]

    @cached_property
    def _design(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Weights; each family's member, (members, families); and scores, (members, drawn outputs)."""
        families = {unit.family: unit.predictor.weights for unit in self.units}
        weights = [families[family] for family in sorted(families)]
        drawn = sum(len(unit.predictor.outputs) for unit in self.units if unit.is_drawn)
        sizes = [len(own) for own in weights]
        if not drawn and np.prod(sizes, dtype=float) <= max(MEMBERS, *sizes):
            members = np.array(list(product(*map(range, sizes))))
            joint = np.prod([own[members[:, i]] for i, own in enumerate(weights)], axis=0)
            return joint, members, np.zeros((len(members), 0))

        cube = qmc.Sobol(len(weights) + drawn, rng=0).random(MEMBERS)
        cube = cube[np.argsort(cube[:, 0])]
        picks = [np.searchsorted(np.cumsum(own)[:-1], cube[:, i]) for i, own in enumerate(weights)]
        scores = ndtri(cube[:, len(weights) :].clip(1e-9))
        return np.full(MEMBERS, 1 / MEMBERS), np.column_stack(picks), scores

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_design"}

    @property
    def weights(self) -> np.ndarray:
        return self._design[0]

    @property
    def members_are_draws(self) -> bool:
        return any(unit.is_drawn or unit.predictor.members_are_draws for unit in self.units)

    @property
    def needs_solve(self) -> bool:
        return any(unit.predictor.needs_solve for unit in self.units)

    @property
    def cost(self) -> Cost:
        has_dear_unit = any(unit.is_drawn or unit.predictor.cost is Cost.HIGH for unit in self.units)
        return Cost.HIGH if has_dear_unit or len(self.units) > 3 else Cost.LOW

    def by_draw(self, errors: np.ndarray) -> np.ndarray:
        family = next((unit.family for unit in self.units if unit.predictor.members_are_draws), None)
        return errors if family is None else np.bincount(self._design[1][:, family], errors)

    def last_inputs(self, x: np.ndarray) -> dict[str, float]:
        """The median of each input of the unit that gives the first result, at the one point `x`."""
        rows, ((last, _),) = self.some_members(64), self.results[0].streams
        with np.errstate(all="ignore"):
            inputs = self._pass(x[None], rows, Numbers(), NUMBERS).inputs[last]
        return dict(zip(self.units[last].predictor.inputs, np.median(inputs[:, 0], axis=0), strict=True))

    def gaussians(self, x: np.ndarray, members: np.ndarray | None = None, xp: Algebra = NUMBERS) -> Gaussians:
        rows = np.arange(len(self.weights)) if members is None else members
        unknowns: Any = Variables(xp) if xp.symbolic else Numbers()
        with np.errstate(all="ignore"):
            if not any(unit.is_drawn for unit in self.units):
                return self._linear(x, rows, xp)
            gaussians = self._pass(x, rows, unknowns, xp).results(self.results)
        if xp.symbolic and unknowns.variables:
            xp.initializers.append(partial(_initialize, self, x.tolist(), rows, unknowns))
        return gaussians

    def _linear(self, x: np.ndarray, rows: np.ndarray, xp: Algebra) -> Gaussians:
        """Where no unit feeds another, and every result is linear in the streams."""
        count = len(self.results)
        slopes: dict[Stream, np.ndarray] = defaultdict(lambda: np.zeros((len(x), count), dtype=x.dtype))
        for r, link in enumerate(self.results):
            for stream, slope in link.slopes({}, x, xp).items():
                slopes[stream][:, r] = slope
        offsets = [link.at(dict.fromkeys(link.streams, 0.0), x, xp) for link in self.results]
        mean, covariances = _stacked(offsets, (1, len(x)), xp), []
        for family, members in enumerate(self._design[1][rows].T):
            own = {i: unit for i, unit in enumerate(self.units) if unit.family == family}
            predictor = next(iter(own.values())).predictor
            inputs = np.stack([unit.fed({}, x, xp)[0] for unit in own.values()], axis=1)
            weights = [np.stack([slopes[i, j] for j in range(len(predictor.outputs))], axis=1) for i in own]
            noisy = np.array([float(unit.noise) for unit in own.values()])
            used, position = np.unique(members, return_inverse=True)
            found = added_up(predictor, used, inputs, np.stack(weights, axis=1), noisy, xp)
            mean = mean + found[0][position]
            covariances.append(found[1][position])
        return Gaussians(mean, plus(*covariances), np.zeros((1, 1, count, count)))

    def _pass(self, x: np.ndarray, rows: np.ndarray, unknowns: Any, xp: Algebra) -> "_Pass":
        state = _Pass(self.units, x, self._design[1][rows], self._design[2][rows], xp)
        for stage in _stages(self.units):
            later = (link for unit in self.units[stage.stop :] for link in unit.inputs)
            leaving = [source for link in (*self.results, *later) for source, _ in link.streams]
            state.draw(stage, max((i for i in leaving if i in stage), default=stage[-1]), unknowns)
        state.add([position for position, unit in enumerate(self.units) if not unit.is_drawn])
        return state


def _stages(units: Sequence[Unit]) -> list[range]:
    """The positions of the drawn units: one at a time, but together where recycles tie them."""
    stages: list[range] = []
    for position, unit in enumerate(units):
        if unit.is_drawn:
            own = stages.pop() if stages and position in stages[-1] else range(position, position + 1)
            ends = [source + 1 for link in unit.inputs for source, _ in link.streams]
            stages.append(range(own.start, max([own.stop, *ends])))
    return stages


def _stacked(columns: list[Any], shape: tuple[int, int], xp: Algebra) -> np.ndarray:
    """Along a last axis, after those of at least this `shape`."""
    arrays = np.broadcast_arrays(np.zeros(shape), *columns)
    return np.stack(arrays, axis=-1, dtype=object if xp.symbolic else float)[..., 1:]


def _initialize(flowsheet: Flowsheet, x: list[list[Any]], rows: np.ndarray, variables: Variables) -> None:
    numbers, points = Numbers(), np.array([current_values(row) for row in x])
    if np.isfinite(points).all():
        with np.errstate(all="ignore"):
            flowsheet._pass(points, rows, numbers, NUMBERS)
        variables.assign(numbers.values)


@dataclass
class _Pass:
    """One evaluation. Arrays are (members, points), with length 1 on an axis that is shared."""

    units: Sequence[Unit]
    x: np.ndarray
    members: np.ndarray
    scores: np.ndarray
    xp: Algebra
    #: In physical units, for the drawn streams.
    values: dict[Stream, Any] = field(default_factory=dict)
    inputs: dict[int, np.ndarray] = field(default_factory=dict)
    #: Each unit's Gaussians without noise, and with the noise alone.
    responses: dict[int, tuple[Normals, Normals]] = field(default_factory=dict)
    #: Between two units' responses, as (members, points, outputs).
    correlations: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)
    #: The drawn streams in order, and the rows of the Cholesky factor of all streams along those.
    drawn: list[Stream] = field(default_factory=list)
    factor: dict[Stream, list[Any]] = field(default_factory=dict)

    def add(self, positions: list[int]) -> None:
        """Evaluate these units at the present values of the streams that feed them."""
        for position in positions:
            self._respond(position)
        for family in {self.units[position].family for position in positions}:
            self._correlate([i for i in self.responses if self.units[i].family == family], positions)
        for stream in (stream for position in positions for stream in self._streams(position)):
            self.factor[stream] = []
            for other in self.drawn:
                self._extend(stream, other)

    def draw(self, stage: range, last: int, unknowns: Any) -> None:
        """Give these units' streams their values, with any loop among them torn after the unit `last`.

        Where units share a discrepancy, the torn stream's distribution is exact, and the others' nearly so.
        """
        streams = [stream for position in stage for stream in self._streams(position)]
        order = [*range(last + 1, stage.stop), *range(stage.start, last + 1)]
        loop = self._torn(order)
        shape = (len(self.members), len(self.x), len(loop))

        def once_round(positions: Sequence[int], guesses: dict[Stream, Any]) -> Any:
            self.values |= guesses
            self.drawn = [stream for stream in self.drawn if stream not in streams]
            self.responses = {i: own for i, own in self.responses.items() if i not in stage}
            for position in positions:
                self._draw_unit(position)
            return loop and np.stack([np.broadcast_to(self.values[s], shape[:2]) for s in loop], axis=-1)

        def returned(guess: np.ndarray) -> np.ndarray:
            return once_round(order, dict(zip(loop, np.moveaxis(guess, 2, 0), strict=True)))

        from_empty = partial(once_round, stage, dict.fromkeys(self._torn(stage), np.zeros(shape[:2])))
        if loop:
            unknowns.fixed_point("recycle", returned, from_empty, shape)
        else:
            from_empty()
        for stream in streams:
            # As variables, they keep each later unit's expressions short.
            self.values[stream] = unknowns.define("stream", np.broadcast_to(self.values[stream], shape[:2]))

    def results(self, links: Sequence[Link]) -> Gaussians:
        """Each link is linear in the streams that are not drawn."""
        xp, count = self.xp, len(links)
        slopes = [link.slopes(self.values, self.x, xp) for link in links]
        values = self.values | {stream: self._mean(stream) for stream in set().union(*slopes)}
        mean = _stacked([link.at(values, self.x, xp) for link in links], (len(self.members), len(self.x)), xp)
        entries = []
        for row, column in product(slopes, repeat=2):
            pairs = product(row.items(), column.items())
            entries.append(plus(*(times(times(a, b), self._covariance(s, t)) for (s, a), (t, b) in pairs)))
        covariance = _stacked(entries, (1, 1), xp)
        covariance = covariance.reshape(*covariance.shape[:2], count, count)
        return Gaussians(mean, covariance, np.zeros((1, 1, count, count)))

    def _torn(self, order: Sequence[int]) -> list[Stream]:
        """The streams that units in this order need before they are known."""
        needs = ((k, s) for k, i in enumerate(order) for link in self.units[i].inputs for s in link.streams)
        return sorted({stream for k, stream in needs if stream[0] in order[k:]})

    def _draw_unit(self, position: int) -> None:
        self.add([position])
        for i, stream in enumerate(streams := self._streams(position)):
            self.factor[stream].append(self._own_std(stream))
            self.drawn.append(stream)
            for later in streams[i + 1 :]:
                self._extend(later, stream)
            value = self._mean(stream)
            self.values[stream] = self.xp.exp(value) if self._is_log(stream) else value

    def _streams(self, position: int) -> list[Stream]:
        return [(position, i) for i in range(len(self.units[position].predictor.outputs))]

    def _is_log(self, stream: Stream) -> bool:
        return self.responses[stream[0]][0].logarithmic[stream[1]]

    def _respond(self, position: int) -> None:
        unit, xp = self.units[position], self.xp
        predictor = unit.predictor
        self.inputs[position] = x = unit.fed(self.values, self.x, xp)

        def evaluate(points: np.ndarray, members: np.ndarray) -> list[np.ndarray]:
            found = predictor.gaussians(points, members, xp)
            noise = found.noise_covariance
            return [
                found.mean,
                found.model_covariance,
                noise if unit.noise else np.zeros(noise[:1, :1].shape),
            ]

        mean, model, noise = self._each(evaluate, x, unit)
        normals = Normals(predictor.outputs, predictor.signature.logarithmic, np.ones(1), mean, model, xp)
        self.responses[position] = normals, replace(normals, covariance=noise)

    def _correlate(self, family: list[int], new: list[int]) -> None:
        unit, xp = self.units[family[0]], self.xp
        variances = (self.responses[i][0].entry(j, j) for i in family for _, j in self._streams(i))
        if len(family) == 1 or all(map(is_zero, variances)):
            return
        x = np.stack(np.broadcast_arrays(*(self.inputs[i] for i in family)), axis=2)
        between = unit.predictor.response_covariance
        (found,) = self._each(lambda points, members: [between(points, members, xp)], x, unit)
        stds = xp.named("response_std", xp.sqrt(xp.abs(np.diagonal(found, 0, 3, 4)) + VARIANCE_FLOOR))
        for (a, first), (b, second) in combinations(enumerate(family), 2):
            if first in new or second in new:
                value = xp.named(
                    "correlation", (1 - _SHRINKAGE) * found[..., a, b] / (stds[..., a] * stds[..., b])
                )
                self.correlations[first, second] = self.correlations[second, first] = value

    def _each(self, evaluate: Any, x: np.ndarray, unit: Unit) -> list[np.ndarray]:
        is_dear = len(x) == 1 or self.xp.symbolic or unit.predictor.cost is Cost.HIGH
        return at_own_points(evaluate, x, self.members[:, unit.family], None if is_dear else unit.ranks)

    def _prior(self, first: Stream, second: Stream) -> Any:
        """Their covariance under one member, before any stream is drawn."""
        (a, i), (b, j) = first, second
        normals, noise = self.responses[a]
        if a == b:
            return plus(normals.entry(i, j), noise.entry(i, j))
        if (a, b) not in self.correlations:
            return 0.0
        pairs = zip(normals.cholesky[i], self.responses[b][0].cholesky[j], strict=False)
        return plus(*(times(times(p, q), self.correlations[a, b][..., k]) for k, (p, q) in enumerate(pairs)))

    def _covariance(self, first: Stream, second: Stream) -> Any:
        """The same, given the streams that are drawn."""
        pairs = zip(self.factor[first], self.factor[second], strict=False)
        return plus(self._prior(first, second), *(times(-1.0, times(a, b)) for a, b in pairs))

    def _own_std(self, stream: Stream) -> Any:
        prior, rest = self._prior(stream, stream), self._covariance(stream, stream)
        if is_zero(prior):
            return 0.0
        if not all(map(is_zero, self.factor[stream])):
            rest = self.xp.maximum(self.xp.named("own_variance", rest), _SHRINKAGE * prior)
        return self.xp.named("own_std", self.xp.sqrt(rest + VARIANCE_FLOOR))

    def _extend(self, stream: Stream, drawn: Stream) -> None:
        std, shared = self.factor[drawn][-1], self._covariance(stream, drawn)
        is_apart = is_zero(std) or is_zero(shared)
        self.factor[stream].append(0.0 if is_apart else self.xp.named("shared_std", shared / std))

    def _mean(self, stream: Stream) -> Any:
        shifts = (times(entry, self.scores[:, [k]]) for k, entry in enumerate(self.factor[stream]))
        return plus(self.responses[stream[0]][0].mean[..., stream[1]], *shifts)
