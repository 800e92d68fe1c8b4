"""PyMC's distributions as priors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bhmopt.errors import ModelError
from bhmopt.inference.pymc_library import INTERPRETED, pm, pt, pytensor

# Enough draws to show a point mass of one in a thousand by more ties than rounding could cause.
_DRAWS, _TIES = 20_000, 5


def describe_distribution(
    name: str, variable: Any
) -> tuple[float, float, Callable[[np.ndarray], np.ndarray], np.ndarray]:
    """The support, the log density and draws of a scalar PyMC distribution."""
    with pytensor.config.change_flags(**INTERPRETED), np.errstate(all="ignore"):
        log_pdf, draws = _log_pdf(name, variable), pm.draw(variable, _DRAWS, random_seed=0)
        values, counts = np.unique(draws, return_counts=True)
        tied = values[counts >= _TIES]
        # Draws also tie where they underflow beside a pole, but no probability is as large as that density.
        if len(atoms := tied[np.isfinite(at_ties := log_pdf(tied)) & (at_ties <= 0)]):
            raise ModelError(
                f"The prior of {name!r} puts {np.mean(draws == atoms[0]):.1%} of its probability on exactly "
                f"{atoms[0]:g}, as censored and hurdle distributions do, but a prior must be continuous. "
                "Use pm.Truncated.dist, or calibrate once more with that value written into the glass box."
            )
        model = pm.Model(model=None)
        twin = model.register_rv(variable.owner.clone().outputs[variable.index], "twin")
        transform, ends = model.rvs_to_transforms[twin], np.array([-np.inf, np.inf])
        if transform is not None:
            ends = np.sort(transform.backward(pt.as_tensor(ends), *twin.owner.inputs).eval())
        return float(ends[0]), float(ends[1]), log_pdf, draws


def _log_pdf(name: str, variable: Any) -> Callable[[np.ndarray], np.ndarray]:
    value = pt.dvector()
    try:
        if variable.ndim or not variable.dtype.startswith("float"):
            raise ValueError("it is discrete, or an array")
        density = pm.logp(variable, value, warn_rvs=False)
    except (ValueError, NotImplementedError) as error:
        raise ModelError(
            f"The prior of {name!r} must be a continuous scalar, such as pm.Normal.dist(0, 1): {error}."
        ) from error
    if pm.pytensorf.rvs_in_graph(density):
        raise ModelError(
            f"The prior of {name!r} has another random variable among its arguments, but priors must be "
            "independent. Give each its own prior, and combine them in the glass box: for k ~ Normal(m, s), "
            "write k = m + s * z, with priors on m and on z ~ Normal(0, 1)."
        )
    return pytensor.function([value], density)
