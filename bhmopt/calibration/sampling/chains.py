"""Many short Markov chains, for a posterior that importance sampling around its modes cannot reach.

They jump to draws of a guide, which is a mixture of Laplace's approximations around places where they have
been. With few parameters that is enough, at one evaluation a jump. Otherwise they also take steps that bend
with a thin ridge.

Each chain keeps one set of hyperparameters. It has a twin in that set, and their difference shows how well
they mix.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax
from tqdm.auto import tqdm

from bhmopt.calibration.posterior.conditional import Conditional
from bhmopt.calibration.sampling.hamiltonian import accepted
from bhmopt.calibration.sampling.laplace import MOST_CORRECTION, ModeProposal
from bhmopt.calibration.sampling.mixing import between_twins
from bhmopt.calibration.sampling.mixture import Mixture
from bhmopt.calibration.sampling.tangent import Tangent
from bhmopt.calibration.sampling.weights import ParameterDraws, choose_rows, resample
from bhmopt.inference.diagnostics import Diagnostics
from bhmopt.numerics.ascent import Derivatives, ascend
from bhmopt.numerics.compression import stratified
from bhmopt.numerics.matrices import covariance_factors

_CHAINS = 128  # a pair for each of the most sets that the fixed rule gives
#: With few parameters, jumps alone come first. Each round has a length, and says whether it takes steps.
_JUMPING_ROUNDS = ((12, False), (20, False))
_STEPPING_ROUNDS = tuple((length, True) for length in (20, 40, 80, 160, 320))
_SOON = 40  # a guide under which chains mix within this length is close enough to measure each set's mass
_JUMPS = 4  # in each transition
_FEW_PARAMETERS = 8  # with more, the guide is too rough to sample or to weigh the sets by itself
_ANCHORS, _GUIDE_ENTRIES = 128, 500_000  # the most places in a guide, and the most entries of its factors
_ACCEPTANCE = 0.55  # of steps
_PERSISTENCE = 0.8  # the share of its momentum that a chain keeps from step to step
_NEWTON_STEPS = 6  # a step that needs more has gone too far to be accepted


def chain_draws(laplace: ModeProposal, draws: int, rng: np.random.Generator) -> ParameterDraws:
    """Draws that pass the checks on R̂ and effective size."""
    sets = np.tile(stratified(np.bincount(laplace.modes.sets) > 0, _CHAINS // 2), 2)
    chains = _Chains.dispersed(laplace, sets, rng)
    few = chains.z.shape[1] <= _FEW_PARAMETERS
    run = _Run(chains.z[:, None], np.zeros(0))
    for length, stepping in _JUMPING_ROUNDS * few + _STEPPING_ROUNDS:
        for _ in range(length // 4):
            run = chains.run(chains.guide(run.z), 2, stepping)
        # Only draws under a fixed guide are kept, so its learning biases nothing.
        guide = chains.guide(run.z)
        run = chains.run(guide, length, stepping)
        is_quick = few and length <= _SOON
        shares = _shares(laplace, sets, run if is_quick else None)
        mixed = between_twins(run.z, shares)
        if mixed.passed:
            break
    else:
        raise mixed.failure()
    # Where it is cheap, the chains go on until half the draws are effective, as in importance sampling.
    wanting = draws / 2 / mixed.effective - 1
    if wanting > 0 and is_quick and not chains.posterior.glass_box.needs_solve:
        more = chains.run(guide, math.ceil(wanting * length), stepping)
        run = _Run(np.hstack([run.z, more.z]), np.hstack([run.log_weights, more.log_weights]))
        shares = _shares(laplace, sets, run)
    total = run.z.shape[1]
    kept, distinct = resample(np.log(shares).repeat(total), draws, rng)
    checks = Diagnostics("chains", min(mixed.effective * total / length, distinct), r_hat=mixed.r_hat)
    return ParameterDraws(np.concatenate(run.z)[kept], sets[kept // total], checks)


class _Run(NamedTuple):
    #: (chains, length, coordinates)
    z: np.ndarray
    #: (chains, length, 1 + jumps): the posterior over the guide, where a chain stood and then at its offers.
    log_weights: np.ndarray


def _shares(laplace: ModeProposal, sets: np.ndarray, run: _Run | None) -> np.ndarray:
    """Each chain's share of the draws: Laplace's for its set, as corrected by a `run`."""
    labels, own, counts = np.unique(sets, return_inverse=True, return_counts=True)
    masses = laplace.log_shares(laplace.log_masses, laplace.modes.sets)[labels]
    if run is not None and laplace.modes.posterior.draws_weigh:
        errors = [_log_mass(run.log_weights[sets == label]) for label in labels] - masses
        masses += np.clip(errors - np.median(errors), -MOST_CORRECTION, MOST_CORRECTION)
    return (softmax(masses) / counts)[own]


def _log_mass(log_weights: np.ndarray) -> float:
    """Of the posterior, over the guide's, by bridge sampling (Meng and Wong, 1996)."""
    held = log_weights[..., 0]
    offered = log_weights[..., 1:]
    # At the right mass, as many offers look like draws of the posterior as draws look like offers.
    log_mass = np.median(held)
    for _ in range(10):
        log_mass += np.log((1 + expit(offered - log_mass).sum()) / (1 + expit(log_mass - held).sum()))
    return float(log_mass - math.log(_JUMPS))


