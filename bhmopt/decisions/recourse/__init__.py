"""Second stages: decisions that wait until the uncertain outputs are known."""
