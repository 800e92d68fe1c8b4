"""Scenario-tree model predictive control."""

__all__: list[str] = []
