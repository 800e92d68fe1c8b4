"""Bayesian neural networks and affine models. Only `training` needs torch."""