@dataclass
class _Chains:
    """Every array has a row for each chain."""

    posterior: Conditional
    rng: np.random.Generator
    sets: np.ndarray
    z: np.ndarray
    #: The log density there.
    value: np.ndarray
    momentum: np.ndarray
    #: Whether to look all over the prior for peaks that the search missed.
    roams: bool
    #: The typical standard deviation of a step. It follows all chains, and so hardly depends on any one.
    stride: float = 0.5

    @classmethod
    def dispersed(cls, laplace: ModeProposal, sets: np.ndarray, rng: np.random.Generator) -> "_Chains":
        """At the modes under priors that are shifted at random, which spreads them along any ridge."""
        modes = laplace.modes
        chosen = choose_rows(np.where(modes.sets[:, None] == sets, laplace.log_masses[:, None], -np.inf), rng)
        tilts, momentum = rng.standard_normal((2, *modes.points[chosen].shape))

        def tilted(z: np.ndarray, rows: np.ndarray) -> Derivatives:
            value, gradient, curvature = modes.posterior.derivatives_in(z, sets[rows])
            return Derivatives(value + np.sum(tilts[rows] * z, axis=1), gradient + tilts[rows], curvature)

        starts = modes.points[chosen]
        # Far from the posterior, equations can take a hundred times as long to solve.
        is_cheap = not modes.posterior.glass_box.needs_solve
        if is_cheap and starts.shape[1] <= _FEW_PARAMETERS and modes.posterior.draws_weigh:
            # A set may have a peak of its own, so one twin starts from the prior. With a discrepancy, such
            # a peak is one where it replaces the physics.
            starts[_CHAINS // 2 :] = tilts[_CHAINS // 2 :]
        z, (value, _, _) = ascend(tilted, starts, tolerance=0.1, steps=30)
        roams = is_cheap and laplace.mode_count > 2
        return cls(modes.posterior, rng, sets, z, value - np.sum(tilts * z, axis=1), momentum, roams)

    @np.errstate(all="ignore")
    def guide(self, visited: np.ndarray) -> Mixture:
        """In each set, Laplace's approximations to the posterior given noisy readings of `visited` places.

        Such posteriors average to the posterior itself, however precise the readings are. Precise ones give
        short components, which follow a bend, and vague ones give long ones, which reach further.
        """
        labels = np.unique(self.sets)
        size = self.z.shape[1]
        count = min(_ANCHORS, 2 + _GUIDE_ENTRIES // (len(labels) * size**2))
        anchors = self.rng.choice(np.concatenate(visited), count, replace=False)
        columns = self.posterior.columns_at(anchors)
        parts = [self.posterior.derivatives_in(anchors, np.full(count, label), columns) for label in labels]
        _, gradient, curvature = map(np.concatenate, zip(*parts, strict=True))
        precisions = 10 ** self.rng.uniform(0, 3, (len(gradient), 1))
        factors = covariance_factors(curvature + precisions[..., None] * np.eye(size))
        pull = gradient + np.sqrt(precisions) * self.rng.standard_normal(gradient.shape)
        means = np.tile(anchors, (len(labels), 1)) + (factors @ (factors.mT @ pull[..., None]))[..., 0]
        if self.roams:
            means[::16] = 0
            factors[::16] = np.eye(size)
        return Mixture(np.ones(len(means)), means, factors, labels.repeat(count))

    @np.errstate(all="ignore")
    def run(self, guide: Mixture, length: int, stepping: bool) -> _Run:
        run = _Run(np.empty((_CHAINS, length, self.z.shape[1])), np.empty((_CHAINS, length, 1 + _JUMPS)))
        for position in tqdm(range(length), "Sampling", disable=None, leave=False, delay=2):
            run.log_weights[:, position] = self._jump(guide)
            if stepping:
                self._step()
            run.z[:, position] = self.z
        return run

    def _jump(self, guide: Mixture) -> np.ndarray:
        """Offer each chain a few draws of the guide in turn. Returns the log weights of `_Run`."""
        sets = np.tile(self.sets, _JUMPS)
        components = self.rng.integers(
            np.searchsorted(guide.sets, sets), np.searchsorted(guide.sets, sets + 1)
        )
        drawn = guide.sample(components, self.rng)
        z = np.vstack([self.z, drawn])
        value = np.r_[self.value, self.posterior.log_density_in(drawn, sets)]
        log_weights = value - guide.log_density(z, np.r_[self.sets, sets])
        held, *offers = np.arange(len(z)).reshape(-1, _CHAINS)
        for offer in offers:
            held = np.where(accepted(log_weights[offer] - log_weights[held], self.rng), offer, held)
        self.z = z[held]
        self.value = value[held]
        return log_weights.reshape(-1, _CHAINS).T

    def _step(self) -> None:
        """A Crank–Nicolson step in the coordinates of each chain's own `Tangent`."""
        chains = np.arange(_CHAINS)
        # Short steps now and then get a chain out of a narrow place. One of 1 forgets where the chain was.
        sd = np.minimum(self.stride * np.exp(self.rng.uniform(-1.5, 1, (_CHAINS, 1))), 1)
        pull = 1 - np.sqrt(1 - sd**2)
        fresh = self.rng.standard_normal(self.z.shape)
        forward = _PERSISTENCE * self.momentum + math.sqrt(1 - _PERSISTENCE**2) * fresh
        here = Tangent.at(self.posterior, self.z, self.sets)
        value, centre = here.value_and_centre()
        z, volume = here.solve(pull * centre + sd * forward, chains, _NEWTON_STEPS)
        there = Tangent.at(self.posterior, np.where(np.isfinite(volume)[:, None], z, self.z), self.sets)
        new_value, new_centre = there.value_and_centre()
        back, jacobian = there.coordinates(here.points, here.columns, chains)
        onward = (pull * new_centre - back) / sd
        log_odds = new_value - value + np.linalg.slogdet(jacobian)[1] - volume
        moved = chains[accepted(log_odds + np.sum(forward**2 - onward**2, axis=1) / 2, self.rng)]
        # A step is reversible only if Newton's method finds the way back.
        returned, volume = there.solve(back[moved], moved, _NEWTON_STEPS)
        miss = here.roots[moved] @ (returned - self.z[moved])[..., None]
        moved = moved[np.isfinite(volume) & (np.abs(miss).max(axis=(1, 2)) < 0.1)]
        self.z[moved] = z[moved]
        self.value[moved] = new_value[moved]
        self.momentum = -forward
        self.momentum[moved] = onward[moved]
        self.stride = min(self.stride * math.exp(len(moved) / _CHAINS - _ACCEPTANCE), 2)
