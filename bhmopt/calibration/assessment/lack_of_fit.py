"""Whether a model's own data contradict it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from scipy.special import chdtrc

from bhmopt.calibration.clock import holds_dates
from bhmopt.calibration.runs import WithRuns
from bhmopt.gp.limits import MAX_ROWS

# One false alarm in a thousand fits, and the same in standard deviations.
_FALSE_ALARM, _SIGNIFICANT = 1e-3, 3.1


def lack_of_fit(predictor: WithRuns, x: pd.DataFrame, y: pd.DataFrame, *, independent: bool) -> Iterator[str]:
    """Findings on errors that are too large or, if the model takes them as `independent`, have a pattern."""
    if predictor.clock is None and len(x) > MAX_ROWS and holds_dates(x.index):
        yield (
            f"The dates of more than {MAX_ROWS:,} rows are not used, so the model takes the plant as steady. "
            "If it may drift, thin or average the rows."
        )
    if (clock := predictor.clock) is not None and clock.strays.any():
        yield (
            f"Row {x.index[clock.strays][0]} has the time {clock.stamps(clock.times[clock.strays])[0]}, far "
            "from most others. The model takes it as written, so check it for a typo."
        )
    predictor, x = predictor.on_own_rows(x)
    gaussians = predictor.gaussians(x.to_numpy(), predictor.some_members(32))
    variance = np.diagonal(gaussians.covariance(noise=True), axis1=2, axis2=3).mean(axis=0)
    with np.errstate(all="ignore"):
        errors = predictor.signature.linked(y) - gaussians.mean.mean(axis=0)
        scores = errors / np.sqrt(variance + gaussians.mean.var(axis=0))
    points = predictor.signature.with_indicators(x.to_numpy())
    points = points / np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    for output, own in zip(predictor.outputs, scores.T, strict=True):
        seen = np.isfinite(own)
        if seen.sum() < 2:
            continue
        size = np.sqrt(np.mean(own[seen] ** 2))
        # At 1.5 times the stated error, a 90% interval holds 73%.
        if size > 1.5 and chdtrc(seen.sum(), seen.sum() * size**2) < _FALSE_ALARM:
            yield (
                f"The errors in {output!r} are {size:.3g} times what the model allows, so its intervals are "
                "too narrow. Check any noise_sd that you gave, and let a glass box have a discrepancy."
            )
        elif independent and _neighbours_agree(points[seen], own[seen]):
            yield (
                f"The errors in {output!r} have a pattern that the physics misses, but the model takes them "
                "for noise. Plot them with bo.plots.residuals, and calibrate with discrepancy=True."
            )


def _neighbours_agree(points: np.ndarray, scores: np.ndarray) -> bool:
    """Whether each error correlates with that of the nearest other row."""
    nearest = KDTree(points).query(points, 2)[1]
    other = np.where(nearest[:, 0] == np.arange(len(points)), nearest[:, 1], nearest[:, 0])
    correlation = scores @ scores[other] / (scores @ scores + 1e-300)
    # Neighbours may be mutual, so there are as few as half as many independent pairs as rows.
    return correlation > max(0.3, _SIGNIFICANT / np.sqrt(len(scores) / 2))
