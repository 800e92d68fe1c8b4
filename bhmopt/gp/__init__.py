"""Gaussian processes: conditioning on data, the marginal likelihood, and the limits on their size."""
