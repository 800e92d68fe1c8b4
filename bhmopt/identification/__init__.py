"""A dynamic model with a learned error, and its fit to logs."""
