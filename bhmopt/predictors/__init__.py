"""Learned models, as numbers or as Pyomo expressions."""

__all__: list[str] = []
