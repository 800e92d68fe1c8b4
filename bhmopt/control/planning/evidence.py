"""What the latest steps of a run say about a predictor's lasting error near them."""

import numpy as np

from bhmopt.control.estimation.watched import WATCHED_STEPS


class Evidence:
    """Each output's lasting error is its standard deviation times a Gaussian process of unit variance.

    At the predictor's inputs `features` (steps, inputs), the run has shown `errors` (steps, outputs) that the
    plan does not yet allow for. `lasting` and `fresh` are the variances of their two parts. The process
    changes over the `widths` of the training data.
    """

    def __init__(
        self,
        features: np.ndarray,
        errors: np.ndarray,
        lasting: np.ndarray,
        fresh: np.ndarray,
        widths: np.ndarray,
    ) -> None:
        self._features, self._widths = features, widths.clip(1e-100)
        self._widest = lasting.max(axis=0)
        noise = np.sqrt(fresh + 1e-9 * lasting + 1e-200).T
        ratios = np.sqrt(lasting).T / noise
        signal = ratios[:, :, None] * self._correlations(features) * ratios[:, None]
        whitening = np.linalg.inv(np.linalg.cholesky(signal + np.eye(len(features))))
        self._weights, self._scores = whitening * ratios[:, None], whitening @ (errors.T / noise)[..., None]
        #: The lasting variance (outputs,) that remains where the plant last was.
        self.latest = self.at(features[-1:], lasting[-1:])[1][0]

    def at(self, features: np.ndarray, lasting: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The error's mean and variance (points, outputs), where the predictor's variance is `lasting`."""
        links = self._weights @ self._correlations(features).T
        mean, explained = (links * self._scores).sum(axis=1).T, (links**2).sum(axis=1).T
        # A plan that followed the first few steps, or scaled their errors up, would be shaken by their noise.
        # What it does not follow stays in doubt.
        shown = mean * np.sqrt(np.minimum(lasting, self._widest)) * len(self._features) / WATCHED_STEPS
        doubted = (mean * np.sqrt(lasting) - shown) ** 2
        return shown, (1 - explained).clip(0) * lasting + doubted

    def _correlations(self, features: np.ndarray) -> np.ndarray:
        distances = (features[:, None] - self._features) / self._widths
        return np.exp(-0.5 * (distances**2).sum(axis=2))
