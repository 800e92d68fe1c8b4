"""Stochastic programs on predictors."""
