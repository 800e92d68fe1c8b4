"""Gaussian processes: kernels, the covariance of a model's errors, and conditioning on data."""
