"""From tables to predictors."""

__all__: list[str] = []
