"""From tables to predictors."""
