"""A system with a learned error inside its rates: its equations, its filter, and what it predicts."""
