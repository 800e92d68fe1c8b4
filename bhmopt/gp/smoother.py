"""A quick stationary Gaussian process, which predicts each reading of an output from the others."""

import numpy as np
from scipy.spatial.distance import cdist

from bhmopt.data.wild import Screen, in_unit_box
from bhmopt.gp.kernels import correlation

#: It takes the best of these lengths, in ranges of the inputs, and of these ratios of noise to signal.
_LENGTHS, _RATIOS = (0.2, 0.6, 2.0), np.logspace(-7, 2, 19)
#: It is exact up to the first number of rows. Beyond, that many stand for all, and the second are fitted.
_CENTRES, _FITTED = 128, 4000


class Smoother:
    """A `Pilot` of the `residuals` at a screen's readings, whose noise is in proportion to `sd`.

    It may add a constant, and any multiple of each column of `slopes`.
    """

    def __init__(self, screen: Screen, residuals: np.ndarray, slopes: np.ndarray, sd: np.ndarray) -> None:
        x = in_unit_box(screen.x) / np.sqrt(max(1, screen.x.shape[1] / 2))
        time = in_unit_box(np.zeros(len(x)) if screen.time is None else screen.time)
        # Copies of a row count once, and the order of the rows and columns not at all.
        keys = np.column_stack([x.sum(axis=1), screen.run, screen.values, x, time])
        _, self.first, self.copies = np.unique(keys, True, True, axis=0)
        self.points, self.run, self.sd = keys[self.first, 3:], screen.run[self.first], sd[self.first]
        self.values = (residuals[self.first] - np.median(residuals)) / self.sd
        basis = np.nan_to_num(np.column_stack([np.ones(len(x)), slopes])[self.first], posinf=0, neginf=0)
        directions, sizes, _ = np.linalg.svd(basis / (np.linalg.norm(basis, axis=0) + 1e-300), False)
        self.trend = np.sqrt(1e3 * len(basis)) * directions[:, sizes > 1e-6]
        self.centres, self.fitted = (_evenly(len(basis), most) for most in (_CENTRES, _FITTED))
        timed = (0, 1) if time.any() else (0,)
        self.scales = [np.append(np.ones(x.shape[1]), on) / length for on in timed for length in _LENGTHS]
        levels, axes = np.linalg.eigh([self._kernel(scale, self.centres) for scale in self.scales])
        self.roots = axes / np.sqrt(levels.clip(1e-10))[:, None]
        self.designs = np.array([self._features(k, self.fitted) for k in range(len(self.scales))])

    def __call__(self, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each error and its sd, under the length and noise that make the `kept` rows likeliest."""
        used = kept[self.first[self.fitted]]
        rows, designs = self.fitted[used], self.designs[:, used]
        levels, axes = np.linalg.eigh(designs.mT @ designs)
        precisions = np.abs(levels) + _RATIOS[:, None, None]
        projections = (self.values[rows] @ designs)[:, None] @ axes
        total = self.values[rows] @ self.values[rows] + 1e-300
        misfits = np.maximum(total - np.sum(projections[:, 0] ** 2 / precisions, axis=2), 1e-14 * total)
        costs = max(len(rows) - self.trend.shape[1], 1) * np.log(misfits / _RATIOS[:, None])
        costs += np.log(precisions).sum(axis=2) + (len(rows) - levels.shape[1]) * np.log(_RATIOS[:, None])
        ratio, best = np.unravel_index(costs.argmin(), costs.shape)
        root = axes[best] / np.sqrt(precisions[ratio, best])
        weights = root @ (self.values[rows] @ designs[best] @ root)
        errors, leverage, unseen = np.zeros((3, len(self.first)))
        for chunk in np.array_split(np.arange(len(errors)), len(errors) // _FITTED + 1):
            features = self._features(int(best), chunk)
            errors[chunk] = self.values[chunk] - features @ weights
            leverage[chunk] = np.sum((features @ root) ** 2, axis=1)
            # What the centres cannot show of a row adds to its variance.
            unseen[chunk] = self.sd[chunk] ** -2 - np.sum(features[:, : len(self.centres)] ** 2, axis=1)
        left = np.maximum(1 - leverage[rows], 1e-12)
        errors[rows] /= left
        leverage[rows] /= left
        sds = np.sqrt(1 + leverage + unseen.clip(0) / _RATIOS[ratio])
        return (self.sd * errors)[self.copies.ravel()], (self.sd * sds)[self.copies.ravel()]

    def _kernel(self, scale: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Between `rows` and the centres. Half of it is shared by all runs."""
        r2 = cdist(self.points[rows] * scale, self.points[self.centres] * scale, "sqeuclidean")
        return correlation("matern52", r2) * (1 + (self.run[rows, None] == self.run[self.centres])) / 2

    def _features(self, k: int, rows: np.ndarray) -> np.ndarray:
        smooth = self._kernel(self.scales[k], rows) @ self.roots[k]
        return np.hstack([smooth, self.trend[rows]]) / self.sd[rows, None]


def _evenly(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
