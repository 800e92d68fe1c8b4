"""PyMC's NUTS on the parameters' posterior. Imported only when needed.

PyMC sees the posterior as one operation that returns a value and a gradient, so nothing is compiled.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax
from tqdm.auto import tqdm

from bhmopt.calibration.posterior.conditional import Conditional
from bhmopt.calibration.sampling.mixing import (
    Mixing,
    effective_draws,
    effective_in_tails,
    mixing,
    normal_scores,
)
from bhmopt.calibration.sampling.mixture import Mixture
from bhmopt.calibration.sampling.weights import ParameterDraws, choose_rows
from bhmopt.errors import LimitError
from bhmopt.inference.diagnostics import Diagnostics
from bhmopt.inference.pymc_library import INTERPRETED, pm, pt, pytensor

CHAINS = 4
#: Target acceptance rate, tuning steps and thinning. Each is tried if the one before fails its checks.
_ATTEMPTS = ((0.85, 200, 1), (0.95, 300, 2), (0.98, 500, 4))
# Fewer divergences than this move no quantile that is reported.
_DIVERGENT_SHARE_LIMIT = 0.01


@dataclass(frozen=True)
class Folded:
    """The posterior p with its modes laid on top of each other, since NUTS cannot move between them.

    With q the modes' mixture, zₖ = meanₖ + factorₖ u and t the components' standard density, u has the
    density t(u) Σₖ weightₖ p(zₖ) / q(zₖ). Choosing k in proportion to its term gives an exact draw zₖ from p,
    and its set. This is the Warp-U transformation of Wang, Jones and Meng (2022).
    """

    posterior: Conditional
    modes: Mixture

    def unfold(self, u: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        modes, terms = self.modes, []
        for weight, mean, factor, label in zip(
            modes.weights, modes.means, modes.factors, modes.sets, strict=True
        ):
            z, sets = mean + u @ factor.T, np.full(len(u), label)
            terms.append(np.log(weight) + self.posterior.log_density_in(z, sets) - modes.log_density(z, sets))
        chosen = choose_rows(np.array(terms), rng)
        return modes.at(u, chosen), modes.sets[chosen]

    def log_density_and_gradient(self, u: np.ndarray) -> tuple[float, np.ndarray]:
        modes = self.modes
        z = modes.means + modes.factors @ u
        value, gradient = self.posterior.gradient_in(z, modes.sets, self.posterior.columns_at(z))
        if len(z) == 1 or value.max() == -np.inf:
            return value[0], gradient[0] @ modes.factors[0]
        # Each point as each component sees it.
        seen = (z - modes.means[:, None]) @ modes.inverses.mT
        heights = np.where(
            modes.sets[:, None] == modes.sets, modes.log_peaks[:, None] + modes.log_standard(seen), -np.inf
        )
        slope_q = np.einsum(
            "kn,kni->ni", softmax(heights, axis=0), self._standard_slope(seen) @ modes.inverses
        )
        terms = np.log(modes.weights) + value - logsumexp(heights, axis=0)
        slope = np.einsum("k,ki,kij->j", softmax(terms), gradient - slope_q, modes.factors)
        return float(logsumexp(terms) + modes.log_standard(u)), slope + self._standard_slope(u)

    def _standard_slope(self, u: np.ndarray) -> np.ndarray:
        freedom = self.modes.freedom
        return -u * (freedom + u.shape[-1]) / (freedom + np.sum(u**2, axis=-1, keepdims=True))


class _Density(pytensor.graph.Op):
    itypes, otypes = [pt.dvector], [pt.dscalar, pt.dvector]

    def __init__(self, folded: Folded) -> None:
        self.folded = folded
        #: Whether any point since this was last cleared lay outside the prior, or had no glass-box value.
        self.met_wall = False

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        value, gradient = self.folded.log_density_and_gradient(inputs[0])
        self.met_wall |= value == -np.inf
        outputs[0][0], outputs[1][0] = np.asarray(value), gradient

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        return [cotangents[0] * outputs[1]]

    # Its name before PyTensor 3.
    L_op = pullback


def nuts_draws(
    posterior: Conditional, modes: Mixture, draws: int, rng: np.random.Generator
) -> ParameterDraws:
    """Draws, chain after chain, that pass the checks on R̂, bulk and tail effective size, and divergences."""
    folded, length = Folded(posterior, modes), max(500, math.ceil(draws / CHAINS))
    for acceptance, tuning, thinning in _ATTEMPTS:
        try:
            u, divergences = _run_chains(folded, acceptance, tuning, length * thinning, rng)
        except LimitError as error:
            # PyTensor appends a page about its graph to any error.
            raise LimitError(str(error).splitlines()[0]) from None
        z, sets = folded.unfold(u[:, ::thinning].reshape(CHAINS * length, -1), rng)
        by_chain = z.reshape(CHAINS, length, -1)
        effective = effective_draws(normal_scores(by_chain))
        mixed = Mixing(min(effective, effective_in_tails(by_chain)), mixing(by_chain).r_hat)
        smooth = divergences <= _DIVERGENT_SHARE_LIMIT * len(z) * thinning
        if smooth and mixed.passed and mixed.effective >= len(z) / 10:
            chains = 1 if draws % CHAINS else CHAINS
            checks = Diagnostics(
                "nuts", min(effective, draws), chains=chains, r_hat=mixed.r_hat, divergences=divergences
            )
            kept = np.arange(draws) * len(z) // draws
            return ParameterDraws(z[kept], sets[kept], checks)
    raise mixed.failure(f", with {divergences} divergences")


def _run_chains(
    folded: Folded, acceptance: float, tuning: int, length: int, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    density, size, divergences = _Density(folded), folded.modes.dimension, 0
    starts = [
        u if np.isfinite(folded.log_density_and_gradient(u)[0]) else 0 * u
        for u in rng.standard_normal((CHAINS, size))
    ]

    def record(trace: Any, draw: Any) -> None:
        nonlocal divergences
        # A wall also ends a trajectory, but biases nothing.
        divergences += bool(not draw.tuning and draw.stats[0]["diverging"] and not density.met_wall)
        density.met_wall = False
        bar.update()

    bar = tqdm(desc="NUTS", total=CHAINS * (tuning + length), disable=None, leave=False)
    with bar, pytensor.config.change_flags(**INTERPRETED), pm.Model(model=None), np.errstate(all="ignore"):
        pm.Potential("posterior", density(pm.Flat("u", shape=size))[0])
        trace = pm.sample(
            length,
            tune=tuning,
            chains=CHAINS,
            cores=1,
            blas_cores=None,
            step=pm.NUTS(target_accept=acceptance, max_treedepth=8),
            initvals=[{"u": start} for start in starts],
            random_seed=int(rng.integers(2**31)),
            callback=record,
            progressbar=False,
            quiet=True,
            compute_convergence_checks=False,
        )
    u = trace["posterior"]["u"].values
    if u.shape[:2] != (CHAINS, length):
        # PyMC answers an interrupt by returning what it has.
        raise KeyboardInterrupt
    return u, divergences
