"""Learning a dynamic model, its error and its noise from logs."""
