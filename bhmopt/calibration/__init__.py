"""Hybrid models and Gaussian processes, and their fit to a table."""
