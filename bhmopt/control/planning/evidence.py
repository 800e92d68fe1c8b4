"""What the latest steps of a run say about a predictor's lasting error near them."""

import numpy as np
from scipy.special import softmax

_LENGTH = 0.5  # of the data's range: how far from a watched point the error is much the same
# Beyond its data a predictor's variance is a guess. These factors on it are equally likely, and average 1.
_FACTORS = np.geomspace(1e-4, 1, 13) / np.geomspace(1e-4, 1, 13).mean()


class Evidence:
    """Each output's lasting error is its standard deviation times a Gaussian process of unknown size.

    At the predictor's inputs `features` (steps, inputs), the run has shown `errors` (steps, outputs) that the
    plan does not yet allow for. `lasting` and `fresh` are the variances of their two parts. `widths` are the
    ranges of the training data.
    """

    def __init__(
        self,
        features: np.ndarray,
        errors: np.ndarray,
        lasting: np.ndarray,
        fresh: np.ndarray,
        widths: np.ndarray,
    ) -> None:
        self._features, self._lengths = features, _LENGTH * widths.clip(1e-100)
        noise = np.sqrt(fresh + 1e-9 * lasting + 1e-200).T
        ratios = np.sqrt(lasting).T / noise
        # Along these axes the errors are independent, whatever the factor.
        signals, axes = np.linalg.eigh(ratios[:, :, None] * self._correlations(features) * ratios[:, None])
        self._loadings = axes.mT * ratios[:, None]
        scores = (errors.T / noise)[:, None] @ axes
        variances = 1 + _FACTORS[:, None] * signals[:, None].clip(0)  # (outputs, factors, axes)
        self._chances = softmax(-0.5 * (np.log(variances) + scores**2 / variances).sum(axis=2), axis=1)
        self._gains = _FACTORS[:, None] * scores / variances
        self._narrowing = _FACTORS[:, None] ** 2 / variances
        #: The lasting variance (outputs,) that remains where the plant last was.
        self.latest = self.at(features[-1:], lasting[-1:])[1][0]

    def at(self, features: np.ndarray, lasting: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The error's mean and variance (points, outputs), where the predictor's variance is `lasting`."""
        links = self._loadings @ self._correlations(features).T
        means = self._gains @ links
        squares = _FACTORS[:, None] - self._narrowing @ links**2 + means**2
        mean, square = (np.einsum("of,ofp->po", self._chances, part) for part in (means, squares))
        return mean * np.sqrt(lasting), (square - mean**2).clip(0, 1) * lasting

    def _correlations(self, features: np.ndarray) -> np.ndarray:
        distances = (features[:, None] - self._features) / self._lengths
        return np.exp(-0.5 * (distances**2).sum(axis=2))
