"""Values and sparse derivatives of a translated model, as functions of NumPy arrays."""
