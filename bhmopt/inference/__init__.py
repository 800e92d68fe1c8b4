"""Priors, and what is reported of a sampler."""
