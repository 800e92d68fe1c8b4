"""Draws from a posterior, by importance sampling or NUTS."""
