"""Stochastic programs on predictors."""

__all__: list[str] = []
