"""From distributions to a few weighted points."""
