"""`suggest`: which experiments to run next, for a decision, for prediction or for the parameters."""
