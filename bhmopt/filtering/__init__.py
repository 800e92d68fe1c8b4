"""The Kalman filter over a stored log: its points, its passes, their slopes and its forecasts."""
