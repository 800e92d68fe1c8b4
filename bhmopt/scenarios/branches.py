"""Where the branches of a scenario tree lie, in standard deviations, and how likely each is."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from bhmopt.checks import whole_number
from bhmopt.errors import LimitError, ModelError
from bhmopt.scenarios.moments import MAX_OFFSET, Weights, matching_probabilities, moment_costs
from bhmopt.storage import stored

MAX_BRANCHES = 1025
_GAUSSIAN_MOMENTS = np.array([[0.0, 1.0, 0.0, 3.0]])


@stored("Branches", "offsets probabilities")
@dataclass(frozen=True, eq=False)
class Branches:
    """`offsets` (branches, outputs) from the mean, in standard deviations, and their `probabilities`.

    The first branch is the mean itself.
    """

    offsets: np.ndarray
    probabilities: np.ndarray

    def at(self, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
        """The branches around `mean` (..., outputs), as (..., branches, outputs)."""
        return np.asarray(mean)[..., None, :] + self.offsets * np.asarray(std)[..., None, :]


def sigma_branches(
    outputs: int, *, count: int = 3, multiplier: float | Sequence[float] = 3.0, weights: Weights = None
) -> Branches:
    """Branches at μ, μ + a¹σ, μ − a¹σ, μ + a²σ, …, with all outputs moving together.

    `count` is odd. `multiplier` lists the aʲ, or is the outermost of evenly spaced ones. The probabilities
    match the first four moments of a Gaussian as closely as `weights` asks (see `match_moments`).
    """
    if whole_number(count, "The number of branches", least=1) % 2 == 0:
        raise ModelError(f"The number of branches must be odd and positive, not {count!r}.")
    _check_size(count)
    pairs = count // 2
    try:
        multipliers = np.asarray(multiplier, dtype=float)
    except (TypeError, ValueError):
        raise ModelError(f"multiplier must be a number or a list of numbers, not {multiplier!r}.") from None
    if not np.all((multipliers > 0) & (multipliers <= MAX_OFFSET)):
        raise ModelError(f"Multipliers must be positive and at most {MAX_OFFSET:g}, not {multiplier!r}.")
    if multipliers.ndim == 0:
        multipliers = multipliers * np.arange(1, pairs + 1) / max(pairs, 1)
    if multipliers.shape != (pairs,):
        raise ModelError(f"{count} branches take {pairs} multipliers, but {multipliers.size} were given.")

    line = np.r_[0.0, np.column_stack([multipliers, -multipliers]).ravel()][:, None]
    probabilities = matching_probabilities(line, _GAUSSIAN_MOMENTS, moment_costs(weights, 1))[0]
    # The mirror image of an optimum is one too, and so is their average.
    probabilities[1:] = probabilities[1:].reshape(pairs, 2).mean(axis=1).repeat(2)
    return Branches(line.repeat(outputs, axis=1), probabilities)


def corner_branches(
    outputs: int, *, multiplier: float = 3.0, correlation: np.ndarray | None = None, weights: Weights = None
) -> Branches:
    """The mean and the 2ⁿ corners μ ± aσ, which give a margin to a limit on any combination of outputs.

    The centre is as likely as in `sigma_branches`. The corner with signs s shares the rest in proportion to
    1 + Σᵢ<ⱼ ρᵢⱼ sᵢ sⱼ, which gives the branches the `correlation` ρ unless a share would be negative.
    """
    _check_size(2**outputs + 1)
    centre = sigma_branches(1, multiplier=multiplier, weights=weights).probabilities[0]
    rho = np.eye(outputs) if correlation is None else np.asarray(correlation, dtype=float)
    if rho.shape != (outputs, outputs) or not np.all(abs(rho) <= 1 + 1e-9):
        raise ModelError(f"correlation must be a {outputs} by {outputs} matrix with entries from -1 to 1.")
    signs = np.array(list(product((1.0, -1.0), repeat=outputs)))
    relative = (1 + np.einsum("si,ij,sj->s", signs, np.triu(rho, 1), signs)).clip(0)
    probabilities = np.r_[centre, (1 - centre) * relative / relative.sum()]
    return Branches(np.vstack([np.zeros(outputs), multiplier * signs]), probabilities)


def _check_size(count: int) -> None:
    if count > MAX_BRANCHES:
        raise LimitError(
            f"{count:,} branches at a node is over the limit of {MAX_BRANCHES:,}. "
            "Use fewer branches along the diagonal, or fewer outputs."
        )
