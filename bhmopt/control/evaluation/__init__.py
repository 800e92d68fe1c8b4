"""Judging a controller in closed loop: simulations, studies and envelopes."""
