"""Pyomo's external functions: those of IDAES that are written out here, and calls to all others."""
