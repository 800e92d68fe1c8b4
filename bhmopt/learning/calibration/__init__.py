"""Fitting a hybrid model or a Gaussian process to a table."""
