"""Solving one block many times while only its parameters change, as a controller does."""
