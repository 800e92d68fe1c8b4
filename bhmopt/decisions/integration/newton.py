"""The quantile of a linear function of the outputs, by Newton's method from the Gaussian approximation.

Where the members overlap, one to three steps are exact enough. The block then holds those steps as a plain
expression, which needs no variables or equations of its own.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from bhmopt.decisions.integration.closed_form import is_log_output, normal_density
from bhmopt.decisions.integration.integrals import Function, Integrals
from bhmopt.decisions.integration.joint import as_extreme
from bhmopt.decisions.integration.normals import VARIANCE_FLOOR, Normals
from bhmopt.decisions.integration.piecewise import Affine, NoClosedForm
from bhmopt.expressions.algebra import is_number, plus, times

#: The most steps that a block holds. Each mentions the last in every member, which slows Pyomo's printing.
MOST_STEPS = 3
#: Asks for the quantile itself, in numbers. A search that needs more steps is left to a safeguarded one.
TO_CONVERGENCE = 8
#: In standard deviations. The error after a step is about its square.
_LAST_STEP = 1e-4


class NewtonQuantile(NamedTuple):
    value: np.ndarray
    #: As in `Estimate`.
    influence: Callable[[], np.ndarray]
    largest_scale: Callable[[], Any]
    densities: np.ndarray


def as_linear(function: Function, integrals: Integrals) -> Affine | None:
    """`function` as a linear one of the outputs or of one with a log link, if it is that."""
    if not as_extreme(function, integrals.normals):
        with suppress(NoClosedForm):
            (_, first), *others = integrals.pieces(function).merged()
            if not (others or first.products or first.affine.direction is None):
                is_log_output(first.affine.direction, integrals.normals)
                return first.affine
    return None


def newton_quantile(line: Affine, normals: Normals, level: float, steps: int) -> NewtonQuantile | None:
    """None if it was to converge, and did not."""
    xp, average, risk = normals.xp, normals.average, min(level, 1 - level)
    direction: Any = line.direction
    # The sign makes the smaller tail the lower one, whose logarithm is nearly linear and keeps its digits.
    sign = 1.0 if level <= 0.5 else -1.0
    if is_number(line.scale):
        sign *= float(np.sign(line.scale))
    else:
        sign = xp.where(xp.less(line.scale, 0.0), -sign, sign)
    centres, stds = np.broadcast_to(normals.centre(direction), normals.mean.shape[:2]), normals.std(direction)
    gaps = xp.named("gap", times(sign, centres - centres[0]))
    location = xp.named("location", average(gaps))
    spread = xp.named("spread", xp.sqrt(average(gaps**2 + stds**2) - location**2 + VARIANCE_FLOOR))
    threshold = xp.named("threshold", location + float(ndtri(risk)) * spread)
    for _ in range(steps):
        scores = xp.named("score", (threshold - gaps) / stds)
        tails = xp.normal_cdf(scores)
        tail = xp.named("tail", average(tails) + 1e-30)
        densities = normal_density(scores, xp) / stds
        density = average(densities) + 1e-30 / spread
        step = xp.named("step", xp.log(risk / tail) * tail / (density * spread))
        # In a gap between members, a full step would leave them all behind.
        threshold = xp.named("threshold", threshold + spread * step / xp.sqrt(1 + step**2))
        if steps == TO_CONVERGENCE and not (np.abs(step) > _LAST_STEP).any():
            break
    else:
        if steps == TO_CONVERGENCE:
            return None
    value, is_log = centres[0] + times(sign, threshold), is_log_output(direction, normals)
    value = xp.exp(value) if is_log else value

    def rise() -> np.ndarray:
        """Of the result with the tail's probability."""
        return sign * line.scale * (value if is_log else 1.0) / density

    return NewtonQuantile(
        plus(times(line.scale, value), line.offset),
        lambda: (average(tails) - tails) * rise(),
        # At this scale the tolerance is 1% of the risk.
        lambda: np.where(rise() != 0, 10 * risk * np.abs(rise()), np.inf),
        densities,
    )
