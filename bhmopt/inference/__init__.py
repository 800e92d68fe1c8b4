"""Posteriors, and draws from them."""
