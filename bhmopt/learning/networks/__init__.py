"""Fitting Bayesian neural networks and affine models."""
