"""From distributions to a few weighted points."""

__all__: list[str] = []
