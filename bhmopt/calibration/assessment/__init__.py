"""The fit report: what the data say about a model's parameters, and what needs the user's attention."""
