"""parmest's experiments, a Pyomo model each, read as one set of equations and two tables."""
