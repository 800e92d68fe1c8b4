"""A fitted Bayesian neural network and its layers, in NumPy alone."""
