"""Learned models, as numbers or as Pyomo expressions."""
