"""The posterior density of a calibration: priors, likelihood and modes."""
