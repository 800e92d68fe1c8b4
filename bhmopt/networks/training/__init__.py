"""Fitting a network: its rows, their screening, and the optimiser."""
