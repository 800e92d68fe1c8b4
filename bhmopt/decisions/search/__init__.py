"""Solving a model with uncertain blocks, and what is reported of its solution."""
