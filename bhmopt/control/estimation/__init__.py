"""From readings to a belief about the plant's states and lasting disturbances.

`estimator.build_estimator` gives a Kalman filter (`kalman`) or a moving horizon on top of it (`horizon`).
"""
